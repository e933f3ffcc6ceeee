"""Lets a DataLoader carry on past a case that cannot be loaded.

The dataset and the workers are left as they are. Only after a batch has raised are its cases loaded again, one by one
and in this process, where the error still has its traceback.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from monai_nanguard import torch_compat
from monai_nanguard.errors import BadVolumeError
from monai_nanguard.patching import Undo, patched, set_until
from monai_nanguard.tensors.nests import leaves

# The dataset and the indices of each batch, by its first tensor. Not by its turn, since callers may load ahead.
_sources = WeakIdKeyDictionary()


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


def listed_paths(batch: Any) -> list[str]:
    """What the dataset lists for each case of a batch from such a loader. A cache may have lost the samples' own."""
    first = _first_tensor(batch)
    if first is None or first not in _sources or "monai" not in sys.modules:
        return []
    from monai_nanguard.data.unreadable import listed_path  # Here, since importing MONAI takes seconds.

    dataset, indices = _sources[first]
    return [listed_path(dataset, index) if hasattr(index, "__index__") else "" for index in indices]


def _first_tensor(batch: Any) -> Tensor | None:
    return next((leaf for _, leaf in leaves(batch) if isinstance(leaf, Tensor)), None)


def _note_source(loader: Any, indices: Any, batch: Any) -> None:
    keeps_order = getattr(loader.collate_fn, "__module__", "").startswith(("torch.", "monai."))
    if loader.batch_sampler is not None and keeps_order and (first := _first_tensor(batch)) is not None:
        _sources[first] = loader.dataset, indices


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
        waiting, loader = self._sampler.waiting, self._loader()
        try:
            batch = next(self._iterator)
        except StopIteration:
            raise
        except Exception as error:
            if not waiting or loader is None or torch_compat.MAKE_ITERATOR not in vars(loader):
                raise
            return _load_one_by_one(loader, waiting[0], error)
        else:
            if waiting and loader is not None:
                _note_source(loader, waiting[0], batch)
            return batch
        finally:
            if waiting:
                waiting.popleft()


def _load_one_by_one(loader: Any, indices: Any, error: Exception) -> Any:
    from monai_nanguard.data.unreadable import case_name, reason_for  # Here, since importing MONAI takes seconds.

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
    _note_source(loader, [i for position, i in enumerate(indices) if position in samples] if is_batched else [], batch)
    return PartlyLoaded(batch, tuple(samples), tuple(unloaded)) if unloaded else batch
