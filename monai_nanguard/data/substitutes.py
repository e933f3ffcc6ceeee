"""The seeded choice of a substitute, and what those draws show about the whole dataset."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence

# Where a tenth of the samples is damaged, the damaged draws get this far ahead twice in a million passes.
_DECISIVE_LEAD = 6


def others(index: int, pool: Sequence[int], seed: int = 0) -> Iterator[int]:
    """Every other index of `pool` once, in an order of this index's own. The global random state is not used."""
    generator, taken = random.Random(f"{seed}/{index}"), set[int]()
    while len(taken) < len(pool):
        if (place := generator.randrange(len(pool))) not in taken:
            taken.add(place)
            if pool[place] != index:
                yield pool[place]


class Majority:
    """Tells whether most samples have a fault. Only random draws show that, since a sorted list has them in a row."""

    def __init__(self) -> None:
        self._damaged: set[int] = set()
        self._drawn: set[int] = set()
        self._lead = 0

    def add(self, index: int, is_damaged: bool, is_drawn: bool = False) -> None:
        if is_damaged:
            self._damaged.add(index)
        if is_drawn and index not in self._drawn:
            self._drawn.add(index)
            self._lead += 1 if is_damaged else -1

    def is_damaged(self, total: int) -> bool:
        """Whether most of `total` samples are damaged. One sample is never a majority."""
        return self._lead >= _DECISIVE_LEAD or len(self._damaged) > max(total / 2, 1)
