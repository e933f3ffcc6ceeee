"""What is said of a finite fault: what moved, what that shows, and what to change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from monai_nanguard.finite.detectors import Collapse, Spike, Stall
from monai_nanguard.finite.outliers import Outlier
from monai_nanguard.incidents.records import Origin, Sample, some

_LOWER_THE_RATE = "Lower the learning rate, or the peak of its schedule."
_FLOAT32 = "Compute the loss in float32: call it outside autocast, on `pred.float()`."
_STALL_ADVICE = {
    "overflows": "Look for an operation in the loss whose gradient is infinite, such as a root or a logarithm at 0.",
    "zero_gradient": "Look for a step in the loss that has no gradient: a threshold, a rounding, a clamp or a "
    f"saturated sigmoid. In float16, a sum over 65,504 is Inf, and dividing by it gives 0. {_FLOAT32}",
    "vanished_gradient": "Look for a saturated sigmoid or softmax. Normalize the inputs, lower the learning rate, or "
    "add cross entropy to a Dice loss.",
    "dead_layers": "Look for ReLUs that never fire. Lower the learning rate, or use LeakyReLU.",
    "zero_lr": "Check the optimizer's learning rate, and that its scheduler is stepped as often as it expects.",
    "no_update": "Raise the learning rate. Keep the weights in float32, since half precision loses small updates.",
}


@dataclass(frozen=True)
class Words:
    """The parts of an incident that describe a finite fault."""

    cause: str
    symptom: str
    finding: str
    advice: str
    samples: tuple[Sample, ...] = ()
    origin: Origin | None = None


def of_spike(spike: Spike, outlier: Outlier | None, lr: float | None) -> Words:
    if outlier:
        return _of_outlier("spike", str(spike), outlier)
    if spike.quantity == "loss" and spike.value < 0:
        advice = (
            "Look for a division by nearly 0 in the loss, as in a correlation over a flat window, and raise its "
            "epsilon. MONAI's losses call that smooth_dr."
        )
        return Words("spike", str(spike), "No better prediction lowers a loss by so much in one step.", advice)
    finding = f"No sample of the batch was seen to stand out.{_rate(lr)}"
    return Words("spike", str(spike), finding, f"{_LOWER_THE_RATE} If it is as you meant it, check the batch's files.")


def _of_outlier(cause: str, symptom: str, outlier: Outlier, more: str = "") -> Words:
    advice = f"Check the values and the units of that '{outlier.key}'. `nanguard scan` finds more files like it."
    return Words(cause, symptom, f"{outlier}{more}", advice, outlier.samples)


def of_collapse(collapse: Collapse, outlier: Outlier | None) -> Words:
    if outlier:
        return _of_outlier("collapse", str(collapse), outlier, " Its step came just before the rise.")
    finding = f"Unusually large updates came before the rise.{_rate(collapse.lr)}"
    return Words("collapse", str(collapse), finding, _LOWER_THE_RATE)


def of_stall(stall: Stall, live_weights: Sequence[str], overflow: Origin | None) -> Words:
    if overflow:
        finding = f"In a replay, {overflow.op} overflowed float16 to Inf, though the loss is finite."
        return Words("stall", str(stall), finding, _FLOAT32, origin=overflow)
    finding = "The network learns nothing from these steps."
    if stall.reason == "dead_layers" and live_weights:
        finding = f"The gradient reaches only {some(list(live_weights))}."
    return Words("stall", str(stall), finding, _STALL_ADVICE[stall.reason])


def of_stall_after_updates(stall: Stall, update: float, lr: float | None, outlier: Outlier | None) -> Words:
    if outlier:
        return _of_outlier("stall", str(stall), outlier, f" Its step led to updates of up to {update:.0%}.")
    finding = f"Updates of up to {update:.0%} of the weights came before it.{_rate(lr)}"
    return Words("stall", str(stall), finding, _LOWER_THE_RATE)


def of_masks_of_255(key: str, loss: float) -> Words:
    finding = f"The '{key}' holds only 0 and 255, and on a target above 1 cross entropy falls without bound."
    advice = f"Store the masks as 0 and 1, or threshold them: AsDiscreted('{key}', threshold=0.5)."
    return Words("stall", f"the loss has fallen to {loss:.3g}", finding, advice)


def _rate(lr: float | None) -> str:
    return "" if lr is None else f" The learning rate was {lr:.3g}."
