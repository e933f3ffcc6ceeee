"""Under `nanguard run`, starts the guard when a process first uses a network, an optimizer, a dataset or a trainer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from monai_nanguard import hooks, torch_compat
from monai_nanguard.imports import when_imported
from monai_nanguard.incidents.process import GUARDED, command_settings
from monai_nanguard.logs import logger
from monai_nanguard.loops.threads import warn_of_other_threads
from monai_nanguard.patching import Undo, run_all

TRAINERS = {
    "ignite.engine.engine": ("Engine", ("run",)),
    "lightning.pytorch.trainer.trainer": ("Trainer", ("fit", "validate", "test", "predict")),
    "pytorch_lightning.trainer.trainer": ("Trainer", ("fit", "validate", "test", "predict")),
}

# A cache reads files before anything else is used, and the option `fill` must be in place before a file is read.
_READERS = {
    "monai.data.dataset": ("Dataset", ("__init__",)),
    "monai.transforms.io.array": ("LoadImage", ("__init__",)),
}

_waiting: list[Undo] = []


def command_options() -> dict[str, Any]:
    """The options that `nanguard run` was given, if this process runs under it."""
    return dict(command_settings().get("options", {}))


@cache
def note_guarded() -> None:
    """Tell `nanguard run` that its command has been guarded."""
    if scratch := command_settings().get("scratch"):
        with suppress(OSError):
            Path(scratch, GUARDED).touch()


def wait_for_first_use(start: Callable[[], object]) -> None:
    """Under `nanguard run`, call `start` just before the first use, except in a loader's worker."""
    if not command_settings():
        return
    logger.propagate = False  # The script's own logging may go to standard output.
    warn_of_other_threads([])
    for kind, name in ((torch.nn.Module, "__call__"), (torch.optim.Optimizer, "__init__"), (DataLoader, "__iter__")):
        _wait_for(start, kind, (name,))
    for module, (kind_name, names) in {**TRAINERS, **_READERS}.items():
        when_imported(_waiting, module, partial(_wait_in, start, kind_name, names))


def stop_waiting() -> None:
    run_all(_waiting)


def _wait_in(start: Callable[[], object], kind: str, names: tuple[str, ...], module: object) -> None:
    if hasattr(module, kind):
        _wait_for(start, getattr(module, kind), names)


def _wait_for(start: Callable[[], object], kind: type, names: tuple[str, ...]) -> None:
    for name in names:
        hooks.intercept(_waiting, kind, name, partial(_first_use, start, kind, name))


@torch_compat.skip_frame_in_compile
def _first_use(
    start: Callable[[], object], kind: type, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not _waiting:
        return call(*args, **kwargs)
    stop_waiting()
    if get_worker_info() is None:
        start()
    return vars(kind)[name](*args, **kwargs)  # Not `call`, which does not know of the guard's own hooks.
