"""What a step changes even when its optimizers do nothing: buffers, loss scales, random numbers and counters."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_nanguard import torch_compat
from monai_nanguard.tensors.fused import non_finite_kinds

GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)

Slot = tuple[Any, str]  # A module's table of buffers, and a key in it. A forward pass may put a new tensor there.


@dataclass
class Parts:
    """The objects that a step works with.

    Attributes:
        slots: Where the networks keep their buffers.
        generators: The step's own random number generators.
        counters: Objects that count steps in their attributes, such as Accelerate's and wrappers of optimizers.
        wrappers: The `DistributedDataParallel` modules around the networks.
    """

    networks: list[nn.Module] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    scalers: list[Any] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    devices: list[torch.device] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    counters: list[Any] = field(default_factory=list)
    wrappers: list[Any] = field(default_factory=list)

    @property
    def is_on_device(self) -> bool:
        return any(device.type != "cpu" for device in self.devices)

    def buffers(self) -> list[Tensor | None]:
        """The tensor in each slot now. A scripted module's table has no `get`."""
        try:
            return list(starmap(operator.getitem, self.slots))
        except KeyError:
            return [table[key] if key in table else None for table, key in self.slots]  # noqa: SIM401


class StepStart:
    """The state of some parts at one moment. It reuses its memory, so `save` is one copy per device and dtype."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._buffers: list[Tensor | None] = []
        self._layout: list[object] = []
        self._fitted: list[Tensor] = []
        self._sizes: list[int] = []
        self._copies: dict[int, Tensor] = {}
        self._groups: list[list[int]] = []
        self._scalers: list[tuple[Any, list[Tensor]]] = []
        self._counters: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.random: RandomState | None = None

    def save(self, for_replay: bool) -> StepStart:
        self._buffers, self._scalers = [], []
        self.save_new_parts()
        if for_replay:
            self.random = RandomState(self.parts.devices, self.parts.generators)
            self._counters = [(vars(counter), dict(vars(counter))) for counter in self.parts.counters]
        return self

    def save_new_parts(self) -> None:
        """Add the buffers and scalers that have joined the parts since `save`."""
        for scaler in self.parts.scalers[len(self._scalers) :]:
            self._scalers.append((scaler, [tensor.clone() for tensor in torch_compat.scaler_tensors(scaler)]))
        first = len(self._buffers)
        buffers: list[Any] = self._buffers
        buffers += self.parts.buffers()[first:]
        if first == len(buffers):
            return
        with torch.no_grad(), torch_compat.without_subclasses():
            if first or not self._fits(buffers):
                layout = self._layout[:first] + list(map(_layout, buffers[first:]))
                if layout != self._layout:
                    self._allocate(layout, first)
                self._fitted = list(buffers) if len(self._copies) == len(buffers) else []
                self._sizes = list(map(Tensor.numel, self._fitted))
            for group in self._groups:
                if slots := [slot for slot in group if slot >= first] if first else group:
                    torch_compat.copy_all([self._copies[slot] for slot in slots], [buffers[slot] for slot in slots])

    def _fits(self, buffers: list[Any]) -> bool:
        """Whether these are the tensors that the copies were made for, and none has been resized in place."""
        is_same = len(buffers) == len(self._fitted) and all(map(operator.is_, buffers, self._fitted))
        return is_same and list(map(Tensor.numel, buffers)) == self._sizes

    def _allocate(self, layout: list[object], first: int) -> None:
        self._layout = layout
        self._copies = {slot: copy for slot, copy in self._copies.items() if slot < first}
        with torch.inference_mode(False):
            for slot, buffer in enumerate(self._buffers[first:], first):
                if buffer is not None and isinstance(layout[slot], tuple):
                    self._copies[slot] = torch.empty_like(buffer)
        groups: dict[object, list[int]] = {}
        for slot, copy in self._copies.items():
            groups.setdefault((copy.device, copy.dtype), []).append(slot)
        self._groups = list(groups.values())

    def is_new(self, slot: int, buffer: Tensor) -> bool:
        """Whether the buffer in this slot was built since `save`, as a cached mask is."""
        return slot >= len(self._buffers) or self._layout[slot] != _layout(buffer)

    def has_copy(self, slot: int) -> bool:
        return slot < len(self._buffers) and slot in self._copies

    def was_non_finite(self, slot: int) -> bool:
        return self.has_copy(slot) and non_finite_kinds(self._copies[slot]) is not None

    def restore(self, scalers: bool = True) -> None:
        """Put the buffers back, and the loss scales."""
        for scaler, saved in self._scalers if scalers else ():
            restore_scaler(scaler, saved)
        self.restore_buffers(range(len(self._buffers)))

    def restore_buffers(self, slots: Iterable[int]) -> None:
        for slot in slots:
            (table, key), buffer = self.parts.slots[slot], self._buffers[slot] if slot < len(self._buffers) else None
            # A buffer that a forward pass built may come with Python state that says so, and is kept.
            if buffer is None or key not in table:
                continue
            if table[key] is not buffer:
                table[key] = buffer
            if slot in self._copies:
                overwrite(buffer, self._copies[slot])
            elif self._layout[slot] == "lazy" and not is_lazy(buffer):
                start = {"running_mean": 0, "running_var": 1}.get(key)
                if start is not None:
                    overwrite(buffer, torch.full_like(buffer, start))

    def rewind(self) -> None:
        """Call `restore`, and also put back the random number generators and the counters, for a replay."""
        self.restore()
        if self.random:
            self.random.restore()
        for table, content in self._counters:
            refill(table, content)


def refill(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    for key in table.keys() - content.keys():
        del table[key]
    table.update(content)


def restore_scaler(scaler: Any, saved: Sequence[Any]) -> None:
    """Put back a scaler's tensors. If `saved` is empty, the scaler goes back to its initial values."""
    for tensor, value in zip(
        torch_compat.scaler_tensors(scaler), saved or torch_compat.scaler_start(scaler), strict=False
    ):
        tensor.fill_(value)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy `values` into `tensor` unseen by autograd, and in place if possible, since CUDA graphs keep addresses."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if (tensor.shape, tensor.layout) != (values.shape, torch.strided):
            tensor.data = values.to(tensor.device, copy=True)
        elif tensor.is_contiguous() or 0 not in tensor.stride():  # An expanded view refuses writes, and is a constant.
            tensor.data.copy_(values)


