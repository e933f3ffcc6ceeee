"""Tells the guard's log which file of a loader was damaged, filled or blank, and names the files of an incident."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.data import inspection, unreadable
from monai_nanguard.data.listing import files_of, first_file, is_a, is_in_listed_order, sources_of
from monai_nanguard.data.loading import Delivery, LoaderHistory, Pass
from monai_nanguard.data.mending import mending, name_at_fault, of_blank
from monai_nanguard.errors import causes
from monai_nanguard.incidents import notes
from monai_nanguard.incidents.file_log import FileLog
from monai_nanguard.incidents.records import TRAINING, VALIDATION, AffectedFile, Sample
from monai_nanguard.logs import logger, printable
from monai_nanguard.tensors.fused import non_finite_kinds
from monai_nanguard.tensors.values import is_blank

FIX = "Replace the file, or drop the case from the list. `nanguard scan` finds all such files."
NO_INDICES = (
    "This loader does not tell which samples a batch has, as an IterableDataset, in_order=False and nnU-Net's "
    "generators do not. So a damaged sample gets no substitute: a NaN costs its step, and an error ends the program."
)
_MOST_SOUND_BLANKS = 8  # After so many, a blank crop or channel is taken for the dataset's nature.


class FileReporter:
    """The damaged files of one guard's loaders.

    Attributes:
        waiting: Files of a loader that is taken for a validation, and may yet turn out to be trained on.
        since_step: The substitutes in validations since the last training step, each with its loader.
        mostly_non_finite: If most samples hold NaN: the part's key and role.
    """

    def __init__(self, log: FileLog, rank: Callable[[], int]) -> None:
        self._log, self._rank = log, rank
        self.waiting: list[tuple[AffectedFile, LoaderHistory]] = []
        self.since_step: list[tuple[AffectedFile, LoaderHistory, int]] = []
        self.mostly_non_finite: tuple[str, str] | None = None
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return FileReporter, (self._log, self._rank)

    def add(self, file: AffectedFile, use: str, action: str) -> int:
        return self._log.add(replace(file, use=use, action=action), self._rank())

    def report(self, source: Pass, delivery: Delivery, use: str) -> None:
        """Record what was said or found about the files of a batch."""
        for note in delivery.notes:
            for file in _located(replace(note, dataset=source.identity), source, delivery.indices):
                if use == VALIDATION and source.use is None and delivery.has_grad:
                    self.waiting.append((file, delivery.history))
                else:
                    self._add_of_loader(file, use, delivery.history)

    def _add_of_loader(self, file: AffectedFile, use: str, history: LoaderHistory) -> None:
        count = self.add(file, use, file.action)
        if use == VALIDATION and file.action == "replaced":
            self.since_step.append((file, history, count))

    def settle(self) -> None:
        """Record the waiting files, now that it is known whether a step has followed their batch."""
        waiting, self.waiting = self.waiting, []
        for file, history in waiting:
            self._add_of_loader(file, TRAINING if history.is_trained_on else VALIDATION, history)

    def final_substitutes(self) -> list[AffectedFile]:
        """The replaced files of loaders that were read only once, after the last step. Such a loader is a test."""
        return [file for file, history, count in self.since_step if history.passes == 1 and count == 1]

    def take_stray_notes(self, use: str) -> None:
        """Record what transforms have said outside any loader, as in a loop over the dataset itself."""
        for note in notes.take():
            self.add(note, use, note.action)

    def flush(self, is_last: bool) -> None:
        self.settle()
        for file in self.final_substitutes() if is_last else ():
            self._log.write(replace(file, use=VALIDATION, times=0, is_final=True), self._rank())
        self._log.flush(self._rank())

    def notes_of_cache(self, source: Pass) -> list[AffectedFile]:
        """What transforms said about the dataset's files while a `CacheDataset` was filled."""
        cached, dataset, found = notes.from_caching(), source.dataset, []
        with suppress(Exception):
            if cached and any(is_a(one, "CacheDataset") for one, _ in sources_of(dataset, 0)):
                for index in range(len(dataset)):
                    paths = (path for own in files_of(dataset, index).values() for path in own)
                    found += [
                        file for path in paths if path in cached for file in _located(cached[path], source, [index])
                    ]
        return found

    def report_without_indices(self, source: Pass, use: str, error: Exception | None) -> None:
        """Name the file of an error that no substitute can avoid, if its traceback shows one."""
        if error and not source.has_indices and not unreadable.is_fault_of_machine(error):
            if source.reader is None:
                self.say_once(NO_INDICES)
            if (damage := unreadable.describe(error, None, 0)).name:
                self.add(replace(damage, index=None), use, "none")
                unreadable.add_name(error, damage)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.info(text)

    def warn_of_retry(self, error: Exception) -> None:
        first = causes(error)[-1]
        if (kind := type(first).__name__) not in self._said:
            self._said.add(kind)
            line = printable(str(first).strip().rpartition("\n")[2])
            logger.warning(f"A batch failed to load, and loaded at the second try: {kind}: {line}")

    def examine_blanks(self, source: Pass, delivery: Delivery, batch: Batch, use: str, blank_spoils: bool) -> bool:
        """List the blank inputs that are no ordinary crops. Returns whether one of them is damaged."""
        labels = [one for one in batch.with_role("target") if one.tensor.ndim > 2]
        sound = delivery.history.sound_blanks
        for row, (key, is_whole) in delivery.blank.items():
            own = [one.tensor[row - one.first] for one in labels if 0 <= row - one.first < len(one.tensor)]
            own = [label for label in own if label.numel()]  # A detector's sample may have no boxes.
            has_label = not all(
                is_blank(channel) for label in own for channel in (label if label.ndim > 2 else [label])
            )
            is_odd = is_whole and (has_label or use != TRAINING)
            index = delivery.index_of(row, batch.size)
            if index is None or not (is_odd or (len(sound) < _MOST_SOUND_BLANKS and not (is_whole and own))):
                continue
            if (index, blank_spoils) not in sound and of_blank(source.dataset, index, key, blank_spoils):
                return True
            sound.add((index, blank_spoils))
            file = inspection.file_at_fault(source.dataset, index, key, "blank") if is_whole else None
            if file or (is_whole and has_label):
                name = file or name_at_fault(source.dataset, index, key, "blank", batch.names()[row])
                reason = f"{name or f'case {index}'} is blank" + ", but its label is not" * has_label
                delivery.notes.append(AffectedFile(name, index, "blank", reason, action="none"))
        return False


