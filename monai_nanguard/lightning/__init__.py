"""The guard for PyTorch Lightning, under either of its package names."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from monai_nanguard.errors import NanGuardError
from monai_nanguard.guard.base import Guard, with_options
from monai_nanguard.lightning import internals
from monai_nanguard.lightning.evaluation import GuardedLoop
from monai_nanguard.lightning.fit import Fit
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo, run_all
from monai_nanguard.unsupported import refuse

__all__ = ["NanGuardCallback"]

_REFUSED_STRATEGIES = {
    "DeepSpeedStrategy": "deepspeed",
    "FSDPStrategy": "torch.distributed.fsdp",
    "ModelParallelStrategy": "torch.distributed.fsdp",
}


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


@with_options
class NanGuardCallback(Guard, _Callback):
    """Skips, rolls back and explains the bad steps of `Trainer.fit`, and guards `validate`, `test` and `predict`.

    After a bad step, other callbacks get the last good step's outputs, and what the step logged or gave to
    torchmetrics is taken back. After a stop with no finite state left, nothing is validated or saved. A void validation
    logs NaN, is passed over by whatever monitors it, and never ends the training early.

    Example:
        >>> guard = NanGuardCallback(output_dir="runs/spleen")
        >>> Trainer(precision="16-mixed", callbacks=[guard]).fit(model, train_loader, val_loader)
    """

    _fit: Fit | None = None
    _loop: GuardedLoop | None = None
    _undo: list[Undo] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None, "_loop": None, "_undo": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, NanGuardCallback) for callback in trainer.callbacks) > 1:
            raise NanGuardError("This Trainer has two NanGuardCallbacks. Keep one.")
        for kind in type(trainer.strategy).__mro__:
            if kind.__name__ in _REFUSED_STRATEGIES:
                if stage != "fit":  # No rank holds all the weights, and every forward pass is a collective.
                    logger.warning(f"Under {kind.__name__}, {getattr(stage, 'value', stage)} is not guarded.")
                    return
                refuse(_REFUSED_STRATEGIES[kind.__name__], kind.__name__)
        if stage == "fit":
            internals.require_training(trainer)
        self._end()
        self._undo = []
        if stage == "fit":  # Lightning begins to read the training data before `on_train_start`.
            self._state.loaders.install(self._undo, trains=True)
        if loop := internals.evaluation_loop(trainer, stage):
            self._loop = GuardedLoop(trainer, loop, self._state)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.close()
        self._fit = Fit(trainer, pl_module, self._state)
        if self._loop:
            self._loop.training = self._fit.training

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._fit:
            self._fit.finish()
        if self._fit and self._fit.training.stop and self._fit.training.raises:
            raise self._fit.training.stop  # Checkpoints stay muted until `on_exception`, since they may save there.
        if self._loop and self._loop.to_raise:
            raise self._loop.to_raise
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def _end(self, error: BaseException | None = None) -> None:
        fit, loop, self._fit, self._loop = self._fit, self._loop, None, None
        run_all(self._undo or [])
        if loop:
            loop.close(error)
        if fit:
            fit.training.recorder.note_death(error)
            fit.close()
