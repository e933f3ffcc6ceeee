"""`GuardedDataset`: serves another sample in place of one that fails a check or cannot be read."""

from __future__ import annotations

import logging
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from monai_nanguard.data import mending, unreadable
from monai_nanguard.data.listing import first_file
from monai_nanguard.data.replacements import Replacement, SharedCounts
from monai_nanguard.data.substitutes import others
from monai_nanguard.errors import ArgumentTypeError, NanGuardError
from monai_nanguard.incidents import notes
from monai_nanguard.incidents.records import AffectedFile
from monai_nanguard.logs import logger, printable
from monai_nanguard.transforms import arguments

_NO_COINCIDENCE = 1e-9
_REASONS_SHOWN = 5


class GuardedDataset(Dataset):
    """Replaces a sample that raises `BadVolumeError` or cannot be read, so batches stay full and ranks stay in step.

    It first draws the same case again, since a blank crop is bad luck. If every draw fails, the case is bad and another
    one is served. A `LinAlgError`, or a distribution that refuses NaN, Inf or a scale of 0, is a failure too. Any other
    exception passes through. Under a guard, a validation on an engine and an inference get no other case.

    Args:
        dataset: A dataset with a length, such as MONAI's `Dataset`, `CacheDataset` or `PersistentDataset`. Its public
            attributes can be read through this one.
        max_bad_fraction: `NanGuardError` is raised once clearly more than this share of the cases are bad: by two
            standard deviations of a sample of the dataset's size. With 0.05 that is 2 of 10, 10 of 100 or 64 of 1,000.
        redraws: How many more times a case is drawn after its first failure.
        seed: Chooses the substitutes. They depend on it and on the index alone, not on workers, ranks or the epoch.

    Example:
        >>> dataset = GuardedDataset(Dataset(files, Compose([LoadImaged(keys), CheckVolumed(keys), ...])))
        >>> ...  # Train.
        >>> print([(entry.file, entry.reason) for entry in dataset.replacements])
    """

    def __init__(self, dataset: Any, *, max_bad_fraction: float = 0.05, redraws: int = 3, seed: int = 0) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, IterableDataset | str | dict):
            raise ArgumentTypeError(
                f"GuardedDataset needs a dataset with a length and an index, got a {type(dataset).__name__}. "
                "Wrap a Dataset, CacheDataset or PersistentDataset, and give the result to the DataLoader."
            )
        self.dataset = dataset
        self.max_bad_fraction = arguments.number("max_bad_fraction", max_bad_fraction, 0, 1)
        self.redraws = arguments.whole_number("redraws", redraws, 0)
        self.seed = arguments.whole_number("seed", seed, 0)
        self._counts = SharedCounts(len(dataset))

    @property
    def replacements(self) -> list[Replacement]:
        """The cases that were redrawn or replaced so far, and why, in this process and in its DataLoader workers."""
        return [self._counts.record(index, self._name(index)) for index in self._counts.failed_cases()]

    def __len__(self) -> int:
        length = len(self.dataset)
        if length != self._counts.length:  # After `set_data`, the indices mean other cases.
            self._counts = SharedCounts(length)
        return length

    def __getattr__(self, name: str) -> Any:
        # Not the private names: a DataLoader would find the dataset's `__getitems__` and go around the guard.
        if name.startswith("_") or name == "dataset":
            raise AttributeError(f"'GuardedDataset' object has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __getitem__(self, index: Any) -> Any:
        cases = range(len(self))
        if isinstance(index, slice | Sequence):
            return Subset(self, cases[index] if isinstance(index, slice) else index)
        if not -len(cases) <= operator.index(index) < len(cases):
            raise IndexError(f"Index {index} is out of range for {len(cases)} cases.")
        index = cases[index]
        sample, damage = self._draw(index)
        return self._substitute_for(index, damage) if damage else sample

    def _name(self, index: int) -> str:
        return first_file(self.dataset, index) or f"case {index}"

    def _draw(self, index: int) -> tuple[Any, AffectedFile | None]:
        """A sample of this case, or what is wrong with the case if every draw fails."""
        damage = None
        for draws_left in range(self.redraws, -1, -1):
            try:
                sample = self.dataset[index]
            except Exception as error:
                # A guard that loads a batch again chooses by itself whether another case may be served.
                if not unreadable.is_surely_damage(error) or (mending.thread.is_mending and not draws_left):
                    raise
                damage = unreadable.describe(error, self.dataset, index)
                self._counts.note_reason(index, damage.reason)
                continue
            self._counts.mark(index, is_bad=False)
            if damage:
                # Where a fifth of all crops are blank, a line for each would drown the log.
                level = logging.INFO if self._counts.note_redraw(index) == 1 else logging.DEBUG
                logger.log(level, f"Drew case {index} again: {damage.reason}")
            return sample, None
        self._counts.mark(index, is_bad=True)
        return None, damage

    def _substitute_for(self, index: int, damage: AffectedFile) -> Any:
        failed, candidates = [index], others(index, range(len(self)), self.seed)
        while not self._too_many_bad(len(failed) - 1) and (other := next(candidates, None)) is not None:
            sample, own_damage = self._draw(other)
            if own_damage is None:
                for bad in failed:
                    self._counts.note_replacement(bad, other)
                    logger.warning(
                        f"Replaced case {bad} with {printable(self._name(other))}: {self._counts.reason(bad)}"
                    )
                notes.leave(replace(damage, index=None, action="replaced", is_told=True))
                return sample
            failed.append(other)
        for bad in failed:
            self._counts.note_replacement(bad, None)
        raise NanGuardError(self._complaint())

    def _too_many_bad(self, random_failures: int) -> bool:
        """Compares with the whole dataset, not with the cases seen so far: a sorted list has its bad ones in a row."""
        share = self.max_bad_fraction
        expected = share * len(self)
        allowed = max(math.ceil(expected), expected + 2 * math.sqrt(expected * (1 - share)))
        # Substitutes are a fair sample, so consecutive bad ones settle it long before a large dataset is counted.
        return len(self._counts.bad_cases()) > allowed or share**random_failures < _NO_COINCIDENCE

    def _complaint(self) -> str:
        bad = self._counts.bad_cases()
        lines = [
            f"Too many bad cases: {len(bad):,} of {len(self):,} have failed every draw so far, "
            f"and max_bad_fraction is {self.max_bad_fraction:g}.",
            *(f"  {self._counts.reason(index)}" for index in bad[:_REASONS_SHOWN]),
            "List them all with `nanguard scan`, then fix them as it advises, or drop them. "
            "If they fail on blank crops, raise redraws or crop around the foreground.",
        ]
        return "\n".join(lines)
