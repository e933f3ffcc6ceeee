"""A scan's result as a table for the terminal and as an HTML page."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from monai_nanguard.logs import printable
from monai_nanguard.report.page import render
from monai_nanguard.report.pictures import paint
from monai_nanguard.report.scan_overview import overview_of
from monai_nanguard.scan.output import counted, write_whole
from monai_nanguard.scan.result import Finding, ScanResult

_STYLES = {"error": "bold red", "warning": "yellow", "note": "dim"}
# Rows for each severity and kind, so that a thousand findings of one kind do not hide the next.
_ROWS_IN_TERMINAL = {"error": 50, "warning": 10, "note": 10}
_ROWS_ON_PAGE = dict.fromkeys(_STYLES, 500)
_UNWRAPPED = 10_000


def print_scan(result: ScanResult) -> None:
    """Print the findings, what to do, and last the verdict, where the eye lands."""
    console = Console(markup=False, highlight=False, emoji=False)
    rows, left_out = _shorten(result.findings, _ROWS_IN_TERMINAL)
    if rows:
        table = Table(box=None, pad_edge=False)
        table.add_column("Severity", no_wrap=True)
        table.add_column("Kind", no_wrap=True)
        table.add_column("File", overflow="fold")
        table.add_column("Finding", overflow="fold")
        for row in rows:
            cells = (Text(printable(text)) for text in (row.kind, row.file, row.message))
            table.add_row(Text(row.severity, _STYLES[row.severity]), *cells)
        if console.is_terminal:
            console.print(table)
        else:
            # In a log or a pipe, each finding is one line that grep can find.
            lines = console.render_lines(table, console.options.update_width(_UNWRAPPED), pad=False)
            print(*("".join(segment.text for segment in line).rstrip() for line in lines), sep="\n")
        if left_out:
            console.print(f"Not shown: {left_out}. --json lists all.", soft_wrap=True)
        console.print("\nWhat to do", style="bold")
        for kinds, _, advice in _remedies(result.findings):
            console.print(printable(f"  {kinds}: {advice}"), soft_wrap=True)
        console.print()
    console.print(str(result), style="bold green" if result.ok else "bold red", soft_wrap=True)


def write_scan_page(result: ScanResult, path: str | os.PathLike[str]) -> Path:
    """Write the HTML page. If it shows slices, only its owner can read it."""
    rows, left_out = _shorten(result.findings, _ROWS_ON_PAGE)
    shown = [finding for finding in result.findings if finding in result.slices]
    pictured = [(finding, paint(result.slices[finding])) for finding in shown]
    level = "error" if result.errors else "good" if result.ok else "warning"
    remedies = _remedies(result.findings)
    findings = {"rows": rows, "left_out": left_out, "pictured": pictured, "remedies": remedies}
    html = render("scan.html", result=result, level=level, overview=overview_of(result), **findings)
    return write_whole(path, html, private=bool(pictured))


def _shorten(findings: Sequence[Finding], limits: dict[str, int]) -> tuple[list[Finding], str]:
    """The worst few of each kind, and words for the rest."""
    seen: Counter[tuple[str, str]] = Counter()
    rows = []
    for finding in findings:
        seen[finding.severity, finding.kind] += 1
        if seen[finding.severity, finding.kind] <= limits[finding.severity]:
            rows.append(finding)
    rest = [(count - limits[severity], f"more {kind} {severity}") for (severity, kind), count in seen.items()]
    return rows, ", ".join(counted(count, words) for count, words in rest if count > 0)


def _remedies(findings: Sequence[Finding]) -> list[tuple[str, str, str]]:
    """Each piece of advice once, worst first: what it is for, the severity, and the advice."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        if finding.advice:
            groups.setdefault((finding.severity, finding.advice), []).append(finding)
    remedies = []
    for (severity, advice), group in groups.items():
        kinds = ", ".join(dict.fromkeys(finding.kind for finding in group))
        remedies.append((f"{kinds} ({counted(len(group), severity)})", severity, advice))
    return remedies
