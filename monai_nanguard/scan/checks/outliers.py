"""Images whose intensities or spacing are orders of magnitude from those of their modality."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from monai_nanguard.scan.cases import Case
from monai_nanguard.scan.output import sentence, spell_number, spell_range, spell_spacing
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.summaries import Summary, VolumeGroup

INTENSITY = "Check its units and its header's scaling, and look for a hot voxel: a fixed window will not fit it."
SPACING = "Check the units in its header: Spacingd would make it a few voxels large, or too large for the memory."
_FEWEST_IMAGES = 4
_ODD_SHARE = 0.2  # More are a second population, such as another modality or scanner.
# Factors from the median. Thick slices are 10 times as thick as thin ones, but pixels vary less.
_INTENSITY_FACTOR, _THICKNESS_FACTOR, _PIXEL_FACTOR = 30, 30, 9


def check_dataset(cases: Sequence[Case], groups: Sequence[VolumeGroup]) -> Iterator[Finding]:
    """Compare the images of each modality."""
    for group in groups:
        if not group.label:
            yield from _intensities(group)
            yield from _spacings(group)


def far_out(sizes: Sequence[float], factor: float) -> dict[int, float]:
    """The places of the few positive `sizes` that stand apart, with their ratios to the median.

    They must be `factor` from the median, and beyond a gap that is wider than the spread of the rest. So the ends of
    a dataset that is merely varied are none, however far apart they are.
    """
    if len(sizes) < _FEWEST_IMAGES:
        return {}
    logs = np.log(sizes) - np.median(np.log(sizes))
    near = logs[np.abs(logs) < np.log(factor)]
    most = max(int(_ODD_SHARE * len(sizes)), 1)
    if len(near) < len(sizes) - 2 * most:
        return {}
    low, high = np.quantile(near, [0.05, 0.95])
    least_gap = max(high - low, np.log(factor / 3))
    found = {}
    for side in (logs, -logs):
        order = np.argsort(side, kind="stable")
        for start in range(len(order) - most, len(order)):
            if side[order[start]] >= np.log(factor) and side[order[start]] - side[order[start - 1]] >= least_gap:
                found.update({int(index): float(np.exp(logs[index])) for index in order[start:]})
                break
    return found


def _intensities(group: VolumeGroup) -> Iterator[Finding]:
    told = set()
    for channel, ranges in group.ranges_by_channel().items():
        if not (column := [(summary, ends) for summary, ends in ranges if ends[0] < ends[1]]):
            continue
        usual = spell_range(np.median([ends for _, ends in column], axis=0))
        for index, ratio in far_out([max(map(abs, ends)) for _, ends in column], _INTENSITY_FACTOR).items():
            summary, ends = column[index]
            if summary.file not in told:
                told.add(summary.file)
                what = "its values" if channel is None else f"the values of {group.channel_name(channel)}"
                text = f"{what} are {spell_range(ends)}, {_times(ratio)} the usual {usual}"
                yield _finding(summary, text, group, INTENSITY)


def _spacings(group: VolumeGroup) -> Iterator[Finding]:
    placed = [summary for summary in group.summaries if summary.spacing and max(summary.shape) > 1]
    # The thickness of a single slice means nothing.
    spacings = [
        [size for size, length in zip(summary.spacing or (), summary.shape, strict=False) if length > 1]
        for summary in placed
    ]
    found: dict[int, tuple[float, float]] = {}
    ends: tuple[tuple[Callable[[list[float]], float], int], ...] = ((max, _THICKNESS_FACTOR), (min, _PIXEL_FACTOR))
    for end, factor in ends:
        sizes = [end(spacing) for spacing in spacings]
        found.update({index: (ratio, sizes[index] / ratio) for index, ratio in far_out(sizes, factor).items()})
    for index, (ratio, usual) in found.items():
        text = f"its spacing is {spell_spacing(spacings[index])} mm, {_times(ratio)} the usual {spell_number(usual)} mm"
        yield _finding(placed[index], text, group, SPACING)


def _times(ratio: float) -> str:
    rounded = spell_number(float(f"{max(ratio, 1 / ratio):.2g}"))
    return f"about {rounded} times" if ratio > 1 else f"about 1/{rounded} of"


def _finding(summary: Summary, text: str, group: VolumeGroup, advice: str) -> Finding:
    message = sentence(f"{text} (the median of {len(group.summaries):,} in the group {group.name!r})")
    return Finding(summary.file, "outlier", "warning", message, advice, summary.member.key)
