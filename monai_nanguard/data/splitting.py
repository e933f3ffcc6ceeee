"""Takes some of the samples out of a collated batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch

from monai_nanguard.tensors.nests import is_metadata

_PLAIN = (str, bytes, int, float, np.generic, type(None))


class CannotSplit(Exception):
    """It is not certain which part of the batch belongs to which sample."""


def select(batch: Any, samples: Sequence[int], size: int) -> Any:
    """The batch that these of its `size` samples would have made alone."""
    if isinstance(batch, list | tuple) and not all(isinstance(item, Mapping | list) for item in batch):
        return _like(batch, [_select(item, samples, size, False) for item in batch])  # Such as `(images, labels)`.
    return _select(batch, samples, size, False)


def _select(part: Any, samples: Sequence[int], size: int, in_metadata: bool) -> Any:
    if isinstance(part, torch.Tensor | np.ndarray):
        return _rows(part, samples, size)
    if isinstance(part, dict):
        chosen = copy(part)
        chosen.update({k: _select(v, samples, size, in_metadata or is_metadata(k)) for k, v in part.items()})
        return chosen
    if isinstance(part, list | tuple):
        return _like(part, _items(part, samples, size, in_metadata))
    if isinstance(part, _PLAIN):
        return part
    raise CannotSplit


def _items(part: Sequence[Any], samples: Sequence[int], size: int, in_metadata: bool) -> list[Any]:
    """A list has an item for each sample, or else collation has turned it inside out and each item has them all."""
    if len(part) != size:
        return [_select(item, samples, size, in_metadata) for item in part]
    one_each = [part[index] for index in samples]
    if not any(isinstance(item, torch.Tensor | np.ndarray | dict | list | tuple) for item in part):
        return one_each
    try:
        inside_out = [_select(item, samples, size, in_metadata) for item in part]
    except CannotSplit:
        return one_each
    if in_metadata or all(getattr(item, "ndim", None) == 1 or getattr(item, "is_batch", False) for item in part):
        return inside_out
    if all(getattr(item, "ndim", None) == 0 for item in part):
        return one_each
    raise CannotSplit


def _rows(array: Any, samples: Sequence[int], size: int) -> Any:
    if array.ndim == 0:
        return array
    if len(array) != size or getattr(array, "layout", torch.strided) != torch.strided:
        raise CannotSplit
    if not getattr(array, "is_batch", False):
        return array[list(samples)]
    # A MetaTensor that is indexed with a list keeps the metadata of one sample only.
    from monai.data import decollate_batch, list_data_collate

    singles = decollate_batch(array)
    return list_data_collate([singles[index] for index in samples])


def _like(original: Any, items: list[Any]) -> Any:
    if isinstance(original, list):
        return items
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)
