"""Following the volumes of one sample, and of the crops made from it, from one transform to the next."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from monai.data import MetaTensor
from monai.transforms import ConcatItemsd, MapTransform, SignalFillEmpty, SignalFillEmptyd
from monai.utils import TraceKeys

from monai_nanguard.tensors import values
from monai_nanguard.tensors.memory import bare, size
from monai_nanguard.transforms import volumes
from monai_nanguard.transforms.fill_non_finite import FillNonFinite, FillNonFinited
from monai_nanguard.transforms.trace_events import Counts, TraceEvent

_SANITIZERS = (FillNonFinite, FillNonFinited, SignalFillEmpty, SignalFillEmptyd)
_RESAMPLING_NOISE = 1.25  # Resizing changes the share of a few bad voxels by rounding alone.


@dataclass(frozen=True)
class Actor:
    """A transform and its place in the pipeline. `transform` is None for resampling that was put off."""

    name: str = ""
    position: str = ""
    transform: Any = None


@dataclass(frozen=True)
class _Seen:
    """A volume as it was at the last look. Transforms may change the array in place, so the facts are kept apart."""

    array: Any
    counts: Counts
    shape: tuple[int, ...]
    hollow: str  # "blank", "empty" or "".
    pending: int
    deferred: tuple[Actor, ...] = ()


@dataclass
class SampleHistory:
    """One sample on its way through the pipeline: what it holds now, and what has happened to it."""

    sample: Any
    events: tuple[TraceEvent, ...] = ()
    files: dict[str, str] = field(default_factory=dict)
    seen: dict[Hashable, _Seen] = field(default_factory=dict)
    paths: frozenset[Hashable] = frozenset()

    def dumps(self) -> str:
        """The history as text, the only thing that every cache keeps."""
        return json.dumps({"format": 1, "files": self.files, "events": [asdict(event) for event in self.events]})

    @classmethod
    def loads(cls, sample: Any, text: str) -> SampleHistory:
        """The history of a sample that comes out of a cache."""
        saved = json.loads(text)
        events = tuple(
            TraceEvent(**{**event, "before": Counts(**event["before"]), "after": Counts(**event["after"])})
            for event in saved["events"]
        )
        return cls(sample, events, saved["files"])


def samples_in(data: Any) -> Iterator[Any]:
    """The samples in what a transform returns: itself, or the items of its possibly nested list of crops."""
    if isinstance(data, list | tuple):
        for item in data:
            yield from samples_in(item)
    else:
        yield data


class Watch:
    """The histories of one call of a pipeline. They are kept beside the samples, so that no transform sees them."""

    def __init__(self, keys: Sequence[Hashable] | None) -> None:
        self.keys = keys
        self.histories: list[SampleHistory] = []

    def start(self, history: SampleHistory, is_known: bool) -> None:
        """Follow a sample. If it `is_known`, its history already tells of the faults that it has."""
        looked = self._look(history, history.sample, Actor())
        self.histories.append(replace(looked, events=history.events) if is_known else looked)

    def before(self, data: Any) -> list[SampleHistory]:
        """The histories of the samples in `data`, after a look at what Compose has resampled since the last one."""
        taken = []
        for sample in samples_in(data):
            # Resampling makes a new dictionary. Compose goes through crops in order, so it is then the oldest.
            index = next((i for i, history in enumerate(self.histories) if history.sample is sample), 0)
            taken.append(self._look(self.histories.pop(index) if self.histories else SampleHistory(None), sample, None))
        return taken

    def after(self, taken: list[SampleHistory], result: Any, actor: Actor) -> None:
        """Look at what `actor` made of the `taken` histories."""
        samples = list(samples_in(result))
        if len(taken) != len(samples):
            taken = [_merged(taken)] * len(samples)
        self.histories += [self._look(history, sample, actor) for history, sample in zip(taken, samples, strict=True)]

    def _look(self, history: SampleHistory, sample: Any, actor: Actor | None) -> SampleHistory:
        """The history after `actor` has turned its sample into `sample`. With None, no transform has run."""
        entries = sample if isinstance(sample, Mapping) else {None: sample}
        files, seen, events, paths = dict(history.files), {}, list(history.events), set()
        for key, value in entries.items():
            if not volumes.is_volume(value):
                if path := volumes.path_in(value):
                    paths.add(key)
                    files[str(key)] = path
                continue
            if key is not None and self.keys is not None and key not in self.keys:
                continue
            old = history.seen.get(key)
            if old is not None and old.array is value and not _may_touch(actor, key):
                seen[key] = old
                continue
            file = files[str(key)] = volumes.file_of(value, sample, key) or files.get(str(key), "")
            new = seen[key] = _measure(value, old, actor)
            if old is None and new.counts.bad:
                file = _file_at_fault(history.sample, key, value) or file
            who = actor or _resampling(old)
            for kind, fault, source in _changes(history, sample, key, old, new, who):
                before = old.counts if old else Counts()
                name = None if key is None else str(key)
                cropped = old is not None and _is_cropped(old, new)
                # A concatenation has the metadata of its first part, which may be healthy.
                blamed = (source and _is_concatenation(who, key) and history.files.get(source)) or file
                dtype = _dtype_name(old.array) if old and kind == "made" else ""
                facts = before, new.counts, cropped, source, dtype
                events.append(TraceEvent(kind, fault, name, blamed, who.name, who.position, *facts))
        return SampleHistory(sample, tuple(events), files, seen, frozenset(paths))


def _dtype_name(array: Any) -> str:
    return array.dtype.name if isinstance(array.dtype, np.dtype) else str(array.dtype).removeprefix("torch.")


def _file_at_fault(unloaded: Any, key: Hashable, volume: Any) -> str:
    """Of several files that were loaded as channels, the first with non-finite voxels. MONAI keeps only one name."""
    paths = unloaded.get(key) if isinstance(unloaded, Mapping) else None
    channels = bare(volume)
    if not isinstance(paths, list | tuple) or channels.shape[:1] != (len(paths),):
        return ""
    bad = (path for path, channel in zip(paths, channels, strict=True) if not values.all_finite(channel))
    return volumes.path_in(next(bad, None))


def _merged(histories: list[SampleHistory]) -> SampleHistory:
    """One history for several samples that a transform combines. Each key starts from its worst volume."""
    if len(histories) == 1:
        return histories[0]
    merged = SampleHistory(None, tuple(dict.fromkeys(event for history in histories for event in history.events)))
    for history in histories:
        merged.files = {**history.files, **merged.files}
        merged.paths |= history.paths
        for key, seen in history.seen.items():
            if key not in merged.seen or seen.counts.bad > merged.seen[key].counts.bad:
                merged.seen[key] = seen
    return merged


def _may_touch(actor: Actor | None, key: Hashable) -> bool:
    """Whether an array that is still the same object could have other values. MONAI's transforms keep to their keys."""
    if actor is None:
        return False
    transform = actor.transform
    is_stock = isinstance(transform, MapTransform) and type(transform).__module__.startswith("monai.transforms.")
    return not is_stock or key in transform.keys


