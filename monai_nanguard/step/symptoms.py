"""What a detector can find in a step."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from monai_nanguard.incidents.records import some


class Kind(Enum):
    """What a detector found. The value is how a message says it."""

    OUTPUT = "{detail} in {names}"
    EXCEPTION = "the step raised {detail}"
    KERNEL = "NaN or Inf was about to reach {detail}, which asserts on a GPU"
    LOSS = "the loss is not finite"
    GRADIENTS = "the gradients are not finite"
    GRADIENT_NORM = "the gradient norm overflows"
    LOWEST_SCALE = "the gradients are not finite even at the lowest loss scale"
    BUFFERS = "buffers are not finite ({name})"
    NEGATIVE_VARIANCE = "a running variance is negative ({name})"
    WEIGHTS = "the weights are not finite ({name})"
    OPTIMIZER_STATE = "the optimizer's state is not finite ({name})"


GRADIENT_KINDS = (Kind.GRADIENTS, Kind.GRADIENT_NORM, Kind.LOWEST_SCALE)


@dataclass(frozen=True)
class Symptom:
    """One thing that is wrong with a step.

    Attributes:
        kind: What it is.
        names: The outputs, weights or buffers that show it.
        detail: "NaN" or "Inf" for an output, and the type and message of an exception.
        value: The largest element of gradients whose norm overflows.
    """

    kind: Kind
    names: tuple[str, ...] = ()
    detail: str = ""
    value: float | None = None

    def __str__(self) -> str:
        names = list(self.names)
        return self.kind.value.format(detail=self.detail, names=some(names, 3), name=some(names, 1))
