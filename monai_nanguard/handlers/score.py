"""`finite_score`: keeps a NaN from becoming the best score for ever."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from monai_nanguard.errors import ArgumentError, ArgumentTypeError
from monai_nanguard.logs import logger
from monai_nanguard.tensors.memory import is_array, size


def finite_score(score_function: Callable[..., Any], mode: str = "max") -> Callable[..., float]:
    """Wrap a score function so that NaN and Inf become the worst possible score.

    Nothing compares as better than NaN, so ignite's `Checkpoint` keeps such a model as the best one, and
    `EarlyStopping` takes it for an improvement. A finite score is passed on as a Python number.

    Args:
        score_function: Takes the engine, and returns a number or a tensor or array of one element.
        mode: "max" if a higher score is better, as for `Checkpoint`; the worst is then -inf. "min" makes it +inf.

    Example:
        >>> ModelCheckpoint("models", score_function=finite_score(lambda engine: engine.state.metrics["dice"]))
    """
    if not callable(score_function):
        raise ArgumentTypeError(
            f"score_function must be a function of the engine, got {score_function!r}. "
            "For a metric, pass Checkpoint.get_default_score_fn(name)."
        )
    if mode not in ("max", "min"):
        raise ArgumentError(f"mode must be 'max' or 'min', got {mode!r}.")
    return FiniteScore(score_function, -math.inf if mode == "max" else math.inf)


@dataclass(frozen=True)
class FiniteScore:
    """A class and not a closure, so that a handler that holds it can still be pickled."""

    score_function: Callable[..., Any]
    worst: float

    def __call__(self, *args: Any, **kwargs: Any) -> float:
        score = self.score_function(*args, **kwargs)
        if is_array(score) and size(score) == 1:
            score = score.item()
        if not isinstance(score, Real):
            what = f"shape {tuple(score.shape)}" if is_array(score) else f"a {type(score).__name__}"
            raise ArgumentTypeError(f"score_function must return one number, got {what}. Reduce it, with a mean, say.")
        if math.isfinite(score):
            return score if isinstance(score, int) else float(score)
        logger.warning(f"The score is {score}, and counts as the worst possible one.")
        return self.worst
