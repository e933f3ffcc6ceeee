"""Notices that for many steps there has been no gradient, no update, or nothing but overflows."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from monai_nanguard.guard.detectors.signals import Signals

Reason = Literal["overflows", "zero_gradient", "vanished_gradient", "dead_layers", "zero_lr", "no_update"]

_PATIENCE = 35  # Updates.
# A gradient is rightly 0 on an empty target. Where that cannot be seen, wait until lesions in 1% of the batches
# would have come ten times.
_UNSEEN_TARGET = _PATIENCE / 1000
_SETBACK = 4  # What an update with a gradient takes off the count.
_VANISHED = 1e-6
_UNKNOWN_EPOCH = 2000
_WORDS = {
    "overflows": "every update has overflowed, and the loss scale is down to {value:.3g}",
    "zero_gradient": "every gradient has been exactly 0",
    "vanished_gradient": "the gradient norm, once {usual:.3g}, has been as small as {value:.3g}",
    "dead_layers": "only {value:.0f} of {usual:.0f} trained tensors have had a gradient other than 0",
    "zero_lr": "the learning rate has been 0",
    "no_update": "the optimizer has not changed the weights, with a learning rate of {value:.3g}",
}


@dataclass(frozen=True)
class Stall:
    """A long stretch of steps that cannot have taught the network anything.

    Attributes:
        step: The step at which it was noticed.
        since: Its first step.
        reason: What the numbers show.
        usual: What the gradient norm, the count of tensors or the learning rate was at most. 0 for overflows.
        value: What that quantity, or the loss scale, is now.
    """

    step: int
    since: int
    reason: Reason
    usual: float
    value: float

    @property
    def is_in_gradients(self) -> bool:
        """Whether harmed weights could be the reason."""
        return self.reason not in ("zero_lr", "no_update")

    def __str__(self) -> str:
        return f"since step {self.since} " + _WORDS[self.reason].format(usual=self.usual, value=self.value)


@dataclass
class _History:
    """What the rules remember.

    Attributes:
        streaks: For the overflows, the gradient and the update, the first step and the length of a present stretch.
        first_losses: The first five losses.
        peak_gradient: The largest gradient norm.
        peak_lr: The highest learning rate.
        lr: The last learning rate above 0.
        lr_since: The step at which it was set.
        lr_falls: Whether it was lower than the one before.
        longest_lr: The most steps for which an earlier rate was kept.
        reported: Whether the present stall has been given.
    """

    streaks: dict[str, list[float]] = field(default_factory=dict)
    first_losses: list[float] = field(default_factory=list)
    peak_gradient: float = 0.0
    peak_lr: float = 0.0
    lr: float = 0.0
    lr_since: int = 0
    lr_falls: bool = False
    longest_lr: int = 0
    reported: bool = False


class Stalls:
    """Counts the updates in a row that overflowed, had no gradient, or changed nothing."""

    def __init__(self) -> None:
        self._history = _History()

    @property
    def needs_target(self) -> bool:
        """Whether the next `Signals` should have `empty_target`. It is only so while there is no gradient."""
        return "gradient" in self._history.streaks and not self._history.reported

    @property
    def may_have_begun(self) -> bool:
        return bool(self._history.streaks) and not self._history.reported

    def observe(self, signals: Signals) -> Stall | None:
        """Add a finished step, also one that overflowed. A stall is given once, until training has moved again."""
        history = self._history
        loss = signals.loss if signals.loss is not None and math.isfinite(signals.loss) else None
        if loss is not None and len(history.first_losses) < 5:
            history.first_losses.append(loss)
        if signals.overflow:
            stall = self._overflows(signals)
        elif signals.gradients and not signals.continues:
            history.streaks.pop("overflows", None)
            norm = max(signals.gradients.values())
            if not math.isfinite(norm):
                return None
            history.peak_gradient = max(history.peak_gradient, norm)
            gradient, update = self._gradient(signals, norm, loss), self._update(signals, norm)
            stall = gradient or update
        else:
            return None
        was_reported = history.reported
        history.reported = bool(history.streaks) and (was_reported or stall is not None)
        return None if was_reported else stall

    def _count(self, name: str, step: int, weight: float = 1.0) -> tuple[int, float]:
        streak = self._history.streaks.setdefault(name, [step, 0.0])
        streak[1] = min(streak[1], _PATIENCE) + weight if weight < 0 else streak[1] + weight
        return int(streak[0]), streak[1]

    def _overflows(self, signals: Signals) -> Stall | None:
        since, length = self._count("overflows", signals.step)
        scale = signals.loss_scale or 0.0
        # A scaler that is still coming down from a huge first scale is only calibrating.
        if length >= _PATIENCE and (scale < 1 or length >= 4 * _PATIENCE):
            return Stall(signals.step, since, "overflows", 0.0, scale)
        return None

    def _gradient(self, signals: Signals, norm: float, loss: float | None) -> Stall | None:
        history, live = self._history, signals.tensors - signals.zero_tensors
        found: tuple[Reason, float, float] | None = None
        if norm == 0:
            found = "zero_gradient", history.peak_gradient, 0.0
        elif norm < _VANISHED * history.peak_gradient:
            found = "vanished_gradient", history.peak_gradient, norm
        elif live <= 2 and signals.zero_tensors >= 3 * live > 0:
            found = "dead_layers", signals.tensors, live
        if found is None or self._may_have_converged(found[0], loss):
            # A dead unit still fires now and then, so one step does not end a long stretch.
            if "gradient" in history.streaks and self._count("gradient", signals.step, -_SETBACK)[1] <= 0:
                del history.streaks["gradient"]
            return None
        weight = _UNSEEN_TARGET if signals.empty_target is None else float(not signals.empty_target)
        since, length = self._count("gradient", signals.step, weight)
        return Stall(signals.step, since, *found) if length >= _PATIENCE else None

    def _may_have_converged(self, reason: Reason, loss: float | None) -> bool:
        """A run that has solved its task has no gradient either."""
        if loss is None:
            return reason == "vanished_gradient" or (reason == "zero_gradient" and self._history.peak_gradient > 0)
        if reason == "dead_layers":  # The last bias alone lowers the loss, by learning the mean of the targets.
            return abs(loss) < 1e-3
        first = max(self._history.first_losses)
        # Any minimum has a tiny gradient, so there a small fall of the loss is enough.
        fall = 0.0 if reason == "vanished_gradient" else abs(first) / 2
        return abs(loss) < 1e-3 or loss < first - fall

    def _update(self, signals: Signals, norm: float) -> Stall | None:
        history, lr = self._history, signals.lr
        if lr and lr != history.lr:
            if history.lr:
                history.longest_lr = max(history.longest_lr, signals.step - history.lr_since)
            history.lr_falls, history.lr, history.lr_since = lr < history.lr, lr, signals.step
            history.peak_lr = max(history.peak_lr, lr)
        # A tiny gradient, or a rate that has decayed, rightly gives an update that is lost in rounding.
        unmoved = signals.update == 0 and norm > max(1e-2 * history.peak_gradient, 1e-3)
        if not (lr == 0 or (unmoved and (lr is None or lr > history.peak_lr / 10))):
            history.streaks.pop("update", None)
            return None
        since, length = self._count("update", signals.step)
        if length < _PATIENCE or signals.step - since < self._planned_pause(signals, since):
            return None
        return Stall(signals.step, since, "zero_lr" if lr == 0 else "no_update", history.peak_lr, lr or 0.0)

    def _planned_pause(self, signals: Signals, since: int) -> float:
        """For how many steps a schedule may rightly keep the weights still."""
        history = self._history
        if history.lr_falls:
            # The end of a decay: its last epoch, or a few steps more than were planned.
            return max(2 * history.longest_lr, since / 10)
        if signals.scheduled and (signals.lr or 0.0) >= history.peak_lr:
            # The start of a warm-up that is set once in each epoch.
            return (signals.epoch_length or _UNKNOWN_EPOCH) + _PATIENCE
        return 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._history)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = _History(**deepcopy(state))
