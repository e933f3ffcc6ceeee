"""Reading a tensor or NumPy array in the order of its memory, without copying it and without importing torch."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

# A block and its masks stay in the processor's cache, so a second look at one costs no second read.
BLOCK = 1 << 17

_TORCH_FLOATS = frozenset(f"torch.{name}" for name in ("float16", "bfloat16", "float32", "float64"))
_NUMPY_HAS = frozenset(f"torch.{name}" for name in ("float16", "float32", "float64", "complex64", "complex128"))


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor. None can exist before someone has imported torch."""
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and isinstance(value, tensor_class)


def is_array(value: object) -> bool:
    """Whether this is a tensor, or a NumPy array or scalar that holds numbers."""
    return value.dtype.kind in "biufcV" if isinstance(value, np.ndarray | np.generic) else is_tensor(value)


def size(array: Any) -> int:
    """The number of elements."""
    return math.prod(np.shape(array))


def can_be_non_finite(array: Any) -> bool:
    """Whether the dtype has a NaN: it is floating-point or complex."""
    if is_tensor(array):
        dtype = array.dtype
        return bool(dtype.is_floating_point or dtype.is_complex)
    return np.asarray(array).dtype.kind in "fc"


def has_torch_kernels(array: Any) -> bool:
    """Whether this is a tensor of one of the four float types that torch reduces on every device."""
    return is_tensor(array) and str(array.dtype) in _TORCH_FLOATS


def bare(array: Any, *, stored_only: bool = False) -> Any:
    """The values as an `ndarray` or a strided `torch.Tensor` with no metadata or graph. Dense memory is shared.

    Args:
        array: A tensor of any subclass and layout, a NumPy array or a number.
        stored_only: Of a sparse tensor, leave the implicit zeros out.
    """
    if not is_tensor(array):
        array = np.asarray(array)
        if array.dtype.names:  # NIfTI's RGB voxels are records.
            return np.stack([array[name] for name in array.dtype.names], axis=-1)
        return array
    torch = sys.modules["torch"]
    if type(array) is torch.Tensor:
        tensor = array.detach()
    else:
        from monai_nanguard.torch_compat import without_subclasses  # Here, since it imports torch.

        with without_subclasses():
            tensor = array.detach()
    if type(tensor) is not torch.Tensor and hasattr(tensor, "to_local"):  # A distributed tensor: this rank's shard.
        tensor = tensor.to_local()
    if tensor.is_meta:
        return np.empty(0)
    if tensor.is_nested:
        return torch.cat([part.reshape(-1) for part in tensor.unbind()])
    if tensor.layout is not torch.strided:
        if not stored_only or tensor.is_mkldnn:
            return tensor.to_dense()
        return tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return tensor.dequantize() if tensor.is_quantized else tensor


def numpy_can_view(array: Any) -> bool:
    """Whether `to_numpy` shares the memory of this `bare` array."""
    if isinstance(array, np.ndarray):
        return True
    return array.is_cpu and (str(array.dtype) in _NUMPY_HAS or not can_be_non_finite(array))


def to_numpy(array: Any) -> np.ndarray:
    """A `bare` array in NumPy. It is a view, unless it is on another device or of a type that NumPy lacks."""
    if isinstance(array, np.ndarray):
        return array
    if can_be_non_finite(array) and str(array.dtype) not in _NUMPY_HAS:
        array = array.cfloat() if array.is_complex() else array.float()
    return array.numpy(force=True)


def memory_order(array: Any) -> list[int]:
    """The axes of a `bare` array, from the slowest in memory to the fastest."""
    strides = array.strides if isinstance(array, np.ndarray) else array.stride()
    return sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))


def in_memory_order(array: Any) -> Any:
    """A view of a `bare` array whose last axis is the fastest in memory. It is flat if there are no gaps."""
    if isinstance(array, np.ndarray):
        if not array.flags.c_contiguous:
            array = array.transpose(memory_order(array))
        return array.reshape(-1) if array.flags.c_contiguous else array
    if not array.is_contiguous():
        array = array.permute(memory_order(array))
    return array.view(-1) if array.is_contiguous() else array


def slabs(array: Any, limit: int = BLOCK) -> Iterator[Any]:
    """Views that cover an `in_memory_order` array once, each of at most `limit` elements and none empty."""
    total = size(array)
    if total <= limit:
        if total:
            yield array
    elif (row := total // len(array)) > limit:
        for index in range(len(array)):
            yield from slabs(array[index], limit)
    else:
        for start in range(0, len(array), limit // row):
            yield array[start : start + limit // row]


def blocks(array: Any) -> Iterator[np.ndarray]:
    """The elements of a `bare` array as small NumPy arrays, in no particular shape or order."""
    if is_tensor(array) and not array.is_cpu:
        array = array.cpu()  # One transfer, not one for each block.
    for slab in slabs(in_memory_order(array)):
        yield to_numpy(slab)
