"""The detectors of spikes, collapses and stalls, and the trend of a run. They see only numbers, and change nothing."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any, Literal

from monai_nanguard.incidents.files import FORMAT, check_format
from monai_nanguard.tensors.fused import LARGEST_NORM


@dataclass(frozen=True, slots=True)
class Signals:
    """What was measured in one step. Anything may be missing, and a value that is not finite counts as missing.

    Attributes:
        step: The step's number.
        loss: The loss, of either sign.
        gradients: The unscaled gradient norm of each optimizer that updated in this step, by a name that it keeps.
        sharing: The optimizers that updated on the same one backward pass as the optimizer before them.
        continues: Whether this is the rest of the last step, which an unedited loop splits at such an optimizer.
        update: The norm of this step's change of the trained weights, over their norm before it. A fixed sample from
            every tensor will do. `None` if no optimizer updated.
        variances: The norm of each running variance, by the buffer's name.
        lr: The highest learning rate of all parameter groups.
        scheduled: Whether a scheduler sets that rate.
        epoch_length: The number of steps in an epoch.
        overflow: Whether a `GradScaler` dropped this step's update.
        loss_scale: That scaler's scale.
        tensors: How many trained tensors have a gradient.
        zero_tensors: How many of those gradients are all 0.
        empty_target: Whether the batch's target is all 0. It is only looked at while `Stalls.needs_target`.
    """

    step: int
    loss: float | None = None
    gradients: Mapping[str, float] = field(default_factory=dict)
    sharing: tuple[str, ...] = ()
    continues: bool = False
    update: float | None = None
    variances: Mapping[str, float] = field(default_factory=dict)
    lr: float | None = None
    scheduled: bool = False
    epoch_length: int | None = None
    overflow: bool = False
    loss_scale: float | None = None
    tensors: int = 0
    zero_tensors: int = 0
    empty_target: bool | None = None


LARGE_UPDATE = 0.3  # As a share of the weights.
_GENTLE_UPDATE = 0.03  # About the first update at the usual rates of SGD and Adam.
_LEAST_UPDATE = 1e-4  # A smaller one may be mostly rounding.
_REMEMBERED = 100  # Steps.


@dataclass(slots=True)
class Updates:
    """A large update alone is no fault: small first weights have them in healthy runs.

    Attributes:
        gentle_lr: The rate at which the first update would have been of a usual size. Updates grow with the rate.
        latest: The latest update.
        first_large: The step of the first large update that may yet prove harmful, or 0.
        last_large: The step of the last one.
        largest: The largest of these.
    """

    gentle_lr: float | None = None
    latest: float = 0.0
    first_large: int = 0
    last_large: int = 0
    largest: float = 0.0

    def observe(self, signals: Signals, may_be_stalling: bool) -> None:
        if signals.step > self.last_large + _REMEMBERED and not may_be_stalling:
            self.first_large, self.largest = 0, 0.0
        if signals.update is None or not math.isfinite(signals.update):
            return
        self.latest = update = signals.update
        if self.gentle_lr is None and signals.lr and update > _LEAST_UPDATE:
            self.gentle_lr = signals.lr * _GENTLE_UPDATE / update
        if update > LARGE_UPDATE:
            self.first_large, self.last_large = self.first_large or signals.step, signals.step
            self.largest = max(self.largest, update)


FIRST_VALUES = 29  # So that the 30th step is the first to be judged.
_ENVELOPE_BLOCK = 1000


@dataclass(slots=True)
class Envelope:
    """A maximum and not a deviation, since a rare lesion's gradient is hundreds of deviations out and still healthy.

    Attributes:
        recent: The largest of the last 1,000 to 2,000 values. It is 0 until enough values have been seen.
        peak: The largest of the whole run, from the same moment on.
        block: The largest since the count of values was last a multiple of 1,000.
        count: How many values have been added.
        first: The first values, until there are enough.
    """

    recent: float = 0.0
    peak: float = 0.0
    block: float = 0.0
    count: int = 0
    first: list[float] = field(default_factory=list)

    def add(self, value: float) -> None:
        """Add a positive, finite value."""
        self.count += 1
        if self.count <= FIRST_VALUES:
            self.first.append(value)
            if self.count < FIRST_VALUES:
                return
            # A spike among the first values must not become the normal.
            limit = 10 * sorted(self.first)[-3]
            value = max(one for one in self.first if one <= limit)
            self.first = []
        if value > self.block:
            self.block, self.recent, self.peak = value, max(self.recent, value), max(self.peak, value)
        if self.count % _ENVELOPE_BLOCK == 0:
            self.recent, self.block = self.block, 0.0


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
        return self._clearest(signals, _quantities(signals))

    def observe(self, signals: Signals) -> Spike | None:
        """Add a finished step. A spike is given once, a few steps late, when it is known whether the level stayed."""
        values = _quantities(signals)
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
            # No healthy loss falls by so much at once, so a few values are enough to show it.
            is_early_loss = quantity == "loss" and envelope.first and signals.gradients
            if is_early_loss and value < -_SURE_LOSS * max(median(envelope.first), 1):
                found.append(Spike(signals.step, quantity, name, median(envelope.first), value, sure=True))
                continue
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


def _quantities(signals: Signals) -> dict[tuple[Quantity, str], float]:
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


_BLOCK_STEPS = 10  # Steps whose losses are averaged.
_HIGH_BLOCKS = 3  # So many high blocks in a row have not come back.
_LEVEL_BLOCKS = 3
_KEPT_STEPS = 80
_LOST = 0.4  # The share of its whole fall that the loss must give back.
_LOST_AT_HIGH_LR = 0.05  # A saturating Dice loss rises little, however bad the masks get.
_NOISE = 4  # Times the usual difference between one block and the next.
_UNUSUAL_UPDATE = 0.05


@dataclass(frozen=True)
class Collapse:
    """A lasting rise of the loss after unusually large updates.

    Attributes:
        step: The step at which it was noticed.
        since: The step at which the loss first rose.
        calm_step: The last step after which the loss was still near its best, with ordinary updates.
        best: The level that the loss had reached.
        loss: Its level now.
        usual_update: The largest update while the run was learning, as a share of the weights.
        update: The largest one that led up to the rise.
        lr: The highest learning rate that led up to the rise.
    """

    step: int
    since: int
    calm_step: int
    best: float
    loss: float
    usual_update: float
    update: float
    lr: float | None

    def __str__(self) -> str:
        rise = f"the loss rose from {self.best:.3g} to {self.loss:.3g} at step {self.since} and has stayed there"
        moved = f", after updates of up to {self.update:.1%} of the weights ({self.usual_update:.1%} while it learned)"
        return rise + moved


@dataclass
class _Course:
    """The course of the loss. Only differences of losses are used, since a loss may be negative.

    Attributes:
        steps: The number, loss, update and learning rate of the last steps.
        count: How many steps have been added.
        blocks: The mean loss of the last blocks that were not high.
        high: That of the high blocks since.
        start: The loss of the first block.
        best: The lowest level since the last collapse.
        gain: The furthest that the level has been below `start`.
        noise: The running mean of the difference between one block and the next.
        largest_update: The largest update before the last ordinary block's end.
        usual_update: What that was when the gain last grew by a tenth.
        usual_gain: The gain at that time.
        largest_lr: The highest learning rate before the last ordinary block.
        usual_lr: What that was at the same time.
        calm_step: The step before the last block whose loss was near the best, with ordinary updates.
        lr_too_high: Whether the rate is over ten times `usual_lr`, and has given a large update.
        optimizers: The names of the optimizers that have updated on a loss of their own.
    """

    steps: list[Any] = field(default_factory=list)
    count: int = 0
    blocks: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    start: float | None = None
    best: float | None = None
    gain: float = 0.0
    noise: float = 0.0
    largest_update: float = 0.0
    usual_update: float = 0.0
    usual_gain: float = 0.0
    largest_lr: float = 0.0
    usual_lr: float = 0.0
    calm_step: int = 0
    lr_too_high: bool = False
    optimizers: list[str] = field(default_factory=list)


class Collapses:
    """Follows the loss in blocks of ten steps."""

    def __init__(self) -> None:
        self._course = _Course()

    @property
    def loss_is_high(self) -> bool:
        """Whether a collapse may have begun, so that the present weights are none to come back to."""
        return bool(self._course.high)

    @property
    def calm_step(self) -> int:
        """The newest snapshot that is no newer than this step is the one to go back to after a collapse."""
        return self._course.calm_step

    @property
    def is_early(self) -> bool:
        """Whether there have been too few steps for the loss to have a level."""
        return self._course.best is None

    def safe_lr(self, lr: float) -> float:
        """A cap for a run that came to harm at the rate `lr`: half of it, or of that of its last real progress.

        Halving `lr` is no answer to a schedule that is 300 times too high. And in a steep warm-up, the last progress
        was made at a rate that is already unstable.
        """
        usual = self._course.usual_lr
        return min(usual, lr) / 2 if usual and self._has_learned() else lr / 2

    def observe(self, signals: Signals) -> Collapse | None:
        """Add a finished step. A collapse is given once, and its level is then the one to compare with."""
        course = self._course
        if len(course.optimizers) < 2:
            known = (*course.optimizers, *signals.sharing)
            course.optimizers += [name for name in signals.gradients if name not in known]
        update = signals.update if signals.update and signals.update < math.inf else 0.0
        if signals.continues and course.steps:
            step, loss, earlier, _ = course.steps[-1]
            course.steps[-1] = step, loss, math.hypot(earlier, update), signals.lr
        if signals.loss is None or not math.isfinite(signals.loss):
            return None
        course.steps.append((signals.step, signals.loss, update, signals.lr))
        course.count += 1
        if course.count % _BLOCK_STEPS:
            return None
        del course.steps[:-_KEPT_STEPS]
        # Without the lowest, so that one hugely negative loss is not taken for a level that was reached.
        losses = sorted(loss for _, loss, _, _ in course.steps[-_BLOCK_STEPS:])
        mean = sum(loss / (_BLOCK_STEPS - 1) for loss in losses[1:])
        if course.start is None:
            course.start = median(losses)
        course.lr_too_high = (signals.lr or 0.0) > 10 * course.usual_lr > 0 and (
            course.lr_too_high or (self._has_learned() and self._last_update() > self._large_update())
        )
        if course.best is None or mean <= course.best + self._least_rise(course.best):
            self._add_ordinary(mean, course.start)
            return None
        course.high.append(mean)
        if len(course.high) < _HIGH_BLOCKS:
            return None
        collapse = self._nominate(signals.step, course.best)
        course.best, course.blocks, course.high = median(course.high), [], []
        return collapse

    def _has_learned(self) -> bool:
        course = self._course
        return course.gain > max(_NOISE * course.noise, 0.1 * abs(course.start or 0.0))

    def _least_rise(self, best: float) -> float:
        course = self._course
        lost = _LOST_AT_HIGH_LR if course.lr_too_high else _LOST
        return max(lost * course.gain, _NOISE * course.noise, 0.25 * abs(best))

    def _add_ordinary(self, mean: float, start: float) -> None:
        course = self._course
        if course.blocks and not course.lr_too_high:
            # Noise goes up as often as down. The falls are left out, since they are also learning.
            course.noise += 0.1 * (2 * max(mean - course.blocks[-1], 0) - course.noise)
        course.blocks, course.high = [*course.blocks[1 - _LEVEL_BLOCKS :], mean], []
        update = self._last_update()
        course.largest_update = max(course.largest_update, update)
        course.largest_lr = max(course.largest_lr, course.steps[-_BLOCK_STEPS][3] or 0.0)
        if len(course.blocks) < _LEVEL_BLOCKS:
            return
        level = median(course.blocks)
        first = course.best is None
        course.best = level if course.best is None else min(course.best, level)
        course.gain = max(course.gain, start - level)
        if first or course.gain > 1.1 * course.usual_gain:
            course.usual_gain, course.usual_update = course.gain, course.largest_update
            course.usual_lr = course.largest_lr
        ordinary = update <= self._large_update() and not course.lr_too_high
        if ordinary and mean <= course.best + self._least_rise(course.best) / 10:
            # Not the block's end, whose last update has not shown in any loss yet.
            course.calm_step = course.steps[-_BLOCK_STEPS][0] - 1

    def _last_update(self) -> float:
        return max(update for _, _, update, _ in self._course.steps[-_BLOCK_STEPS:])

    def _large_update(self) -> float:
        return max(2 * self._course.usual_update, _UNUSUAL_UPDATE)

    def _nominate(self, step: int, best: float) -> Collapse | None:
        course = self._course
        line, steps = best + self._least_rise(best), course.steps
        first_high = len(steps) - _HIGH_BLOCKS * _BLOCK_STEPS
        rise = next((index for index in range(first_high, len(steps)) if steps[index][1] > line), first_high)
        while rise > 1 and steps[rise - 1][1] > line:
            rise -= 1
        # Only the updates before the rise count. Those after it are large with any harder task.
        update = max(update for _, _, update, _ in steps[:rise])
        lr = max((lr for _, _, _, lr in steps[:rise] if lr is not None), default=None)
        lr_rose = lr is not None and lr > 2 * course.usual_lr > 0
        # Without large updates, harder data or a new loss term explains the rise. And where two networks compete, the
        # loss of one rises whenever the other learns.
        if update <= (_UNUSUAL_UPDATE if lr_rose else self._large_update()) or len(course.optimizers) > 1:
            return None
        return Collapse(
            step=step,
            since=steps[rise][0],
            calm_step=course.calm_step,
            best=best,
            loss=median(course.high),
            usual_update=course.usual_update,
            update=update,
            lr=lr,
        )

    def state_dict(self) -> dict[str, Any]:
        return {**asdict(self._course), "steps": [list(step) for step in self._course.steps]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._course = _Course(**deepcopy(state))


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
class _StallHistory:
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
        self._history = _StallHistory()

    @property
    def needs_target(self) -> bool:
        """Whether the next `Signals` should have `empty_target`. It is only so while there is no gradient."""
        return "gradient" in self._history.streaks and not self._history.reported

    @property
    def is_standing(self) -> bool:
        """Whether a stall has been given, and training has not moved since."""
        return self._history.reported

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
        self._history = _StallHistory(**deepcopy(state))


class Detectors:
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


_WINDOW = 20
_LEVEL_STEPS = 100


class Series:
    """One quantity's recent values, and the level that is normal for it.

    Normal is the lowest median of `_WINDOW` values so far, so that a slow divergence cannot drag it along. A level that
    holds for three blocks, as after a loss term is switched on, becomes the new normal unless it is over `most_shift`
    times the old one.
    """

    def __init__(self, most_shift: float = math.inf) -> None:
        self.recent: deque[float] = deque(maxlen=_WINDOW)
        self._blocks: deque[float] = deque(maxlen=3)
        self._most_shift = most_shift
        self._count = 0
        self._first = 0.0
        self._best: float | None = None

    def add(self, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        self.recent.append(value)
        self._count += 1
        self._first = self._first or abs(value)
        if self._count < _WINDOW:
            return
        typical = median(self.recent)
        self._best = typical if self._best is None else min(self._best, typical)
        if self._count % _LEVEL_STEPS == 0:
            self._blocks.append(typical)
            steady = len(self._blocks) == 3 and typical <= 1.5 * self._blocks[0]
            if steady and typical <= self._most_shift * self.scale():
                self._best = max(self._best, min(self._blocks))

    def last(self, count: int) -> list[float]:
        return list(self.recent)[-count:]

    def level(self) -> float:
        return median(self.last(5)) if self.recent else 0.0

    def scale(self) -> float:
        """A size that was ordinary at some time in this run."""
        return max(self._first, abs(self._best or 0.0))

    def within(self, factor: float) -> bool:
        """Whether the level is at most `factor` times normal, and the last value no wild jump."""
        normal = self._best if self._best is not None and self._best > 0 else self.scale()
        return not self.recent or (self.level() <= factor * normal and self.recent[-1] <= 10 * factor * self.scale())

    def grew(self, factor: float, steps: int) -> bool:
        """Whether each of the last `steps` values is `factor` times the ordinary size, and still rising."""
        last = self.last(steps)
        rising = len(self.recent) > steps and self.recent[-1] > 2 * min(self.recent) and last[-1] >= last[0]
        return rising and min(last) >= factor * self.scale() > 0


class Trend:
    """The loss, gradient norm and weight norm of the good steps so far."""

    def __init__(self) -> None:
        self.losses = Series(most_shift=1e3)
        self.grad_norms = Series()
        self.weight_norms = Series()

    def add(self, loss: float | None, grad_norm: float | None, weight_norm: float | None) -> None:
        self.losses.add(loss)
        self.grad_norms.add(grad_norm)
        self.weight_norms.add(weight_norm)

    def is_calm(self) -> bool:
        """Whether the present state is worth coming back to."""
        # The latest update has not shown in a loss yet, so only the weights can tell that it was ruinous.
        weights = self.weight_norms.recent
        jumped = len(weights) > 1 and not weights[-1] <= 2 * median(weights) + 1
        return self.losses.within(4) and self.grad_norms.within(30) and not jumped

    def growth(self) -> str | None:
        """A sentence if the loss or the gradient norm has grown by orders of magnitude."""
        # Gradient norms spike on single odd batches, so they need more proof than the loss.
        # Float16 overflows so early that there is less growth to see, but then the weights are swelling too.
        weights = self.weight_norms.recent
        swelling = ((30.0, 1),) if weights and weights[-1] > 1.5 * min(weights) else ()
        for name, series, tests in (
            ("loss", self.losses, ((1e2, 2), (1e4, 1), *swelling)),
            ("gradient norm", self.grad_norms, ((1e3, 3), (1e6, 2))),
        ):
            if any(series.grew(factor, steps) for factor, steps in tests):
                return f"The {name} had grown from about {series.scale():.3g} to {series.recent[-1]:.3g}."
        return None
