"""Finds the samples whose values stand out from all that the run has seen. A rare finding has ordinary values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.batches.traits import Measurement
from monai_nanguard.incidents.records import Sample, some
from monai_nanguard.tensors.fused import Probe

_FAR = 10
_KEPT = 3
_LONE = 0.001  # As a share of one sample's voxels.
_MOST_CLASSES = 255
_MOST_KEYS = 64
_MOST_VALUES = 4096

Range = tuple[Field, list[float], list[float]]  # Lowest and highest values, with the same number for each sample.


class Ranges:
    """The ranges of a batch's inputs and targets. A measurement has those of the maps, and this adds plain targets."""

    def __init__(self, batch: Batch, measurement: Measurement, probe: Probe) -> None:
        self._queued = measurement.extremes()
        known = {id(field) for field, _, _ in self._queued}
        for field in batch.with_role("target"):
            if id(field) not in known and field.tensor.is_floating_point() and 0 < field.tensor.numel() <= _MOST_VALUES:
                self._queued.append((field, values := probe.copy(field.tensor), values))

    def read(self) -> list[Range]:
        """Once the probe has been read."""
        return [(field, lows.values, highs.values) for field, lows, highs in self._queued]


@dataclass(frozen=True)
class Outlier:
    """The `samples` whose `key` reaches as far as `value`, where the run's usual values lie from `low` to `high`.

    Attributes:
        is_class_label: Whether the key is a target that has held only classes, so that such a value is no class.
        is_lone: Whether only a few single voxels reach so far, as no lesion and no other scanner's image does.
    """

    key: str
    samples: tuple[Sample, ...]
    value: float
    low: float
    high: float
    is_class_label: bool = False
    is_lone: bool = False

    @property
    def names(self) -> set[object]:
        """What the samples are known by when they come again. Without a name, that is their value."""
        return {sample.name or (self.key, f"{self.value:.3g}") for sample in self.samples}

    def __str__(self) -> str:
        names = some(list(dict.fromkeys(sample.name or str(sample) for sample in self.samples)))
        usual = f"the usual values stay within {self.low:.3g} to {self.high:.3g}"
        return f"The '{self.key}' of {names} reaches {self.value:.3g}; {usual}."


class Outliers:
    """Remembers each key's three widest ranges, so that one or two bad batches do not become the normal."""

    def __init__(self) -> None:
        self.widest: dict[str, list[list[float]]] = {}

    def learn(self, ranges: Iterable[Range]) -> None:
        own: dict[str, list[float]] = {}
        for field, lows, highs in ranges:
            own.setdefault(field.key, []).extend(filter(math.isfinite, (*lows, *highs)))
        for key, values in own.items():
            # Blank patches and empty masks say nothing about what size is normal.
            if any(values) and (key in self.widest or len(self.widest) < _MOST_KEYS):
                known = [*self.widest.get(key, ()), [min(values), max(values)]]
                self.widest[key] = sorted(known, key=_size)[-_KEPT:]

    def usual(self, key: str) -> tuple[float, float] | None:
        known = self.widest.get(key, [])
        usual = [ends for ends in known if _size(ends) <= _FAR * max(_size(known[0]), 1)]
        return (min(low for low, _ in usual), max(high for _, high in usual)) if usual else None

    def find(self, nest: Any, name_key: Any) -> Outlier | None:
        """The key that stands out most in a batch. This reads from the device, so it is for suspect steps."""
        batch, probe = Batch(nest, name_key), Probe()
        ranges = Ranges(batch, Measurement(batch, probe), probe)
        probe.read()
        found: dict[str, Outlier] = {}
        for field, lows, highs in ranges.read():
            if (usual := self.usual(field.key)) is None:
                continue
            each, limit = len(lows) // len(field.tensor), _FAR * max(_size(usual), 1)
            far = [(at // each, v) for side in (lows, highs) for at, v in enumerate(side) if limit < abs(v) < math.inf]
            if far:
                names, earlier = dict(enumerate(batch.names(field))), found.get(field.key)
                indices = sorted({field.first + index for index, _ in far})
                samples = (*(earlier.samples if earlier else ()), *(Sample(i, names.get(i)) for i in indices))
                value = max([*(value for _, value in far), earlier.value if earlier else 0.0], key=abs)
                is_lone = int(torch.count_nonzero((field.tensor > limit) | (field.tensor < -limit))) <= max(
                    2, field.tensor[0].numel() * _LONE
                )
                found[field.key] = Outlier(field.key, samples, value, *usual, self._has_classes(field), is_lone)
        return max(found.values(), key=lambda one: abs(one.value) / _size((one.low, one.high, 1)), default=None)

    def _has_classes(self, field: Field) -> bool:
        """A map of small whole numbers holds classes. A single number may be a count or an age, unless it is 0 or 1."""
        ends = self.usual(field.key) or ()
        most = _MOST_CLASSES if field.tensor.ndim > 2 else 1
        if field.role != "target" or not all(end == round(end) and abs(end) <= most for end in ends):
            return False
        return not (field.tensor.is_floating_point() and (field.tensor.frac().abs() > 0).any())


def _size(ends: Iterable[float]) -> float:
    return max(map(abs, ends))
