"""Running a bad step again from where it began, so that it leaves no trace."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from monai_nanguard.explain.random_state import RandomState
from monai_nanguard.explain.sandbox import Sandbox
from monai_nanguard.guard.gate import Gate, Ruling, noting_losses
from monai_nanguard.guard.gradients import Gradients
from monai_nanguard.guard.outputs import judged_leaves, reports_non_finite
from monai_nanguard.guard.parts import parameters_of
from monai_nanguard.guard.ranks import wrappers_of
from monai_nanguard.guard.scaling import step_set_aside
from monai_nanguard.guard.scene import Scene
from monai_nanguard.guard.state_copy import StateCopy
from monai_nanguard.guard.step import Step, Verdict
from monai_nanguard.patching import patched
from monai_nanguard.tensors.fused import Probe, non_finite, non_finite_kinds
from monai_nanguard.tensors.nests import map_leaves


class _CutOff(BaseException):
    """Ends a replay at an optimizer. No `except Exception` in the user's step may swallow it."""


class Rerun:
    """Replays one step. Every optimizer is vetoed, and the step is cut off at the one that failed."""

    def __init__(self, scene: Scene, step: Step, again: Callable[[Any], Any], verdict: Verdict) -> None:
        self._scene, self._parts, self._step, self._again, self._verdict = scene, scene.parts, step, again, verdict
        self._losses: list[Tensor] = []
        self._bad: list[Any] = []
        self._gates = 0

    def __call__(self, batch: Any, setting: AbstractContextManager[Any], mode: Sandbox) -> list[Any]:
        self._losses, self._bad, self._gates = [], [], 0
        batch = map_leaves(batch, lambda _, leaf: leaf)  # The step may change the containers.
        with self._from_the_start(), Gate(self._parts, self._judge).installed(), noting_losses(self._losses), setting:
            try:
                with mode:
                    self._to_the_end(batch)
            except _CutOff:
                pass
            except Exception as error:
                self._bad = self._bad or self._bad_values(None)
                if not self._bad and not reports_non_finite(error):
                    raise
                self._bad = self._bad or [error.with_traceback(None)]
        return self._bad

    def _to_the_end(self, batch: Any) -> None:
        output = self._again(batch)
        transform = self._scene.options.output_transform
        # With its handlers muted a MONAI engine does not decollate, so `peek` stands in for its output.
        judged = None if self._step.peek() is not None else (transform or self._step.judged)(output)
        self._bad = self._bad_values(judged) or self._bad_gradients([])

    def _judge(self, optimizer: Optimizer, loss: Any, refused: bool) -> Ruling:
        self._bad = self._bad_values({"loss": loss}) or self._bad_gradients(parameters_of(optimizer))
        self._gates += 1
        if self._bad or self._gates - 1 == self._verdict.failed_gate:
            raise _CutOff
        return Ruling.VETO

    def _bad_values(self, output: Any) -> list[Any]:
        values = [leaf for nest in (self._step.peek(), output) for _, leaf in judged_leaves(nest)]
        bad = [value for value in (*self._losses, *values) if non_finite_kinds(value)]
        # A tensor leads to its culprit more surely than a float that was read from it.
        tensors = [value for value in bad if isinstance(value, Tensor)]
        return tensors or bad or non_finite(self._parts.checked_buffers().values())

    def _bad_gradients(self, parameters: list[Tensor]) -> list[Any]:
        verdict = self._verdict
        if not self._parts.training or (self._parts.scalers and not verdict.bad_gradients):
            return []  # Under a scaler an overflow is routine, unless it was the fault.
        # The networks may hold float32 stand-ins for the optimizer's parameters.
        own = {id(weight) for weight in self._parts.with_gradients()}
        stand_ins = [p for network in self._parts.trained for p in network.parameters() if id(p) not in own]
        probe = Probe()
        gradients = Gradients([*(parameters or self._parts.weights), *stand_ins], probe)
        probe.read()
        if gradients.are_usable():
            return []
        return [parameter.grad for parameter in gradients.non_finite()] or [torch.tensor(gradients.norm())]

    @contextmanager
    def _from_the_start(self) -> Iterator[None]:
        """Go back to the state in which the step began, and afterwards return to the present one."""
        parts, scene = self._parts, self._scene
        with ExitStack() as stack:
            present = StateCopy(parts)
            present.save()
            stack.callback(present.restore)
            stack.callback(RandomState(parts.devices, parts.generators).restore)
            for parameter in parts.with_gradients():
                if not torch.nn.parameter.is_lazy(parameter):
                    stack.callback(_put_back, parameter, parameter.data, parameter.grad, parameter.requires_grad)
                    parameter.grad = None
            tables = [vars(module) for network in parts.networks for module in network.modules()]
            for table in (*tables, *(group for optimizer in parts.optimizers for group in optimizer.param_groups)):
                stack.callback(_refill, table, dict(table))
                for items in (value for value in table.values() if type(value) is list):  # Collected outputs.
                    stack.callback(items.__setitem__, slice(None), list(items))
            for network in parts.networks:
                stack.callback(_set_modes, [(module, module.training) for module in network.modules()])
            for scaler in parts.scalers:
                stack.enter_context(step_set_aside(scaler))
            for wrapper in wrappers_of(parts.networks):  # Without its wrapper's forward, a module talks to nobody.
                stack.enter_context(patched(wrapper, "forward", _unwrapped(wrapper)))
            for kind in _with_own_step(LRScheduler):
                stack.enter_context(patched(kind, "step", lambda *args, **kwargs: None))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            # A compiled model that meets a dispatch mode would stay eager for good.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.jit.optimized_execution(False))
            scene.before.restore()
            if scene.random:
                scene.random.restore()
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            yield


def _put_back(parameter: Tensor, data: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    """A momentum encoder replaces `data`, and a GAN's step may be cut off with one network frozen."""
    if parameter.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
        parameter.data = data
    parameter.requires_grad, parameter.grad = requires_grad, gradient


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.clear()
    table.update(content)


def _set_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    for module, training in modes:  # A scripted module keeps this flag outside its `__dict__`.
        if module.training != training:
            with suppress(AttributeError):
                module.training = training


def _unwrapped(wrapper: Any) -> Callable[..., Any]:
    def move(_: object, leaf: Any) -> Any:
        return leaf.to(wrapper.device) if wrapper.device_ids and isinstance(leaf, Tensor) else leaf

    return lambda *args, **kwargs: wrapper.module(*map_leaves(args, move), **map_leaves(kwargs, move))


def _with_own_step(kind: type) -> set[type]:
    below = map(_with_own_step, kind.__subclasses__())
    return ({kind} if "step" in vars(kind) else set()).union(*below)
