"""`trace_transforms`: a Compose that names the transform that made, spread, hid or blanked."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Compose

from monai_nanguard.errors import ArgumentTypeError, BadVolumeError
from monai_nanguard.incidents.records import TRACE_KEY, Story
from monai_nanguard.logs import logger
from monai_nanguard.transforms import arguments, volumes
from monai_nanguard.transforms.trace_events import TraceEvent, advice, as_story, story, unfixed
from monai_nanguard.transforms.trace_steps import Wrapper, actor_for, is_stock_container, watched
from monai_nanguard.transforms.trace_watch import SampleHistory, Watch, samples_in

# Caching datasets run a pipeline in two calls. Between them, and only there, the history travels under this key.
_CACHED_KEY = "nanguard_trace_cached"

torch.serialization.add_safe_globals([Story])  # A persistent cache reads its samples with `weights_only`.


def trace_transforms(
    compose: Compose | Sequence[Callable[..., Any]] | Callable[..., Any],
    keys: KeysCollection | None = None,
    action: str = "raise",
) -> Compose:
    """Return a Compose that looks at the sample after every transform, and tells where NaN, Inf or a blank came from.

    It runs the very same transform objects, so it gives the same samples for the same seed, is cached up to the same
    point, and can be inverted by either Compose. Tracing a traced Compose replaces its `keys` and `action`.

    Args:
        compose: The pipeline. It may nest `Compose`, `OneOf`, `SomeOf` and `RandomOrder`, and may be lazy.
        keys: The entries to watch. By default, every tensor and array in the sample.
        action: "raise" raises `BadVolumeError` at the end of the pipeline, with the whole story, for NaN, Inf or no
            voxels that no sanitizer filled. Blanking never raises. "flag" writes the story to `nanguard_trace` in
            every sample, "" if there is none. "warn" does that too, and logs what "raise" would raise.

    Example:
        >>> dataset = CacheDataset(files, trace_transforms(train_transforms, action="flag"))
    """
    if isinstance(compose, TracedCompose):
        compose = compose.original
    if not isinstance(compose, Compose):
        transforms: Sequence[Any] = compose if isinstance(compose, list | tuple) else [compose]
        if not all(callable(transform) and not isinstance(transform, type) for transform in transforms):
            raise ArgumentTypeError(f"trace_transforms takes a Compose or a list of transforms, got {compose!r}.")
        compose = Compose(transforms)
    names = None if keys is None else arguments.key_names(keys)
    return TracedCompose(compose, names, arguments.choice("action", action, arguments.ACTIONS))


@dataclass(frozen=True)
class Trace:
    """One run of a pipeline on one case.

    Attributes:
        samples: What came out, as a flat list: one sample, or one for each crop. Empty if a transform raised.
        events: For each sample, all that happened to it. If a transform raised, the same for those under way.
        error: What the pipeline raised, or None.
    """

    samples: list[Any]
    events: list[tuple[TraceEvent, ...]]
    error: Exception | None = None


def trace_sample(compose: Any, data: Any, keys: KeysCollection | None = None, start: int = 0) -> Trace:
    """Run a pipeline, traced or not, and return its events as records. It neither raises nor logs. Not public.

    To draw the random part several times, run `cached = trace_transforms(compose, keys, "flag")(data, end=n)` once and
    pass copies of `cached` with `start=n`. The events of the first part are included.
    """
    traced = trace_transforms(compose, keys)
    assert isinstance(traced, TracedCompose)
    watch = Watch(traced.keys)
    try:
        _, histories = traced._run(watch, data, start=start)
    except Exception as error:
        return Trace([], [history.events for history in watch.histories], error)
    return Trace([history.sample for history in histories], [history.events for history in histories])


def _forwarded(name: str) -> Any:
    return property(lambda self: getattr(self.original, name), lambda self, value: setattr(self.original, name, value))


class TracedCompose(Compose, Wrapper):
    """What `trace_transforms` returns. All settings and random state stay with the `original`."""

    transforms = _forwarded("transforms")
    map_items = _forwarded("map_items")
    unpack_items = _forwarded("unpack_items")
    log_stats = _forwarded("log_stats")
    overrides = _forwarded("overrides")
    R = _forwarded("R")
    _lazy = _forwarded("_lazy")

    def __init__(
        self, original: Compose, keys: tuple[Hashable, ...] | None, action: str, in_cache: bool = True
    ) -> None:
        # Compose.__init__ would seed the transforms anew.
        self.original = original
        self.keys = keys
        self.action = action
        self.in_cache = in_cache  # Whether the part that a dataset caches is traced too, and so stores its history.
        self._mentioned: set[tuple[Hashable, str]] = set()

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Compose:
        self.original.set_random_state(seed, state)
        return self

    def flatten(self) -> Compose:
        return TracedCompose(self.original.flatten(), self.keys, self.action, self.in_cache)

    def inverse(self, data: Any) -> Any:
        return self.original.inverse(data)

    def __call__(
        self, input_: Any, start: int = 0, end: int | None = None, threading: bool = False, lazy: bool | None = None
    ) -> Any:
        # A subclass's own `__call__` may not take the arguments that its callers never use.
        given = {"start": start or None, "end": end, "threading": threading or None, "lazy": lazy}
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if threading and not self.in_cache:  # Only MONAI's caches pass `threading`.
            return self.original(input_, **options)
        watch = Watch(self.keys)
        try:
            result, histories = self._run(watch, input_, **options)
        except Exception as error:
            if self.action == "raise" and (message := _complaint(watch.histories)):
                raise BadVolumeError(message) from error
            raise
        is_for_cache = end is not None and end < len(self.transforms)
        if is_for_cache and all(isinstance(history.sample, Mapping) for history in histories):
            # The verdict waits for the second call: a sanitizer may follow, and an error here would end the caching.
            return _rebuilt(result, ({**history.sample, _CACHED_KEY: history.dumps()} for history in histories))
        if self.action != "flag":
            self._judge(histories)
        return result if self.action == "raise" else _rebuilt(result, map(self._flagged, histories))

    def _run(self, watch: Watch, data: Any, **options: Any) -> tuple[Any, list[SampleHistory]]:
        """The pipeline's result, and the history of each sample in it."""
        for sample in samples_in(data):
            if isinstance(sample, Mapping) and _CACHED_KEY in sample:
                rest = {key: value for key, value in sample.items() if key != _CACHED_KEY}
                watch.start(SampleHistory.loads(rest, sample[_CACHED_KEY]), is_known=True)
            else:
                watch.start(SampleHistory(sample), is_known=False)
        data = _rebuilt(data, (history.sample for history in watch.histories))
        if is_stock_container(self.original):
            result = watched(self.original, watch)(data, **options)
        else:
            result = self.original(data, **options)
            watch.after(watch.before(data), result, actor_for(self.original, "0"))
        histories = watch.before(result)
        if options.get("end") is None:
            self._mention_missing_keys(histories)
        return result, histories

    def _judge(self, histories: list[SampleHistory]) -> None:
        if message := _complaint(histories):
            if self.action == "raise":
                raise BadVolumeError(message)
            logger.warning(message)
            return
        for history in histories:
            for event in history.events:
                if event.kind == "blanked" and not event.cropped and self._is_news(event.key, event.position):
                    logger.warning(f"{story(history.events)}\nFurther samples that it blanks are not logged.")

    def _mention_missing_keys(self, histories: list[SampleHistory]) -> None:
        """A misspelt key would pass for a clean pipeline. Keys may be dropped on the way, so this is no error."""
        for history in histories[:1]:
            for key in self.keys if self.keys and isinstance(history.sample, Mapping) else ():
                if key not in history.sample and str(key) not in history.files and self._is_news(key, ""):
                    logger.warning(f"trace_transforms never saw key {key!r}. The sample has {list(history.sample)}.")

    def _is_news(self, key: Hashable, position: str) -> bool:
        is_news = (key, position) not in self._mentioned
        self._mentioned.add((key, position))
        return is_news

    def _flagged(self, history: SampleHistory) -> Any:
        sample = history.sample
        earlier = sample.get(TRACE_KEY) if isinstance(sample, Mapping) else None  # From a pipeline that fed this one.
        text = as_story(history.events, earlier if isinstance(earlier, str) else "")
        if isinstance(sample, Mapping):
            return {**sample, TRACE_KEY: text}
        if isinstance(sample, MetaTensor):
            return volumes.noted(sample, TRACE_KEY, text)
        if self.action == "flag" and unfixed(history.events):
            logger.warning(text)  # There is nowhere to write it.
        return sample


def _complaint(histories: list[SampleHistory]) -> str:
    """The message about the first bad sample, or "" if none is bad."""
    for history in histories:
        if serious := unfixed(history.events):
            return f"{story(history.events)}\n{advice(serious[0])}"
    return ""


def _rebuilt(data: Any, samples: Iterator[Any]) -> Any:
    """`data` with the next of `samples` in place of each of its own."""
    if not isinstance(data, list | tuple):
        return next(samples)
    items = [_rebuilt(item, samples) for item in data]
    if all(new is old for new, old in zip(items, data, strict=True)):
        return data
    return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
