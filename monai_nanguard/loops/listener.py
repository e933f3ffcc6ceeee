"""The hooks that report a program's calls to a `StepFinder`. No hook is on a module, so no hook is pickled."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing import parent_process
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from monai_nanguard import hooks, torch_compat
from monai_nanguard.cures.retry import Retries
from monai_nanguard.data.caches import leave_unreadable_files_uncached
from monai_nanguard.errors import BadVolumeError, TrainingStopped
from monai_nanguard.guard.base import GuardState
from monai_nanguard.hooks import hookable
from monai_nanguard.incidents.process import job_id
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.incidents.records import INFERENCE, TRAINING, Incident
from monai_nanguard.logs import logger
from monai_nanguard.loops import first_use, frameworks
from monai_nanguard.loops.predictions import Predictions
from monai_nanguard.loops.step_finder import StepFinder
from monai_nanguard.loops.threads import warn_of_other_threads
from monai_nanguard.patching import Undo, run_all
from monai_nanguard.ranks.votes import own_rank, shared_job
from monai_nanguard.step.accumulation import FIRST_STEPS
from monai_nanguard.step.exceptions import in_short, must_propagate
from monai_nanguard.step.screen import surviving

# Loaders that take their batches from torch's on another thread, or ahead of time.
_ITERABLES = {"monai.data.thread_buffer": "ThreadBuffer", "accelerate.data_loader": "DataLoaderShard"}
# The loaders of nnU-Net, which never end.
_ENDLESS = {
    "batchgenerators.dataloading.single_threaded_augmenter": "SingleThreadedAugmenter",
    "batchgenerators.dataloading.multi_threaded_augmenter": "MultiThreadedAugmenter",
    "batchgenerators.dataloading.nondet_multi_threaded_augmenter": "NonDetMultiThreadedAugmenter",
}


class LoopListener:
    """Reports the calls of modules, `backward`, optimizers and scalers to a `StepFinder`, which is named `loop`."""

    def __init__(self, finder: StepFinder) -> None:
        self.finder = finder
        self._scaled: list[Any] = []
        self._retries = Retries(self._record_fix)
        self._retried: frozenset[int] = frozenset()  # The networks inside the call that is open.
        self._may_widen = self._may_refuse = False  # Why they may be called again.
        self._noted: Any = None

    def install(self, undo: list[Undo]) -> None:
        hooks.intercept(undo, nn.Module, "__call__", self._module_call)
        hooks.intercept(undo, torch.autograd, "backward", self._backward)
        hooks.intercept(undo, GradScaler, "scale", self._scale)
        hooks.intercept(undo, GradScaler, "step", self._scaler_step)
        hooks.before_any_optimizer(undo, self._before_optimizer)
        self.finder.networks.registry.listen(undo)

    def watch_zero_grad(self, undo: list[Undo]) -> None:
        """Hook `zero_grad` in the first steps. A call before the backward pass shows where a window starts."""
        latest = self.finder.latest
        if latest is None or latest.iteration < FIRST_STEPS:
            for kind in (Optimizer, nn.Module):
                hooks.intercept(undo, kind, "zero_grad", self._zero_grad)

    @torch_compat.skip_frame_in_compile
    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.finder.cleared_first |= self.finder.step is None or not self.finder.step.did_backward
        zero_grad(*args, **kwargs)

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Call `work(*args)` while the listener ignores all calls, so that the guard does not record its own work."""
        self.finder.depth += 1
        try:
            return work(*args)
        finally:
            self.finder.depth -= 1

    @torch_compat.skip_frame_in_compile
    def _module_call(self, call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        finder = self.finder
        if id(module) in self._retried:
            return self._call_with_retry(call, module, args, kwargs)
        if finder.depth or not self._hears():
            return call(module, *args, **kwargs)
        noted = self._before_module(module, args, kwargs)
        resume_trace = finder.arithmetic.pause() if finder.arithmetic else None
        finder.depth += 1
        if not self._retried:  # A network may call thousands of modules, and none of them is news.
            hooks.bypass(nn.Module, "__call__")
        try:
            if id(module) in self._retried:
                output = self._call_with_retry(call, module, args, kwargs)
            else:
                output = call(module, *args, **kwargs)
        except Exception as error:
            if finder.step and finder.is_unedited and not must_propagate(error):  # The script may catch it and go on.
                finder.step.error = error
            raise
        finally:
            finder.depth -= 1
            self._retried, self._noted = frozenset(), None
            hooks.end_bypass()
            if resume_trace:
                resume_trace()
        self._after_module(module, noted, args, output)
        return output

    @torch_compat.skip_frame_in_compile
    def _call_with_retry(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call a module, and again if it overflows float16 or raises for a NaN of the batch."""
        call, step = partial(call, module), self.finder.step
        if self._may_widen:
            call = partial(self._retries.call, module, call, partial(self._rewind, module))
        return (
            surviving(step.watch.spoil, call, *args, **kwargs) if self._may_refuse and step else call(*args, **kwargs)
        )

    def _rewind(self, module: nn.Module) -> None:
        """Put back the random state, and the module's running statistics, as they were before its call."""
        if (step := self.finder.step) and module.training:
            context, tables = step.watch.context, {id(torch_compat.buffer_table(one)) for one in module.modules()}
            slots = enumerate(context.model.parts.slots)
            is_scripted = isinstance(module, torch.jit.ScriptModule)
            context.start.restore_buffers(slot for slot, (table, _) in slots if is_scripted or id(table) in tables)
        if self._noted and self._noted.random:
            self._noted.random.restore()

    def _record_fix(self, fix: Incident) -> None:
        if latest := self.finder.latest:
            iteration = self.finder.step.watch.info.iteration if self.finder.step else latest.iteration
            latest.run.recorder.record_fix(replace(fix, iteration=iteration), self.finder.guard.log)

    @torch_compat.never_compiled
    def _hears(self) -> bool:
        return self.finder.is_listening and not torch_compat.is_being_traced()

    @torch_compat.never_compiled
    def _before_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.safely(self._note_call, module, args, kwargs)

    def _note_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        finder = self.finder
        earlier_step = finder.step
        if network := finder.networks.of(module):
            finder.calls_network(module, network, args)
        recording, noted = finder.recording, None
        if finder.guard.options.explain and (finder.step or (network and finder.may_feed_step(network))):
            recording.frozen += [module] * (finder.step is None)
            start = finder.step.watch.context.start if finder.step and finder.step is not earlier_step else None
            noted = recording.note_call(module, args, kwargs, random=start.random if start else None)
        self._may_widen = bool(network) and finder.guard.options.policy == "rollback" and torch_compat.under_float16()
        self._may_refuse = finder.is_unedited and finder.step is not None and finder.step.watch.has_suspect_batch
        if self._may_widen or self._may_refuse:
            self._retried, self._noted = self._retries.targets(module), noted
        return noted

    @torch_compat.never_compiled
    def _after_module(self, module: nn.Module, noted: Any, args: Any, output: Any) -> None:
        self.safely(self.note_output, module, noted, args, output)

    def note_output(self, module: nn.Module, noted: Any, args: Any, output: Any) -> None:
        self.finder.recording.note_result(noted, output)
        if self.finder.step and isinstance(output, Tensor) and not output.ndim and output.requires_grad:
            self.finder.step.last_loss = output.detach()
            self.finder.step.losses.add(output)

    @torch_compat.never_compiled
    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        finder = self.finder
        if not self._hears():
            return backward(*args, **kwargs)
        given = args[0] if args else kwargs.get("tensors")
        if not self._scaled:
            finder.recording.note_loss(args[:1])
        loss, self._scaled = self._scaled[-1] if self._scaled else given, []
        is_late = self.safely(finder.calls_backward, given, loss)
        finder.depth += 1
        try:  # A step that began only now has added a hook, of which `backward` does not know.
            return (torch.autograd.backward if is_late else backward)(*args, **kwargs)
        finally:
            finder.depth -= 1

    @torch_compat.skip_frame_in_compile
    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._note_scaled(outputs)
        return scale(scaler, outputs)

    @torch_compat.never_compiled
    def _note_scaled(self, outputs: Any) -> None:
        if self._hears():
            self._scaled = [outputs]
            self.finder.recording.note_loss(outputs)

    @torch_compat.skip_frame_in_compile
    def _scaler_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_scaler_step(scaler, optimizer)
        return step(scaler, optimizer, *args, **kwargs)

    @torch_compat.never_compiled
    def _note_scaler_step(self, scaler: Any, optimizer: Any) -> None:
        """Report the optimizer at `scaler.step`, since on overflow the optimizer's own hooks never run."""
        if scaler.is_enabled() and self._hears() and (inner := hookable(optimizer)):
            self._before_optimizer(inner, (), {})
            if self.finder.step:
                self.finder.step.awaits_update = True
                self.finder.step.watch.meet(inner)

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if hookable(optimizer) is optimizer and self._hears():
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            self.safely(self.finder.calls_optimizer, optimizer, callable(closure))
            if self.finder.step and optimizer in self.finder.step.watch.context.model.parts.optimizers:
                self.finder.step.watch.meet(optimizer)


class ProgramListener(LoopListener):
    """The listener of an unedited program. Also reports batches and finished updates, and checks predictions."""

    def __init__(self, guard: GuardState, at_exit: Callable[[], None]) -> None:
        super().__init__(StepFinder(guard, is_unedited=True))
        self._guard, self._at_exit = guard, at_exit
        self._predictions = Predictions(guard)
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
                hooks.intercept_when_imported(undo, module, kind, name, handler)
        frameworks.install(undo, guard)
        hooks.intercept(undo, torch.ScriptMethod, "__call__", self._script_call)
        guard.loaders.install(undo)
        guard.loaders.refuses_writing = self._predictions.reason_against_writing
        leave_unreadable_files_uncached(undo, lambda: guard.loaders.reporter, not guard.options.gives_substitutes)

    @torch_compat.never_compiled
    def _hears(self) -> bool:
        if os.getpid() != self._process:  # A fork: a loader's worker, or a rank that trains on its own.
            self._process, self.finder = os.getpid(), StepFinder(self._guard, is_unedited=True)
            self.finder.networks.registry.listen(self._undo)
            self._predictions.discard()
            if get_worker_info() is not None:
                run_all(self._undo)
        return bool(self._undo) and super()._hears()

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Call `work(*args)`. An error in the guard itself logs a warning and ends the guarding, not the script."""
        try:
            return super().safely(work, *args) if self._undo else None
        except TrainingStopped:
            raise
        except Exception as error:
            if self.finder.has_lost_device():
                raise
            logger.warning(f"From here on nothing is guarded. {in_short(error)}.", exc_info=not _is_ours(error))
            run_all(self._undo)
            with suppress(Exception):
                self.finder.close()
            return None

    def note_output(self, module: nn.Module, noted: Any, args: Any, output: Any) -> None:
        super().note_output(module, noted, args, output)
        finder = self.finder
        # A child of `multiprocessing` may end without `atexit`, and forgets the finalizers of its start-up.
        if parent_process() and not (self._finalizer and self._finalizer.still_active()):
            self._finalizer = Finalize(None, self._at_exit, exitpriority=100)
        if not (module.training and torch.is_grad_enabled()) and (network := finder.networks.of(module)):
            self._note_prediction(module, args, output, is_frozen=not network.is_trained)

    def _note_prediction(self, network: Any, args: Any, output: Any, is_frozen: bool) -> None:
        finder = self.finder
        first_use.note_guarded()
        if not finder.repeats_bad_step(args):
            self._predictions.add(network, output, finder.batches.current, args, is_frozen)
        if self._is_batch_for_one_call and finder.step is None:
            finder.batches.current = None
        if self._predictions.is_full:
            self._alert()

    @torch_compat.never_compiled
    def _after_module(self, module: nn.Module, noted: Any, args: Any, output: Any) -> None:
        super()._after_module(module, noted, args, output)
        self._raise_for_failed_prediction()

    @torch_compat.never_compiled
    def _script_call(self, call: Callable[..., Any], method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A scripted network that is called as `network.forward(x)` shows no call of a module."""
        output = call(method, *args, **kwargs)
        if method.name == "forward" and not torch.is_grad_enabled() and self._hears():
            self.safely(self._note_prediction, method, args, output, True)
            self._raise_for_failed_prediction()
        return output

    def _raise_for_failed_prediction(self) -> None:
        if incident := self._predictions.failed:
            self._predictions.failed = None
            raise BadVolumeError(str(self._record(incident)))

    def _alert(self) -> None:
        for alert in self._predictions.alerts() if self._predictions.waiting else ():
            self._record(alert)

    def _open_recorder(self) -> Recorder:
        latest = self.finder.latest
        recorder = latest.run.recorder if latest else self._recorder or Recorder(self._guard.log.folder, own_rank())
        self._recorder = self._recorder if latest else recorder
        if not recorder.is_open:
            recorder.start("", TRAINING if latest else INFERENCE, shared_job=shared_job(job_id()))
        return recorder

    def _record_fix(self, fix: Incident) -> None:
        if self.finder.latest:
            super()._record_fix(fix)
        else:
            self._open_recorder().record_fix(replace(fix, iteration=self.finder.batches.count), self._guard.log)

    def _record(self, incident: Incident) -> Incident:
        latest, recorder = self.finder.latest, self._open_recorder()
        recorder.count(failed_predictions=incident.kind == "prediction")
        iteration = latest.iteration if latest else self.finder.batches.count
        incident = replace(incident, iteration=iteration, evidence={**incident.evidence, "run": recorder.id})
        recorder.record(incident, self._guard.log)
        return incident

    def _end_step(self, source: Any = None) -> None:
        """End the open step and record alerts on predictions. Outputs within a training step are no predictions."""
        step = self.finder.step
        is_training = step is not None and not step.deferred_recording and (step.did_backward or step.is_training)
        try:
            self.finder.end_step() if source is None else self.finder.starts_iteration(source)
        finally:
            if self._predictions.waiting and step and is_training and (step.has_loader or not self._guard.last_step_ok):
                self._predictions.discard()
            self._alert()
            if step and is_training:  # Any prediction came before this step.
                step.model.run.recorder.note_training()

    @torch_compat.never_compiled
    def _fetch(self, fetch: Callable[..., Any], *args: Any) -> Any:
        """End the open step, then fetch and note the next batch. `args[0]` is the iterator or the loader."""
        if not self._hears() or (self.finder.step and self.finder.step.watch.is_in_optimizer):
            return fetch(*args)
        self.safely(self._end_step, args[0])
        self._is_batch_for_one_call = False
        finder = self.finder
        finder.depth += 1
        try:
            batch = fetch(*args)
        finally:
            finder.depth -= 1
        self.safely(finder.fetched, batch)
        self.safely(finder.begin_if_hidden)
        return batch

    def _fetch_from_endless(self, fetch: Callable[..., Any], *args: Any) -> Any:
        """Fetch from an endless loader. The batch names only one prediction, since no end of the pass clears it."""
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
        step = self.finder.step
        if step and self._hears() and not step.awaits_update:
            self._after_update()

    @torch_compat.skip_frame_in_compile
    def _update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        self._after_update()

    @torch_compat.never_compiled
    def _after_update(self) -> None:
        """End the open step once an optimizer's update, or the scaler's, is over."""
        step = self.finder.step
        if step and self._hears() and step.watch.updates and not step.watch.is_in_optimizer:
            self.safely(self._end_step)
            self.safely(self.finder.begin_if_hidden)

    def close(self, error: BaseException | None) -> None:
        """End the open step and remove all hooks. `error` is the exception that ends the program or block, if any."""
        finder, traceback = self.finder, error.__traceback__ if error else None
        try:
            if os.getpid() == self._process and self._undo:
                if error is None:
                    if finder.step and finder.step.needs_all_ranks:  # The other ranks, or their group, may be gone.
                        self.safely(finder.leave_block)
                    self.safely(self._end_step)
                else:
                    self.safely(finder.on_fatal_error, error)
                    self.safely(self._alert)
        finally:
            run_all(self._undo)
            run_all(self._after_close)
            finder.close()
            if self._recorder:
                self._recorder.close()
            if error:
                error.__traceback__ = traceback


def _is_ours(error: Exception) -> bool:
    return type(error).__module__.startswith("monai_nanguard")
