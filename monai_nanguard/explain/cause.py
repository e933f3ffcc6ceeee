"""The cause of a bad step: the first one whose evidence holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from monai_nanguard.explain import advice
from monai_nanguard.explain.batch import Batch, Field
from monai_nanguard.explain.case import Case, Diagnosis, RuinousUpdate
from monai_nanguard.explain.experiments import Experiments, Rerun
from monai_nanguard.explain.provenance import Culprit
from monai_nanguard.explain.sandbox import memory_of
from monai_nanguard.incidents.records import Origin, Sample, some
from monai_nanguard.tensors.fused import HALF
from monai_nanguard.tensors.values import count_non_finite


def without_replay(case: Case) -> Diagnosis | None:
    """The causes that can be read off the batch and the state."""
    if case.bad_fields:
        diagnosis = _bad_input(case.traits.batch, case.bad_fields)
        if case.changed_batch:
            finding = f"{diagnosis.finding} The step changes its batch in place, so it may have made them itself."
            return replace(diagnosis, finding=finding, advice=f"{advice.IN_PLACE} {diagnosis.advice}")
        return diagnosis
    if case.corrupt:
        finding = f"Non-finite before this step: {some(list(case.corrupt), 3)}."
        return Diagnosis("corrupt_state", finding, advice.for_corrupt_state(case.corrupt))
    if case.ruinous_update:
        return _ruinous_update(case, case.ruinous_update)
    return None


def unreplayed(case: Case, reason: str) -> Diagnosis:
    """What can be said about a step that needs a replay and gets none."""
    experiments = {"replay": f"not made: {reason}"}
    finding = case.growth or (None if case.traits.blank else _huge_gradient(case))
    if finding:
        return Diagnosis("divergence", finding, advice.for_divergence(case, None), experiments=experiments)
    return Diagnosis("unknown", f"No replay was made: {reason}.", advice.for_unknown(None), experiments=experiments)


def by_replay(case: Case, rerun: Rerun) -> Diagnosis:
    """The causes that need experiments."""
    experiments = Experiments(rerun, case.networks, case.traits)
    diagnosis = _from_experiments(case, experiments)
    origin = experiments.culprit.origin if experiments.culprit else None
    return replace(
        diagnosis, origin=origin, experiments=experiments.results, autocast=tuple(sorted(experiments.autocast))
    )


def samples_at(batch: Batch, indices: Iterable[int]) -> tuple[Sample, ...]:
    names = batch.names()
    return tuple(Sample(index, names[index] if index < len(names) else None) for index in indices)


def _from_experiments(case: Case, experiments: Experiments) -> Diagnosis:
    finite, culprit, batch = experiments.replay(), experiments.culprit, case.traits.batch
    if culprit and culprit.memory is not None:
        given = [field for field in case.traits.non_finite if memory_of(field.tensor) == culprit.memory]
        if given:
            return _bad_input(batch, given)
    if case.growth:
        return Diagnosis("divergence", case.growth, advice.for_divergence(case, culprit))
    if finite is None:
        return Diagnosis("unknown", f"A replay was {experiments.results['replay']}.", advice.for_unknown(None))
    if finite:
        moved = ", though from the weights after its update" if case.update_applied else " from the same state"
        return Diagnosis("transient", f"The step is finite when it is run again{moved}.", advice.for_transient(case))
    # Normalization layers amplify a blank sample's gradient until it overflows, which is no divergence of the run.
    if case.traits.blank and experiments.without_blank_samples():
        finding = "The step fails again, and is finite once its blank samples are replaced by noise."
        return Diagnosis(
            "blank_input", finding, advice.for_blank_input(culprit), samples=samples_at(batch, case.traits.blank)
        )
    samples = samples_at(batch, _guilty_rows(culprit, batch.size))
    in_half = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in experiments.half_dtypes))
    in_float32 = experiments.in_float32() if in_half else False
    if in_float32:
        finding = f"The step fails again in {in_half}, and is finite in float32."
        return Diagnosis("precision", finding, advice.for_precision(case, culprit), samples=samples)
    if culprit is None:
        if huge := _huge_gradient(case):
            return Diagnosis("divergence", huge, advice.for_divergence(case, None))
        finding = "The step fails again, but no torch operator made the bad values."
        return Diagnosis("unknown", finding, advice.for_unknown(None))
    return replace(_from_culprit(case, culprit, in_float32 is not None), samples=samples)


def _from_culprit(case: Case, culprit: Culprit, precision_ruled_out: bool) -> Diagnosis:
    op = culprit.origin.op
    if culprit.kind == "overflow" and (precision_ruled_out or culprit.dtype not in HALF):
        size = f" on values as large as {culprit.largest:.3g}" if culprit.largest else ""
        finding = f"{op} overflowed{size}" + (", and float32 fails too." if culprit.dtype in HALF else ".")
        return Diagnosis("divergence", finding, advice.for_divergence(case, culprit))
    if culprit.kind == "singular" and precision_ruled_out:
        return Diagnosis(
            "unstable_op", f"{op} met a singularity on ordinary values.", advice.for_unstable_op(case, culprit)
        )
    if culprit.kind == "unmasked":
        finding = f"{op} found nothing finite to work with beside a constant Inf, such as a mask's."
        return Diagnosis("unstable_op", finding, advice.for_unstable_op(case, culprit))
    findings = {
        "given": f"{op} was handed a NaN or Inf that no torch operator of this step made.",
        "uninitialized": f"The step reads memory from {op} that it never wrote.",
    }
    finding = findings.get(culprit.kind, f"{op} fails in half precision, and the step could not be run in float32.")
    return Diagnosis("unknown", finding, advice.for_unknown(culprit))


def _guilty_rows(culprit: Culprit | None, size: int) -> Sequence[int]:
    """The samples at which the culprit failed, if its result has one row for each and others were fine."""
    if culprit is None:
        return ()
    if size == 1:
        return (0,)
    length, rows = culprit.rows
    return rows if length == size and len(rows) < size else ()


def _huge_gradient(case: Case) -> str | None:
    if case.huge_gradient is None:
        return None
    return f"The gradients are finite, but reach {case.huge_gradient:.3g}, whose square overflows float32."


def _bad_input(batch: Batch, fields: Sequence[Field]) -> Diagnosis:
    samples: dict[int, Sample] = {}
    counts: dict[str, list[int]] = {}
    for field in fields:
        names = batch.names(field)
        total = counts.setdefault(field.key, [0, 0, 0])
        for index, values in enumerate(field.tensor, field.first):
            nan, inf = count_non_finite(values)
            if nan or inf:
                total[:] = total[0] + nan, total[1] + inf, total[2] + values.numel()
                if index < batch.size:
                    samples.setdefault(index, Sample(index, names[index]))
    parts = []
    for key, (nan, inf, size) in counts.items():
        kinds = " and ".join(f"{count:,} {kind}" for count, kind in ((nan, "NaN"), (inf, "Inf")) if count)
        parts.append(f"{kinds} among {size:,} values of '{key}'")
    whole = any(nan + inf == size > 1 for nan, inf, size in counts.values())
    hint = advice.for_bad_input(fields, whole, traced=bool(batch.traces()))
    guilty = tuple(samples[index] for index in sorted(samples))
    return Diagnosis("bad_input", f"The batch holds {some(parts, 3)}.", hint, samples=guilty)


def _ruinous_update(case: Case, update: RuinousUpdate) -> Diagnosis:
    origin = Origin("optimizer", update.optimizer, update.weight.rpartition(".")[0] or None)
    did = f"{update.optimizer} made {update.weight} non-finite from finite gradients"
    if case.growth or not update.reach < 1e30:
        finding = case.growth or f"{did}: the learning rate times the gradient norm is {update.reach:.3g}."
        return Diagnosis("divergence", finding, advice.for_divergence(case, None), origin)
    if update.half_dtype:
        return Diagnosis("precision", f"{did}, in {update.half_dtype}.", advice.HALF_WEIGHTS, origin)
    if update.zero_eps:
        return Diagnosis("unstable_op", f"{did}: with eps=0, a zero gradient gives 0/0.", advice.ZERO_EPS, origin)
    if update.from_torch:
        finding = f"{update.weight} is non-finite, and an update this small cannot have made it so."
        return Diagnosis("corrupt_state", finding, advice.for_corrupt_state([update.weight]))
    return Diagnosis(
        "unknown", f"{update.weight} is non-finite after a step with finite gradients.", advice.OWN_OPTIMIZER, origin
    )
