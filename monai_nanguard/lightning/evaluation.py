"""Guards the loop in which Lightning validates, tests or predicts."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.evaluation.run import Attempt, EvaluationRun
from monai_nanguard.evaluation.series import EXCLUDED_KEY, EvaluationSeries, Setting
from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.guard.base import Guard, GuardState
from monai_nanguard.guard.training_run import TrainingRun
from monai_nanguard.lightning import accumulators, internals
from monai_nanguard.lightning.fit import ignore, muted
from monai_nanguard.patching import Undo, run_all, set_until, undoing
from monai_nanguard.state.discovery import DiscoveredObjects, discover
from monai_nanguard.step.step import StepInfo
from monai_nanguard.tensors.nests import shallow_copy

# A step also returns and logs scores, and parts of a loss, which are NaN in healthy runs.
_LOSS = re.compile(r"((val|valid|validation|test)[_/.-]?)?loss")
_PREDICTIONS = ("pred", "preds", "logits")
_MONITORING_HOOKS = ("on_validation_end", "on_train_epoch_end")
_NEVER = 2**62


class _Withheld(BaseException):
    """Leaves Lightning's work on a batch before the hooks that would get the bad output."""


class GuardedLoop:
    """The validations of one `fit`, or one `validate`, `test` or `predict`.

    Attributes:
        training: The training that the validations are a part of, once it has begun.
        to_raise: What to raise once Lightning has finished.
    """

    def __init__(self, trainer: Any, loop: internals.Loop, guard: GuardState) -> None:
        self._trainer, self._loop, self._guard = trainer, loop, guard
        self._module = trainer.lightning_module
        self._torchmetrics: list[Any] = []
        self._validations = EvaluationSeries(guard)
        self.training: TrainingRun | None = None
        self.to_raise: TrainingStopped | None = None
        self._metric_names: set[str] = set()
        self._patches: list[Undo] = []
        self._until_next_score: list[Undo] = []
        loop.wrap(self._patches, run=self._run)

    def close(self, error: BaseException | None) -> None:
        for undo in (self._until_next_score, self._patches):
            run_all(undo)
        if error is not None and self.training is None:
            self._validations.abandon(error)

    def _run(self, run: Callable[[], Any]) -> Any:
        with undoing() as undo:
            self._loop.wrap(undo, open_loaders=partial(self._begin, undo), batch=self._batch, end=self._end)
            if not self._loop.predicts:
                hooks = {"epoch_end_hooks": self._epoch_end_hooks, "end_hooks": self._end_hooks}
                self._loop.wrap(undo, sync_metrics=self._sync_metrics, **hooks)
                self._loop.wrap_metrics(undo, self._void_metrics)
            return run()

    def _begin(self, undo: list[Undo], open_loaders: Callable[[], None]) -> None:
        trainer = self._trainer
        setting = Setting(
            f"lightning/{self._loop.step_name}/{trainer.global_step}",
            self.training,
            is_inference=self._loop.predicts,
            looks_sharded=True,
            may_stop=False,
            is_trial=trainer.sanity_checking,
            containers=(self._module,),
        )
        self._validations.begin(self._found, setting)
        self._torchmetrics = accumulators.torchmetrics_of(self._module)
        self._validations.guard_loaders(undo, self._loop.loaders)
        open_loaders()

    def _found(self) -> DiscoveredObjects:
        found = discover(getattr(self._module, self._loop.step_name), opaque=(Guard, type(self._trainer)))
        found.networks = [self._trainer.strategy.model]
        return found

    def _batch(self, run: Callable[..., None], batch: Any, index: int, loader_index: int, iterator: Any) -> None:
        evaluation = self._validations.current
        assert evaluation is not None
        count_one_batch, good_steps = self._loop.count_one_batch(), evaluation.findings.good_steps

        def try_batch(part: Any, positions: Sequence[int]) -> Attempt:
            step = StepInfo(None if iterator else shallow_copy(part), index + 1, self._trainer.current_epoch)
            call = _StepCall(self._loop, self._trainer, evaluation, step, loader_index, positions)
            return call.through(partial(run, part, index, loader_index, iterator), self._torchmetrics, bool(iterator))

        evaluation.run_batch(batch, try_batch, index + 1, self._trainer.current_epoch)
        if not self._guard.last_step_ok or evaluation.findings.good_steps != good_steps + 1:
            count_one_batch()
        self._validations.after_batch()
        if self._loop.predicts and self._validations.can_end_now:
            raise StopIteration  # The policy is "stop", and this is how the loop learns that its batches are used up.

    def _conclude(self) -> None:
        if self._validations.current:
            conclusion = self._validations.conclude()
            if conclusion.has_empty_rank and conclusion.is_sharded and self._loop.logs:
                self._loop.logs.clear()  # The ranks must sync the same metrics, and one has none.

    def _sync_metrics(self, sync: Callable[[], None]) -> None:
        if self._loop.was_last_batch:
            self._conclude()
        sync()

    def _end(self, end: Callable[[], Any]) -> Any:
        self._conclude()
        conclusion, trainer = self._validations.conclusion, self._trainer
        if self._loop.predicts:
            outputs, self.to_raise = end(), self._validations.error_to_raise()
            return outputs
        run_all(self._until_next_score)
        for table in self._loop.published_metrics:
            table.pop(EXCLUDED_KEY, None)
            if conclusion.is_void and not trainer.sanity_checking:
                table.update({name: _nan_like(table[name]) for name in self._metric_names & set(table)})
        is_counted = conclusion.left_out and not conclusion.is_void and not trainer.sanity_checking
        if is_counted:
            trainer.callback_metrics[EXCLUDED_KEY] = torch.tensor(float(conclusion.left_out))
        outputs = end()
        for table in outputs if is_counted else ():
            table[EXCLUDED_KEY] = float(conclusion.left_out)
        return outputs

    def _void_metrics(self, table: dict[str, Any]) -> None:
        """A score from bad predictions may look plausible. A missing one would make code that reads it raise."""
        self._metric_names.update(table)
        if self._validations.is_void:
            table.update({name: _nan_like(value) for name, value in table.items()})

    def _epoch_end_hooks(self, hooks: Callable[[], None]) -> None:
        """They usually reduce what the steps have collected, and raise if that is nothing."""
        conclusion = self._validations.conclusion
        if not conclusion.has_empty_rank:
            hooks()
        elif not conclusion.is_sharded:
            with suppress(Exception):
                hooks()

    def _end_hooks(self, hooks: Callable[[], None]) -> None:
        if self._validations.is_void and self.training is not None:
            self._pass_over_monitors()
        hooks()

    def _pass_over_monitors(self) -> None:
        trainer, undo = self._trainer, self._until_next_score

        def is_void(monitor: Any) -> bool:
            return isinstance(monitor, str) and (monitor in self._metric_names or is_lost(monitor))

        def is_lost(monitor: str) -> bool:
            return self._validations.conclusion.has_empty_rank and monitor not in trainer.callback_metrics

        for callback in trainer.callbacks:
            if is_void(getattr(callback, "monitor", None)) and not internals.save_only_last(undo, callback):
                for hook in _MONITORING_HOOKS:
                    set_until(undo, callback, hook, ignore)
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and is_void(config.monitor):
                set_until(undo, config, "frequency", _NEVER)


