"""What a run remembers for noticing finite faults."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from monai_nanguard.finite.detectors import Detectors
from monai_nanguard.finite.outliers import Outliers


@dataclass
class Memory:
    """It holds no tensor and no file's name, so it can go into a checkpoint.

    Attributes:
        step: The latest step. It counts on when a resumed loop numbers its iterations from 1 again.
        skipped: How many steps were skipped as spikes.
        lr: The highest learning rate of the latest update.
    """

    detectors: Detectors = field(default_factory=Detectors)
    outliers: Outliers = field(default_factory=Outliers)
    step: int = 0
    skipped: int = 0
    lr: float | None = None

    def state_dict(self) -> dict[str, Any]:
        numbers = {"step": self.step, "skipped": self.skipped, "lr": self.lr}
        return {**numbers, "detectors": self.detectors.state_dict(), "ranges": deepcopy(self.outliers.widest)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Memory:
        memory = cls(step=state["step"], skipped=state["skipped"], lr=state["lr"])
        memory.detectors.load_state_dict(state["detectors"])
        memory.outliers.widest = deepcopy(state["ranges"])
        return memory
