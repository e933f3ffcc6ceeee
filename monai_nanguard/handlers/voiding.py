"""Keeping a trainer's handlers from the metrics of a void validation."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

# The guarded trainer whose handler is running, which is how a nested evaluator finds it.
calling_trainer: ContextVar[Any] = ContextVar("calling_trainer", default=None)


class Abandon(BaseException):
    """Ends the trainer's handler that is running. No `except Exception` in it may swallow this."""


class VoidMetrics(dict[str, Any]):
    """Stands in for an evaluator's metrics after a void validation."""

    def __missing__(self, name: str) -> Any:
        if calling_trainer.get() is not None:
            raise Abandon
        raise KeyError(f"{name}: the validation met a bad batch and has no metrics; see the guard's incidents")
