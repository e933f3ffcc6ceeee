"""Watches one rank's steps for spikes, collapses and stalls. It changes no weights, and talks to no other rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from monai_nanguard.batches.batch import Batch, is_small
from monai_nanguard.batches.traits import Traits
from monai_nanguard.finite import wording
from monai_nanguard.finite.detectors import LARGE_UPDATE, Collapse, Detectors, Signals, Spike, Stall
from monai_nanguard.finite.movement import Movement
from monai_nanguard.finite.outliers import Outlier, Outliers, Ranges
from monai_nanguard.incidents.records import Origin
from monai_nanguard.options import Options
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.tensors.fused import Numbers, Probe


@dataclass
class Memory:
    """What the monitor remembers of a run. It holds no tensor and no file name, so it can go into a checkpoint.

    Attributes:
        step: The latest step. It counts on when a resumed loop numbers its iterations from 1 again.
        skipped: How many steps were skipped as spikes.
        lr: The highest learning rate of the latest update.
    """

    detectors: Detectors = field(default_factory=Detectors)
    outliers: Outliers = field(default_factory=Outliers)
    step: int = 0
    skipped: int = 0
    lr: float | None = None

    def state_dict(self) -> dict[str, Any]:
        numbers = {"step": self.step, "skipped": self.skipped, "lr": self.lr}
        return {**numbers, "detectors": self.detectors.state_dict(), "ranges": deepcopy(self.outliers.widest)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Memory:
        memory = cls(step=state["step"], skipped=state["skipped"], lr=state["lr"])
        memory.detectors.load_state_dict(state["detectors"])
        memory.outliers.widest = deepcopy(state["ranges"])
        return memory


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
    """Measures one training step for spikes, collapses and stalls, and decides whether to skip a spike.

    Attributes:
        signals: What has been measured so far.
        suspicion: The step's spike, if it has one.
        skips: Whether this rank wants the step undone because of the spike.
        is_ruinous: Whether the spike is in the weights by now, so that only a rollback can undo it.
        live_weights: The names of the weights whose gradient is not 0, if there are at most two such weights.
        weights_replaced: Whether code between the steps has put other weights in place.
        ranges: The value ranges of the batch, if the batch is measured.
    """

    def __init__(self, monitor: FiniteFaultMonitor, step: int, batch: Any) -> None:
        self._monitor, self._model, self._batch = monitor, monitor.model, batch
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
        """Whether this rank has a `FiniteFault` to report to the other ranks after this step."""
        return self.is_ruinous or self._monitor.has_pending_fault

    @property
    def needs_target(self) -> bool:
        """Whether the batch must be measured, since a gradient is rightly 0 on an empty target."""
        return self._monitor.memory.detectors.stalls.needs_target

    def note_losses(self, losses: Sequence[Tensor], probe: Probe) -> None:
        """Queue the losses given to `backward`. Unlike a step's output, they are known before the update."""
        self._losses += [probe.total(loss) for loss in losses if loss.is_floating_point() and not loss.is_meta]

    def judge_gradients(self, optimizer: Optimizer, norm: float, tensors: int, live: Sequence[Tensor]) -> None:
        """Note an optimizer's finite gradients: their `norm`, their number, and the weights where they are not 0."""
        signals = self.signals
        rates = [_on_host(group.get("lr")) for group in optimizer.param_groups]
        if new_losses := len(self._losses) - self._losses_used:
            self._losses_used, self._monitor.has_one_loss = len(self._losses), new_losses == 1
        if tensors:
            name, shares_loss = self._name_of(optimizer), self._monitor.has_one_loss and not new_losses
            self.live_weights = list(map(self._model.name_of, live)) if len(live) <= 2 else []
            self.signals = replace(
                signals,
                loss=self._loss(),
                gradients={**signals.gradients, name: norm},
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
            self._monitor.movement.before_update(self._model.weights)

    def queue_end(self, probe: Probe) -> None:
        if self._will_update:
            self._monitor.movement.after_update(self._model.weights, probe)

    def judge_end(
        self,
        weight_norms: list[float],
        variances: Mapping[str, float],
        waiting: Mapping[Any, float],
        output_loss: float | None,
    ) -> None:
        """Note the rest of a finite step. `waiting` has the gradient norm of each optimizer that has yet to step."""
        monitor, update = self._monitor, None
        if self._will_update:
            update, self.weights_replaced = monitor.movement.result()
            if update == 0 and weight_norms != monitor.weight_norms:
                update = None  # What moved lies outside the sample, as a few rows of an embedding may.
        monitor.weight_norms = weight_norms
        self.signals = signals = replace(
            self.signals,
            loss=self._loss() if self._losses else output_loss,
            update=update,
            variances=variances,
            lr=None if update and self.signals.lr == 0 else self.signals.lr,  # Some optimizers choose their own.
        )
        if self.skips or self.weights_replaced:
            return
        if not self._will_update:
            norms = {self._name_of(optimizer): norm for optimizer, norm in waiting.items()}
            self._judge(replace(signals, gradients=norms), can_undo=True)
            return
        self._judge(signals, can_undo=False)
        if monitor.acts and self.suspicion:
            self.is_ruinous = self.suspicion.is_sure and (update or 0.0) > LARGE_UPDATE
            if not self.is_ruinous:  # The update was of ordinary size, and running statistics can still be put back.
                self._judge(Signals(signals.step, variances=signals.variances), can_undo=True)

    def _judge(self, signals: Signals, can_undo: bool) -> None:
        monitor = self._monitor
        if self.skips or (spike := monitor.memory.detectors.spikes.suspect(signals)) is None:
            return
        if not self._outlier:
            name_key, outliers = monitor.options.name_key, monitor.memory.outliers
            self._outlier.append(outliers.find(self._batch, name_key) if is_small(self._batch) else None)
        self.suspicion = Suspicion(spike, self._outlier[0])
        self.skips = can_undo and monitor.skips(self.suspicion)

    def _loss(self) -> float | None:
        return sum(loss.values[0] for loss in self._losses) / len(self._losses) if self._losses else None

    def _name_of(self, optimizer: Any) -> str:
        """Name an optimizer by its position, so that a new optimizer can get the name of the optimizer it replaces."""
        optimizers = self._model.parts.optimizers
        return f"optimizer {optimizers.index(optimizer) if optimizer in optimizers else 0}"


def _on_host(rate: Any) -> float | None:
    """Return a finite learning rate as a float, or else `None`. A rate on the device is not read, to save time."""
    if rate is None or (isinstance(rate, Tensor) and not (rate.is_cpu and rate.numel() == 1)):
        return None
    value = float(rate.detach() if isinstance(rate, Tensor) else rate)
    return value if math.isfinite(value) else None


_SKIPS_IN_A_ROW = 3  # Without a sample that stands out. A spike that lasts longer is a new level.
_BLAMED = 10  # Harm that begins within so many steps of a spike is put down to the sample that stood out in it.
_MOST_DAMAGED = 10_000
_QUIET = 100  # One ruin is nominated many times. It is news again after so many steps without a nomination.
_FILES_NAMED = 32
_LOWEST_LOSS = -10  # Dice losses, summed over a few resolutions, stay above this.


@dataclass(frozen=True)
class StepFacts:
    """What the monitor is told of a step that has ended, beside the numbers in the step's `Meter`.

    Attributes:
        traits: What sets the batch apart, if the batch was measured.
        overflow: Whether a `GradScaler` skipped all the step's updates.
        find_overflow: Replays the step if that is possible, and returns where float16 overflowed.
    """

    iteration: int
    epoch: int
    batch: Any
    update_applied: bool
    traits: Traits | None
    overflow: bool
    loss_scale: float | None
    find_overflow: Callable[[], Origin | None]


@dataclass(frozen=True)
class Place:
    """A step, and the files of its batch."""

    iteration: int
    epoch: int
    update_applied: bool
    files: tuple[str, ...]


@dataclass(frozen=True)
class FiniteFault:
    """A finite fault as one rank saw it.

    Attributes:
        calm: The last iteration after which the state was unharmed.
        must_go_back: Whether the fault calls for a rollback. If not, the fault only causes an alert.
        lr: The learning rate that did the harm, if one did.
        outlier: The samples that did the harm, if any did.
    """

    words: wording.Words
    place: Place
    calm: int
    must_go_back: bool = False
    lr: float | None = None
    outlier: Outlier | None = None


class FiniteFaultMonitor:
    """Feeds each step's numbers to the detectors, and makes a `FiniteFault` of what they confirm.

    Attributes:
        pending: The confirmed faults that `TrainingRun` has yet to act on.
        weight_norms: The norm of each weight tensor after the last step.
        has_one_loss: Whether exactly one backward pass made the gradients of the latest update.
    """

    def __init__(self, options: Options, model: TrainingState, has_snapshot: Callable[[], bool]) -> None:
        self.options, self.model, self._has_snapshot = options, model, has_snapshot
        self.acts = options.finite_faults == "act"
        self.memory, self.movement = Memory(), Movement()
        self.pending: list[FiniteFault] = []
        self.weight_norms: list[float] = []
        self.has_one_loss = False
        self._offset: int | None = None
        self._skips_in_a_row = 0
        self._damaged: set[object] = set()
        self._suspect: tuple[int, Outlier] | None = None
        self._quiet: dict[object, int] = {}
        self._waiting: tuple[Place, float | None] | None = None
        self._epoch = self._epoch_start = self._epoch_length = self._last_iteration = 0
        self._has_checked_masks = False

    @property
    def has_pending_fault(self) -> bool:
        return bool(self.pending)

    @property
    def is_calm(self) -> bool:
        """Whether nothing is under suspicion, so that the present state is worth a snapshot."""
        return self.memory.detectors.calm and not (self.pending or self._skips_in_a_row)

    @property
    def calm_iteration(self) -> int | None:
        """The last iteration after which the loss was near its best, once there is one."""
        step = self.memory.detectors.collapses.calm_step
        return self._iteration(step) if step else None

    def resume(self, memory: Memory) -> None:
        self.memory, self._offset = memory, None

    def begin_step(self, iteration: int, batch: Any) -> Meter:
        if self._offset is None:
            self._offset = max(self.memory.step + 1 - iteration, 0)
        self.memory.step = iteration + self._offset
        return Meter(self, self.memory.step, batch)

    def skips(self, suspicion: Suspicion) -> bool:
        """Whether to skip a spike. Size alone is not enough: a rare lesion or a second site also gives a spike."""
        outlier = suspicion.outlier
        if outlier and (outlier.is_class_label or outlier.names & self._damaged):
            return self.acts
        most = self.options.max_consecutive if outlier else _SKIPS_IN_A_ROW
        return self.acts and suspicion.is_sure and self._skips_in_a_row < most

    def skip(self, meter: Meter, step: StepFacts) -> list[FiniteFault]:
        """Count a step that has been undone as a spike. Returns the spike, unless only another rank saw one."""
        self.memory.skipped += 1
        self._skips_in_a_row += 1
        if not (meter.skips and meter.suspicion):
            return []
        words = wording.of_spike(meter.suspicion.spike, meter.suspicion.outlier, meter.signals.lr)
        return [FiniteFault(words, self._place_of(step), step.iteration - 1)]

    def note_damaged(self, outlier: Outlier | None) -> None:
        """Remember the samples that have forced a rollback, so that their next spike is skipped."""
        if outlier and len(self._damaged) < _MOST_DAMAGED:
            self._damaged |= outlier.names

    def outlier_before(self, iteration: int, steps: int = _BLAMED) -> Outlier | None:
        """The samples that stood out in a spike that was let pass shortly before this iteration."""
        return self._suspect[1] if self._suspect and 0 <= iteration - self._suspect[0] <= steps else None

    def heard(self, cause: str) -> None:
        """Note that some rank has reported `cause`, so that this rank does not report the same fault again."""
        self._is_news(cause)

    def note(self) -> dict[str, Any]:
        """Return the state to store with a snapshot, so that a rollback also removes a blow-up from the detectors."""
        return {
            "detectors": self.memory.detectors.state_dict(),
            "lr": self._first_lr() if self.memory.lr is None else self.memory.lr,
            "is_early": self.memory.detectors.collapses.is_early,
        }

    def _first_lr(self) -> float | None:
        return max(self.model.learning_rates(), default=None)

    def go_back(self, note: dict[str, Any]) -> None:
        self.memory.detectors.load_state_dict(note["detectors"])
        self.movement.forget()
        self.pending = [fault for fault in self.pending if not fault.must_go_back]
        self._waiting, self._suspect, self._skips_in_a_row = None, None, 0

    def start_afresh(self) -> None:
        """Reset the detectors, because the program has loaded other weights."""
        self.memory.detectors = Detectors()
        self.go_back(self.note())

    def _place_of(self, step: StepFacts) -> Place:
        names = Batch(step.batch, self.options.name_key).names()
        files = tuple(dict.fromkeys(filter(None, names)))[:_FILES_NAMED]
        return Place(step.iteration, step.epoch, step.update_applied, files)

    def observe(self, meter: Meter, step: StepFacts) -> None:
        """Add a step that was not undone. Any fault that the step confirms goes into `pending`."""
        memory, suspicion, traits = self.memory, meter.suspicion, step.traits
        if meter.ranges and not (suspicion and suspicion.outlier and self._is_first_sight()):
            memory.outliers.learn(meter.ranges.read())
        self._skips_in_a_row *= suspicion is not None
        has_target = traits is not None and bool(traits.batch.with_role("target"))
        signals = replace(
            meter.signals,
            epoch_length=self._length_of_epoch(step),
            overflow=step.overflow,
            loss_scale=step.loss_scale,
            empty_target=len(traits.empty) >= traits.batch.size if traits and has_target else None,
        )
        if signals.sharing and signals.loss is None and step.iteration == self._last_iteration:
            signals = replace(signals, continues=True, lr=max(signals.lr or 0.0, memory.lr or 0.0))
        self._last_iteration = step.iteration
        # The steps after a harmful one spike too, so the first suspect stays.
        if suspicion and suspicion.outlier and not self.outlier_before(step.iteration, 4 * _BLAMED):
            self._suspect = step.iteration, suspicion.outlier
        if suspicion and (meter.is_ruinous or (suspicion.outlier and self._is_worth_an_alert(suspicion))):
            self._add_spike(suspicion, self._place_of(step), signals.lr, meter.is_ruinous)
        if meter.is_ruinous and self._has_snapshot():
            return
        memory.lr = memory.lr if signals.lr is None else signals.lr
        found = memory.detectors.observe(signals)
        if (waiting := memory.detectors.spikes.waiting) and waiting.step == signals.step:
            self._waiting = self._place_of(step), signals.lr
        for one in found:
            if isinstance(one, Stall):
                self._add_stall(replace(one, since=self._iteration(one.since)), meter, step)
            elif isinstance(one, Collapse):
                one = replace(one, since=self._iteration(one.since), calm_step=self._iteration(one.calm_step))
                self._add_collapse(one, step)
            elif one.sure:
                self._add_sure_spike(one, step, signals.lr)
        if signals.loss is not None and signals.loss < _LOWEST_LOSS and not self._has_checked_masks:
            self._check_masks(step, signals.loss)

    def _is_worth_an_alert(self, suspicion: Suspicion) -> bool:
        """Whether to alert: for a sure spike, or for any spike under "warn", where nothing will be undone later."""
        return suspicion.is_sure or not self.acts

    def _iteration(self, step: int) -> int:
        return step - (self._offset or 0)

    def _is_first_sight(self) -> bool:
        """Whether the previous step had no outlier spike. Values that stand out in every step become the usual ones."""
        return self.memory.step > self._quiet.get("outliers", 0)

    def _length_of_epoch(self, step: StepFacts) -> int | None:
        """The length of the last epoch, or of the first so far, where the framework counts epochs."""
        if step.epoch != self._epoch:
            self._epoch_length = step.iteration - self._epoch_start if self._epoch_start else 0
            self._epoch, self._epoch_start = step.epoch, step.iteration
        return (self._epoch_length or step.iteration) if step.epoch else None

    def _is_news(self, topic: object) -> bool:
        step = self.memory.step
        self._quiet = {other: until for other, until in self._quiet.items() if until >= step}
        is_news, self._quiet[topic] = topic not in self._quiet, step + _QUIET
        return is_news

    def _add_sure_spike(self, spike: Spike, step: StepFacts, lr: float | None) -> None:
        is_late = spike.step < self.memory.step and self._waiting is not None
        place, lr = self._waiting if is_late and self._waiting else (self._place_of(step), lr)
        self._add_spike(Suspicion(spike, None), place, lr, False)

    def _add_spike(self, suspicion: Suspicion, place: Place, lr: float | None, is_ruinous: bool) -> None:
        outlier, calm = suspicion.outlier, place.iteration - 1
        is_news = self._is_news("spike")
        if outlier:
            is_news = self._is_news((outlier.key, *(sample.name for sample in outlier.samples)))
            self._quiet["outliers"] = self.memory.step + 1
        elif is_ruinous:  # A rate that is too high does harm before it shows in one step.
            calm = min(calm, self.calm_iteration or calm)
        if is_news or (is_ruinous and self._has_snapshot()):
            words = wording.of_spike(suspicion.spike, outlier, lr)
            self.pending.append(FiniteFault(words, place, calm, is_ruinous, None if outlier else lr, outlier))

    def _add_collapse(self, collapse: Collapse, step: StepFacts) -> None:
        if self._is_news("collapse") or (self.acts and self._has_snapshot()):
            outlier, place = self.outlier_before(collapse.since), replace(self._place_of(step), files=())
            words, lr = wording.of_collapse(collapse, outlier), None if outlier else collapse.lr
            self.pending.append(FiniteFault(words, place, collapse.calm_step, self.acts, lr, outlier))

    def _add_stall(self, stall: Stall, meter: Meter, step: StepFacts) -> None:
        updates, lr = self.memory.detectors.updates, self.memory.lr
        place, calm = Place(step.iteration, step.epoch, step.update_applied, ()), updates.first_large - 1
        is_news = self._is_news("stall")
        if stall.is_in_gradients and calm >= 0 and (calm := self._iteration(calm)) < stall.since - 1:
            if is_news or (self.acts and self._has_snapshot()):
                outlier = self.outlier_before(calm + 1)
                words = wording.of_stall_after_updates(stall, updates.largest, lr, outlier)
                self.pending.append(FiniteFault(words, place, calm, self.acts, None if outlier else lr, outlier))
        elif is_news:
            may_hide_inf = stall.reason in ("zero_gradient", "vanished_gradient")
            overflow = step.find_overflow() if may_hide_inf else None
            self.pending.append(
                FiniteFault(wording.of_stall(stall, meter.live_weights, overflow), place, stall.since - 1)
            )

    def _check_masks(self, step: StepFacts, loss: float) -> None:
        """Queue an alert if masks hold only 0 and 255. No spike shows this fault, since all masks are alike."""
        for target in step.traits.batch.with_role("target") if step.traits else ():
            if self.memory.outliers.usual(target.key) == (0, 255) and target.tensor.any():
                self._has_checked_masks = True
                if not ((target.tensor != 0) & (target.tensor != 255)).any():
                    self.pending.append(
                        FiniteFault(wording.of_masks_of_255(target.key, loss), self._place_of(step), -1)
                    )
                    return
