"""Whether a label lies on the same grid as its image, and files that load as channels on one another's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from monai_nanguard.scan.cases import Case
from monai_nanguard.scan.readers.volumes import spell_shape
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.summaries import Summary

_RESAMPLE = "Resample the label onto the image, with ResampleToMatchd for example, or check that they are one case."
_COMPARE = (
    "Overlay the two in a viewer. If only the label's header is wrong, copy the image's: "
    "Orientationd and Spacingd follow the headers, and would move them apart."
)
_STACK = "Resample them onto one grid, or give each a key of its own: LoadImaged stacks only files whose grids agree."
_TOLERANCE = 0.1  # Voxels. Headers round to far less, and a mistaken convention shifts by a half.
_MOST_CHANNELS = 4


def check_case(case: Case, summaries: Sequence[Summary]) -> Iterator[Finding]:
    """Compare the volumes of one case."""
    yield from _labels(summaries, case.loose)
    yield from _channels(case, summaries)


def _channels(case: Case, summaries: Sequence[Summary]) -> Iterator[Finding]:
    """The files that one key lists. MONAI's tolerance for their affines is far finer than that for a label."""
    for key, cell in (case.row or {}).items():
        # nnU-Net lists its channels under `images`, and has a loader of its own.
        if not isinstance(cell, list | tuple) or not isinstance(key, str) or key == "images":
            continue
        files = [summary for summary in summaries if summary.member.key == key]
        for first, other in itertools.product(files[:1], files[1:]):
            if first.shape != other.shape:
                problem = f"it is {spell_shape(other.shape)}, and that is {spell_shape(first.shape)}"
            elif first.affine is not None and other.affine is not None and not np.allclose(other.affine, first.affine):
                problem = f"their affines differ by up to {np.abs(first.affine - other.affine).max():.3g}"
            else:
                continue
            message = f"It cannot be loaded as a channel beside {first.file}: {problem}."
            yield Finding(other.file, "unreadable", "error", message, _STACK, key)


def _labels(summaries: Sequence[Summary], loose: bool) -> Iterator[Finding]:
    """At most one finding for each label."""
    images = [summary for summary in summaries if not summary.label]
    for label in (summary for summary in summaries if summary.label and not summary.is_table):
        results = [_compare(image, label) for image in images]
        found = sorted((result for result in results if result), key=lambda finding: finding.severity == "error")
        if found and not loose:
            yield found[-1]
        elif found and len(found) == len(results):
            yield found[0]


def _compare(image: Summary, label: Summary) -> Finding | None:
    path, key = label.member.path, label.member.key
    if not _same_shape(image, label):
        message = f"It is {spell_shape(label.shape)}, but its image {image.member.path} is {spell_shape(image.shape)}."
        return Finding(path, "mismatch", "error", message, _RESAMPLE, key)
    if image.affine is None or label.affine is None:
        return None
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, n - 1) for n in _padded(image.shape)))])
    apart = np.linalg.norm(corners @ (image.affine - label.affine)[:3].T, axis=1).max()
    if apart <= _TOLERANCE * np.linalg.norm(image.affine[:3, :3], axis=0).min():
        return None
    message = f"Its voxels lie up to {apart:,.3g} mm from those of its image {image.member.path}."
    return Finding(path, "mismatch", "warning", message, _COMPARE, key)


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1, 1, 1)[:3]


def _same_shape(image: Summary, label: Summary) -> bool:
    if image.spatial and label.spatial:
        return _padded(image.shape) == _padded(label.shape)
    return not _readings(image, label).isdisjoint(_readings(label, image))


def _readings(grid: Summary, other: Summary) -> set[tuple[int, ...]]:
    """The spatial shapes that an array may have, whose first or last axis may hold channels."""
    shape = tuple(size for size in grid.shape if size != 1)
    readings = {shape}
    if not grid.spatial and len(shape) > 2:
        surely_channels = len(shape) > 3 or len(grid.shape) > len(other.shape)
        if surely_channels or shape[0] <= _MOST_CHANNELS:
            readings.add(shape[1:])
        if surely_channels or shape[-1] <= _MOST_CHANNELS:
            readings.add(shape[:-1])
    return readings
