"""Whether a label lies on the same grid as its image."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.volumes import spell_shape

_RESAMPLE = "Resample the label onto the image, with ResampleToMatchd for example, or check that they are one case."
_COMPARE = (
    "Overlay the two in a viewer. If only the label's header is wrong, copy the image's: "
    "Orientationd and Spacingd follow the headers, and would move them apart."
)
_TOLERANCE = 0.1  # Voxels. Headers round to far less, and a mistaken convention shifts by a half.
_MOST_CHANNELS = 4
_MOST_COORDINATES = 6


class Grid(NamedTuple):
    """What is kept of a volume once its voxels are gone. `spatial` says that `shape` has no channel axis."""

    member: Member
    shape: tuple[int, ...]
    spatial: bool
    affine: np.ndarray | None


def mismatches(grids: Sequence[Grid], loose: bool) -> Iterator[Finding]:
    """At most one finding for each label of a case."""
    images = [grid for grid in grids if not grid.member.label]
    for label in (grid for grid in grids if grid.member.label and not _is_table(grid)):
        results = [_compare(image, label) for image in images]
        found = sorted((result for result in results if result), key=lambda finding: finding.severity == "error")
        if found and not loose:
            yield found[-1]
        elif found and len(found) == len(results):
            yield found[0]


def _is_table(grid: Grid) -> bool:
    """Whether an array holds boxes or landmarks, which lie on no grid."""
    return not grid.spatial and len(grid.shape) == 2 and min(grid.shape) <= _MOST_COORDINATES


def _compare(image: Grid, label: Grid) -> Finding | None:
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


def _same_shape(image: Grid, label: Grid) -> bool:
    if image.spatial and label.spatial:
        return _padded(image.shape) == _padded(label.shape)
    return not _readings(image, label).isdisjoint(_readings(label, image))


def _readings(grid: Grid, other: Grid) -> set[tuple[int, ...]]:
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
