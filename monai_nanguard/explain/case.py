"""What the guard knows about a bad step, and what the investigation makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from monai_nanguard.explain.batch import Field
from monai_nanguard.explain.experiments import Rerun
from monai_nanguard.explain.traits import Traits
from monai_nanguard.incidents.records import Origin, Sample


@dataclass(frozen=True)
class RuinousUpdate:
    """An optimizer step that had finite gradients and left non-finite weights.

    Attributes:
        optimizer: Its class.
        weight: The name of a ruined weight.
        half_dtype: That weight's type, if it is half precision.
        reach: The learning rate times the gradient norm, a bound on the size of a plain update.
        zero_eps: Whether the optimizer divides with `eps=0`.
        from_torch: Whether its arithmetic is known.
    """

    optimizer: str
    weight: str
    half_dtype: str | None
    reach: float
    zero_eps: bool
    from_torch: bool


@dataclass(frozen=True)
class Case:
    """The facts of one bad step.

    Attributes:
        traits: Its batch.
        bad_fields: The batch's non-finite tensors, except those that good steps have too ("ignore" labels).
        corrupt: The weights, buffers and optimizer state that were non-finite before it.
        ruinous_update: The update that ruined the weights, if one did.
        growth: A sentence if the run had been blowing up.
        huge_gradient: The gradient norm, if the gradients were finite but too large to square.
        update_applied: Whether the weights changed, so that a replay cannot start from the same ones.
        changed_batch: Whether it wrote to its batch, which is then no longer as it was loaded.
        signature: Equal for steps with the same symptoms.
        rerun: Runs it again, or is the reason why that cannot be done.
    """

    traits: Traits
    networks: Sequence[nn.Module]
    bad_fields: Sequence[Field]
    corrupt: Sequence[str]
    ruinous_update: RuinousUpdate | None
    growth: str | None
    huge_gradient: float | None
    update_applied: bool
    changed_batch: bool
    signature: object
    rerun: Rerun | str


@dataclass(frozen=True)
class Diagnosis:
    """A cause, the `finding` that establishes it, and the `advice` that follows."""

    cause: str
    finding: str
    advice: str
    origin: Origin | None = None
    samples: tuple[Sample, ...] = ()
    experiments: dict[str, str] = field(default_factory=dict)
    autocast: tuple[str, ...] | None = None
