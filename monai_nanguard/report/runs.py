"""What a report says about one run, in the terminal and on the page alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from monai_nanguard.incidents.records import Incident, Run, Tally
from monai_nanguard.incidents.summary import (
    Group,
    Groups,
    StepsToStop,
    death,
    has_overflow_pattern,
    headline,
    heavy_loss,
    pattern_lines,
)
from monai_nanguard.incidents.verdict import Verdict
from monai_nanguard.scan.output import counted

_LOSSES = {
    "prediction": "Failed predictions",
    "voided": "Void validations",
    "excluded": "Cases excluded from validation",
}


@dataclass(frozen=True)
class RunView:
    """What is shown of one run.

    Attributes:
        run: Its records.
        name: What to call it among the runs of its folder.
        level: `"good"`, `"warning"` if it went on, or `"error"` if it was stopped, died or left predictions out.
        title: What happened, in a few words.
        facts: Sentences on the counts and the reason for a stop.
        warnings: Sentences on patterns and on lost training.
        lead: The incident whose fix matters most: the stop, or one of the dominant cause, or an alert.
        groups: The incidents and alerts by cause and origin, largest first.
        cases: The failed predictions, void validations and excluded cases, by heading and then by file.
    """

    run: Run
    name: str
    level: str
    title: str
    facts: list[str]
    warnings: list[str]
    lead: Incident | None
    groups: list[Group]
    cases: dict[str, dict[str, list[Incident]]]


def views_of(runs: Sequence[Run], verdict: Verdict) -> tuple[list[RunView], list[RunView]]:
    """The runs of the latest job, those that went worst first, and the runs of earlier jobs, newest first."""
    known = {run.id: run for run in runs}
    own = []
    for judged in verdict.runs:
        run = known.pop(judged.id, Run(judged.id, (), (), None))
        # A run that was killed may have written no history.
        view = _view(replace(run, tally=judged.tally) if judged.ended != "open" else run, judged.name)
        own.append(replace(view, level="error") if judged.ended == "open" else view)
    own.sort(key=lambda view: ("error", "warning", "good").index(view.level))
    return own, [_view(run, f"Run {run.id}".rstrip()) for run in reversed(known.values())]


def when(incident: Incident) -> str:
    """The time of an incident to the second, or `""`."""
    time = str(incident.evidence.get("time", ""))
    try:
        return datetime.fromisoformat(time).isoformat(" ", "seconds")
    except ValueError:
        return time


def _view(run: Run, name: str) -> RunView:
    tally, incidents = run.tally, run.incidents
    stop = next((incident for incident in reversed(incidents) if incident.action == "stopped"), None)
    if stop:  # Earlier releases gave a stop the cause of its own step.
        stop = StepsToStop(incidents).with_dominant_cause(stop)
    failed = [incident for incident in incidents if incident.kind == "prediction"]
    # What ruins a run comes before a step that was skipped at no cost, and an alert is about such a ruin.
    serious = [incident for incident in incidents if incident.action in ("rolled_back", "voided")]
    steps = incidents if serious or not run.alerts else ()
    lead = stop or Groups(failed or steps).dominant() or next(iter(run.alerts), None)
    level, title = _title(run, stop, len(failed), leads_with_alert=lead is not None and lead.kind == "alert")
    warnings = pattern_lines(tally) if tally else []
    # A run that stopped at its first bad step threw nothing away, however short it was.
    if tally and _counted_incidents(tally) > 1 and (lost := heavy_loss(tally)):
        warnings.append(lost)
    groups = Groups((*incidents, *run.alerts)).largest_first()
    return RunView(run, name, level, title, _facts(run), warnings, lead, groups, _cases(incidents))


def _counted_incidents(tally: Tally) -> int:
    return tally.bad_steps + tally.repaired + tally.voided + tally.excluded + tally.failed_predictions


def _facts(run: Run) -> list[str]:
    tally = run.tally
    if tally is None:
        return ["There is no history.jsonl for this run, so its curves and its number of steps are unknown."]
    facts = [headline(tally)]
    if run.incidents and not _counted_incidents(tally):
        facts = [f"The history ends after {counted(tally.steps, 'step')}, before the first incident."]
    if (_counted_incidents(tally) and not run.incidents) or (tally.alerts and not run.alerts):
        facts.append("Their records are not in this folder, so their causes are unknown.")
    if tally.stop_reason:
        facts.append(f"Reason for the stop: {tally.stop_reason.rstrip('.')}.")
    return [*facts, *filter(None, [death(tally)])]


def _title(run: Run, stop: Incident | None, failed: int, leads_with_alert: bool) -> tuple[str, str]:
    tally = run.tally or Tally()
    if stop or tally.stop_reason:
        return "error", "The guard stopped the run" + (f" at iteration {stop.iteration:,}" if stop else "")
    if tally.died_of:
        return "error", "The run died of an exception"
    if failed := max(failed, tally.failed_predictions):
        return "error", f"{counted(failed, 'prediction')} failed"
    caught, alerts = len(run.incidents) or _counted_incidents(tally), len(run.alerts) or tally.alerts
    if leads_with_alert or (alerts and not caught):
        return (
            "warning",
            f"The guard gave {counted(alerts, 'alert')}, and did not act on {'it' if alerts == 1 else 'them'}",
        )
    if caught:
        return "warning", f"The guard caught {counted(caught, 'incident')}"
    if has_overflow_pattern(tally):
        return "warning", "The scaler keeps skipping one kind of batch"
    if not tally.steps and (tally.predictions or tally.validations):
        return "good", "No failed predictions" if tally.predictions else "No bad validations"
    return "good", "No bad steps"


def _cases(incidents: Sequence[Incident]) -> dict[str, dict[str, list[Incident]]]:
    cases: dict[str, dict[str, list[Incident]]] = {heading: {} for heading in _LOSSES.values()}
    for incident in (incident for incident in incidents if incident.kind in _LOSSES):
        for file in incident.files or [f"an unnamed case in batch {incident.iteration:,}"]:
            cases[_LOSSES[incident.kind]].setdefault(file, []).append(incident)
    return {heading: files for heading, files in cases.items() if files}
