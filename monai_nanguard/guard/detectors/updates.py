"""What the sizes of the updates say about the learning rate, also before the run has shown what is normal."""

from __future__ import annotations

import math
from dataclasses import dataclass

from monai_nanguard.guard.detectors.signals import Signals

LARGE_UPDATE = 0.3  # As a share of the weights.
_GENTLE_UPDATE = 0.03  # About the first update at the usual rates of SGD and Adam.
_LEAST_UPDATE = 1e-4  # A smaller one may be mostly rounding.
_REMEMBERED = 100  # Steps.


@dataclass(slots=True)
class Updates:
    """A large update alone is no fault: small first weights have them in healthy runs.

    Attributes:
        gentle_lr: The rate at which the first update would have been of a usual size. Updates grow with the rate.
        latest: The latest update.
        first_large: The step of the first large update that may yet prove harmful, or 0.
        last_large: The step of the last one.
        largest: The largest of these.
    """

    gentle_lr: float | None = None
    latest: float = 0.0
    first_large: int = 0
    last_large: int = 0
    largest: float = 0.0

    def observe(self, signals: Signals, may_be_stalling: bool) -> None:
        if signals.step > self.last_large + _REMEMBERED and not may_be_stalling:
            self.first_large, self.largest = 0, 0.0
        if signals.update is None or not math.isfinite(signals.update):
            return
        self.latest = update = signals.update
        if self.gentle_lr is None and signals.lr and update > _LEAST_UPDATE:
            self.gentle_lr = signals.lr * _GENTLE_UPDATE / update
        if update > LARGE_UPDATE:
            self.first_large, self.last_large = self.first_large or signals.step, signals.step
            self.largest = max(self.largest, update)
