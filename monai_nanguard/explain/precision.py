"""Seeing which precision some code asks for, and making it use float32 instead."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monai_nanguard import hooks, torch_compat
from monai_nanguard.patching import undoing
from monai_nanguard.tensors.fused import HALF
from monai_nanguard.tensors.nests import map_leaves, tensor_leaves
from monai_nanguard.torch_compat import open_autocasts


@contextmanager
def noting_autocast(seen: set[str]) -> Iterator[None]:
    """Add to `seen` each autocast region that is open now, or is opened inside."""

    def note() -> None:
        seen.update(f"{kind} {str(dtype).removeprefix('torch.')}" for kind, dtype in open_autocasts().items())

    def enter_and_note(enter: Callable[..., Any], region: torch.autocast) -> Any:
        entered = enter(region)
        note()
        return entered

    note()
    with undoing() as undo:
        hooks.intercept(undo, torch.autocast, "__enter__", enter_and_note)
        yield


class _NoHalfCasts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        if func is not Tensor.view:  # There a dtype reinterprets bytes.
            args = tuple(map(_widen_dtype, args))
        return func(*args, **{key: _widen_dtype(value) for key, value in (kwargs or {}).items()})


def _widen_dtype(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value


def widened(nest: Any) -> Any:
    """The nest with its half-precision tensors in float32. It is the same object if it has none."""
    if not any(tensor.dtype in HALF for tensor in tensor_leaves(nest)):
        return nest
    return map_leaves(nest, lambda _, leaf: leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in HALF else leaf)


def has_half_weights(networks: Sequence[nn.Module], only_trained: bool = False) -> bool:
    """With `only_trained`, whether a step can write to them. A float32 copy cannot stand in for such a tensor."""
    for module in (module for network in networks for module in network.modules()):
        weights = [weight for weight in module.parameters(False) if weight.requires_grad or not only_trained]
        buffers = module.buffers(False) if only_trained and module.training else ()
        if any(tensor.dtype in HALF for tensor in (*weights, *buffers)):
            return True
    return False


@contextmanager
def in_float32(networks: Sequence[nn.Module]) -> Iterator[None]:
    """Switch off every autocast region and cast to half, and stand float32 copies in for half-precision weights."""

    thread = threading.get_ident()

    def enter_disabled(enter: Callable[..., Any], region: torch.autocast) -> Any:
        with undoing() as restore:
            # On a GPU, a checkpointed function is computed again on autograd's own thread.
            if threading.get_ident() == thread or torch_compat.running_node():
                torch_compat.switch_off_autocast(restore, region)
            return enter(region)

    with undoing() as undo, ExitStack() as stack:
        copies: dict[int, Tensor] = {}
        for module in (module for network in networks for module in network.modules()):
            for slots in (torch_compat.parameter_table(module), torch_compat.buffer_table(module)):
                for name, tensor in list(slots.items()):
                    if tensor is not None and tensor.dtype in HALF:
                        wide = tensor.detach().float()
                        wide = nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide
                        undo.append(partial(slots.__setitem__, name, tensor))
                        slots[name] = copies.setdefault(id(tensor), wide)
        for kind in open_autocasts():
            stack.enter_context(torch.autocast(kind, enabled=False))
        hooks.intercept(undo, torch.autocast, "__enter__", enter_disabled, on_all_threads=True)
        stack.enter_context(_NoHalfCasts())
        yield
