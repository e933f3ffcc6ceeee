"""Constructor checks, so that a wrong argument fails where it was written and not in a worker an hour later."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from monai_nanguard.errors import ArgumentError, ArgumentTypeError

ACTIONS = ("raise", "warn", "flag")


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    """`value`, if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
    return value


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it is a finite number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}.")
    if not (math.isfinite(value) and low <= float(value) <= high):
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
        raise ArgumentError(f"{name} must be a finite number{bounds}, got {value!r}.")
    return float(value)


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def switch(name: str, value: Any) -> bool:
    """`value` as a bool. Anything else is likely a positional argument in the wrong place."""
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def several(value: Any) -> tuple[Any, ...]:
    """One item or a collection of them, as a tuple."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def per_key(keys: Sequence[Hashable], **options: Any) -> dict[Hashable, dict[str, Any]]:
    """The options for each key. An option is one value for all keys, or a sequence with one value for each key."""
    chosen: dict[Hashable, dict[str, Any]] = {key: {} for key in keys}
    for name, value in options.items():
        values = list(value) if isinstance(value, list | tuple) or np.ndim(value) == 1 else [value] * len(keys)
        if len(values) != len(keys):
            raise ArgumentError(f"{name} has {len(values)} values for the {len(keys)} keys {list(keys)}: {value!r}.")
        for key, own in zip(keys, values, strict=True):
            chosen[key][name] = own
    return chosen


def key_names(keys: Any) -> tuple[Hashable, ...]:
    """One dictionary key or several, as a tuple without repeats."""
    names = several(keys)
    if not names or not all(name is not None and isinstance(name, Hashable) for name in names):
        raise ArgumentError(f"keys must name at least one entry of the sample, such as 'image', got {keys!r}.")
    return tuple(dict.fromkeys(names))
