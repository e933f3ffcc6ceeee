"""What a bad step tells the loaders, and what they add to its incident: the right files, and advice on the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.data.loading import Delivery, delivery_of
from monai_nanguard.data.reporting import NO_INDICES, named
from monai_nanguard.explain.data_advice import for_mostly_non_finite
from monai_nanguard.guard.base import GuardState
from monai_nanguard.incidents.records import Incident
from monai_nanguard.step.result import StepResult
from monai_nanguard.step.symptoms import Kind
from monai_nanguard.tensors.fused import non_finite_kinds


def after_bad_step(guard: GuardState, incident: Incident, result: StepResult, used: Sequence[Delivery]) -> Incident:
    """`used` are the loaders' batches that the step has probably used."""
    fault, loaders = result.fault, guard.loaders
    assert fault is not None
    # No replay reaches a plain loss function in an unedited loop. NaN that no good step has held is then the suspect.
    is_suspect = incident.cause == "unknown" and fault.symptom(Kind.OUTPUT, Kind.LOSS)
    fields = fault.bad_fields if incident.cause == "bad_input" or is_suspect else ()
    if fields and result.is_bad and not fault.changed_batch:
        loaders.note_spoiled(used, {field.key: field.role for field in fields})
        if fault.traits.batch.is_from_nnunet:
            loaders.reporter.say_once(NO_INDICES)
    loaders.blank_spoils |= incident.cause == "blank_input"
    incident = with_files(incident, result.batch, fields, used)
    return with_advice_on_dataset(guard, incident) if fields else incident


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


def with_advice_on_dataset(guard: GuardState, incident: Incident) -> Incident:
    """Where most samples hold NaN, advice on one file would be wrong."""
    if found := guard.loaders.reporter.mostly_non_finite:
        return replace(incident, advice=for_mostly_non_finite(*found, guard.fill_option))
    return incident
