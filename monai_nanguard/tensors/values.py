"""Checks on one tensor or NumPy array, of any dtype, byte order, strides and device. Imports no torch.

A clean array is read once, in memory order, and nothing of its size is allocated. Counting and locating are for
after a hit. `all_finite`, `count_non_finite` and `is_blank` work on the tensor's device, and fetch only the result.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from monai_nanguard.tensors.memory import (
    BLOCK,
    bare,
    blocks,
    can_be_non_finite,
    has_torch_kernels,
    in_memory_order,
    is_tensor,
    numpy_can_view,
    size,
    slabs,
    to_numpy,
)

HALF_MAX = 65504.0

Box = tuple[tuple[int, int], ...]
Test = Callable[[np.ndarray], np.ndarray]

# A device gets a tensor in about 16 slabs: enough to keep their masks small, and too few to slow it by launches.
_DEVICE_SLABS, _SMALLEST_SLAB, _LARGEST_SLAB = 16, 1 << 12, 1 << 22
_MOST_CHANNELS = 8
_FLATTEST_VOXEL = 1e-6  # Volume of a voxel with unit edges. Below it, the axes lie in one plane but for rounding.


def all_finite(array: Any) -> bool:
    """Whether the array holds no NaN and no Inf. An empty array holds none."""
    array = bare(array, stored_only=True)
    if not can_be_non_finite(array) or not size(array):
        return True
    if has_torch_kernels(array):
        summed = _sum_is_worth_trying(array)
        if summed and math.isfinite(array.sum().item()):
            return True
        if not (summed and numpy_can_view(array)):
            return all(map(math.isfinite, _tensor_range(array)))
    elif _is_on_device(array):
        return _count_on_device(array) == (0, 0)
    elif isinstance(array, np.ndarray) and array.itemsize > 2:
        with np.errstate(all="ignore"):
            if np.isfinite(array.sum()):
                return True
    # Finite values can overflow a sum, so a hit is confirmed. That ends at the first bad block.
    return all(map(_block_is_finite, blocks(array)))


def _sum_is_worth_trying(tensor: Any) -> bool:
    """A finite sum proves that all is finite. But one in float16 often overflows, and a 16-bit one with gaps copies."""
    return tensor.element_size() > 2 or (str(tensor.dtype) == "torch.bfloat16" and in_memory_order(tensor).ndim == 1)


def _block_is_finite(block: np.ndarray) -> bool:
    if block.dtype == np.float16:
        # NumPy emulates float16 slowly. NaN and Inf are the patterns with every exponent bit set.
        return bool((block.view(np.uint16) & 0x7C00).max() != 0x7C00)
    return bool(np.isfinite(block).all())


def count_non_finite(array: Any) -> tuple[int, int]:
    """The numbers of NaN and of infinite elements. A complex number with both counts as NaN."""
    array = bare(array, stored_only=True)
    if not can_be_non_finite(array):
        return 0, 0
    if _is_on_device(array):
        return (0, 0) if has_torch_kernels(array) and all_finite(array) else _count_on_device(array)
    nan = bad = 0
    for block in blocks(array):
        if found := block.size - int(np.count_nonzero(np.isfinite(block))):
            bad += found
            nan += int(np.count_nonzero(np.isnan(block)))
    return nan, bad - nan


def _is_on_device(array: Any) -> bool:
    return is_tensor(array) and not array.is_cpu


def _device_slabs(tensor: Any) -> Iterator[Any]:
    """Parts that cover a tensor once, in a dtype that every device can compare."""
    limit = min(max(size(tensor) // _DEVICE_SLABS, _SMALLEST_SLAB), _LARGEST_SLAB)
    is_float8 = tensor.element_size() == 1 and can_be_non_finite(tensor)
    return (slab.float() if is_float8 else slab for slab in slabs(in_memory_order(tensor), limit))


def _count_on_device(tensor: Any) -> tuple[int, int]:
    """torch sums a mask by copying it to int64, which for the whole tensor would take twice its memory."""
    counts = tensor.new_zeros(2, dtype=sys.modules["torch"].int64)
    for slab in _device_slabs(tensor):
        counts[0].add_(slab.isnan().sum())
        counts[1].add_(slab.isfinite().sum())
    nan, finite = counts.tolist()
    return nan, size(tensor) - finite - nan


def count_where(array: Any, test: Test) -> int:
    """The number of elements that pass `test`, which maps a NumPy array to a mask."""
    return sum(int(np.count_nonzero(test(block))) for block in blocks(bare(array)))


def is_blank(array: Any) -> bool:
    """Whether every element has the same value. An empty array is not blank, nor is one that holds a NaN."""
    array = bare(array)
    if not size(array):
        return False
    sample = probe(array)
    first = sample[0]
    if not (sample == first).all():
        return False
    if _is_on_device(array):
        corner = next(_device_slabs(array[(0,) * array.ndim]))
        return bool(sys.modules["torch"].stack([(slab == corner).all() for slab in _device_slabs(array)]).all())
    return all((block == first).all() for block in blocks(array))


def has_channels(array: Any) -> bool:
    """Whether the first axis is probably that of several channels, each of which holds an image."""
    return array.ndim > 2 and 1 < len(array) <= _MOST_CHANNELS and size(array) > len(array)


def probe(array: Any, count: int = 64) -> np.ndarray:
    """A few elements from all over a `bare`, non-empty array: enough to prove most volumes not blank."""
    array = in_memory_order(array)
    places = _probe_places(tuple(array.shape), count)
    if numpy_can_view(array):
        return to_numpy(array)[places]
    index = tuple(axis.tolist() for axis in places)
    if array.element_size() == 1 and can_be_non_finite(array):  # Older versions of torch cannot index float8.
        return to_numpy(array.view(sys.modules["torch"].uint8)[index].view(array.dtype))
    return to_numpy(array[index])


@lru_cache(maxsize=64)
def _probe_places(shape: tuple[int, ...], count: int) -> tuple[np.ndarray, ...]:
    total = math.prod(shape)
    if total <= count:
        return np.unravel_index(np.arange(total), shape)
    # Steps of the golden ratio do not fall into line with rows and slices, as even steps would with a border.
    shares = (0.5 + np.arange(count) * (math.sqrt(5) - 1) / 2) % 1
    return np.unravel_index((shares * total).astype(np.intp), shape)


def _tensor_range(tensor: Any) -> tuple[float, float]:
    tensor = in_memory_order(tensor)
    if tensor.is_contiguous():
        low, high = tensor.aminmax()
    else:  # aminmax copies a tensor with gaps, so it gets a slab at a time.
        parts = slabs(tensor, 4 * BLOCK) if tensor.is_cpu else _device_slabs(tensor)
        low, high = sys.modules["torch"].stack([end for part in parts for end in part.aminmax()]).aminmax()
    return low.item(), high.item()


def finite_range(array: Any) -> tuple[float, float] | None:
    """The smallest and largest finite value, or None if there is none. Of complex numbers, that of both parts."""
    array = bare(array)
    if has_torch_kernels(array) and size(array):
        low, high = _tensor_range(array)
        if math.isfinite(low) and math.isfinite(high):
            return low, high
    ends: list[Any] = []
    met_inf = False  # Where one block holds Inf most do, and a first try on each would be wasted.
    for block in blocks(array):
        if block.dtype.kind == "c":
            block = np.stack([block.real, block.imag])
        if not met_inf:
            low, high = _range_without_nan(block)
            met_inf = np.isinf(low) or np.isinf(high)
        if met_inf:
            with np.errstate(invalid="ignore"):
                low, high = _range_without_nan(block - block + block)  # Inf becomes NaN, faster than by any mask.
        if not np.isnan(low):
            ends += [low, high]
    return (min(ends).item(), max(ends).item()) if ends else None


def _range_without_nan(block: np.ndarray) -> tuple[Any, Any]:
    return np.fmin.reduce(block, axis=None), np.fmax.reduce(block, axis=None)


def beyond_half(block: np.ndarray) -> np.ndarray:
    """The mask of the finite values that are too large for float16."""
    if block.dtype.kind == "c":
        return beyond_half(block.real) | beyond_half(block.imag)
    return ((block > HALF_MAX) | (block < -HALF_MAX)) & np.isfinite(block)


def fits_half(array: Any) -> bool:
    """Whether float16 can hold every finite value."""
    ends = finite_range(array)
    return ends is None or (ends[0] >= -HALF_MAX and ends[1] <= HALF_MAX)


def bounding_box(array: Any, test: Test) -> Box | None:
    """For each axis, the start and stop of the elements that pass `test`. None if none does."""
    mask = np.asarray(test(to_numpy(bare(array))))
    if not mask.any():
        return None
    box = []
    for axis in range(mask.ndim):
        hits = np.flatnonzero(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        box.append((int(hits[0]), int(hits[-1]) + 1))
    return tuple(box)


def affine_fault(affine: Any) -> str | None:
    """What is wrong with a voxel-to-world matrix, or a stack of them: "non-finite", "singular" or None."""
    matrix = to_numpy(bare(affine)).astype(np.float64, copy=False)
    if not np.isfinite(matrix).all():
        return "non-finite"
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or matrix.shape[-1] < 2:
        return None
    # Each axis is scaled to length about 1, so that the micrometres of microscopy are as good as millimetres.
    axes = matrix[..., :-1, :-1]
    lengths = np.abs(axes).max(axis=-2, keepdims=True)
    return None if lengths.all() and (np.abs(np.linalg.det(axes / lengths)) > _FLATTEST_VOXEL).all() else "singular"
