"""Loads the samples of a suspect batch again, one by one and in this process, where an error has its traceback."""

from __future__ import annotations

import random
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.data import inspection, unreadable
from monai_nanguard.data.listing import files_of, first_file, is_in_listed_order
from monai_nanguard.data.loading import blank_rows
from monai_nanguard.data.substitutes import Majority, others
from monai_nanguard.incidents import notes
from monai_nanguard.incidents.records import AffectedFile
from monai_nanguard.tensors.values import count_non_finite


class _Mending(threading.local):
    is_mending = False


thread = _Mending()  # While it is mending, a `GuardedDataset` raises for a bad case, and serves no other.


@contextmanager
def mending() -> Iterator[None]:
    """Leave the program's random state as it was. Another thread's draws cannot be told from the program's."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    was_mending, thread.is_mending = thread.is_mending, True
    try:
        yield
    finally:
        thread.is_mending = was_mending
        if threading.current_thread() is threading.main_thread():
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])


@dataclass(frozen=True)
class Rules:
    """What counts as damage, apart from an error, an input with no voxels, and NaN that was spread and hidden.

    Attributes:
        keys: The keys of the parts in which NaN or Inf is damage.
        roles: The roles of further such parts.
        harmless: The keys in which it is no damage after all.
        blank_spoils: Whether a blank file is damage.
    """

    keys: Collection[str] = ()
    roles: Collection[str] = ()
    harmless: Collection[str] = ()
    blank_spoils: bool = False

    def spoils(self, key: str, role: str) -> bool:
        return (key in self.keys or role in self.roles) and key not in self.harmless


@dataclass(frozen=True)
class Loaded:
    """One sample, or the error that the dataset raised for it. If the damage is NaN, `field` is the part with it."""

    index: int
    sample: Any = None
    error: Exception | None = None
    damage: AffectedFile | None = None
    field: Field | None = None
    notes: tuple[AffectedFile, ...] = ()


class Mender:
    """Knows the damaged samples of one pass. The next pass tries every file again.

    Attributes:
        first_error: The first error of the loader in this pass.
    """

    def __init__(self, dataset: Any, pool: Sequence[int]) -> None:
        self._dataset, self._pool = dataset, pool
        self._damaged: dict[int, bool] = {}  # Whether the sample is unreadable.
        self._unreadable, self._non_finite = Majority(), Majority()
        self.first_error: Exception | None = None

    @property
    def is_mostly_unreadable(self) -> bool:
        return self._unreadable.is_damaged(len(self._pool))

    @property
    def is_mostly_non_finite(self) -> bool:
        return self._non_finite.is_damaged(len(self._pool))

    def load(self, index: int) -> Loaded:
        """Load a sample. An error that no other sample would avoid passes through."""
        notes.take()
        try:
            return Loaded(index, self._dataset[index], notes=tuple(notes.take()))
        except Exception as error:
            if unreadable.is_fault_of_machine(error):
                raise
            self._damaged[index] = True
            self._unreadable.add(index, is_damaged=True)
            return Loaded(index, error=error, damage=unreadable.describe(error, self._dataset, index))

    def judged(self, loaded: Loaded, rules: Rules | None) -> Loaded:
        """The sample with the damage that `rules` find in it."""
        if loaded.error is None and rules is not None:
            loaded = self._examined(loaded, rules)
            if loaded.damage:
                self._damaged[loaded.index] = False
                self._non_finite.add(loaded.index, is_damaged=True)
        return loaded

    def substitute_for(self, index: int, rules: Rules | None) -> Loaded | None:
        """Another sample that is not damaged, or `None` if most are. Without `rules`, any that loads will do."""
        for other in others(index, self._pool):
            is_known = self._damaged.get(other) or (rules and other in self._damaged)
            loaded = None if is_known else self.judged(self.load(other), rules)
            self._unreadable.add(other, self._damaged.get(other) is True, is_drawn=True)
            if rules:
                self._non_finite.add(other, self._damaged.get(other) is False, is_drawn=True)
            if self.is_mostly_unreadable or (rules and self.is_mostly_non_finite):
                break
            if loaded and not loaded.damage:
                return loaded
        return None

    def _examined(self, loaded: Loaded, rules: Rules) -> Loaded:
        dataset, index, batch = self._dataset, loaded.index, Batch(_as_batch(loaded.sample))
        for one in batch.fields:
            if one.role == "input" and not one.tensor.numel():
                name = inspection.file_at_fault(dataset, index, one.key, "nan") or self._name(
                    batch, one, index, "blank"
                )
                reason = f"{name or f'case {index}'}: the transforms left no voxels of {one.key!r}"
                return replace(loaded, damage=AffectedFile(name, index, "empty", reason))
            nan, inf = count_non_finite(one.tensor) if rules.spoils(one.key, one.role) else (0, 0)
            if nan or inf:
                fault = "nan" if nan else "inf"
                name = self._name(batch, one, index, fault)
                reason = f"{name or f'case {index}'}: {one.key!r} holds {'NaN' if nan else 'Inf'}"
                return replace(loaded, damage=AffectedFile(name, index, fault, reason), field=one)
        for story in batch.traces().values():
            for file in getattr(story, "lost", ()):
                name = file or first_file(dataset, index)
                return replace(loaded, damage=AffectedFile(name, index, "nan", str(story)))
        for one in batch.with_role("input"):
            if next(blank_rows(one), None):
                return replace(loaded, damage=of_blank(dataset, index, one.key, rules.blank_spoils))
        return loaded

    def _name(self, batch: Batch, one: Field, index: int, fault: str) -> str | None:
        return name_at_fault(self._dataset, index, one.key, fault, next(iter(batch.names(one)), None))


def _as_batch(sample: Any) -> Any:
    """A sample in a form that `Batch` takes for one row, or for one row for each crop."""
    if isinstance(sample, dict):
        return [sample]
    if isinstance(sample, list | tuple) and all(isinstance(item, dict) for item in sample):
        return sample
    if isinstance(sample, list | tuple):
        return [part[None] if hasattr(part, "ndim") else [part] for part in sample]
    return sample[None] if hasattr(sample, "ndim") else sample


def of_blank(dataset: Any, index: int, key: str, blank_spoils: bool) -> AffectedFile | None:
    """The damage behind a blank input, or `None` if it is an ordinary blank crop."""
    if lost := inspection.lost_file(dataset, index, key):
        return AffectedFile(lost[0], index, "nan", " ".join(lost))
    if not blank_spoils:
        return None
    file = inspection.file_at_fault(dataset, index, key, "blank")
    listed = [path for paths in files_of(dataset, index).values() for path in paths]
    if file is None and any(map(inspection.content_of, listed)):
        return None
    file = file or first_file(dataset, index)
    return AffectedFile(file, index, "blank", f"{file or f'case {index}'} is blank, and blank inputs give bad results")


def name_at_fault(dataset: Any, index: int, key: str, fault: str, known: str | None) -> str | None:
    """The file that gave the part `key` its fault, or else the name by which the sample is known."""
    files = files_of(dataset, index)
    if known and not any(known in paths for paths in files.values()):
        return known
    entry = inspection.cache_entry(dataset, index)
    if file := inspection.file_at_fault(dataset, index, key, fault, None if entry else known):
        return file
    if entry and fault != "blank" and inspection.trace(dataset, index) == []:
        return entry  # The file and the transforms are sound, so the cache is older than a repair.
    return known or (files.get(key, [first_file(dataset, index)])[0] if is_in_listed_order(dataset, index) else None)
