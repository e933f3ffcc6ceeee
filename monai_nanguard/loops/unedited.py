"""`guard_training`: one line that guards whatever the program goes on to train."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from monai_nanguard import hooks, torch_compat
from monai_nanguard.errors import TrainingStopped
from monai_nanguard.guard.base import Guard, GuardState, with_options
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.logs import logger
from monai_nanguard.loops import first_use, frameworks
from monai_nanguard.loops.imports import when_imported
from monai_nanguard.loops.listener import LoopListener
from monai_nanguard.loops.predictions import Predictions
from monai_nanguard.loops.step_finder import StepFinder
from monai_nanguard.loops.threads import unguarded, warn_of_other_threads
from monai_nanguard.patching import Undo, run_all
from monai_nanguard.ranks.votes import own_rank
from monai_nanguard.step.exceptions import in_short

# Loaders that take their batches from torch's on another thread, or ahead of time.
_ITERABLES = {"monai.data.thread_buffer": "ThreadBuffer", "accelerate.data_loader": "DataLoaderShard"}
# nnU-Net's.
_ENDLESS = {
    "batchgenerators.dataloading.single_threaded_augmenter": "SingleThreadedAugmenter",
    "batchgenerators.dataloading.multi_threaded_augmenter": "MultiThreadedAugmenter",
    "batchgenerators.dataloading.nondet_multi_threaded_augmenter": "NonDetMultiThreadedAugmenter",
}

_active: list[ProgramGuard] = []


@with_options
def guard_training(**options: Any) -> ProgramGuard:
    """Guard whatever this thread goes on to train, with no other change to the script or notebook.

    Networks, optimizers, scalers and batches are found as the program uses them. A bad step is undone when its
    optimizer is called, and the lines after that still run: `last_step_ok` tells. A stop raises `TrainingStopped`. An
    ignite engine or a Lightning trainer gets its own kind of guard, and TensorBoard writers act as `SafeWriter` does.

    The result has every guard's attributes. It ends with the program, with its `close()`, with its `with` block, or
    with this thread's next call.

    Example:
        >>> guard = guard_training(output_dir="runs/spleen")
        >>> for batch in loader:
        ...     optimizer.zero_grad()
        ...     dice_loss(model(batch["image"]), batch["label"]).backward()
        ...     optimizer.step()
    """
    guard = ProgramGuard(**{**first_use.command_options(), **options})
    first_use.stop_waiting()
    for earlier in list(_active):
        if earlier._thread == threading.get_ident():
            earlier.close()
    guard._start()
    return guard


guard_training.__signature__ = inspect.signature(Guard)  # type: ignore[attr-defined]


class ProgramGuard(Guard):
    """What `guard_training` returns."""

    _hooks: ProgramListener | None = None
    _thread: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": None}

    def _start(self) -> None:
        self._state.is_unedited = True
        self._hooks = ProgramListener(self._state, self._at_exit)
        self._thread = threading.get_ident()
        _active.append(self)
        atexit.register(self._at_exit)

    def __enter__(self) -> ProgramGuard:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: Any) -> None:
        self._close(error)
        if error is not None:
            error.__traceback__ = traceback

    def close(self) -> None:
        """Stop guarding, and log the summary. This raises if another thread has trained weights into NaN."""
        self._close(None)

    def _at_exit(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        with suppress(TrainingStopped):  # It has been logged, and there is nothing left to stop.
            self._close(error.__context__ if isinstance(error, SystemExit) else error)

    def _close(self, error: BaseException | None) -> None:
        installed, self._hooks = self._hooks, None
        if installed:
            _active.remove(self)
            atexit.unregister(self._at_exit)
            installed.close(error)
            if error is None and not _active:
                unguarded.raise_if_ruined()


class ProgramListener(LoopListener):
    """Also hears of batches and of the ends of updates, and watches the networks outside training."""

    def __init__(self, guard: GuardState, at_exit: Callable[[], None]) -> None:
        super().__init__(StepFinder(guard, is_unedited=True))
        self._guard, self._at_exit = guard, at_exit
        self._predictions = Predictions(guard.options.name_key)
        self._recorder: Recorder | None = None
        self._process = os.getpid()
        self._finalizer: Finalize | None = None
        self._undo: list[Undo] = []
        self._after_close: list[Undo] = []  # `_undo` may be run from inside an optimizer's hook.
        self._is_batch_for_one_call = False
        warn_of_other_threads(self._after_close)
        undo = self._undo
        self.install(undo)
        hooks.after_any_optimizer(undo, self._after_optimizer)
        hooks.intercept(undo, GradScaler, "update", self._update)
        hooks.intercept(undo, torch_compat.loader_iterator(), "__next__", self._fetch)
        loaders = (_ENDLESS, "__next__", self._fetch_from_endless), (_ITERABLES, "__iter__", self._iterate)
        for table, name, handler in loaders:
            for module, kind in table.items():
                when_imported(undo, module, frameworks.intercepting(undo, kind, (name,), handler))
        frameworks.install(undo, guard)

    @torch_compat.never_compiled
    def _hears(self) -> bool:
        if os.getpid() != self._process:  # A fork: a loader's worker, or a rank that trains on its own.
            self._process, self.loop = os.getpid(), StepFinder(self._guard, is_unedited=True)
            self.loop.networks.registry.listen(self._undo)
            self._predictions.discard()
            if get_worker_info() is not None:
                run_all(self._undo)
        return bool(self._undo) and super()._hears()

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """The script did not ask for the guard, so the guard's own trouble must not end it."""
        try:
            return super().safely(work, *args) if self._undo else None
        except TrainingStopped:
            raise
        except Exception as error:
            if self.loop.has_lost_device():
                raise
            logger.warning(f"From here on nothing is guarded. {in_short(error)}.", exc_info=not _is_ours(error))
            run_all(self._undo)
            with suppress(Exception):
                self.loop.close()
            return None

    def note_output(self, module: nn.Module, noted: Any, args: Any, output: Any) -> None:
        super().note_output(module, noted, args, output)
        loop = self.loop
        # A child of `multiprocessing` may end without `atexit`, and forgets the finalizers of its start-up.
        if parent_process() and not (self._finalizer and self._finalizer.still_active()):
            self._finalizer = Finalize(None, self._at_exit, exitpriority=100)
        if not (module.training and torch.is_grad_enabled()) and loop.networks.of(module):
            first_use.note_guarded()
            if not loop.repeats_bad_step(args):
                self._predictions.add(module, output, loop.batches.current, args)
            if self._is_batch_for_one_call and loop.step is None:
                loop.batches.current = None
            if self._predictions.is_full:
                self._alert()

    def _alert(self) -> None:
        latest = self.loop.latest
        recorder = latest.run.recorder if latest else self._recorder or Recorder(self._guard.log.folder, own_rank())
        self._recorder = self._recorder if latest else recorder
        for alert in self._predictions.alerts(latest.iteration if latest else 0, recorder.id):
            recorder.record(alert, self._guard.log)

    def _end_step(self, source: Any = None) -> None:
        """A frozen network's output in a training step is that step's business, and no prediction."""
        step = self.loop.step
        is_training = step is not None and not step.deferred_recording and (step.did_backward or step.is_training)
        try:
            self.loop.end_step() if source is None else self.loop.starts_iteration(source)
        finally:
            if step and is_training and (step.has_loader or not self._guard.last_step_ok):
                self._predictions.discard()
            self._alert()

    @torch_compat.never_compiled
    def _fetch(self, fetch: Callable[..., Any], *args: Any) -> Any:
        """`args[0]` is the iterator or the loader that gives the batch."""
        if not self._hears() or (self.loop.step and self.loop.step.watch.is_in_optimizer):
            return fetch(*args)
        self.safely(self._end_step, args[0])
        self._is_batch_for_one_call = False
        loop = self.loop
        loop.depth += 1
        try:
            batch = fetch(*args)
        finally:
            loop.depth -= 1
        self.safely(loop.fetched, batch)
        self.safely(loop.begin_if_hidden)
        return batch

    def _fetch_from_endless(self, fetch: Callable[..., Any], *args: Any) -> Any:
        """Such a loader never says that its last batch is over, and a later prediction must not get its names."""
        batch = self._fetch(fetch, *args)
        self._is_batch_for_one_call = True
        return batch

    def _iterate(self, iterate: Callable[..., Iterator[Any]], loader: Any) -> Iterator[Any]:
        iterator = iterate(loader)
        try:
            while True:
                try:
                    yield self._fetch(lambda _: next(iterator), loader)
                except StopIteration:
                    return
        finally:
            getattr(iterator, "close", lambda: None)()

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        step = self.loop.step
        if step and self._hears() and not step.awaits_update:
            self._after_update()

    @torch_compat.skip_frame_in_compile
    def _update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        self._after_update()

    @torch_compat.never_compiled
    def _after_update(self) -> None:
        step = self.loop.step
        if step and self._hears() and step.watch.updates and not step.watch.is_in_optimizer:
            self.safely(self._end_step)
            self.safely(self.loop.begin_if_hidden)

    def close(self, error: BaseException | None) -> None:
        """`error` is the exception that ends the program or the block, if one does."""
        loop, traceback = self.loop, error.__traceback__ if error else None
        try:
            if os.getpid() == self._process and self._undo:
                if error is None:
                    if loop.step and loop.step.needs_all_ranks:  # The other ranks, or their group, may be gone.
                        self.safely(loop.leave_block)
                    self.safely(self._end_step)
                else:
                    self.safely(loop.on_fatal_error, error)
                    self.safely(self._alert)
        finally:
            run_all(self._undo)
            run_all(self._after_close)
            loop.close()
            if self._recorder:
                self._recorder.close()
            if error:
                error.__traceback__ = traceback


def _is_ours(error: Exception) -> bool:
    return type(error).__module__.startswith("monai_nanguard")
