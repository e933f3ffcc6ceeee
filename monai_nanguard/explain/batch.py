"""A batch taken apart: which tensors are inputs and targets, which samples they hold, and the samples' names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_nanguard.incidents.records import TRACE_KEY
from monai_nanguard.tensors.nests import Path, leaves, plain, spell

_INPUT_KEYS = ("image", "img", "input")
_TARGET_KEYS = ("label", "seg", "mask", "box", "target", "gt")
_NAME_KEYS = ("filename_or_obj", "filename", "file", "path", "name", "case", "case_id", "subject", "subject_id", "id")
_MOST_FIELDS = 4096
_MOST_IN_GOOD_STEPS = 128


@dataclass(frozen=True)
class Field:
    """One tensor of a batch.

    Attributes:
        path: The keys that lead to it.
        key: Its name, the same for every sample of an uncollated batch.
        role: `"input"`, `"target"` or `"other"`.
        tensor: The values, with samples along the first axis.
        first: The index of its first sample.
    """

    path: Path
    key: str
    role: str
    tensor: Tensor
    first: int = 0


class Batch:
    """A view of a collated batch, or of a list of sample dictionaries as detection pipelines make them."""

    def __init__(self, batch: Any) -> None:
        self.nest = batch
        self._samples = dict(enumerate(_sample_dicts(batch)))
        self._starts = {start: index for index, (start, _) in self._samples.items()}
        # The sample dictionaries may be only one part of the batch, as in `(images, targets)`.
        self._prefix = 0 if _all_dicts(batch) else 1
        self._originals: dict[Path, Any] = {}
        self.fields = list(self._fields())
        main = self.with_role("input") or self.fields
        self.size = max((field.first + len(field.tensor) for field in main), default=0)

    def with_role(self, role: str) -> list[Field]:
        return [field for field in self.fields if field.role == role]

    def _fields(self) -> Iterator[Field]:
        tensors = [(path, leaf, _as_tensor(leaf)) for path, leaf in islice(leaves(self.nest), _MOST_FIELDS)]
        found = [(path, leaf, tensor) for path, leaf, tensor in tensors if tensor is not None]
        count = len(self._samples) or next((len(tensor) for _, _, tensor in found if tensor.ndim), 0)
        places = [self._place(path, count) for path, _, _ in found]
        named = any(_starts(path, _INPUT_KEYS) for path, _, _ in found)
        main: Path | None = None
        for (path, leaf, tensor), (general, sample) in zip(found, places, strict=True):
            if sample is not None or tensor.ndim == 0:
                tensor = tensor.unsqueeze(0)
            role = "other"
            if _is_target(general):
                role = "target"
            elif tensor.ndim > 1 and (_starts(path, _INPUT_KEYS) if named else main in (None, general)):
                role, main = "input", general
            self._originals[path] = leaf
            yield Field(
                path,
                spell(general, "" if general and isinstance(general[0], str) else "batch"),
                role,
                tensor,
                sample or 0,
            )

    def _place(self, path: Path, count: int) -> tuple[Path, int | None]:
        """The path without its sample index, and that index if the leaf belongs to one sample."""
        for length in range(1, len(path)):
            if path[:length] in self._starts:
                return (*path[: self._prefix], *path[length:]), self._starts[path[:length]]
        if len(path) > 1 and isinstance(path[-1], int) and (self._samples or _is_target(path[:-1])):
            siblings = self.nest
            for key in path[:-1]:
                siblings = siblings[key] if isinstance(siblings, Mapping | list | tuple) else getattr(siblings, key)
            if isinstance(siblings, list | tuple) and len(siblings) == count:
                return path[:-1], path[-1]
        return path, None

    def names(self, field: Field | None = None) -> list[str | None]:
        """Each sample's path as loaded: that of `field` if it has one, else of the inputs, else any name found."""
        names: list[str | None] = [None] * self.size
        # A trace knows which of a case's several files was bad, and outlasts the metadata in a persistent cache.
        for index, story in self.traces().items():
            file, separator, _ = story.partition(f", key {field.key!r}: ") if field else ("", "", "")
            if separator:  # Sentences about other keys may come first.
                _fill(names, index, file.rpartition(". ")[2] if "key '" in file else file)
        for candidate in [*([field] if field else []), *self.with_role("input"), *self.fields]:
            _fill(names, candidate.first, self._metadata(candidate).get("filename_or_obj"))
        for first, mapping in self._mappings():
            keys = [f"{field.key}_meta_dict"] if field else []
            for key in [*keys, *(key for key in mapping if str(key).endswith("_meta_dict"))]:
                if isinstance(mapping.get(key), Mapping):
                    _fill(names, first, mapping[key].get("filename_or_obj"))
            for key in [*_NAME_KEYS, *(key for key in mapping if str(key).endswith(("_path", "_file")))]:
                _fill(names, first, mapping.get(key))
        if isinstance(self.nest, list | tuple):
            for part in self.nest:
                if isinstance(part, list | tuple) and len(part) == self.size:
                    _fill(names, 0, part)
        return names

    def traces(self) -> dict[int, str]:
        """The stories that `trace_transforms` wrote, by sample."""
        stories: list[str | None] = [None] * self.size
        for first, mapping in self._mappings():
            _fill(stories, first, mapping.get(TRACE_KEY))
        for field in self.fields:  # An array pipeline has only the metadata to write to.
            _fill(stories, field.first, self._metadata(field).get(TRACE_KEY))
        return {index: story for index, story in enumerate(stories) if story}

    def _metadata(self, field: Field) -> Mapping[str, Any]:
        meta = getattr(self._originals[field.path], "meta", None)
        return meta if isinstance(meta, Mapping) else {}

    def _mappings(self) -> list[tuple[int, Mapping[Any, Any]]]:
        if self._samples:
            return [(index, sample) for index, (_, sample) in self._samples.items()]
        parts = self.nest if isinstance(self.nest, list | tuple) else [self.nest]
        return [(0, part) for part in parts if isinstance(part, Mapping)]


