"""The largest values that one quantity has had."""

from __future__ import annotations

from dataclasses import dataclass, field

FIRST_VALUES = 29  # So that the 30th step is the first to be judged.
_BLOCK = 1000


@dataclass(slots=True)
class Envelope:
    """A maximum and not a deviation, since a rare lesion's gradient is hundreds of deviations out and still healthy.

    Attributes:
        recent: The largest of the last 1,000 to 2,000 values. It is 0 until enough values have been seen.
        peak: The largest of the whole run, from the same moment on.
        block: The largest since the count of values was last a multiple of 1,000.
        count: How many values have been added.
        first: The first values, until there are enough.
    """

    recent: float = 0.0
    peak: float = 0.0
    block: float = 0.0
    count: int = 0
    first: list[float] = field(default_factory=list)

    def add(self, value: float) -> None:
        """Add a positive, finite value."""
        self.count += 1
        if self.count <= FIRST_VALUES:
            self.first.append(value)
            if self.count < FIRST_VALUES:
                return
            # A spike among the first values must not become the normal.
            limit = 10 * sorted(self.first)[-3]
            value = max(one for one in self.first if one <= limit)
            self.first = []
        if value > self.block:
            self.block, self.recent, self.peak = value, max(self.recent, value), max(self.peak, value)
        if self.count % _BLOCK == 0:
            self.recent, self.block = self.block, 0.0
