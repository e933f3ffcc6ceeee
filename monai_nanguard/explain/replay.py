"""Running a bad step again from where it began, so that it leaves no trace."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from monai_nanguard import hooks, torch_compat
from monai_nanguard.errors import causes, class_and_message
from monai_nanguard.explain.sandbox import Sandbox
from monai_nanguard.patching import Undo, set_until, undoing
from monai_nanguard.state.step_start import Parts, StepStart, refill
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.exceptions import in_short, release_frames, reports_non_finite
from monai_nanguard.step.result import StepResult
from monai_nanguard.step.screen import Screen
from monai_nanguard.step.symptoms import GRADIENT_KINDS, Kind
from monai_nanguard.tensors.fused import LARGEST_NORM, Probe, confirmed, non_finite, non_finite_kinds
from monai_nanguard.tensors.nests import checked_leaves, map_leaves, tensors_in
from monai_nanguard.torch_compat import parameters_of


@dataclass(frozen=True)
class ReplayableStep:
    """Something to run again.

    Attributes:
        run: Does the step on a given batch, with the framework's handlers muted, and returns what to check.
        peek: Returns the outputs that exist so far, where a framework shows them before the step ends.
        is_whole: False if `run` leaves out a part of the step, so that a finite replay proves nothing.
        networks: Frozen networks that `run` calls, and that the step did not know of.
    """

    run: Callable[[Any], Any]
    peek: Callable[[], Any] = lambda: None
    is_whole: bool = True
    networks: tuple[nn.Module, ...] = ()


class NoReplay(Enum):
    """Why a step is not run again. The value is how a message says it."""

    SWITCHED_OFF = "explain=False"
    DRAWS_DATA = "the step takes batches from an iterator, which a replay would use up"
    REPORTS_OVERFLOW = "the loss is finite, and the output may only report the scaler's overflow; see output_transform"
    SEEN_TOO_LATE = "the guard was first called after this step"
    TALKS_TO_RANKS = "manual_backward talks to the other ranks"
    RANKS_WAIT = "the other ranks are waiting"
    DEVICE_LOST = "the device takes no more work"
    NOT_RECORDED = "the step called no module that the guard could record"
    TOO_MANY = "too many steps were replayed lately"


class _CutOff(BaseException):
    """Ends a replay at an optimizer. No `except Exception` in the user's step may swallow it."""


class Replay:
    """Replays one step. No optimizer makes an update, and the step is cut off at the one that failed.

    Attributes:
        used_threads: Whether the step started a thread, whose operators no replay can see.
    """

    def __init__(self, result: StepResult, again: ReplayableStep) -> None:
        self._result, self._parts, self.again = result, result.start.parts, again
        self.used_threads = False
        self._losses: list[Tensor] = []
        self._bad: list[Any] = []
        self._masks: set[int] = set()
        self._updates = 0
        self._judged: Optimizer | None = None

    def __call__(self, batch: Any, setting: AbstractContextManager[Any], mode: Sandbox) -> list[Any]:
        """Run on a batch, in a setting and under a mode. Returns the bad results: tensors, floats or an exception."""
        self._losses, self._bad, self._updates, self._judged = [], [], 0, None
        batch = map_leaves(batch, lambda _, leaf: leaf)  # The step may change the containers.
        with hooks.replay_settings(), undoing() as undo:
            _keep_the_present(undo, self._parts)
            self._result.start.rewind()
            self._masks = {id(buffer) for buffer in self._non_finite_buffers()}
            self._intercept(undo)
            undo.append(mode.undo_writes)
            try:
                with setting, Screen(refuses=True) if self._parts.is_on_device else nullcontext(), mode:
                    output = self.again.run(batch)
                    self._bad = self._bad_values(output) or self._bad_gradients([])
            except _CutOff as cut:
                release_frames(cut)
            except Exception as error:
                if not class_and_message(error)[1]:  # Under a dispatch mode, TorchScript drops an operator's message.
                    error.__cause__ = error.__cause__ or mode.operator_error
                mode.note_error(error)
                self._bad = self._bad or self._bad_values(None)
                if not (self._bad or reports_non_finite(error) or self._raised_before(error)):
                    raise
                release_frames(error)
                self._bad = self._bad or [error]
        bad, self._bad, self._losses = self._bad, [], []
        return bad

    def _raised_before(self, error: Exception) -> bool:
        symptom = self._result.fault.symptom(Kind.EXCEPTION) if self._result.fault else None
        return symptom is not None and symptom.detail in map(in_short, causes(error))

    def _intercept(self, undo: list[Undo]) -> None:
        hooks.before_any_optimizer(undo, self._optimizer_step)
        hooks.intercept(undo, GradScaler, "step", self._scaler_step)
        hooks.intercept(undo, torch.autograd, "backward", self._backward)
        hooks.intercept(undo, threading.Thread, "start", self._start_thread)
        hooks.intercept(undo, nn.DataParallel, "parallel_apply", _in_turn)
        for kind in hooks.with_own_method(LRScheduler, "step"):
            hooks.intercept(undo, kind, "step", lambda *args, **kwargs: None)
        for wrapper in self._parts.wrappers:  # Without its wrapper's forward, a module talks to nobody.
            set_until(undo, wrapper, "forward", partial(_unwrapped, wrapper))

    def _start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        self.used_threads = True
        start(thread)

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if torch_compat.running_node() is None:  # Activation checkpointing runs a backward pass of its own.
            self._losses += tensors_in(args[:1])
        self._judged = None
        backward(*args, **kwargs)

    def _scaler_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        for own in self._parts.optimizers:  # On overflow the scaler would never call it.
            if own.param_groups is optimizer.param_groups:
                self._judge(own, None)
        return step(scaler, optimizer, *args, **kwargs)

    def _optimizer_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizer not in self._parts.optimizers:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        loss = closure() if callable(closure) else None
        self._judge(optimizer, loss)
        for parameter in parameters_of(optimizer):
            parameter.grad = None
        return ((args[0],), {**kwargs, "closure": lambda: loss}) if callable(closure) else None

    def _judge(self, optimizer: Optimizer, loss: Any) -> None:
        if optimizer is not self._judged:
            self._judged, self._updates = optimizer, self._updates + 1
            self._bad = self._bad_values({"loss": loss}) or self._bad_gradients(parameters_of(optimizer))
            if self._bad or self._updates - 1 == self._result.failed_update:
                raise _CutOff

    def _non_finite_buffers(self) -> list[Tensor]:
        return non_finite(buffer for buffer in self._parts.buffers() if buffer is not None and not is_lazy(buffer))

    def _bad_values(self, output: Any) -> list[Any]:
        values = [leaf for nest in (self.again.peek(), output) for _, leaf in checked_leaves(nest)]
        bad = [value for value in (*self._losses, *values) if non_finite_kinds(value)]
        # A tensor leads to its origin more surely than a float that was read from it.
        tensors = [value for value in bad if isinstance(value, Tensor)]
        return tensors or bad or [buffer for buffer in self._non_finite_buffers() if id(buffer) not in self._masks]

    def _bad_gradients(self, parameters: list[Tensor]) -> list[Any]:
        fault, parts = self._result.fault, self._parts
        if not self._losses or (parts.scalers and not (fault and fault.symptom(*GRADIENT_KINDS))):
            return []  # Under a scaler an overflow is routine, unless it was the fault.
        # The networks may hold float32 copies of the optimizer's parameters.
        optimized = {id(parameter) for optimizer in parts.optimizers for parameter in parameters_of(optimizer)}
        others = [p for p in _parameters(parts) if not parameters or id(p) not in optimized]
        gradients = [p.grad for p in (*parameters, *others) if p.grad is not None]
        probe = Probe()
        norms = probe.norms(gradients)
        probe.read()
        return [] if norms.norm() < LARGEST_NORM else confirmed(gradients, norms) or [torch.tensor(norms.norm())]


