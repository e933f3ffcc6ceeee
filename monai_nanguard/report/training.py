"""The report on a guard's output folder: a summary in the terminal, and one HTML page."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_nanguard.errors import ArgumentError, NanGuardError
from monai_nanguard.incidents.files import HISTORY, read_runs
from monai_nanguard.incidents.records import Incident, Run, by_file, some
from monai_nanguard.logs import printable
from monai_nanguard.report.batches import view_batch
from monai_nanguard.report.curves import draw_curves
from monai_nanguard.report.page import render
from monai_nanguard.report.verdict import Verdict, judge_all, when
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
    verdicts = judge_all(_read(folder))
    if show:
        print(summarize(verdicts), flush=True)  # Before the page, which a read-only folder will refuse.
    sections, room = [], _MOST_BATCHES
    for position, verdict in enumerate(verdicts):
        saved = [incident for incident in verdict.run.incidents if incident.evidence.get("batch_file")]
        batches = [view_batch(folder, incident) for incident in saved[:room]]
        room -= len(batches)
        curves = draw_curves(verdict.run) if position < _RUNS_WITH_CURVES else None
        sections.append({"verdict": verdict, "curves": curves, "batches": batches, "saved": len(saved)})
    html = render(
        "training.html", folder=folder.resolve().name, sections=sections, evidence=_evidence, when=when, by_file=by_file
    )
    fix = "Name another place with --html FILE."
    path = write_whole(page or folder / "report.html", html, private=room < _MOST_BATCHES, fix=fix)
    if show:
        print(f"\nReport: {printable(str(path))}")
    return path


def summarize(verdicts: list[Verdict]) -> str:
    """The first run in full, and a line for each of the others."""
    first, *others = verdicts
    lines = [f"{first.name}: " * bool(others) + f"{first.title}.", *first.facts, *first.warnings]
    if first.lead:
        lines += ["", *str(first.lead).split("\n")]
    for heading, files in first.cases.items():
        lines += [
            "",
            f"{heading}:",
            *(f"  {file} ({found[0].cause})" for file, found in list(files.items())[:_FILES_IN_TERMINAL]),
        ]
        if len(files) > _FILES_IN_TERMINAL:
            lines.append(f"  and {len(files) - _FILES_IN_TERMINAL:,} more")
    if len(first.run.incidents) + len(first.run.alerts) > 1:
        lines += ["", "By cause and origin:", *(f"  {group}" for group in first.groups[:_GROUPS_IN_TERMINAL])]
        if smaller := first.groups[_GROUPS_IN_TERMINAL:]:
            lines.append(f"  and {counted(len(smaller), 'smaller group')}")
    if others:
        lines += ["", "Other runs in this folder:"]
        for other in others:
            lines.append(f"  {other.name}: {other.title}." + (f" Cause: {other.lead.cause}." if other.lead else ""))
    return "\n".join(map(printable, lines))


def _read(folder: Path) -> list[Run]:
    try:
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise ArgumentError(f"{folder} {problem}. Name the output_dir that the guard was given.")
        os.listdir(folder)  # A glob would take a forbidden folder for an empty one.
        runs = read_runs(folder)
    except OSError as error:
        raise NanGuardError(f"Cannot read {error.filename or folder}: {error.strerror or error}.") from error
    except NanGuardError:
        raise
    except (KeyError, TypeError, AttributeError) as error:
        raise NanGuardError(
            f"{folder} holds records that no guard wrote ({error!r}). Remove the edited lines from its .jsonl files."
        ) from error
    if runs:
        return runs
    below = sorted({str(path.parent) for name in (HISTORY, "incidents.jsonl") for path in folder.glob(f"*/{name}")})
    fix = f"Did you mean {some(below)}?" if below else "A guard writes them only if it is given output_dir."
    raise ArgumentError(f"{folder} has no records in incidents.jsonl or {HISTORY}. {fix}")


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