def _located(note: AffectedFile, source: Pass, indices: Sequence[int]) -> list[AffectedFile]:
    """The note with its sample's index, once for each file whose channel it concerns."""
    for index in indices if note.index is None else ():
        for paths in files_of(source.dataset, index).values():
            if note.name in paths:
                is_stacked = len(paths) > 1 and len(paths) == len(note.channels)
                names = [path for path, is_bad in zip(paths, note.channels, strict=False) if is_bad]
                return [replace(note, name=name, index=index) for name in (names if is_stacked else [note.name])]
    if note.index is None and len(indices) == 1:
        return [replace(note, name=note.name or first_file(source.dataset, indices[0]), index=indices[0])]
    return [note]


def named(
    samples: Sequence[Sample], batch: Batch, fields: Sequence[Field], delivery: Delivery | None, is_sure: bool = True
) -> tuple[Sample, ...]:
    """The samples at fault, each with its index in the dataset and with the file that gave `fields` their NaN.

    Args:
        is_sure: Whether `delivery` is known to be that of `batch`. If not, a name or the file itself must confirm it.
    """
    source = delivery.source() if delivery else None

    def own(sample: Sample) -> Sample:
        if not (delivery and source) or (index := delivery.index_of(sample.index, batch.size)) is None:
            return sample
        dataset, row = source.dataset, sample.index
        rows = ((one, one.tensor[row - one.first]) for one in fields if 0 <= row - one.first < len(one.tensor))
        key = next((one.key for one, values in rows if non_finite_kinds(values)), None)
        is_listed = any(sample.name in paths for paths in files_of(dataset, index).values())
        if not (is_sure or is_listed or (key and inspection.file_at_fault(dataset, index, key, "nan"))):
            return sample
        if key:
            return Sample(row, name_at_fault(dataset, index, key, "nan", sample.name), index)
        listed = first_file(dataset, index) if is_in_listed_order(dataset, index) else None
        return Sample(row, sample.name or listed, index)

    with suppress(Exception), mending():  # No name is worth the run.
        return tuple(map(own, samples))
    return tuple(samples)
