"""What sets a batch apart: blank inputs, empty targets and non-finite values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.tensors.fused import Numbers, Probe, non_finite_kinds
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.values import has_channels

_HAVE_MIN_MAX = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_HAVE_MIN_MAX |= {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_MOST_CHANNELS = 512


@dataclass(frozen=True)
class Traits:
    """What was measured of a batch.

    Attributes:
        blank: The samples whose input is constant.
        empty: The samples whose target is all background, or has no boxes.
        non_finite: The fields that hold NaN or Inf.
        peaks: The largest finite magnitude of each input and of each target that is a map, by key.
    """

    batch: Batch
    blank: tuple[int, ...]
    empty: tuple[int, ...]
    non_finite: tuple[Field, ...]
    peaks: dict[str, float]

    @property
    def largest(self) -> float:
        """The largest magnitude among the inputs."""
        return max((self.peaks.get(field.key, 0.0) for field in self.batch.with_role("input")), default=0.0)

    def names(self) -> dict[str, Sequence[str]]:
        """The traits present, as the summary counts them, each with the files that have it."""
        files = self.batch.names() if self.blank or self.empty else []
        return {
            trait: [file for index, file in enumerate(files) if file and index in samples]
            for trait, samples in (("blank_input", self.blank), ("empty_target", self.empty))
            if samples
        }


class Measurement:
    """Queues a batch's extremes on a probe, so that they travel with a read that is made anyway."""

    def __init__(self, batch: Batch, probe: Probe) -> None:
        self._batch = batch
        self._extremes: list[tuple[Field, Numbers, Numbers]] = []
        self._totals: list[tuple[Field, Numbers]] = []
        for field in batch.fields:
            tensor = field.tensor
            if not tensor.numel():
                continue
            spatial = tensor.ndim > (2 if field.role == "target" else 1) and tensor.numel() > len(tensor)
            if field.role != "other" and spatial and not tensor.is_complex():
                tensor = tensor if tensor.dtype in _HAVE_MIN_MAX else tensor.float()
                by_channel = tensor.shape[1] <= _MOST_CHANNELS if field.role == "target" else has_channels(tensor[0])
                axes = tuple(range(1 + by_channel, tensor.ndim))
                self._extremes.append((field, probe.copy(tensor.amin(axes)), probe.copy(tensor.amax(axes))))
            elif can_be_non_finite(tensor):
                self._totals.append((field, probe.total(tensor)))

    def extremes(self) -> list[tuple[Field, Numbers, Numbers]]:
        """The lowest and the highest values of each input and of each target that is a map, sample by sample."""
        return list(self._extremes)

    def traits(self) -> Traits:
        """The result, once the probe has been read."""
        blank: set[int] = set()
        empty: set[int] = set()
        peaks: dict[str, float] = {}
        suspects = [field for field, total in self._totals if total.suspects()]
        for field in self._batch.with_role("target"):
            if not field.tensor.numel():
                empty.update(range(field.first, field.first + len(field.tensor)))
        for field, lows, highs in self._extremes:
            if lows.suspects() or highs.suspects():
                suspects.append(field)
            if sizes := [abs(value) for value in (*lows.values, *highs.values) if math.isfinite(value)]:
                peaks[field.key] = max(peaks.get(field.key, 0.0), *sizes)
            channels = len(lows.values) // len(field.tensor)
            for index in range(len(field.tensor)):
                low, high = (side.values[index * channels : (index + 1) * channels] for side in (lows, highs))
                if field.role == "input":
                    if low == high:
                        blank.add(field.first + index)
                # One-hot labels start with the background.
                elif low == high and not any(high[1:] if channels > 1 else high):
                    empty.add(field.first + index)
        non_finite = tuple(field for field in suspects if non_finite_kinds(field.tensor))
        return Traits(self._batch, tuple(sorted(blank)), tuple(sorted(empty)), non_finite, peaks)


def measure(batch: object, name_key: object = None) -> Traits:
    """The traits of a batch, read at once."""
    probe = Probe()
    measurement = Measurement(Batch(batch, name_key), probe)
    probe.read()
    return measurement.traits()
