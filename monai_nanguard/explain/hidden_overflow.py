"""Looks for a float16 overflow that a finite loss hides, in a replay of the forward pass."""

from __future__ import annotations

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from monai_nanguard import hooks, torch_compat
from monai_nanguard.explain.places import Places
from monai_nanguard.explain.replay import Replay, ReplayableStep
from monai_nanguard.explain.sandbox import Sandbox, WouldCommunicate
from monai_nanguard.incidents.records import Origin
from monai_nanguard.patching import undoing
from monai_nanguard.step.exceptions import release_frames
from monai_nanguard.step.result import StepResult
from monai_nanguard.tensors.nests import tensors_in
from monai_nanguard.tensors.values import all_finite


class _HasLoss(BaseException):
    """Ends a replay before its backward pass. No `except Exception` in the user's step may swallow it."""


def _end_replay(*_: Any, **__: Any) -> None:
    raise _HasLoss


class Overflows(Sandbox):
    """Notes the first operator that made float16 overflow from finite values in the forward pass."""

    def __init__(self, places: Places) -> None:
        super().__init__()
        self._places = places
        self.origin: Origin | None = None

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if (
            self.origin
            or op.is_view
            or written
            or "empty" in name
            or "attention" in name
            or torch_compat.running_node()
        ):
            return result
        inputs = list(tensors_in([*args, *kwargs.values()]))
        is_mask = any(isinstance(value, float) and not math.isfinite(value) for value in args)
        halves = [tensor for tensor in tensors_in(result) if tensor.dtype == torch.float16]
        if inputs and not is_mask and not all(map(all_finite, halves)) and all(map(all_finite, inputs)):
            self.origin = Origin("forward", name, *self._places.current())
        return result


def hidden_overflow(result: StepResult, again: ReplayableStep) -> Origin | None:
    """Where float16 overflows in a step whose loss is finite, as in the denominator of a Dice loss."""

    def forward_pass(batch: Any) -> Any:
        with undoing() as undo:
            hooks.intercept(undo, torch.autograd, "backward", _end_replay)
            for kind in hooks.with_own_method(GradScaler, "scale"):
                hooks.intercept(undo, kind, "scale", _end_replay)
            return again.run(batch)

    mode = Overflows(Places(result.start.parts.networks))
    # A replay that fails, as for want of memory, shows nothing and must not end a run.
    with suppress(Exception, WouldCommunicate):
        try:
            Replay(result, replace(again, run=forward_pass))(result.batch, nullcontext(), mode)
        except _HasLoss as signal:
            release_frames(signal)
    return mode.origin
