"""Blankness with tolerances: nearly constant, nearly zero, and nearly all background."""

from __future__ import annotations

from typing import Any

import numpy as np

from monai_nanguard.tensors import values
from monai_nanguard.tensors.memory import bare, blocks, size

_BACKGROUND_PROBES = 1024


def is_nearly_blank(array: Any, *, zeros_only: bool = False, atol: float = 0.0, min_foreground: float = 0.0) -> bool:
    """Whether there is next to nothing to see in the array. NaN counts as something, and no voxels as nothing.

    Args:
        array: A tensor or NumPy array.
        zeros_only: The background is 0, instead of whatever value is the most common.
        atol: Differences up to this do not count.
        min_foreground: The least share of elements that must differ from the background.
    """
    array = bare(array)
    total = size(array)
    if not total:
        return True
    if not zeros_only and _is_constant(array, atol):
        return True
    if not zeros_only and not min_foreground:
        return False
    sample = values.probe(array, _BACKGROUND_PROBES)
    if not min_foreground and not _near(sample, 0, atol).all():
        return False
    background = 0 if zeros_only else _most_common(sample, atol)
    foreground = 0
    for block in blocks(array):
        foreground += block.size - int(np.count_nonzero(_near(block, background, atol)))
        if foreground and foreground / total >= min_foreground:
            return False
    return True


def _wide(block: Any) -> np.ndarray:
    """In a type whose differences neither wrap around nor lose the tolerance to rounding."""
    return np.asarray(block, np.complex128 if np.iscomplexobj(block) else np.float64)


def _near(block: np.ndarray, value: Any, atol: float) -> np.ndarray:
    if not atol:
        return block == value
    with np.errstate(all="ignore"):
        return (block == value) | (np.abs(_wide(block) - _wide(value)) <= atol)


def _is_constant(array: Any, atol: float) -> bool:
    if values.is_blank(array):
        return True
    if not atol:
        return False
    sample = values.probe(array)
    if not _near(sample, sample[0], atol).all() or not values.all_finite(array):
        return False
    if np.iscomplexobj(sample):
        return _is_constant(array.real, atol) and _is_constant(array.imag, atol)
    low, high = values.finite_range(array) or (0.0, 0.0)
    return high - low <= atol


def _most_common(sample: np.ndarray, atol: float) -> Any:
    """The value with the most neighbours within `atol`. The minimum would do for air, but not after z-scoring."""
    ordered = np.sort(sample[~np.isnan(sample)])
    if not ordered.size:
        return 0
    wide = _wide(ordered)
    neighbours = np.searchsorted(wide, wide + atol, "right") - np.searchsorted(wide, wide - atol, "left")
    return ordered[neighbours.argmax()]
