"""Decides what becomes of a damaged sample, from what its loader is used for. docs/damaged-files.md has the table."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from monai_nanguard import hooks, torch_compat
from monai_nanguard.batches.batch import Batch
from monai_nanguard.data.loading import BatchParts, Delivery, LoaderHistory, Pass, delivery_of
from monai_nanguard.data.mending import Rules, mending
from monai_nanguard.data.repair import BatchRepair
from monai_nanguard.data.reporting import FIX, NO_INDICES, FileReporter
from monai_nanguard.data.streams import SoundVolumes, reader_of_volumes
from monai_nanguard.errors import BadVolumeError, NanGuardError
from monai_nanguard.incidents import notes
from monai_nanguard.incidents.records import INFERENCE, TRAINING, VALIDATION, AffectedFile
from monai_nanguard.patching import Undo

_WRITERS = (
    ("monai.transforms.io.array", "SaveImage", "__call__"),
    ("monai.data.image_writer", "ITKWriter", "write"),
    ("monai.data.image_writer", "PILWriter", "write"),
    ("nibabel.filebasedimages", "FileBasedImage", "to_filename"),
)


class _Watchers(threading.local):
    """`watchers` are the `Loaders` of this thread's guards. The last one decides."""

    def __init__(self) -> None:
        self.watchers: list[Loaders] = []
        self.is_starting = False


_thread = _Watchers()


