"""Notices one step whose gradient, loss, update or running variance lies far outside all that the run has seen."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from monai_nanguard.guard.detectors.envelope import FIRST_VALUES, Envelope
from monai_nanguard.guard.detectors.signals import Signals
from monai_nanguard.guard.detectors.updates import LARGE_UPDATE
from monai_nanguard.tensors.fused import LARGEST_NORM

Quantity = Literal["gradient", "loss", "update", "variance"]

_FAR = 15  # Times the recent envelope. A rare lesion has reached 13.
# Times the run's peak, or times 1 if that is more. Cross entropy, Dice loss and their gradients can be near 1 on any
# hard batch, even if the run has so far seen only empty ones, and a class weight multiplies that.
_SURE = 1000
_SURE_LOSS = _SURE**2  # A squared error grows with the square of an outlying target.
_LEAST_UPDATE_PEAK = 0.1  # When a warm-up ends in one jump, the first true update of small weights can be large.
_VARIANCE_JUMP = 20  # With the usual momentum of 0.1, that takes a batch of 200 times the variance.
_SURE_VARIANCE_JUMP = 1e4  # A hot lesion or a second site can give less.
_LEAST_VARIANCE = 0.01  # Blank patches let a variance decay to nothing.
_WAIT = 4  # Later values that tell a spike from a new level.
_LONGEST_WAIT = 40  # Steps, in case that quantity is not measured again.


@dataclass(frozen=True)
class Spike:
    """One value far outside its envelope.

    Attributes:
        step: The step that had it.
        quantity: What moved.
        name: The optimizer of a gradient or a later update, or the buffer of a variance, else empty.
        usual: The envelope: the largest size that it had lately.
        value: What it was in this step.
        sure: Whether the numbers alone show a fault. If not, a rare finding or a new loss term could give the same
            ones, and it takes other evidence, such as a sample whose values stand out.
    """

    step: int
    quantity: Quantity
    name: str
    usual: float
    value: float
    sure: bool

    def __str__(self) -> str:
        subject = {
            "gradient": "the gradient norm",
            "loss": "the loss",
            "update": "the update, as a share of the weights,",
            "variance": f"the norm of '{self.name}'",
        }[self.quantity]
        return f"{subject} jumped from a size of at most {self.usual:.3g} to {self.value:.3g}"


class Spikes:
    """Keeps an envelope of each quantity, and compares each step with it."""

    def __init__(self) -> None:
        self._envelopes: defaultdict[tuple[Quantity, str], Envelope] = defaultdict(Envelope)
        self._variances: dict[str, float] = {}
        self._first_variances: dict[str, tuple[int, float]] = {}
        self._waiting: Spike | None = None
        self._later: list[float] = []
        self._quiet_until = 0

    @property
    def waiting(self) -> Spike | None:
        """The spike that `observe` has seen and not yet reported."""
        return self._waiting

    def suspect(self, signals: Signals) -> Spike | None:
        """The clearest spike in what is known of a step so far, as before its update. This changes nothing."""
        return self._clearest(signals, _values(signals))

    def observe(self, signals: Signals) -> Spike | None:
        """Add a finished step. A spike is given once, a few steps late, when it is known whether the level stayed."""
        values = _values(signals)
        spike = self._clearest(signals, values)
        self._learn(signals, values)
        if self._waiting:
            return self._settle(self._waiting, signals.step, values)
        if spike is None or signals.step < self._quiet_until:
            return None
        # With a large update, a level that stays is no new loss term either.
        if spike.quantity in ("update", "variance") or (spike.sure and _is_large(signals)):
            return self._report(spike, signals.step)
        self._waiting, self._later = spike, []
        return None

    def _clearest(self, signals: Signals, values: dict[tuple[Quantity, str], float]) -> Spike | None:
        found, large_update = [], _is_large(signals)
        for (quantity, name), value in values.items():
            envelope = self._envelopes.get((quantity, name))
            if envelope is None:
                continue
            # A few values do not show what is normal, and RMSprop's first update overshoots in healthy runs.
            usual = envelope.recent or (max(envelope.first, default=0.0) if large_update else 0.0)
            far = _FAR if envelope.recent else _SURE
            if not 0 < far * usual < abs(value) or (quantity == "update" and not large_update):
                continue
            peak = max(envelope.peak, usual, _LEAST_UPDATE_PEAK if quantity == "update" else 1)
            sure = abs(value) > (_FAR if large_update else _SURE_LOSS if quantity == "loss" else _SURE) * peak
            found.append(Spike(signals.step, quantity, name, usual, value, sure))
        peaks = self._variances
        for name, value in signals.variances.items():
            # Before a variance has a peak, only one whose square overflows is known to be wrong.
            usual = peaks.get(name, 1.0 if value > LARGEST_NORM else math.inf)
            if _VARIANCE_JUMP * usual < value < math.inf:
                found.append(Spike(signals.step, "variance", name, usual, value, value > _SURE_VARIANCE_JUMP * usual))
        return max(found, key=lambda spike: (spike.sure, abs(spike.value) / spike.usual)) if found else None

    def _learn(self, signals: Signals, values: dict[tuple[Quantity, str], float]) -> None:
        for key, value in values.items():
            envelope, size = self._envelopes[key], abs(value)
            # One spike must not hide the next, while a new level is reached in a few steps.
            envelope.add(2 * envelope.recent if 0 < _FAR * envelope.recent < size else size)
        peaks = self._variances
        for name, value in signals.variances.items():
            if not peaks.get(name, -1.0) < value < math.inf:
                continue
            if name in peaks:
                peaks[name] = value
                continue
            # A variance starts at 1 whatever the data, and a frozen one at that of other data. So count its changes.
            changes, last = self._first_variances.pop(name, (0, -1.0))
            changes += value != last
            if changes < FIRST_VALUES:
                self._first_variances[name] = changes, value
            else:
                peaks[name] = max(value, _LEAST_VARIANCE)

    def _settle(self, spike: Spike, step: int, values: dict[tuple[Quantity, str], float]) -> Spike | None:
        if (value := values.get((spike.quantity, spike.name))) is not None:
            self._later.append(abs(value))
        if len(self._later) < _WAIT and step < spike.step + _LONGEST_WAIT:
            return None
        self._waiting = None
        # A new loss term moves the level for good. If the weights were ruined instead, that is a collapse.
        stayed = 2 * sum(0.1 < later / abs(spike.value) < 10 for later in self._later) >= _WAIT
        return self._report(replace(spike, sure=spike.sure and not stayed), step)

    def _report(self, spike: Spike, step: int) -> Spike:
        if spike.sure:
            self._quiet_until = step + 20  # The steps after a ruinous one are wild too, and are the same fault.
        return spike

    def state_dict(self) -> dict[str, Any]:
        return {
            "envelopes": [[*key, asdict(envelope)] for key, envelope in self._envelopes.items()],
            "variances": dict(self._variances),
            "first_variances": {name: list(entry) for name, entry in self._first_variances.items()},
            "waiting": asdict(self._waiting) if self._waiting else None,
            "later": list(self._later),
            "quiet_until": self._quiet_until,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._envelopes.clear()
        for quantity, name, fields in state["envelopes"]:
            self._envelopes[quantity, name] = Envelope(**{**fields, "first": list(fields["first"])})
        self._variances = dict(state["variances"])
        self._first_variances = {name: (changes, last) for name, (changes, last) in state["first_variances"].items()}
        self._waiting = Spike(**state["waiting"]) if state["waiting"] else None
        self._later, self._quiet_until = list(state["later"]), state["quiet_until"]


def _is_large(signals: Signals) -> bool:
    return LARGE_UPDATE < (signals.update or 0.0) < math.inf


def _values(signals: Signals) -> dict[tuple[Quantity, str], float]:
    """Without zeros, which say nothing about what size is normal."""
    values: dict[tuple[Quantity, str], float] = {}
    for name, norm in signals.gradients.items():
        if 0 < norm < math.inf:
            values["gradient", name] = norm
    if signals.loss and math.isfinite(signals.loss):
        values["loss", ""] = signals.loss
    if signals.update and signals.update < math.inf:
        # In an unedited loop each optimizer's update is measured apart, and their sizes may differ.
        name = min(signals.gradients, default="")
        values["update", "" if name == "optimizer 0" else name] = signals.update
    return values
