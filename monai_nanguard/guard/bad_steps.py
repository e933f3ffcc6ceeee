"""What the ranks make of a bad step together."""

from __future__ import annotations

from dataclasses import dataclass

from monai_nanguard.explain.explainer import RankReport
from monai_nanguard.guard import policy
from monai_nanguard.guard.finite.answers import Answers, WayBack
from monai_nanguard.guard.snapshot import Snapshot
from monai_nanguard.guard.snapshots import Snapshots
from monai_nanguard.incidents.records import Incident, Tally
from monai_nanguard.incidents.summary import share


@dataclass(frozen=True)
class Gathered:
    """What one rank tells the others after a step with a fault."""

    report: RankReport
    run_id: str
    stop_request: tuple[str, Incident] | None
    has_snapshot: bool
    newest_is_suspect: bool
    way_back: WayBack | None


def bad_step_of(ranks: list[Gathered], incident: Incident, tally: Tally) -> policy.BadStep:
    # Where most batches hold a blank crop, one more says nothing about why the step failed.
    is_rare_blank = incident.evidence["blank_input"] and share(tally, "good", "blank_input") < 0.5
    return policy.BadStep(
        ruined=any(rank.report.ruined for rank in ranks),
        data=any(rank.report.bad_data for rank in ranks) or (is_rare_blank and len(ranks) == 1),
    )


def go_back(ranks: list[Gathered], snapshots: Snapshots, finite: Answers | None) -> Snapshot:
    """Restore the same snapshot on every rank. Under "act", that after a divergence is from before it began."""
    ways = [rank.way_back for rank in ranks if rank.way_back]
    has_diverged = any(rank.report.incident.cause == "divergence" for rank in ranks)
    snapshot = finite.go_back(ways) if finite and ways and (has_diverged or finite.follows_large_update) else None
    return snapshot or snapshots.restore(skip_newest=any(rank.newest_is_suspect for rank in ranks))
