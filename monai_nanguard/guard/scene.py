"""Everything that lasts from one guarded step to the next, and how a step is begun and undone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from monai_nanguard.explain.batch import Field
from monai_nanguard.explain.random_state import RandomState
from monai_nanguard.explain.traits import Traits, measure
from monai_nanguard.guard.discovery import Found
from monai_nanguard.guard.options import Options
from monai_nanguard.guard.parts import Parts, gradients_of, parameters_of
from monai_nanguard.guard.ranks import Ranks
from monai_nanguard.guard.scaling import forget_step
from monai_nanguard.guard.state_copy import StateCopy
from monai_nanguard.guard.windows import Windows
from monai_nanguard.tensors.fused import non_finite


class Scene:
    """The setting of a run's steps.

    Attributes:
        before: The buffers and loss scales as the current step found them.
        random: The random state as it found it, if steps are explained.
        is_outdated: Whether the step has turned to other networks, so that the next one needs a new scene.
    """

    def __init__(self, options: Options, parts: Parts, ranks: Ranks, search: Callable[[], Found] = Found) -> None:
        self.options, self.parts, self.ranks, self._search = options, parts, ranks, search
        self.is_outdated = False
        self._searches_left = 3  # A step may make optimizers of its own all the time, as for adversarial noise.
        self.windows = Windows(parts)
        self.before = StateCopy(parts)
        self.random: RandomState | None = None
        self._window_start = StateCopy(parts)
        self._benign: set[str] = set()

    def begin_step(self) -> None:
        self.parts.refresh()
        self.windows.begin_step()
        if self.windows.position == 1:  # The last step opened a window, and its copy is the window's.
            self.before, self._window_start = self._window_start, self.before
        self.before.save()
        if self.options.explain:
            self.random = RandomState(self.parts.devices, self.parts.generators)

    def adopt(self, optimizer: Optimizer, busy: Sequence[Optimizer]) -> bool:
        """Guard an unknown optimizer, if it trains a guarded network or is the one that the step's code now names."""
        if not self.parts.are_stepped_by(optimizer):
            if self.options.optimizers or not self._searches_left:
                return False
            self._searches_left -= 1
            if optimizer not in self._search().optimizers:
                return False
            self.is_outdated = True
        self.parts.adopt(optimizer, busy)
        return True

    def clear_overflow(self, unreached: Sequence[Optimizer], hide: bool) -> None:
        """Zero the gradients of a routine overflow. Those that the scaler has yet to see only if they are to `hide`."""
        parts = self.parts
        spoiled = {id(gradient) for gradient in non_finite(gradients_of(parts.with_gradients()))}
        waiting = [o for o in unreached if any(id(gradient) in spoiled for gradient in gradients_of(parameters_of(o)))]
        if not hide:
            spoiled -= {id(gradient) for optimizer in waiting for gradient in gradients_of(parameters_of(optimizer))}
        with torch.no_grad():
            for gradient in gradients_of(parts.with_gradients()) if parts.optimizers else ():
                if id(gradient) in spoiled:
                    gradient.zero_()  # Not None, so that the next step finds what it would without a guard.
        if hide:
            self.windows.hide_overflow(waiting)

    def undo_step(self, raised: bool, keep_scale: bool = False) -> None:
        self.before.restore(scalers=not keep_scale)
        if self.parts.training:
            self.parts.clear_gradients()
        for scaler in self.parts.scalers if raised else ():
            forget_step(scaler)

    def undo_window(self) -> None:
        """Take back what the good micro-batches of a dropped window did to the buffers."""
        if self.windows.position:
            self._window_start.restore()

    def tidy_up(self) -> None:
        """Before a foreign exception passes through handlers that may save a checkpoint."""
        try:
            if self.parts.bad_buffers():
                self.before.restore()
            if self.parts.training and non_finite(gradients_of(self.parts.weights)):
                self.parts.clear_gradients()
        except RuntimeError:  # The device may be what failed, and the first exception is the one to report.
            pass

    def note_good_batch(self, traits: Traits) -> None:
        """Learn which parts of a batch hold NaN on purpose, as labels that use it for "ignore" do."""
        self._benign.update(field.key for field in traits.non_finite if field.role != "input")

    def bad_fields(self, batch: Any, traits: Traits | None = None) -> list[Field]:
        return [field for field in (traits or measure(batch)).non_finite if field.key not in self._benign]
