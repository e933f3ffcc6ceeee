"""Gradient accumulation. No framework tells the guard where a window starts, so it watches the gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from monai_nanguard.guard.parts import Parts, parameters_of


class _Mark:
    """A tiny value in one cleared gradient. It lasts until the user's code zeroes the gradients, in any way."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self._lasts = True
        parameter.grad = torch.full_like(parameter, torch.finfo(parameter.dtype).tiny ** 0.5)
        # The next backward pass would cover up a zeroing, so look just before it.
        self._hook = parameter.register_hook(self._look)

    def _look(self, incoming: Tensor | None = None) -> None:
        self._lasts = self._lasts and self.parameter.grad is not None and bool(self.parameter.grad.any())

    def lift(self) -> bool:
        """Stop watching. Returns whether the window is still the one that was marked."""
        self._look()
        self._hook.remove()
        return self._lasts


class Windows:
    """Follows each optimizer's accumulation window, to drop one that lost a micro-batch.

    Attributes:
        position: The steps since one last reached an optimizer.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._poisoned: dict[Optimizer, _Mark] = {}
        self._overflowed: list[_Mark] = []
        self._length = 1
        self._whole = True
        self.position = 0

    def begin_step(self) -> None:
        """Give the scaler back the overflow that `hide_overflow` hid."""
        while self._overflowed:
            mark = self._overflowed.pop()
            if mark.lift() and mark.parameter.grad is not None:
                mark.parameter.grad.fill_(float("inf"))

    def close(self, optimizer: Optimizer) -> bool:
        """Whether the window that ends at this optimizer step is poisoned."""
        mark = self._poisoned.pop(optimizer, None)
        return mark is not None and mark.lift()

    def left_open(self, optimizers: Sequence[Optimizer], with_gradients: bool, raised: bool) -> list[Optimizer]:
        """Which of the optimizers that a bad step did not reach are in the middle of a window.

        A step also misses its optimizer when it raises, or returns early by a check of its own.
        """
        before_the_end = self.position + 1 < self._length
        return [
            optimizer
            for optimizer in optimizers
            if (self.close(optimizer) or with_gradients) and not raised or before_the_end
        ]

    def poison(self, optimizers: Sequence[Optimizer]) -> None:
        """Mark windows whose gradients have just been cleared."""
        for optimizer in optimizers:
            if mark := _mark(optimizer):
                self._poisoned[optimizer] = mark

    def hide_overflow(self, optimizers: Sequence[Optimizer]) -> None:
        """Mark windows whose overflowed gradients have just been zeroed for the sake of other handlers."""
        self._overflowed = [mark for optimizer in optimizers if (mark := _mark(optimizer))]

    def end_step(self, reached_optimizer: bool, bad: bool) -> None:
        self.position += 1
        self._whole &= not bad
        if reached_optimizer:
            if self._whole:
                self._length = max(self._length, self.position)
            self.position, self._whole = 0, True
        elif bad and not self._poisoned:
            self.position = 0

    def release(self) -> None:
        for mark in (*self._poisoned.values(), *self._overflowed):
            mark.lift()
        self._poisoned, self._overflowed = {}, []


def _mark(optimizer: Optimizer) -> _Mark | None:
    # The smallest is a bias or a scale, which has a dense gradient.
    candidates = [
        p for p in parameters_of(optimizer) if p.requires_grad and not torch.nn.parameter.is_lazy(p) and p.numel()
    ]
    return _Mark(min(candidates, key=Tensor.numel)) if candidates else None
