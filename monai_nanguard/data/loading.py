"""Lets a DataLoader carry on past a case that cannot be loaded.

The dataset and the workers are left as they are. Only after a batch has raised are its cases loaded again, one by one
and in this process, where the error still has its traceback.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from monai_nanguard import torch_compat
from monai_nanguard.errors import BadVolumeError
from monai_nanguard.patching import Undo, patched, set_until


@dataclass(frozen=True)
class Unloaded:
    """A case that failed to load: its `position` in the batch, its `name`, and the `reason`."""

    position: int
    name: str
    reason: str


@dataclass(frozen=True)
class PartlyLoaded:
    """Stands in for a batch that raised. `batch` has the cases at `positions`, and is `None` if none is left."""

    batch: Any
    positions: tuple[int, ...]
    unloaded: tuple[Unloaded, ...]


def survive_damaged_cases(undo: list[Undo], loader: Any) -> None:
    """Until `undo` is run, the loader yields `PartlyLoaded` where a damaged case would have made it raise.

    Anything but a DataLoader that takes its cases by index, and yields them in order, is left alone.
    """
    stock = torch_compat.iterator_maker()
    if stock is None or getattr(type(loader), torch_compat.MAKE_ITERATOR, None) is not stock:
        return
    if not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True):
        set_until(undo, loader, torch_compat.MAKE_ITERATOR, partial(_SurvivingIterator, loader))


class _RecordedSampler:
    """Remembers the indices of the batches that have been asked for and have not yet arrived."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.waiting: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.waiting.clear()
        return map(self._record, self._sampler)

    def _record(self, indices: Any) -> Any:
        self.waiting.append(indices)
        return indices


class _SurvivingIterator:
    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)  # A loader with persistent workers keeps its iterator.
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = _RecordedSampler(getattr(loader, name))
        with patched(loader, name, self._sampler):
            self._iterator = getattr(DataLoader, torch_compat.MAKE_ITERATOR)(loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_iterator":
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)

    def __iter__(self) -> _SurvivingIterator:
        return self

    def __next__(self) -> Any:
        waiting = self._sampler.waiting
        try:
            return next(self._iterator)
        except StopIteration:
            raise
        except Exception as error:
            loader = self._loader()
            if not waiting or loader is None or torch_compat.MAKE_ITERATOR not in vars(loader):
                raise
            return _load_one_by_one(loader, waiting[0], error)
        finally:
            if waiting:
                waiting.popleft()


def _load_one_by_one(loader: Any, indices: Any, error: Exception) -> Any:
    from monai_nanguard.data.failures import case_name, reason_for  # Here, since importing MONAI takes seconds.

    is_batched = loader.batch_sampler is not None
    samples, unloaded = {}, []
    for position, index in enumerate(indices if is_batched else [indices]):
        try:
            samples[position] = loader.dataset[index]
        except Exception as own_error:
            name = case_name(loader.dataset, index) if hasattr(index, "__index__") else f"case {index}"
            if (reason := reason_for(own_error, name)) is None:
                raise error from error.__cause__
            unloaded.append(Unloaded(position, name, reason))
    # A check may refuse one random crop and accept the next. Through a worker, only the text of its error survives.
    if not unloaded and reason_for(error, "") is None and BadVolumeError.__name__ not in str(error):
        raise error
    batch = loader.collate_fn(list(samples.values()) if is_batched else samples[0]) if samples else None
    return PartlyLoaded(batch, tuple(samples), tuple(unloaded)) if unloaded else batch
