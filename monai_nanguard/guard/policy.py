"""What to do about a bad step: pure functions from counters and a fault to an action."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from monai_nanguard.options import MAX_CONSECUTIVE, Options

_SNAPSHOTS_TO_REFILL = 10
LONGEST_PASS, _PASS_WITHOUT_LOADER = 1000, 100
_NO_CHANCE = 1e-6


@dataclass(frozen=True)
class Counters:
    """The policy's memory, which is what a guard's `state_dict` stores.

    Attributes:
        consecutive: Bad steps since the last good step or rollback.
        consecutive_data: How many of these bad steps were explained by their batch.
        rollbacks: Rollbacks since the budget was last refilled.
        healthy_snapshots: Snapshots since the last rollback.
        lr_factor: What every learning rate is multiplied by.
        lr_cap: The upper limit of the learning rate, if a rollback has set a limit.
    """

    consecutive: int = 0
    consecutive_data: int = 0
    rollbacks: int = 0
    healthy_snapshots: int = 0
    lr_factor: float = 1.0
    lr_cap: float | None = None


@dataclass(frozen=True)
class BadStep:
    """A bad step, as all ranks see it.

    Attributes:
        ruined: Whether the state is unusable even with the step undone.
        damaged_batch: Whether the batch holds NaN or Inf, or is blank throughout.
        explained_by_batch: Whether the batch explains the fault, so that the step says nothing about the weights.
        harmed: Whether the weights are finite, but a spike, collapse or stall has shown harm to them.
        cured: Whether the fault has just got a cure, so that the bad steps so far say nothing about the next ones.
    """

    ruined: bool = False
    damaged_batch: bool = False
    explained_by_batch: bool = False
    harmed: bool = False
    cured: bool = False


@dataclass(frozen=True)
class Progress:
    """How a run has gone so far.

    Attributes:
        good_steps: The steps that were kept.
        bad_steps: The steps that were undone.
        pass_length: The steps in one pass over the training data, or `None` without a loader.
    """

    good_steps: int
    bad_steps: int
    pass_length: float | None


@dataclass(frozen=True)
class Decision:
    """An incident's `action`, the counters after it, whether to `restore` a snapshot, and the `reason` for a stop."""

    action: str
    counters: Counters
    restore: bool = False
    reason: str = ""


def after_good_step(counters: Counters) -> Counters:
    return replace(counters, consecutive=0, consecutive_data=0)


def after_snapshot(counters: Counters) -> Counters:
    healthy = counters.healthy_snapshots + 1
    return replace(counters, healthy_snapshots=healthy, rollbacks=counters.rollbacks * (healthy < _SNAPSHOTS_TO_REFILL))


def after_bad_step(
    options: Options, counters: Counters, fault: BadStep, has_snapshot: bool, progress: Progress
) -> Decision:
    """Decide between a skip, a repair from the newest snapshot, a rollback and a stop."""
    if fault.harmed:
        return _go_back(options, counters, "the weights were harmed")
    if fault.cured and not fault.ruined and options.policy != "stop":
        return Decision("skipped", after_good_step(counters))
    explained = counters.consecutive_data + fault.explained_by_batch
    counters = replace(counters, consecutive=counters.consecutive + 1, consecutive_data=explained)
    if options.policy == "stop":
        return Decision("stopped", counters, reason="the state is not finite" if fault.ruined else "a step was bad")
    unexplained = counters.consecutive - explained
    can_repair = fault.ruined and fault.damaged_batch and has_snapshot
    if can_repair or not (fault.ruined or unexplained >= options.max_consecutive):
        if _is_hopeless(options, counters, progress):
            return Decision("stopped", counters, can_repair, _in_a_row(counters))
        return Decision("repaired" if can_repair else "skipped", counters, restore=can_repair)
    problem = "the state is not finite" if fault.ruined else _in_a_row(counters)
    if not has_snapshot:
        nowhere = ", and there is no snapshot to go back to" if options.policy == "rollback" else ""
        return Decision("stopped", counters, reason=problem + nowhere)
    return _go_back(options, counters, problem)


def would_give_up(options: Options, counters: Counters, progress: Progress) -> bool:
    """Whether one more bad step ends a run that has had no good one."""
    return not progress.good_steps and _is_hopeless(
        options, replace(counters, consecutive=counters.consecutive + 1), progress
    )


def _in_a_row(counters: Counters) -> str:
    return "a step was bad" if counters.consecutive == 1 else f"{counters.consecutive:,} steps in a row were bad"


def _is_hopeless(options: Options, counters: Counters, progress: Progress) -> bool:
    """Whether a whole pass over the data had no good step, and chance is unlikely to explain this."""
    length = min(progress.pass_length or _PASS_WITHOUT_LOADER, LONGEST_PASS)
    if MAX_CONSECUTIVE < options.max_consecutive > counters.consecutive:  # The user has asked for more patience.
        return False
    if not progress.good_steps:
        return counters.consecutive >= length
    # Where the passes are short or most batches are bad, the next shuffle or crop may well give good steps again.
    earlier = max(progress.bad_steps - counters.consecutive, 0)
    by_chance = math.log(_NO_CHANCE) / math.log((earlier + 1) / (earlier + progress.good_steps + 2))
    return counters.consecutive_data >= min(max(length, by_chance), LONGEST_PASS)


def _go_back(options: Options, counters: Counters, problem: str) -> Decision:
    """Roll back with a lower learning rate, or stop on the snapshot if the rollbacks are used up."""
    if counters.rollbacks >= options.max_rollbacks:
        reason = f"{problem}, and max_rollbacks={options.max_rollbacks} is used up"
        return Decision("stopped", counters, restore=True, reason=reason)
    fresh = Counters(rollbacks=counters.rollbacks + 1, lr_factor=counters.lr_factor * options.lr_backoff)
    cap = counters.lr_cap and counters.lr_cap * options.lr_backoff  # Under a cap, the factor alone changes nothing.
    return Decision("rolled_back", replace(fresh, lr_cap=cap), restore=True)


def at_end_of_training(validations: int, void: int, finite_scores: int, bad_scores: int) -> str | None:
    """Return a reason to stop a finished run whose validations cannot have chosen a best model, or `None`."""
    if 0 < validations == void:
        return "no validation counted"
    return "no validation gave a finite score" if bad_scores and not finite_scores else None