def _fill(names: list[str | None], first: int, given: Any) -> None:
    for index, name in enumerate(given if isinstance(given, list | tuple) else [given], first):
        if index < len(names) and names[index] is None and isinstance(name, str | os.PathLike):
            names[index] = os.fspath(name) or None


def _all_dicts(nest: Any) -> bool:
    return (
        isinstance(nest, list | tuple)
        and len(nest) > 0
        and all(isinstance(item, Mapping) or _all_dicts(item) for item in nest)
    )


def _sample_dicts(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    if _all_dicts(nest):
        for index, item in enumerate(nest):
            if not isinstance(item, Mapping):
                yield from _sample_dicts(item, (*path, index))
            elif not any(getattr(value, "is_batch", False) for value in item.values()):
                yield (*path, index), item
    elif not path and isinstance(nest, list | tuple):
        for index, part in enumerate(nest):
            if _all_dicts(part):
                yield from _sample_dicts(part, (index,))
                return


def _starts(path: Path, prefixes: tuple[str, ...]) -> bool:
    return any(isinstance(key, str) and key.lower().startswith(prefixes) for key in path)


def _is_target(path: Path) -> bool:
    return _starts(path, _TARGET_KEYS) or path in ((1,), ("y",))


def _as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        odd = leaf.layout != torch.strided or leaf.is_nested or leaf.is_meta or leaf.is_quantized
        return None if odd else plain(leaf)
    return tensor_from(np.asarray(leaf))


def tensor_from(array: np.ndarray) -> Tensor | None:
    """A NumPy array as a tensor, which shares its memory where torch can. `None` if it holds no real numbers."""
    if array.dtype.kind not in "fiub" or array.itemsize > 8:
        return None
    native = np.dtype(f"{array.dtype.kind}{array.itemsize}")
    shareable = array.dtype.char == native.char and array.dtype.isnative and array.flags.writeable
    if shareable and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides):
        return torch.from_numpy(array)
    copy = np.empty(array.shape, native)
    copy[...] = array
    return torch.from_numpy(copy)


def is_small(batch: Any) -> bool:
    """Whether a batch has few enough tensors and numbers to be measured in a good step."""
    return next(islice(leaves(batch), _MOST_IN_GOOD_STEPS, None), None) is None


def batch_versions(batch: Any) -> list[int]:
    """Counters that rise when one of the batch's first tensors is written to."""
    tensors = (leaf for _, leaf in islice(leaves(batch), 16) if isinstance(leaf, Tensor))
    with torch._C.DisableTorchFunctionSubclass():
        return [tensor._version for tensor in tensors if not tensor.is_inference()]
