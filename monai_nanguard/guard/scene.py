"""Everything that lasts from one guarded step to the next, and how a step is begun and undone."""

from __future__ import annotations

from typing import Any

from monai_nanguard.explain.batch import Field
from monai_nanguard.explain.random_state import RandomState
from monai_nanguard.explain.traits import Traits, measure
from monai_nanguard.guard.options import Options
from monai_nanguard.guard.parts import Parts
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
    """

    def __init__(self, options: Options, parts: Parts, ranks: Ranks) -> None:
        self.options, self.parts, self.ranks = options, parts, ranks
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

    def undo_step(self, raised: bool) -> None:
        self.before.restore()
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
            if self.parts.training and non_finite(p.grad for p in self.parts.weights if p.grad is not None):
                self.parts.clear_gradients()
        except RuntimeError:  # The device may be what failed, and the first exception is the one to report.
            pass

    def note_good_batch(self, traits: Traits) -> None:
        """Learn which parts of a batch hold NaN on purpose, as labels that use it for "ignore" do."""
        self._benign.update(field.key for field in traits.non_finite if field.role != "input")

    def bad_fields(self, batch: Any, traits: Traits | None = None) -> list[Field]:
        return [field for field in (traits or measure(batch)).non_finite if field.key not in self._benign]
