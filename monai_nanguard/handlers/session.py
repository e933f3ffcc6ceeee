"""A guard's hold on one engine: it stands between the engine and its step, its events and its run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ignite.engine import Engine, Events

from monai_nanguard.guard.journal import Ledger
from monai_nanguard.guard.step import Step, shallow_copy
from monai_nanguard.guard.training import Training
from monai_nanguard.guard.validation import Validations
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers import roles
from monai_nanguard.handlers.events import NanGuardEvents
from monai_nanguard.handlers.runs import EvaluatorRun, TrainerRun
from monai_nanguard.handlers.voiding import calling_trainer

_LAST_CHANCE = ("FORWARD_COMPLETED", "MODEL_COMPLETED")


class Session:
    """Intercepts an engine for a guard.

    Args:
        handler: The guard, if it came through `add_event_handler`. Removing that handler ends the session.
    """

    def __init__(self, engine: Engine, ledger: Ledger, handler: Any = None) -> None:
        self._engine, self.ledger, self.handler = engine, ledger, handler
        self._function = internals.step_function(engine)
        self._run: TrainerRun | EvaluatorRun | None = None
        self._validations: Validations | None = None
        self._sees_run = self._in_step = self._muted = False
        self._stale_output: Any = None
        if not internals.is_registered(engine, NanGuardEvents.STOPPED):
            engine.register_events(*NanGuardEvents, event_to_attr=dict.fromkeys(NanGuardEvents, "iteration"))
        internals.intercept(engine, self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the engine starts runs of its own."""
        return {**vars(self), "_run": None, "_validations": None, "_sees_run": False, "_stale_output": None}

    def release(self) -> None:
        self._finish()
        internals.release(self._engine, self._function)

    @property
    def is_removed(self) -> bool:
        return self.handler is not None and not self._engine.has_event_handler(self.handler)

    def run(self) -> Any:
        if self.is_removed:
            self.release()
            return internals.run(self._engine)
        self._sees_run = True
        try:
            state = internals.run(self._engine)
        except BaseException:
            self._finish()
            raise
        finally:
            self._sees_run = False
        if not internals.is_interrupted(self._engine) and (error := self._finish()):
            raise error
        return state

    def _begin(self) -> TrainerRun | EvaluatorRun:
        engine, ledger = self._engine, self.ledger
        self._finish()
        trainer, search = calling_trainer.get(), partial(roles.search, engine, self._function)
        found = search()
        if roles.is_evaluator(engine, found, ledger.options, nested=trainer is not None):
            self._validations = self._validations or Validations(ledger)
            kind = getattr(self._function, "__qualname__", type(self._function).__name__)
            name = f"{kind}/{trainer.engine.state.iteration if trainer else ''}"
            self._validations.begin(found, trainer.guarded if trainer else None, name, roles.looks_sharded(engine))
            self._run = EvaluatorRun(engine, self._validations, trainer, ledger.options.raise_on_stop)
        else:
            ledger.resumed |= trainer is not None and trainer.guarded.ledger is ledger  # That run is not over.
            training = Training(ledger, search, shields_handlers=True)
            self._run = TrainerRun(engine, training, (*ledger.options.networks, *found.networks))
        return self._run

    def _finish(self) -> BaseException | None:
        run, self._run, self._stale_output = self._run, None, None
        return run.close() if run else None

    def process(self, engine: Engine, batch: Any) -> Any:
        if self.is_removed:
            self.release()
            return self._function(engine, batch)
        return self._judge(partial(self._function, engine, batch), self._again, batch)

    def _judge(self, call: Any, again: Any, batch: Any) -> Any:
        run, state = self._run or self._begin(), self._engine.state
        self._stale_output, self._in_step = state.output, True
        try:
            return run.process(
                Step(call, again, shallow_copy(batch), state.iteration, state.epoch, self._peek, self._judged)
            )
        finally:
            self._stale_output, self._in_step = None, False

    def judge_finished_step(self) -> None:
        """For a guard that first hears of its engine when a step is over. It can stop, but undo nothing."""
        state, event = self._engine.state, self._engine.last_event_name
        output = state.output
        state.output = self._judge(lambda: output, "the guard was first called after this step", state.batch)
        if not self.ledger.last_step_ok:
            internals.cut_short(self._engine, event)
            self.fire(Events.ITERATION_COMPLETED)

    def _judged(self, output: Any) -> Any:
        """An `EnsembleEvaluator` has several predictions under keys of its own, beside labels that may hold NaN."""
        keys = getattr(self._engine, "pred_keys", None)
        if keys and isinstance(output, list):
            return list(map(self._judged, output))
        if keys and isinstance(output, Mapping):
            return {"pred": {key: output[key] for key in ("pred", *keys) if key in output}}
        return output

    def _peek(self) -> Any:
        """MONAI's engines show the prediction and the loss during the step, before postprocessing can hide a NaN."""
        output, transform = self._engine.state.output, self.ledger.options.output_transform
        if output is self._stale_output or not isinstance(output, Mapping) or not roles.is_monai(self._engine):
            return None
        if transform is None:
            shown = self._judged(output)
            return {"loss": shown.get("loss"), "pred": shown.get("pred")}
        for shape in (output, [output]):  # The transform may be written for a decollated output.
            with suppress(Exception):
                return transform(shape)
        return None

    def _again(self, batch: Any) -> Any:
        state = self._engine.state
        before, self._muted = dict(vars(state)), True
        state.batch, state.output = batch, self._stale_output
        try:
            return self._function(self._engine, batch)
        finally:
            # The output stays for `_peek`; the run replaces it before any handler can look.
            output, self._muted = state.output, False
            vars(state).clear()
            vars(state).update(before, output=output)

    def fire(self, event: Any, *args: Any, **kwargs: Any) -> None:
        engine = self._engine
        if self._muted:
            return
        if event == Events.STARTED and not self._in_step:
            self._begin()
        run = self._run
        if run is None or self._in_step or event == Events.EXCEPTION_RAISED:
            if run and run.guarded.transaction and getattr(event, "name", None) in _LAST_CHANCE:
                run.guarded.transaction.observe()
            internals.fire(engine, event, *args, **kwargs)
            return
        run.fire(event, args, kwargs)
        # A guard that was attached in mid-run has no hold on that run's end, and this is the closest it gets.
        if event == Events.COMPLETED and not self._sees_run and (error := self._finish()):
            internals.forget_run(engine)
            raise error
