"""A guard's hold on one engine: it stands between the engine and its step, its events and its run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ignite.engine import Engine, Events

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.evaluation.run import Attempt
from monai_nanguard.evaluation.series import EvaluationSeries, Setting
from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.training_run import TrainingRun
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers import roles
from monai_nanguard.handlers.evaluator_run import EvaluatorRun
from monai_nanguard.handlers.events import NanGuardEvents
from monai_nanguard.handlers.trainer_run import TrainerRun
from monai_nanguard.handlers.voiding import calling_trainer
from monai_nanguard.step.step import StepInfo, length_of
from monai_nanguard.tensors.nests import shallow_copy

_LAST_CHANCE = ("FORWARD_COMPLETED", "MODEL_COMPLETED")


class _ReachedOptimizer(Exception):
    """Carries the output and the result of a step which has shown that its engine is a trainer."""


class GuardedEngine:
    """Intercepts an engine for a guard.

    Args:
        handler: The guard, if it came through `add_event_handler`. Removing that handler takes the guard off.

    Attributes:
        role: The engine's role, if the user gave one or a step has shown it.
        has_trained: Whether it has run as a trainer.
    """

    def __init__(self, engine: Engine, guard: GuardState, handler: Any = None) -> None:
        self._engine, self.guard, self.handler = engine, guard, handler
        self.role: str | None = None
        self.has_trained = False
        internals.check_contract()
        self._function = internals.step_function(engine)
        self._run: TrainerRun | EvaluatorRun | None = None
        self._validations: EvaluationSeries | None = None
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

    @property
    def failure(self) -> TrainingStopped | None:
        """What the engine's latest validation or inference failed to deliver."""
        return self._validations.conclusion.failure if self._validations else None

    def wait_for_ranks(self) -> None:
        """Wait for those that took part in the latest validation or inference."""
        if self._validations:
            self._validations.wait_for_ranks()

    def run(self) -> Any:
        if self.is_removed:
            self.release()
            return internals.run(self._engine)
        self._sees_run = True
        try:
            state = internals.run(self._engine)
        except BaseException as death:
            self._finish(death)
            raise
        finally:
            self._sees_run = False
        if not internals.is_interrupted(self._engine) and (error := self._finish()):
            raise error
        return state

    def _begin(self) -> TrainerRun | EvaluatorRun:
        engine, guard = self._engine, self.guard
        self._finish()
        trainer, search = calling_trainer.get(), partial(roles.search, engine, self._function)
        found = search()
        outer = trainer.optimizers if trainer else None
        role = self.role or roles.guess_role(engine, found, guard.options, outer)
        if self.role is None and role == "evaluator" and trainer is None and roles.only_writes(engine, self._function):
            role = "inference"
        if role == "trainer":
            self.has_trained = True
            guard.resumed |= trainer is not None and trainer.guarded.guard is guard  # That run is not over.
            search = partial(roles.search_with_handlers, engine, self._function)
            self._run = TrainerRun(engine, TrainingRun(guard, search), (*guard.options.networks, *found.networks))
            return self._run
        self._validations = self._validations or EvaluationSeries(guard)
        kind = getattr(self._function, "__qualname__", type(self._function).__name__)
        name = f"{kind}/{trainer.engine.state.iteration if trainer else ''}"
        setting = Setting(name, trainer.guarded if trainer else None, role == "inference", roles.looks_sharded(engine))
        self._run = EvaluatorRun(engine, self._validations, search, setting, trainer)
        return self._run

    def _finish(self, error: BaseException | None = None) -> BaseException | None:
        run, self._run, self._stale_output = self._run, None, None
        return run.close(error) if run else None

    def process(self, engine: Engine, batch: Any) -> Any:
        if self.is_removed:
            self.release()
            return self._function(engine, batch)
        return self._judge(partial(self._function, engine), ReplayableStep(self._again, self._peek), batch)

    def _judge(self, call: Callable[[Any], Any], again: ReplayableStep | NoReplay, batch: Any) -> Any:
        run = self._run or self._begin()
        self._stale_output, self._in_step = self._engine.state.output, True
        try:
            if isinstance(run, TrainerRun):
                return self._train(run, call, again, batch)
            try:
                return run.process(batch, partial(self._evaluate, run, call, again))
            except _ReachedOptimizer as signal:
                output, result = signal.args
            self.role = "trainer"
            trainer = self._begin()
            assert isinstance(trainer, TrainerRun)
            trainer.act(result, again)
            return trainer.output_after(output)
        finally:
            self._stale_output, self._in_step = None, False

    def _step(self, batch: Any, ends_window: Callable[[], bool | None] = lambda: None) -> StepInfo:
        state = self._engine.state
        return StepInfo(
            shallow_copy(batch),
            state.iteration,
            state.epoch,
            self._peek,
            ends_window,
            has_handlers=True,
            pass_length=self._pass_length,
        )

    def _pass_length(self) -> float:
        state = self._engine.state
        length = length_of(state.dataloader)
        return length if length < math.inf else state.epoch_length or length

    def _train(self, run: TrainerRun, call: Callable[[Any], Any], again: ReplayableStep | NoReplay, batch: Any) -> Any:
        step, output = self._step(batch, run.ends_window), None
        try:
            with run.step(step, again) as watch:
                output = call(batch)
                watch.observe(self._checked(output))
            return run.output_after(output)
        except BaseException as error:
            run.recover(step, error)
            raise

    def _evaluate(
        self, run: EvaluatorRun, call: Callable[[Any], Any], again: ReplayableStep | NoReplay, batch: Any
    ) -> tuple[Any, Attempt]:
        may_train = self._may_become_trainer()
        step = self._step(batch)
        output, attempt = run.evaluation.watch(
            step, lambda: run.try_metrics(call(batch)), self._checked, again, may_train
        )
        if may_train and attempt.result.updates:
            raise _ReachedOptimizer(output, attempt.result)
        return output, attempt

    def _may_become_trainer(self) -> bool:
        """A MONAI evaluator that steps an optimizer adapts at test time."""
        return self.role is None and not roles.is_monai(self._engine, "Evaluator")

    def judge_finished_step(self) -> None:
        """For a guard that first hears of its engine when a step is over. It can stop, but undo nothing."""
        state, event = self._engine.state, self._engine.last_event_name
        output = state.output
        state.output = self._judge(lambda batch: output, NoReplay.SEEN_TOO_LATE, state.batch)
        if not self.guard.last_step_ok:
            internals.cut_short(self._engine, event)
            self.fire(Events.ITERATION_COMPLETED)

    def _checked(self, output: Any) -> Any:
        return (self.guard.options.output_transform or self._predictions)(output)

    def _predictions(self, output: Any) -> Any:
        """An `EnsembleEvaluator` has several predictions under keys of its own, beside labels that may hold NaN."""
        keys = getattr(self._engine, "pred_keys", None)
        if keys and isinstance(output, list):
            return list(map(self._predictions, output))
        if keys and isinstance(output, Mapping):
            return {"pred": {key: output[key] for key in ("pred", *keys) if key in output}}
        return output

    def _peek(self) -> Any:
        """MONAI's engines show the prediction and the loss during the step, before postprocessing can hide a NaN."""
        output, transform = self._engine.state.output, self.guard.options.output_transform
        if output is self._stale_output or not isinstance(output, Mapping) or not roles.is_monai(self._engine):
            return None
        if transform is None:
            shown = self._predictions(output)
            return {"pred": None, **shown}
        for shape in (output, [output]):  # The transform may be written for a decollated output.
            with suppress(Exception):
                return transform(shape)
        return None

    def _again(self, batch: Any) -> Any:
        state = self._engine.state
        before, self._muted = dict(vars(state)), True
        state.batch, state.output = batch, self._stale_output
        try:
            output = self._function(self._engine, batch)
            # With its handlers muted a MONAI engine does not decollate, so `_peek` stands in for its output.
            return None if self._peek() is not None else self._checked(output)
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
            if run and getattr(event, "name", None) in _LAST_CHANCE:
                run.before_postprocessing(self._peek())
            elif isinstance(run, TrainerRun) and event == Events.EXCEPTION_RAISED:
                run.guarded.recorder.note_death(args[0])  # A handler may swallow it. A later step takes this back.
            internals.fire(engine, event, *args, **kwargs)
            return
        run.fire(event, args, kwargs)
        # A guard that was attached in mid-run has no hold on that run's end, and this is the closest it gets.
        if event == Events.COMPLETED and not self._sees_run and (error := self._finish()):
            internals.forget_run(engine)
            raise error
