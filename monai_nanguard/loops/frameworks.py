"""Gives the engines, Lightning trainers and TensorBoard writers of an unedited program their proper guards."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from monai_nanguard import hooks
from monai_nanguard.guard.base import GuardState
from monai_nanguard.hooks import owned_by
from monai_nanguard.imports import when_imported
from monai_nanguard.loops.first_use import TRAINERS, note_guarded
from monai_nanguard.patching import Undo, undoing

_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_WRITES = ("add_scalar", "add_scalars", "add_histogram")
_LEFT_ALONE = {
    "monai_nanguard.inferers.guarded_inferer": ("GuardedInferer", "__call__"),  # It guards itself.
    "monai.optimizers.lr_finder": ("LearningRateFinder", "range_test"),  # These two diverge on purpose.
    "torch_lr_finder.lr_finder": ("LRFinder", "range_test"),
}


def install(undo: list[Undo], guard: GuardState) -> None:
    trainers = _Trainers(guard)
    for module, (kind, names) in TRAINERS.items():
        handler = trainers.run_engine if kind == "Engine" else trainers.run_lightning
        for name in names:
            hooks.intercept_when_imported(undo, module, kind, name, handler)
    for module, (kind, name) in _LEFT_ALONE.items():
        hooks.intercept_when_imported(undo, module, kind, name, _left_alone)
    for module in _WRITERS:
        when_imported(undo, module, partial(_make_safe, undo))


def _left_alone(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with owned_by(call):
        return call(*args, **kwargs)


class _Trainers:
    """The guards share the program's incidents, and leave no trace on an engine or a trainer after its run."""

    def __init__(self, guard: GuardState) -> None:
        self._guard = guard
        self._after_outermost_run: list[Undo] | None = None

    def _sharing(self, kind: type) -> Any:
        guard = kind()
        guard._state = self._guard
        return guard

    def run_engine(self, run: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        from monai_nanguard.handlers import engine_internals
        from monai_nanguard.handlers.nan_guard import NanGuard

        note_guarded()
        with undoing() as undo, owned_by(self):
            if self._after_outermost_run is None:
                self._after_outermost_run = undo
                undo.append(partial(setattr, self, "_after_outermost_run", None))
            if engine_internals.interceptor_of(engine) is None:
                self._sharing(NanGuard).attach(engine)
                session = engine_internals.interceptor_of(engine)
                self._after_outermost_run.append(lambda: engine_internals.is_interrupted(engine) or session.release())
            return run(engine, *args, **kwargs)

    def run_lightning(self, run: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from monai_nanguard.lightning import NanGuardCallback

        note_guarded()
        with undoing() as undo, owned_by(self):
            if not any(isinstance(callback, NanGuardCallback) for callback in trainer.callbacks):
                ours = self._sharing(NanGuardCallback)
                undo.append(lambda: setattr(trainer, "callbacks", [c for c in trainer.callbacks if c is not ours]))
                trainer.callbacks = [ours, *trainer.callbacks]
            return run(trainer, *args, **kwargs)


class _OwnMethods:
    """A writer with the methods of its base class, so that a subclass's own do not run twice."""

    def __init__(self, writer: Any, kind: type) -> None:
        self._writer, self._kind = writer, kind

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(self._kind, name), self._writer) if name in _WRITES else getattr(self._writer, name)


def _make_safe(undo: list[Undo], module: ModuleType) -> None:
    def write(name: str, _: object, writer: Any, /, *args: Any, **kwargs: Any) -> Any:
        from monai_nanguard.handlers.safe_writer import SafeWriter

        with hooks.earlier_handlers_muted():
            return getattr(SafeWriter(_OwnMethods(writer, module.SummaryWriter)), name)(*args, **kwargs)

    for name in _WRITES:
        hooks.intercept(undo, module.SummaryWriter, name, partial(write, name))
