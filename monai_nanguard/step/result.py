"""What watching a step showed. The guard writes these records, and decisions and explanations are made from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch.optim import Optimizer

from monai_nanguard.batches.traits import Traits
from monai_nanguard.state.step_start import StepStart
from monai_nanguard.step.fault import Fault


class Outcome(Enum):
    """What became of one call of `optimizer.step`."""

    UPDATED = "the weights were updated"
    REPAIRED = "they were updated, after non-finite gradient elements had been zeroed"
    VETOED = "it was held back, because the step is bad"
    DROPPED = "it was held back, because an earlier micro-batch of its accumulation window was bad"
    OVERFLOW = "the GradScaler skipped it"

    @property
    def changes_weights(self) -> bool:
        return self in (Outcome.UPDATED, Outcome.REPAIRED)


@dataclass(frozen=True)
class Update:
    """One call of `optimizer.step`, and the norm of the unscaled gradients if they were used."""

    optimizer: Optimizer
    outcome: Outcome
    grad_norm: float | None = None


@dataclass(frozen=True)
class Measures:
    """The numbers of a step. Each is `None` where the step did not show it."""

    loss: float | None = None
    grad_norm: float | None = None
    weight_norm: float | None = None
    loss_scale: float | None = None
    weight_norms: Sequence[float] | None = None


@dataclass(frozen=True)
class StepResult:
    """What happened in one step.

    Attributes:
        iteration: The step's number, from 1.
        epoch: The epoch, as the framework counts it.
        batch: The batch as the step got it.
        start: The networks, optimizers and scalers, and the state in which the step found them.
        is_bad: Whether the step was undone. This is the same on every rank.
        updates: The calls of `optimizer.step`, in order.
        reached_optimizer: Whether any rank made such a call.
        ended_window: Whether such a call ended an accumulation window of several steps.
        measures: The loss and the norms.
        traits: What sets the batch apart, if it was measured.
        fault: The details, if the step was not finite or was repaired on any rank.
        is_spike: Whether the step was undone for a spike alone. This is the same on every rank.
        has_pending_fault: Whether any rank has a `FiniteFault` that the run has yet to act on.
    """

    iteration: int
    epoch: int
    batch: Any
    start: StepStart
    is_bad: bool
    updates: tuple[Update, ...] = ()
    reached_optimizer: bool = False
    ended_window: bool = False
    measures: Measures = Measures()
    traits: Traits | None = None
    fault: Fault | None = None
    is_spike: bool = False
    has_pending_fault: bool = False

    def has(self, *outcomes: Outcome) -> bool:
        return any(update.outcome in outcomes for update in self.updates)

    @property
    def update_applied(self) -> bool:
        return any(update.outcome.changes_weights for update in self.updates)

    @property
    def failed_update(self) -> int | None:
        """The position in `updates` at which the fault showed."""
        for outcomes in ((Outcome.VETOED,), (Outcome.OVERFLOW, Outcome.REPAIRED)):
            for index, update in enumerate(self.updates):
                if update.outcome in outcomes:
                    return index
        return None
