"""The healthy states that a rollback goes back to, in host memory."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from monai_nanguard.explain.trend import Trend
from monai_nanguard.guard.parts import Parts, parameters_of, state_of
from monai_nanguard.guard.scaling import ScalerState
from monai_nanguard.tensors.nests import leaves, plain

_KEPT = 2
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class _OnHost:
    values: Tensor
    device: torch.device


def _rebuilt(nest: Any, change: Any) -> Any:
    """A deep copy in which `change` has been applied to each tensor."""
    if isinstance(nest, Tensor | _OnHost):
        return change(nest)
    if isinstance(nest, dict):
        rebuilt = copy(nest)  # A module's state_dict has version numbers as an attribute.
        for key, value in nest.items():  # Not `update`, which in a scheduler's Counter would add.
            rebuilt[key] = _rebuilt(value, change)
        return rebuilt
    return type(nest)(_rebuilt(item, change) for item in nest) if type(nest) in (list, tuple) else deepcopy(nest)


def _to_host(nest: Any) -> Any:
    return _rebuilt(nest, lambda tensor: _OnHost(plain(tensor).to("cpu", copy=True), tensor.device))


def _from_host(nest: Any) -> Any:
    """Always a copy: an optimizer would otherwise go on to train inside the snapshot."""
    return _rebuilt(nest, lambda stored: stored.values.to(stored.device, copy=True))


def _content_of(extra: Any) -> Any:
    return extra if isinstance(extra, Tensor) else extra.state_dict()


class Snapshot:
    """The trained weights, the buffers, the optimizers' moments, the loss scales and `also_restore`."""

    def __init__(self, parts: Parts, extras: Sequence[Any], iteration: int, trend: Trend) -> None:
        self.iteration, self.trend = iteration, deepcopy(trend)
        self._weights = [(weight, _to_host(weight)) for weight in parts.all_weights]
        buffers = zip(parts.slots, parts.buffers(), strict=True)
        self._buffers = [
            (slot, _to_host(buffer)) for slot, buffer in buffers if buffer is not None and not is_lazy(buffer)
        ]
        self._parts = parts
        self._moments = {optimizer: _to_host(state_of(optimizer)) for optimizer in parts.optimizers}
        self._scalers = [ScalerState(scaler) for scaler in parts.scalers]
        self._extras = [(extra, _to_host(_content_of(extra))) for extra in extras]

    def is_whole(self) -> bool:
        """False once weights are being trained that it does not have."""
        saved = {id(weight) for weight, _ in self._weights}
        return all(id(weight) in saved for weight in self._parts.all_weights)

    @torch.no_grad()
    def restore(self) -> None:
        for weight, stored in self._weights:
            weight.copy_(stored.values)
        for (table, key), stored in self._buffers:
            if table[key] is None or table[key].shape != stored.values.shape or table[key].layout != torch.strided:
                table[key] = _from_host(stored)
            elif not torch.equal(table[key].cpu(), stored.values):
                table[key].copy_(stored.values)
        for optimizer in self._parts.optimizers:  # One that is newer than the snapshot starts afresh.
            state_of(optimizer).clear()
            state_of(optimizer).update(_from_host(self._moments.get(optimizer, {})))
        for scaler in self._scalers:
            scaler.restore()
        for extra, state in self._extras:
            if isinstance(extra, Tensor):
                extra.copy_(state.values)
            else:
                extra.load_state_dict(_from_host(state))


class Snapshots:
    """The last two snapshots."""

    def __init__(self, parts: Parts, extras: Sequence[Any]) -> None:
        self._parts, self._extras = parts, extras
        self._kept: list[Snapshot] = []

    def __bool__(self) -> bool:
        """Whether there is one to go back to."""
        self._kept = [snapshot for snapshot in self._kept if snapshot.is_whole()]
        return bool(self._kept)

    def take(self, iteration: int, trend: Trend) -> None:
        del self._kept[: -(_KEPT - 1)]  # First, so that there never are three.
        self._kept.append(Snapshot(self._parts, self._extras, iteration, trend))

    def newest_is_suspect(self, trend: Trend) -> bool:
        """Whether the run is blowing up, and had begun to by the newest snapshot."""
        if len(self._kept) < _KEPT or trend.is_calm():
            return False
        older, newer = (snapshot.trend.losses.level() for snapshot in self._kept)
        return newer > 1.5 * abs(older)

    def restore(self, skip_newest: bool) -> Snapshot:
        if skip_newest and len(self._kept) > 1:
            self._kept.pop()
        self._kept[-1].restore()
        return self._kept[-1]

    def too_large(self) -> str | None:
        """A sentence if the snapshots of this host's ranks would take over a quarter of its memory."""
        parts = self._parts
        size = _bytes([*parts.all_weights, *parts.buffers()])
        size += _bytes(leaf for extra in self._extras for _, leaf in leaves(_content_of(extra)))
        for optimizer in parts.optimizers:
            # Before its first step an optimizer has no moments, and most will have two for each weight.
            moments = _bytes(leaf for _, leaf in leaves(list(state_of(optimizer).values())))
            size += moments or 2 * _bytes(parameters_of(optimizer))
        needed, memory = size * _KEPT * int(os.environ.get("LOCAL_WORLD_SIZE") or 1), host_memory()
        if needed <= memory / 4:
            return None
        return f"Snapshots would take {needed / 2**30:.3g} GiB of this host's {memory / 2**30:.3g} GiB of memory"


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if isinstance(t, Tensor) and not is_lazy(t))


def host_memory() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
