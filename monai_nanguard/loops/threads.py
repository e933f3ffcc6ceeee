"""Which guard a thread's calls belong to, and the training on threads that have none."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from monai_nanguard import torch_compat
from monai_nanguard.errors import TrainingStopped
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo
from monai_nanguard.tensors.fused import non_finite


class _Thread(threading.local):
    owner: object = None
    is_guarded = False


_thread = _Thread()
_warned = threading.Event()


def owner() -> object:
    return _thread.owner


@contextmanager
def owned_by(owner: object) -> Iterator[None]:
    """Inside, no loop but `owner` looks at this thread's calls, so that nothing is guarded twice."""
    outer, _thread.owner = _thread.owner, owner
    try:
        yield
    finally:
        _thread.owner = outer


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
    """This thread is guarded. Until `undo` is run, note the optimizers that step on one that is not, and warn once."""
    _thread.is_guarded, has_other_callers, is_on = True, False, True
    _warned.clear()

    @torch_compat.never_compiled
    def hook(optimizer: Any, *_: Any) -> None:
        nonlocal has_other_callers
        has_other_callers |= threading.get_ident() != own
        if not is_on or _thread.is_guarded or _thread.owner:
            return
        unguarded.add(optimizer)
        if not _warned.is_set():
            _warned.set()
            logger.warning(
                f"{type(optimizer).__name__} steps on the thread {threading.current_thread().name!r}, which is not "
                "guarded. Unless its trainer has a guard of its own, call guard_training() on that thread."
            )

    def remove() -> None:
        nonlocal is_on
        is_on = False
        if not has_other_callers:  # Removing a hook while a thread is inside it would raise in that thread.
            handle.remove()

    own, handle = threading.get_ident(), register_optimizer_step_pre_hook(hook)
    undo.append(remove)
