"""After a skipped update, the loop reads the last good loss, so that its sums and its plateau scheduler go on."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.state.discovery import variables_of
from monai_nanguard.tensors.nests import tensors_in
from monai_nanguard.tensors.values import all_finite

_MOST_LOSSES = 64
_MOST_NODES = 64  # The terms of a loss lie near the end of its graph.


class Losses:
    """The losses of one step: what loss modules returned, and what went into `backward` or a scaler."""

    def __init__(self) -> None:
        self._tensors: list[weakref.ref[Tensor]] = []
        self.values: list[Tensor] = []
        self._nodes: list[tuple[int, Any, float]] = []

    def add(self, loss: Any) -> None:
        with torch_compat.without_subclasses():
            for tensor in tensors_in(loss):
                is_new = len(self.values) < _MOST_LOSSES and all(known() is not tensor for known in self._tensors)
                if is_new and tensor.numel() == 1 and tensor.grad_fn is not None:
                    self._tensors.append(weakref.ref(tensor))
                    self.values.append(tensor.detach())

    def add_root(self, loss: Any) -> None:
        """Note the loss given to `backward` and its divisor. Call this before the backward pass frees the divisor."""
        self.add(loss)
        for tensor in tensors_in(loss):
            for place in (place for place, known in enumerate(self._tensors) if known() is tensor):
                self._nodes.append((place, tensor.grad_fn, torch_compat.divisor_of(tensor.grad_fn)))

    def replace(self, good: list[Tensor]) -> None:
        """Overwrite this step's losses in place with the `good` losses, by position, or with 0 if `good` is empty."""
        with torch.no_grad(), torch_compat.without_subclasses():
            # A loss module of the good step may be missing here, so the places count from the last loss.
            offset = len(good) - len(self.values)
            for place, value in enumerate(self.values):
                value.data.copy_(good[max(place + offset, 0)].reshape(value.shape) if good else torch.zeros(()))
            for place, root, divisor in self._nodes:
                terms = _nodes_before(root)
                for variable in _scalars_of_callers():
                    if variable.grad_fn in terms and not all_finite(variable):
                        variable.data.copy_((self.values[place] * divisor).reshape(variable.shape))


def _nodes_before(root: Any) -> list[Any]:
    nodes = [root]
    for node in nodes:
        if len(nodes) < _MOST_NODES:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return nodes


def _scalars_of_callers() -> Iterator[Tensor]:
    """Yield the callers' one-element tensors, since no hook sees `loss` in `(loss / 4).backward()`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("monai_nanguard", "torch"):
            for value in variables_of(frame):
                is_small = type(value) in (dict, list, tuple) and len(value) <= _MOST_LOSSES
                found = (value.values() if isinstance(value, dict) else value) if is_small else [value]
                yield from (one for one in found if issubclass(type(one), Tensor) and one.numel() == 1)
