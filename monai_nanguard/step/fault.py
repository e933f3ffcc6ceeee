"""The facts of a step that was bad or was repaired, from which its cause is found."""

from __future__ import annotations

from dataclasses import dataclass, field

from monai_nanguard.batches.batch import Field
from monai_nanguard.batches.traits import Traits
from monai_nanguard.step.symptoms import Kind, Symptom


@dataclass(frozen=True)
class RuinousUpdate:
    """An optimizer step that had finite gradients and left non-finite weights.

    Attributes:
        optimizer: The name of its class.
        weight: The name of a weight that it made non-finite.
        half_dtype: That weight's type, if it is half precision.
        reach: The learning rate times the gradient norm, which bounds the size of a plain update.
        zero_eps: Whether the optimizer divides with `eps=0`.
        from_torch: Whether the optimizer is one of torch's, whose arithmetic is known.
    """

    optimizer: str
    weight: str
    half_dtype: str | None
    reach: float
    zero_eps: bool
    from_torch: bool


@dataclass(frozen=True)
class Fault:
    """What this rank knows about a step that was bad or was repaired.

    Attributes:
        symptoms: What was wrong on this rank. There are none if only another rank met a fault.
        traits: What sets the batch apart.
        bad_fields: The batch's non-finite tensors, except targets and the like that hold NaN in good steps too.
        harmless: The keys of the batch that have held NaN or Inf in a good step.
        usual_peaks: For each key of the batch, the largest magnitude that it reached in a good step.
        bad_weights: The names of the weights that are non-finite after the step.
        bad_buffers: The names of the buffers that are unusable even with the step undone.
        has_bad_statistics: Whether running statistics are among them.
        bad_moments: The names of the non-finite tensors in the optimizers' state.
        has_nan_rate: Whether a learning rate is NaN.
        bad_at_start: The names of frozen weights that held NaN when the run began.
        began_finite: Whether all the bad weights were finite when the run began.
        ruinous_update: The update that made the weights non-finite, if one did.
        changed_batch: Whether the step wrote to its batch, which is then no longer as it was loaded.
        trains: False in a validation or an inference, where advice must not speak of a loss or a learning rate.
        is_from_loop: Whether the batch is what a plain loop gave to its networks, since no loader's batch is known.
        reports_overflow: Whether only the output is bad, after a routine overflow of the scaler under a finite loss.
        passed_over: Whether the program left out the update by itself.
        repeats_batch: Whether the step before was bad too, and worked on the same batch of the loader.
        learning_rates: The learning rates of all parameter groups.
        loss_scale: The lowest loss scale of the scalers, with the step undone.
    """

    symptoms: tuple[Symptom, ...]
    traits: Traits
    bad_fields: tuple[Field, ...] = ()
    harmless: frozenset[str] = frozenset()
    usual_peaks: dict[str, float] = field(default_factory=dict)
    bad_weights: tuple[str, ...] = ()
    bad_buffers: tuple[str, ...] = ()
    has_bad_statistics: bool = False
    bad_moments: tuple[str, ...] = ()
    has_nan_rate: bool = False
    bad_at_start: tuple[str, ...] = ()
    began_finite: bool = False
    ruinous_update: RuinousUpdate | None = None
    changed_batch: bool = False
    trains: bool = True
    is_from_loop: bool = False
    reports_overflow: bool = False
    passed_over: bool = False
    repeats_batch: bool = False
    learning_rates: tuple[float, ...] = ()
    loss_scale: float | None = None

    @property
    def bad_state(self) -> tuple[str, ...]:
        """The names of all that is unusable besides the weights, even with the step undone."""
        return (*self.bad_buffers, *self.bad_moments, *["the learning rate"] * self.has_nan_rate)

    def symptom(self, *kinds: Kind) -> Symptom | None:
        """The first symptom of one of these kinds."""
        return next((symptom for symptom in self.symptoms if symptom.kind in kinds), None)
