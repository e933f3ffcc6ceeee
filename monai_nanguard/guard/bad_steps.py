"""What the ranks make of a bad step together."""

from __future__ import annotations

from dataclasses import dataclass

from monai_nanguard.explain.explainer import RankReport
from monai_nanguard.guard import policy
from monai_nanguard.guard.answers import Answers, RollbackTarget
from monai_nanguard.guard.snapshots import Snapshots
from monai_nanguard.incidents.records import Incident, Tally
from monai_nanguard.incidents.summary import share
from monai_nanguard.state.snapshot import Snapshot
from monai_nanguard.step.fault import Fault


@dataclass(frozen=True)
class Gathered:
    """What one rank tells the others after a step with a fault."""

    report: RankReport
    run_id: str
    stop_request: tuple[str, Incident] | None
    has_snapshot: bool
    newest_is_suspect: bool
    way_back: RollbackTarget | None
    explained_by_batch: bool
    pass_length: float | None


def is_explained_by_batch(fault: Fault, report: RankReport, tally: Tally, follows_large_update: bool) -> bool:
    """Whether a bad step is a fault of its batch, and so says nothing about the weights."""
    cause, traits = report.incident.cause, fault.traits
    if report.bad_data or cause in ("bad_input", "blank_input"):
        return True
    if cause == "divergence":
        return False
    for trait, samples in (("blank_input", traits.blank), ("empty_target", traits.empty)):
        # Where most good batches hold such a sample too, it does not say why this step failed.
        if samples and (len(samples) >= traits.batch.size or share(tally, "good", trait) < 0.5):
            return True
    return (fault.passed_over or fault.repeats_batch) and not follows_large_update


def bad_step_of(ranks: list[Gathered]) -> policy.BadStep:
    return policy.BadStep(
        ruined=any(rank.report.ruined for rank in ranks),
        damaged_batch=any(rank.report.bad_data for rank in ranks),
        explained_by_batch=any(rank.explained_by_batch for rank in ranks),
    )


def go_back(ranks: list[Gathered], snapshots: Snapshots, finite: Answers | None, before: policy.Counters) -> Snapshot:
    """Restore the same snapshot on every rank. That after a divergence is from before it began."""
    ways = [rank.way_back for rank in ranks if rank.way_back]
    has_diverged = any(rank.report.incident.cause == "divergence" for rank in ranks)
    snapshot = (
        finite.go_back(ways, before) if finite and ways and (has_diverged or finite.follows_large_update) else None
    )
    return snapshot or snapshots.restore(skip_newest=any(rank.newest_is_suspect for rank in ranks))