def _layout(buffer: Tensor | None) -> object:
    if buffer is not None and is_lazy(buffer):
        return "lazy"
    if buffer is None or buffer.layout != torch.strided or buffer.is_meta or buffer.is_quantized:
        return None
    return buffer.shape, buffer.dtype, buffer.device


class RandomState:
    """The state of Python's, NumPy's and torch's global generators on `devices`, and of further `generators`."""

    def __init__(self, devices: Sequence[torch.device], generators: Sequence[Any] = ()) -> None:
        self._devices = [
            (device, torch.get_device_module(device).get_rng_state(device))
            for device in devices
            if device.type not in ("cpu", "meta")
        ]
        sources: tuple[Any, ...] = (random, np.random, torch.default_generator, *generators)
        self._states = [(source, _state_of(source)) for source in sources]

    def values(self) -> dict[str, Any]:
        """The states, to be saved."""
        return {
            "devices": [(device.type, state) for device, state in self._devices],
            "generators": [(type(source).__name__, state) for source, state in self._states],
        }

    def with_values(self, values: dict[str, Any]) -> RandomState:
        """Take over saved states, except a state that was saved for another kind of device or generator."""
        devices = zip(self._devices, values["devices"], strict=False)
        self._devices = [(device, state) for (device, _), (kind, state) in devices if kind == device.type]
        self._states = [
            (source, state)
            for (source, own), (kind, state) in zip(self._states, values["generators"], strict=False)
            if kind == type(source).__name__ and getattr(own, "shape", None) == getattr(state, "shape", None)
        ]
        return self

    def restore(self) -> None:
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)
        for source, state in self._states:
            if isinstance(source, np.random.Generator):
                source.bit_generator.state = state
            elif state is not None:
                (source.setstate if hasattr(source, "setstate") else source.set_state)(state)


def _state_of(source: Any) -> Any:
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    if isinstance(source, random.SystemRandom):
        return None
    return source.getstate() if hasattr(source, "getstate") else source.get_state()
