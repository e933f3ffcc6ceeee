"""Each case's range, spacing and label values beside the dataset's, as the rows of the scan page's table."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from monai_nanguard.scan.output import spell_range, spell_spacing
from monai_nanguard.scan.result import SEVERITIES, ScanResult
from monai_nanguard.scan.summaries import Range, Summary, VolumeGroup

MOST_CASES = 2000
_MOST_CHIPS = 24
_RARE = 0.1
_FAR = math.log(9)


class Bar(NamedTuple):
    """A range and the dataset's usual one on their axis. Each is a start and a width in percent."""

    name: str
    text: str
    own: tuple[float, float]
    usual: tuple[float, float]
    far: bool


class Chip(NamedTuple):
    """One value of a label. `labels` is how many have it, where that is shown."""

    text: str
    rare: bool = False
    labels: int | None = None


class Row(NamedTuple):
    """One case, or the usual values of one group. `level` is the severity of its worst finding, or `""`."""

    name: str
    level: str
    ranges: list[Bar]
    spacings: list[Bar]
    labels: list[list[Chip]]


class Overview(NamedTuple):
    """The dataset's groups, its cases with the oddest first, how many were left out, and the folder that all lie in."""

    groups: list[Row]
    cases: list[Row]
    left_out: int
    folder: str


class _Axis:
    """The ranges of one quantity, on an axis that is logarithmic, or so beyond a small band around 0."""

    def __init__(self, ranges: Sequence[Range], signed: bool) -> None:
        self.usual = median(low for low, _ in ranges), median(high for _, high in ranges)
        self._unit = (max(map(abs, self.usual)) or 1.0) / 10
        self._signed = signed
        ends = [self._scaled(end) for ends in ranges for end in ends]
        margin = max(1 - (max(ends) - min(ends)), 0) / 2  # Else the least difference would fill the axis.
        self._start, self._length = min(ends) - margin, max(ends) - min(ends) + 2 * margin

    def _scaled(self, value: float) -> float:
        return math.asinh(value / self._unit) if self._signed else math.log(value)

    def _place(self, ends: Range) -> tuple[float, float]:
        low, high = (100 * (self._scaled(end) - self._start) / self._length for end in ends)
        return round(low, 1), round(high - low, 1)

    def bar(self, name: str, text: str, ends: Range) -> Bar:
        return Bar(name, text, self._place(ends), self._place(self.usual), self.distance(ends) > _FAR)

    def distance(self, ends: Range) -> float:
        return max(abs(self._scaled(own) - self._scaled(usual)) for own, usual in zip(ends, self.usual, strict=True))


class _Table:
    """The rows as they fill up, with how far each case is from the usual."""

    def __init__(self) -> None:
        self.rows: dict[int, Row] = {}
        self.distances: dict[int, float] = defaultdict(float)

    def row(self, summary: Summary, distance: float) -> Row:
        self.distances[summary.case] = max(self.distances[summary.case], distance)
        return self.rows.setdefault(summary.case, Row(summary.file, "", [], [], []))


def overview_of(result: ScanResult) -> Overview | None:
    """The table, or `None` for a result that has no summaries, such as one loaded from JSON."""
    if not result.groups:
        return None
    table, groups = _Table(), []
    several = sum(not group.label for group in result.groups) > 1
    for group in result.groups:  # Images come first, so a case is named after one.
        usual = Row(f"{group.name} ({len(group.summaries):,})", "", [], [], [])
        if group.label:
            _add_labels(group, usual, table)
        else:
            _add_ranges(group, group.name.removeprefix("image ") if several else "", usual, table)
        _add_spacings(group, usual, table)
        groups.append(usual)
    worst = {finding.file: SEVERITIES.index(finding.severity) for finding in reversed(result.findings)}
    clean = SEVERITIES.index("note")
    ranks: dict[int, int] = defaultdict(lambda: clean)
    for summary in (summary for group in result.groups for summary in group.summaries):
        ranks[summary.case] = min(ranks[summary.case], worst.get(summary.file, clean))
    order = sorted(table.rows, key=lambda case: (ranks[case], -table.distances[case], case))[:MOST_CASES]
    folder = os.path.commonprefix([row.name for row in table.rows.values()])
    folder = folder[: folder.rfind(os.sep) + 1]
    rows = []
    for case in order:
        row, level = table.rows[case], SEVERITIES[ranks[case]] if ranks[case] < clean else ""
        rows.append(row._replace(name=row.name.removeprefix(folder), level=level))
    return Overview(groups, rows, len(table.rows) - len(rows), folder)


def _add_ranges(group: VolumeGroup, name: str, usual: Row, table: _Table) -> None:
    for summary in group.summaries:
        table.row(summary, 0)
    for channel, column in group.ranges_by_channel().items():
        axis = _Axis([ends for _, ends in column], signed=True)
        own = "" if channel is None else "".join(group.channel_names[channel : channel + 1]) or f"channel {channel}"
        usual.ranges.append(axis.bar(own, spell_range(axis.usual), axis.usual))
        for summary, ends in column:
            bar = axis.bar(f"{name} {own}".strip(), spell_range(ends), ends)
            table.row(summary, axis.distance(ends)).ranges.append(bar)


def _add_spacings(group: VolumeGroup, usual: Row, table: _Table) -> None:
    placed = [(summary, summary.spacing) for summary in group.summaries if summary.spacing]
    if not placed:
        return
    axis = _Axis([(min(spacing), max(spacing)) for _, spacing in placed], signed=False)
    middle = map(median, zip(*(spacing for _, spacing in placed), strict=False))
    usual.spacings.append(axis.bar("", spell_spacing(middle), axis.usual))
    for summary, spacing in placed:
        ends = min(spacing), max(spacing)
        shown = table.row(summary, axis.distance(ends)).spacings
        if spell_spacing(spacing) not in (bar.text for bar in shown):  # As a rule, the files of a case share it.
            shown.append(axis.bar("label" if shown and group.label else "", spell_spacing(spacing), ends))


def _add_labels(group: VolumeGroup, usual: Row, table: _Table) -> None:
    counts = Counter(value for summary in group.summaries for value in _values(summary))
    chips = {
        value: Chip(value, count <= max(_RARE * len(group.summaries), 1) and len(group.summaries) > 2)
        for value, count in counts.items()
    }
    in_order = sorted(chips, key=lambda value: int(value) if value[-1].isdigit() else math.inf)
    usual.labels.append(_shortened([chips[value]._replace(labels=counts[value]) for value in in_order]))
    for summary in group.summaries:
        own = [chips[value] for value in _values(summary)]
        table.row(summary, float(any(chip.rare for chip in own))).labels.append(_shortened(own))


def _values(summary: Summary) -> list[str]:
    if not summary.values:
        return []
    classes, fraction = summary.values
    whole = [] if classes is None else list(map(str, classes))
    return [*whole, "fractions"] if fraction is not None else whole or ["thousands"] * (classes is None)


def _shortened(chips: list[Chip]) -> list[Chip]:
    """Of very many values, the rare ones are kept first."""
    kept = set(sorted(chips, key=lambda chip: not chip.rare)[:_MOST_CHIPS])
    more = [Chip(f"+{len(chips) - len(kept):,} more")] if len(kept) < len(chips) else []
    return [*(chip for chip in chips if chip in kept), *more]
