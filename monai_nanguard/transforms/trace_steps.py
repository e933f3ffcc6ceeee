"""A copy of a Compose, for the length of one call, whose transforms report to a watch.

MONAI's own code still draws the random numbers, maps over crops and decides when to resample. The user's Compose is
never changed, so threads may share it, and its inverse finds the transforms that it knows.
"""

from __future__ import annotations

from copy import copy, deepcopy
from functools import partial
from typing import Any

from monai.transforms import Compose, MapTransform, OneOf, RandomOrder, SomeOf
from monai.transforms.lazy.dictionary import ApplyPendingd
from monai.transforms.traits import LazyTrait, ThreadUnsafe

from monai_nanguard.logs import printable
from monai_nanguard.transforms.trace_events import story
from monai_nanguard.transforms.trace_watch import Actor, SampleHistory, Watch

try:
    from monai.transforms.traits import ReduceTrait
except ImportError:

    class ReduceTrait:  # type: ignore[no-redef]
        """MONAI has this from 1.6 on. Before, no transform gets a whole list of crops."""


_STOCK_CALLS = tuple(container.__call__ for container in (Compose, OneOf, RandomOrder, SomeOf))


class Wrapper:
    """Marks a Compose that only adds tracing to its `original`, and is looked through when traced again."""

    original: Compose


def is_stock_container(transform: Any) -> bool:
    """Whether this runs its transforms as MONAI's containers do. One with a `__call__` of its own is a black box."""
    return isinstance(transform, Compose) and type(transform).__call__ in _STOCK_CALLS


def watched(transform: Any, watch: Watch, position: str = "") -> Any:
    """Something that Compose treats as it would `transform`."""
    if isinstance(transform, Wrapper):
        transform = transform.original
    if is_stock_container(transform):
        watched_copy = copy(transform)
        prefix = f"{position}." if position else ""
        watched_copy.transforms = tuple(watched(t, watch, f"{prefix}{i}") for i, t in enumerate(transform.transforms))
        # OneOf and its siblings sign their choice with their id, which their inverse looks for.
        watched_copy.get_transform_info = transform.get_transform_info
        return watched_copy
    if isinstance(transform, ApplyPendingd):
        return transform  # It does nothing itself, and Compose knows it by its class.
    kind = _WatchedListTransform if isinstance(transform, Compose | ReduceTrait) else _WatchedTransform
    return kind(transform, watch, position)


def actor_for(transform: Any, position: str) -> Actor:
    """A transform under the name that its user knows it by."""
    function = transform.func if isinstance(transform, partial) else transform
    return Actor(getattr(function, "__name__", type(function).__name__), position, transform)


class _WatchedTransform(LazyTrait, ThreadUnsafe):
    """One transform, with a look at the sample before and after it."""

    def __init__(self, transform: Any, watch: Watch, position: str) -> None:
        self.transform = transform
        self.watch = watch
        self.position = position
        self.failed_on: list[SampleHistory] = []

    @property
    def lazy(self) -> Any:
        return self.transform.lazy if isinstance(self.transform, LazyTrait) else False

    @lazy.setter
    def lazy(self, enabled: bool) -> None:
        self.transform.lazy = enabled

    @property
    def requires_current_data(self) -> Any:
        return self.transform.requires_current_data if isinstance(self.transform, LazyTrait) else True

    def __call__(self, *data: Any, lazy: bool | None = None) -> Any:
        taken = self.watch.before(data)
        try:
            if isinstance(self.transform, LazyTrait):
                result = self.transform(*data, lazy=lazy)  # type: ignore[operator]
            else:
                result = self.transform(*data)
        except Exception:
            self.failed_on = taken
            self.watch.histories[:0] = taken
            raise
        self.watch.after(taken, result, actor_for(self.transform, self.position))
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> _WatchedTransform:
        """Caching threads copy the transforms that they cannot share. The watch belongs to this call already."""
        transform = deepcopy(self.transform, memo) if isinstance(self.transform, ThreadUnsafe) else self.transform
        return type(self)(transform, self.watch, self.position)

    def __str__(self) -> str:
        """What follows "applying transform" in MONAI's error, which otherwise does not say on which file."""
        text = f"{self.transform} at position {self.position}"
        for history in self.failed_on[:1]:
            keys = self.transform.keys if isinstance(self.transform, MapTransform) else history.seen or history.paths
            if files := ", ".join(dict.fromkeys(filter(None, (history.files.get(str(key)) for key in keys)))):
                text += f", on {printable(files)}"
            if history.events:
                text += f". Before it: {story(history.events)}"
        return text


class _WatchedListTransform(_WatchedTransform, ReduceTrait):
    """A transform that gets a list of crops at once, and not one crop at a time."""
