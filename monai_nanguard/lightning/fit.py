"""Guards the training steps of one `Trainer.fit`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.guard.base import Guard, GuardState
from monai_nanguard.guard.training_run import TrainingRun
from monai_nanguard.lightning import accumulators, internals
from monai_nanguard.patching import Undo, patched, run_all, set_until, undoing
from monai_nanguard.state.discovery import DiscoveredObjects, discover
from monai_nanguard.step.step import StepInfo
from monai_nanguard.tensors.nests import shallow_copy, without_large_device_tensors


class Fit:
    """No hook can survive a raise or hold back an update, so this wraps the loop that does one step."""

    def __init__(self, trainer: Any, module: Any, guard: GuardState) -> None:
        self._trainer, self._module = trainer, module
        self.training = TrainingRun(guard, self._found)
        self.training.record_start()
        self._metrics = accumulators.torchmetrics_of(module)
        self._last_good: Any = {}
        self._has_been_good = False
        self._iteration = 0
        self._until_good = ExitStack()
        self._undo: list[Undo] = []
        internals.wrap_training_step(self._undo, trainer, self._step)

    def _found(self) -> DiscoveredObjects:
        found = discover(self._module.training_step, opaque=(Guard, type(self._trainer)))
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        found.networks, found.optimizers = [self._module], list(self._trainer.optimizers)
        found.scalers += [scaler] if scaler else []
        held = [value for callback in self._trainer.callbacks for value in getattr(callback, "__dict__", {}).values()]
        return found.look_beside(discover(None, held, opaque=(Guard, type(self._trainer))))

    def _step(self, call: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        trainer, training = self._trainer, self.training
        first, (batch, *rest) = next(iter(arguments)), arguments.values()
        again: ReplayableStep | NoReplay = ReplayableStep(partial(self._again, rest))
        if first == "any":
            again = NoReplay.DRAWS_DATA
        elif not self._module.automatic_optimization and trainer.world_size > 1:
            again = NoReplay.TALKS_TO_RANKS
        take_back = [internals.keep_logs(internals.training_logs(trainer)), *accumulators.keep_metrics(self._metrics)]
        self._iteration, epoch = internals.iteration(trainer), trainer.current_epoch
        step = StepInfo(
            shallow_copy(batch),
            self._iteration,
            epoch,
            ends_window=self._ends_window,
            has_handlers=True,
            pass_length=lambda: trainer.num_training_batches,
        )
        with training.step(step, again) as watch:
            output = self._call(call)
            watch.observe(training.guard.options.checked(output))
        if training.action is None:
            self._last_good, self._has_been_good = without_large_device_tensors(output), True
            self._until_good.close()
            return output
        # One NaN would spoil the mean of its epoch, which checkpoints and early stopping monitor.
        run_all(take_back)
        if training.stop:
            self._stop()
        if not self._has_been_good:
            self._hide_this_batch()
        return self._last_good

    def _ends_window(self) -> bool | None:
        return internals.ends_window(self._trainer) if self._module.automatic_optimization else None

    def _call(self, call: Callable[[], Any]) -> Any:
        if self._module.automatic_optimization:
            return call()
        flags = [(parameter, parameter.requires_grad) for parameter in self._module.parameters()]
        try:
            return call()
        except BaseException:  # The step never reached `untoggle_optimizer`, nor the loop its end.
            for parameter, flag in flags:
                parameter.requires_grad = flag
            internals.end_manual_step(self._trainer)
            raise

    def _hide_this_batch(self) -> None:
        """With no good step yet, there are no outputs for `on_train_batch_end` and no metric for a scheduler."""
        for config in self._trainer.lr_scheduler_configs:
            self._until_good.enter_context(patched(config, "strict", False))
        hidden = ExitStack()
        hidden.enter_context(patched(self._trainer, "callbacks", []))
        # Lightning calls the module's hook right after the callbacks'.
        hidden.enter_context(patched(self._module, "on_train_batch_end", lambda *args: hidden.close()))

    def _again(self, rest: list[Any], batch: Any) -> Any:
        trainer, module = self._trainer, self._module
        plugin = trainer.precision_plugin
        with undoing() as undo, muted(trainer, {}):
            undo += accumulators.keep_metrics(self._metrics)
            with plugin.train_step_context():
                output = module.training_step(batch, *rest)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if module.automatic_optimization and loss is not None:
                scaler = getattr(plugin, "scaler", None)
                loss = loss / trainer.accumulate_grad_batches
                (scaler.scale(loss) if scaler else loss).backward()
        return self.training.guard.options.checked(output)

    def _stop(self) -> None:
        trainer = self._trainer
        trainer.should_stop = True
        internals.lift_minimums(self._undo, trainer)
        passed_over = list(trainer.early_stopping_callbacks)
        if not (self.training.is_finite and self._has_been_good):
            passed_over += trainer.checkpoint_callbacks
            set_until(self._undo, trainer, "limit_val_batches", 0)
        set_until(self._undo, trainer, "callbacks", [c for c in trainer.callbacks if c not in passed_over])

    def finish(self) -> None:
        """Training has reached its end."""
        trainer = self._trainer
        for checkpoint in trainer.checkpoint_callbacks:
            if (score := getattr(checkpoint, "best_model_score", None)) is not None:
                self.training.count_score(math.isfinite(score))
        self.training.finish(self._iteration, trainer.current_epoch)

    def close(self) -> None:
        self._until_good.close()
        run_all(self._undo)
        self.training.close()


@contextmanager
def muted(trainer: Any, logged: dict[str, Any]) -> Iterator[None]:
    """For a replay: no callback is called, and what the module logs goes into `logged`."""
    module = trainer.lightning_module
    with undoing() as undo:
        set_until(undo, trainer, "callbacks", [])
        set_until(undo, module, "log", lambda name, value, *args, **kwargs: logged.update({name: value}))
        set_until(undo, module, "log_dict", lambda dictionary, *args, **kwargs: logged.update(dictionary.items()))
        yield


def ignore(*args: Any, **kwargs: Any) -> None:
    return None
