"""One pass over a DataLoader: which indices each batch has, and a quick look at the batch.

The dataset, the workers and the iterator stay torch's own, so a healthy pass has the same order and random numbers.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import data
from torch.utils.weak import WeakIdKeyDictionary

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.data.listing import identity_of
from monai_nanguard.incidents import notes
from monai_nanguard.incidents.records import INFERENCE, TRACE_KEY, VALIDATION, AffectedFile
from monai_nanguard.patching import patched, set_until, undoing
from monai_nanguard.tensors.fused import non_finite_kinds
from monai_nanguard.tensors.nests import Path, leaves
from monai_nanguard.tensors.values import is_blank

_WHOLE_DATASET = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_BATCHES_AHEAD, _MOST_LEAVES, _PROBES = 64, 256, 16

# By the batch's first tensor, and not by its turn, since callers may load ahead.
_deliveries = WeakIdKeyDictionary()
# What must be installed in a worker that is spawned, and so inherits no hook. Each is called there once.
worker_setups: list[Callable[[], object]] = []


class BatchParts(NamedTuple):
    """The keys of a batch's targets, each with whether it is a map, and the keys of all its maps."""

    targets: frozenset[tuple[str, bool]]
    maps: frozenset[str]

    @classmethod
    def of(cls, batch: Batch) -> BatchParts:
        targets = frozenset((one.key, one.tensor.ndim > 2) for one in batch.with_role("target"))
        return cls(targets, frozenset(one.key for one in batch.fields if one.role == "input" or one.tensor.ndim > 3))


