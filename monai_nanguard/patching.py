"""Replacing an attribute for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an instance, class or module its own attribute `name`, and afterwards put back exactly what it had."""
    before = vars(owner).get(name, _ABSENT)
    # Past __setattr__, which torch's modules use to register what they are given.
    put, drop = (setattr, delattr) if isinstance(owner, type) else (object.__setattr__, object.__delattr__)
    put(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            drop(owner, name)
        else:
            put(owner, name, before)