def _measure(value: Any, old: _Seen | None, actor: Actor | None) -> _Seen:
    array = bare(value)
    nan, inf = (0, 0) if values.all_finite(array) else values.count_non_finite(array)
    hollow = ""
    # Boxes, class labels and crop coordinates are often constant or empty.
    if array.ndim > 2 or (array.ndim == 2 and volumes.file_of(value)):
        hollow = "empty" if not size(array) else "blank" if not inf and values.is_blank(array) else ""
    pending = value.pending_operations if isinstance(value, MetaTensor) else []
    deferred = old.deferred if old and pending else ()
    added = pending[old.pending if old else 0 :]
    if actor and actor.name and any(operation.get(TraceKeys.DO_TRANSFORM, True) for operation in added):
        deferred = (*deferred, actor)
    return _Seen(value, Counts(nan, inf, size(array)), tuple(array.shape), hollow, len(pending), deferred)


def _resampling(old: _Seen | None) -> Actor:
    """The lazy transforms whose effects all show at once, when Compose applies them."""
    actors = old.deferred if old and old.deferred else [Actor("pending resampling", "unknown")]
    return Actor(" + ".join(actor.name for actor in actors), " + ".join(actor.position for actor in actors))


def _is_cropped(old: _Seen, new: _Seen) -> bool:
    return len(old.shape) == len(new.shape) and math.prod(new.shape[1:]) < math.prod(old.shape[1:])


def _changes(
    history: SampleHistory, sample: Any, key: Hashable, old: _Seen | None, new: _Seen, actor: Actor
) -> Iterator[tuple[str, str, str | None]]:
    """The kind, fault and source of each event between two looks at one key."""
    is_label = volumes.role_of(key) == "target"
    fault = "nan" if new.counts.nan else "inf"
    if new.counts.bad and _is_concatenation(actor, key) and (parts := [*_sources(history, actor, key)]):
        yield from (("spread", fault, part) for part in parts)
        return
    if old is None:
        if not actor.name or key in history.paths or None in history.paths:
            kind = "file" if actor.name else "input"
            affine = volumes.metadata(new.array, sample, key).get("affine")
            if new.counts.bad:
                yield kind, fault, None
            if new.hollow and not is_label:
                yield kind, new.hollow, None
            if affine is not None and values.affine_fault(affine):
                yield kind, "affine", None
        elif (
            new.counts.bad and isinstance(history.sample, Mapping) and isinstance(history.sample.get(key), float | list)
        ):
            yield "input", fault, None  # Numbers that only now became an array.
        elif new.counts.bad:
            source = next(_sources(history, actor, key), None)
            yield "made" if source is None else "spread", fault, source
        return
    if new.counts.bad and not old.counts.bad:
        yield "made", fault, None
    elif new.counts.bad > old.counts.bad and _share_grew(old.counts, new.counts):
        yield "spread", fault, None
    elif old.counts.bad and not new.counts.bad:
        in_time = isinstance(actor.transform, _SANITIZERS) and old.counts.bad < old.counts.voxels
        yield "filled" if in_time else "hid", "nan" if old.counts.nan else "inf", None
    if new.hollow == "empty" and old.hollow != "empty" and not is_label:
        yield "made", "empty", None
    elif new.hollow == "blank" and not old.hollow and not (is_label and _is_cropped(old, new)):
        yield "blanked", "blank", None


def _share_grew(before: Counts, after: Counts) -> bool:
    if after.voxels <= before.voxels:
        return True
    return after.bad / after.voxels > min(before.bad / before.voxels * _RESAMPLING_NOISE, 1)


def _is_concatenation(actor: Actor, key: Hashable) -> bool:
    return isinstance(actor.transform, ConcatItemsd) and key == actor.transform.name


def _sources(history: SampleHistory, actor: Actor, target: Hashable) -> Iterator[str]:
    """The other keys, traced or not, from which `target` can have got its non-finite values."""
    entries = history.sample if isinstance(history.sample, Mapping) else {}
    for key in actor.transform.keys if isinstance(actor.transform, MapTransform) else entries:
        seen, value = history.seen.get(key), entries.get(key)
        if key != target and (seen.counts.bad if seen else volumes.is_volume(value) and not values.all_finite(value)):
            yield str(key)