@dataclass(eq=False)
class LoaderHistory:
    """What is known of one loader, over all its passes.

    Attributes:
        shuffles: Whether its sampler is one of torch's random ones.
        is_trained_on: Whether an optimizer that outlasts a batch has stepped on its batches.
        fits_each_case: Whether its batches get an optimizer each, as in a registration.
        is_finite: Whether a whole pass has been searched, and no NaN or Inf has shown since.
        optimizers: Those that have stepped on its batches.
        unexplained: How many batches failed or held NaN, although none of their samples did when loaded again.
        sound_blanks: The indices of blank samples that were found undamaged, each with the rule that was used.
    """

    shuffles: bool
    passes: int = 0
    batches: int = 0
    unexplained: int = 0
    is_trained_on: bool = False
    fits_each_case: bool = False
    is_finite: bool = False
    optimizers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    sound_blanks: set[tuple[int, bool]] = field(default_factory=set)

    @property
    def is_mostly_unexplained(self) -> bool:
        """Whether loading again helps so often that the fault must lie in the workers or in the collate function."""
        return self.unexplained >= max(3, self.batches / 2)

    @classmethod
    def of(cls, loader: Any) -> LoaderHistory:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        return cls(isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", False) is True)


@dataclass(eq=False)
class Delivery:
    """One batch of a pass. It keeps neither the batch nor the dataset alive.

    Attributes:
        indices: Its samples' indices in the dataset. There are none if the loader does not tell them.
        has_grad: Whether gradients were enabled when the pass began.
        notes: What transforms and datasets have said about its files.
        optimizers_made: How many optimizers the program had made by then.
        non_finite: The role of each key that holds NaN or Inf, if the batch was searched for those.
        blank: For each row that is blank in some channel, the input's key and whether all channels are blank.
        is_suspect: Whether an input has no voxels, or a trace tells of NaN that was spread and hidden.
        replaced: The damaged samples for which the batch has substitutes.
        lost: A sample in it whose NaN was spread and hidden, so that its prediction is finite and wrong.
    """

    source: weakref.ref[Pass]
    history: LoaderHistory
    indices: list[int]
    has_grad: bool
    notes: list[AffectedFile]
    parts: BatchParts | None = None
    optimizers_made: int = 0
    non_finite: dict[str, str] = field(default_factory=dict)
    blank: dict[int, tuple[str, bool]] = field(default_factory=dict)
    is_suspect: bool = False
    replaced: list[AffectedFile] = field(default_factory=list)
    lost: AffectedFile | None = None

    def index_of(self, row: int, rows: int) -> int | None:
        """The dataset's index for one of the batch's `rows`. Each sample may have given several crops."""
        source, count = self.source(), len(self.indices)
        if count == 1:
            return self.indices[0]
        is_known = source and source.keeps_order and count and row < rows and not rows % count
        return self.indices[row * count // rows] if is_known else None


@dataclass(frozen=True)
class PartlyLoaded:
    """Is given to an evaluator for a batch with damaged samples.

    Attributes:
        batch: The other samples, or `None` if there are none.
        positions: Their positions in the whole batch.
        unloaded: The damaged samples by position, each with the name of its case, which may be another file's.
    """

    batch: Any
    positions: tuple[int, ...]
    unloaded: dict[int, tuple[AffectedFile, str]]


def delivery_of(batch: Any) -> Delivery | None:
    """The record of a loader's batch, or of a shallow copy of it."""
    first = _first_tensor(batch)
    return None if first is None else _deliveries.get(first)


def _first_tensor(batch: Any) -> Tensor | None:
    nest = batch.batch if isinstance(batch, PartlyLoaded) else batch
    return next((leaf for _, leaf in leaves(nest) if isinstance(leaf, Tensor)), None)


# Gets the batch or the loader's error, and returns what the program gets.
Handler = Callable[["Pass", Delivery, Any, Exception | None], Any]


class Pass:
    """Follows one iterator of a loader. It lives as long as the iterator does.

    Attributes:
        use: What a framework has said that the loader is for, or `None`.
        has_indices: False for an `IterableDataset` and for `in_order=False`.
        keeps_order: Whether the rows of a batch are known to be in the order of its indices.
        parts: The parts of its first batch.
        leaves_out: Whether an evaluator reads it, which can do without a damaged sample.
        thread: The thread that began the pass.
        owes: A sample that got a substitute only because its batch seemed to be a mere look at the data.
        first_notes: Notes that go with its first batch.
        reader: The iterable dataset that reads `volumes` in place of its own `data` during this pass, if there is one.
        replaced: If it has no indices: the samples that got substitutes so far. Any later batch may hold their patches.
        memory: Whatever the handler wants to keep for the length of the pass.
    """

    def __init__(self, loader: Any, history: LoaderHistory, use: str | None, handler: Handler) -> None:
        self.history, self.use, self._handler = history, use, handler
        self.dataset, self._collate_fn = loader.dataset, loader.collate_fn
        self.has_indices = not isinstance(self.dataset, data.IterableDataset) and getattr(loader, "in_order", True)
        self.keeps_order = getattr(self._collate_fn, "__module__", "").startswith(("torch.", "monai."))
        self.has_grad, self.has_ended = torch.is_grad_enabled(), False
        self.parts: BatchParts | None = None
        self.leaves_out, self.has_workers = use in (VALIDATION, INFERENCE), loader.num_workers > 0
        self.thread = threading.get_ident()
        self.first_notes: list[AffectedFile] = []
        self.reader: Any = None
        self.volumes: Any = None
        self.replaced: list[AffectedFile] = []
        self.memory: Any = None
        self.is_batched = loader.batch_sampler is not None
        self._sampler = _RecordedSampler(loader.batch_sampler if self.is_batched else loader.sampler)
        self._inputs: set[Path] = set()
        self._was_all_finite = True
        self.owes: AffectedFile | None = None
        history.passes += 1

    def begin(self, loader: Any, iterate: Callable[[Any], Any]) -> Any:
        """Return `iterate(loader)`, torch's own iterator, whose batches now go through the handler."""
        notes.take()  # A forked worker would inherit them.
        with undoing() as undo:
            if self.has_indices:
                set_until(undo, loader, "batch_sampler" if self.is_batched else "sampler", self._sampler)
                torch_compat.set_persistent_sampler(loader, self._sampler)
            if loader.num_workers:
                set_until(undo, loader, "collate_fn", _CollateWithNotes(self._collate_fn))
            if self.reader is not None:
                set_until(undo, self.reader, "data", self.volumes)
            iterator = iterate(loader)
        torch_compat.route_batches(iterator, self._next)
        return iterator

    def _next(self, fetch: Callable[[], Any]) -> Any:
        batch, error, waiting = None, None, self._sampler.waiting
        notes.waiting.notes.clear()
        try:
            batch = fetch() if self.reader is None else self._with_volumes(fetch)
        except StopIteration:
            self.has_ended = True
            self.history.is_finite |= self._was_all_finite
            raise
        except Exception as raised:
            error = raised
        noted = notes.take() if notes.waiting.notes else []
        if isinstance(batch, _WithNotes):
            batch, noted = batch.batch, list(batch.notes)
        noted, self.first_notes = noted + self.first_notes, []
        indices = self._as_indices(waiting.popleft()) if waiting else []
        delivery = Delivery(weakref.ref(self), self.history, indices, self.has_grad, noted, self.parts)
        delivery.replaced += self.replaced[:1]
        self.history.batches += 1
        try:
            batch = self._handler(self, delivery, batch, error)
        finally:
            del error  # Its traceback holds this frame, and through it the iterator with its workers.
        if (first := _first_tensor(batch)) is not None:
            _deliveries[first] = delivery
        return batch

    def _with_volumes(self, fetch: Callable[[], Any]) -> Any:
        with patched(self.reader, "data", self.volumes):
            return fetch()

    def _as_indices(self, given: Any) -> list[int]:
        try:
            return [operator.index(index) for index in (given if self.is_batched else [given])]
        except TypeError:  # The dataset takes keys of its own.
            return []

    @cached_property
    def identity(self) -> str | None:
        return identity_of(self.dataset if self.reader is None else self.volumes.dataset)

    def collate(self, samples: list[Any]) -> Any:
        return self._collate_fn(samples if self.is_batched else samples[0])

    def pool(self) -> Sequence[int]:
        """The indices that may serve as substitutes. A sampler may hold a part of the dataset out for validation."""
        sampler = self._sampler.sampler
        sampler = sampler.sampler if type(sampler) is data.BatchSampler else sampler
        if isinstance(sampler, _WHOLE_DATASET):
            source = sampler.dataset if isinstance(sampler, data.DistributedSampler) else sampler.data_source
            return range(len(source))  # type: ignore[arg-type]
        return sorted({index for given in self._sampler.nearby() for index in self._as_indices(given)})

    def look(self, batch: Any, delivery: Delivery, for_non_finite: bool, on_device: bool) -> None:
        """Note the batch's blank and empty inputs, and its NaN if asked to. A healthy input takes a few probes."""
        with suppress(Exception):  # A batch of a kind that cannot be looked at is left alone.
            self._look(batch, delivery, for_non_finite, on_device)
        self._was_all_finite &= for_non_finite and not delivery.non_finite
        self.history.is_finite &= not delivery.non_finite

    def _look(self, batch: Any, delivery: Delivery, for_non_finite: bool, on_device: bool) -> None:
        if self.parts is None:
            whole = Batch(batch)
            self.parts = delivery.parts = BatchParts.of(whole)
            self._inputs = {one.path for one in whole.with_role("input") if one.tensor.ndim > 2}
        is_odd = False
        with torch.no_grad(), torch_compat.without_subclasses():
            for path, leaf in islice(leaves(batch), _MOST_LEAVES) if for_non_finite or self._inputs else ():
                if not isinstance(leaf, Tensor):
                    is_odd |= for_non_finite and bool(non_finite_kinds(leaf))
                elif (leaf.is_cpu or on_device) and leaf.layout is torch.strided and not leaf.is_nested:
                    is_odd |= for_non_finite and leaf.is_floating_point() and not math.isfinite(leaf.sum())
                    is_odd |= path in self._inputs and _may_be_damaged(leaf)
        stories = batch.get(TRACE_KEY) if isinstance(batch, dict) else None
        delivery.is_suspect = isinstance(stories, list) and any(getattr(one, "lost", None) for one in stories)
        if is_odd:
            whole = Batch(batch)
            delivery.non_finite = {one.key: one.role for one in whole.fields if non_finite_kinds(one.tensor)}
            for one in whole.with_role("input"):
                delivery.is_suspect |= not one.tensor.numel()
                delivery.blank.update(blank_rows(one))


def blank_rows(one: Field) -> Iterator[tuple[int, tuple[str, bool]]]:
    """The rows of an input that have a blank channel, each with the input's key and whether all channels are blank."""
    for row, image in enumerate(one.tensor if one.tensor.ndim > 2 else (), one.first):
        found = [is_blank(channel) for channel in (image if image.ndim > 2 and len(image) <= _PROBES else [image])]
        if any(found):
            yield row, (one.key, all(found))


def _may_be_damaged(images: Tensor) -> bool:
    """Whether some channel of some image has no voxels, or has NaN or one single value along a diagonal."""
    if not images.numel():
        return True
    line = images
    for _ in range(images.ndim - (3 if images.ndim > 3 else 2)):
        # The middle of the longer axis, since the corners of a scan are background.
        line = line.diagonal(int((line.shape[-1] - line.shape[-2]) / 2), -2, -1)
    probes = line[..., :: max(line.shape[-1] // _PROBES, 1)]
    return not bool((probes.amax(-1) > probes.amin(-1)).all())


class _RecordedSampler:
    """Remembers the indices of the batches that have been asked for and have not yet arrived."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.waiting: deque[Any] = deque()
        self._recent: deque[Any] = deque(maxlen=_BATCHES_AHEAD)
        self._ahead: deque[Any] = deque()
        self._iterator: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.waiting.clear()
        self._ahead.clear()
        self._iterator = iter(self.sampler)
        return iter(self._next, self)

    def _next(self) -> Any:
        indices = self._ahead.popleft() if self._ahead else next(self._iterator)
        self.waiting.append(indices)
        self._recent.append(indices)
        return indices

    def nearby(self) -> list[Any]:
        """The latest batches of indices and, if there have been only a few, the next ones."""
        with suppress(StopIteration):
            while len(self._recent) + len(self._ahead) < _BATCHES_AHEAD:
                self._ahead.append(next(self._iterator))
        return [*self._recent, *self._ahead]


class _WithNotes(NamedTuple):
    batch: Any
    notes: tuple[AffectedFile, ...]


class _CollateWithNotes:
    """Collates in a worker, and sends the notes on the batch's files along."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn, self._setups = collate_fn, list(worker_setups)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for setup in self._setups:
            setup()

    def __call__(self, samples: Any) -> Any:
        batch, noted = self._collate_fn(samples), notes.take()
        return _WithNotes(batch, tuple(noted)) if noted else batch
