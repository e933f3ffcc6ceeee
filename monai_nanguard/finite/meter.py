"""Measures one step for the detectors, with the reads that the guard makes anyway, and judges whether it is a spike."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from monai_nanguard.batches.batch import is_small
from monai_nanguard.finite.detectors import LARGE_UPDATE, Signals, Spike
from monai_nanguard.finite.outliers import Outlier, Ranges
from monai_nanguard.step.checks import Gradients, StateCheck
from monai_nanguard.tensors.fused import Numbers, Probe

if TYPE_CHECKING:
    from monai_nanguard.finite.monitor import FiniteFaultMonitor


@dataclass(frozen=True)
class Suspicion:
    """A spike in the numbers, and the samples that stand out in its batch, if any do."""

    spike: Spike
    outlier: Outlier | None

    @property
    def is_sure(self) -> bool:
        """Whether no healthy step gives these numbers."""
        return self.spike.sure or (self.spike.quantity == "variance" and bool(self.outlier and self.outlier.is_lone))


class Meter:
    """One training step.

    Attributes:
        signals: What has been measured so far.
        suspicion: The step's spike, if it has one.
        skips: Whether this rank wants the step undone for it.
        is_ruinous: Whether the spike is in the weights by now, so that only a rollback can undo it.
        live_weights: The names of the weights that have a gradient other than 0, if hardly any has.
        weights_replaced: Whether code between the steps has put other weights in place.
        ranges: Those of the batch, if it is measured.
    """

    def __init__(self, follower: FiniteFaultMonitor, step: int, batch: Any) -> None:
        self._follower, self._model, self._batch = follower, follower.context.model, batch
        self._losses: list[Numbers] = []
        self._outlier: list[Outlier | None] = []
        self._losses_used = 0
        self._will_update = False
        self.signals = Signals(step)
        self.suspicion: Suspicion | None = None
        self.skips = self.is_ruinous = self.weights_replaced = False
        self.live_weights: list[str] = []
        self.ranges: Ranges | None = None

    @property
    def has_pending_fault(self) -> bool:
        """Whether the ranks have something to talk about after this step."""
        return self.is_ruinous or self._follower.has_pending_fault

    @property
    def needs_target(self) -> bool:
        """Whether the batch must be measured, since a gradient is rightly 0 on an empty target."""
        return self._follower.memory.detectors.stalls.needs_target

    def note_losses(self, losses: Sequence[Tensor], probe: Probe) -> None:
        """What goes into `backward` is known before the update, and is surely a loss, unlike a step's output."""
        self._losses += [probe.total(loss) for loss in losses if loss.is_floating_point() and not loss.is_meta]

    def judge_gradients(self, optimizer: Optimizer, gradients: Gradients) -> None:
        """Note gradients that are finite and have been read."""
        signals, (tensors, live) = self.signals, gradients.live()
        rates = [_on_host(group.get("lr")) for group in optimizer.param_groups]
        if new_losses := len(self._losses) - self._losses_used:
            self._losses_used, self._follower.has_one_loss = len(self._losses), new_losses == 1
        if tensors:
            name, shares_loss = self._name_of(optimizer), self._follower.has_one_loss and not new_losses
            self.live_weights = list(map(self._model.name_of, live)) if len(live) <= 2 else []
            self.signals = replace(
                signals,
                loss=self._loss(),
                gradients={**signals.gradients, name: gradients.norm()},
                sharing=(*signals.sharing, name) if shares_loss else signals.sharing,
                lr=max((rate for rate in (signals.lr, *rates) if rate is not None), default=None),
                scheduled=signals.scheduled or any("initial_lr" in group for group in optimizer.param_groups),
                tensors=signals.tensors + tensors,
                zero_tensors=signals.zero_tensors + tensors - len(live),
            )
            self._judge(self.signals, can_undo=True)

    def before_update(self) -> None:
        if not self._will_update:
            self._will_update = True
            self._follower.movement.before_update(self._model.weights)

    def queue_end(self, probe: Probe) -> None:
        if self._will_update:
            self._follower.movement.after_update(self._model.weights, probe)

    def judge_end(self, check: StateCheck, waiting: Mapping[Any, Gradients], output_loss: float | None) -> None:
        """Note the rest of a finite step. `waiting` are the unscaled gradients that no optimizer has used yet."""
        follower, update = self._follower, None
        if self._will_update:
            update, self.weights_replaced = follower.movement.result()
            if update == 0 and check.weight_norms.values != follower.weight_norms:
                update = None  # What moved lies outside the sample, as a few rows of an embedding may.
        follower.weight_norms = check.weight_norms.values
        self.signals = signals = replace(
            self.signals,
            loss=self._loss() if self._losses else output_loss,
            update=update,
            variances=check.variance_norms(),
            lr=None if update and self.signals.lr == 0 else self.signals.lr,  # Some optimizers choose their own.
        )
        if self.skips or self.weights_replaced:
            return
        if not self._will_update:
            norms = {self._name_of(optimizer): gradients.norm() for optimizer, gradients in waiting.items()}
            self._judge(replace(signals, gradients=norms), can_undo=True)
            return
        self._judge(signals, can_undo=False)
        if follower.acts and self.suspicion:
            self.is_ruinous = self.suspicion.is_sure and (update or 0.0) > LARGE_UPDATE
            if not self.is_ruinous:  # The update was of ordinary size, and running statistics can still be put back.
                self._judge(Signals(signals.step, variances=signals.variances), can_undo=True)

    def _judge(self, signals: Signals, can_undo: bool) -> None:
        follower = self._follower
        if self.skips or (spike := follower.memory.detectors.spikes.suspect(signals)) is None:
            return
        if not self._outlier:
            name_key, outliers = follower.context.options.name_key, follower.memory.outliers
            self._outlier.append(outliers.find(self._batch, name_key) if is_small(self._batch) else None)
        self.suspicion = Suspicion(spike, self._outlier[0])
        self.skips = can_undo and follower.skips(self.suspicion)

    def _loss(self) -> float | None:
        return sum(loss.values[0] for loss in self._losses) / len(self._losses) if self._losses else None

    def _name_of(self, optimizer: Any) -> str:
        """By its place, which a fresh optimizer takes over from the one that it replaces."""
        optimizers = self._model.parts.optimizers
        return f"optimizer {optimizers.index(optimizer) if optimizer in optimizers else 0}"


def _on_host(rate: Any) -> float | None:
    """A rate that is kept on the device would cost a read."""
    if rate is None or (isinstance(rate, Tensor) and not (rate.is_cpu and rate.numel() == 1)):
        return None
    value = float(rate.detach() if isinstance(rate, Tensor) else rate)
    return value if math.isfinite(value) else None
