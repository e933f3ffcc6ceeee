"""All use of the private parts of Lightning and torchmetrics. tests/lightning/test_internals.py is the contract.

Without a part that training needs, `fit` is refused. Any other costs only its own feature, with a warning.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from monai_nanguard.errors import NanGuardError
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo, set_until

TRAINING_PARTS = (
    "fit_loop.epoch_loop.automatic_optimization.run",
    "fit_loop.epoch_loop.manual_optimization.run",
    "fit_loop.epoch_loop.manual_optimization.on_run_end",
    "fit_loop.epoch_loop.total_batch_idx",
    "fit_loop.epoch_loop.min_steps",
    "fit_loop.epoch_loop._results",
    "fit_loop.min_epochs",
    "fit_loop._should_accumulate",
)
_LOOP_PARTS = ("run", "reset", "on_run_end", "batch_progress", "_combined_loader", "_results")
EVALUATION_PARTS = (
    *_LOOP_PARTS,
    *("_evaluation_step", "_store_dataloader_outputs", "_on_evaluation_epoch_end", "_on_evaluation_end"),
    *("_logged_outputs",),
)
PREDICTION_PARTS = (*_LOOP_PARTS, "_predict_step", "epoch_batch_indices", "current_batch_indices")
_LOOPS = {
    "fit": "fit_loop.epoch_loop.val_loop",
    "validate": "validate_loop",
    "test": "test_loop",
    "predict": "predict_loop",
}
_LOGGED_STATE = ("value", "cumulated_batch_size", "_forward_cache", "has_reset")
_METRIC_STATE = ("_update_count", "_computed", "_forward_cache")


def _missing(owner: Any, paths: Sequence[str]) -> list[str]:
    missing = []
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            missing.append(path)
    return missing


def _changed(missing: list[str], cost: str) -> str:
    return (
        f"The internals of Lightning have changed (it has no {', '.join(missing)}), so {cost}. "
        "Upgrade monai-nanguard, or pip install 'lightning<2.7'."
    )


# Training


def require_training(trainer: Any) -> None:
    if missing := _missing(trainer, TRAINING_PARTS):
        raise NanGuardError(_changed(missing, "its training cannot be guarded"))


def wrap_training_step(undo: list[Undo], trainer: Any, wrapper: Callable[..., Any]) -> None:
    """`wrapper(call, arguments)` stands for one step with its update. `arguments` are those of `training_step`."""
    loops = trainer.fit_loop.epoch_loop
    for loop in (loops.automatic_optimization, loops.manual_optimization):
        set_until(undo, loop, "run", lambda *args, run=loop.run: wrapper(partial(run, *args), args[-1]))


def iteration(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.total_batch_idx) + 1


def ends_window(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def end_manual_step(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.manual_optimization.on_run_end()


def lift_minimums(undo: list[Undo], trainer: Any) -> None:
    """Let `should_stop` take effect at once."""
    set_until(undo, trainer.fit_loop, "min_epochs", 0)
    set_until(undo, trainer.fit_loop.epoch_loop, "min_steps", None)


# What a step has logged or accumulated


def training_logs(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop._results


def keep_logs(logs: Any) -> Undo:
    """Returns what takes back all that is logged from now on."""
    kept = {
        key: {name: vars(entry)[name] for name in _LOGGED_STATE if name in vars(entry)} for key, entry in logs.items()
    }

    def take_back() -> None:
        for key in list(logs):
            if key in kept:
                vars(logs[key]).update(kept[key])
            else:
                del logs[key]

    return take_back


def metric_counters(metric: Any) -> dict[str, Any]:
    """What a metric of torchmetrics remembers beside its `metric_state`."""
    return {name: vars(metric)[name] for name in _METRIC_STATE if name in vars(metric)}


def save_only_last(undo: list[Undo], checkpoint: Any) -> bool:
    """Keep a `ModelCheckpoint` from ranking models, and let it write `last.ckpt`. False if that cannot be done."""
    if _missing(checkpoint, ("_save_topk_checkpoint", "_last_global_step_saved")):
        return False

    def no_ranking(trainer: Any, *args: Any) -> None:
        if checkpoint.save_last is True:  # Lightning writes it only after a step in which it has saved.
            checkpoint._last_global_step_saved = trainer.global_step

    set_until(undo, checkpoint, "_save_topk_checkpoint", no_ranking)
    return True


# Validation, test and prediction


def evaluation_loop(trainer: Any, stage: str) -> Loop | None:
    stage = getattr(stage, "value", stage)
    path, parts = _LOOPS[stage], PREDICTION_PARTS if stage == "predict" else EVALUATION_PARTS
    if missing := _missing(trainer, [path]) or _missing(attrgetter(path)(trainer), parts):
        logger.warning(_changed(missing, f"{'validation' if stage == 'fit' else stage} is not guarded"))
        return None
    return Loop(trainer, attrgetter(path)(trainer), stage)


class Loop:
    """The loop that validates, tests or predicts.

    Attributes:
        step_name: The name of the module's method for one batch, which is the strategy's too.
    """

    def __init__(self, trainer: Any, loop: Any, stage: str) -> None:
        self._trainer, self._loop, self.predicts = trainer, loop, stage == "predict"
        self.step_name = f"{stage if stage in ('test', 'predict') else 'validation'}_step"

    def wrap(self, undo: list[Undo], **wrappers: Callable[..., Any]) -> None:
        """Make each named part of the loop call `wrapper(original, ...)`."""
        methods = {
            "run": "run",
            "open_loaders": "reset",
            "batch": "_predict_step" if self.predicts else "_evaluation_step",
            "sync_metrics": "_store_dataloader_outputs",
            "end": "on_run_end",
            "epoch_end_hooks": "_on_evaluation_epoch_end",
            "end_hooks": "_on_evaluation_end",
        }
        for part, wrapper in wrappers.items():
            set_until(undo, self._loop, methods[part], partial(wrapper, getattr(self._loop, methods[part])))

    @property
    def loaders(self) -> list[Any]:
        """Those whose batches pass through the loop. There are none if the step takes `dataloader_iter`."""
        step = getattr(self._trainer.lightning_module, self.step_name)
        return [] if "dataloader_iter" in inspect.signature(step).parameters else self._loop._combined_loader.flattened

    @property
    def was_last_batch(self) -> bool:
        return bool(self._loop.batch_progress.is_last_batch)

    @property
    def logs(self) -> Any:
        return self._loop._results

    def logged_totals(self) -> dict[str, Any]:
        """By name, the running total of each tensor that the step has logged."""
        entries = (self.logs or {}).values()
        return {entry.meta.name: entry.value for entry in entries if entry.is_tensor and not entry.has_reset}

    def wrap_metrics(self, undo: list[Undo], change: Callable[[dict[str, Any]], None]) -> None:
        """Let `change` alter each dictionary of metrics on its way to the loggers, callbacks and progress bar."""

        def metrics(on_step: bool, compute: Callable[[bool], Any] = self.logs.metrics) -> Any:
            tables = compute(on_step)
            for table in tables.values():
                change(table)
            return tables

        set_until(undo, self.logs, "metrics", metrics)

    @property
    def published_metrics(self) -> list[dict[str, Any]]:
        trainer = self._trainer
        own = (trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics)
        return [*own, *self._loop._logged_outputs]

    def to_device(self, batch: Any, loader_index: int) -> Any:
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=loader_index)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=loader_index)

    def precision(self) -> Any:
        return getattr(self._trainer.precision_plugin, f"{self.step_name.replace('validation', 'val')}_context")()

    def count_one_batch(self) -> Undo:
        """Returns what makes the counters show exactly one more batch, however often the step is called for it."""
        progress, module = self._loop.batch_progress, self._trainer.lightning_module
        before, hook = progress.state_dict(), getattr(module, "_current_fx_name", None)

        def count() -> None:
            progress.load_state_dict(before)
            progress.increment_ready()
            progress.increment_started()
            progress.increment_processed()
            progress.increment_completed()
            module._current_fx_name = hook

        return count

    def narrow_indices(self, loader_index: int, positions: Sequence[int] | None) -> None:
        """Tell prediction writers which samples of its batch the latest prediction is for: `None` for none."""
        loop, trainer = self._loop, self._trainer
        by_epoch = any(getattr(getattr(c, "interval", None), "on_epoch", False) for c in trainer.callbacks)
        earlier = loop.epoch_batch_indices[loader_index] if by_epoch else []

        def narrowed(indices: list[int]) -> list[int]:
            is_known = positions is not None and max(positions) < len(indices)
            return [indices[position] for position in positions or ()] if is_known else indices

        loop.current_batch_indices = narrowed(loop.current_batch_indices)
        if earlier:
            earlier[-1:] = [] if positions is None else [narrowed(earlier[-1])]
