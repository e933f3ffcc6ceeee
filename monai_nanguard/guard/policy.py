"""What to do about a bad step: pure functions from counters and a fault to an action."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from monai_nanguard.guard.options import Options

_SNAPSHOTS_TO_REFILL = 10


@dataclass(frozen=True)
class Counters:
    """The policy's memory, which is what a guard's `state_dict` stores.

    Attributes:
        consecutive: Bad steps since the last good one or rollback.
        consecutive_data: How many of those had a non-finite or blank batch.
        rollbacks: Rollbacks since the budget was last refilled.
        healthy_snapshots: Snapshots since the last rollback.
        lr_factor: What every learning rate is multiplied by.
        lr_cap: What the highest learning rate is held to, if a rising one has done harm.
    """

    consecutive: int = 0
    consecutive_data: int = 0
    rollbacks: int = 0
    healthy_snapshots: int = 0
    lr_factor: float = 1.0
    lr_cap: float | None = None


@dataclass(frozen=True)
class BadStep:
    """A bad step, as all ranks see it: whether the state is `ruined`, and whether the batch is bad `data`."""

    ruined: bool
    data: bool


@dataclass(frozen=True)
class Decision:
    """An incident's `action`, the counters after it, whether to `restore` a snapshot, and the `reason` for a stop."""

    action: str
    counters: Counters
    restore: bool = False
    reason: str = ""


def after_good_step(counters: Counters) -> Counters:
    return replace(counters, consecutive=0, consecutive_data=0) if counters.consecutive else counters


def after_snapshot(counters: Counters) -> Counters:
    healthy = counters.healthy_snapshots + 1
    return replace(counters, healthy_snapshots=healthy, rollbacks=counters.rollbacks * (healthy < _SNAPSHOTS_TO_REFILL))


def after_bad_step(options: Options, counters: Counters, fault: BadStep, has_snapshot: bool) -> Decision:
    consecutive = counters.consecutive + 1
    counters = replace(counters, consecutive=consecutive, consecutive_data=counters.consecutive_data + fault.data)
    if options.policy == "stop":
        return Decision("stopped", counters, reason="the state is not finite" if fault.ruined else "a step was bad")
    if not fault.ruined and consecutive < options.max_consecutive:
        return Decision("skipped", counters)
    if not fault.ruined and counters.consecutive_data == consecutive:
        return Decision("stopped", counters, reason=f"{consecutive} batches in a row were non-finite or blank")
    trouble = "the state is not finite" if fault.ruined else f"{consecutive} steps in a row were bad"
    if not has_snapshot:
        nowhere = ", and there is no snapshot to go back to" if options.policy == "rollback" else ""
        return Decision("stopped", counters, reason=trouble + nowhere)
    return after_harm(options, counters, trouble)


def after_harm(options: Options, counters: Counters, trouble: str) -> Decision:
    """Where only a snapshot helps, and there is one."""
    if counters.rollbacks >= options.max_rollbacks:
        reason = f"{trouble}, and max_rollbacks={options.max_rollbacks} is used up"
        return Decision("stopped", counters, restore=True, reason=reason)
    fresh = Counters(rollbacks=counters.rollbacks + 1, lr_factor=counters.lr_factor * options.lr_backoff)
    cap = counters.lr_cap and counters.lr_cap * options.lr_backoff  # Under a cap, the factor alone changes nothing.
    return Decision("rolled_back", replace(fresh, lr_cap=cap), restore=True)


def with_cap(counters: Counters, caps: Iterable[float | None]) -> Counters:
    return replace(counters, lr_cap=min(filter(None, (counters.lr_cap, *caps)), default=None))


def at_end_of_training(validations: int, void: int, finite_scores: int, bad_scores: int) -> str | None:
    """The reason to give up on a run that has trained to its end, and can have saved no best model."""
    if 0 < validations == void:
        return "no validation counted"
    return "no validation gave a finite score" if bad_scores and not finite_scores else None
