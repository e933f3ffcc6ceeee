"""How a transform or a dataset tells a guard about a file. It may run in a worker, or before any guard exists."""

from __future__ import annotations

import threading
from collections import deque

from monai_nanguard.incidents.records import AffectedFile

_MOST_WAITING = 4096
_MOST_CACHED = 100_000


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.notes: deque[AffectedFile] = deque(maxlen=_MOST_WAITING)


waiting = _Waiting()  # The notes that this thread has left.
_of_other_threads: dict[str, AffectedFile] = {}


def leave(note: AffectedFile) -> None:
    """Leave a note, which travels with the batch that is being loaded."""
    waiting.notes.append(note)
    is_caching = threading.current_thread() is not threading.main_thread()  # MONAI fills its caches on threads.
    if note.name and is_caching and len(_of_other_threads) < _MOST_CACHED:
        _of_other_threads[note.name] = note


def take() -> list[AffectedFile]:
    """Return and forget the notes that this thread has left."""
    notes = list(waiting.notes)
    waiting.notes.clear()
    return notes


def from_caching() -> dict[str, AffectedFile]:
    """The notes that were left while a cache was filled, by file."""
    return _of_other_threads
