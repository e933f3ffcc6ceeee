"""The private state of torch's `GradScaler`. Its public `state_dict` would wait for the device on every step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from monai_nanguard.patching import patched


def current_scale(scaler: Any) -> Tensor | None:
    """The loss scale on its device, or `None` before the scaler's first use."""
    return scaler._scale


class ScalerState:
    """A scaler's scale and its progress towards the next growth."""

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler
        unused = scaler._scale is None
        self._saved = None if unused else (scaler._scale.clone(), scaler._growth_tracker.clone())
        self._initial = scaler._init_scale, scaler._init_growth_tracker

    def restore(self) -> None:
        scaler = self._scaler
        if scaler._scale is not None:
            scale, tracker = self._saved or self._initial
            scaler._scale.fill_(scale)
            scaler._growth_tracker.fill_(tracker)


def forget_step(scaler: Any) -> None:
    """Let the scaler start afresh after a step that never reached `update()`."""
    scaler._per_optimizer_states.clear()


@contextmanager
def step_set_aside(scaler: Any) -> Iterator[None]:
    """Let a replay use the scaler, whatever stage of a step it is in."""
    with patched(scaler, "_per_optimizer_states", defaultdict(scaler._per_optimizer_states.default_factory)):
        yield
