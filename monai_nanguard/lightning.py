"""The guard for PyTorch Lightning, under either of its package names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from monai_nanguard.errors import NanGuardError
from monai_nanguard.guard.base import Guard
from monai_nanguard.guard.discovery import Found, discover
from monai_nanguard.guard.journal import Ledger
from monai_nanguard.guard.step import Step, shallow_copy
from monai_nanguard.guard.training import Training
from monai_nanguard.guard.unsupported import refuse
from monai_nanguard.patching import patched

__all__ = ["NanGuardCallback"]

_REFUSED_STRATEGIES = {
    "DeepSpeedStrategy": "deepspeed",
    "FSDPStrategy": "torch.distributed.fsdp",
    "ModelParallelStrategy": "torch.distributed.fsdp",
}
_LOGGED_STATE = ("value", "cumulated_batch_size", "_forward_cache", "has_reset")


def _callback_bases() -> tuple[type, ...]:
    """Each package accepts only its own `Callback`, so the guard derives from all that are installed."""
    bases = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            bases.append(import_module(package).Callback)
    if not bases:
        raise ImportError("NanGuardCallback needs Lightning: pip install 'monai-nanguard[lightning]'")
    return tuple(dict.fromkeys(bases))


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", _callback_bases(), {})


class NanGuardCallback(Guard, _Callback):
    """Skips, rolls back and explains the bad steps of `Trainer.fit`. It takes `NanGuard`'s options.

    After a bad step, other callbacks get the last good step's outputs, and what the step logged is taken back. After
    a stop with no finite state left, nothing is validated or saved.

    Example:
        >>> guard = NanGuardCallback(output_dir="runs/spleen")
        >>> Trainer(precision="16-mixed", callbacks=[guard]).fit(model, loader)
    """

    _fit: _Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, NanGuardCallback) for callback in trainer.callbacks) > 1:
            raise NanGuardError("This Trainer has two NanGuardCallbacks. Keep one.")
        for kind in type(trainer.strategy).__mro__:
            if stage == "fit" and kind.__name__ in _REFUSED_STRATEGIES:
                refuse(_REFUSED_STRATEGIES[kind.__name__], kind.__name__)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._end()
        self._fit = _Fit(trainer, pl_module, self._ledger)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit and self._fit.training.stop and self._ledger.options.raise_on_stop:
            raise self._fit.training.stop  # Checkpoints stay muted until `on_exception`, since they may save there.
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close()


class _Fit:
    """One `fit`. No hook can survive a raise or hold back an update, so it wraps the loop that does one step."""

    def __init__(self, trainer: Any, module: Any, ledger: Ledger) -> None:
        self._trainer, self._module = trainer, module
        self.training = Training(ledger, self._found, shields_handlers=True)
        self._until_good = ExitStack()
        self._last_good: Any = {}
        self._has_been_good = False
        self._patches = ExitStack()
        loops = trainer.fit_loop.epoch_loop
        for loop in (loops.automatic_optimization, loops.manual_optimization):
            self._patches.enter_context(patched(loop, "run", partial(self._step, loop.run)))

    def _found(self) -> Found:
        found = discover(self._module.training_step, opaque=(Guard, type(self._trainer)))
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        found.networks, found.optimizers = [self._module], list(self._trainer.optimizers)
        found.scalers += [scaler] if scaler else []
        return found

    def _step(self, run: Callable[..., Any], *args: Any) -> Any:
        trainer, training = self._trainer, self.training
        iteration = trainer.fit_loop.epoch_loop.total_batch_idx + 1
        first, (batch, *rest) = next(iter(args[-1])), args[-1].values()
        again: Callable[[Any], Any] | str = partial(self._again, rest)
        if first == "any":
            again = "training_step takes batches from an iterator, which a replay would use up"
        elif not self._module.automatic_optimization and trainer.world_size > 1:
            again = "manual_backward talks to the other ranks"
        results = trainer.fit_loop.epoch_loop._results
        logged = {
            key: {name: vars(entry)[name] for name in _LOGGED_STATE if name in vars(entry)}
            for key, entry in results.items()
        }
        outcome = training.step(
            Step(partial(self._call, run, args), again, shallow_copy(batch), iteration, trainer.current_epoch)
        )
        if outcome.action is None:
            self._last_good, self._has_been_good = outcome.output, True
            self._until_good.close()
            return outcome.output
        # One NaN would spoil the mean of its epoch, which checkpoints and early stopping monitor.
        for key in list(results):
            if key in logged:
                vars(results[key]).update(logged[key])
            else:
                del results[key]
        if training.stop:
            self._stop()
        if not self._has_been_good:
            self._hide_this_batch()
        return self._last_good

    def _call(self, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._module.automatic_optimization:
            return run(*args)
        flags = [(parameter, parameter.requires_grad) for parameter in self._module.parameters()]
        try:
            return run(*args)
        except Exception:  # The step never reached `untoggle_optimizer`, nor the loop its end.
            for parameter, flag in flags:
                parameter.requires_grad = flag
            self._trainer.fit_loop.epoch_loop.manual_optimization.on_run_end()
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
        with patched(trainer, "callbacks", []), patched(module, "log", _ignore), patched(module, "log_dict", _ignore):
            with plugin.train_step_context():
                output = module.training_step(batch, *rest)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if module.automatic_optimization and loss is not None:
                scaler = getattr(plugin, "scaler", None)
                loss = loss / trainer.accumulate_grad_batches
                (scaler.scale(loss) if scaler else loss).backward()
        return output

    def _stop(self) -> None:
        trainer = self._trainer
        trainer.should_stop = True
        changes: list[tuple[Any, str, Any]] = [
            (trainer.fit_loop, "min_epochs", 0),
            (trainer.fit_loop.epoch_loop, "min_steps", None),
        ]
        muted = list(trainer.early_stopping_callbacks)
        if not (self.training.is_finite and self._has_been_good):
            muted += trainer.checkpoint_callbacks
            changes.append((trainer, "limit_val_batches", 0))
        changes.append((trainer, "callbacks", [callback for callback in trainer.callbacks if callback not in muted]))
        for change in changes:
            self._patches.enter_context(patched(*change))

    def close(self) -> None:
        self._until_good.close()
        self._patches.close()
        self.training.close()


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None
