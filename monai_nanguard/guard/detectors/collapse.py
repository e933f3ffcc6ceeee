"""Notices that the loss has given back much of what it had gained, and stays there."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from monai_nanguard.guard.detectors.signals import Signals

_BLOCK = 10  # Steps whose losses are averaged.
_HIGH_BLOCKS = 3  # So many high blocks in a row have not come back.
_LEVEL_BLOCKS = 3
_KEPT_STEPS = 80
_LOST = 0.4  # The share of its whole fall that the loss must give back.
_LOST_AT_HIGH_LR = 0.05  # A saturating Dice loss rises little, however bad the masks get.
_NOISE = 4  # Times the usual difference between one block and the next.
_LARGE_UPDATE = 0.05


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
        if course.count % _BLOCK:
            return None
        del course.steps[:-_KEPT_STEPS]
        # Without the lowest, so that one hugely negative loss is not taken for a level that was reached.
        losses = sorted(loss for _, loss, _, _ in course.steps[-_BLOCK:])
        mean = sum(loss / (_BLOCK - 1) for loss in losses[1:])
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
        course.largest_lr = max(course.largest_lr, course.steps[-_BLOCK][3] or 0.0)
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
            course.calm_step = course.steps[-_BLOCK][0] - 1

    def _last_update(self) -> float:
        return max(update for _, _, update, _ in self._course.steps[-_BLOCK:])

    def _large_update(self) -> float:
        return max(2 * self._course.usual_update, _LARGE_UPDATE)

    def _nominate(self, step: int, best: float) -> Collapse | None:
        course = self._course
        line, steps = best + self._least_rise(best), course.steps
        first_high = len(steps) - _HIGH_BLOCKS * _BLOCK
        rise = next((index for index in range(first_high, len(steps)) if steps[index][1] > line), first_high)
        while rise > 1 and steps[rise - 1][1] > line:
            rise -= 1
        # Only the updates before the rise count. Those after it are large with any harder task.
        update = max(update for _, _, update, _ in steps[:rise])
        lr = max((lr for _, _, _, lr in steps[:rise] if lr is not None), default=None)
        lr_rose = lr is not None and lr > 2 * course.usual_lr > 0
        # Without large updates, harder data or a new loss term explains the rise. And where two networks compete, the
        # loss of one rises whenever the other learns.
        if update <= (_LARGE_UPDATE if lr_rose else self._large_update()) or len(course.optimizers) > 1:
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
