"""Collects the facts of a step with a fault, from which its cause is found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from monai_nanguard.batches.traits import Traits
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.step import checks
from monai_nanguard.step.checks import BatchCheck
from monai_nanguard.step.fault import Fault
from monai_nanguard.step.result import Update
from monai_nanguard.step.symptoms import Kind, Symptom


def describe_fault(
    model: TrainingState,
    batches: BatchCheck,
    symptoms: Sequence[Symptom],
    traits: Traits,
    updates: Sequence[Update],
    **more: Any,
) -> Fault:
    """The facts of a step with a fault, once a bad one has been undone."""
    check = checks.check_now(model)
    bad_weights, moments, has_nan_rate = check.bad_weights(), tuple(check.bad_moments()), checks.has_nan_rate(model)
    buffers = tuple(name for symptom in check.symptoms() if symptom.kind is not Kind.WEIGHTS for name in symptom.names)
    statistics = (model.name_of_slot(slot) for slot in model.checked_buffers() if model.is_statistic(slot))
    return Fault(
        symptoms=tuple(symptoms),
        traits=traits,
        bad_fields=batches.bad_fields(traits),
        harmless=frozenset(batches.harmless),
        usual_peaks=dict(batches.usual_peaks),
        bad_weights=tuple(map(model.name_of, bad_weights)),
        bad_buffers=buffers,
        has_bad_statistics=not set(buffers).isdisjoint(statistics),
        bad_moments=moments,
        has_nan_rate=has_nan_rate,
        bad_at_start=tuple(model.bad_at_start),
        ruinous_update=checks.ruinous_update(model, updates, bad_weights, bool(buffers or moments or has_nan_rate)),
        learning_rates=tuple(model.learning_rates()),
        loss_scale=min((scaler.get_scale() for scaler in model.parts.scalers), default=None),
        **more,
    )
