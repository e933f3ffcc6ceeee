"""From a step's result and something to run again, an incident."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from monai_nanguard.batches.saved_batch import batch_record
from monai_nanguard.explain import advice
from monai_nanguard.explain.diagnose import Diagnoser
from monai_nanguard.explain.environment import environment
from monai_nanguard.explain.facts import Diagnosis, Facts, History
from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.explain.saved_state import StateCopy
from monai_nanguard.finite.detectors import Trend
from monai_nanguard.incidents.files import strict
from monai_nanguard.incidents.recorder import IncidentLog, now
from monai_nanguard.incidents.records import WEAK_CAUSES, Incident
from monai_nanguard.logs import logger
from monai_nanguard.state.step_start import Parts
from monai_nanguard.step.exceptions import in_short
from monai_nanguard.step.fault import Fault
from monai_nanguard.step.result import Outcome, StepResult
from monai_nanguard.step.symptoms import GRADIENT_KINDS

_BATCHES_SAVED = _STATES_SAVED = 3
_FILES_NAMED = 32
_TINY_INPUT = 16


@dataclass(frozen=True)
class RunFacts:
    """Where in its run a step stands.

    Attributes:
        run: The run's id.
        step: The step's number within the run.
        trend: The course of the good steps before it.
        history: What they showed, where they were another process's.
    """

    run: str
    step: int
    trend: Trend
    rank: int = 0
    world_size: int = 1
    lr_factor: float = 1.0
    history: History | None = None


@dataclass(frozen=True)
class RankReport:
    """What one rank has to say about a bad step.

    Attributes:
        incident: Its incident, still without an action.
        strength: How surely the fault was this rank's. NaN gradients reach every rank, so they prove nothing.
        ruined: Whether its state is unusable even with the step undone.
        bad_data: Whether its batch holds NaN or Inf, or is blank throughout.
    """

    incident: Incident
    strength: int
    ruined: bool
    bad_data: bool


def rank_at_fault(reports: Sequence[RankReport], own_rank: int) -> Incident:
    """The incident of the rank with the strongest evidence. Of equals, this rank's."""
    return max(reports, key=lambda report: (report.strength, report.incident.rank == own_rank)).incident


def with_action(incident: Incident, action: str, run: str, **evidence: Any) -> Incident:
    """The incident with what was done about it, and with any further evidence that is not empty."""
    more = {key: value for key, value in evidence.items() if value}
    return replace(incident, action=action, evidence={**incident.evidence, "run": run, **more})


