"""Makes a usable batch from one that has a damaged sample, or raises an error that names the file."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from monai_nanguard.batches.batch import Batch
from monai_nanguard.data import unreadable
from monai_nanguard.data.listing import first_file
from monai_nanguard.data.loading import BatchParts, Delivery, PartlyLoaded, Pass
from monai_nanguard.data.mending import Loaded, Mender, Rules
from monai_nanguard.data.reporting import FIX, FileReporter
from monai_nanguard.errors import BadVolumeError
from monai_nanguard.incidents.records import INFERENCE
from monai_nanguard.logs import logger


class BatchRepair:
    """The repair of one batch. The constructor loads its samples again.

    Args:
        batch: What the loader gave, if it did not raise.
        error: What it raised.

    Raises:
        Exception: The program's own error, if most of the dataset is unreadable or the machine is at fault.
    """

    def __init__(
        self, source: Pass, delivery: Delivery, batch: Any, error: Exception | None, reporter: FileReporter
    ) -> None:
        self._source, self._delivery, self._reporter = source, delivery, reporter
        self._batch, self._error = batch, error
        self._mender = source.memory = source.memory or Mender(source.dataset, source.pool())
        self._mender.first_error = self._mender.first_error or error
        self._loaded = [self._load(index) for index in delivery.indices]

    def _load(self, index: int) -> Loaded:
        source, mender, delivery = self._source, self._mender, self._delivery
        try:
            loaded = mender.load(index)
            readable = mender.substitute_for(index, None) if loaded.error else loaded
        except Exception as own:
            raise (self._error or own) from (self._error or own).__cause__
        # A validation that has worked before is void instead, since the drive may come back.
        goes_on = source.leaves_out and (delivery.history.passes > 1 or not mender.is_mostly_unreadable)
        if loaded.error and loaded.damage and readable is None and not goes_on:
            error = mender.first_error or loaded.error
            raise unreadable.add_name(error, loaded.damage) from error.__cause__
        if delivery.parts is None and readable:
            with suppress(Exception):  # A collate function may need a whole batch.
                delivery.parts = BatchParts.of(Batch(source.collate([readable.sample])))
        return loaded

    def result(self, use: str, rules: Rules, gives_substitutes: bool) -> Any:
        """What the program gets in place of the batch."""
        self._loaded = loaded = [self._mender.judged(one, rules) for one in self._loaded]
        self._delivery.notes = [note for one in loaded if not one.damage for note in one.notes]
        if not any(one.damage for one in loaded):
            batch = self._as_loaded_again(gives_substitutes or self._source.leaves_out)
        elif self._source.leaves_out:
            batch = self._without_damaged(rules)
        elif gives_substitutes and use != INFERENCE:
            batch = self._with_substitutes(use, rules)
        else:
            batch = self._only_named(use, is_inference=gives_substitutes)
        self._reporter.report(self._source, self._delivery, use)
        return batch

    def _as_loaded_again(self, may_go_on: bool) -> Any:
        """The fault did not come again: the drive had a hiccup, a crop was unlucky, or no sample is at fault."""
        history = self._delivery.history
        history.unexplained += 1
        if self._error and (not may_go_on or history.is_mostly_unexplained):
            raise self._error
        batch = self._collated(self._loaded)
        if self._error:
            self._reporter.warn_of_retry(self._error)
        return batch

    def _collated(self, samples: list[Loaded]) -> Any:
        delivery = self._delivery
        try:
            batch = self._source.collate([one.sample for one in samples])
        except Exception:
            if self._error:
                raise self._error from self._error.__cause__
            return self._batch
        delivery.indices, delivery.non_finite, delivery.blank = [one.index for one in samples], {}, {}
        self._source.look(batch, delivery, for_non_finite=True, on_device=True)
        return batch

    def _without_damaged(self, rules: Rules) -> Any:
        for one in self._loaded:
            if one.field:  # Draw others, to see whether the labels of this validation hold NaN by design.
                self._mender.substitute_for(one.index, rules)
        keeps_nan = self._mender.is_mostly_non_finite
        kept = {place: one for place, one in enumerate(self._loaded) if not one.damage or (one.field and keeps_nan)}
        unloaded = {
            place: (
                replace(one.damage, dataset=self._source.identity),
                first_file(self._source.dataset, one.index) or f"case {one.index}",
            )
            for place, one in enumerate(self._loaded)
            if one.damage and place not in kept
        }
        self._delivery.indices = [one.index for one in kept.values()]
        batch = self._source.collate([one.sample for one in kept.values()]) if kept else None
        return PartlyLoaded(batch, tuple(kept), unloaded) if unloaded else batch

    def _only_named(self, use: str, is_inference: bool) -> Any:
        damaged = sorted((one for one in self._loaded if one.damage), key=lambda one: one.error is None)
        damages = [one.damage for one in damaged if one.damage]
        for damage in damages:
            self._reporter.add(damage, use, "none")
        if damaged[0].error and is_inference:
            raise BadVolumeError(f"{damages[0].reason}\nThis case gets no prediction. {FIX}") from damaged[0].error
        if error := self._error or damaged[0].error:
            logger.error(damages[0].reason)  # Python 3.10 prints no notes.
            raise unreadable.add_name(error, damages[0])
        self._delivery.lost = damages[0]
        return self._batch

    def _with_substitutes(self, use: str, rules: Rules) -> Any:
        loaded, delivery = self._loaded, self._delivery
        chosen = [self._substitute_for(one, rules) if one.damage else one for one in loaded]
        mates = [one for one in loaded if not one.damage]
        try:
            self._source.collate([one.sample for one in chosen])
        except Exception:  # The sampler may put only samples of one size together.
            chosen = [mates[0] if one.damage and mates else other for one, other in zip(loaded, chosen, strict=True)]
        batch = self._collated(chosen)
        for one, other in zip(loaded, chosen, strict=True):
            if one.damage and other is not one and batch is not self._batch:
                delivery.replaced.append(one.damage)
                delivery.notes.append(replace(one.damage, action="replaced"))
            elif one.damage and not one.field:  # A step that visible NaN spoils gets an incident instead.
                self._reporter.add(one.damage, use, "none")
        return batch

    def _substitute_for(self, loaded: Loaded, rules: Rules) -> Loaded:
        """Where most samples hold NaN, none is replaced: the model would learn from a small, odd part of the data."""
        other = self._mender.substitute_for(loaded.index, rules)
        if loaded.field and self._mender.is_mostly_non_finite:
            self._reporter.mostly_non_finite = loaded.field.key, loaded.field.role
        if loaded.error and not (other := other or self._mender.substitute_for(loaded.index, None)):
            raise self._mender.first_error or loaded.error
        return other or loaded
