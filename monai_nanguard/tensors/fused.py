"""Checks on many tensors at once, at the price of one device-to-host read."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.tensors.memory import bare, can_be_non_finite, has_torch_kernels
from monai_nanguard.tensors.nests import leaves
from monai_nanguard.tensors.values import all_finite, count_non_finite

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
HALF = (torch.float16, torch.bfloat16)
LARGEST_NORM = 1.8e19  # Beyond this gradient norm, Adam's second moment overflows float32 and stays Inf.
MOST_LEAVES = 1024  # Of a batch, in a look that every step takes.
_LARGEST_STACKED, _MOST_STACKS, _MOST_LISTS = 1024, 2, 256
_stacks: dict[object, tuple[list[list[int]], list[int]]] = {}


def non_finite_kinds(array: object) -> str | None:
    """`"NaN"`, `"Inf"` or `"NaN and Inf"`, or `None` if the array is finite after all."""
    if isinstance(array, float):
        return None if math.isfinite(array) else "NaN" if math.isnan(array) else "Inf"
    nan, inf = count_non_finite(array)
    if nan and inf:
        return "NaN and Inf"
    return "NaN" if nan else "Inf" if inf else None


class Numbers:
    """Numbers that a `Probe` is computing. `values` holds them once it has been read."""

    def __init__(self, count: int) -> None:
        self.values = [0.0] * count

    def norm(self) -> float:
        """The Euclidean norm of the values; NaN if one of them is."""
        return math.nan if math.isnan(sum(self.values)) else math.hypot(*self.values)

    def suspects(self) -> list[int]:
        """The positions of the non-finite values. A sum or norm may merely have overflowed, so confirm them."""
        if math.isfinite(sum(self.values)):
            return []
        return [index for index, value in enumerate(self.values) if not math.isfinite(value)]


class Probe:
    """Queues reductions on their devices, and fetches all the results together."""

    def __init__(self) -> None:
        self._queued: dict[torch.device, list[tuple[Tensor, Numbers, Sequence[int]]]] = {}

    def norms(self, tensors: Sequence[Tensor]) -> Numbers:
        """Each floating-point tensor's norm, in a number of operations that does not grow with the tensors."""
        numbers = Numbers(len(tensors))
        if not tensors:
            return numbers
        with torch.no_grad(), torch_compat.without_subclasses():
            rest = self._queue_stacks(tensors, numbers)
            dense: list[Any] = [tensors[place] for place in rest]
            dense = [t if t.layout is torch.strided else bare(t, stored_only=True) for t in dense]
            for (_, dtype), places in torch_compat.by_device_and_dtype(dense).items() if dense else ():
                group = dense if len(places) == len(dense) else [dense[place] for place in places]
                if dtype not in _WIDE and dtype not in HALF:
                    group = [tensor.float() for tensor in group]
                norms = torch_compat.norms(group, torch.float32 if dtype in HALF else None)
                self._queue(torch.stack(tuple(norms)), numbers, [rest[place] for place in places])
        return numbers

    def _queue_stacks(self, tensors: Sequence[Tensor], numbers: Numbers) -> Sequence[int]:
        """Queue the norms of small tensors of one shape as those of one stack. Returns the places of the others.

        A result for each bias would cost the host more than all the arithmetic. Finding the stacks costs as much, so
        they are kept for the next list that looks alike. Where they do not fit it, `stack` raises.
        """
        if len(tensors) < 2 or tensors[0].is_nested or tensors[-1].is_nested:
            return range(len(tensors))
        key = len(tensors), tensors[0].shape, tensors[-1].shape, tensors[0].dtype, tensors[0].device
        if key not in _stacks:
            if len(_stacks) >= _MOST_LISTS:
                _stacks.clear()
            _stacks[key] = _stacks_of(tensors)
        stacks, rest = _stacks.get(key) or ((), range(len(tensors)))
        try:
            rows = [_norms_of_rows(itemgetter(*places)(tensors)) for places in stacks]
        except (RuntimeError, TypeError):
            _stacks.pop(key, None)
            return range(len(tensors))
        for norms, places in zip(rows, stacks, strict=True):
            self._queue(norms, numbers, places)
        return rest

    def total(self, tensor: Tensor) -> Numbers:
        """A floating-point tensor's sum, the cheapest proof that all of it is finite."""
        with torch.no_grad(), torch_compat.without_subclasses():
            dense = (
                tensor if tensor.layout is torch.strided and not tensor.is_nested else bare(tensor, stored_only=True)
            )
            if dense.is_complex():
                return self.copy(dense.sum().abs())
            if not dense.ndim and dense.dtype in _WIDE:
                return self.copy(torch.stack((dense,)))
            return self.copy(dense.sum(dtype=None if dense.dtype in _WIDE else torch.float32))

    def copy(self, tensor: Tensor) -> Numbers:
        """The elements of a small real tensor."""
        numbers = Numbers(tensor.numel())
        with torch.no_grad(), torch_compat.without_subclasses():
            flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
            self._queue(flat if flat.dtype in _WIDE else flat.float(), numbers, range(len(flat)))
        return numbers

    def read(self) -> None:
        """Fill in all the queued `Numbers`."""
        queued, self._queued = self._queued, {}
        for parts in queued.values():
            with torch.no_grad(), torch_compat.without_subclasses():
                values = iter(torch.cat([part for part, _, _ in parts]).tolist())
            for _, numbers, places in parts:
                if len(places) == len(numbers.values):
                    numbers.values = list(islice(values, len(places)))
                else:
                    deque(map(numbers.values.__setitem__, places, values), maxlen=0)  # A loop, at the speed of C.

    def _queue(self, vector: Tensor, numbers: Numbers, places: Sequence[int]) -> None:
        self._queued.setdefault(vector.device, []).append((vector, numbers, places))


