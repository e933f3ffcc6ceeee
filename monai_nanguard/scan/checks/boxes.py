"""Boxes of a detection list that are not finite, are flat or are inverted.

A list seldom says whether its boxes are two corners, or a place and a size. A box is an error if it is wrong either
way, or if the other boxes leave no doubt about the way.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from monai_nanguard.scan.cases import Box, Case, case_name
from monai_nanguard.scan.output import counted
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.summaries import VolumeGroup

_FIX = "Correct or remove the box: a detector raises on it, or takes the logarithm of its size and gets NaN."
_IF_CORNERS = "If the boxes are two corners, correct or remove this one. If they are a place and a size, it is sound."
# For each way to order two corners, the places of the lower and the upper end on each axis.
_CORNERS = {
    "xyzxyz": {4: ((0, 2), (1, 3)), 6: ((0, 3), (1, 4), (2, 5))},
    "xxyyzz": {4: ((0, 1), (2, 3)), 6: ((0, 1), (2, 3), (4, 5))},
    "xyxyzz": {4: ((0, 2), (1, 3)), 6: ((0, 2), (1, 3), (4, 5))},
}
_LIKELY, _SURE, _FEWEST_TO_BE_SURE = 2 / 3, 0.8, 4


def check_dataset(cases: Sequence[Case], groups: Sequence[VolumeGroup]) -> Iterator[Finding]:
    """One finding for each case and key, on its image."""
    shapes = {summary.case: summary.shape for group in groups if not group.label for summary in group.summaries}
    by_key: dict[str, list[tuple[int, Box]]] = defaultdict(list)
    for number, case in enumerate(cases):
        for box in case.boxes:
            by_key[box.key].append((number, box))
    for key, boxes in by_key.items():
        if all(len(box.numbers) not in (4, 6) for _, box in boxes):
            continue  # They are something else, such as points.
        mode, sure = _mode([(box.numbers, shapes.get(number)) for number, box in boxes if not _malformed(box)])
        faults: dict[int, list[tuple[str, str]]] = defaultdict(list)
        for number, box in boxes:
            if fault := _fault(box, box.mode or mode, sure or bool(box.mode)):
                faults[number].append(fault)
        for number, found in faults.items():
            severity, text = min(found, key=lambda fault: fault[0] != "error")
            more = f" In all, {len(found):,} of its boxes are bad." if len(found) > 1 else ""
            advice = _FIX if severity == "error" else _IF_CORNERS
            yield Finding(case_name(cases[number], number), "box", severity, f"Its box {text}.{more}", advice, key)


def _malformed(box: Box) -> str:
    if len(box.numbers) not in (4, 6):
        return f"has {counted(len(box.numbers), 'number')}, where a box has 4 or 6"
    return "" if all(map(math.isfinite, box.numbers)) else "holds NaN, Inf or something that is no number"


def _sizes(numbers: Sequence[float], mode: str) -> Sequence[float]:
    if mode == "size":
        return numbers[len(numbers) // 2 :]
    return [numbers[upper] - numbers[lower] for lower, upper in _CORNERS[mode][len(numbers)]]


def _fault(box: Box, mode: str, sure: bool) -> tuple[str, str] | None:
    spelled = f"[{', '.join(f'{number:g}' for number in box.numbers)}]"
    if problem := _malformed(box):
        return "error", f"{spelled} {problem}"
    smallest, as_size = min(_sizes(box.numbers, mode)), min(_sizes(box.numbers, "size"))
    if smallest > 0:
        return None
    what = "inverted" if smallest else "flat"
    if sure:
        return "error", f"{spelled} is {what}"
    if as_size <= 0:
        return (
            "error",
            f"{spelled} is {what}" if mode == "size" else f"{spelled} is flat or inverted, however it is read",
        )
    return "warning", f"{spelled} is {what}, if it is two corners as most boxes of the list seem to be"


def _mode(boxes: Sequence[tuple[Sequence[float], Sequence[int] | None]]) -> tuple[str, bool]:
    """How the boxes are written, and whether that is beyond doubt. Each comes with its image's shape, if known."""
    sound = {mode: sum(min(_sizes(box, mode)) > 0 for box, _ in boxes) for mode in (*_CORNERS, "size")}
    corners = max(_CORNERS, key=lambda mode: sound[mode])
    if sound[corners] > sound["size"]:
        return corners, sound[corners] >= _FEWEST_TO_BE_SURE
    # Corners in voxels are always sound as a place and a size too, so only the reverse tells. Not so in world
    # coordinates, where any size is above a negative place.
    ordered = sum(min(_sizes(box, "xyzxyz")) >= 0 for box, _ in boxes)
    negative = sum(min(box[: len(box) // 2]) < 0 for box, _ in boxes)
    if ordered < _LIKELY * len(boxes) or negative > len(boxes) / 4:
        return "size", False
    too_large = sum(_too_large_as_size(box, shape) for box, shape in boxes if shape)
    return "xyzxyz", ordered >= max(_SURE * len(boxes), _FEWEST_TO_BE_SURE) and too_large > len(boxes) / 4


def _too_large_as_size(box: Sequence[float], shape: Sequence[int]) -> bool:
    """Whether the box leaves its image both as a corner and a size, and as a centre and a size."""
    axes = list(zip(box[: len(box) // 2], _sizes(box, "size"), shape, strict=False))
    from_corner = any(place + size > length + 0.5 for place, size, length in axes)
    return from_corner and any(size / 2 > min(place, length - place) + 0.5 for place, size, length in axes)
