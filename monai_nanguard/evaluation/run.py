"""One run of a validation or an inference: its steps are watched, and a bad batch is narrowed down to its bad cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Batch
from monai_nanguard.data.loading import Delivery, PartlyLoaded, delivery_of
from monai_nanguard.data.reporting import FIX, named
from monai_nanguard.data.splitting import CannotSplit, select
from monai_nanguard.errors import NanGuardError
from monai_nanguard.evaluation.predictions import CheckPlan, EndStep, PredictionCheck, kinds_in_batch, parameterless
from monai_nanguard.explain.explainer import Explainer, RankReport, RunFacts
from monai_nanguard.explain.precision import in_float32
from monai_nanguard.explain.replay import NoReplay, ReplayableStep, if_allowed
from monai_nanguard.guard import damaged_samples
from monai_nanguard.guard.base import GuardState
from monai_nanguard.incidents.recorder import now
from monai_nanguard.incidents.records import AffectedFile, Incident, Sample
from monai_nanguard.ranks.votes import world_size
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.exceptions import must_propagate, release_frames
from monai_nanguard.step.fault import Fault
from monai_nanguard.step.result import StepResult
from monai_nanguard.step.step import Step, StepInfo, StepRequests
from monai_nanguard.tensors.fused import device_is_lost, non_finite_kinds
from monai_nanguard.tensors.nests import shallow_copy

_NAME_THE_OPTION = ' With bad_cases="exclude", the guard leaves such a case out and scores the others.'


@dataclass(frozen=True)
class Attempt:
    """One call of the step, on a batch or on a part of it.

    Attributes:
        damaged: If the result is bad, the non-finite or blank samples that can account for it.
        can_split: Whether the step can be called again on a part of the batch.
        may_be_overflow: Whether sound data has failed under float16 autocast, so that the step is called in float32.
    """

    result: StepResult
    again: ReplayableStep | NoReplay
    damaged: tuple[int, ...] = ()
    can_split: bool = False
    may_be_overflow: bool = False


@dataclass(frozen=True)
class LeftOut:
    """An incident, still without an action, and the names of the cases that were left out because of the fault."""

    incident: Incident
    cases: tuple[str, ...]


@dataclass
class RankFindings:
    """What one rank has met in a run.

    Attributes:
        fatal: The failure that leaves the run without a result.
        left_out: The cases that were left out.
        cases: How many cases there were.
        good_steps: How many calls of the step gave a good result.
    """

    fatal: RankReport | None = None
    left_out: list[LeftOut] = field(default_factory=list)
    cases: int = 0
    good_steps: int = 0


# Calls the step, through `EvaluationRun.watch`, on a batch that holds these positions of the loader's batch.
TryBatch = Callable[[Any, Sequence[int]], Attempt]


class EvaluationRun:
    """The steps of one run.

    Args:
        run_facts: Returns the run's id, step and rank, for an explanation.
        talks_to_ranks: Whether the step has collectives of its own, or `None` until a step has shown it. Such a step
            must be called exactly once for each batch, and to its end.
        on_retry: Is called when float32 has saved a batch, with a function that explains the overflow.
        containers: See `CheckPlan`.

    Attributes:
        check: The `PredictionCheck` of the step that is running now.
        has_bad_target: Whether a target of that step holds NaN or Inf.
    """

    def __init__(
        self,
        guard: GuardState,
        context: StepContext,
        explainer: Explainer,
        run_facts: Callable[[], RunFacts],
        is_inference: bool,
        talks_to_ranks: bool | None,
        on_retry: Callable[[Callable[[], Incident]], None],
        containers: tuple[nn.Module, ...] = (),
    ) -> None:
        self._on_retry, self._is_retry = on_retry, False
        self._guard, self.context, self._explainer, self._run_facts = guard, context, explainer, run_facts
        self.is_inference, self.talks_to_ranks = is_inference, talks_to_ranks
        options, networks = guard.options, context.model.parts.networks
        self.leaves_out = options.policy != "stop" if is_inference else options.bad_cases == "exclude"
        self._plan = CheckPlan(parameterless(networks), containers, reads_early=is_inference)
        self._modules = [module for network in networks for module in network.modules()]
        self.findings = RankFindings()
        self.check: PredictionCheck | None = None
        self.has_bad_target, self._is_first_step = False, True
        # The batch that is being narrowed down, its record, and its rows by their position in the loader's batch.
        self._whole: tuple[Batch, Delivery | None, dict[int, int]] = Batch(None), None, {}

    def run_batch(self, batch: Any, try_batch: TryBatch, iteration: int, epoch: int) -> None:
        """Call `try_batch` on the batch and, after a bad result, on the parts of the batch that may still be good."""
        positions: Sequence[int] | None = None
        if isinstance(batch, PartlyLoaded):
            if batch.batch is None and self.talks_to_ranks:
                reason = next(iter(batch.unloaded.values()))[0].reason
                raise NanGuardError(f"{reason}. The other ranks wait for its step, so fix the case.")
            for position, (file, case) in batch.unloaded.items():
                self._note_unloaded(position, file, case, iteration, epoch)
            if batch.batch is None:
                return
            batch, positions = batch.batch, batch.positions
        size, kept = max(Batch(batch).size, 1), shallow_copy(batch)
        self.findings.cases += size
        positions = positions if positions and len(positions) == size else range(size)
        attempt = try_batch(batch, positions)
        if attempt.result.is_bad:
            self._whole = Batch(kept), delivery_of(kept), {position: row for row, position in enumerate(positions)}
            if not self._is_good_in_float32(kept, positions, attempt, try_batch):
                self._narrow_down(kept, positions, attempt, try_batch)
                self._guard.last_step_ok = False
            self._whole = Batch(None), None, {}

    def _is_good_in_float32(self, batch: Any, positions: Sequence[int], attempt: Attempt, try_batch: TryBatch) -> bool:
        """Call the step again if it may have overflowed. Returns whether that has given the batch its result."""
        if not attempt.may_be_overflow:
            return False
        self._is_retry = True
        try:
            is_good = not try_batch(shallow_copy(batch), positions).result.is_bad
        except torch.OutOfMemoryError:
            return False
        finally:
            self._is_retry = False
        if is_good:
            self._on_retry(lambda: self._explain(attempt, positions).incident)
        return is_good

    def watch(
        self,
        step: StepInfo,
        call: Callable[[], Any],
        checked: Callable[[Any], Any],
        again: ReplayableStep | NoReplay,
        may_train: bool = False,
    ) -> tuple[Any, Attempt]:
        """Run `call` and check what `checked` picks from its output. With `may_train`, an update means training."""
        self._explainer.before_step(self.context.model.parts)
        watch = Step(self.context, step, StepRequests(check_weights=self._is_first_step))  # Weights stay fixed.
        ends_step = (self.leaves_out or self.is_inference) and self.talks_to_ranks is False
        bad_input, self.has_bad_target = kinds_in_batch(Batch(step.batch))
        plan = replace(
            self._plan,
            bad_input=bad_input,
            ends_step=ends_step,
            may_train=may_train and not (self.findings.good_steps or self.is_inference),
        )
        modes = [module.training for module in self._modules] if ends_step else []
        self._is_first_step, collectives, output, has_returned = False, self._collectives(), None, False
        check = self.check = PredictionCheck(plan)
        try:
            with watch.watching(), check.watching():
                try:
                    with in_float32(self.context.model.parts.networks) if self._is_retry else nullcontext():
                        output, has_returned = call(), True
                    (watch if may_train and watch.updates else check).observe(checked(output))
                except Exception as error:  # Whatever a bad prediction makes go wrong later is no news.
                    if must_propagate(error) or device_is_lost(self.context.model.parts.devices) or not check.is_bad():
                        raise
                    release_frames(error)
                except EndStep:
                    pass
                watch.must_veto = not (may_train and watch.updates) and check.is_bad()
        finally:
            self.check = None
        if has_returned and collectives is not None:
            self.talks_to_ranks = self._collectives() != collectives
        for module, training in () if has_returned else zip(self._modules, modes, strict=False):
            module.training = training  # The step may have been about to call `train()` again.
        self._guard.last_step_ok = not watch.result.is_bad
        self.findings.good_steps += not watch.result.is_bad
        if may_train and watch.result.updates:
            return output, Attempt(watch.result, again)
        return output, self._attempt(watch.result, check, again)

    def _collectives(self) -> float | None:
        """A count of this rank's collectives, or `None` where a change would not show that the step has its own."""
        if world_size() == 1 or self.talks_to_ranks:
            return None
        wrappers = self.context.model.parts.wrappers
        if any(wrapper.will_sync_module_buffers() for wrapper in wrappers):  # Once, after training.
            return None
        return torch_compat.collectives_so_far(dist.group.WORLD)

    def _attempt(self, result: StepResult, check: PredictionCheck, again: ReplayableStep | NoReplay) -> Attempt:
        fault = result.fault
        if fault is None or not result.is_bad:
            return Attempt(result, again)
        fields = fault.bad_fields
        if check.network_failed:  # A NaN in a label cannot make a network's output bad.
            fields = () if check.input_was_finite else tuple(bad for bad in fields if bad.role != "target")
        fault = replace(fault, symptoms=(*check.symptoms(), *fault.symptoms), bad_fields=fields)
        can_split = isinstance(again, ReplayableStep) and not (fault.changed_batch or self.context.found.draws_data)
        again = check.replayable(again) if isinstance(again, ReplayableStep) else again
        damaged, can_split = _damaged(fault), can_split and not self.talks_to_ranks
        is_sound = not (fields or fault.bad_weights or fault.bad_state)
        may_retry = can_split and self.leaves_out and self._guard.options.policy == "rollback"
        may_be_overflow = may_retry and is_sound and (check.saw_float16 or self._is_retry)
        return Attempt(replace(result, fault=fault), again, damaged, can_split, may_be_overflow)

    def can_leave_out(self, attempt: Attempt) -> bool:
        """Whether a bad result's cases may be left out. Leaving out a model's own failure would raise its score."""
        return self.leaves_out and (self.is_inference or (bool(attempt.damaged) and not self.talks_to_ranks))

    def _narrow_down(self, batch: Any, positions: Sequence[int], attempt: Attempt, try_batch: TryBatch) -> None:
        if not self.can_leave_out(attempt):
            self.findings.fatal = self.findings.fatal or self._fatal(self._explain(attempt, positions), attempt.damaged)
            return
        size, damaged = len(positions), attempt.damaged
        others = [index for index in range(size) if index not in damaged]
        groups = list(filter(None, [others, *([index] for index in damaged)])) if damaged else [[i] for i in others]
        try:
            parts = [select(batch, group, size) for group in groups] if size > 1 and attempt.can_split else []
        except CannotSplit:
            parts = []
        for group, part in zip(groups, parts, strict=False):
            own_positions = [positions[index] for index in group]
            try:
                own = try_batch(shallow_copy(part), own_positions)
            except (RuntimeError, ValueError, IndexError) as error:
                if group is not groups[0] or must_propagate(error):
                    raise
                parts = []  # The step needs batches of the full size, or the first axis was not the samples'.
                break
            if own.result.is_bad and not self._is_good_in_float32(part, own_positions, own, try_batch):
                self._narrow_down(part, own_positions, own, try_batch)
        if not parts:
            self._leave_out(attempt, positions)

    def _explain(self, attempt: Attempt, positions: Sequence[int]) -> RankReport:
        again = if_allowed(attempt.again, self.context)
        again = NoReplay.RANKS_WAIT if self.talks_to_ranks else again
        report = self._explainer.explain(attempt.result, again, self._run_facts())
        known = (sample for sample in report.incident.samples if sample.index < len(positions))
        samples = tuple(self._sample(positions[sample.index], sample.name) for sample in known)
        source = self._whole[1].source() if self._whole[1] else None
        evidence = {**report.incident.evidence, **({"dataset": source.identity} if source else {})}
        incident, fault = replace(report.incident, samples=samples, evidence=evidence), attempt.result.fault
        if fault and fault.bad_fields and incident.cause == "bad_input" and not fault.changed_batch:
            incident = damaged_samples.with_advice(self._guard, incident, fault, self._whole[1])
        return replace(report, incident=incident)

    def _sample(self, position: int, name: str | None) -> Sample:
        batch, delivery, rows = self._whole
        (sample,) = named([Sample(rows[position], name)], batch, batch.fields, delivery)
        return replace(sample, index=position)

    def _fatal(self, report: RankReport, is_damaged: object) -> RankReport:
        if not is_damaged or self.is_inference or self.leaves_out:
            return report
        return replace(report, incident=replace(report.incident, advice=report.incident.advice + _NAME_THE_OPTION))

    def _leave_out(self, attempt: Attempt, positions: Sequence[int]) -> None:
        incident = self._explain(attempt, positions).incident
        names = Batch(attempt.result.batch, self._guard.options.name_key).names()
        samples = tuple(map(self._sample, positions, names or [None]))
        where = f" on rank {incident.rank}" if world_size() > 1 else ""
        cases = tuple(s.name or f"sample {s.index} of batch {incident.iteration}{where}" for s in samples)
        evidence = incident.evidence
        if len(cases) > 1:
            evidence = {**evidence, "outcome": f"The batch cannot be split, so its {len(cases)} cases are left out."}
        incident = replace(incident, samples=incident.samples or samples, evidence=evidence)
        self.findings.left_out.append(LeftOut(incident, cases))

    def _note_unloaded(self, position: int, file: AffectedFile, case: str, iteration: int, epoch: int) -> None:
        run_facts, findings, name = self._run_facts(), self.findings, file.name or case
        evidence = {
            "time": now(),
            "world_size": run_facts.world_size,
            "symptom": "a case failed to load" if file.fault == "unreadable" else "a case is damaged",
            "fault": file.fault,
            "dataset": file.dataset,
            "finding": file.reason,
            "files": [name],
        }
        samples = (Sample(position, name, file.index),)
        incident = Incident(iteration, epoch, run_facts.rank, "", False, "bad_input", None, samples, evidence, FIX)
        findings.cases += 1
        self._guard.last_step_ok = False
        if self.leaves_out:
            findings.left_out.append(LeftOut(incident, (case,)))
        elif findings.fatal is None:
            findings.fatal = self._fatal(RankReport(incident, strength=4, ruined=False, bad_data=True), True)


def _damaged(fault: Fault) -> tuple[int, ...]:
    if fault.bad_weights or fault.bad_state:
        return ()
    rows = ((index, row) for bad in fault.bad_fields for index, row in enumerate(bad.tensor, bad.first))
    last = max(fault.traits.batch.size, 1) - 1
    return tuple(sorted({min(index, last) for index, row in rows if non_finite_kinds(row)})) or fault.traits.blank
