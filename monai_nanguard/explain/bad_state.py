"""Diagnoses that blame the weights, the buffers or an optimizer. They need no replay."""

from __future__ import annotations

from monai_nanguard.explain import advice
from monai_nanguard.explain.facts import Diagnosis, Facts
from monai_nanguard.incidents.records import Origin, some
from monai_nanguard.step.fault import RuinousUpdate
from monai_nanguard.step.symptoms import Kind


def before_the_step(facts: Facts) -> Diagnosis | None:
    """The diagnosis if the state is unusable even with the step undone, or if its optimizer made it so."""
    fault = facts.fault
    if fault.ruinous_update:
        return _ruinous_update(facts, fault.ruinous_update)
    if fault.has_nan_rate:
        return Diagnosis("corrupt_state", "The learning rate is NaN.", advice.NAN_RATE)
    if fault.bad_moments and (facts.result.update_applied or not fault.bad_weights):
        finding = f"The optimizer's state is not finite: {some(list(fault.bad_moments), 2)}."
        if fault.bad_weights:
            finding += f" Its update carried that into {some(list(fault.bad_weights), 2)}."
        return Diagnosis("corrupt_state", finding, advice.BAD_MOMENTS)
    if fault.bad_weights or fault.bad_buffers:
        return _bad_tensors(facts, [*fault.bad_weights, *fault.bad_buffers, *fault.bad_moments])
    if fault.bad_at_start:
        finding = f"Non-finite from the start of the run: {some(list(fault.bad_at_start), 3)}."
        return Diagnosis("corrupt_state", finding, advice.AT_THE_START)
    if moments := fault.symptom(Kind.OPTIMIZER_STATE):
        finding = f"The optimizer's state was not finite, and has been reset: {some(list(moments.names), 2)}."
        return Diagnosis("corrupt_state", finding, f"{advice.BAD_MOMENTS} {advice.HALF_MOMENTS}")
    return None


def by_the_forward_pass(facts: Facts) -> Diagnosis | None:
    """The diagnosis if the step spoiled its buffers, for when no replay shows how."""
    symptom = facts.fault.symptom(Kind.BUFFERS, Kind.NEGATIVE_VARIANCE)
    if symptom is None:
        return None
    what = "non-finite" if symptom.kind is Kind.BUFFERS else "negative"
    finding = f"This step's forward pass made {some(list(symptom.names), 2)} {what}."
    return Diagnosis("corrupt_state", finding, advice.BY_THE_FORWARD_PASS)


def _bad_tensors(facts: Facts, names: list[str]) -> Diagnosis:
    fault = facts.fault
    is_negative = fault.symptom(Kind.NEGATIVE_VARIANCE) and not (fault.bad_weights or fault.symptom(Kind.BUFFERS))
    what, which = "Negative" if is_negative else "Non-finite", some(names, 3)
    finding, fix = f"{what} before this step: {which}.", advice.FROM_OUTSIDE
    if facts.history.is_first_step and fault.began_finite and fault.trains:
        finding = f"This step's forward pass made {which} non-finite: it was finite before, and no update was made."
        fix = advice.WRITTEN_BY_THE_FORWARD_PASS
    elif facts.history.is_first_step:
        finding, fix = f"{finding} It was so at the start of the run.", advice.AT_THE_START
    elif facts.result.start.parts.optimizers:  # An evaluator does not see what happens between its runs.
        finding = f"{what}: {which}. No update did that, so it came from a load or another write outside the optimizer."
    if fault.has_bad_statistics and not fault.bad_weights:
        fix = advice.BAD_STATISTICS if facts.history.is_first_step else f"{advice.CALL_EVAL} {advice.BAD_STATISTICS}"
    return Diagnosis("corrupt_state", finding, fix)


def _ruinous_update(facts: Facts, update: RuinousUpdate) -> Diagnosis:
    origin = Origin("optimizer", update.optimizer, update.weight.rpartition(".")[0] or None)
    did = f"{update.optimizer} made {update.weight} non-finite from finite gradients"
    if facts.history.growth or not update.reach < 1e30:
        finding = facts.history.growth or f"{did}: the learning rate times the gradient norm is {update.reach:.3g}."
        return Diagnosis("divergence", finding, advice.for_divergence(facts, None), origin)
    if update.half_dtype:
        return Diagnosis("precision", f"{did}, in {update.half_dtype}.", advice.HALF_WEIGHTS, origin)
    if update.zero_eps:
        return Diagnosis("unstable_op", f"{did}: with eps=0, a zero gradient gives 0/0.", advice.ZERO_EPS, origin)
    if update.from_torch:
        finding = f"{update.weight} is non-finite, and an update this small cannot have made it so."
        return Diagnosis(
            "corrupt_state", finding, advice.AT_THE_START if facts.history.is_first_step else advice.FROM_OUTSIDE
        )
    finding = f"{update.weight} is non-finite after a step with finite gradients."
    return Diagnosis("unknown", finding, advice.OWN_OPTIMIZER, origin)
