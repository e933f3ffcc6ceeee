"""The end of a step: the last checks, the ranks' last vote, and undoing the step if it is bad."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from monai_nanguard.batches.batch import Batch, is_small
from monai_nanguard.batches.traits import Measurement
from monai_nanguard.finite.outliers import Ranges
from monai_nanguard.ranks import ddp
from monai_nanguard.ranks.votes import Votes
from monai_nanguard.step import amp, checks
from monai_nanguard.step.accumulation import StepEnd
from monai_nanguard.step.checks import Gradients
from monai_nanguard.step.findings import Findings
from monai_nanguard.step.result import Measures, Outcome, StepResult, Update
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.torch_compat import parameters_of

if TYPE_CHECKING:
    from monai_nanguard.step.step import StepInfo, StepRequests


class Conclusion:
    """Ends one step, with one read from the device."""

    def __init__(self, found: Findings, step: StepInfo, extras: StepRequests) -> None:
        self._found, self._step, self._extras = found, step, extras
        self._context, self._model, self._options = found.context, found.context.model, found.context.options

    def result(self, updates: tuple[Update, ...], changed_batch: bool) -> StepResult:
        found, context, model, step = self._found, self._context, self._model, self._step
        probe = found.probe
        model.refresh()
        outcomes = {update.outcome for update in updates}
        grad_norm = max((update.grad_norm for update in updates if update.grad_norm is not None), default=None)
        reached = [update.optimizer for update in updates]
        check_moments = self._extras.check_moments or checks.may_overflow_moments(model, grad_norm)
        check = checks.StateCheck(model, probe, weights=self._extras.check_weights, moments=check_moments)
        waiting = self._waiting_gradients(reached)
        scales = amp.queue_scales(model.parts, probe)
        measures_batch = (self._extras.measure_batch or Outcome.OVERFLOW in outcomes) and is_small(step.batch)
        measurement = self._measure_batch() if measures_batch else None
        if found.meter:
            found.meter.queue_end(probe)
        context.copies.queue(probe)
        found.read()
        context.copies.compare()

        traits = measurement.traits() if measurement else None
        scale = min((numbers.values[0] for numbers in scales), default=None)
        overflowed = [o for o, gradients in waiting.items() if not math.isfinite(gradients.norm())] if scales else []
        for gradients in () if scales or found.is_vetoed else waiting.values():
            found.check_gradients(gradients)
        reports_overflow = self._judge_overflow(Outcome.OVERFLOW in outcomes, bool(overflowed), scale)
        self._judge_state(check)
        bad_moments = {} if found.is_bad() else check.bad_moments()
        if found.meter and not found.is_bad():
            found.meter.judge_end(check, {} if scales else waiting, found.outputs.loss)
        own = Votes(
            bad=found.is_bad(),
            raised=found.raised and not step.is_unedited,
            repaired=found.repaired is not None,
            bad_moments=bool(bad_moments),
            open_overflow=bool(overflowed),
            needs_old_scale=found.is_bad() and not reports_overflow,
            non_finite=found.is_more_than_spike(),
            has_pending_fault=found.meter is not None and found.meter.has_pending_fault,
        )
        agreed, others_reached = self._agree_at_end(own)
        is_spike = agreed.bad and found.meter is not None and not agreed.non_finite
        if agreed.bad_moments and not agreed.bad:
            self._reset_moments(bad_moments)
            agreed = replace(agreed, bad=self._options.policy == "stop", needs_old_scale=True)

        with_gradients = [o for o, gradients in waiting.items() if o is not None and gradients.norm() != 0]
        waiting_steps = 0 if any(outcome.changes_weights for outcome in outcomes) else context.accumulation.good_steps
        ends_window = True if others_reached else step.ends_window()
        context.accumulation.end_step(StepEnd(agreed.bad, found.raised, reached, with_gradients, ends_window))
        context.has_opened_window = context.accumulation.good_steps == 1
        if agreed.bad:
            self._undo(waiting_steps, keep_scale=not agreed.needs_old_scale)
        else:
            self._finish_good_step(outcomes, waiting_steps, overflowed if agreed.open_overflow else None)
            if traits and Outcome.OVERFLOW not in outcomes and not (agreed.open_overflow or agreed.repaired):
                context.batches.note_good_batch(traits)
        fault = None
        if (agreed.bad or agreed.repaired or agreed.bad_moments) and not is_spike:
            shown = found.outputs.symptoms()
            hidden = [symptom for symptom in found.symptoms if not (shown and symptom.kind is Kind.LOSS)]
            symptoms = [*shown, *hidden] or list(filter(None, [found.repaired]))
            traits = traits or context.batches.measure(step.batch)
            fault = context.describe_fault(
                symptoms,
                traits,
                updates,
                changed_batch=changed_batch,
                reports_overflow=reports_overflow,
                passed_over=self._was_passed_over(updates),
                repeats_batch=step.repeats_batch,
            )
        return StepResult(
            iteration=step.iteration,
            epoch=step.epoch,
            batch=step.batch,
            start=context.start,
            is_bad=agreed.bad,
            updates=updates,
            reached_optimizer=bool(updates) or others_reached,
            ended_window=found.ended_window,
            measures=Measures(found.outputs.loss, grad_norm, check.weight_norm(), scale, check.weight_norms.values),
            traits=traits,
            fault=fault,
            is_spike=is_spike,
            has_pending_fault=agreed.has_pending_fault,
        )

    def _judge_state(self, check: checks.StateCheck) -> None:
        """In a step that is finite otherwise, a buffer that holds no running statistics is no reason to undo it."""
        found, model, start = self._found, self._model, self._context.start
        symptoms = check.symptoms(start)
        slots = check.bad_buffers() if [symptom.kind for symptom in symptoms] == [Kind.BUFFERS] else []
        if not slots or found.is_bad() or not model.is_training or any(map(model.is_statistic, slots)):
            found.symptoms += symptoms
            return
        for slot in filter(start.was_non_finite, slots):  # The program keeps a NaN there, such as a score.
            model.allow(slot)
        if slots := check.bad_buffers():
            symptom = Symptom(Kind.BUFFERS, tuple(map(model.name_of_slot, slots)))
            if self._options.policy != "stop" and all(map(start.has_copy, slots)):
                start.restore_buffers(slots)
                found.repaired = found.repaired or symptom
            else:
                found.symptoms.append(symptom)

    def _was_passed_over(self, updates: tuple[Update, ...]) -> bool:
        """Whether the program has left out its backward pass, or an update that it makes in every other step."""
        if updates or self._found.raised or not self._model.parts.optimizers:
            return False
        return not (self._found.losses and self._context.accumulation.accumulates)

    def _measure_batch(self) -> Measurement:
        found, batch = self._found, Batch(self._step.batch, self._options.name_key)
        measurement = Measurement(batch, found.probe)
        if found.meter:
            found.meter.ranges = Ranges(batch, measurement, found.probe)
        return measurement

    def _agree_at_end(self, own: Votes) -> tuple[Votes, bool]:
        """The ranks' last vote, and whether another rank called an optimizer that this one left out."""
        if self._found.unrecoverable_error:
            return own, False
        others_reached = False
        while True:
            # The step may have returned by its own check.
            if own.bad and not self._found.raised and not self._found.is_vetoed:
                self._context.passes.catch_up()
            agreed = self._found.agree(own)
            if not agreed.at_optimizer:
                return agreed, others_reached
            others_reached = True
            if self._found.raised and not agreed.raised:
                self._context.passes.catch_up()

    def _waiting_gradients(self, reached: list[Optimizer]) -> dict[Any, Gradients]:
        """The gradients that no optimizer has used in this step, as in the middle of an accumulation window."""
        model = self._model
        if self._found.raised or not model.is_training:
            return {}
        if not model.parts.optimizers:
            return {None: Gradients(model.weights, self._found.probe)}
        return {o: Gradients(parameters_of(o), self._found.probe) for o in model.parts.optimizers if o not in reached}

    def _judge_overflow(self, was_skipped: bool, is_waiting: bool, scale: float | None) -> bool:
        """Returns whether the output is bad only because it reports the overflow, as a gradient norm does."""
        if not (was_skipped or is_waiting):
            return False
        symptom = amp.symptom_of_overflow(self._found.losses, scale if was_skipped else None)
        if symptom and symptom not in self._found.symptoms:
            self._found.symptoms.append(symptom)
        return (
            not symptom
            and was_skipped
            and bool(self._found.losses)
            and self._found.is_bad()
            and not self._found.is_vetoed
        )

    def _reset_moments(self, own: dict[str, Tensor]) -> None:
        """Every rank resets the same parameters, or their weights would drift apart."""
        weights, bad = self._model.all_weights, set(map(id, own.values()))
        places = self._context.ranks.gather([index for index, weight in enumerate(weights) if id(weight) in bad])
        checks.reset_moments(self._model, [weights[index] for index in set().union(*places)])
        if own:
            self._found.symptoms.append(Symptom(Kind.OPTIMIZER_STATE, tuple(own)))

    def _undo(self, waiting_steps: int, keep_scale: bool) -> None:
        self._context.rewind_buffers(waiting_steps, keep_scale)
        self._context.clear_gradients(keep_tensors=self._step.is_unedited)
        ddp.reset_compression(self._model.parts.wrappers)
        if self._found.raised:
            amp.forget_step(self._model.parts)

    def _finish_good_step(self, outcomes: set[Outcome], waiting_steps: int, overflowed: list[Any] | None) -> None:
        self._context.passes.end_good_step()
        if outcomes == {Outcome.DROPPED}:
            self._context.rewind_buffers(waiting_steps)
        if Outcome.OVERFLOW in outcomes or Outcome.REPAIRED in outcomes:
            ddp.reset_compression(self._model.parts.wrappers)
        must_hide = bool(outcomes & {Outcome.OVERFLOW, Outcome.DROPPED}) or (overflowed and self._step.has_handlers)
        if must_hide and not self._step.is_unedited:
            waiting = [optimizer for optimizer in overflowed or () if optimizer is not None]
            self._context.overflowed.hide(self._model, waiting, also_waiting=self._step.has_handlers)
