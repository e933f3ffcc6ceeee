"""The recent course of the loss, the gradient norm and the weights: calm, or diverging."""

from __future__ import annotations

import math
from collections import deque
from statistics import median

_WINDOW = 20
_BLOCK = 100


class Series:
    """One quantity's recent values, and the level that is normal for it.

    Normal is the lowest median of `_WINDOW` values so far, so that a slow divergence cannot drag it along. A level that
    holds for three blocks, as after a loss term is switched on, becomes the new normal unless it is over `most_shift`
    times the old one.
    """

    def __init__(self, most_shift: float = math.inf) -> None:
        self.recent: deque[float] = deque(maxlen=_WINDOW)
        self._blocks: deque[float] = deque(maxlen=3)
        self._most_shift = most_shift
        self._count = 0
        self._first = 0.0
        self._best: float | None = None

    def add(self, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        self.recent.append(value)
        self._count += 1
        self._first = self._first or abs(value)
        if self._count < _WINDOW:
            return
        typical = median(self.recent)
        self._best = typical if self._best is None else min(self._best, typical)
        if self._count % _BLOCK == 0:
            self._blocks.append(typical)
            steady = len(self._blocks) == 3 and typical <= 1.5 * self._blocks[0]
            if steady and typical <= self._most_shift * self.scale():
                self._best = max(self._best, min(self._blocks))

    def last(self, count: int) -> list[float]:
        return list(self.recent)[-count:]

    def level(self) -> float:
        return median(self.last(5)) if self.recent else 0.0

    def scale(self) -> float:
        """A size that was ordinary at some time in this run."""
        return max(self._first, abs(self._best or 0.0))

    def within(self, factor: float) -> bool:
        """Whether the level is at most `factor` times normal, and the last value no wild jump."""
        normal = self._best if self._best is not None and self._best > 0 else self.scale()
        return not self.recent or (self.level() <= factor * normal and self.recent[-1] <= 10 * factor * self.scale())

    def grew(self, factor: float, steps: int) -> bool:
        """Whether each of the last `steps` values is `factor` times the ordinary size, and still rising."""
        last = self.last(steps)
        rising = len(self.recent) > steps and self.recent[-1] > 2 * min(self.recent) and last[-1] >= last[0]
        return rising and min(last) >= factor * self.scale() > 0


class Trend:
    """The loss, gradient norm and weight norm of the good steps so far."""

    def __init__(self) -> None:
        self.losses = Series(most_shift=1e3)
        self.grad_norms = Series()
        self.weight_norms = Series()

    def add(self, loss: float | None, grad_norm: float | None, weight_norm: float | None) -> None:
        self.losses.add(loss)
        self.grad_norms.add(grad_norm)
        self.weight_norms.add(weight_norm)

    def is_calm(self) -> bool:
        """Whether the present state is worth coming back to."""
        # The latest update has not shown in a loss yet, so only the weights can tell that it was ruinous.
        weights = self.weight_norms.recent
        jumped = len(weights) > 1 and not weights[-1] <= 2 * median(weights) + 1
        return self.losses.within(4) and self.grad_norms.within(30) and not jumped

    def growth(self) -> str | None:
        """A sentence if the loss or the gradient norm has grown by orders of magnitude."""
        # Gradient norms spike on single odd batches, so they need more proof than the loss.
        # Float16 overflows so early that there is less growth to see, but then the weights are swelling too.
        weights = self.weight_norms.recent
        swelling = ((30.0, 1),) if weights and weights[-1] > 1.5 * min(weights) else ()
        for name, series, tests in (
            ("loss", self.losses, ((1e2, 2), (1e4, 1), *swelling)),
            ("gradient norm", self.grad_norms, ((1e3, 3), (1e6, 2))),
        ):
            if any(series.grew(factor, steps) for factor, steps in tests):
                return f"The {name} had grown from about {series.scale():.3g} to {series.recent[-1]:.3g}."
        return None
