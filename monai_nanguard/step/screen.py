"""Keeps NaN from the kernels that would end the process's use of a GPU, in a step and in its replays."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monai_nanguard import hooks, torch_compat
from monai_nanguard.patching import Undo
from monai_nanguard.tensors.memory import bare
from monai_nanguard.tensors.nests import map_leaves
from monai_nanguard.tensors.values import all_finite

# On CUDA these assert on the device if a probability is NaN, or if an index is a NaN that was cast to an integer.
_TAKE_PROBABILITIES = {"binary_cross_entropy", "multinomial", "bernoulli", "poisson"}
_TAKE_INDICES = {"one_hot", "scatter", "scatter_add", "scatter_reduce", "gather", "nll_loss", "cross_entropy"}
_TAKE_INDICES |= {"embedding", "index_select", "index_add", "index_put", "take", "take_along_dim", "getitem", "setitem"}
_NO_INDEX = 2**31 - 1


class Screen(TorchFunctionMode):
    """Notes whether a step calls a GPU kernel that asserts on NaN and, if `refuses` is set, keeps NaN from the kernel.

    Args:
        instead_of_raising: Is told the kernel's name, and the kernel then gets valid values. This is for a loop with
            no step function, whose step must then be undone.
    """

    def __init__(self, refuses: bool, instead_of_raising: Callable[[str], None] | None = None) -> None:
        super().__init__()
        self._refuses, self._instead_of_raising = refuses, instead_of_raising
        self.saw_kernel = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called = "" if torch.compiler.is_compiling() else getattr(func, "__name__", "")
        if (name := called.strip("_")) in _TAKE_PROBABILITIES or name in _TAKE_INDICES:
            unread = args[:1] if called == "bernoulli_" else ()  # It may be fresh memory, which holds anything.
            args, kwargs = self._screened(name, (args[len(unread) :], kwargs))
            args = (*unread, *args)
        return func(*args, **(kwargs or {}))

    def __enter__(self) -> Screen:
        # The compiler would build a second graph for this mode, and would leave the checks out of it.
        self._eager = hooks.without_compiler() if self._refuses else nullcontext()
        self._eager.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        torch_compat.remove_function_mode(self)
        self._eager.__exit__(None, None, None)

    @torch_compat.never_compiled
    def _screened(self, name: str, arguments: Any) -> Any:
        def screen(_: object, tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or tensor.is_cpu or not tensor.numel():
                return tensor
            is_index = tensor.dtype in (torch.int32, torch.int64)
            if not (is_index or name in _TAKE_PROBABILITIES):
                return tensor
            self.saw_kernel = True
            if not self._refuses or (_is_index(bare(tensor)) if is_index else all_finite(tensor)):
                return tensor
            if self._instead_of_raising is None:
                raise FloatingPointError(f"NaN or Inf was about to reach {name}, which asserts on a GPU")
            self._instead_of_raising(name)
            return torch.zeros_like(tensor) if is_index else tensor.nan_to_num(0.5, 0.5, 0.5)

        return map_leaves(arguments, screen)


def _is_index(tensor: Tensor) -> bool:
    return int(tensor.min()) > -_NO_INDEX and int(tensor.max()) < _NO_INDEX


def screen_probabilities(undo: list[Undo], note: Callable[[str, Tensor], None]) -> None:
    """Until `undo` is run, keep the NaN that a network makes from the kernels that take probabilities.

    This never waits for the device. Such a kernel gets finite values, and `note` gets its name and a flag on the
    device, which says whether any was replaced.
    """

    def screened(name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def screen(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or tensor.is_cpu or not tensor.is_floating_point():
                return tensor
            with torch_compat.without_subclasses():
                note(name, ~tensor.detach().isfinite().all())
            return tensor.nan_to_num(0.5, 0.5, 0.5)

        if torch_compat.is_being_traced():
            return call(*args, **kwargs)
        return call(*map(screen, args[:2]), *args[2:], **kwargs)

    for name in _TAKE_PROBABILITIES:
        owner = torch_compat.loss_kernels() if name == "binary_cross_entropy" else torch
        hooks.intercept(undo, owner, name, partial(screened, name))
