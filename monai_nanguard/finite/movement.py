"""Measures how far a step moves the weights, on a fixed sample of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from monai_nanguard import torch_compat
from monai_nanguard.tensors.fused import HALF, Numbers, Probe
from monai_nanguard.tensors.memory import in_memory_order

_VALUES = 4096
_TENSORS = 32  # Each costs the host time, and a GPU a launch.
_LARGEST = 1e30  # In place of an update whose norm overflows.
_LEAST_WEIGHT = 0.01  # Weights that start smaller than this are soon outgrown in a healthy run.
_REPLACED = 0.05  # Code between steps that moves the weights so far has loaded, pruned or reset them.


class Movement:
    """Holds a few thousand values, from tensors of every size, and needs the same few operations for any network."""

    def __init__(self) -> None:
        self._weights: Sequence[Tensor] = ()
        self._chosen: list[Tensor] = []
        self._addresses: list[int] = []
        self._groups: list[tuple[list[Tensor], Tensor]] = []
        self._before: list[Tensor] = []
        self._last: list[Tensor] = []
        self._norms: Numbers | None = None
        self._least_size = self._update = 0.0

    def forget(self) -> None:
        """The guard has changed the weights itself."""
        self._last = []

    def before_update(self, weights: Sequence[Tensor]) -> None:
        self._before = []
        with suppress(torch.OutOfMemoryError):  # A full device costs one measurement, and not the run.
            self._before = self._sample(weights)

    def after_update(self, weights: Sequence[Tensor], probe: Probe) -> None:
        before, last = self._before, self._last
        self._before, self._last, self._norms = [], [], None
        with suppress(torch.OutOfMemoryError):
            self._last = after = self._sample(weights)
            if before and _layout(before) == _layout(after):
                last = last if _layout(last) == _layout(before) else before
                self._norms = probe.norms([*before, *map(torch.sub, after, before), *map(torch.sub, before, last)])

    def result(self) -> tuple[float | None, bool]:
        """Once the probe has been read: the update as a share of the weights, and whether other code replaced them."""
        values = self._norms.values if self._norms else []
        count = len(values) // 3
        size, update, jump = (math.hypot(*values[part * count : (part + 1) * count]) for part in range(3))
        if not 0 < size < math.inf:
            return None, False
        last_update, self._update = self._update, update
        # Lookahead moves the weights between steps too, by a few times the size of an update.
        return min(update / max(size, self._least_size), _LARGEST), jump > max(_REPLACED * size, 10 * last_update)

    def _sample(self, weights: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), torch_compat.without_subclasses():
            if weights is not self._weights:
                self._weights, self._chosen = weights, _some_of(weights)
                self._least_size = _LEAST_WEIGHT * math.sqrt(sum(weight.numel() for weight in self._chosen))
            if (addresses := list(map(Tensor.data_ptr, self._chosen))) != self._addresses:
                self._addresses, self._groups = addresses, _choose(self._chosen)
            return [torch.cat(views) * factors for views, factors in self._groups]


def _some_of(weights: Sequence[Tensor]) -> list[Tensor]:
    """All of a small network's tensors, and else evenly spaced ones in the order of their sizes."""
    plain = [w for w in weights if type(w) in (nn.Parameter, Tensor) and w.layout is torch.strided]
    if len(plain) <= _TENSORS:
        return plain
    plain.sort(key=Tensor.numel, reverse=True)
    return [plain[index * len(plain) // _TENSORS] for index in range(_TENSORS)]


def _layout(samples: list[Tensor]) -> list[object]:
    return [(sample.shape, sample.device) for sample in samples]


@torch.inference_mode(False)
def _choose(weights: list[Tensor]) -> list[tuple[list[Tensor], Tensor]]:
    """For each device, views of the sample, and factors that make its norm an estimate of the whole's."""
    stride = sum(weight.numel() for weight in weights) // _VALUES or 1
    while math.gcd(stride, 2 * 3 * 5 * 7) > 1:  # Else it would meet the same place of every kernel.
        stride += 1
    groups: dict[torch.device, tuple[list[Tensor], list[float]]] = {}
    for weight in weights:
        is_real = weight.dtype in (torch.float32, torch.float64, *HALF) and weight.numel() and not weight.is_meta
        if is_real and (flat := in_memory_order(weight.detach())).ndim == 1:
            views, factors = groups.setdefault(weight.device, ([], []))
            views.append(view := flat[::stride])
            factors += [math.sqrt(len(flat) / len(view))] * len(view)
    return [
        (views, torch.tensor(factors, dtype=torch.float32, device=device))
        for device, (views, factors) in groups.items()
    ]
