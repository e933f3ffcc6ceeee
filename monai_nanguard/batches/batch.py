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

from monai_nanguard.incidents.records import TRACE_KEY, Story
from monai_nanguard.tensors.keys import INPUT_KEYS, is_target
from monai_nanguard.tensors.memory import bare
from monai_nanguard.tensors.nests import Path, leaves, spell

_NAME_KEYS: tuple[str, ...] = ("filename_or_obj", "filename", "file", "path", "name", "case", "case_id", "subject")
_NAME_KEYS += ("subject_id", "id", "keys")  # The last is nnU-Net's.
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


class Arguments(dict[str, Any]):
    """A function's data arguments by parameter name, in the order of its signature.

    The second one is the target, unless the names say otherwise.
    """


class Batch:
    """A view of a collated batch, or of a list of sample dictionaries as detection pipelines make them."""

    def __init__(self, batch: Any, name_key: Any = None) -> None:
        self.nest, self._name_key = batch, name_key
        self._samples = dict(enumerate(_sample_dicts(batch)))
        self._starts = {start: index for index, (start, _) in self._samples.items()}
        # The sample dictionaries may be only one part of the batch, as in `(images, targets)`.
        self._prefix = 0 if _all_dicts(batch) else 1
        self._originals: dict[Path, Any] = {}
        self.is_from_nnunet = isinstance(batch, Mapping) and all(key in batch for key in ("data", "target", "keys"))
        self._unnamed_target = _unnamed_target(batch)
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
        named = any(_starts(path, INPUT_KEYS) for path, _, _ in found)
        main: Path | None = ("data",) if self.is_from_nnunet else None
        for (path, leaf, tensor), (general, sample) in zip(found, places, strict=True):
            if sample is not None or tensor.ndim == 0:
                tensor = tensor.unsqueeze(0)
            role = "other"
            if self._is_target(general):
                role = "target"
            elif tensor.ndim > 1 and (_starts(path, INPUT_KEYS) if named else main in (None, general)):
                role, main = "input", general
            self._originals[path] = leaf
            yield Field(
                path,
                spell(general, "" if general and isinstance(general[0], str) else "batch"),
                role,
                tensor,
                sample or 0,
            )

    def _is_target(self, path: Path) -> bool:
        return _names_target(path) or path in ((1,), self._unnamed_target)

    def _place(self, path: Path, count: int) -> tuple[Path, int | None]:
        """The path without its sample index, and that index if the leaf belongs to one sample."""
        for length in range(1, len(path)):
            if path[:length] in self._starts:
                return (*path[: self._prefix], *path[length:]), self._starts[path[:length]]
        if self.is_from_nnunet:  # Its list of targets has one entry for each resolution.
            return path, None
        if len(path) > 1 and isinstance(path[-1], int) and (self._samples or self._is_target(path[:-1])):
            siblings = self._parent(path)
            if isinstance(siblings, list | tuple) and len(siblings) == count:
                return path[:-1], path[-1]
        return path, None

    def _parent(self, path: Path) -> Any:
        parent = self.nest
        for key in path[:-1]:
            parent = parent[key] if isinstance(parent, Mapping | list | tuple) else getattr(parent, key)
        return parent

    def names(self, field: Field | None = None) -> list[str | None]:
        """Each sample's path as loaded: that of `field` if it has one, else of the inputs, else any name found."""
        names: list[str | None] = [None] * self.size
        for first, mapping in self._mappings() if self._name_key is not None else ():
            given: Any = mapping.get(self._name_key)
            given = given.tolist() if hasattr(given, "tolist") else given
            if given is not None:  # It may be a number, such as a patient's id.
                _fill(names, first, list(map(str, given)) if isinstance(given, list | tuple) else str(given))
        if isinstance(self._name_key, int) and not self._samples:
            for part in _parts(self.nest)[self._name_key :][:1]:
                _fill(names, 0, list(map(str, part.tolist() if hasattr(part, "tolist") else part)))
        # A trace knows which of a case's several files was bad, and outlasts the metadata in a persistent cache.
        for index, story in self.traces().items():
            if field and isinstance(story, Story):
                _fill(names, index, story.files.get(self.dictionary_key(field)))
        for candidate in [*([field] if field else []), *self.with_role("input"), *self.fields]:
            _fill(names, candidate.first, self._metadata(candidate).get("filename_or_obj"))
        for first, mapping in self._mappings():
            keys = [f"{field.key}_meta_dict"] if field else []
            for key in [*keys, *(key for key in mapping if str(key).endswith("_meta_dict"))]:
                if isinstance(mapping.get(key), Mapping):
                    _fill(names, first, mapping[key].get("filename_or_obj"))
            for key in [*_NAME_KEYS, *(key for key in mapping if str(key).endswith(("_path", "_file")))]:
                _fill(names, first, mapping.get(key))
        for part in _parts(self.nest):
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

    def traced_fix(self, field: Field, index: int) -> str | None:
        """What the trace of a sample says to do about the NaN or Inf in one of its fields."""
        story = self.traces().get(index)
        return story.fixes.get(self.dictionary_key(field)) if isinstance(story, Story) else None

    def dictionary_key(self, field: Field) -> str:
        """The key by which a transform knows the field, or "" if it is no entry of a dictionary."""
        path = field.path[1:] if isinstance(self.nest, Arguments) else field.path
        return next((str(key) for key in reversed(path) if isinstance(key, str)), "")

    def is_surely_input(self, field: Field) -> bool:
        """Whether more shows it than being the first tensor of a dictionary."""
        is_named = _starts(field.path, INPUT_KEYS) or self.dictionary_key(field) in ("", "x", "data")
        return field.role == "input" and is_named

    def _metadata(self, field: Field) -> Mapping[str, Any]:
        meta = getattr(self._originals[field.path], "meta", None)
        if isinstance(meta, Mapping):
            return meta
        image = self._parent(field.path) if field.path[-1:] == ("data",) else None  # TorchIO's form.
        return {"filename_or_obj": image.get("path")} if isinstance(image, Mapping) else {}

    def _mappings(self) -> list[tuple[int, Mapping[Any, Any]]]:
        if self._samples:
            return [(index, sample) for index, (_, sample) in self._samples.items()]
        return [(0, part) for part in (self.nest, *_parts(self.nest)) if isinstance(part, Mapping)]