def _can_stack(tensor: Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.ndim > 0
        and 0 < tensor.numel() <= _LARGEST_STACKED
    )


def _stacks_of(tensors: Sequence[Tensor]) -> tuple[list[list[int]], list[int]]:
    """The places of the small tensors of the most frequent shapes, for each shape, and the places of all others."""
    alike: dict[object, list[int]] = {}
    for place, tensor in enumerate(tensors):
        if _can_stack(tensor) and (tensor.dtype in _WIDE or tensor.dtype in HALF):
            alike.setdefault((tensor.shape, tensor.dtype, tensor.device), []).append(place)
    stacks = [places for places in sorted(alike.values(), key=len)[-_MOST_STACKS:] if len(places) > 1]
    return stacks, sorted(set(range(len(tensors))).difference(*stacks))


def _norms_of_rows(tensors: Sequence[Tensor]) -> Tensor:
    if not _can_stack(tensors[0]):
        raise TypeError("These tensors are sparse, or too large to be copied.")
    rows = torch.stack(tuple(tensors))
    dtype = torch.float32 if rows.dtype in HALF else None
    return torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.ndim)), dtype=dtype)


def confirmed(tensors: Sequence[Tensor], norms: Numbers) -> list[Tensor]:
    """Those of the tensors that hold NaN or Inf, given their norms."""
    return [tensors[index] for index in norms.suspects() if non_finite_kinds(tensors[index])]


def non_finite(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those of the tensors that hold NaN or Inf."""
    floats = [tensor for tensor in tensors if can_be_non_finite(tensor) and not tensor.is_meta]
    probe = Probe()
    norms = probe.norms(floats)
    probe.read()
    return confirmed(floats, norms)


def is_finite_on_host(batch: Any) -> bool:
    """Whether a batch holds no NaN or Inf, apart from its tensors on a device, a look at which would cost a read."""
    with torch.no_grad(), torch_compat.without_subclasses():
        for _, leaf in islice(leaves(batch), MOST_LEAVES):
            if isinstance(leaf, Tensor):
                if not (leaf.is_cpu and (leaf.is_floating_point() or leaf.is_complex())):
                    continue
                is_plain = leaf.dtype is torch.float32 and leaf.layout is torch.strided and not leaf.is_nested
                if is_plain and math.isfinite(leaf.sum()):
                    continue
            if not all_finite(leaf):
                return False
    return True


def device_is_lost(devices: Iterable[torch.device]) -> bool:
    """Whether a device refuses all work, as a GPU does after a device-side assert."""
    try:
        for device in devices:
            if device.type not in ("cpu", "meta"):
                torch.zeros((), device=device).item()
    except RuntimeError as error:
        return not isinstance(error, torch.OutOfMemoryError)
    return False


def peak_of(values: Any, is_strict: bool) -> Tensor | None:
    """The highest value, or with `is_strict` the largest magnitude. NaN wins. It allocates only this number."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        highest = (np.abs(array) if is_strict or array.dtype.kind == "c" else array).max() if array.size else 0
        return torch.tensor(float(highest), dtype=torch.float64, device="cpu")
    with torch.no_grad(), torch_compat.without_subclasses():
        dense = bare(values, stored_only=True)
        if not dense.numel() or dense.is_meta:
            return None
        if not has_torch_kernels(dense):
            dense = dense.abs() if dense.is_complex() else dense.float()
        return torch.maximum(dense.amax(), -dense.amin()) if is_strict else dense.amax()
