"""The cause of a bad step: the first one whose evidence holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from monai_nanguard.batches.batch import Field
from monai_nanguard.explain import advice, bad_data, bad_state
from monai_nanguard.explain.experiments import Experiments
from monai_nanguard.explain.facts import Diagnosis, Facts, samples_at
from monai_nanguard.explain.provenance import Blame
from monai_nanguard.explain.replay import Replay
from monai_nanguard.explain.sandbox import memory_of
from monai_nanguard.step.symptoms import Kind
from monai_nanguard.tensors.fused import HALF
from monai_nanguard.tensors.values import count_non_finite


def without_replay(facts: Facts) -> Diagnosis | None:
    """The causes that can be read off the batch and the state.

    Only an input is blamed on sight. A target may hold NaN that the loss leaves out, so a replay has to lead to it.
    """
    fault = facts.fault
    if any(field.role == "input" and field.key not in fault.harmless for field in fault.bad_fields):
        return bad_data.non_finite_values(fault, fault.bad_fields)
    return bad_state.before_the_step(facts)


def unreplayed(facts: Facts, reason: str) -> Diagnosis:
    """What can be said about a step that needs a replay and gets none."""
    diagnosis = _unknown(facts, f"No replay was made: {reason}.", "")
    if _choked_on_batch(facts):
        diagnosis = bad_data.non_finite_values(facts.fault, facts.fault.bad_fields)
    elif growth := facts.history.growth:
        diagnosis = Diagnosis("divergence", growth, advice.for_divergence(facts, None))
    elif (huge := _huge_gradient(facts)) and not (facts.fault.traits.blank or facts.history.is_calm):
        diagnosis = Diagnosis("divergence", huge, advice.for_divergence(facts, None))
    return replace(diagnosis, experiments={"replay": f"not made: {reason}"})


def by_replay(facts: Facts, replay: Replay) -> Diagnosis:
    """The causes that need experiments."""
    experiments = Experiments(replay, [*replay.again.networks, *facts.result.start.parts.networks], facts.fault.traits)
    finite = experiments.replay()
    if fields := _fields_that_reached_the_result(facts, experiments, finite):
        diagnosis = bad_data.non_finite_values(facts.fault, fields)
    else:
        diagnosis = _from_experiments(facts, replay, experiments, finite)
        blame = None if _was_out_of_sight(replay, experiments.blame) else experiments.blame
        diagnosis = replace(diagnosis, origin=blame.origin if blame else None)
    return replace(
        diagnosis,
        experiments=experiments.results,
        reproduced=finite is False,
        autocast=tuple(sorted(experiments.autocast)),
        flat_batch_norm=experiments.flat_batch_norm,
    )


def _fields_that_reached_the_result(facts: Facts, experiments: Experiments, finite: bool | None) -> Sequence[Field]:
    fields, blame = facts.fault.traits.non_finite, experiments.blame
    if finite and _choked_on_batch(facts):  # A replay ends before postprocessing and metrics.
        return facts.fault.bad_fields
    if not fields or finite:
        return ()
    if blame and blame.kind == "batch":
        return [field for field in fields if memory_of(field.tensor) == blame.memory]
    # They may have come by way of NumPy or of a copy that the replay did not see, or have ended in an exception.
    if blame and (copied := [field for field in fields if sum(count_non_finite(field.tensor)) == blame.given_count]):
        return copied
    is_unseen = blame is None or blame.kind in ("given", "unmasked", "refused")
    return (facts.fault.bad_fields or fields) if is_unseen and experiments.without_non_finite_values() else ()


def _choked_on_batch(facts: Facts) -> bool:
    """Whether a batch with NaN that no good step has held made the step raise, or nearly reached a kernel's assert."""
    return bool(facts.fault.bad_fields and facts.fault.symptom(Kind.KERNEL, Kind.EXCEPTION))


def _was_out_of_sight(replay: Replay, blame: Blame | None) -> bool:
    """Whether the bad values were made before the first operator that the replay could see."""
    return (replay.used_threads or not replay.again.is_whole) and (blame is None or blame.kind == "given")


def _unknown(facts: Facts, finding: str, fix: str) -> Diagnosis:
    """What little has been shown. An empty `fix` is for the explainer to fill, which knows what has been saved."""
    if facts.fault.bad_fields:
        suspect = bad_data.non_finite_values(facts.fault, facts.fault.bad_fields)
        finding = f"{suspect.finding} Nothing shows that they reached the bad result. {finding}"
        return replace(suspect, cause="unknown", finding=finding, advice=f"{suspect.advice} {fix}".strip())
    if len(facts.fault.symptoms) == 1 and (buffers := bad_state.by_the_forward_pass(facts)):
        return replace(buffers, finding=f"{buffers.finding} {finding}")
    return Diagnosis("unknown", finding, fix)


