"""Keeps a non-finite score from becoming, or staying, the best one that an evaluator's handlers have seen."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EarlyStopping

from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers.score import FiniteScore
from monai_nanguard.handlers.voiding import calling_trainer
from monai_nanguard.logs import logger
from monai_nanguard.patching import set_until, undoing
from monai_nanguard.tensors.memory import is_array, size


class _BadScore(Exception):
    """Ends the handler that asked for the score."""


def fire_without_bad_scores(
    engine: Engine, event: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lacks_output: bool
) -> None:
    """Fire an event, and pass over the checkpoints and early stoppers whose score is NaN or Inf.

    With `lacks_output`, the last batch was left out, and a handler that fails for want of it is passed over too.
    """
    engine.last_event_name, state = event, engine.state
    if _is_bad(getattr(state, "best_metric", None)):  # As loaded from the checkpoint of an unguarded run.
        vars(state).update(best_metric=-1, best_metric_epoch=-1)
    for handler in internals.handlers(engine, event):
        best = {name: value for name, value in vars(state).items() if name in ("best_metric", "best_metric_epoch")}
        with undoing() as undo:
            for scorer in _scorers(handler.owner):
                _forget_bad_best(scorer)
                set_until(undo, scorer, "score_function", partial(_checked, scorer, scorer.score_function))
            try:
                handler.call(engine, args, kwargs)
            except _BadScore as score:
                logger.warning(f"The score is {score}, so {type(handler.owner).__name__} passes over this validation.")
            except (TypeError, AttributeError) as error:
                if not (lacks_output and state.output is None and "NoneType" in str(error)):
                    raise
                logger.warning(f"A handler of {event.name} was passed over: the last batch was left out ({error}).")
        if _is_bad(getattr(state, "best_metric", None)):
            vars(state).update(best)


def _scorers(owner: Any) -> list[Any]:
    """ignite's own handlers, which MONAI's `CheckpointSaver` and `EarlyStopHandler` hold as attributes."""
    parts = (owner, *getattr(owner, "__dict__", {}).values())
    scorers = (part for part in parts if isinstance(part, Checkpoint | EarlyStopping) and part.score_function)
    return [scorer for scorer in scorers if not isinstance(scorer.score_function, FiniteScore)]


def _checked(scorer: Any, score_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    score = score_function(*args, **kwargs)
    if isinstance(scorer, Checkpoint) and (trainer := calling_trainer.get()):
        trainer.guarded.count_score(not _is_bad(score))
    if _is_bad(score):
        raise _BadScore(float(score))
    return score


def _forget_bad_best(scorer: Any) -> None:
    if isinstance(scorer, EarlyStopping):
        if _is_bad(scorer.best_score):
            scorer.best_score = None
        return
    state = scorer.state_dict()
    for key, saved in state.items():
        if isinstance(saved, list) and any(_is_bad(score) and score != -math.inf for score, _ in saved):
            ranked = sorted((-math.inf if _is_bad(score) else score, file) for score, file in saved)
            scorer.load_state_dict({**state, key: ranked})


def _is_bad(score: Any) -> bool:
    return (isinstance(score, Real) or (is_array(score) and size(score) == 1)) and not math.isfinite(score)
