"""Reads a suspect sample's files again, to tell which one is at fault. MONAI keeps only the first of several names."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from monai_nanguard import hooks
from monai_nanguard.data.listing import files_of, is_a, sources_of
from monai_nanguard.tensors.keys import is_target
from monai_nanguard.tensors.memory import size
from monai_nanguard.tensors.values import count_non_finite, is_blank


@dataclass(frozen=True)
class Content:
    """How many of a file's voxels are NaN and infinite, how many it has, and whether they are all equal."""

    nan: int
    inf: int
    voxels: int
    is_blank: bool

    def has(self, fault: str) -> bool:
        return self.is_blank if fault == "blank" else fault in ("nan", "inf") and bool(self.nan or self.inf)


def content_of(path: str) -> Content | None:
    """What the file holds now, or `None` if it cannot be read."""
    try:
        status = os.stat(path)
        return _read(os.path.abspath(path), status.st_mtime_ns, status.st_size)
    except Exception:
        return None


@lru_cache(maxsize=4096)
def _read(path: str, *version: int) -> Content:
    with hooks.all_handlers_muted(), warnings.catch_warnings():  # The option `fill` would hide the NaN.
        warnings.simplefilter("ignore")
        if path.lower().endswith(".npz"):
            with np.load(path) as archive:
                arrays = [archive[key] for key in archive.files]
        else:
            from monai.transforms import LoadImage  # Here, since importing MONAI takes seconds.

            arrays = [LoadImage(dtype=None)(path)]
    nan, inf = map(sum, zip(*map(count_non_finite, arrays), strict=True))
    return Content(nan, inf, sum(map(size, arrays)), all(map(is_blank, arrays)))


def unreadable_file(paths: list[str]) -> str | None:
    """The only one of several files that cannot be read."""
    failed = [path for path in paths if content_of(path) is None] if len(paths) > 1 else []
    return failed[0] if len(failed) == 1 else None


def file_at_fault(dataset: Any, index: int, key: str | None, fault: str, known: str | None = None) -> str | None:
    """The first of the sample's files that has the fault, or `None`.

    Args:
        key: The part that has the fault. If the dataset lists no such key, any file may be at fault.
        fault: `"nan"`, `"inf"` or `"blank"`. A blank label is no fault.
        known: The name from the part's metadata. It needs no second look if the part has no other file.
    """
    files = files_of(dataset, index)
    if key in files:
        paths = files[key]
    else:
        paths = [path for name, own in files.items() for path in own if not (fault == "blank" and is_target(name))]
    if known and (paths == [known] or known not in paths):
        return known
    return next((path for path in paths if (content := content_of(path)) and content.has(fault)), None)


def cache_entry(dataset: Any, index: int) -> str | None:
    """The file in which a `PersistentDataset` keeps the sample, if there is one."""
    for source, position in sources_of(dataset, index):
        if is_a(source, "PersistentDataset") and source.cache_dir is not None:
            entry = source.cache_dir / f"{source.hash_func(source.data[position]).decode()}{source.transform_hash}.pt"
            return str(entry) if entry.is_file() else None
    return None


def trace(dataset: Any, index: int) -> list[Any] | None:
    """The `TraceEvent`s of the sample, made anew from its files, or `None` if it does not come from a Compose."""
    for source, position in sources_of(dataset, index):
        transform, data = getattr(source, "transform", None), getattr(source, "data", None)
        if is_a(transform, "Compose") and isinstance(data, list | tuple):
            from monai_nanguard.transforms.tracing import trace_sample

            with suppress(Exception):  # A copy, since the transforms' random state belongs to the program.
                traced = trace_sample(deepcopy(transform), deepcopy(data[position]))
                return [event for events in traced.events for event in events]
    return None


def lost_file(dataset: Any, index: int, key: str) -> tuple[str, str] | None:
    """For a blank sample, the file whose NaN became the whole image and was then hidden or filled, and how."""
    file = file_at_fault(dataset, index, key, "nan")
    content = content_of(file) if file else None
    if not (file and content):
        return None
    if content.nan + content.inf == content.voxels:
        return file, "holds nothing but NaN or Inf, which was then hidden or filled"
    for event in trace(dataset, index) or ():
        if event.is_total and not is_target(event.key or ""):
            return (
                file,
                f"holds NaN or Inf, which {event.transform} spread over the image before it was hidden or filled",
            )
    return None
