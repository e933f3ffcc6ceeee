"""What the other handlers of a guarded trainer get to see."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ignite.engine import Engine, Events
from torch import nn

from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.guard.training_run import TrainingRun
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers.events import NanGuardEvents
from monai_nanguard.handlers.roles import cleans_up, finds_rate
from monai_nanguard.handlers.voiding import Abandon, calling_trainer
from monai_nanguard.incidents.records import TRAINING
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo, patched, run_all
from monai_nanguard.step.result import StepResult
from monai_nanguard.step.step import Step, StepInfo
from monai_nanguard.tensors.nests import without_large_device_tensors

_EVENTS = {
    "skipped": NanGuardEvents.STEP_SKIPPED,
    "rolled_back": NanGuardEvents.ROLLED_BACK,
    "stopped": NanGuardEvents.STOPPED,
}
_ENDINGS = (Events.TERMINATE, Events.COMPLETED)


class TrainerRun:
    """One run of a trainer."""

    def __init__(self, engine: Engine, training: TrainingRun, networks: Iterable[nn.Module]) -> None:
        self.engine, self.guarded = engine, training
        self._modules = [module for network in networks for module in network.modules()]
        self.raises = False  # Set where the guard of an evaluator asks for it.
        self._action: str | None = None
        self._last_good: tuple[Any, Any] = None, None
        self._good_steps = self._bad_steps = 0
        self._has_been_good = self._has_stopped = self._shows_last_good = False
        self._deferred: set[Callable[..., Any]] = set()
        self._undo: list[Undo] = []
        training.record_start()
        training.guard.loaders.install(self._undo, trains=True)
        training.guard.loaders.declare(self._undo, engine.state.dataloader, TRAINING)

    @property
    def optimizers(self) -> list[Any]:
        return self.guarded.context.model.parts.optimizers if self.guarded.context else []

    def ends_window(self) -> bool | None:
        return self.guarded.context.found.ends_window() if self.guarded.context else None

    def step(self, step: StepInfo, again: ReplayableStep | NoReplay) -> AbstractContextManager[Step]:
        if not self._has_been_good:  # A finder that is stopped before its first step has no rate to suggest.
            handlers = internals.handlers(self.engine, Events.ITERATION_COMPLETED)
            self.guarded.finds_rate = self.guarded.must_skip_bad_batch = any(map(finds_rate, handlers))
        return self.guarded.step(step, again)

    def act(self, result: StepResult, again: ReplayableStep | NoReplay) -> None:
        """Act on a step that was watched while the engine was still taken for an evaluator."""
        self.guarded.announce()
        self.guarded.action = self.guarded.act(result, again)

    def output_after(self, output: Any) -> Any:
        """What the engine gets as the step's output."""
        self._action = self.guarded.action
        return self._last_good[1] if self._action else output

    def recover(self, step: StepInfo, error: BaseException) -> None:
        """Ctrl-C may have come between two parts of the guard's own work."""
        if not isinstance(error, Exception):
            self.guarded.recover(step, error)

    def fire(self, event: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = self.engine.state
        if event == Events.ITERATION_COMPLETED and self._action:
            self._after_bad_step(self._action)
            (state.batch, state.output), self._shows_last_good = self._last_good, True
        elif event == Events.ITERATION_COMPLETED:
            self._good_steps += 1
            self._call(internals.handlers(self.engine, event), event, args, kwargs)
            self._has_been_good, self.guarded.must_skip_bad_batch = True, False
            self._last_good, self._shows_last_good = (state.batch, state.output), False
            context = self.guarded.context
            if context and any(device.type != "cpu" for device in context.model.parts.devices):
                self._last_good = without_large_device_tensors(self._last_good)
        elif event == Events.EPOCH_COMPLETED:
            if not self.guarded.stop and (self._good_steps or not self._bad_steps):
                self._call(internals.handlers(self.engine, event), event, args, kwargs)
            self._good_steps = self._bad_steps = 0
        elif event in _ENDINGS and not self.guarded.is_finite:
            self._call(filter(cleans_up, internals.handlers(self.engine, event)), event, args, kwargs)
        else:
            if event == Events.COMPLETED and self._has_been_good and not self.guarded.stop:
                self._call_deferred_handlers()
            self._call(internals.handlers(self.engine, event), event, args, kwargs)
        self._stop_if_asked()

    def _after_bad_step(self, action: str) -> None:
        self._action = None
        self._bad_steps += 1
        if action != "stopped":
            self._deferred.update(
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

    def _call_deferred_handlers(self) -> None:
        event = Events.ITERATION_COMPLETED
        self._call([h for h in internals.handlers(self.engine, event) if h.function in self._deferred], event, (), {})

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
                is_deferred = bool(self._deferred) and handler.filter is not None and handler.function in self._deferred
                if is_deferred:
                    self._deferred.remove(handler.function)
                modes = modes or [module.training for module in self._modules]
                try:
                    # The finder smooths each loss with the one before, unless the iteration is 1.
                    is_first = self.guarded.must_skip_bad_batch and finds_rate(handler)
                    with patched(self.engine.state, "iteration", 1) if is_first else nullcontext():
                        handler.call(self.engine, args, kwargs, filtered=not is_deferred)
                except Abandon:  # The handler may have been about to call `train()` again.
                    for module, training in zip(self._modules, modes, strict=True):
                        module.training = training
                except (TypeError, AttributeError) as error:
                    if not (self._shows_last_good and "NoneType" in str(error)):
                        raise
                    logger.warning(
                        f"A handler of {event.name} was passed over: it needs the output or the batch of the last "
                        f"step, which was bad ({error})."
                    )
        finally:
            calling_trainer.reset(token)

    def before_postprocessing(self, prediction: Any) -> None:
        if self.guarded.watch:
            self.guarded.watch.observe(prediction)

    def close(self, error: BaseException | None = None) -> BaseException | None:
        """End the run, which `error` may have cut short. Returns what to raise, now that ignite's own run is over."""
        run_all(self._undo)
        self.guarded.recorder.note_death(error)
        if error is None:
            self.guarded.finish(self.engine.state.iteration, self.engine.state.epoch)
        self.guarded.close()
        return self.guarded.stop if self.raises or self.guarded.raises else None
