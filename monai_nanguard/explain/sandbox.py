"""The dispatch mode under which every replay runs, so that it changes no tensor and talks to no other rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.tensors.fused import HALF
from monai_nanguard.tensors.memory import bare
from monai_nanguard.tensors.nests import tensors_in


class WouldCommunicate(BaseException):
    """The replay reached a collective, in which it would wait for ever. No `except Exception` may swallow this."""


def memory_of(tensor: Tensor) -> int:
    """A number shared by all the views of one block of memory, for as long as that lives."""
    if tensor.layout != torch.strided or tensor.is_nested:
        tensor = torch_compat.sparse_values(tensor) if tensor.is_sparse else bare(tensor, stored_only=True)
    return torch_compat.storage_id(tensor.untyped_storage())


_DispatchMode: Any = torch_compat.dispatch_mode_class()


class Sandbox(_DispatchMode):
    """Copies any older tensor to the host before the replay writes to it, so that the writes can be undone."""

    def __init__(self) -> None:
        super().__init__()
        self.half_dtypes: set[torch.dtype] = set()
        self.operator_error: Exception | None = None
        self._own: set[int] = set()
        self._undo: list[tuple[torch.UntypedStorage, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise WouldCommunicate(op.name())
        with torch_compat.without_function_modes():
            places = torch_compat.written_arguments(op)
            written = list(tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places]))
            for tensor in written:
                if tensor.layout == torch.strided and memory_of(tensor) not in self._own:
                    self._own.add(memory_of(tensor))
                    storage = tensor.untyped_storage()
                    self._undo.append((storage, bytes_of(storage).to("cpu", copy=True)))
            try:
                result = self.run(op, args, kwargs, written)
            except Exception as error:
                self.operator_error = error
                raise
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

    def note_error(self, error: Exception) -> None:
        """Hears of the exception that ended the replay, while its traceback is still there."""

    def undo_writes(self) -> None:
        for storage, before in self._undo:
            if storage.nbytes() != before.nbytes:
                storage.resize_(before.nbytes)
            bytes_of(storage).copy_(before)
        self._undo.clear()
        self.operator_error = None  # Its traceback holds the step's activations.


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