class Explainer:
    """Explains the bad steps of one run. It saves the first batches and states in the log's folder, if asked to."""

    def __init__(self, log: IncidentLog, save_batch: bool, save_state: bool) -> None:
        self._log, self._save_batch, self._save_state = log, save_batch, save_state
        self._diagnoser = Diagnoser()
        self._copy = StateCopy() if save_state else None
        self._autocast: tuple[str, ...] | None = None
        self._warned_of_batch_norm = False
        self._saved_cases: set[object] = set()

    def before_step(self, parts: Parts) -> None:
        """Copy the state, for as long as one may still have to be saved."""
        if len(self._log.saved_states) >= _STATES_SAVED:
            self._copy = None
        try:
            if self._copy:
                self._copy.take(parts)
        except Exception as error:  # No explanation is worth the run.
            self._give_up_saving(error)

    def forget_diagnoses(self) -> None:
        """After a cure, the same symptoms have another cause."""
        self._diagnoser = Diagnoser()

    def _give_up_saving(self, error: Exception) -> None:
        self._copy = None
        logger.warning(f"save_state is off for this run, since copying the state raised {in_short(error)}.")

    def explain(self, result: StepResult, again: ReplayableStep | NoReplay, run_facts: RunFacts) -> RankReport:
        """Explain a step that has a fault. A bad one must have been undone."""
        fault = result.fault
        assert fault is not None
        history = run_facts.history or History.of(run_facts.trend, run_facts.step)
        is_late = result.update_applied and result.failed_update is None
        with self._copy.old_weights(result.start.parts) if self._copy and is_late else nullcontext():
            diagnosis = self._diagnoser.diagnose(result, again, history, run_facts.step)
        self._autocast = self._autocast if diagnosis.autocast is None else diagnosis.autocast
        strength = _strength(fault, diagnosis)
        evidence = self._evidence(result, fault, diagnosis, run_facts)
        if strength or run_facts.world_size == 1:
            if file := self._saved_batch(result, fault, diagnosis, run_facts):
                evidence["batch_file"] = file
            evidence.update(self._saved_state(Facts(result, fault, history), diagnosis, run_facts))
        fix = diagnosis.advice or advice.for_unknown(self._save_state, self._log.folder is not None)
        incident = Incident(
            iteration=result.iteration,
            epoch=result.epoch,
            rank=run_facts.rank,
            action="",
            update_applied=result.update_applied,
            cause=diagnosis.cause,
            origin=diagnosis.origin,
            samples=diagnosis.samples,
            evidence=evidence,
            advice=fix + self._remark_on_batch_norm(result, fault, diagnosis),
        )
        bad_data = bool(fault.bad_fields) or len(fault.traits.blank) == fault.traits.batch.size > 0
        # Beside a damaged batch, another buffer may only hold a NaN score. The next batch will show it.
        if bad_data and not fault.has_bad_statistics:
            fault = replace(fault, bad_buffers=())
        return RankReport(incident, strength, bool(fault.bad_state or fault.bad_weights), bad_data)

    def _remark_on_batch_norm(self, result: StepResult, fault: Fault, diagnosis: Diagnosis) -> str:
        parts = result.start.parts
        if not parts.optimizers or not advice.trains_batch_norm_alone(parts.networks, fault.traits.batch.size):
            return ""
        is_tiny = any(field.tensor.numel() <= _TINY_INPUT for field in fault.traits.batch.with_role("input"))
        if not (diagnosis.flat_batch_norm or diagnosis.cause == "blank_input" or is_tiny):
            return ""
        if not self._warned_of_batch_norm:
            self._warned_of_batch_norm = True
            logger.warning(advice.BATCH_NORM)
        # Such a layer makes the gradients explode. It does nothing to a batch, a state or a forward operator.
        in_gradients = diagnosis.origin.phase == "backward" if diagnosis.origin else fault.symptom(*GRADIENT_KINDS)
        if not in_gradients or diagnosis.cause in ("bad_input", "corrupt_state"):
            return ""
        return " BatchNorm at batch size 1 may be the deeper reason: use instance or group normalization."

    def _evidence(self, result: StepResult, fault: Fault, diagnosis: Diagnosis, run_facts: RunFacts) -> dict[str, Any]:
        parts, traits = result.start.parts, fault.traits
        at_fault = {sample.index for sample in diagnosis.samples}
        names = traits.batch.names()
        stories: dict[object, str] = {}
        for index, story in traits.batch.traces().items():
            if not at_fault or index in at_fault:
                stories.setdefault(names[index] or index, story)  # One for the several crops of a file.
        symptom = "; ".join(map(str, fault.symptoms)) or "another rank met a fault"
        if not result.is_bad and result.has(Outcome.REPAIRED):
            symptom = "non-finite gradient elements under a finite loss were zeroed"
        evidence = {
            "run": run_facts.run,
            "time": now(),
            "world_size": run_facts.world_size,
            "symptom": symptom,
            "finding": diagnosis.finding,
            "experiments": diagnosis.experiments,
            "files": list(dict.fromkeys(name for name in names if name))[:_FILES_NAMED],
            "traces": list(dict.fromkeys(map(str, stories.values())))[:_FILES_NAMED],
            "blank_input": bool(traits.blank),
            "empty_target": bool(traits.empty),
            "recent_losses": list(run_facts.trend.losses.recent),
            "recent_grad_norms": list(run_facts.trend.grad_norms.recent),
            "learning_rates": list(fault.learning_rates),
            "lr_factor": run_facts.lr_factor,
            "loss_scale": fault.loss_scale,
            "environment": environment(parts.devices, self._autocast),
        }
        return dict(strict(evidence))

    def _saved_batch(self, result: StepResult, fault: Fault, diagnosis: Diagnosis, run_facts: RunFacts) -> str | None:
        log = self._log
        if not (self._save_batch and log.folder and log.saved_batches < _BATCHES_SAVED):
            return None
        if not fault.trains:  # Each validation meets the same damaged case again, and only the first is recorded.
            if (place := (result.iteration, *fault.traits.batch.names())) in self._saved_cases:
                return None
            self._saved_cases.add(place)
        log.saved_batches += 1
        try:
            record = batch_record(fault.traits.batch, [sample.index for sample in diagnosis.samples], result.iteration)
        except RuntimeError:  # The batch is on a device that is lost.
            return None
        name = f"{run_facts.run}-rank{run_facts.rank}-{log.saved_batches}-iteration{result.iteration}"
        return log.folder.save(f"batches/{name}.pt", record)

    def _saved_state(self, facts: Facts, diagnosis: Diagnosis, run_facts: RunFacts) -> dict[str, str]:
        """Save the state from before the step, if the incident is of a new kind. Returns the evidence on the file."""
        log, kind = self._log, (diagnosis.cause, diagnosis.origin)
        if not (self._copy and log.folder) or kind in log.saved_states or len(log.saved_states) >= _STATES_SAVED:
            return {}
        try:
            record = self._copy.record(facts, run_facts.lr_factor)
        except Exception as error:  # The batch may be on a device that is lost.
            self._give_up_saving(error)
            return {}
        rank = f"-rank{run_facts.rank}" if run_facts.rank else ""
        file = record and log.folder.save(f"states/iteration{facts.result.iteration}{rank}.pt", record)
        if not file:
            return {}
        log.saved_states.add(kind)
        return {"state_file": file, "output_dir": str(log.folder.path)}


def _strength(fault: Fault, diagnosis: Diagnosis) -> int:
    own_symptom = any(symptom.kind not in GRADIENT_KINDS for symptom in fault.symptoms)
    established = diagnosis.cause not in WEAK_CAUSES and bool(fault.symptoms)
    return 4 * own_symptom + 2 * diagnosis.reproduced + established
