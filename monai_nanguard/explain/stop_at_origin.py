"""Raises from the operator at fault, so that a debugger stops at its line with that line's values."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from types import TracebackType
from typing import Any

from torch import Tensor, nn

from monai_nanguard.errors import NanGuardError
from monai_nanguard.explain.places import is_plumbing
from monai_nanguard.explain.provenance import Provenance
from monai_nanguard.explain.replay import Replay
from monai_nanguard.explain.sandbox import Sandbox
from monai_nanguard.tensors.exceptions import is_numerical


class _Reached(BaseException):
    """No `except Exception` in the user's step may swallow this."""


class _StopAt(Sandbox):
    """Stops at the operator of this number. With none, it stops at an exception that is about bad numbers."""

    def __init__(self, order: int | None) -> None:
        super().__init__()
        self._left = order

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if self._left is not None:
            self._left -= 1
            if self._left == 0:
                raise _Reached
        return op(*args, **kwargs)

    def note_error(self, error: Exception) -> None:
        # TorchScript turns any exception from an operator into a RuntimeError.
        if self._left == 0 or is_numerical(error):
            raise _Reached().with_traceback(error.__traceback__)


def error_at_origin(replay: Replay, batch: Any, networks: Sequence[nn.Module], message: str) -> NanGuardError | None:
    """An error whose traceback ends at the line of the operator at fault, or `None` if no operator is.

    For a fault in the backward pass it is the forward operator, whose inputs can still be looked at. For NaN that
    was there before the step, it is the first operator through which that reached the result.
    """
    provenance = Provenance(networks)
    blame = provenance.blame_of(replay(batch, nullcontext(), provenance))
    if blame is None and provenance.refusal is None:
        return None
    try:
        replay(batch, nullcontext(), _StopAt((blame.forward_order or blame.order) if blame else None))
    except _Reached as reached:
        return at_users_line(reached, message)
    return None


def at_users_line(error: BaseException, message: str) -> NanGuardError:
    """An error with this one's traceback, less torch's and this package's frames at its start and its end."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    own = [at for at, entry in enumerate(entries) if not is_plumbing(entry.tb_frame.f_code.co_filename)]
    kept = None
    for entry in reversed(entries[own[0] : own[-1] + 1] if own else entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return NanGuardError(message).with_traceback(kept)
