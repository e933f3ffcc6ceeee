"""Substitutes for MONAI's iterable datasets, such as `PatchDataset`, which read the volumes of another dataset.

An error would end such a dataset's generator, and a batch does not tell its volumes. So the substitute is chosen where
the volume is read, in a worker too. A note travels with the batch, and the guard then accepts the substitute or raises.
"""

from __future__ import annotations

from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from monai_nanguard.data import unreadable
from monai_nanguard.data.mending import Loaded, Mender, Rules, mending
from monai_nanguard.incidents import notes


def reader_of_volumes(dataset: Any) -> Any:
    """The iterable dataset of MONAI's, this one or one inside it, whose `data` is a dataset with indices. Or `None`."""
    while isinstance(dataset, IterableDataset) and type(dataset).__iter__.__module__.startswith("monai."):
        inner = getattr(dataset, "data", None)
        if isinstance(inner, Dataset) and isinstance(inner, Sized) and not hasattr(type(inner), "__iter__"):
            return dataset
        dataset = inner
    return None


class SoundVolumes:
    """Iterates over a dataset as Python does, with a substitute for each damaged sample."""

    def __init__(self, dataset: Any, rules: Rules) -> None:
        self.dataset, self._rules = dataset, rules

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        mender, rules = Mender(self.dataset, range(len(self))), self._rules
        for index in count():
            try:
                loaded: Loaded | None = Loaded(index, self.dataset[index])
            except IndexError:
                return
            except Exception as error:
                if unreadable.is_fault_of_machine(error):
                    raise
                loaded = None
            if loaded is None or rules.keys or rules.roles or rules.blank_spoils:
                loaded = self._mended(mender, index, loaded)
            yield loaded.sample

    def _mended(self, mender: Mender, index: int, loaded: Loaded | None) -> Loaded:
        """The sample itself if it is sound, or if most samples hold NaN. One that raised gets a second try."""
        noted = notes.take()
        with mending():
            chosen = own = loaded or mender.load(index)
            with suppress(Exception):  # A sample of a kind that cannot be looked at is left alone.
                own = mender.judged(own, self._rules)
            if own.damage:
                other = mender.substitute_for(index, self._rules)
                if own.error and not (other := other or mender.substitute_for(index, None)):
                    raise own.error
                if other:
                    chosen = replace(other, notes=(replace(own.damage, action="replaced"),))
        notes.waiting.notes.extend([*noted, *chosen.notes])
        return chosen
