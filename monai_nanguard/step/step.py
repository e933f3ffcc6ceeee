"""Checks one step before each optimizer update and at its end, and undoes a bad step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monai_nanguard import hooks, torch_compat
from monai_nanguard.batches.batch import Batch, is_small
from monai_nanguard.batches.traits import Measurement
from monai_nanguard.finite.monitor import Meter
from monai_nanguard.finite.outliers import Ranges
from monai_nanguard.patching import Undo, undoing
from monai_nanguard.ranks import ddp
from monai_nanguard.ranks.votes import Votes
from monai_nanguard.step import amp, checks
from monai_nanguard.step.accumulation import StepEnd
from monai_nanguard.step.checks import Gradients, OutputCheck
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.exceptions import in_short, must_propagate, release_frames, reports_non_finite
from monai_nanguard.step.optimizer_hooks import OptimizerHooks
from monai_nanguard.step.result import Measures, Outcome, StepResult, Update
from monai_nanguard.step.screen import PROBABILITY_KERNELS, Screen, screened_kernel
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import Numbers, Probe, device_is_lost, non_finite
from monai_nanguard.tensors.nests import batch_versions, tensors_in
from monai_nanguard.torch_compat import parameters_of


@dataclass(frozen=True)
class StepInfo:
    """What an adapter knows of a step before it begins.

    Attributes:
        peek: Returns the outputs that exist so far, where a framework shows them before the step ends.
        ends_window: Says after the step whether it ended an accumulation window, where the framework knows.
        has_output: False if the step returns nothing. The tensor given to `backward` is then checked as the loss.
        has_handlers: Whether a framework's handlers look at the gradients between steps.
        is_unedited: Whether the loop does not know of the guard, so that its lines go on after a bad step.
        continues: Whether the step continues the last step's iteration, with another optimizer.
        pass_length: Gives the steps in one pass over the training data, or `None` if there is no loader.
        on_veto: Is called when an update has been held back.
        is_training: Says whether the calls so far are known to be for training. In an unedited loop they need not be.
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
    is_training: Callable[[], bool] = lambda: True
    repeats_batch: bool = False


def length_of(loader: Any) -> float:
    """The number of batches in one pass, which is infinite where the loader cannot tell."""
    try:
        return len(loader) or math.inf
    except Exception:  # A sampler may raise anything to say that it has no length.
        return math.inf


@dataclass(frozen=True)
class StepRequests:
    """What the run asks of this step, beyond the checks of every step.

    Attributes:
        apply_cures: Adds the hooks of the run's cures. Returns a list, to which the backward pass adds a flag on the
            device for each gradient that it may have repaired.
    """

    lr_factor: float = 1.0
    check_weights: bool = True
    check_moments: bool = False
    measure_batch: bool = False
    lr_cap: float | None = None
    meter: Meter | None = None
    apply_cures: Callable[[list[Undo]], list[Tensor]] = lambda undo: []


class _RaisedElsewhere(BaseException):
    """Ends the step on this rank because another rank raised. `except Exception` must not catch this signal."""


