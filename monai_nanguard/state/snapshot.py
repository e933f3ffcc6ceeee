"""One copy of a run's state in host memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from monai_nanguard import torch_compat
from monai_nanguard.state.step_start import overwrite, restore_scaler
from monai_nanguard.state.training_state import TrainingState, state_of
from monai_nanguard.tensors.host_copy import HostCopy


@dataclass
class _Saved:
    """A tensor's copy on the host, and the device that it came from."""

    values: Tensor
    device: torch.device


def rebuilt_with(nest: Any, change: Callable[[Any, Any], Any], beside: Any = None) -> Any:
    """A deep copy with `change(leaf, other)` for each tensor or float. `other` is in the same place of `beside`."""
    if isinstance(nest, Tensor | _Saved | float):
        return change(nest, beside)
    if isinstance(nest, dict):
        rebuilt = copy(nest)  # A module's state_dict has version numbers as an attribute.
        for key, value in nest.items():  # Not `update`, which in a scheduler's Counter would add.
            rebuilt[key] = rebuilt_with(value, change, beside.get(key) if isinstance(beside, dict) else None)
        return rebuilt
    if type(nest) in (list, tuple):
        others = beside if isinstance(beside, list | tuple) and len(beside) == len(nest) else [None] * len(nest)
        return type(nest)(rebuilt_with(item, change, other) for item, other in zip(nest, others, strict=True))
    return deepcopy(nest)


def loaded(saved: Any, current: Any = None) -> Any:
    """Return a saved value, written into `current` if possible, as CUDA graphs need. The saved tensor is not shared."""
    if not isinstance(saved, _Saved):
        return saved
    values = saved.values
    if isinstance(current, Tensor) and (current.shape, current.layout) == (values.shape, torch.strided):
        overwrite(current, values)
        return current
    return values.to(saved.device, copy=True)


def content_of(extra: Any) -> Any:
    return extra if isinstance(extra, Tensor) else extra.state_dict()


def load(extra: Any, content: Any) -> None:
    if not isinstance(extra, Tensor):
        extra.load_state_dict(content)
    elif content is not extra:
        overwrite(extra, content)


class Snapshot:
    """The trained weights, the buffers, the optimizers' moments, the loss scales and `also_restore`.

    Attributes:
        trend: A copy of the run's recent losses and norms at that time.
        note: What the detectors of finite faults knew at that time.
        objects: The objects of `also_restore`, and then the copies that follow the networks.
        saved_as: The name of the file that the snapshot has been written to, if any.
    """

    def __init__(
        self, model: TrainingState, extras: Sequence[Any], iteration: int, trend: Any, memory: HostCopy
    ) -> None:
        self.iteration, self.trend, self.memory = iteration, deepcopy(trend), memory
        self.note: dict[str, Any] = {}
        self.saved_as: str | None = None
        self._model, parts = model, model.parts
        self._weights, self.objects = list(model.all_weights), extras
        buffers = [None if buffer is None or is_lazy(buffer) else buffer for buffer in parts.buffers()]
        self._saved = to_host(
            memory,
            {
                "weights": self._weights,
                "buffers": buffers,
                "moments": {optimizer: state_of(optimizer) for optimizer in parts.optimizers},
                "scalers": {scaler: torch_compat.scaler_tensors(scaler) for scaler in parts.scalers},
                "extras": list(map(content_of, extras)),
            },
        )

    @property
    def extras(self) -> list[Any]:
        return list(self._saved["extras"])

    def is_whole(self) -> bool:
        """Whether the snapshot holds every weight that is being trained now."""
        return set(map(id, self._model.all_weights)) <= set(map(id, self._weights))

    def restore(self) -> None:
        saved, parts = self._saved, self._model.parts
        for weight, stored in zip(self._weights, saved["weights"], strict=True):
            overwrite(weight, stored.values)
        for (table, key), stored in zip(parts.slots, saved["buffers"], strict=False):
            if stored is not None and (buffer := loaded(stored, table[key])) is not table[key]:
                table[key] = buffer
        for optimizer in parts.optimizers:  # One that is newer than the snapshot starts afresh.
            moments = rebuilt_with(saved["moments"].get(optimizer, {}), loaded, state_of(optimizer))
            state_of(optimizer).clear()
            state_of(optimizer).update(moments)
        for scaler in parts.scalers:
            restore_scaler(scaler, self.scaler_values(scaler))
        for extra, content in zip(self.objects, saved["extras"], strict=True):
            load(extra, rebuilt_with(content, loaded, content_of(extra)))

    def scaler_values(self, scaler: Any) -> list[Any]:
        return [stored.values.item() for stored in self._saved["scalers"].get(scaler, ())]

    def host_tensors(self) -> dict[int, Tensor]:
        """The copies of the weights and buffers, by the id of the tensor that is in their place now."""
        tensors = zip([*self._weights, *self._model.parts.buffers()], self._saved["weights"] + self._saved["buffers"])  # noqa: B905
        return {id(tensor): stored.values for tensor, stored in tensors if stored is not None}

    def host_moments(self, optimizer: Any) -> dict[Any, Any]:
        moments = self._saved["moments"].get(optimizer, {})
        return rebuilt_with(moments, lambda leaf, _: leaf.values if isinstance(leaf, _Saved) else leaf)


def to_host(memory: HostCopy, nest: Any) -> Any:
    """A deep copy whose tensors are on the host."""
    saved: list[_Saved] = []

    def note(leaf: Any, _: object) -> Any:
        if isinstance(leaf, Tensor):
            saved.append(leaf := _Saved(leaf, leaf.device))
        return leaf

    rebuilt = rebuilt_with(nest, note)
    for stored, values in zip(saved, memory.take([stored.values for stored in saved]), strict=True):
        stored.values = values
    return rebuilt
