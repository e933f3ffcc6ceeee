"""What a diagnosis starts from, and what it ends in."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from monai_nanguard.batches.batch import Batch
from monai_nanguard.finite.detectors import Trend
from monai_nanguard.incidents.records import Origin, Sample
from monai_nanguard.step.fault import Fault
from monai_nanguard.step.result import StepResult

_STEPS_TO_BE_CALM = 5


@dataclass(frozen=True)
class History:
    """What the steps before a bad one showed.

    Attributes:
        growth: A sentence on the growth of the loss or the gradients, if the run had been diverging.
        is_calm: Whether the run had shown, over several steps, that it was not.
        is_first_step: Whether there was no step before this one.
    """

    growth: str | None = None
    is_calm: bool = False
    is_first_step: bool = False

    @classmethod
    def of(cls, trend: Trend, step: int) -> History:
        losses, weights = trend.losses.last(_STEPS_TO_BE_CALM + 1), trend.weight_norms.last(_STEPS_TO_BE_CALM + 1)
        if max(len(losses), len(weights)) < _STEPS_TO_BE_CALM:
            return cls(trend.growth(), is_first_step=step <= 1)
        # One huge loss that left the weights as they were came from one odd sample.
        was_ordinary = len(losses) > 1 and max(map(abs, losses[:-1])) <= 10 * trend.losses.scale()
        if trend.growth() and was_ordinary and weights and max(weights) <= 1.05 * min(weights):
            return cls(is_calm=True)
        return cls(trend.growth(), trend.is_calm())


@dataclass(frozen=True)
class Facts:
    """A bad step, its fault, and what came before it."""

    result: StepResult
    fault: Fault
    history: History


@dataclass(frozen=True)
class Diagnosis:
    """A cause, the `finding` that establishes it, and the `advice` that follows.

    Attributes:
        experiments: A sentence on each replay.
        reproduced: Whether this step failed again in a replay.
        autocast: The autocast regions that a replay opened.
        flat_batch_norm: Whether a replay saw BatchNorm take its statistics from one flat or tiny feature map.
    """

    cause: str
    finding: str
    advice: str
    origin: Origin | None = None
    samples: tuple[Sample, ...] = ()
    experiments: dict[str, str] = field(default_factory=dict)
    reproduced: bool = False
    autocast: tuple[str, ...] | None = None
    flat_batch_norm: bool = False


def samples_at(batch: Batch, indices: Iterable[int]) -> tuple[Sample, ...]:
    names = batch.names()
    return tuple(Sample(index, names[index] if index < len(names) else None) for index in indices)
