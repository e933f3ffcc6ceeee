"""Measures each volume for its summary, and sorts the summaries into groups."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.readers.volumes import Volume
from monai_nanguard.scan.sources.modalities import modality_of
from monai_nanguard.scan.summaries import MOST_CHANNELS, Range, Summary, Values, VolumeGroup
from monai_nanguard.tensors.memory import blocks
from monai_nanguard.tensors.values import affine_fault, finite_range

_MOST_CLASSES = 2048
_HIGHEST_SEARCHED = 16
_ROUNDING = 1e-3


def summarize(volume: Volume, member: Member, case: int) -> Summary:
    """Read the voxels once, or twice for a label."""
    array, label = volume.array, member.label or volume.label
    shape = tuple(array.shape[axis] for axis in volume.axes) if volume.axes else array.shape
    affine = None if volume.affine is None or affine_fault(volume.affine) else volume.affine
    spacing = None if affine is None else tuple(np.linalg.norm(affine[:3, :3], axis=0)[: len(shape)].tolist())
    summary = Summary(volume.file, member, case, label, shape, bool(volume.axes), volume.part, affine, spacing)
    if not array.size:
        return summary
    axis = None if label else _channel_axis(volume)
    measured = [_measure(channel) for channel in ([array] if axis is None else np.moveaxis(array, axis, 0))]
    ranges = tuple(ends for ends, _ in measured)
    known = [end for ends in ranges if ends for end in ends]
    blank = tuple(index for index, (ends, finite) in enumerate(measured) if finite and ends and ends[0] == ends[1])
    whole = (min(known), max(known)) if known else None
    return summary._replace(
        finite=all(finite for _, finite in measured),
        range=whole,
        channels=ranges if 1 < len(ranges) <= MOST_CHANNELS else (),
        channel_count=len(ranges),
        blank_channels=() if axis is None else blank,
        colour=volume.colour or (not volume.axes and array.ndim == 3),
        modality=volume.modality,
        values=label_values(array, whole) if label and not summary.is_table else None,
    )


def _channel_axis(volume: Volume) -> int | None:
    shape = volume.array.shape
    if volume.axes:
        others = [axis for axis, size in enumerate(shape) if axis not in volume.axes and size > 1]
        return others[0] if len(others) == 1 else None
    if len(shape) not in (3, 4):
        return None
    axis = 0 if shape[0] <= shape[-1] else len(shape) - 1
    return axis if 1 < shape[axis] <= (4 if len(shape) == 3 else 8) else None


def _measure(array: np.ndarray) -> tuple[Range | None, bool]:
    """The finite range, and whether all is finite. NaN and Inf show in the ends, so a clean array needs no more."""
    if array.dtype.kind == "c":
        return finite_range(array), bool(np.isfinite(array).all())
    ends = [float(end) for block in blocks(array) for end in (block.min(), block.max())]
    if all(map(math.isfinite, ends)):
        return (min(ends), max(ends)), True
    return finite_range(array), False


def label_values(array: np.ndarray, ends: Range | None = None) -> Values:
    """The finite values of a label. It has long runs of one value, so only the start of each run is sorted.

    Where its range, `ends`, leaves only a few integers open, it is faster to search for each until it is found.
    """
    if ends and array.dtype.kind in "iu" and ends[0] >= -1 and ends[1] <= _HIGHEST_SEARCHED:
        possible = range(int(ends[0]), int(ends[1]) + 1)
        return Values(tuple(n for n in possible if n in ends or any((block == n).any() for block in blocks(array))))
    found: set[float] = set()
    for block in blocks(array):
        flat = block.real.ravel()
        starts = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0]))
        found.update(starts[np.isfinite(starts)].tolist())
        if len(found) > _MOST_CLASSES:
            break
    # A cast to an integer rounds towards 0, so a header's scaling may leave 1.0000001, but not 0.9999999.
    fractions = sorted(value for value in found if abs(value - int(value)) > _ROUNDING)
    classes = tuple(sorted({int(value) for value in found.difference(fractions)}))
    return Values(
        classes if len(found) <= _MOST_CLASSES else None, fractions[len(fractions) // 2] if fractions else None
    )


def group_summaries(cases: Sequence[Case], summaries: Iterable[Summary]) -> tuple[VolumeGroup, ...]:
    """The groups of a dataset, in an order that does not depend on which worker was faster."""
    groups: dict[tuple[bool, str, str, tuple[str, ...]], dict[object, Summary]] = defaultdict(dict)
    for summary in sorted(summaries, key=lambda summary: (summary.case, summary.file, summary.part or "")):
        case = cases[summary.case]
        role = summary.part or summary.member.key or ("label" if summary.label else "image")
        name = f"{role} {modality_of(case, summary.member) or summary.modality}".strip()
        task, channels = (case.task.file, case.task.channels) if case.task else ("", ())
        groups[summary.label, name, task, channels].setdefault((summary.file, summary.part), summary)
    return tuple(
        VolumeGroup(name, label, tuple(members.values()), channels)
        for (label, name, _, channels), members in sorted(groups.items())
    )
