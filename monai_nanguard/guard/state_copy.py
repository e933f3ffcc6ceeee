"""A copy of what a step changes even when its optimizers do nothing: buffers and loss scales."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from monai_nanguard.guard.parts import Parts
from monai_nanguard.guard.scaling import ScalerState


class StateCopy:
    """Reuses its memory from step to step, so that `save` is one fused copy per device and dtype."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._buffers: list[Tensor | None] = []
        self._layout: list[object] = []
        self._copies: dict[int, Tensor] = {}
        self._groups: list[list[int]] = []
        self._scalers: list[ScalerState] = []

    def save(self) -> None:
        self._buffers = buffers = self._parts.buffers()
        self._scalers = [ScalerState(scaler) for scaler in self._parts.scalers]
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            layout = list(map(_layout, buffers))
            if layout != self._layout:
                self._allocate(layout)
            for group in self._groups:
                torch._foreach_copy_([self._copies[slot] for slot in group], [buffers[slot] for slot in group])  # type: ignore[misc]

    def _allocate(self, layout: list[object]) -> None:
        self._layout, self._copies = layout, {}
        groups: dict[object, list[int]] = {}
        with torch.inference_mode(False):
            for slot, buffer in enumerate(self._buffers):
                if buffer is not None and isinstance(layout[slot], tuple):
                    self._copies[slot] = torch.empty_like(buffer)
                    groups.setdefault((buffer.device, buffer.dtype), []).append(slot)
        self._groups = list(groups.values())

    def is_new(self, slot: int, buffer: Tensor) -> bool:
        """Whether the buffer in this slot was built since `save`, as a cached mask is."""
        return slot >= len(self._layout) or self._layout[slot] != _layout(buffer)

    def restore(self, scalers: bool = True) -> None:
        for scaler in self._scalers if scalers else ():
            scaler.restore()
        for slot, ((table, key), buffer) in enumerate(zip(self._parts.slots, self._buffers, strict=False)):
            # A buffer that a forward pass built may come with Python state that says so, and is kept.
            if buffer is None or key not in table:
                continue
            if table[key] is not buffer:
                table[key] = buffer
            with torch.inference_mode(not is_lazy(buffer) and buffer.is_inference()), torch.no_grad():
                if slot in self._copies:
                    _put_back(buffer, self._copies[slot])
                elif self._layout[slot] == "lazy" and not is_lazy(buffer) and key.startswith("running_"):
                    buffer.fill_(1 if key == "running_var" else 0)


def _layout(buffer: Tensor | None) -> object:
    if buffer is not None and is_lazy(buffer):
        return "lazy"
    if buffer is None or buffer.layout != torch.strided or buffer.is_meta or buffer.is_quantized:
        return None
    return buffer.shape, buffer.dtype, buffer.device


def _put_back(buffer: Tensor, copy: Tensor) -> None:
    if _layout(buffer) != _layout(copy):
        buffer.data = copy.clone()
    elif not torch.equal(buffer, copy):  # A constant may be an expanded view, which refuses writes.
        buffer.copy_(copy)
