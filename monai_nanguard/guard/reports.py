"""What each rank tells the others about a fault, so that all ranks take the same decision."""

from __future__ import annotations

from dataclasses import dataclass

from monai_nanguard.explain.environment import environment
from monai_nanguard.explain.explainer import RankReport, RunFacts
from monai_nanguard.finite.monitor import FiniteFault
from monai_nanguard.guard.curing import Offer
from monai_nanguard.guard.policy import BadStep
from monai_nanguard.guard.rollback import RollbackTarget
from monai_nanguard.incidents.files import strict
from monai_nanguard.incidents.recorder import now
from monai_nanguard.incidents.records import Incident, Tally
from monai_nanguard.incidents.summary import share
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.step.fault import Fault


@dataclass(frozen=True)
class FiniteReport:
    """A spike, collapse or stall: the incident, the proposed rollback, and whether a rollback is needed."""

    incident: Incident
    target: RollbackTarget
    is_harm: bool


@dataclass(frozen=True)
class RankMessage:
    """One rank's message after a step with a fault.

    Attributes:
        non_finite: The explanation, if the step was not finite.
        explained_by_batch: Whether the batch explains why the step was not finite.
        offer: A cure that makes the step finite on this rank.
        target: The proposed rollback, in case the step turns out to be part of a divergence.
        finite: The rank's finite faults.
        stop_request: The reason and the incident, if a validation has asked this rank to stop.
        newest_is_suspect: Whether the run had begun to diverge by the newest snapshot.
        pass_length: The steps in one pass over the training data, or `None` without a loader.
    """

    run_id: str
    non_finite: RankReport | None
    explained_by_batch: bool
    offer: Offer | None
    target: RollbackTarget | None
    finite: list[FiniteReport]
    stop_request: tuple[str, Incident] | None
    has_snapshot: bool
    newest_is_suspect: bool
    pass_length: float | None


def bad_step_of(ranks: list[RankMessage]) -> BadStep:
    """Combine the ranks' messages about a non-finite step into one `BadStep` for the policy."""
    reports = [rank.non_finite for rank in ranks if rank.non_finite]
    return BadStep(
        ruined=any(report.ruined for report in reports),
        damaged_batch=any(report.bad_data for report in reports),
        explained_by_batch=any(rank.explained_by_batch for rank in ranks),
        cured=any(rank.offer for rank in ranks),
    )


def is_explained_by_batch(fault: Fault, report: RankReport, tally: Tally, follows_large_update: bool) -> bool:
    """Whether a bad step is a fault of its batch, and so says nothing about the weights."""
    cause, traits = report.incident.cause, fault.traits
    if report.bad_data or cause in ("bad_input", "blank_input"):
        return True
    if cause == "divergence":
        return False
    for trait, samples in (("blank_input", traits.blank), ("empty_target", traits.empty)):
        # Where most good batches hold such a sample too, the sample does not say why this step failed.
        if samples and (len(samples) >= traits.batch.size or share(tally, "good", trait) < 0.5):
            return True
    return (fault.passed_over or fault.repeats_batch) and not follows_large_update


def incident_of(fault: FiniteFault, model: TrainingState, run: RunFacts) -> Incident:
    """The incident of a finite fault, still without an action."""
    words, place = fault.words, fault.place
    evidence = {
        "time": now(),
        "world_size": run.world_size,
        "symptom": words.symptom,
        "finding": words.finding,
        "files": place.files,
        "recent_losses": list(run.trend.losses.recent),
        "recent_grad_norms": list(run.trend.grad_norms.recent),
        "learning_rates": model.learning_rates(),
        "lr_factor": run.lr_factor,
        "environment": environment(model.parts.devices, None),
    }
    where = place.iteration, place.epoch, run.rank
    return Incident(
        *where, "", place.update_applied, words.cause, words.origin, words.samples, strict(evidence), words.advice
    )
