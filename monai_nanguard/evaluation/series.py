"""The runs of one evaluator: what the ranks agree on at the end of each, and what is recorded of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn

from monai_nanguard.cures.retry import fix_by_retry
from monai_nanguard.errors import TrainingStopped
from monai_nanguard.evaluation.run import EvaluationRun, LeftOut, RankFindings
from monai_nanguard.explain.explainer import Explainer, RunFacts, rank_at_fault, with_action
from monai_nanguard.finite.detectors import Trend
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.messages import described, name_of
from monai_nanguard.guard.training_run import TrainingRun
from monai_nanguard.incidents.job import files_at_fault
from monai_nanguard.incidents.process import job_id
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.incidents.records import INFERENCE, VALIDATION, Incident, some
from monai_nanguard.logs import logger, printable
from monai_nanguard.patching import Undo
from monai_nanguard.ranks.votes import Ranks, RollCall, Votes, own_rank, shared_job, world_size
from monai_nanguard.state.discovery import DiscoveredObjects
from monai_nanguard.step.context import StepContext

EXCLUDED_KEY = "nanguard_excluded"
# Seconds that a rank which has finished its first validation waits for the others to start theirs.
_WAIT_IF_LIKELY, _WAIT_OTHERWISE = 60.0, 3.0
_MOST_LISTED = 100


@dataclass(frozen=True)
class Setting:
    """What an adapter knows of a run before it begins.

    Attributes:
        name: The run's name, which is the same on every rank.
        training: The guarded training that the run is a part of, if any.
        looks_sharded: Whether all ranks probably take part.
        may_stop: Whether a void validation stops the training under the policy "stop".
        is_trial: Whether its scores are thrown away anyway, so that nothing is recorded.
        containers: Modules whose children are networks in their own right.
    """

    name: str
    training: TrainingRun | None = None
    is_inference: bool = False
    looks_sharded: bool = False
    may_stop: bool = True
    is_trial: bool = False
    containers: tuple[nn.Module, ...] = ()


@dataclass(frozen=True)
class EvaluationResult:
    """How a run ended, on all ranks.

    Attributes:
        is_void: Whether the run has no result.
        left_out: How many cases were left out.
        has_empty_rank: Whether a rank had no good step.
        is_sharded: Whether other ranks took part.
        failure: The exception that says which results are missing, for an adapter to raise.
        stops: Whether the guard stops the training or inference because of the failure.
    """

    is_void: bool = False
    left_out: int = 0
    has_empty_rank: bool = False
    is_sharded: bool = False
    failure: TrainingStopped | None = None
    stops: bool = False


class EvaluationSeries:
    """The validations or inferences of one evaluator.

    Attributes:
        current: The steps of the run that has begun and has not been concluded.
        conclusion: How the latest run ended.
    """

    def __init__(self, guard: GuardState) -> None:
        self._guard = guard
        self._own_recorder = Recorder(guard.log.folder, own_rank())
        self._explainer = Explainer(guard.log, guard.options.save_batch, guard.options.save_state)
        self._runs = self._earlier_cases = 0
        self._named: set[str] = set()
        self._recorder = self._own_recorder
        self._was_alone = False
        self._retry_told_to: Recorder | None = None
        self._talks_to_ranks: bool | None = None
        self._setting = Setting("")
        self.current: EvaluationRun | None = None
        self.conclusion = EvaluationResult()

    def begin(self, search: Callable[[], DiscoveredObjects], setting: Setting) -> EvaluationRun:
        guard, training = self._guard, setting.training
        context = StepContext(guard.options, search, is_training=False)
        if not self._runs and (words := described(context.model)) and own_rank() == 0:
            logger.info(f"Guarding the {'inference' if setting.is_inference else 'validation'} of {words}.")
        independent = world_size() == 1 or (training is not None and training.is_alone)
        self._roll_call = None if independent else RollCall(setting.name)
        self._wait = 0.0 if self._was_alone else _WAIT_IF_LIKELY if setting.looks_sharded else _WAIT_OTHERWISE
        recorder = training.recorder if training else self._own_recorder
        if recorder is not self._recorder:
            self._recorder, self._named = recorder, set()
        if training is None and not setting.is_trial:
            use, is_mirror = INFERENCE if setting.is_inference else VALIDATION, setting.looks_sharded and own_rank() > 0
            recorder.start(name_of(context.model), use, is_mirror, shared_job(job_id()))
        self._setting, self._runs, self._recorded, self.conclusion = setting, self._runs + 1, 0, EvaluationResult()
        if training is None or training.guard is not guard:
            guard.stopped = False
        talks = False if independent or self._was_alone else self._talks_to_ranks
        self.current = EvaluationRun(
            guard,
            context,
            self._explainer,
            self._run_facts,
            setting.is_inference,
            talks,
            self._note_retry,
            setting.containers,
        )
        return self.current

    def _note_retry(self, explain: Callable[[], Incident]) -> None:
        if self._retry_told_to is not self._recorder and self.current and not self._setting.is_trial:
            self._retry_told_to, use = self._recorder, INFERENCE if self._setting.is_inference else VALIDATION
            where = f"the {use} of {name_of(self.current.context.model) or 'this batch'}"
            fix = fix_by_retry(explain(), where, "a prediction overflowed under float16 autocast")
            self._recorder.record_fix(fix, self._guard.log)

    def _run_facts(self) -> RunFacts:
        step = self._earlier_cases + (self.current.findings.cases if self.current else 0)
        return RunFacts(self._recorder.id, step, Trend(), own_rank(), world_size())

    def guard_loaders(self, undo: list[Undo], loaders: Iterable[Any]) -> None:
        """Leave the damaged cases of these loaders out. Under the policy "stop", an error may end the run instead."""
        self._guard.loaders.install(undo)
        if self.current and (self.current.leaves_out or self._guard.options.policy != "stop"):
            for loader in loaders:
                self._guard.loaders.declare(undo, loader, INFERENCE if self.current.is_inference else VALIDATION)

    @property
    def is_void(self) -> bool:
        return self.current.findings.fatal is not None if self.current else self.conclusion.is_void

    @property
    def can_end_now(self) -> bool:
        """Whether the run is void, and no other rank may wait for this one in a later step."""
        return self.is_void and (self._roll_call is None or self._was_alone)

    def after_batch(self) -> None:
        """Record an inference's failed cases at once if no other rank must agree, since an inference may take hours."""
        if self.current and self.current.is_inference and self._roll_call is None:
            self._record_failed(self.current.findings.left_out)

    def conclude(self, where: Any = None) -> EvaluationResult:
        """End the run and agree on its result with the other ranks. `where` has the trainer's iteration and epoch."""
        evaluation, self.current = self.current, None
        if evaluation is None:
            return self.conclusion
        sharded = self._roll_call is not None and self._roll_call.all_present(self._wait)
        self._ranks = ranks = Ranks(dist.group.WORLD if sharded else None, evaluation.context.model.parts.devices)
        self._was_alone, self._talks_to_ranks, own = not sharded, evaluation.talks_to_ranks, evaluation.findings
        self._earlier_cases += own.cases
        findings = [own]
        if ranks.agree(Votes(bad=bool(own.fatal or own.left_out or evaluation.is_inference))).bad:
            gathered = ranks.gather((own, self._recorder.id))
            findings, self._recorder.id = [found for found, _ in gathered], gathered[0][1]
        # A DistributedSampler fills the last batches up with cases that another rank has too.
        samples: Counter[str] = Counter()
        cases: Counter[str] = Counter()
        for found in findings:
            lost = [(entry.incident.iteration, name) for entry in found.left_out for name in entry.cases]
            samples |= Counter(name for _, name in lost)
            cases |= Counter(name for _, name in dict.fromkeys(lost))  # The crops of a file are one case.
        has_faults = bool(cases) or any(found.fatal for found in findings)
        is_empty = has_faults and any(found.cases and not found.good_steps for found in findings)
        conclusion = EvaluationResult(False, (samples if evaluation.is_inference else cases).total(), is_empty, sharded)
        if self._setting.is_trial:
            self.conclusion = replace(conclusion, is_void=has_faults)
        elif evaluation.is_inference:
            self.conclusion = self._conclude_inference(findings, list(cases), conclusion)
        else:
            self.conclusion = self._conclude_validation(findings, samples, conclusion, where)
            self._recorder.note_validation(not self.conclusion.is_void, conclusion.left_out)
            self._guard.log.files.flush(own_rank())
            self._own_recorder.end()  # The evaluator's next validation starts it again.
        return self.conclusion

    def _conclude_validation(
        self, findings: list[RankFindings], lost: Counter[str], so_far: EvaluationResult, where: Any
    ) -> EvaluationResult:
        self._recorder.count(validations=1)
        left_out = [entry for found in findings for entry in found.left_out]
        total, count = sum(found.cases for found in findings), lost.total()
        if fatal := [found.fatal for found in findings if found.fatal]:
            return self._void(rank_at_fault(fatal, own_rank()), so_far, where)
        if (so_far.left_out > 1 and count * 2 > total) or so_far.has_empty_rank:
            why = "a rank has none left" if so_far.has_empty_rank and so_far.is_sharded else "that is too many"
            evidence = {
                **left_out[0].incident.evidence,
                "symptom": f"{count:,} of {total:,} cases would be left out, and {why}",
                "files": list(lost)[:_MOST_LISTED],
            }
            samples = tuple(sample for entry in left_out for sample in entry.incident.samples)[:_MOST_LISTED]
            return self._void(replace(left_out[0].incident, samples=samples, evidence=evidence), so_far, where)
        for entry in left_out:
            if new := set(entry.cases) - self._named:
                self._named |= new
                self._recorder.count(excluded=len(new))
                self._record(entry.incident, "excluded", "validation")
            elif entry.incident.rank == own_rank():
                for file in files_at_fault(with_action(entry.incident, "excluded", "", phase=VALIDATION)):
                    self._guard.log.files.add(file, own_rank())
        return so_far

    def _void(self, incident: Incident, so_far: EvaluationResult, where: Any) -> EvaluationResult:
        options, training = self._guard.options, self._setting.training
        reason = "a validation batch was bad" if options.policy == "stop" and self._setting.may_stop else None
        self._recorder.count(voided=1)
        outcome = f"Training stopped because {reason}." if reason and training else None
        incident = self._record(incident, "voided", "validation", outcome=outcome)
        if training:
            training.void_validation = incident
        if reason:
            self._guard.stopped = True
            if training:
                training.request_stop(reason, incident, where.iteration, where.epoch, so_far.is_sharded)
        return replace(so_far, is_void=True, failure=TrainingStopped(str(incident)), stops=bool(reason))

    def _conclude_inference(
        self, findings: list[RankFindings], names: list[str], so_far: EvaluationResult
    ) -> EvaluationResult:
        total = sum(found.cases for found in findings)
        self._record_failed([entry for found in findings for entry in found.left_out])
        self._recorder.count(predictions=total)
        if fatal := [found.fatal for found in findings if found.fatal]:
            self._recorder.count(failed_predictions=1)
            self._recorder.note_stop("a prediction was bad")
            self._guard.stopped = True
            outcome = "The inference stopped, so this batch and those after it have no output."
            incident = self._record(rank_at_fault(fatal, own_rank()), "stopped", "inference", outcome=outcome)
            so_far = replace(so_far, is_void=True, failure=TrainingStopped(str(incident)), stops=True)
        elif names:
            text = printable(f"{so_far.left_out:,} of {total:,} cases got no output: {some(names, _MOST_LISTED)}")
            so_far = replace(so_far, failure=TrainingStopped(text))
            if own_rank() == 0 or not so_far.is_sharded:
                logger.warning(text)
        self._close_own_recorder()
        return so_far

    def _record_failed(self, left_out: list[LeftOut]) -> None:
        for entry in left_out[self._recorded :]:
            self._recorder.count(failed_predictions=len(entry.cases))
            self._record(entry.incident, "skipped", "inference")
        self._recorded = len(left_out)

    def _record(self, incident: Incident, action: str, phase: str, **evidence: Any) -> Incident:
        incident = with_action(incident, action, self._recorder.id, phase=phase, **evidence)
        self._recorder.record(incident, self._guard.log)
        return incident

    def _close_own_recorder(self) -> None:
        if self._recorder is self._own_recorder:
            self._own_recorder.close()
            self._own_recorder = Recorder(self._guard.log.folder, own_rank())

    def error_to_raise(self) -> TrainingStopped | None:
        """The error for a stop or for missing predictions, if one is due, once all ranks have got this far."""
        options, setting = self._guard.options, self._setting
        raises = options.raise_on_stop if setting.training else options.raises  # A preview must not end a training.
        is_due = raises and (self.conclusion.stops or setting.is_inference)
        if not (is_due and self.conclusion.failure):
            return None
        self.wait_for_ranks()
        return self.conclusion.failure

    def wait_for_ranks(self) -> None:
        """Wait for all ranks before raising, since torchrun would end a rank that is still writing."""
        self._ranks.agree(Votes())

    def forget_training(self) -> None:
        """Let go of the training, whose snapshots are large."""
        self._setting = replace(self._setting, training=None)

    def abandon(self, error: BaseException | None = None) -> None:
        """End the run without a result, after an exception or when the run has turned out to be a training."""
        evaluation, self.current = self.current, None
        if evaluation and evaluation.is_inference:
            self._recorder.count(predictions=evaluation.findings.cases)
            self._record_failed(evaluation.findings.left_out)
        elif evaluation and error is None:
            for entry in evaluation.findings.left_out:
                self._record(entry.incident, "skipped", "")
        if self._setting.training is None:  # Inside a training, a handler may still catch the exception.
            self._own_recorder.note_death(error)
            self._recorder = self._own_recorder
            self._close_own_recorder()
