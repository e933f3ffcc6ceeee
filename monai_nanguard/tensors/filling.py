"""Replacing NaN and Inf in a copy of one array, with values that the rest of the array suggests."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from monai_nanguard.tensors import values
from monai_nanguard.tensors.memory import bare, blocks, has_torch_kernels, memory_order, numpy_can_view, slabs

STATISTICS = ("min", "mean", "median")


def filled(array: Any, replacement: float | str) -> tuple[Any, int]:
    """A copy with `replacement` for NaN and the ends of the finite range for Inf, and how many elements changed.

    Args:
        array: A floating-point or complex `ndarray` or plain `torch.Tensor`. A tensor keeps its autograd graph.
        replacement: A number, or one of `STATISTICS` of the finite values. If there are none, these are 0.
    """
    if isinstance(array, np.ndarray):
        copy = np.empty_like(array)
        if array.dtype.kind != "c":
            return copy, _fill_into(copy, array, replacement)
        _fill_into(copy.real, array.real, replacement)
        _fill_into(copy.imag, array.imag, _imaginary(replacement))
        return copy, sum(values.count_non_finite(array))
    nan, inf = values.count_non_finite(array)
    if array.is_complex():
        real, imaginary = filled(array.real, replacement)[0], filled(array.imag, _imaginary(replacement))[0]
        return torch.complex(real, imaginary), nan + inf
    on_host = numpy_can_view(array) and array.element_size() > 2 and not array.requires_grad
    source = array.numpy(force=True) if on_host else array
    substitutes = _Substitutes(source, replacement, torch.finfo(array.dtype).max)
    high, low = (substitutes.high, substitutes.low) if inf else (None, None)
    # NumPy asks for huge pages, and page faults are most of the cost of a copy. torch fills it on all its threads.
    out = torch.from_numpy(np.empty_like(source)) if on_host else None
    wide = array if has_torch_kernels(array) else array.float()
    return torch.nan_to_num(wide, substitutes.nan if nan else 0.0, high, low, out=out).to(array.dtype), nan + inf


def _imaginary(replacement: float | str) -> float | str:
    return replacement if isinstance(replacement, str) else 0.0


def _fill_into(copy: np.ndarray, array: np.ndarray, replacement: float | str) -> int:
    """Copy, count and replace in one pass, each slab while it is in the cache."""
    substitutes = _Substitutes(array, replacement, float(np.finfo(array.dtype).max))
    order = memory_order(array)
    count = 0
    for target, source in zip(slabs(copy.transpose(order)), slabs(array.transpose(order)), strict=True):
        target[...] = source
        if bad := target.size - int(np.count_nonzero(np.isfinite(target))):
            count += bad
            is_nan = np.isnan(target)
            nan = np.count_nonzero(is_nan)
            if nan < bad:
                # Only Inf lies outside the finite range. The replacement may too, so it comes afterwards.
                np.clip(target, substitutes.low, substitutes.high, out=target)
            if nan:
                np.copyto(target, substitutes.nan, where=is_nan)
    return count


@dataclass
class _Substitutes:
    """The values for NaN, -Inf and +Inf. The finite range costs a pass, so it is found only if it is needed."""

    array: Any
    replacement: float | str
    largest: float

    @cached_property
    def ends(self) -> tuple[float, float] | None:
        return values.finite_range(self.array)

    @cached_property
    def nan(self) -> float:
        if not isinstance(self.replacement, str):
            return min(max(self.replacement, -self.largest), self.largest)  # 1e6 would be a new Inf in float16.
        if self.ends is None:
            return 0.0
        if self.replacement == "min":
            return self.low
        return min(max(_centre(self.array, self.replacement, self.ends), self.low), self.high)

    @property
    def low(self) -> float:
        return self.ends[0] if self.ends else self.nan

    @property
    def high(self) -> float:
        return self.ends[1] if self.ends else self.nan


def _centre(array: Any, statistic: str, ends: tuple[float, float]) -> float:
    """The mean or median of the finite values, also where their sum would overflow."""
    parts = (block[np.isfinite(block)] for block in blocks(bare(array)))
    if statistic == "mean":
        scale = max(-ends[0], ends[1], 1.0)
        sums = [(np.divide(part, scale, dtype=np.float64).sum(), part.size) for part in parts]
        return float(sum(total for total, _ in sums) / sum(count for _, count in sums)) * scale
    finite = np.concatenate(list(parts))
    middle = [(finite.size - 1) // 2, finite.size // 2]
    finite.partition(middle)
    return sum(float(value) / 2 for value in finite[middle])
