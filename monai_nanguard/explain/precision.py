"""Seeing which precision a replay asks for, and making it use float32 instead."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monai_nanguard.patching import patched
from monai_nanguard.tensors.fused import HALF
from monai_nanguard.tensors.nests import map_leaves

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def open_autocasts() -> set[str]:
    """The autocast regions that are open here, such as `"cuda float16"`."""
    return {
        f"{device} {str(torch.get_autocast_dtype(device)).removeprefix('torch.')}"
        for device in _DEVICE_TYPES
        if torch.is_autocast_enabled(device)
    }


@contextmanager
def noting_autocast(seen: set[str]) -> Iterator[None]:
    """Add to `seen` each autocast region that is opened inside."""
    enter = torch.autocast.__enter__

    def note(region: torch.autocast) -> Any:
        entered = enter(region)
        seen.update(open_autocasts())
        return entered

    with patched(torch.autocast, "__enter__", note):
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


def widened(batch: Any) -> Any:
    """The batch with its half-precision tensors in float32."""
    return map_leaves(batch, lambda _, leaf: leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in HALF else leaf)


@contextmanager
def in_float32(networks: Sequence[nn.Module]) -> Iterator[None]:
    """Switch off every autocast region and cast to half, and stand float32 copies in for half-precision weights."""
    enter = torch.autocast.__enter__

    def enter_disabled(region: torch.autocast) -> Any:
        with patched(region, "_enabled", False):
            return enter(region)

    with ExitStack() as stack:
        copies: dict[int, Tensor] = {}
        for module in (module for network in networks for module in network.modules()):
            for slots in (module._parameters, module._buffers):
                for name, tensor in list(slots.items()):
                    if tensor is not None and tensor.dtype in HALF:
                        wide = tensor.detach().float()
                        wide = nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide
                        stack.callback(slots.__setitem__, name, tensor)  # type: ignore[arg-type]
                        slots[name] = copies.setdefault(id(tensor), wide)  # type: ignore[assignment]
        for device in _DEVICE_TYPES:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(patched(torch.autocast, "__enter__", enter_disabled))
        stack.enter_context(_NoHalfCasts())
        yield