class Step:
    """Measures one step, vetoes its updates if the step is bad, and then undoes what else the step has changed.

    The step is judged before each `optimizer.step()` (`_judge`) and once more at its end (`_conclude`). Each
    judgement reads from the device once. What to do next, such as a rollback, is for `TrainingRun` to decide.

    Attributes:
        info: What the adapter knew of the step before it began.
        probe: Holds the checks that wait for the next read from the device.
        meter: Measures the step for spikes, collapses and stalls, unless the options ignore those.
        outputs: The check of the step's outputs.
        symptoms: What is wrong, apart from the outputs.
        repaired: What was wrong with the gradients or buffers, if they were repaired.
        losses: What the step gave to `backward`.
        updates: The calls of `optimizer.step` so far.
        is_vetoed: Whether an update has been held back. All later updates of the step are then held back too.
        has_suspect_batch: Whether the batch is known to hold NaN or Inf, for which a call may raise.
        raised: Whether an exception ended the step.
        ended_window: Whether an update ended an accumulation window of several steps.
        must_veto: Set this to make the step bad although nothing is wrong with it.
        ends_program: Set this if an exception goes on to end the program, so that no other rank is waited for.
        unrecoverable_error: An exception that reported NaN, and that the other ranks could not be told of.
        result: What happened, once `watching` has ended.
    """

    def __init__(self, context: StepContext, info: StepInfo, requests: StepRequests) -> None:
        self.context, self._model, self._options = context, context.model, context.options
        self.info, self._requests = info, requests
        self.probe, self.meter = Probe(), requests.meter
        self.outputs = OutputCheck(self.probe, self._options.every_loss)
        self.symptoms: list[Symptom] = []
        self.repaired: Symptom | None = None
        self.losses: list[Tensor] = []
        self.updates: list[Update] = []
        self.is_vetoed = self.raised = self.ended_window = self.must_veto = self.has_suspect_batch = False
        self.ends_program = self._in_backward = self._has_zeroed = False
        self._zeroed: list[Tensor] = []
        self._kernels: list[tuple[str, Numbers]] = []
        self.unrecoverable_error: Exception | None = None
        self.result: StepResult

    @contextmanager
    def watching(self) -> Iterator[Step]:
        """Guard the code inside, then set `result`. An exception passes through, unless it shows a bad step."""
        versions = batch_versions(self.info.batch)
        try:
            with undoing() as undo:
                self._begin(undo)
                self._hooks = OptimizerHooks(
                    undo, self._judge, self._adopt, self._requests.lr_factor, self._requests.lr_cap
                )
                self.updates = self._hooks.updates
                self._scalers = amp.ScalerHooks(self.context.start, self._hooks, self._note_loss)
                self._hooks.install(self._model.parts.optimizers)
                if self._model.is_training:
                    self._scalers.install(undo)
                    hooks.intercept(undo, torch.autograd, "backward", self._backward)
                    self._zeroed = self._requests.apply_cures(undo)
                with self._screen(undo) or nullcontext():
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
        self.result = self._conclude(changed_batch=versions != batch_versions(self.info.batch))
        self.release()

    def _begin(self, undo: list[Undo]) -> None:
        """Save what the step can change without an optimizer, such as running statistics."""
        context = self.context
        self._model.refresh()
        context.overflowed.give_back()
        if self._model.parts.wrappers:
            context.passes.begin_step(undo)
        context.accumulation.begin_step(undo)
        if context.has_opened_window:
            context.start, context.window_start, context.has_opened_window = context.window_start, context.start, False
        context.start.save(for_replay=self._options.explain)

    def _screen(self, undo: list[Undo]) -> Screen | None:
        """Keep NaN from the calls that would end the script or its use of the GPU."""
        info, spoil = self.info, None if self.info.has_output else self.spoil
        if self._model.parts.is_on_device or info.is_unedited:
            for name, owner in PROBABILITY_KERNELS.items():
                hooks.intercept(undo, owner, name, partial(screened_kernel, name, self._note_kernel, spoil))
        screen = self.context.batches.screen(info.batch, spoil, info.is_unedited)
        self.has_suspect_batch = screen is not None and screen.refuses
        return screen

    def _note_kernel(self, name: str, was_given_nan: Tensor) -> None:
        self._kernels.append((name, self.probe.copy(was_given_nan)))

    def release(self) -> None:
        """Drop the hooks and losses, whose reference cycle would keep the networks and losses on their device."""
        for name in ("_hooks", "_scalers", "losses"):
            vars(self).pop(name, None)
        if not self.info.has_output:
            self.info = replace(self.info, on_veto=StepInfo.on_veto, is_training=StepInfo.is_training)

    def observe(self, output: Any) -> None:
        """Check an output of the step. Call this before something such as postprocessing can hide a NaN in it."""
        self.outputs.observe(output)

    @property
    def is_in_optimizer(self) -> bool:
        return self._hooks.is_in_optimizer

    def meet(self, optimizer: Optimizer) -> None:
        """Hook an optimizer that has joined the model since the step began."""
        self._hooks.meet(optimizer)

    def blame_batch(self, batch: Any, is_from_loop: bool, was_changed: bool) -> None:
        """Put `batch` into a bad step's result, for a loop whose batch is known only after the step."""
        if fault := self.result.fault:
            fault = replace(fault, is_from_loop=is_from_loop, changed_batch=fault.changed_batch or was_changed)
            if batch is not self.result.batch:
                traits = self.context.batches.measure(batch)
                fault = replace(fault, traits=traits, bad_fields=self.context.batches.bad_fields(traits))
                self.result = replace(self.result, batch=batch, traits=traits)
            self.result = replace(self.result, fault=fault)

    def spoil(self, symptom: Symptom) -> bool:
        """Make the step bad, so that a call can go on with made-up values. Returns False if it may be a validation."""
        if may_go_on := self.info.is_training():
            self._note(symptom)
        return may_go_on

    def _note(self, symptom: Symptom) -> None:
        if symptom not in self.symptoms:
            self.symptoms.append(symptom)

    def _adopt(self, optimizer: Optimizer) -> bool:
        return self.context.adopt(optimizer, [update.optimizer for update in self.updates])

    def _is_sign_of_bad_step(self, error: Exception) -> bool:
        if must_propagate(error) or device_is_lost(self._model.parts.devices):
            return False
        self._read()
        batches = self.context.batches
        is_known = self.is_vetoed or self.outputs.symptoms() or reports_non_finite(error)
        return bool(is_known or batches.bad_fields(batches.measure(self.info.batch)))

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
        if not self.info.has_output:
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
            with self.context.passes.backward() if self._model.parts.wrappers else nullcontext():
                # Anomaly detection would end an unedited script for a NaN that is about to be skipped.
                is_fatal = self.info.is_unedited and torch.is_anomaly_enabled()
                with torch.autograd.set_detect_anomaly(True, check_nan=False) if is_fatal else nullcontext():
                    backward(*args, **kwargs)
        finally:
            self._in_backward = False
        if not (self._model.parts.optimizers or self._model.parts.scalers):
            self._withhold_bad_gradients()
        return self.context.accumulation.after_backward()

    def _withhold_bad_gradients(self) -> None:
        """Zero the gradients of a bad step that has no optimizer, since an update by hand cannot be vetoed."""
        gradients = Gradients(self._model.weights, self.probe)
        self._read()
        self._check_gradients(gradients)
        # Bad gradients reach every rank. A bad loss may not, and the ranks' weights must stay the same.
        if self.symptoms or (self._is_bad() and self.context.ranks.size == 1):
            self.context.clear_gradients(keep_tensors=True)

    def _judge(self, optimizer: Optimizer, loss: Any, refused: bool) -> Update:
        """Decide, with the other ranks, whether the optimizer may use its gradients."""
        had_window, lost_micro_batch = self.context.accumulation.close(optimizer)
        self.ended_window |= had_window
        if self.is_vetoed:
            return self._vetoed_update(optimizer)
        self.observe(self.info.peek())
        if self._options.output_transform is None and loss is not None:
            self.observe({"loss": loss})
        gradients = Gradients(() if refused else parameters_of(optimizer), self.probe)
        fused = amp.FusedScale(optimizer, self.probe)
        self._read()
        overflow, repaired = refused or fused.overflowed(), False
        if overflow and non_finite(self.losses):
            self.symptoms.append(Symptom(Kind.LOSS))
        elif not overflow:
            if scale := fused.scale():
                gradients.allow_for_scale(scale)
            repaired = self._check_gradients(gradients)
            if self.meter and not (self._is_bad() or lost_micro_batch):
                self.meter.judge_gradients(optimizer, gradients.norm(), *gradients.live())
        own = Votes(at_optimizer=True, bad=self._is_bad(), overflow=overflow, lost_micro_batch=lost_micro_batch)
        agreed = self._agree(own)
        self.is_vetoed = agreed.bad
        if agreed.raised:
            raise _RaisedElsewhere
        if agreed.bad:
            return self._vetoed_update(optimizer)
        if agreed.lost_micro_batch or agreed.overflow:
            is_dropped = agreed.lost_micro_batch or not overflow
            return Update(optimizer, Outcome.DROPPED if is_dropped else Outcome.OVERFLOW)
        norm = gradients.norm()
        if self.meter:
            self.meter.before_update()
        if self._options.max_grad_norm is not None:
            gradients.clip(self._options.max_grad_norm)
        return Update(optimizer, Outcome.REPAIRED if repaired else Outcome.UPDATED, norm)

    def _vetoed_update(self, optimizer: Optimizer) -> Update:
        """Return a vetoed `Update`, for `OptimizerHooks` to block. Calls `on_veto` if the step has no output."""
        if not self.info.has_output:
            self._read()
            self.losses = [loss.clone() for loss in self.losses]  # `on_veto` may write to them.
            self.info.on_veto()
        return Update(optimizer, Outcome.VETOED)

    def _read(self) -> None:
        flags = [self.probe.copy(self._zeroed.pop()) for _ in range(len(self._zeroed))]
        self.probe.read()
        self._has_zeroed |= any(flag.values[0] for flag in flags)
        while self._kernels:
            name, was_given_nan = self._kernels.pop()
            if was_given_nan.values[0]:
                self._note(Symptom(Kind.KERNEL, detail=name))
        self.outputs.settle()

    def _check_gradients(self, gradients: Gradients) -> bool:
        """Note a symptom if the gradients cannot be used. Returns whether they can because they were repaired."""
        if symptom := gradients.symptom(self._model.name_of):
            self.symptoms.append(symptom)
        elif self._has_zeroed:
            self.repaired = Symptom(Kind.GRADIENTS)
        return symptom is None and self._has_zeroed

    def _is_more_than_spike(self) -> bool:
        return bool(self.symptoms or self.outputs.symptoms()) or self.must_veto

    def _is_bad(self) -> bool:
        return self._is_more_than_spike() or self.is_vetoed or (self.meter is not None and self.meter.skips)

    def _agree(self, votes: Votes) -> Votes:
        """Combine this rank's votes with those of the other ranks."""
        if not self._model.parts.wrappers:
            return votes
        with self.context.passes.vote():
            return self.context.ranks.agree(votes)

    def _conclude(self, changed_batch: bool) -> StepResult:
        """Make the last checks with one read from the device, vote with the other ranks, and undo a bad step."""
        context, model, info, probe, updates = self.context, self._model, self.info, self.probe, tuple(self.updates)
        model.refresh()
        outcomes = {update.outcome for update in updates}
        grad_norm = max((update.grad_norm for update in updates if update.grad_norm is not None), default=None)
        reached = [update.optimizer for update in updates]
        check_moments = self._requests.check_moments or checks.may_overflow_moments(model, grad_norm)
        check = checks.StateCheck(model, probe, weights=self._requests.check_weights, moments=check_moments)
        waiting = self._waiting_gradients(reached)
        scales = amp.queue_scales(model.parts, probe)
        measures_batch = (self._requests.measure_batch or Outcome.OVERFLOW in outcomes) and is_small(info.batch)
        measurement = self._measure_batch() if measures_batch else None
        if self.meter:
            self.meter.queue_end(probe)
        for candidate in (unproven := [one for one in context.copies.candidates if not one.is_proven]):
            candidate.queue(probe)
        self._read()
        for candidate in unproven:
            candidate.compare()

        traits = measurement.traits() if measurement else None
        scale = min((numbers.values[0] for numbers in scales), default=None)
        overflowed = [o for o, gradients in waiting.items() if not math.isfinite(gradients.norm())] if scales else []
        for gradients in () if scales or self.is_vetoed else waiting.values():
            self._check_gradients(gradients)
        reports_overflow = self._judge_overflow(Outcome.OVERFLOW in outcomes, bool(overflowed), scale)
        self._judge_state(check)
        bad_moments = {} if self._is_bad() else check.bad_moments()
        if self.meter and not self._is_bad():
            norms = {} if scales else {optimizer: gradients.norm() for optimizer, gradients in waiting.items()}
            self.meter.judge_end(check.weight_norms.values, check.variance_norms(), norms, self.outputs.loss)
        own = Votes(
            bad=self._is_bad(),
            raised=self.raised and not info.is_unedited,
            repaired=self.repaired is not None,
            bad_moments=bool(bad_moments),
            open_overflow=bool(overflowed),
            needs_old_scale=self._is_bad() and not reports_overflow,
            non_finite=self._is_more_than_spike(),
            has_pending_fault=self.meter is not None and self.meter.has_pending_fault,
        )
        agreed, others_reached = self._agree_at_end(own)
        is_spike = agreed.bad and self.meter is not None and not agreed.non_finite
        if agreed.bad_moments and not agreed.bad:
            self._reset_moments(bad_moments)
            agreed = replace(agreed, bad=self._options.policy == "stop", needs_old_scale=True)

        with_gradients = [o for o, gradients in waiting.items() if o is not None and gradients.norm() != 0]
        waiting_steps = 0 if any(outcome.changes_weights for outcome in outcomes) else context.accumulation.good_steps
        ends_window = True if others_reached else info.ends_window()
        context.accumulation.end_step(StepEnd(agreed.bad, self.raised, reached, with_gradients, ends_window))
        context.has_opened_window = context.accumulation.good_steps == 1
        if agreed.bad:
            self._undo(waiting_steps, keep_scale=not agreed.needs_old_scale)
        else:
            self._finish_good_step(outcomes, waiting_steps, overflowed if agreed.open_overflow else None)
            if traits and Outcome.OVERFLOW not in outcomes and not (agreed.open_overflow or agreed.repaired):
                context.batches.note_good_batch(traits)
        fault = None
        if (agreed.bad or agreed.repaired or agreed.bad_moments) and not is_spike:
            shown = self.outputs.symptoms()
            hidden = [symptom for symptom in self.symptoms if not (shown and symptom.kind is Kind.LOSS)]
            symptoms = [*shown, *hidden] or list(filter(None, [self.repaired]))
            traits = traits or context.batches.measure(info.batch)
            fault = context.describe_fault(
                symptoms,
                traits,
                updates,
                changed_batch=changed_batch,
                reports_overflow=reports_overflow,
                passed_over=self._was_passed_over(updates),
                repeats_batch=info.repeats_batch,
            )
        return StepResult(
            iteration=info.iteration,
            epoch=info.epoch,
            batch=info.batch,
            start=context.start,
            is_bad=agreed.bad,
            updates=updates,
            reached_optimizer=bool(updates) or others_reached,
            ended_window=self.ended_window,
            measures=Measures(self.outputs.loss, grad_norm, check.weight_norm(), scale, check.weight_norms.values),
            traits=traits,
            fault=fault,
            is_spike=is_spike,
            has_pending_fault=agreed.has_pending_fault,
        )

    def _judge_state(self, check: checks.StateCheck) -> None:
        """Note bad weights and buffers. A buffer without running statistics may be allowed or restored instead."""
        model, start = self._model, self.context.start
        symptoms = check.symptoms(start)
        slots = check.bad_buffers() if [symptom.kind for symptom in symptoms] == [Kind.BUFFERS] else []
        if not slots or self._is_bad() or not model.is_training or any(map(model.is_statistic, slots)):
            self.symptoms += symptoms
            return
        for slot in filter(start.was_non_finite, slots):  # The program keeps a NaN there, such as a score.
            model.allow(slot)
        if slots := check.bad_buffers():
            symptom = Symptom(Kind.BUFFERS, tuple(map(model.name_of_slot, slots)))
            if self._options.policy != "stop" and all(map(start.has_copy, slots)):
                start.restore_buffers(slots)
                self.repaired = self.repaired or symptom
            else:
                self.symptoms.append(symptom)

    def _was_passed_over(self, updates: tuple[Update, ...]) -> bool:
        """Whether the program has left out its backward pass, or an update that it makes in every other step."""
        if updates or self.raised or not self._model.parts.optimizers:
            return False
        return not (self.losses and self.context.accumulation.accumulates)

    def _measure_batch(self) -> Measurement:
        batch = Batch(self.info.batch, self._options.name_key)
        measurement = Measurement(batch, self.probe)
        if self.meter:
            self.meter.ranges = Ranges(batch, measurement, self.probe)
        return measurement

    def _agree_at_end(self, own: Votes) -> tuple[Votes, bool]:
        """The ranks' last vote, and whether another rank called an optimizer that this one left out."""
        if self.unrecoverable_error:
            return own, False
        others_reached = False
        while True:
            # The step may have returned by its own check.
            if own.bad and not self.raised and not self.is_vetoed:
                self.context.passes.catch_up()
            agreed = self._agree(own)
            if not agreed.at_optimizer:
                return agreed, others_reached
            others_reached = True
            if self.raised and not agreed.raised:
                self.context.passes.catch_up()

    def _waiting_gradients(self, reached: list[Optimizer]) -> dict[Any, Gradients]:
        """The gradients that no optimizer has used in this step, as in the middle of an accumulation window."""
        model = self._model
        if self.raised or not model.is_training:
            return {}
        if not model.parts.optimizers:
            return {None: Gradients(model.weights, self.probe)}
        return {o: Gradients(parameters_of(o), self.probe) for o in model.parts.optimizers if o not in reached}

    def _judge_overflow(self, was_skipped: bool, is_waiting: bool, scale: float | None) -> bool:
        """Returns whether the output is bad only because it reports the overflow, as a gradient norm does."""
        if not (was_skipped or is_waiting):
            return False
        if symptom := amp.symptom_of_overflow(self.losses, scale if was_skipped else None):
            self._note(symptom)
        return not symptom and was_skipped and bool(self.losses) and self._is_bad() and not self.is_vetoed

    def _reset_moments(self, own: dict[str, Tensor]) -> None:
        """Reset the optimizer state of parameters that are bad on any rank, so that the ranks' weights stay equal."""
        weights, bad = self._model.all_weights, set(map(id, own.values()))
        places = self.context.ranks.gather([index for index, weight in enumerate(weights) if id(weight) in bad])
        checks.reset_moments(self._model, [weights[index] for index in set().union(*places)])
        if own:
            self.symptoms.append(Symptom(Kind.OPTIMIZER_STATE, tuple(own)))

    def _undo(self, waiting_steps: int, keep_scale: bool) -> None:
        """Restore the buffers and, unless `keep_scale`, the loss scales, and clear the gradients."""
        self.context.rewind_buffers(waiting_steps, keep_scale)
        self.context.clear_gradients(keep_tensors=self.info.is_unedited)
        ddp.reset_compression(self._model.parts.wrappers)
        if self.raised:
            amp.forget_step(self._model.parts)

    def _finish_good_step(self, outcomes: set[Outcome], waiting_steps: int, overflowed: list[Any] | None) -> None:
        if self._model.parts.wrappers:
            self.context.passes.end_good_step()
        if outcomes == {Outcome.DROPPED}:
            self.context.rewind_buffers(waiting_steps)
        if Outcome.OVERFLOW in outcomes or Outcome.REPAIRED in outcomes:
            ddp.reset_compression(self._model.parts.wrappers)
        must_hide = bool(outcomes & {Outcome.OVERFLOW, Outcome.DROPPED}) or (overflowed and self.info.has_handlers)
        if must_hide and not self.info.is_unedited:
            waiting = [optimizer for optimizer in overflowed or () if optimizer is not None]
            self.context.overflowed.hide(self._model, waiting, also_waiting=self.info.has_handlers)
