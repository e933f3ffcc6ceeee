"""Forward passes that confirm a collapse or explain a stall. They are replays, and so leave no trace."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from monai_nanguard import torch_compat
from monai_nanguard.explain.exceptions import release_frames
from monai_nanguard.explain.places import Places
from monai_nanguard.explain.replay import Again, Replay
from monai_nanguard.explain.result import StepResult
from monai_nanguard.explain.sandbox import Sandbox, WouldCommunicate
from monai_nanguard.incidents.records import Origin
from monai_nanguard.patching import undoing
from monai_nanguard.tensors.nests import tensors_in
from monai_nanguard.tensors.values import all_finite


class _HasLoss(BaseException):
    """Ends a replay before its backward pass. No `except Exception` in the user's step may swallow it."""


def loss_of(
    result: StepResult, again: Again, load: Callable[[], None] = lambda: None, mode: Sandbox | None = None
) -> float | None:
    """The first loss of the step, after `load` has written other weights. `None` if the replay did not get there."""
    losses: list[float] = []

    def stop(loss: Any) -> None:
        losses.extend(float(tensor.detach().sum()) for tensor in tensors_in(loss))
        raise _HasLoss

    def scale(call: Callable[..., Any], scaler: Any, outputs: Any) -> None:
        stop(outputs)

    def run(batch: Any) -> Any:
        load()
        with undoing() as undo:
            torch_compat.intercept(undo, torch.autograd, "backward", lambda call, *args, **kwargs: stop(args[:1]))
            for kind in torch_compat.with_own_method(GradScaler, "scale"):
                torch_compat.intercept(undo, kind, "scale", scale)
            return again.run(batch)

    # A replay that fails, as for want of memory, confirms nothing and must not end a run.
    with suppress(Exception, WouldCommunicate):
        try:
            Replay(result, replace(again, run=run))(result.batch, nullcontext(), mode or Sandbox())
        except _HasLoss as signal:
            release_frames(signal)
    return losses[0] if losses and math.isfinite(losses[0]) else None


class _Overflows(Sandbox):
    """Notes the first operator that made float16 overflow from ordinary values, though the loss came out finite."""

    def __init__(self, places: Places) -> None:
        super().__init__()
        self._places = places
        self.origin: Origin | None = None

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if self.origin or op.is_view or written or "empty" in name or "attention" in name:
            return result
        inputs = list(tensors_in([*args, *kwargs.values()]))
        is_mask = any(isinstance(value, float) and not math.isfinite(value) for value in args)
        halves = [tensor for tensor in tensors_in(result) if tensor.dtype == torch.float16]
        if inputs and not is_mask and not all(map(all_finite, halves)) and all(map(all_finite, inputs)):
            self.origin = Origin("forward", name, *self._places.current())
        return result


def hidden_overflow(result: StepResult, again: Again) -> Origin | None:
    """Where float16 overflows in a step whose loss is finite, as in the denominator of a Dice loss."""
    mode = _Overflows(Places(result.start.parts.networks))
    loss_of(result, again, mode=mode)
    return mode.origin
