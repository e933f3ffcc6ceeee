"""The few numbers of one step from which finite faults are noticed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Signals:
    """What was measured in one step. Anything may be missing, and a value that is not finite counts as missing.

    Attributes:
        step: The step's number.
        loss: The loss, of either sign.
        gradients: The unscaled gradient norm of each optimizer that updated in this step, by a name that it keeps.
        sharing: The optimizers that updated on the same one backward pass as the optimizer before them.
        continues: Whether this is the rest of the last step, which an unedited loop splits at such an optimizer.
        update: The norm of this step's change of the trained weights, over their norm before it. A fixed sample from
            every tensor will do. `None` if no optimizer updated.
        variances: The norm of each running variance, by the buffer's name.
        lr: The highest learning rate of all parameter groups.
        scheduled: Whether a scheduler sets that rate.
        epoch_length: The number of steps in an epoch.
        overflow: Whether a `GradScaler` dropped this step's update.
        loss_scale: That scaler's scale.
        tensors: How many trained tensors have a gradient.
        zero_tensors: How many of those gradients are all 0.
        empty_target: Whether the batch's target is all 0. It is only looked at while `Stalls.needs_target`.
    """

    step: int
    loss: float | None = None
    gradients: Mapping[str, float] = field(default_factory=dict)
    sharing: tuple[str, ...] = ()
    continues: bool = False
    update: float | None = None
    variances: Mapping[str, float] = field(default_factory=dict)
    lr: float | None = None
    scheduled: bool = False
    epoch_length: int | None = None
    overflow: bool = False
    loss_scale: float | None = None
    tensors: int = 0
    zero_tensors: int = 0
    empty_target: bool | None = None
