"""Takes a dataset apart into its items and its transforms, so that the scan goes past its cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import torch.utils.data
from monai import data
from monai.transforms import Compose

from monai_nanguard.data.guarded_dataset import GuardedDataset
from monai_nanguard.errors import ArgumentTypeError

_STOCK = (data.Dataset, data.CacheDataset, data.PersistentDataset)


def take_apart(source: Any) -> tuple[Any, list[Any]]:
    """The innermost items, and the transforms that are applied to them in turn.

    The items are a list, or else a dataset that loads them in a way of its own.
    """
    if isinstance(source, torch.utils.data.DataLoader | GuardedDataset):
        return take_apart(source.dataset)
    if isinstance(source, torch.utils.data.IterableDataset) or not _has_items(source):
        raise ArgumentTypeError(
            "scan_dataset takes a path, a list of paths or of dictionaries, or a dataset with a length and an index, "
            f"got {type(source).__name__}." + " Pass transforms as transform=." * callable(source)
        )
    if isinstance(source, torch.utils.data.Subset):
        items, transforms = take_apart(source.dataset)
        if isinstance(items, list):
            return [items[index] for index in source.indices], transforms
        return torch.utils.data.Subset(items, source.indices), transforms
    if isinstance(source, data.Dataset) and _loads_as_stock(source):
        items, transforms = take_apart(source.data)
        return items, [*transforms, *_own_transform(source)]
    if isinstance(source, data.NPZDictItemDataset | data.PatchWSIDataset):  # These transform last of all.
        untransformed = copy(source)
        untransformed.transform = Compose()
        return untransformed, _own_transform(source)
    return (list(source) if isinstance(source, Sequence) else source), []


def is_guarded(source: Any) -> bool:
    """Whether a `GuardedDataset` would draw again when a check of this source fails."""
    while isinstance(source, torch.utils.data.DataLoader | torch.utils.data.Subset):
        source = source.dataset
    return isinstance(source, GuardedDataset)


def _has_items(source: Any) -> bool:
    return hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, Mapping)


def _loads_as_stock(dataset: data.Dataset) -> bool:
    kind = type(dataset)
    return kind.__getitem__ is data.Dataset.__getitem__ and any(kind._transform is stock._transform for stock in _STOCK)


def _own_transform(dataset: data.Dataset) -> list[Any]:
    transform = dataset.transform
    return [] if transform is None or (type(transform) is Compose and not transform.transforms) else [transform]