def _parts(nest: Any) -> list[Any]:
    """The entries of a sequence, or a function's arguments."""
    return list(nest.values() if isinstance(nest, Arguments) else nest if isinstance(nest, list | tuple) else ())


def _fill(names: list[str | None], first: int, given: Any) -> None:
    given = given.tolist() if isinstance(given, np.ndarray) else given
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
    elif not path and isinstance(nest, list | tuple | Arguments):
        parts: dict[Any, Any] = nest if isinstance(nest, Arguments) else dict(enumerate(nest))
        for index, part in parts.items():
            if _all_dicts(part):
                yield from _sample_dicts(part, (index,))
                return


def _starts(path: Path, prefixes: tuple[str, ...]) -> bool:
    return any(isinstance(key, str) and key.lower().startswith(prefixes) for key in path)


def _names_target(path: Path) -> bool:
    return any(isinstance(key, str) and is_target(key) for key in path)


def _unnamed_target(nest: Any) -> Path | None:
    """The second of a function's arguments, if no name shows the target or calls this one an input."""
    keys = list(nest) if isinstance(nest, Arguments) else []
    if len(keys) < 2 or _names_target(tuple(keys)):
        return None
    return None if _starts((keys[1],), INPUT_KEYS) or keys[1] == "x" else (keys[1],)


def _as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        odd = leaf.layout != torch.strided or leaf.is_nested or leaf.is_meta or leaf.is_quantized
        return None if odd else bare(leaf)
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
