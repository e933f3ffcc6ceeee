"""Diagnoses that blame the batch: NaN and Inf in it, and finite values far outside the usual ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.explain import data_advice
from monai_nanguard.explain.facts import Diagnosis
from monai_nanguard.incidents.records import Sample, some
from monai_nanguard.step.fault import Fault
from monai_nanguard.tensors.values import count_non_finite, finite_range

_TIMES_USUAL = 100
_LARGEST_USUAL = 1e4  # Where there is nothing to compare with. Raw CT and MRI intensities stay near or below it.
_MOST_SAMPLES = 256


@dataclass(frozen=True)
class HugeSample:
    """A sample of a field whose largest magnitude is `peak`, where others stay within `usual`."""

    field: Field
    index: int
    peak: float
    usual: float


def non_finite_values(fault: Fault, fields: Sequence[Field]) -> Diagnosis:
    """The diagnosis that the NaN or Inf of these fields made the step bad."""
    batch = fault.traits.batch
    samples: dict[int, Sample] = {}
    counts: dict[str, list[int]] = {}
    for bad in fields:
        names = batch.names(bad)
        total = counts.setdefault(bad.key, [0, 0, 0])
        for index, values in enumerate(bad.tensor, bad.first):
            nan, inf = count_non_finite(values)
            if nan or inf:
                total[:] = total[0] + nan, total[1] + inf, total[2] + values.numel()
                if index < batch.size:
                    samples.setdefault(index, Sample(index, names[index]))
    parts = []
    for key, (nan, inf, size) in counts.items():
        kinds = " and ".join(f"{count:,} {kind}" for count, kind in ((nan, "NaN"), (inf, "Inf")) if count)
        parts.append(f"{kinds} among {size:,} values of '{key}'")
    finding = f"The batch holds {some(parts, 3)}."
    fix = data_advice.for_non_finite(batch, fields, data_advice.DataSource(), fault.trains)
    if fault.changed_batch:
        finding += " The step changes its batch in place, so it may have made them itself."
        fix = data_advice.IN_PLACE
    return Diagnosis("bad_input", finding, fix, samples=tuple(samples[index] for index in sorted(samples)))


def outliers(fault: Fault) -> list[HugeSample]:
    """The samples that stand out from the good steps' batches, or else from the others of this batch."""
    peaks: dict[str, list[tuple[Field, int, float]]] = {}
    for field in fault.traits.batch.fields:
        if field.tensor.is_floating_point() and field.tensor.numel():
            for index, values in enumerate(field.tensor[:_MOST_SAMPLES], field.first):
                peaks.setdefault(field.key, []).append((field, index, max(map(abs, finite_range(values) or (0.0,)))))
    found = []
    for key, samples in peaks.items():
        others = sorted(peak for *_, peak in samples)[(len(samples) - 1) // 2]
        usual = max(fault.usual_peaks.get(key, min(others, _LARGEST_USUAL)), 1.0)
        found += [HugeSample(*sample, usual) for sample in samples if sample[2] > _TIMES_USUAL * usual]
    return found


def huge_values(batch: Batch, found: Sequence[HugeSample]) -> Diagnosis:
    """The diagnosis that these samples made the step bad, once a replay without their huge values was finite."""
    worst = max(found, key=lambda outlier: outlier.peak / outlier.usual)
    finding = f"'{worst.field.key}' reaches {worst.peak:.3g}. Clipped to {worst.usual:.3g}, the step is finite."
    samples = {
        one.index: Sample(one.index, batch.names(one.field)[one.index]) for one in found if one.index < batch.size
    }
    fix = data_advice.for_huge_values(batch, worst.field, worst.peak)
    return Diagnosis("bad_input", finding, fix, samples=tuple(samples[index] for index in sorted(samples)))