class _StepCall:
    """One call of the module's step. It is watched inside the strategy's wrappers, which must run to their end."""

    def __init__(
        self,
        loop: internals.Loop,
        trainer: Any,
        evaluation: EvaluationRun,
        step: StepInfo,
        loader_index: int,
        positions: Sequence[int],
    ) -> None:
        self._loop, self._trainer, self._evaluation, self._step = loop, trainer, evaluation, step
        self._loader_index, self._positions = loader_index, positions
        self._attempt: Attempt

    def through(self, run_batch: Callable[[], None], metrics: list[Any], draws_data: bool) -> Attempt:
        """Let Lightning do its work on the batch, with the hooks after the step only if the step is good."""
        module, strategy, name = self._trainer.lightning_module, self._trainer.strategy, self._loop.step_name
        own = getattr(module, name)
        watched = wraps(own)(partial(self._watched, own, metrics, draws_data))
        with undoing() as undo, suppress(_Withheld):
            set_until(undo, strategy, name, partial(self._around_strategy, getattr(strategy, name), watched))
            run_batch()
        return self._attempt

    def _around_strategy(self, step: Callable[..., Any], watched: Callable[..., Any], *args: Any) -> Any:
        with undoing() as undo:
            set_until(undo, self._trainer.lightning_module, self._loop.step_name, watched)
            output = step(*args)
        is_bad = self._attempt.result.is_bad
        if self._loop.predicts:
            self._loop.narrow_indices(self._loader_index, None if is_bad else self._positions)
        if is_bad:
            raise _Withheld
        return output

    def _watched(self, step: Callable[..., Any], metrics: list[Any], draws_data: bool, *args: Any) -> Any:
        evaluation = self._evaluation
        undo = self._keep(metrics) if evaluation.leaves_out else []
        again = NoReplay.DRAWS_DATA if draws_data else ReplayableStep(partial(self._again, step, args[1:], metrics))
        output, self._attempt = evaluation.watch(self._step, partial(step, *args), self._checked, again)
        if self._attempt.may_be_overflow or (self._attempt.result.is_bad and evaluation.can_leave_out(self._attempt)):
            run_all(undo)
        return output

    def _keep(self, metrics: list[Any]) -> list[Undo]:
        logs = [] if self._loop.logs is None else [internals.keep_logs(self._loop.logs)]
        collected = accumulators.keep_collected(self._trainer.lightning_module)
        return [*logs, *accumulators.keep_metrics(metrics), *collected]

    def _checked(self, output: Any) -> Any:
        is_void = self._evaluation.findings.fatal is not None  # The logged totals may then stay NaN.
        return self._pick(output, {} if is_void else self._loop.logged_totals())

    def _pick(self, output: Any, logged: Mapping[str, Any]) -> Any:
        if self._loop.predicts:
            return output
        named = output if isinstance(output, Mapping) else {"loss": output} if isinstance(output, Tensor) else {}
        losses = [value for name, value in (*named.items(), *logged.items()) if _LOSS.fullmatch(str(name))]
        predictions = [named[name] for name in _PREDICTIONS if name in named]
        return {key: v[0] if len(v) == 1 else v for key, v in (("loss", losses), ("pred", predictions))}

    def _again(self, step: Callable[..., Any], rest: tuple[Any, ...], metrics: list[Any], batch: Any) -> Any:
        logged: dict[str, Any] = {}
        with undoing() as undo, muted(self._trainer, logged), self._loop.precision():
            undo += self._keep(metrics)
            return self._pick(step(self._loop.to_device(batch, self._loader_index), *rest), logged)


def _nan_like(value: Any) -> Any:
    return torch.full_like(value, math.nan, dtype=torch.float32) if isinstance(value, Tensor) else math.nan
