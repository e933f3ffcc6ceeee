"""A bad batch in a form that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from monai_nanguard.batches.batch import Batch, tensor_from
from monai_nanguard.tensors.memory import bare

_MOST_SAMPLES = 4


def batch_record(batch: Batch, at_fault: Sequence[int], iteration: int) -> dict[str, Any]:
    """The whole batch, and for the report the fields of its samples at fault, or else of its first ones."""
    shown = list(at_fault or range(batch.size))[:_MOST_SAMPLES]
    fields = [
        {"key": field.key, "sample": index, "role": field.role, "tensor": storable(values)}
        for field in batch.fields
        for index, values in enumerate(field.tensor, field.first)
        if index in shown and (field.role != "other" or values.ndim > 1)
    ]
    return {"iteration": iteration, "batch": storable(batch.nest), "names": batch.names(), "fields": fields}


def storable(value: Any) -> Any:
    """A copy on the host that holds only tensors, numbers, text, lists and dictionaries."""
    if isinstance(value, Tensor):
        # A copy, since a view would drag its whole volume into the file.
        if value.is_meta:
            return "<meta tensor>"
        return (value.detach() if value.is_sparse else bare(value)).to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic):
        tensor = tensor_from(np.array(value))
        return str(value) if tensor is None else tensor
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            storable(key) if isinstance(key, int | str) else str(key): storable(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return str(value) if isinstance(value, str | os.PathLike) else f"<{type(value).__name__}>"
