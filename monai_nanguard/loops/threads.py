"""Which guard a thread's calls belong to, and a warning for a thread that trains without one."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from monai_nanguard import torch_compat
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo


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


def warn_of_other_threads(undo: list[Undo]) -> None:
    """This thread is guarded. Until `undo` is run, warn once if an optimizer steps on one that is not."""
    _thread.is_guarded, has_other_callers, is_on = True, False, True
    _warned.clear()

    @torch_compat.never_compiled
    def hook(optimizer: Any, *_: Any) -> None:
        nonlocal has_other_callers
        has_other_callers |= threading.get_ident() != own
        if is_on and not (_thread.is_guarded or _thread.owner or _warned.is_set()):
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
