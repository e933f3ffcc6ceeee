"""When snapshots are taken, and which one a rollback restores. All ranks decide alike."""

from __future__ import annotations

from monai_nanguard.explain.trend import Trend
from monai_nanguard.guard.options import Options
from monai_nanguard.guard.parts import Parts
from monai_nanguard.guard.snapshots import Snapshot, Snapshots
from monai_nanguard.guard.step import Verdict
from monai_nanguard.logs import logger
from monai_nanguard.tensors.fused import non_finite


class Rollback:
    """Keeps snapshots under the `"rollback"` policy, and none under the others."""

    def __init__(self, options: Options, parts: Parts) -> None:
        self._parts, self._every = parts, options.snapshot_every
        self._snapshots = Snapshots(parts, options.also_restore)
        self._enabled = options.policy == "rollback" and bool(parts.trained or parts.optimizers or options.also_restore)
        self._unable = False
        self._weights: object = None
        self._since = 0
        self._restless = self._newest_is_suspect = False

    @property
    def is_possible(self) -> bool:
        return self._enabled and not self._unable and bool(self._snapshots)

    def catch_up(self, iteration: int, trend: Trend) -> None:
        """Take the first snapshot, and a new first one once lazy or unfrozen weights have joined the training."""
        parts = self._parts
        if not self._enabled or self._weights is parts.all_weights:
            return
        self._weights = parts.all_weights
        if self._snapshots:
            return
        if size := self._snapshots.too_large():
            logger.warning(f"{size}, which is over a quarter, so the policy is 'skip' instead of 'rollback'.")
            self._unable = True
        elif non_finite(parts.weights) or parts.bad_buffers() or parts.bad_optimizer_state():
            self._unable = True
        else:
            self._snapshots.take(iteration, trend)

    def doubts(self, trend: Trend, verdict: Verdict) -> tuple[bool, bool, bool]:
        """This rank's doubts about snapshots after a step, for the ranks to pool and pass to `agree`."""
        if not self._enabled:
            return False, False, False
        due = self._since + 1 >= self._every and not verdict.bad
        restless = due and not trend.would_be_calm(verdict.loss, verdict.grad_norm, verdict.weight_norm)
        return self._unable, restless, self._snapshots.newest_is_suspect(trend)

    def agree(self, unable: bool, restless: bool, newest_is_suspect: bool) -> None:
        self._enabled &= not unable
        self._restless, self._newest_is_suspect = restless, newest_is_suspect

    def after_good_step(self, iteration: int, trend: Trend, reached_optimizer: bool) -> bool:
        """Take a snapshot if one is due and the run is calm, else try again next time. Returns whether it did."""
        if not self._enabled:
            return False
        self._since += 1
        between_windows = reached_optimizer or not self._parts.optimizers
        if self._since < self._every or self._restless or self._unable or not between_windows:
            return False
        self._since = 0
        if self._parts.bad_optimizer_state():
            return False
        self._snapshots.take(iteration, trend)
        return True

    def restore(self) -> Snapshot:
        self._since = 0
        return self._snapshots.restore(self._newest_is_suspect)
