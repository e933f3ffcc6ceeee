"""Watching one step: a context manager that judges it at each optimizer and at its end, and undoes it if it is bad."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from monai_nanguard import hooks, torch_compat
from monai_nanguard.finite.meter import Meter
from monai_nanguard.patching import undoing
from monai_nanguard.ranks.votes import Votes
from monai_nanguard.step import amp
from monai_nanguard.step.checks import Gradients
from monai_nanguard.step.conclusion import Conclusion
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.exceptions import in_short, must_propagate, release_frames, reports_non_finite
from monai_nanguard.step.findings import Findings
from monai_nanguard.step.optimizer_hooks import OptimizerHooks
from monai_nanguard.step.result import Outcome, StepResult, Update
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import device_is_lost, non_finite
from monai_nanguard.tensors.nests import batch_versions, tensors_in
from monai_nanguard.torch_compat import parameters_of


@dataclass(frozen=True)
class StepInfo:
    """What an adapter knows of a step before it begins.

    Attributes:
        peek: Returns the outputs that exist so far, where a framework shows them before the step ends.
        ends_window: Says after the step whether it ended an accumulation window, where the framework knows.
        has_output: False if the step returns nothing. What it gives to `backward` is then checked as its loss.
        has_handlers: Whether a framework's handlers look at the gradients between steps.
        is_unedited: Whether the loop does not know of the guard, so that its lines go on after a bad step.
        continues: Whether it is a further part of the last step, with another optimizer.
        pass_length: Gives the steps in one pass over the training data, or `None` if there is no loader.
        on_veto: Is called when an update has been held back.
        repeats_batch: Whether the last step was bad, and worked on the same batch of the loader.
    """

    batch: Any
    iteration: int
    epoch: int = 0
    peek: Callable[[], Any] = lambda: None
    ends_window: Callable[[], bool | None] = lambda: None
    has_output: bool = True
    has_handlers: bool = False
    is_unedited: bool = False
    continues: bool = False
    pass_length: Callable[[], float | None] = lambda: None
    on_veto: Callable[[], None] = lambda: None
    repeats_batch: bool = False


def length_of(loader: Any) -> float:
    """The number of batches in one pass, which is infinite where the loader cannot tell."""
    try:
        return len(loader) or math.inf
    except Exception:  # A sampler may raise anything to say that it has no length.
        return math.inf


@dataclass(frozen=True)
class StepRequests:
    """What the run asks of this step, beyond the checks of every step."""

    lr_factor: float = 1.0
    check_weights: bool = True
    check_moments: bool = False
    measure_batch: bool = False
    lr_cap: float | None = None
    meter: Meter | None = None


class _RaisedElsewhere(BaseException):
    """Ends the step on a rank that met no fault, because another has left it. No `except Exception` may swallow it."""


class Step(Findings):
    """One step. It reads from the device once per optimizer step, and once at the end.

    Attributes:
        updates: The calls of `optimizer.step` so far.
        result: What happened, once `watching` has ended.
        ends_program: Set this if an exception goes on to end the program, so that no other rank is waited for.
    """

    def __init__(self, context: StepContext, step: StepInfo, extras: StepRequests) -> None:
        super().__init__(context, extras.meter)
        self.step, self._extras = step, extras
        self.result: StepResult
        self.updates: list[Update] = []
        self.ends_program = self._in_backward = False

    @contextmanager
    def watching(self) -> Iterator[Step]:
        """Wrap the step's code in this. An exception passes through, unless it is the sign of a bad step."""
        versions = batch_versions(self.step.batch)
        try:
            with undoing() as undo:
                self.context.begin_step(undo)
                self._hooks = OptimizerHooks(
                    undo, self._judge, self._adopt, self._extras.lr_factor, self._extras.lr_cap
                )
                self.updates = self._hooks.updates
                self._scalers = amp.ScalerHooks(self.context.start, self._hooks, self._note_loss)
                self._hooks.install(self._model.parts.optimizers)
                if self._model.is_training:
                    self._scalers.install(undo)
                    hooks.intercept(undo, torch.autograd, "backward", self._backward)
                with self.context.batches.screen(self.step.batch, None if self.step.has_output else self._note_kernel):
                    yield self
        except _RaisedElsewhere as signal:
            self.raised = True
            release_frames(signal)
        except Exception as error:
            if not self._is_sign_of_bad_step(error):
                raise
            self.raised = True
            self.symptoms.append(Symptom(Kind.EXCEPTION, detail=in_short(error)))
            self._catch_up(error)
        changed_batch = versions != batch_versions(self.step.batch)
        self.result = Conclusion(self, self.step, self._extras).result(tuple(self.updates), changed_batch)
        self.release()

    def release(self) -> None:
        """The hooks refer back to this object, which would keep the networks and the losses on their device."""
        for name in ("_hooks", "_scalers", "losses"):
            vars(self).pop(name, None)
        self.step = replace(self.step, on_veto=StepInfo.on_veto) if not self.step.has_output else self.step

    def observe(self, output: Any) -> None:
        """Check an output of the step. Call this before something such as postprocessing can hide a NaN in it."""
        self.outputs.observe(output)

    @property
    def is_in_optimizer(self) -> bool:
        return self._hooks.is_in_optimizer

    def meet(self, optimizer: Optimizer) -> None:
        """Hook an optimizer that has joined the model since the step began."""
        self._hooks.meet(optimizer)

    def blame_batch(self, batch: Any) -> None:
        """Correct a bad step's result, where its batch could only be told afterwards."""
        if self.result.fault and batch is not self.result.batch:
            traits = self.context.batches.measure(batch)
            fault = replace(self.result.fault, traits=traits, bad_fields=self.context.batches.bad_fields(traits))
            self.result = replace(self.result, batch=batch, traits=traits, fault=fault)

    def _note_kernel(self, name: str) -> None:
        if (symptom := Symptom(Kind.KERNEL, detail=name)) not in self.symptoms:
            self.symptoms.append(symptom)

    def _adopt(self, optimizer: Optimizer) -> bool:
        return self.context.adopt(optimizer, [update.optimizer for update in self.updates])

    def _is_sign_of_bad_step(self, error: Exception) -> bool:
        if must_propagate(error) or device_is_lost(self._model.parts.devices):
            return False
        self.read()
        batches = self.context.batches
        is_known = self.is_vetoed or self.outputs.symptoms() or reports_non_finite(error)
        return bool(is_known or batches.bad_fields(batches.measure(self.step.batch)))

    def _catch_up(self, error: Exception) -> None:
        if not self.ends_program and self.context.passes.catch_up():
            release_frames(error)
        else:
            self.unrecoverable_error = error

    @torch_compat.never_compiled
    def _note_loss(self, loss: Any) -> None:
        with torch_compat.without_subclasses():
            losses = [tensor.detach() if tensor.numel() == 1 else tensor.detach().sum() for tensor in tensors_in(loss)]
        self.losses += losses
        if self.meter:
            self.meter.note_losses(losses, self.probe)
        if not self.step.has_output:
            self.observe({"loss": losses[0] if len(losses) == 1 else losses})

    @torch_compat.never_compiled
    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._in_backward:  # Activation checkpointing runs a backward pass of its own.
            return backward(*args, **kwargs)
        if not self._scalers.take_scaled():
            self._note_loss(args[0] if args else kwargs.get("tensors"))
        self.context.accumulation.look()
        self._in_backward = True
        try:
            with self.context.passes.backward():
                backward(*args, **kwargs)
        finally:
            self._in_backward = False
        if not (self._model.parts.optimizers or self._model.parts.scalers):
            self._withhold_bad_gradients()
        return self.context.accumulation.after_backward()

    def _withhold_bad_gradients(self) -> None:
        """An update that is written by hand cannot be vetoed, so it gets gradients of zero."""
        gradients = Gradients(self._model.weights, self.probe)
        self.read()
        self.check_gradients(gradients)
        # Bad gradients reach every rank. A bad loss may not, and the ranks' weights must stay the same.
        if self.symptoms or (self.is_bad() and self.context.ranks.size == 1):
            self.context.clear_gradients(keep_tensors=True)

    def _judge(self, optimizer: Optimizer, loss: Any, refused: bool) -> Update:
        """Decide, with the other ranks, whether the optimizer may use its gradients."""
        had_window, lost_micro_batch = self.context.accumulation.close(optimizer)
        self.ended_window |= had_window
        if self.is_vetoed:
            return self._veto(optimizer)
        self.observe(self.step.peek())
        if self._options.output_transform is None and loss is not None:
            self.observe({"loss": loss})
        gradients = Gradients(() if refused else parameters_of(optimizer), self.probe)
        fused = amp.FusedScale(optimizer, self.probe)
        self.read()
        overflow, repaired = refused or fused.overflowed(), False
        if overflow and non_finite(self.losses):
            self.symptoms.append(Symptom(Kind.LOSS))
        elif not overflow:
            if scale := fused.scale():
                gradients.allow_for_scale(scale)
            repaired = self.check_gradients(gradients)
            if self.meter and not (self.is_bad() or lost_micro_batch):
                self.meter.judge_gradients(optimizer, gradients)
        own = Votes(at_optimizer=True, bad=self.is_bad(), overflow=overflow, lost_micro_batch=lost_micro_batch)
        agreed = self.agree(own)
        self.is_vetoed = agreed.bad
        if agreed.raised:
            raise _RaisedElsewhere
        if agreed.bad:
            return self._veto(optimizer)
        if agreed.lost_micro_batch or agreed.overflow:
            is_dropped = agreed.lost_micro_batch or not overflow
            return Update(optimizer, Outcome.DROPPED if is_dropped else Outcome.OVERFLOW)
        norm = gradients.norm()
        if self.meter:
            self.meter.before_update()
        if self._options.max_grad_norm is not None:
            gradients.clip(self._options.max_grad_norm)
        return Update(optimizer, Outcome.REPAIRED if repaired else Outcome.UPDATED, norm)

    def _veto(self, optimizer: Optimizer) -> Update:
        if not self.step.has_output:
            self.read()
            self.losses = [loss.clone() for loss in self.losses]  # `on_veto` may write to them.
            self.step.on_veto()
        return Update(optimizer, Outcome.VETOED)
