"""What a report says about one run, in the terminal and on the page alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from monai_nanguard.explain.patterns import Group, Groups, headline, heavy_loss, patterns
from monai_nanguard.incidents.records import Incident, Run
from monai_nanguard.scan.output import counted


@dataclass(frozen=True)
class Verdict:
    """The conclusions about one run.

    Attributes:
        run: Its records.
        name: What to call it among the runs of its folder.
        level: `"good"`, `"warning"` if it went on after incidents, or `"error"` if it was stopped.
        title: The verdict in a few words.
        facts: Sentences on the counts and the reason for a stop.
        warnings: Sentences on patterns and on lost training.
        lead: The incident whose fix matters most: the one that stopped the run, or the most frequent kind.
        groups: The incidents by cause and origin, largest first.
    """

    run: Run
    name: str
    level: str
    title: str
    facts: list[str]
    warnings: list[str]
    lead: Incident | None
    groups: list[Group]


def judge_all(runs: Sequence[Run]) -> list[Verdict]:
    """The verdicts on a folder's runs: first the latest that had incidents, then the others, newest first."""
    verdicts = [_judge(run, _name(run, number, len(runs))) for number, run in enumerate(runs, 1)][::-1]
    first = next((index for index, verdict in enumerate(verdicts) if verdict.run.incidents), 0)
    return [verdicts.pop(first), *verdicts]


def when(incident: Incident) -> str:
    """The time of an incident to the second, or `""`."""
    time = str(incident.evidence.get("time", ""))
    try:
        return datetime.fromisoformat(time).isoformat(" ", "seconds")
    except ValueError:
        return time


def _name(run: Run, number: int, runs: int) -> str:
    if runs == 1:
        return f"Run {run.id}".rstrip()
    name = f"Run {number} of {runs}" + (", the latest" if number == runs else "")
    return f"{name} ({run.id})" if run.id else name


def _judge(run: Run, name: str) -> Verdict:
    tally, incidents = run.tally, run.incidents
    groups = Groups(incidents).largest_first()
    stop = next((incident for incident in reversed(incidents) if incident.action == "stopped"), None)
    facts, warnings = [], []
    tallied = tally.bad_steps + tally.repaired + tally.voided if tally else 0
    if tally is None:
        facts.append("There is no history.jsonl for this run, so its curves and its number of steps are unknown.")
    else:
        facts.append(headline(tally))
        if incidents and not tallied:
            facts = [f"The history ends after {counted(tally.steps, 'step')}, before the first incident."]
        if tallied and not incidents:
            facts.append("Its incidents are not in this folder, so their causes are unknown.")
        if tally.stop_reason:
            facts.append(f"Reason for the stop: {tally.stop_reason.rstrip('.')}.")
        warnings = [f"Pattern: {pattern}." for pattern in patterns(tally)]
        # A run that stopped at its first bad step threw nothing away, however short it was.
        if tallied > 1 and (lost := heavy_loss(tally)):
            warnings.append(lost)
    # The records cannot tell a finished run from one that is going on or was killed, so no title claims to.
    if stop or (tally and tally.stop_reason):
        level, title = "error", "The guard stopped the run" + (f" at iteration {stop.iteration:,}" if stop else "")
    elif incidents or tallied:
        level, title = "warning", f"The guard caught {counted(len(incidents) or tallied, 'incident')}"
        title += " and training went on"
    else:
        level, title = "good", "No bad steps"
    return Verdict(run, name, level, title, facts, warnings, stop or (groups[0].first if groups else None), groups)
