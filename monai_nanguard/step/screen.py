"""Keeps NaN from the calls that would end a script or its use of a GPU, in a step and in its replays."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from monai_nanguard import hooks, torch_compat
from monai_nanguard.patching import Undo, run_all
from monai_nanguard.step.exceptions import in_short, must_propagate
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.memory import bare
from monai_nanguard.tensors.nests import map_leaves, tensor_leaves
from monai_nanguard.tensors.values import all_finite

# On CUDA these assert on the device if a probability is NaN, or if an index is a NaN that was cast to an integer.
PROBABILITY_KERNELS = dict.fromkeys(("multinomial", "bernoulli", "poisson"), torch)  # Each with its module.
PROBABILITY_KERNELS["binary_cross_entropy"] = torch_compat.loss_kernels()
_TAKE_INDICES = {"one_hot", "scatter", "scatter_add", "scatter_reduce", "gather", "nll_loss", "cross_entropy"}
_TAKE_INDICES |= {"embedding", "index_select", "index_add", "index_put", "take", "take_along_dim", "getitem", "setitem"}
_INDEX_TYPES = (torch.int32, torch.int64)
_NO_INDEX = 2**31 - 1

#: Makes the step bad for this symptom, so that it can go on with valid values. Returns False if it must raise instead.
Spoil = Callable[[Symptom], bool]


class Screen(TorchFunctionMode):
    """Notes whether a step calls a GPU kernel that asserts on NaN and, if `refuses` is set, keeps NaN from the kernel.

    Args:
        spoil: For a loop with no step function, which an exception would end. Such a kernel then gets valid values,
            and so does any other function of torch after it has raised for NaN.
    """

    def __init__(self, refuses: bool, spoil: Spoil | None = None) -> None:
        super().__init__()
        self.refuses, self._spoil = refuses, spoil
        self.saw_kernel = False
        self._undo: list[Undo] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called = "" if torch.compiler.is_compiling() else getattr(func, "__name__", "")
        if (name := called.strip("_")) in PROBABILITY_KERNELS or name in _TAKE_INDICES:
            unread = args[:1] if called == "bernoulli_" else ()  # It may be fresh memory, which holds anything.
            args, kwargs = self._screened(name, (args[len(unread) :], kwargs))
            args = (*unread, *args)
        if self.refuses and self._spoil and called not in ("", "backward", "grad"):  # A backward pass runs only once.
            return surviving(self._spoil, func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def __enter__(self) -> Screen:
        if self.refuses:  # The compiler would build a second graph for this mode, and would leave the checks out of it.
            eager = hooks.without_compiler()
            eager.__enter__()
            self._undo.append(partial(eager.__exit__, None, None, None))
        if self.refuses and self._spoil:
            torch_compat.let_distributions_take_nan(self._undo)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        torch_compat.remove_function_mode(self)
        run_all(self._undo)

    @torch_compat.never_compiled
    def _screened(self, name: str, arguments: Any) -> Any:
        def screen(_: object, tensor: Any) -> Any:
            if not isinstance(tensor, Tensor) or tensor.is_cpu or not tensor.numel():
                return tensor
            if not (tensor.dtype in _INDEX_TYPES or name in PROBABILITY_KERNELS):
                return tensor
            self.saw_kernel = True
            if not self.refuses or _is_valid(tensor):
                return tensor
            if not (self._spoil and self._spoil(Symptom(Kind.KERNEL, detail=name))):
                raise FloatingPointError(f"NaN or Inf was about to reach {name}, which asserts on a GPU")
            return _made_valid(tensor)

        return map_leaves(arguments, screen)


def _is_valid(tensor: Tensor) -> bool:
    """Whether a tensor holds no NaN or Inf, and no integer that was cast from one."""
    if tensor.dtype not in _INDEX_TYPES or not tensor.numel():
        return all_finite(tensor)
    return int(bare(tensor).min()) > -_NO_INDEX and int(bare(tensor).max()) < _NO_INDEX


def _made_valid(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.dtype in _INDEX_TYPES else tensor.nan_to_num(0.5, 0.5, 0.5)


@torch_compat.skip_frame_in_compile
def surviving(spoil: Spoil, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `call(*args, **kwargs)`. If it raises, and does not once its NaN are replaced, that spoils the step."""
    try:
        return call(*args, **kwargs)
    except Exception as error:
        with suppress(Exception):  # Then NaN was not the reason, and the first error stands.
            bad = {id(one) for one in tensor_leaves((args, kwargs)) if not _is_valid(one)}
            if bad and not must_propagate(error):
                traceback.clear_frames(error.__traceback__)  # The second call needs the memory of these activations.
                args, kwargs = map_leaves((args, kwargs), lambda _, one: _made_valid(one) if id(one) in bad else one)
                output = call(*args, **kwargs)
                if spoil(Symptom(Kind.EXCEPTION, detail=in_short(error))):
                    return output
        raise


def screened_kernel(
    name: str,
    note: Callable[[str, Tensor], None],
    spoil: Spoil | None,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call one of `PROBABILITY_KERNELS`, and keep from it the NaN that a network has made.

    This never waits for the device. The kernel gets finite values, and `note` gets its name and a flag on the
    device, which says whether any was replaced. On the CPU it raises, which a step with `spoil` survives.
    """

    def screen(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or tensor.is_cpu or not tensor.is_floating_point():
            return tensor
        with torch_compat.without_subclasses():
            note(name, ~tensor.detach().isfinite().all())
        return _made_valid(tensor)

    if torch_compat.is_being_traced():
        return call(*args, **kwargs)
    return (partial(surviving, spoil, call) if spoil else call)(*map(screen, args[:2]), *args[2:], **kwargs)
