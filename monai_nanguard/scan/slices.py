"""Cuts the slices of a volume that show the most bad voxels, small enough to keep for a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

NAN, INF = 1, 2
SIDE = 256


@dataclass(frozen=True, eq=False)
class Slice:
    """One picture, in rows from the top.

    Attributes:
        caption: The slice as an index into the volume, such as `[0, :, :, 17]`.
        grey: Brightness, as uint8.
        marks: `NAN` or `INF` where the pixel covers such a voxel, else 0.
    """

    caption: str
    grey: np.ndarray
    marks: np.ndarray


def cut(
    array: np.ndarray, axes: Sequence[int], spacing: Sequence[float] | None = None, through: np.ndarray | None = None
) -> tuple[Slice, ...]:
    """Three orthogonal slices of a volume, one of a 2D image, and none of anything else.

    Args:
        array: The voxels.
        axes: The spatial axes. Of the others, such as channels, the entry with the most bad voxels is shown.
        spacing: The voxel's size along each spatial axis.
        through: A mask of the voxels to cut through, in place of the bad ones.
    """
    sizes = dict(zip(axes, spacing or [1.0] * len(axes), strict=False))
    axes = [axis for axis in axes if array.shape[axis] > 1]
    if len(axes) < 2 or not array.size:
        return ()
    bad = ~np.isfinite(array) if through is None else np.broadcast_to(through, array.shape)
    index: list[slice] = [slice(None)] * array.ndim
    for axis in range(array.ndim):
        if axis not in axes:
            index[axis] = _worst(bad[tuple(index)], axis)
    planes = [index]
    if len(axes) == 3:
        planes = [[*index[:axis], _worst(bad[tuple(index)], axis), *index[axis + 1 :]] for axis in axes]
    views = [array[tuple(plane)].squeeze() for plane in planes]
    with np.errstate(all="ignore"):  # Values near the type's limit overflow on the way to grey levels.
        views = [(np.abs(view) if np.iscomplexobj(view) else view).astype(np.float64) for view in views]
        low, high = _window(views)
        return tuple(
            _draw(view, plane, sizes, low, high, upright=len(axes) == 3)
            for view, plane in zip(views, planes, strict=True)
        )


def _worst(bad: np.ndarray, axis: int) -> slice:
    """The position along an axis with the most bad voxels; of equals, the middle one."""
    counts = bad.sum(axis=tuple(other for other in range(bad.ndim) if other != axis))
    ties = np.flatnonzero(counts == counts.max())
    position = int(ties[(len(ties) - 1) // 2])
    return slice(position, position + 1)


def _window(views: list[np.ndarray]) -> tuple[float, float]:
    finite = np.concatenate([view[np.isfinite(view)] for view in views])
    if not finite.size:
        return 0.0, 0.0
    low, high = np.percentile(finite, [0.5, 99.5], method="nearest")
    return (low, high) if low < high else (finite.min(), finite.max())


def _draw(
    view: np.ndarray, plane: list[slice], sizes: dict[int, float], low: float, high: float, upright: bool
) -> Slice:
    marks = np.where(np.isnan(view), NAN, np.where(np.isinf(view), INF, 0)).astype(np.uint8)
    grey = (np.nan_to_num((view - low) / (high - low)).clip(0, 1) * 255).astype(np.uint8)
    shown = [axis for axis, part in enumerate(plane) if part.start is None]
    extents = [length * sizes.get(axis, 1.0) for length, axis in zip(view.shape, shown, strict=True)]
    for axis, extent in enumerate(extents):
        pixels = max(round(SIDE * extent / max(extents)), 16)
        starts = np.arange(pixels) * view.shape[axis] // pixels
        grey = grey.take(starts, axis)
        marks = np.maximum.reduceat(marks, starts, axis)  # Shrinking must not lose a single bad voxel.
    # MONAI's first axis runs across. The second runs up in a scan, and down in a photograph.
    rows = slice(None, None, -1 if upright else 1)
    caption = ", ".join(":" if part.start is None else str(part.start) for part in plane)
    return Slice(f"[{caption}]", grey.T[rows].copy(), marks.T[rows].copy())
