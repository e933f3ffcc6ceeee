"""Walking batches and outputs: dictionaries, sequences and dataclasses of tensors, arrays and numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_nanguard import torch_compat

Path = tuple[Any, ...]

_LEAVES = (torch.Tensor, np.ndarray, np.number, float, complex)
_SMALL = 1024  # Bytes.
_DEEPEST = 12  # A nest may refer to itself.


def is_metadata(key: object) -> bool:
    """Whether a key holds MONAI's bookkeeping, in which NaN is normal (a NIfTI header's `scl_slope`)."""
    return isinstance(key, str) and key.endswith(("_meta_dict", "_transforms"))


def _children(nest: Any) -> list[tuple[Any, Any]]:
    if isinstance(nest, Mapping):
        return [(key, value) for key, value in nest.items() if not is_metadata(key)]
    if isinstance(nest, list | tuple):
        return list(enumerate(nest))
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return [(field.name, getattr(nest, field.name, None)) for field in dataclasses.fields(nest)]
    return []


def leaves(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every tensor, array and float in the nest, with the keys that lead to it. Metadata is left out."""
    if isinstance(nest, _LEAVES):
        yield path, nest
    elif len(path) < _DEEPEST:
        for key, child in _children(nest):
            yield from leaves(child, (*path, key))


def map_leaves(nest: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A nest of new containers of the same types, with `change(path, leaf)` in place of each leaf."""
    if isinstance(nest, _LEAVES):
        return change(path, nest)
    children = _children(nest) if len(path) < _DEEPEST else []
    if not children:
        return nest
    changed = {key: map_leaves(child, change, (*path, key)) for key, child in children}
    if isinstance(nest, tuple):
        return type(nest)(*changed.values()) if hasattr(nest, "_fields") else tuple(changed.values())
    if isinstance(nest, Mapping) and not isinstance(nest, dict):
        return {**nest, **changed}
    rebuilt = copy(nest)
    for key, value in changed.items():
        if isinstance(nest, dict | list):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)
    return rebuilt


def shallow_copy(batch: Any) -> Any:
    """The batch as it is now, for a step that pops or replaces its entries."""
    return copy(batch) if isinstance(batch, dict | list) else batch


def spell(path: Path, root: str = "") -> str:
    """A path as people write it: `pred[0]`, `batch['image']`."""
    if not root and path and isinstance(path[0], str):
        root, path = path[0], path[1:]
    return root + "".join(f"[{key!r}]" for key in path)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """The tensors among an operator's arguments or results."""
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def tensor_leaves(nest: Any) -> Iterator[torch.Tensor]:
    return (leaf for _, leaf in leaves(nest) if isinstance(leaf, Tensor))


def checked_leaves(output: Any, every_loss: bool = False) -> Iterator[tuple[Path, Any]]:
    """The tensors and floats of a step's output that must be finite.

    Of a dictionary with `loss` or `pred` these are only those two, since labels and metrics may hold NaN. With
    `every_loss` they are also the entries whose name contains "loss".
    """
    if isinstance(output, Mapping) and ("loss" in output or "pred" in output):
        others = [key for key in output if key != "loss" and "loss" in str(key).lower()] if every_loss else []
        for key in ("loss", "pred", *others):
            yield from leaves(output.get(key), (key,))
    elif isinstance(output, list) and all(isinstance(item, Mapping) for item in output):
        for item in output:  # A decollated output.
            yield from checked_leaves(item, every_loss)
    else:
        yield from leaves(output)


def without_large_device_tensors(nest: Any) -> Any:
    """What may be kept of a batch or an output without taking memory from the next step. The rest becomes `None`."""

    def change(_: Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or leaf.is_cpu:
            return leaf
        return leaf.detach() if leaf.layout == torch.strided and leaf.untyped_storage().nbytes() <= _SMALL else None

    return map_leaves(nest, change)


def batch_versions(batch: Any) -> list[int]:
    """Counters that rise when one of the batch's first tensors is written to."""
    tensors = (leaf for _, leaf in islice(leaves(batch), 16) if isinstance(leaf, Tensor))
    return list(map(torch_compat.version_of, tensors))
