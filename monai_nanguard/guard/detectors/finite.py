"""The three detectors of finite faults as one."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from monai_nanguard.guard.detectors.collapse import Collapse, Collapses
from monai_nanguard.guard.detectors.signals import Signals
from monai_nanguard.guard.detectors.spikes import Spike, Spikes
from monai_nanguard.guard.detectors.stall import Stall, Stalls
from monai_nanguard.guard.detectors.updates import Updates
from monai_nanguard.incidents.files import FORMAT, check_format


class FiniteFaults:
    """Nominates spikes, collapses and stalls from each step's signals. It knows no tensors, and changes nothing."""

    def __init__(self) -> None:
        self.spikes, self.collapses, self.stalls = Spikes(), Collapses(), Stalls()
        self.updates = Updates()

    @property
    def calm(self) -> bool:
        """Whether nothing is under suspicion, so that the present state is worth a snapshot."""
        return self.spikes.waiting is None and not (self.collapses.loss_is_high or self.updates.first_large)

    def observe(self, signals: Signals) -> list[Spike | Collapse | Stall]:
        """Add a step that was not undone, and give what is nominated now."""
        self.updates.observe(signals, self.stalls.may_have_begun)
        found = self.spikes.observe(signals), self.collapses.observe(signals), self.stalls.observe(signals)
        return [one for one in found if one is not None]

    def state_dict(self) -> dict[str, Any]:
        """A copy, of numbers, strings, lists and dictionaries alone."""
        return {
            "format": FORMAT,
            "spikes": self.spikes.state_dict(),
            "collapses": self.collapses.state_dict(),
            "stalls": self.stalls.state_dict(),
            "updates": asdict(self.updates),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_format(state, "This guard's state of finite faults")
        self.spikes.load_state_dict(state["spikes"])
        self.collapses.load_state_dict(state["collapses"])
        self.stalls.load_state_dict(state["stalls"])
        self.updates = Updates(**state["updates"])
