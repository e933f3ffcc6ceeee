"""The files that a dataset lists for one of its samples. MONAI is not imported, since a script may do without it."""

from __future__ import annotations

import dis
import os
import re
import zlib
from bisect import bisect_right
from collections.abc import Mapping
from types import CodeType
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from monai_nanguard.tensors.keys import is_target
from monai_nanguard.tensors.nests import spell

_DEEPEST = 8
_LOADS = ("__getitem__", "_transform")
_OTHER_ORDER = re.compile(r"order|perm|shuffl|indices|indexes|idxs|choice|randint|randrange|^len$")


def is_a(value: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def sources_of(dataset: Any, index: int, depth: int = 0) -> list[tuple[Any, int]]:
    """The dataset and those inside it that make the sample, outermost first, each with the sample's index there."""
    inner: list[tuple[Any, int]] = []
    if isinstance(dataset, Subset):
        inner = [(dataset.dataset, int(dataset.indices[index]))]
    elif isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        inner = [(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])]
    elif depth < _DEEPEST:
        values = dataset.data if is_a(dataset, "ZipDataset") else getattr(dataset, "__dict__", {}).values()
        inner = [(value, index) for value in values if isinstance(value, Dataset) and _is_as_long(value, dataset)]
    return [(dataset, index), *(source for one in inner for source in sources_of(*one, depth + 1))]


def has_compose(dataset: Any, index: int) -> bool:
    """Whether a `Compose` makes the sample."""
    return any(is_a(getattr(one, "transform", None), "Compose") for one, _ in sources_of(dataset, index))


def is_in_listed_order(dataset: Any, index: int) -> bool:
    """Whether the sample is made from the entry of its index, as far as the code of the user's datasets shows."""
    methods = (getattr(type(source), name, None) for source, _ in sources_of(dataset, index) for name in _LOADS)
    own = (one for one in methods if hasattr(one, "__code__") and not one.__module__.startswith(("torch.", "monai")))
    return not any(_picks_another_entry(method.__code__) for method in own)  # type: ignore[union-attr]


def _picks_another_entry(code: CodeType) -> bool:
    """Whether a method names a table of indices or a random choice, or never names its own index."""
    index = code.co_varnames[1 : code.co_argcount][:1]
    used = {
        name
        for step in dis.get_instructions(code)
        for name in (step.argval if type(step.argval) is tuple else [step.argval])
        if isinstance(name, str)
    }
    return not used.intersection(index) or any(map(_OTHER_ORDER.search, code.co_names))


def files_of(dataset: Any, index: int) -> dict[str, list[str]]:
    """The sample's paths by key, the images first. A plain list of paths has its attribute's name as the key."""
    files: dict[str, list[str]] = {}
    for source, position in sources_of(dataset, index):
        tables = {"": source} if isinstance(source, list | tuple) else getattr(source, "__dict__", {})
        for name, table in tables.items():
            if isinstance(table, list | tuple | np.ndarray) and name != "_cache" and _is_as_long(table, source):
                entry = table[position]
                for key, value in entry.items() if isinstance(entry, Mapping) else [(name, entry)]:
                    if isinstance(value, Mapping):  # An image of a TorchIO subject. The key is that of its voxels.
                        key, value = spell((key, "data")), value.get("path")
                    if paths := _paths_in(value, any_text=isinstance(entry, Mapping)):
                        files.setdefault(str(key) if str(key) not in files else f"{key} {len(files)}", paths)
    return dict(
        sorted(files.items(), key=lambda item: (not _is_path(item[1][0]), is_target(item[0]), item[0] != "image"))
    )


def first_file(dataset: Any, index: int) -> str | None:
    return next((paths[0] for paths in files_of(dataset, index).values()), None)


def identity_of(dataset: Any) -> str | None:
    """`"size:checksum"`, which tells the folds of one job apart, and stays if a script makes its dataset anew."""
    try:
        size = len(dataset)
        paths = [first_file(dataset, index) for index in range(0, size, max(size // 8, 1))]
    except Exception:
        return None
    return f"{size}:{zlib.crc32(ascii(paths).encode()):08x}"


def _is_as_long(table: Any, dataset: Any) -> bool:
    try:
        return len(table) == len(dataset)
    except Exception:  # A dataset may raise anything to say that it has no length.
        return False


def _paths_in(value: Any, any_text: bool) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    texts = [str(os.fspath(one)) for one in values if isinstance(one, str | os.PathLike)]
    return [text for text in texts if text and (any_text or _is_path(text))]


def _is_path(text: str) -> bool:
    return "." in text or os.sep in text
