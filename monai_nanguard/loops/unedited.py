"""`guard_training`: one line that guards whatever the program goes on to train."""

from __future__ import annotations

import atexit
import inspect
import sys
import threading
from contextlib import suppress
from typing import Any

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.guard.base import Guard, with_options
from monai_nanguard.loops import first_use
from monai_nanguard.loops.listener import ProgramListener
from monai_nanguard.loops.threads import unguarded

_active: list[ProgramGuard] = []


@with_options
def guard_training(**options: Any) -> ProgramGuard:
    """Guard whatever this thread goes on to train, with no other change to the script or notebook.

    Networks, optimizers, scalers and batches are found as the program uses them. A bad step is undone when its
    optimizer is called, and the lines after that still run: `last_step_ok` tells. A stop raises `TrainingStopped`. An
    ignite engine or a Lightning trainer gets its own kind of guard, and TensorBoard writers act as `SafeWriter` does.

    The result has every guard's attributes. It ends with the program, with its `close()`, with its `with` block, or
    with this thread's next call.

    Example:
        >>> guard = guard_training(output_dir="runs/spleen")
        >>> for batch in loader:
        ...     optimizer.zero_grad()
        ...     dice_loss(model(batch["image"]), batch["label"]).backward()
        ...     optimizer.step()
    """
    guard = ProgramGuard(**{**first_use.command_options(), **options})
    first_use.stop_waiting()
    for earlier in list(_active):
        if earlier._thread == threading.get_ident():
            earlier.close()
    guard._start()
    return guard


guard_training.__signature__ = inspect.signature(Guard)  # type: ignore[attr-defined]


class ProgramGuard(Guard):
    """What `guard_training` returns."""

    _hooks: ProgramListener | None = None
    _thread: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": None}

    def _start(self) -> None:
        self._state.is_unedited = True
        self._hooks = ProgramListener(self._state, self._at_exit)
        self._thread = threading.get_ident()
        _active.append(self)
        atexit.register(self._at_exit)

    def __enter__(self) -> ProgramGuard:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: Any) -> None:
        self._close(error)
        if error is not None:
            error.__traceback__ = traceback

    def close(self) -> None:
        """Stop guarding, and log the summary. This raises if another thread has trained weights into NaN."""
        self._close(None)

    def _at_exit(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        with suppress(TrainingStopped):  # It has been logged, and there is nothing left to stop.
            self._close(error.__context__ if isinstance(error, SystemExit) else error)

    def _close(self, error: BaseException | None) -> None:
        installed, self._hooks = self._hooks, None
        if installed:
            _active.remove(self)
            atexit.unregister(self._at_exit)
            installed.close(error)
            if error is None and not _active:
                unguarded.raise_if_ruined()