class Loaders:
    """The loaders of one guard.

    Args:
        reporter: Records the damaged files.
        gives_substitutes: False if a damaged sample is only to be named.

    Attributes:
        steps: How many training steps there have been.
        spoiling: The keys in which NaN or Inf has spoiled a step.
        harmless: The keys that held NaN or Inf in a good step.
        blank_spoils: Whether a blank input has given a bad result.
        refuses_writing: Says why no image may be written now, if a prediction gives a reason.
        is_alive: Whether the guard still exists, for a guard that has no other end.
    """

    def __init__(self, reporter: FileReporter, gives_substitutes: bool) -> None:
        self.reporter, self._gives_substitutes = reporter, gives_substitutes
        self.steps = self._optimizers_made = self._installed = 0
        self.spoiling: set[str] = set()
        self.harmless: set[str] = set()
        self.blank_spoils = self.has_full_pass = self._has_optimizer = self._is_inferring = False
        self.refuses_writing: Callable[[], str | None] | None = None
        self.is_alive: Callable[[], object] | None = None
        self._has_old_optimizer: bool | None = None
        self._training_parts: set[BatchParts] = set()
        self._histories: weakref.WeakKeyDictionary[Any, LoaderHistory] = weakref.WeakKeyDictionary()
        self._uses: dict[int, str] = {}
        self._fresh: dict[LoaderHistory, Delivery] = {}  # The latest batch of each loader since the last step.
        self._current: Delivery | None = None
        self._thread_error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a guard knows no loaders."""
        return Loaders, (self.reporter, self._gives_substitutes)

    def install(self, undo: list[Undo], trains: bool = False) -> None:
        """Follow the loaders that this thread begins to read, until `undo` is run."""
        watchers = _thread.watchers
        watchers.append(self)
        self._has_optimizer |= trains
        self._installed += 1
        undo.append(partial(self._uninstall, watchers))
        hooks.intercept(undo, DataLoader, "__iter__", _iterate)
        if self._installed == 1:
            notes.take()  # They are older than the guard.
            self.reporter.since_step.clear()
            hooks.intercept(undo, Optimizer, "__init__", self._make_optimizer)
            hooks.intercept_when_imported(undo, "monai.data.thread_buffer", "ThreadBuffer", "__iter__", self._buffer)
            for module, kind, name in _WRITERS:
                hooks.intercept_when_imported(undo, module, kind, name, self._write)

    def _uninstall(self, watchers: list[Loaders]) -> None:
        del watchers[max(place for place, watcher in enumerate(watchers) if watcher is self)]
        self._installed -= 1
        self._current = None
        self.reporter.take_stray_notes(VALIDATION if self.steps else INFERENCE)
        self.reporter.flush(is_last=not self._installed)

    def declare(self, undo: list[Undo], loader: Any, use: str) -> None:
        """Take a framework's word for what a loader is used for. An evaluator gets `PartlyLoaded` from it."""
        self._uses[id(loader)] = use
        undo.append(lambda: self._uses.pop(id(loader), None))
        if use == INFERENCE:  # The real loader may be inside the one that the framework knows.
            self._is_inferring = True
            undo.append(lambda: setattr(self, "_is_inferring", False))

    @torch_compat.skip_frame_in_compile
    def _make_optimizer(self, call: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._optimizers_made += 1
        call(*args, **kwargs)

    def trains(self) -> bool:
        """Whether the program has trained, or has an optimizer. One that is older than the guard takes a search."""
        if not (self._has_optimizer or self.steps or self._optimizers_made):
            if self._has_old_optimizer is None:
                gc.collect()
                self._has_old_optimizer = any(issubclass(kind, Optimizer) for kind in set(map(type, gc.get_objects())))
            return self._has_old_optimizer
        return True

    # What a loader is used for

    def use_of(self, delivery: Delivery, is_predicted: bool = False) -> str:
        """The use of a loader that no framework has declared, if the program trains.

        Args:
            is_predicted: Whether a network has made a prediction from the batch.
        """
        history, parts = delivery.history, delivery.parts
        if self._is_inferring or history.fits_each_case:
            return INFERENCE
        is_first = not self.steps and (history.shuffles or not is_predicted)
        if delivery.has_grad and (history.is_trained_on or is_first):
            return TRAINING
        if parts and self._has_training_parts(parts):
            return VALIDATION
        return TRAINING if delivery.has_grad and history.shuffles and not is_predicted else INFERENCE

    def _has_training_parts(self, parts: BatchParts) -> bool:
        targets = frozenset().union(*(known.targets for known in self._training_parts))
        if targets or not self._training_parts:
            return bool(parts.targets & targets if targets else parts.targets)
        return any(known.maps <= parts.maps for known in self._training_parts)

    def note_step(self, batch: Any, optimizer: Optimizer | None, is_good: bool) -> list[Delivery]:
        """After a training step. Returns the batches that the step has probably used, the surest first."""
        own, fresh, self._fresh, self._current = delivery_of(batch), self._fresh, {}, None
        self.steps += 1
        if _thread.watchers[-1:] != [self] and self in _thread.watchers:  # Of several guards, the one at work decides.
            _thread.watchers.sort(key=lambda watcher: watcher is self)
        used = [one for one in fresh.values() if one.has_grad and (source := one.source()) and not source.has_ended]
        for one in {own, *used} if own and own.history in fresh else used:
            history = one.history
            # An optimizer that was made after the batch was loaded, and is new to this loader, is that case's own.
            history.is_trained_on = one.optimizers_made == self._optimizers_made or optimizer in history.optimizers
            history.fits_each_case = not history.is_trained_on
            if optimizer is not None and type(optimizer).__hash__ is not None:
                history.optimizers.add(optimizer)
            if one.parts and history.is_trained_on:
                self._training_parts.add(one.parts)
        # A loop that loads ahead has a newer batch than the step's.
        used = [own, *(one for one in used if own in used and one is not own)] if own else used
        for one in used if is_good else ():
            self.harmless.update(one.non_finite)
        if notes.waiting.notes:
            self.reporter.take_stray_notes(TRAINING)
        if self.reporter.waiting or self.reporter.since_step:
            self.reporter.settle()
            self.reporter.since_step.clear()
        return used

    def note_spoiled(self, used: Sequence[Delivery], roles: dict[str, str]) -> None:
        """After a step that NaN in these keys of its batch has spoiled. A step function may call them otherwise."""
        roles = next((one.non_finite for one in used if one.non_finite), roles)
        self.spoiling |= {key for key, role in roles.items() if role == "input"} or roles.keys() - self.harmless
        self.has_full_pass &= any(one.non_finite for one in used)
        if any((source := one.source()) and not source.has_indices and source.reader is None for one in used):
            self.reporter.say_once(NO_INDICES)

    # Each batch

    def _begin_pass(self, loader: Any, iterate: Callable[[Any], Any]) -> Any:
        if loader not in self._histories:
            self._histories[loader] = LoaderHistory.of(loader)
        history = self._histories[loader]
        self.has_full_pass |= history.is_trained_on
        source = Pass(loader, history, self._uses.get(id(loader)), self._handle)
        source.first_notes = self.reporter.notes_of_cache(source) if history.passes == 1 else []
        if self._gives_substitutes and (reader := reader_of_volumes(loader.dataset)) is not None:
            # A worker needs its rules before the first batch can show what the loader is for.
            is_training = source.has_grad and (history.is_trained_on or not self.steps)
            use = source.use or (TRAINING if is_training else VALIDATION if self.steps else INFERENCE)
            source.reader, source.volumes = reader, SoundVolumes(reader.data, self._rules(source, use))
        return source.begin(loader, iterate)

    def _handle(self, source: Pass, delivery: Delivery, batch: Any, error: Exception | None) -> Any:
        is_own_thread = source.thread == threading.get_ident()
        try:
            replaced = source.reader is not None and _replaced_in(delivery)
            if replaced and not (self._installed and self._still_exists()):  # A worker may outlive its guard.
                raise BadVolumeError(f"{replaced[0].reason}\n{FIX}")
            if self._installed:
                batch = self._checked(source, delivery, batch, error)
            elif error:
                raise error
        except Exception as failure:
            self._thread_error = None if is_own_thread else failure
            raise
        finally:
            del error
        delivery.optimizers_made = self._optimizers_made
        self._fresh[delivery.history] = delivery
        self._current = delivery if is_own_thread else self._current
        return batch

    def _checked(self, source: Pass, delivery: Delivery, batch: Any, error: Exception | None) -> Any:
        """The batch that the program gets: the loader's own, unless it has a damaged sample."""
        if source.owes and not self.trains():
            raise BadVolumeError(f"{source.owes.reason}\nThe program has not used this case. {FIX}")
        use = source.use or self.use_of(delivery)
        if type(error) is NanGuardError and use == TRAINING:  # The limit that the user has given a GuardedDataset.
            raise error
        if error is None:
            # Good steps show where NaN is harmless, so the first pass of a training is searched too.
            is_routine = use == TRAINING and not self.spoiling
            is_searched = (
                bool(self.spoiling or not self.has_full_pass) if use == TRAINING else not delivery.history.is_finite
            )
            source.look(batch, delivery, is_searched and source.use != INFERENCE, on_device=not is_routine)
            if not (delivery.non_finite or delivery.blank or delivery.is_suspect or delivery.notes):
                return batch
        use = source.use or self.use_of(delivery)
        if not delivery.indices or (error and not torch_compat.is_from_dataset(error, source.has_workers)):
            self.reporter.report_without_indices(source, use, error)
            if not source.has_indices and (replaced := _replaced_in(delivery)):
                use, is_look = self._use_for_substitutes(source, delivery)
                if use == INFERENCE:
                    self.reporter.add(replaced[0], use, "none")
                    raise BadVolumeError(f"{replaced[0].reason}\nThis case gets no prediction. {FIX}")
                source.replaced = delivery.replaced = replaced
                source.owes = replaced[0] if is_look else None
        elif (error or self._is_damaged(source, delivery, batch, use)) and self._still_exists():
            with mending():
                repair = BatchRepair(source, delivery, batch, error, self.reporter)
                use, is_look = self._use_for_substitutes(source, delivery)
                batch = repair.result(use, self._rules(source, use), self._gives_substitutes)
                source.owes = next(iter(delivery.replaced), None) if is_look else None
                return batch
        if error:
            raise error
        self.reporter.report(source, delivery, use)
        return batch

    def _use_for_substitutes(self, source: Pass, delivery: Delivery) -> tuple[str, bool]:
        """The loader's use, and whether the program seems to take only a look at this batch."""
        # Many scripts look at a first batch before they make their optimizer. A second batch would be no look.
        is_look = not source.use and delivery.has_grad and delivery.history.batches == 1 and not self.trains()
        return source.use or (self.use_of(delivery) if is_look or self.trains() else INFERENCE), is_look

    def _still_exists(self) -> bool:
        if self.is_alive is not None:
            gc.collect()  # A guard that the program has dropped may live on in a reference cycle.
        return self.is_alive is None or bool(self.is_alive())

    def _is_damaged(self, source: Pass, delivery: Delivery, batch: Any, use: str) -> bool:
        rules, mender = self._rules(source, use), source.memory
        has_nan = any(rules.spoils(key, role) for key, role in delivery.non_finite.items())
        if has_nan and not (mender and mender.is_mostly_non_finite) and not delivery.history.is_mostly_unexplained:
            return True
        if replaced := _replaced_in(delivery):  # By a GuardedDataset.
            if source.leaves_out or use == INFERENCE or (not delivery.history.is_trained_on and not self.trains()):
                return True
            delivery.replaced = replaced
        if delivery.is_suspect or not delivery.blank:
            return delivery.is_suspect
        with mending():
            return self.reporter.examine_blanks(source, delivery, Batch(batch), use, rules.blank_spoils)

    def _rules(self, source: Pass, use: str) -> Rules:
        """An evaluator and an inference judge an input's NaN by the prediction, since the network may handle it."""
        if use == INFERENCE or not self._gives_substitutes:
            return Rules()
        if source.leaves_out:
            return Rules(roles=["target"] if self.steps else [], harmless=self.harmless)
        if not source.is_batched and source.has_grad:  # A sample is a whole batch, so a skip costs only itself.
            return Rules()
        return Rules(self.spoiling, ["input", "target"] if use == VALIDATION else [], self.harmless, self.blank_spoils)

    # Threads and writers

    def _buffer(self, iterate: Callable[[Any], Iterator[Any]], buffer: Any) -> Iterator[Any]:
        """MONAI's `ThreadBuffer` loads on another thread, and takes an error there for the end of the data."""
        if _thread.watchers[-1:] != [self]:
            yield from iterate(buffer)
            return
        given, self._thread_error = buffer.src, None
        buffer.src = iter(given) if isinstance(given, DataLoader) else given
        batches = iterate(buffer)
        try:
            for batch in batches:
                self._current = delivery_of(batch)
                yield batch
        finally:
            getattr(batches, "close", lambda: None)()
            buffer.src, self._current = given, None
        if error := self._thread_error:
            self._thread_error = None
            raise error

    def _write(self, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        delivery, reason = self._current, self.refuses_writing() if self.refuses_writing else None
        source = delivery.source() if delivery and delivery.replaced else None
        is_open = source and (not source.has_ended or source.thread != threading.get_ident())
        if delivery and source and is_open and (source.use or self.use_of(delivery, is_predicted=True)) != TRAINING:
            reason = f"{delivery.replaced[0].reason}\nAnother case took its place in this batch"
        if reason:
            raise BadVolumeError(f"{reason}, so no image is written: it would be a wrong one. {FIX}")
        return write(*args, **kwargs)


def _replaced_in(delivery: Delivery) -> list[AffectedFile]:
    """The samples for which the dataset itself has given substitutes."""
    return [note for note in delivery.notes if note.action == "replaced"]


def _iterate(iterate: Callable[[Any], Any], loader: Any) -> Any:
    if _thread.is_starting or not _thread.watchers or get_worker_info() or not torch_compat.has_stock_iterator(loader):
        return iterate(loader)
    _thread.is_starting = True  # Each guard of this thread has added this handler.
    try:
        return _thread.watchers[-1]._begin_pass(loader, iterate)
    finally:
        _thread.is_starting = False
