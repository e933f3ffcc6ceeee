"""Where a rollback goes back to, and at what learning rate the run goes on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from monai_nanguard.finite.monitor import FiniteFaultMonitor, Memory
from monai_nanguard.finite.outliers import Outlier
from monai_nanguard.guard import policy
from monai_nanguard.guard.snapshots import Snapshots

_RISEN = 1.01
_JUMPED = 10


@dataclass(frozen=True)
class RollbackTarget:
    """One rank's proposal for a rollback.

    Attributes:
        calm: The last iteration after which the weights were unharmed.
        lr_cap: The proposed upper limit of the learning rate, if too high a rate did the harm.
        outlier: The samples that did the harm, if any did.
    """

    calm: int
    lr_cap: float | None
    outlier: Outlier | None = None


def propose(
    monitor: FiniteFaultMonitor,
    snapshots: Snapshots,
    counters: policy.Counters,
    calm: int,
    lr: float | None,
    outlier: Outlier | None,
) -> RollbackTarget:
    """Propose a rollback to iteration `calm`. The harm came from `outlier`, or else from the learning rate `lr`."""
    snapshot = snapshots.before(calm)
    cap = _cap(monitor.memory, counters, lr, snapshot.note) if lr and snapshot and not outlier else None
    return RollbackTarget(calm, cap, outlier)


def _cap(memory: Memory, counters: policy.Counters, lr: float, note: dict[str, Any]) -> float | None:
    """Return a cap for a learning rate that rose since the snapshot with `note` or was too high at once, or `None`."""
    gentle = memory.detectors.updates.gentle_lr if note["is_early"] else None
    # A rate that leaps in one step may be a slip, and a low cap early in a warm-up would stop the learning.
    if memory.lr and lr > _JUMPED * memory.lr and not counters.rollbacks:
        return gentle and min(max(gentle, memory.lr), lr / 2)
    if gentle and gentle < lr / 2:
        return gentle
    return memory.detectors.collapses.safe_lr(lr) if lr > _RISEN * (note["lr"] or 0.0) else None


def counters_after(
    targets: Sequence[RollbackTarget], before: policy.Counters, decided: policy.Counters
) -> policy.Counters:
    """Return `decided` with the lowest proposed cap, or with the rate of `before` if a sample did the harm."""
    if any(target.outlier for target in targets):
        return replace(decided, lr_factor=before.lr_factor, lr_cap=before.lr_cap)
    caps = (decided.lr_cap, *(target.lr_cap for target in targets))
    return replace(decided, lr_cap=min(filter(None, caps), default=None))
