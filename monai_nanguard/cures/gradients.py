"""Zeroes non-finite gradients at the operator that makes them. One step later, a single NaN has spread to all."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from monai_nanguard import torch_compat
from monai_nanguard.patching import undoing
from monai_nanguard.tensors.fused import HALF
from monai_nanguard.tensors.nests import tensors_in

_HAS_POLE = re.compile(
    r"(Sqrt|Rsqrt|Pow|Acosh?|Asin|Atan[2h]|Log(\d+p?|it|det)?|Xlogy|Div|Reciprocal|Hypot|Angle|Erfinv|Std|Var|Norm"
    r"|Cdist|Pdist|Linalg\w+|Cholesky\w*)Backward"
)
_WHOLE_GRAPHS = ("CompiledFunctionBackward", "CheckpointFunctionBackward")


class GradientCure:
    """A handler of `torch.autograd.backward`, for one step.

    Args:
        operators: The names of the autograd nodes to cure.
        cures_any: Also cure every node that can have a singular point, and every custom `Function`. Without
            a scaler, also zero what has overflowed float16 on its way to the weights.
        scalers: The step's scalers, as far as they are known by the backward pass.

    Attributes:
        zeroed: With `cures_any`, a flag on the device for each gradient, which says whether values were zeroed.
    """

    def __init__(self, operators: Collection[str], cures_any: bool, scalers: Collection[Any]) -> None:
        self._operators, self._cures_any, self._scalers = operators, cures_any, scalers
        self._losses: list[Tensor] = []
        self.zeroed: list[Tensor] = []

    @torch_compat.never_compiled
    def __call__(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        roots = list(tensors_in(args[:1] or kwargs.get("tensors")))
        with undoing() as undo:
            if not self._losses:  # Activation checkpointing runs a backward pass of its own.
                self._losses += roots
                undo.append(self._losses.clear)
            has_casts = self._cures_any and not any(scaler.is_enabled() for scaler in self._scalers)
            for node in graph_of(roots):
                if self._is_cured(node):
                    undo.append(node.register_hook(partial(self._zero, node)).remove)
                elif has_casts and _casts_weight(node):
                    undo.append(node.register_hook(self._zero_overflow).remove)
            backward(*args, **kwargs)

    def _is_cured(self, node: Any) -> bool:
        name = node.name()
        if name in self._operators or not self._cures_any:
            return name in self._operators
        return name not in _WHOLE_GRAPHS if isinstance(node, BackwardCFunction) else bool(_HAS_POLE.match(name))

    def _zero(self, node: Any, outgoing: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
        """Leave the values alone unless the loss and all that the node was given are finite. This reads no device."""
        with torch_compat.without_subclasses():
            given = [_is_finite(tensor) for tensor in (*self._losses, *incoming) if _is_dense(tensor)]
            cured = list(outgoing)
            for place, at_poles in enumerate(_poles(node, outgoing, incoming)):
                if _is_dense(gradient := outgoing[place]):
                    is_own = reduce(torch.logical_and, (flag.to(gradient.device) for flag in given))
                    wanted = is_own if at_poles is None else is_own & at_poles
                    cured[place] = torch.where(wanted, gradient.nan_to_num(0.0, 0.0, 0.0), gradient)
                    if self._cures_any:
                        self.zeroed.append(_is_finite(cured[place]) & ~_is_finite(gradient))
        return tuple(cured)

    def _zero_overflow(self, outgoing: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...] | None:
        (gradient,) = outgoing
        if not (_is_dense(gradient) and incoming[0].dtype == torch.float16):
            return None
        with torch_compat.without_subclasses():
            wanted = reduce(torch.logical_and, (_is_finite(loss).to(gradient.device) for loss in self._losses))
            self.zeroed.append(wanted & ~_is_finite(gradient))
            return (torch.where(wanted, gradient.nan_to_num(0.0, 0.0, 0.0), gradient),)


def _casts_weight(node: Any) -> bool:
    return node.name().startswith("ToCopyBackward") and hasattr(node.next_functions[0][0], "variable")


def _poles(node: Any, outgoing: Sequence[Any], incoming: Sequence[Any]) -> list[Tensor | None]:
    """For each float16 gradient, where the derivative itself is not finite. `None` stands for everywhere.

    Elsewhere an Inf comes from too high a loss scale, and the scaler must see it. The node is linear in what it is
    given, so for zeros it returns zeros, except at its poles.
    """
    if any(_is_dense(gradient) and gradient.dtype == torch.float16 for gradient in outgoing):
        zeros = [None if gradient is None else torch.zeros_like(gradient) for gradient in incoming]
        with suppress(RuntimeError), torch.no_grad():  # Activation checkpointing hands out a saved tensor only once.
            found = node.apply(*zeros) if isinstance(node, BackwardCFunction) else node(*zeros)
            found = found if isinstance(found, tuple) else (found,)
            if len(found) == len(outgoing):
                pairs = zip(found, outgoing, strict=True)
                return [a.isnan() if _is_dense(a) and _is_dense(b) and a.shape == b.shape else None for a, b in pairs]
    return [None] * len(outgoing)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_finite(tensor: Tensor) -> Tensor:
    return tensor.detach().sum(dtype=torch.float32 if tensor.dtype in HALF else None).isfinite()


def graph_of(loss: Any) -> Iterator[Any]:
    """The autograd nodes that a backward pass runs, the nearest first."""
    nodes = list(dict.fromkeys(tensor.grad_fn for tensor in tensors_in(loss) if tensor.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
