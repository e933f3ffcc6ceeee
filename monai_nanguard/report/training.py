"""The report on a guard's output folder: a summary in the terminal, and one HTML page."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_nanguard.errors import ArgumentError
from monai_nanguard.incidents.files import clear_errors, read_runs
from monai_nanguard.incidents.job import folders_under, read_job
from monai_nanguard.incidents.records import Incident, by_file, some
from monai_nanguard.incidents.verdict import Verdict, judge, name_of
from monai_nanguard.logs import printable
from monai_nanguard.report.batches import view_batch
from monai_nanguard.report.curves import draw_curves
from monai_nanguard.report.page import render
from monai_nanguard.report.runs import RunView, views_of, when
from monai_nanguard.scan.output import counted, write_whole

# These keep the page small enough to open and to send, however much the folder holds.
_RUNS_WITH_CURVES = 8
_MOST_BATCHES = 12
_GROUPS_IN_TERMINAL = 5
_FILES_IN_TERMINAL = 10
_EVIDENCE = {
    "recent_losses": "Recent losses",
    "recent_grad_norms": "Recent gradient norms",
    "learning_rates": "Learning rates",
    "lr_factor": "Learning rate factor",
    "loss_scale": "Loss scale",
    "blank_input": "Blank input",
    "empty_target": "Empty target",
    "world_size": "Ranks",
    "environment": "Environment",
}


def write_report(
    folder: str | os.PathLike[str], page: str | os.PathLike[str] | None = None, *, show: bool = False
) -> Path:
    """Write the HTML report on an output folder.

    Args:
        folder: The `output_dir` of a guard.
        page: Where to write; by default `report.html` in the folder.
        show: Also print the summary and the page's path to standard output.

    Returns:
        The page's path.

    Raises:
        NanGuardError: If the folder holds no records, or the page cannot be written.
    """
    folder = Path(folder).expanduser()
    if folder.suffix == ".jsonl" and folder.is_file():
        folder = folder.parent
    with clear_errors(folder):
        verdict, views, earlier = _read(folder)
        summary = summarize(verdict, views, earlier)
    if show:
        print(summary, flush=True)  # Before the page, which a read-only folder will refuse.
    sections, room = [], _MOST_BATCHES
    with clear_errors(folder):
        for position, view in enumerate([*views, *earlier]):
            saved = [incident for incident in view.run.incidents if incident.evidence.get("batch_file")]
            batches = [view_batch(folder, incident) for incident in saved[:room]]
            room -= len(batches)
            curves = draw_curves(view.run) if position < _RUNS_WITH_CURVES else None
            sections.append({"view": view, "curves": curves, "batches": batches, "saved": len(saved)})
        words = {"evidence": _evidence, "when": when, "by_file": by_file, "name_of": name_of}
        parts = {"sections": sections[: len(views)], "earlier": sections[len(views) :]}
        html = render("training.html", folder=folder.resolve().name, verdict=verdict, **parts, **words)
    fix = "Name another place with --html FILE."
    path = write_whole(page or folder / "report.html", html, private=room < _MOST_BATCHES, fix=fix)
    if show:
        print(f"\nReport: {printable(str(path))}")
    return path


def summarize(verdict: Verdict, views: list[RunView], earlier: list[RunView]) -> str:
    """The verdict, the job's worst run in full, and a line for each other run."""
    lines = verdict.text(_FILES_IN_TERMINAL).split("\n")
    for first in views[:1]:
        lines += ["", f"{first.name}: {first.title}.", *first.facts, *first.warnings]
        if first.lead:
            lines += ["", *str(first.lead).split("\n")]
        for heading, files in first.cases.items():
            shown = list(files.items())[:_FILES_IN_TERMINAL]
            lines += ["", f"{heading}:", *(f"  {file} ({found[0].cause})" for file, found in shown)]
            if len(files) > _FILES_IN_TERMINAL:
                lines.append(f"  and {len(files) - _FILES_IN_TERMINAL:,} more")
        if len(first.run.incidents) + len(first.run.alerts) > 1:
            lines += ["", "By cause and origin:", *(f"  {group}" for group in first.groups[:_GROUPS_IN_TERMINAL])]
            if smaller := first.groups[_GROUPS_IN_TERMINAL:]:
                lines.append(f"  and {counted(len(smaller), 'smaller group')}")
    for heading, others in (("Other runs of this job:", views[1:]), ("Runs of earlier jobs:", earlier)):
        lines += ["", heading] if others else []
        for other in others:
            lines.append(f"  {other.name}: {other.title}." + (f" Cause: {other.lead.cause}." if other.lead else ""))
    return "\n".join(map(printable, lines))


def _read(folder: Path) -> tuple[Verdict, list[RunView], list[RunView]]:
    below = [str(one) for one in folders_under(folder) if one != folder]
    job = read_job(folder)
    if not job.runs:
        fix = f"Did you mean {some(below)}?" if below else "A guard writes them only if it is given output_dir."
        raise ArgumentError(f"{folder} has no records of a run. {fix}")
    verdict = judge([job])
    return verdict, *views_of(read_runs(folder), verdict)


def _evidence(incident: Incident) -> list[tuple[str, str]]:
    """The measurements of an incident, as titles and text."""
    seen = incident.evidence
    return [(title, _spell(seen[key])) for key, title in _EVIDENCE.items() if seen.get(key) not in (None, [], {})]


def _spell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_spell(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_spell, value))
    return "none" if value is None else str(value)
