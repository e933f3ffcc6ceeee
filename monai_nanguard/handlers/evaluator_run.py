"""What the other handlers of a guarded evaluator get to see."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric

from monai_nanguard.data.loading import PartlyLoaded
from monai_nanguard.evaluation.predictions import EndStep
from monai_nanguard.evaluation.run import Attempt
from monai_nanguard.evaluation.series import EXCLUDED_KEY, EvaluationSeries, Setting
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers.best_model import fire_without_bad_scores
from monai_nanguard.handlers.events import NanGuardEvents
from monai_nanguard.handlers.roles import cleans_up
from monai_nanguard.handlers.trainer_run import TrainerRun
from monai_nanguard.handlers.voiding import Abandon, VoidMetrics
from monai_nanguard.patching import Undo, patched, run_all
from monai_nanguard.state.discovery import DiscoveredObjects
from monai_nanguard.step.screen import Screen

_ENDINGS = (Events.TERMINATE, Events.COMPLETED)


class EvaluatorRun:
    """One validation or inference, inside a guarded `trainer` or alone."""

    def __init__(
        self,
        engine: Engine,
        validations: EvaluationSeries,
        search: Callable[[], DiscoveredObjects],
        setting: Setting,
        trainer: TrainerRun | None,
    ) -> None:
        self.engine, self._validations, self._trainer = engine, validations, trainer
        self.evaluation = validations.begin(search, setting)
        self._undo: list[Undo] = []
        self._partly_loaded: PartlyLoaded | None = None
        self._good_parts: list[tuple[Any, Any]] = []
        self._last_good: tuple[Any, Any] = None, None
        self._ends_badly = False
        validations.guard_loaders(self._undo, [engine.state.dataloader])
        if isinstance(engine.state.metrics, VoidMetrics):
            engine.state.metrics = {}
        engine.state.metrics.pop(EXCLUDED_KEY, None)

    def process(self, batch: Any, call: Callable[[Any], tuple[Any, Attempt]]) -> Any:
        """The output of a batch. `call` does the watched step, and after a bad one is given parts of the batch."""
        state, loaded, self._partly_loaded = self.engine.state, self._partly_loaded, None

        def try_batch(part: Any, positions: Sequence[int]) -> Attempt:
            if part is not batch:
                state.batch, state.output = part, None
            output, attempt = call(part)
            if not attempt.result.is_bad:
                self._good_parts.append((state.batch, output))
            return attempt

        self._good_parts = []
        given = batch if loaded is None else PartlyLoaded(batch, loaded.positions, loaded.unloaded)
        self.evaluation.run_batch(given, try_batch, state.iteration, state.epoch)
        self._validations.after_batch()
        if self._validations.can_end_now:
            self.engine.terminate()
        return self._good_parts[0][1] if self._good_parts and not self._validations.is_void else None

    def try_metrics(self, output: Any) -> Any:
        """Let copies of the metrics take a batch with a NaN label, so that one that cannot fails inside the step."""
        engine = self.engine
        if self.evaluation.has_bad_target:
            handlers = internals.handlers(engine, Events.ITERATION_COMPLETED)
            owners = [getattr(handler.unfiltered, "__self__", None) for handler in handlers]
            with patched(engine.state, "output", output), Screen(refuses=True):
                for metric in (owner for owner in owners if isinstance(owner, Metric)):
                    try:
                        spare = deepcopy(metric, {id(engine): engine})
                    except Exception:  # It holds a lock or an open file.
                        continue
                    spare.iteration_completed(engine)
        return output

    def before_postprocessing(self, prediction: Any) -> None:
        if check := self.evaluation.check:
            check.observe(prediction)
            if check.is_bad():
                raise EndStep

    def fire(self, event: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        engine, state = self.engine, self.engine.state
        if isinstance(state.batch, PartlyLoaded):
            self._partly_loaded, state.batch = state.batch, state.batch.batch
        if event == Events.ITERATION_COMPLETED:
            parts, self._good_parts = self._good_parts, []
            for state.batch, state.output in () if self._validations.is_void else parts:
                internals.fire(engine, event, *args, **kwargs)
            self._ends_badly = not parts
            # Handlers at the end may read the last batch, and the next may be left out. A GPU has no room for both.
            if parts and not self.evaluation.context.model.parts.is_on_device:
                self._last_good = state.batch, state.output
        elif event == Events.EPOCH_COMPLETED or event in _ENDINGS:
            self._fire_at_end(event, args, kwargs)
        elif self._partly_loaded is None or state.batch is not None:
            internals.fire(engine, event, *args, **kwargs)

    def _fire_at_end(self, event: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        engine, validations = self.engine, self._validations
        if validations.current and (event in _ENDINGS or engine.state.epoch >= (engine.state.max_epochs or 0)):
            self._conclude()
        # MONAI's ClassificationSaver raises if it has no prediction to save.
        has_nothing = validations.conclusion.has_empty_rank and not validations.conclusion.is_sharded
        if not validations.is_void and not (has_nothing and event == Events.EPOCH_COMPLETED):
            if self._ends_badly:
                engine.state.batch, engine.state.output = self._last_good
            fire_without_bad_scores(engine, event, args, kwargs, lacks_output=self._ends_badly)
        elif event == Events.COMPLETED:
            for handler in filter(cleans_up, internals.handlers(engine, event)):
                handler.call(engine, args, kwargs)

    def _conclude(self) -> None:
        conclusion = self._validations.conclude(self._trainer.engine.state if self._trainer else None)
        if conclusion.is_void:
            self.engine.state.metrics = VoidMetrics()
        elif conclusion.left_out and not self.evaluation.is_inference:
            self.engine.state.metrics[EXCLUDED_KEY] = conclusion.left_out
        if conclusion.stops:
            internals.fire(self.engine, NanGuardEvents.STOPPED)

    def close(self, error: BaseException | None = None) -> BaseException | None:
        """End the run, which `error` may have cut short. Returns what to raise, now that ignite's own run is over."""
        run_all(self._undo)
        validations = self._validations
        if error is None and validations.current and validations.is_void:  # Both ending events were skipped.
            self._conclude()
        is_cut_short = error is not None or validations.current is not None
        if is_cut_short:
            validations.abandon(error)
        validations.forget_training()
        if is_cut_short:
            return None
        to_raise = validations.error_to_raise()
        if self._trainer is None or not validations.is_void:
            return to_raise
        self._trainer.raises |= to_raise is not None
        return Abandon()
