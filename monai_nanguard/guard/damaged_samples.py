"""What a bad step tells the loaders, and what they add to its incident: the right files, and advice on the data."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.data.inspection import content_of
from monai_nanguard.data.listing import has_compose
from monai_nanguard.data.loading import Delivery, delivery_of
from monai_nanguard.data.mending import mending
from monai_nanguard.data.reporting import NO_INDICES, named
from monai_nanguard.explain import data_advice
from monai_nanguard.explain.data_advice import DataSource
from monai_nanguard.guard.base import GuardState
from monai_nanguard.incidents.records import Incident, Sample
from monai_nanguard.step.fault import Fault
from monai_nanguard.step.result import StepResult
from monai_nanguard.step.symptoms import Kind
from monai_nanguard.tensors.fused import non_finite_kinds
from monai_nanguard.tensors.nests import leaves


def after_bad_step(guard: GuardState, incident: Incident, result: StepResult, used: Sequence[Delivery]) -> Incident:
    """`used` are the loaders' batches that the step has probably used."""
    fault, loaders = result.fault, guard.loaders
    assert fault is not None
    # No replay reaches a plain loss function in an unedited loop. NaN that no good step has held is then the suspect.
    is_suspect = incident.cause == "unknown" and fault.symptom(Kind.OUTPUT, Kind.LOSS)
    fields = fault.bad_fields if incident.cause == "bad_input" or is_suspect else ()
    found = with_files(incident, result.batch, fields, used)
    delivery = delivery_of(result.batch) or next(iter(used), None)
    is_loaded = _was_loaded_so(found, delivery) if fields and fault.changed_batch else None
    if is_loaded is False or (fields and fault.is_from_loop and has_sound_files(found, fields)):
        return as_made_by_loop(incident)
    is_sure = is_loaded or not fault.changed_batch
    if fields and result.is_bad and is_sure:
        loaders.note_spoiled(used, {field.key: field.role for field in fields})
        if fault.traits.batch.is_from_nnunet:
            loaders.reporter.say_once(NO_INDICES)
    loaders.blank_spoils |= incident.cause == "blank_input"
    return with_advice(guard, found, fault, delivery) if fields and is_sure else found


def as_made_by_loop(incident: Incident) -> Incident:
    """The incident of a NaN that was not in the data as it was loaded. It blames no file."""
    finding = "The network's input holds NaN or Inf. The data was finite as it was loaded, so the script made them."
    evidence = {key: value for key, value in incident.evidence.items() if key not in ("fault", "dataset")}
    advice = data_advice.BY_THE_LOOP
    return replace(incident, cause="unknown", samples=(), evidence={**evidence, "finding": finding}, advice=advice)


def _was_loaded_so(incident: Incident, delivery: Delivery | None) -> bool | None:
    """Whether a sample at fault holds NaN or Inf when it is loaded again, or `None` if nothing can tell."""
    source, indices = delivery and delivery.source(), {sample.dataset_index for sample in incident.samples}
    if source and indices and None not in indices:
        with suppress(Exception), mending():
            return any(non_finite_kinds(leaf) for index in indices for _, leaf in leaves(source.dataset[index]))
    return True if _bad_share(incident.samples) else None


def _bad_share(samples: Sequence[Sample]) -> float | None:
    """The largest share of NaN and Inf in the samples' files, or `None` unless all of them can be read."""
    contents = [content_of(name) if name else None for name in dict.fromkeys(sample.name for sample in samples)]
    shares = [(one.nan + one.inf) / max(one.voxels, 1) for one in contents if one]
    return max(shares) if shares and len(shares) == len(contents) else None


def has_sound_files(incident: Incident, fields: Sequence[Field]) -> bool:
    """A sample with several channels may come from several files, of which only a dataset tells more than the first."""
    is_stacked = any(field.tensor.ndim > 3 and field.tensor.shape[1] > 1 for field in fields)
    is_listed = all(sample.dataset_index is not None for sample in incident.samples)
    return (is_listed or not is_stacked) and _bad_share(incident.samples) == 0


def with_files(incident: Incident, batch: Any, fields: Sequence[Field], used: Sequence[Delivery] = ()) -> Incident:
    """The incident with the dataset's index of each sample at fault, and the file that gave `fields` their NaN."""
    own = delivery_of(batch)
    delivery = own or next(iter(used), None)
    source, kinds = delivery.source() if delivery else None, " ".join(str(non_finite_kinds(f.tensor)) for f in fields)
    facts = {
        "fault": "nan" if "NaN" in kinds else "inf" if "Inf" in kinds else None,
        "dataset": source and source.identity,
    }
    samples = named(incident.samples, Batch(batch), fields, delivery, is_sure=own is not None)
    evidence = {**incident.evidence, **{key: value for key, value in facts.items() if value}}
    return replace(incident, samples=samples, evidence=evidence) if samples else incident


def with_advice(guard: GuardState, incident: Incident, fault: Fault, delivery: Delivery | None) -> Incident:
    """The incident of a batch with NaN or Inf, with the advice that fits its files, its dataset and the entry point."""
    source, is_composed = delivery and delivery.source(), True
    if delivery and source and delivery.indices:
        with suppress(Exception):  # No advice is worth the run.
            is_composed = has_compose(source.dataset, delivery.indices[0])
    known = DataSource(is_composed, guard.fill_option)
    if found := guard.loaders.reporter.mostly_non_finite:  # Advice on one file would be wrong.
        return replace(incident, advice=data_advice.for_mostly_non_finite(*found, known))
    batch, fields = fault.traits.batch, fault.bad_fields
    general = data_advice.for_non_finite(batch, fields, DataSource(), fault.trains)
    if incident.advice not in ("", general, data_advice.IN_PLACE):
        return incident
    known = replace(known, bad_share=0 if has_sound_files(incident, fields) else _bad_share(incident.samples) or None)
    return replace(incident, advice=data_advice.for_non_finite(batch, fields, known, fault.trains))
