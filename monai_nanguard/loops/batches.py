"""Which batch a step of an unedited loop works on."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from monai_nanguard.batches.traits import measure
from monai_nanguard.loops.recording import is_copy
from monai_nanguard.step.step import length_of
from monai_nanguard.tensors.nests import leaves, shallow_copy
from monai_nanguard.tensors.values import all_finite

_MOST_LOADERS = 8


class Batches:
    """The last batches that loaders gave to the loop. A loop may fetch ahead, or zip several loaders.

    Attributes:
        current: The latest batch, for as long as its iteration lasts.
        source: The id of the iterator that gave the latest batch.
        count: How many batches have been fetched.
    """

    def __init__(self) -> None:
        self._recent: list[tuple[int | None, Any]] = []
        self._fresh = self.count = 0
        self._loader: Callable[[], Any] = lambda: None
        self.current: Any = None
        self.source: int | None = None

    def before_fetch(self, source: Any) -> None:
        self.current, self.source = None, id(source)
        self._loader = weakref.ref(source)  # An iterator's workers end when the loop drops it.
        if self._recent and any(not getattr(leaf, "is_cpu", True) for _, leaf in leaves(self._recent[-1][1])):
            self._recent.clear()  # The loop may have dropped it to make room on the device.

    def add(self, batch: Any) -> None:
        self.current = shallow_copy(batch)
        self._fresh += 1
        # Keep the batches since the last step, one for each loader, and at least the previous batch.
        earlier = dict(self._recent[-max(min(self._fresh - 1, _MOST_LOADERS), 1) :])
        self._recent = [*earlier.items(), (self.source, self.current)]
        self.count += 1

    def pass_length(self) -> float:
        """The number of batches in one pass of the latest loader."""
        return length_of(self._loader())

    def note_step(self) -> None:
        self._fresh = 0

    def behind(self, inputs: Sequence[Tensor]) -> Any:
        """Return the batch from which a bad step's `inputs` came, or the inputs themselves if no batch is found."""
        newest_first = [batch for _, batch in reversed(self._recent)]
        fresh = newest_first[: self._fresh] if self.current is not None else []
        used = [
            b
            for b in newest_first
            if any(is_copy(given, leaf) for given in inputs[:_MOST_LOADERS] for _, leaf in leaves(b))
        ]
        # With one fresh batch and an older one in use, the loop fetches ahead, and the fresh one is not this step's.
        for batch in (*used, *(fresh if len(fresh) > 1 and not all(map(all_finite, inputs)) or not used else ())):
            if measure(batch).non_finite:
                return batch
        if used or fresh:
            return (used or fresh)[0]
        return inputs[0] if len(inputs) == 1 else tuple(inputs)
