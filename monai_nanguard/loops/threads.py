"""Training on threads that have no guard: a warning when it begins, and an error if it ends in NaN."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from typing import Any

from monai_nanguard import hooks
from monai_nanguard.errors import TrainingStopped
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo
from monai_nanguard.tensors.fused import non_finite

_warned = threading.Event()


class UnguardedTraining:
    """The optimizers that have stepped on threads without a guard."""

    def __init__(self) -> None:
        self._checks: weakref.WeakKeyDictionary[Any, weakref.finalize] = weakref.WeakKeyDictionary()
        self._ruined: list[str] = []

    def add(self, optimizer: Any) -> None:
        """Its weights are checked when the program drops it, or else in `raise_if_ruined`."""
        if optimizer not in self._checks:
            where = f"{type(optimizer).__name__} on the thread {threading.current_thread().name!r}"
            self._checks[optimizer] = weakref.finalize(optimizer, self._check, optimizer.param_groups, where)

    def _check(self, groups: list[dict[str, Any]], where: str) -> None:
        with suppress(RuntimeError):  # The device may be lost.
            if non_finite(weight for group in groups for weight in group["params"]):
                self._ruined.append(where)

    def raise_if_ruined(self) -> None:
        for check in list(self._checks.values()):
            check()
        ruined, self._ruined = self._ruined, []
        if ruined:
            message = (
                f"{ruined[0]} trained without a guard, and its weights are not finite. Call guard_training() on that "
                "thread, and train again."
            )
            logger.error(message)
            raise TrainingStopped(message)


unguarded = UnguardedTraining()


def warn_of_other_threads(undo: list[Undo]) -> None:
    """This thread is guarded. Until `undo` is run, note the optimizers that step on other threads, and warn once."""
    _warned.clear()
    hooks.before_unguarded_optimizer(undo, _note)


def _note(optimizer: Any, *_: Any) -> None:
    unguarded.add(optimizer)
    if not _warned.is_set():
        _warned.set()
        logger.warning(
            f"{type(optimizer).__name__} steps on the thread {threading.current_thread().name!r}, which is not "
            "guarded. Unless its trainer has a guard of its own, call guard_training() on that thread."
        )
