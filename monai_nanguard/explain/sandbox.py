"""The dispatch mode under which every replay runs, so that it changes no tensor and talks to no other rank."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from monai_nanguard.tensors.fused import HALF, stored_values


class WouldCommunicate(BaseException):
    """The replay reached a collective, in which it would wait for ever. No `except Exception` may swallow this."""


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors among an operator's arguments or results."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def memory_of(tensor: Tensor) -> int:
    """A number shared by all the views of one block of memory, for as long as that lives."""
    return (tensor._values() if tensor.is_sparse else stored_values(tensor)).untyped_storage()._cdata


@cache
def _written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(op._schema.arguments)
    return tuple((index, arg.name) for index, arg in arguments if arg.alias_info and arg.alias_info.is_write)


class Sandbox(TorchDispatchMode):
    """Copies any older tensor before the replay writes to it, and undoes the writes on exit."""

    def __init__(self) -> None:
        super().__init__()
        self.half_dtypes: set[torch.dtype] = set()
        self._own: set[int] = set()
        self._undo: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise WouldCommunicate(op.name())
        with torch._C.DisableTorchFunction():
            places = _written_arguments(op)
            written = list(tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places]))
            for tensor in written:
                if tensor.layout == torch.strided and memory_of(tensor) not in self._own:
                    self._own.add(memory_of(tensor))
                    self._undo.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
            result = self.run(op, args, kwargs, written)
            if not op.is_view and not written:
                inputs = {memory_of(tensor) for tensor in tensors_in(args) if tensor.layout == torch.strided}
                for tensor in tensors_in(result):
                    if tensor.dtype in HALF:
                        self.half_dtypes.add(tensor.dtype)
                    # Under inference mode, operators such as `to` may hand their argument back.
                    if tensor.layout == torch.strided and memory_of(tensor) not in inputs:
                        self._own.add(memory_of(tensor))
            return result

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        """Run one operator, which changes the tensors `written` in place."""
        return op(*args, **kwargs)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for storage, before in self._undo:
            if storage.nbytes() != before.nbytes():
                storage.resize_(before.nbytes())
            storage.copy_(before)
        self._undo.clear()
