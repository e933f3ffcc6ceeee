"""What the other handlers of a guarded trainer or evaluator get to see."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ignite.engine import Engine, Events
from torch import nn

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.guard.step import Step
from monai_nanguard.guard.training import Training
from monai_nanguard.guard.validation import Validations
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers.events import NanGuardEvents
from monai_nanguard.handlers.roles import cleans_up
from monai_nanguard.handlers.voiding import Abandon, VoidMetrics, calling_trainer

_EVENTS = {
    "skipped": NanGuardEvents.STEP_SKIPPED,
    "rolled_back": NanGuardEvents.ROLLED_BACK,
    "stopped": NanGuardEvents.STOPPED,
}
_ENDINGS = (Events.TERMINATE, Events.COMPLETED)


class TrainerRun:
    """One run of a trainer."""

    def __init__(self, engine: Engine, training: Training, networks: Iterable[nn.Module]) -> None:
        self.engine, self.guarded = engine, training
        self._modules = [module for network in networks for module in network.modules()]
        self.raises = training.ledger.options.raise_on_stop
        self._action: str | None = None
        self._last_good: tuple[Any, Any] = None, None
        self._good_steps = self._bad_steps = 0
        self._has_been_good = self._has_stopped = False
        self._owed: set[Callable[..., Any]] = set()

    def process(self, step: Step) -> Any:
        outcome = self.guarded.step(step)
        self._action = outcome.action
        return self._last_good[1] if outcome.action else outcome.output

    def fire(self, event: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = self.engine.state
        if event == Events.ITERATION_COMPLETED and self._action:
            self._after_bad_step(self._action)
            state.batch, state.output = self._last_good
        elif event == Events.ITERATION_COMPLETED:
            self._good_steps += 1
            self._has_been_good = True
            self._call(internals.handlers(self.engine, event), event, args, kwargs)
            self._last_good = state.batch, state.output
        elif event == Events.EPOCH_COMPLETED:
            if not self.guarded.stop and (self._good_steps or not self._bad_steps):
                self._call(internals.handlers(self.engine, event), event, args, kwargs)
            self._good_steps = self._bad_steps = 0
        elif event in _ENDINGS and not self.guarded.is_finite:
            self._call(filter(cleans_up, internals.handlers(self.engine, event)), event, args, kwargs)
        else:
            if event == Events.COMPLETED and self._has_been_good and not self.guarded.stop:
                self._pay_what_is_owed()
            self._call(internals.handlers(self.engine, event), event, args, kwargs)
        self._stop_if_asked()

    def _after_bad_step(self, action: str) -> None:
        self._action = None
        self._bad_steps += 1
        if action != "stopped":
            self._owed.update(
                h.function for h in internals.handlers(self.engine, Events.ITERATION_COMPLETED) if self._is_due(h)
            )
            self._call(internals.handlers(self.engine, _EVENTS[action]), _EVENTS[action], (), {})
        self._stop_if_asked()

    def _is_due(self, handler: internals.Handler) -> bool:
        """Whether a handler's filter picks out this very iteration. A mere `before` or `after` does not."""
        picks = handler.filter
        if picks is None or ".before_and_after" in getattr(picks, "__qualname__", ""):
            return False
        try:
            return bool(picks(self.engine, self.engine.state.iteration))
        except Exception:  # A filter of the user's may read an output that this step does not have.
            return False

    def _pay_what_is_owed(self) -> None:
        event = Events.ITERATION_COMPLETED
        self._call([h for h in internals.handlers(self.engine, event) if h.function in self._owed], event, (), {})

    def _stop_if_asked(self) -> None:
        if self.guarded.stop and not self._has_stopped:
            self._has_stopped = True
            self.engine.terminate()
            self._call(internals.handlers(self.engine, NanGuardEvents.STOPPED), NanGuardEvents.STOPPED, (), {})

    def _call(
        self, handlers: Iterable[internals.Handler], event: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.engine.last_event_name = event
        token, modes = calling_trainer.set(self), None
        try:
            for handler in handlers:
                if self.guarded.stop and event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
                    break
                owed = bool(self._owed) and handler.filter is not None and handler.function in self._owed
                if owed:
                    self._owed.remove(handler.function)
                modes = modes or [module.training for module in self._modules]
                try:
                    handler.call(self.engine, args, kwargs, filtered=not owed)
                except Abandon:  # The handler may have been about to call `train()` again.
                    for module, training in zip(self._modules, modes, strict=True):
                        module.training = training
        finally:
            calling_trainer.reset(token)

    def close(self) -> BaseException | None:
        """End the run. Returns what to raise, now that ignite's own run is over."""
        self.guarded.close()
        return self.guarded.stop if self.raises else None


class EvaluatorRun:
    """One run of an evaluator, inside a guarded `trainer` or alone."""

    def __init__(self, engine: Engine, validations: Validations, trainer: TrainerRun | None, raises: bool) -> None:
        self.engine, self.guarded, self._trainer, self._raises = engine, validations, trainer, raises
        self._last_good: Any = None
        self._is_concluded = False
        if isinstance(engine.state.metrics, VoidMetrics):
            engine.state.metrics = {}

    def process(self, step: Step) -> Any:
        outcome = self.guarded.step(step)
        if outcome.action and not self.guarded.must_go_on:
            self.engine.terminate()
        self._last_good = self._last_good if outcome.action else outcome.output
        return self._last_good

    def fire(self, event: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        last_epoch = event == Events.EPOCH_COMPLETED and self.engine.state.epoch >= (self.engine.state.max_epochs or 0)
        if (last_epoch or event in _ENDINGS) and not self._is_concluded:
            self._conclude()
        hidden = (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, *_ENDINGS)
        if not self.guarded.is_void or event not in hidden:
            internals.fire(self.engine, event, *args, **kwargs)
        elif event == Events.COMPLETED:
            for handler in filter(cleans_up, internals.handlers(self.engine, event)):
                handler.call(self.engine, args, kwargs)

    def _conclude(self) -> None:
        self._is_concluded = True
        if self.guarded.conclude(self._trainer.engine.state if self._trainer else None):
            self.engine.state.metrics = VoidMetrics()
            if self.guarded.stop:
                internals.fire(self.engine, NanGuardEvents.STOPPED)

    def close(self) -> BaseException | None:
        """End the run. Returns what to raise, now that ignite's own run is over."""
        if not self.guarded.is_void:
            return None
        stop: TrainingStopped | None = self.guarded.stop if self._raises else None
        if self._trainer is None:
            return stop
        self._trainer.raises |= stop is not None
        return Abandon()
