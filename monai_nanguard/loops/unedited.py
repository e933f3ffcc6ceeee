"""`guard_training`: one line that guards whatever the program goes on to train."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.guard.base import Guard, with_options
from monai_nanguard.incidents.job import PROGRAM
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.logs import logger
from monai_nanguard.loops import first_use
from monai_nanguard.loops.listener import ProgramListener
from monai_nanguard.loops.threads import unguarded
from monai_nanguard.patching import Undo, run_all
from monai_nanguard.ranks.votes import own_rank

_active: list[ProgramGuard] = []


@with_options
def guard_training(*, fill: bool | Mapping[str, Any] | None = None, **options: Any) -> ProgramGuard:
    """Guard whatever this thread goes on to train, with no other change to the script or notebook.

    Networks, optimizers, scalers and batches are found as the program uses them. A bad step is undone when its
    optimizer is called, and the lines after that still run: `last_step_ok` tells. A stop raises `TrainingStopped`. An
    ignite engine or a Lightning trainer gets its own kind of guard, and TensorBoard writers act as `SafeWriter` does.

    The result has every guard's attributes. It ends with the program, with its `close()`, with its `with` block, or
    with this thread's next call.

    Beside every guard's options it takes `fill`. With `True`, or with the arguments of `FillNonFinited`, it fills the
    NaN and Inf in all that MONAI's loaders read, apart from the targets.

    Example:
        >>> guard = guard_training(output_dir="runs/spleen")
        >>> for batch in loader:
        ...     optimizer.zero_grad()
        ...     dice_loss(model(batch["image"]), batch["label"]).backward()
        ...     optimizer.step()
    """
    options = {**first_use.command_options(), **options}
    fill = own if (own := options.pop("fill", False)) and fill is None else fill
    guard = ProgramGuard(**options)
    filling = filling_for(fill)
    first_use.stop_waiting()
    for earlier in list(_active):
        if earlier._thread == threading.get_ident():
            earlier.close()
    guard._start(filling)
    return guard


_FILL = inspect.Parameter("fill", inspect.Parameter.KEYWORD_ONLY, default=False)
guard_training.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*inspect.signature(Guard).parameters.values(), _FILL]
)


def filling_for(fill: Any) -> Any:
    """The `Filling` that the option asks for, or `None`."""
    if fill is None or fill is False:
        return None
    from monai_nanguard.data.filling import Filling  # Here, since importing MONAI takes seconds.

    return Filling(fill)


class ProgramGuard(Guard):
    """What `guard_training` returns."""

    _hooks: ProgramListener | None = None
    _thread: int | None = None
    _undo: list[Undo]
    _program: Recorder

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": None, "_undo": []}

    def _start(self, filling: Any) -> None:
        self._state.is_unedited, self._undo = True, []
        self._state.fill_option = "--set fill=true" if first_use.command_options() else "guard_training(fill=True)"
        self._program = Recorder(self._state.log.folder, own_rank() or _rank_to_be())
        self._program.start("", PROGRAM)
        if filling:
            filling.install(self._undo)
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
            run_all(self._undo)
            try:
                installed.close(error)
                if error is None:
                    self._raise_if_spoiled()
            except TrainingStopped as stop:
                self._program.note_error(f"TrainingStopped: {str(stop).splitlines()[0]}" if error is None else None)
                raise
            finally:
                self._program.note_death(error)
                self._program.end()

    def _raise_if_spoiled(self) -> None:
        if not _active:
            unguarded.raise_if_ruined()
        loaders = self._state.loaders
        if not loaders.steps and (files := loaders.reporter.final_substitutes()):
            message = f"The program never trained, and its result lacks a case: {files[0].reason}"
            logger.error(message)
            raise TrainingStopped(message)


def _rank_to_be() -> int:
    """The rank that a launcher has given this process, which may not have joined its group yet."""
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0
