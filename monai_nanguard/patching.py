"""Temporary changes to objects, which are undone even if Ctrl-C comes while they are being undone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Undo = Callable[[], object]

_ABSENT = object()


@contextmanager
def undoing() -> Iterator[list[Undo]]:
    """A list of functions that are called at the end, last first. One that is interrupted is called again."""
    undo: list[Undo] = []
    try:
        yield undo
    finally:
        failure: BaseException | None = None
        while undo:
            try:
                undo[-1]()
            except BaseException as error:
                is_first, failure = failure is None, failure or error
                if is_first and not isinstance(error, Exception):
                    continue
            del undo[-1]
        if failure is not None:
            raise failure


def run_all(undo: list[Undo]) -> None:
    """Call and remove the functions of a list that outlives any `with` block, last first."""
    while undo:
        undo[-1]()
        del undo[-1:]


def set_until(undo: list[Undo], owner: Any, name: str, value: Any) -> None:
    """Give an instance or module its own attribute `name`, until `undo` puts back exactly what it had."""
    table = vars(owner)  # Past __setattr__, which torch's modules use to register what they are given.
    before = table.get(name, _ABSENT)
    undo.append(lambda: table.pop(name, None) if before is _ABSENT else table.update({name: before}))
    table[name] = value


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """`set_until` for the length of a `with` block."""
    with undoing() as undo:
        set_until(undo, owner, name, value)
        yield