def _parameters(parts: Parts) -> list[Tensor]:
    every: list[Tensor] = [p for network in parts.networks for p in network.parameters()]
    every += [p for optimizer in parts.optimizers for p in parameters_of(optimizer)]
    return list({id(parameter): parameter for parameter in every if not is_lazy(parameter)}.values())


def _keep_the_present(undo: list[Undo], parts: Parts) -> None:
    """Arrange to come back to the present state, wherever the replay ends. The sandbox undoes writes to tensors."""
    undo.append(StepStart(parts).save(for_replay=True).rewind)
    for parameter in _parameters(parts):
        undo.append(partial(_put_back, parameter, parameter.data, parameter.grad, parameter.requires_grad))
        parameter.grad = None
    modules = [module for network in parts.networks for module in network.modules()]
    undo.append(partial(_set_modes, [(module, module.training) for module in modules]))
    tables: list[Any] = [vars(part) for part in (*modules, *parts.optimizers, *parts.scalers)]
    for optimizer in parts.optimizers:
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        tables += [*optimizer.param_groups, optimizer.state, *states]
    for table in tables:
        undo.append(partial(refill, table, dict(table)))
        for items in (value for value in table.values() if type(value) is list):  # Collected outputs.
            undo.append(partial(items.__setitem__, slice(None), list(items)))
    for scaler in parts.scalers:
        torch_compat.forget_scaler_step(scaler)
    undo.append(torch.clear_autocast_cache)
    torch.clear_autocast_cache()


def _put_back(parameter: Tensor, data: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    """A momentum encoder replaces `data`, and a GAN's step may be cut off with one network frozen."""
    if parameter.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
        parameter.data = data
    parameter.requires_grad, parameter.grad = requires_grad, gradient


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:  # A scripted module keeps this flag outside its `__dict__`.
        if module.training != training:
            with suppress(AttributeError):
                module.training = training


def _unwrapped(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    def move(_: object, leaf: Any) -> Any:
        return leaf.to(wrapper.device) if wrapper.device_ids and isinstance(leaf, Tensor) else leaf

    return wrapper.module(*map_leaves(args, move), **map_leaves(kwargs, move))


def _in_turn(_: object, wrapper: Any, replicas: list[nn.Module], inputs: list[Any], kwargs: list[Any]) -> list[Any]:
    """A dispatch mode does not reach the threads of `DataParallel`."""
    calls = zip(replicas, inputs, kwargs, strict=False)
    return [replica(*(args if isinstance(args, list | tuple) else (args,)), **named) for replica, args, named in calls]


def if_allowed(again: ReplayableStep | NoReplay, context: StepContext) -> ReplayableStep | NoReplay:
    """`again`, or the reason why the options or the step's own code rule out a replay."""
    if not context.options.explain:
        return NoReplay.SWITCHED_OFF
    return NoReplay.DRAWS_DATA if context.found.draws_data else again