def _from_experiments(facts: Facts, replay: Replay, experiments: Experiments, finite: bool | None) -> Diagnosis:
    blame, traits, batch = experiments.blame, facts.fault.traits, facts.fault.traits.batch
    if facts.history.growth:
        return Diagnosis("divergence", facts.history.growth, advice.for_divergence(facts, blame))
    if finite is None:
        return _unknown(facts, f"A replay was {experiments.results['replay']}.", "")
    if not replay.again.is_whole and _was_out_of_sight(replay, blame):
        if _choked_on_batch(facts):
            return bad_data.non_finite_values(facts.fault, facts.fault.bad_fields)
        finding = "The recorded calls of the networks and the loss did not make the bad values."
        return _unknown(facts, finding, advice.OWN_ARITHMETIC)
    if finite:
        moved = ", though from the weights after its update" if facts.result.update_applied else " from the same state"
        hint = advice.for_transient(facts.result.start.parts.networks)
        return Diagnosis("transient", f"The step is finite when it is run again{moved}.", hint)
    # Normalization layers amplify a blank sample's gradient until it overflows, which is no divergence of the run.
    if traits.blank and experiments.without_blank_samples():
        finding = "The step fails again, and is finite once its blank samples are replaced by noise."
        fix = advice.for_blank_input(batch, blame)
        return Diagnosis("blank_input", finding, fix, samples=samples_at(batch, traits.blank))
    samples = samples_at(batch, _rows_at_fault(blame, batch.size))
    in_half = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in experiments.half_dtypes))
    in_float32 = experiments.in_float32() if in_half else False
    if in_float32:
        finding = f"The step fails again in {in_half}, and is finite in float32."
        fix = advice.for_precision(facts, blame, experiments.networks, bool(experiments.autocast))
        return Diagnosis("precision", finding, fix, samples=samples)
    if (found := bad_data.outliers(facts.fault)) and experiments.without_outliers(found):
        return bad_data.huge_values(batch, found)
    if _was_out_of_sight(replay, blame):
        finding = "The step fails again, but it works on other threads, whose operators a replay cannot see."
        return Diagnosis("unknown", finding, advice.THREADS)
    if blame is None:
        if (huge := _huge_gradient(facts)) and not facts.history.is_calm:
            return Diagnosis("divergence", huge, advice.for_divergence(facts, None))
        return _unknown(facts, huge or "The step fails again, but no torch operator made the bad values.", "")
    diagnosis = replace(_from_blame(facts, blame, in_float32 is not None), samples=samples)
    if len(facts.fault.symptoms) == 1 and (buffers := bad_state.by_the_forward_pass(facts)):
        return replace(diagnosis, finding=f"{buffers.finding} {diagnosis.finding}")
    return diagnosis


def _from_blame(facts: Facts, blame: Blame, precision_ruled_out: bool) -> Diagnosis:
    op = blame.origin.op
    if blame.kind == "overflow" and (precision_ruled_out or blame.dtype not in HALF):
        size = f" on values as large as {blame.largest:.3g}" if blame.largest else ""
        finding = f"{op} overflowed{size}" + (", and float32 fails too." if blame.dtype in HALF else ".")
        if facts.history.is_calm:
            return Diagnosis("unstable_op", f"{finding} The run had been calm.", advice.for_overflow(blame))
        return Diagnosis("divergence", finding, advice.for_divergence(facts, blame))
    findings = {
        "singular": advice.singularity(blame) if precision_ruled_out else None,
        "unmasked": f"{op} found nothing finite to work with beside a constant Inf, such as a mask's.",
        "refused": f"`{op}` got finite values that it cannot work with.",
    }
    if shown := findings.get(blame.kind):
        return Diagnosis("unstable_op", shown, advice.for_unstable_op(facts, blame))
    if blame.kind == "uninitialized":
        return Diagnosis("unknown", f"The step reads memory from {op} that it never wrote.", advice.UNINITIALIZED)
    if blame.kind == "given":
        finding = f"{op} was handed a NaN or Inf that no torch operator of this step made."
        return Diagnosis("unknown", finding, advice.CONSTANTS)
    return Diagnosis("unknown", f"{op} fails in half precision, and the step could not be run in float32.", "")


def _rows_at_fault(blame: Blame | None, size: int) -> Sequence[int]:
    """The samples at which the blame failed, if its result has one row for each and others were fine."""
    if blame is None or blame.kind in ("given", "uninitialized"):  # The program brought those values, and no sample.
        return ()
    if size == 1:
        return (0,)
    length, rows = blame.rows
    return rows if length == size and len(rows) < size else ()


def _huge_gradient(facts: Facts) -> str | None:
    symptom = facts.fault.symptom(Kind.GRADIENT_NORM)
    if symptom is None:
        return None
    return f"The gradients are finite, but reach {symptom.value:.3g}, whose square overflows float32."
