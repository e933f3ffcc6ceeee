"""The option `fill`: what MONAI's loaders read goes through `FillNonFinited`, apart from the targets."""

from __future__ import annotations

import inspect
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from monai.data import MetaTensor, PersistentDataset
from monai.data.utils import is_no_channel
from monai.transforms import Compose, LoadImage, LoadImaged
from monai.utils import ensure_tuple

from monai_nanguard import hooks
from monai_nanguard.data import loading
from monai_nanguard.errors import ArgumentError
from monai_nanguard.patching import Undo
from monai_nanguard.tensors.keys import is_target
from monai_nanguard.tensors.values import all_finite
from monai_nanguard.transforms.fill_non_finite import FillNonFinite, FillNonFinited

_OPTIONS = tuple(inspect.signature(FillNonFinited).parameters)
_thread = threading.local()
_TAG, _MARK = "-filled-", "_nanguard_fill"


class Filling:
    """Fills what `LoadImage` and `LoadImaged` return, on every thread and in every worker.

    Args:
        option: `True`, or the arguments of `FillNonFinited`.
        name: What the user calls the option, for an error.
        is_for_all: False if it only serves the loaders that it has been given with `adopt`.
    """

    def __init__(self, option: Any, name: str = "fill", is_for_all: bool = True) -> None:
        if option is not True and not isinstance(option, Mapping):
            raise ArgumentError(f"{name} must be true, false or the arguments of FillNonFinited, got {option!r}.")
        options = {} if option is True else dict(option)
        for unknown in (key for key in options if key not in _OPTIONS):
            close = get_close_matches(str(unknown), _OPTIONS, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(_OPTIONS)}."
            raise ArgumentError(f"{name} has no option {unknown!r}. {hint}")
        self._is_for_all, self._tag = is_for_all, f"{_TAG}{zlib.crc32(repr(sorted(options.items())).encode()):08x}"
        self.keys = options.get("keys")
        self._fillers = FillNonFinited(**{"keys": "image", **options}).fillers

    def filler_for(self, key: Any) -> FillNonFinite | None:
        """A label may use NaN for "ignore", and filling it would turn that into background."""
        if self.keys:
            return self._fillers.get(key)
        return None if is_target(str(key)) else self._fillers["image"]

    def adopt(self, transform: Any) -> bool:
        """Serve the loaders in this pipeline. Returns whether one of them loads something that is filled."""
        loaders = list(_loaders_in(transform))
        for loader in loaders:
            setattr(loader, _MARK, self._tag)
        return any(isinstance(one, LoadImage) or any(map(self.filler_for, one.keys)) for one in loaders)

    def _serves(self, loader: Any) -> bool:
        return self._is_for_all or getattr(loader, _MARK, None) == self._tag

    def install(self, undo: list[Undo]) -> None:
        setup = partial(self.install, [])
        loading.worker_setups.append(setup)
        undo.append(partial(loading.worker_setups.remove, setup))
        hooks.intercept(undo, LoadImaged, "__call__", self._load_keys, on_all_threads=True)
        hooks.intercept(undo, LoadImage, "__call__", self._load_array, on_all_threads=True)
        hooks.intercept(undo, PersistentDataset, "_cachecheck", self._use_own_entries, on_all_threads=True)

    def _load_keys(self, load: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        _thread.knows_keys = True
        try:
            sample = load(loader, *args, **kwargs)
        finally:
            _thread.knows_keys = False
        for key in loader.keys if self._serves(loader) else ():
            if filler := self.filler_for(key):
                count = sample.setdefault(f"{key}_filled", 0)
                if key in sample and not count:
                    sample[key], sample[f"{key}_filled"] = _filled(filler, sample[key], loader._loader, sample, key)
        return sample

    def _load_array(self, load: Callable[..., Any], loader: Any, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load(loader, filename, *args, **kwargs)
        # With no key, a target is known by its file's name or its folder's, such as `seg_3.nii` or `labelsTr`.
        if getattr(_thread, "knows_keys", False) or not self._serves(loader):
            return loaded
        if any(map(is_target, Path(str(ensure_tuple(filename)[0])).parts[-2:])):
            return loaded
        volume = _filled(next(iter(self._fillers.values())), loaded if loader.image_only else loaded[0], loader)[0]
        return volume if loader.image_only else (volume, loaded[1])

    def _use_own_entries(self, check: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A warm cache would not be filled, and a run without the option must not get filled samples from it."""
        own = copy(dataset)
        if _TAG not in own.transform_hash and any(map(self._serves, _loaders_in(own.transform))):
            own.transform_hash += self._tag
        return check(own, *args, **kwargs)


def _loaders_in(transform: Any) -> Iterator[Any]:
    inner = transform.transforms if isinstance(transform, Compose) else transform
    if isinstance(inner, LoadImage | LoadImaged):
        yield inner
    for step in inner if isinstance(inner, list | tuple) else ():
        yield from _loaders_in(step)


def _filled(filler: FillNonFinite, volume: Any, loader: Any, sample: Any = None, key: Any = None) -> tuple[Any, int]:
    """Filling by channel needs the channels in front, where they may not be yet."""
    axis: Any = volume.meta.get("original_channel_dim") if isinstance(volume, MetaTensor) else 0
    if loader.ensure_channel_first or axis == 0 or not filler.channel_wise:
        return filler._fill(volume, sample, key)
    if all_finite(volume):
        return volume, 0
    has_channels = not is_no_channel(axis)
    plain = volume.as_tensor()
    in_front = MetaTensor(plain.movedim(int(axis), 0) if has_channels else plain[None], meta=dict(volume.meta))
    filled, count = filler._fill(in_front, sample, key)
    done = filled.as_tensor()
    return MetaTensor(done.movedim(0, int(axis)) if has_channels else done[0]).copy_meta_from(volume), count
