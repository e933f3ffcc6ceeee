"""Finds weights, buffers and optimizer state that cannot be used."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.state.step_start import StartState, parameters_of
from monai_nanguard.state.training_state import ModelState, state_of
from monai_nanguard.step.fault import RuinousUpdate
from monai_nanguard.step.result import Update
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import HALF, Numbers, Probe, confirmed, non_finite_kinds


class StateCheck:
    """Queues the checks of a model's state on a probe. The methods give the results once it has been read."""

    def __init__(self, model: ModelState, probe: Probe, *, weights: bool, moments: bool) -> None:
        self._model = model
        self._weights = model.weights if weights else []
        self._buffers = model.checked_buffers()
        self._moments = list(model.moments()) if moments else []
        self.weight_norms = probe.norms(self._weights)
        self.buffer_norms = probe.norms(list(self._buffers.values()))
        self._moment_norms = probe.norms([moment for *_, moment in self._moments])
        slots = model.parts.slots
        self._variances = {slot: b for slot, b in self._buffers.items() if slots[slot][1] == "running_var"}
        self._lowest_variances = _lowest(list(self._variances.values()), probe)

    def weight_norm(self) -> float | None:
        return self.weight_norms.norm() if self._weights else None

    def variance_norms(self) -> dict[str, float]:
        """Where the norm of a finite variance overflows, its largest value stands for it."""
        norms = zip(self._buffers, self.buffer_norms.values, strict=True)
        return {
            self._model.name_of_slot(slot): norm if norm < math.inf else float(self._variances[slot].max())
            for slot, norm in norms
            if slot in self._variances
        }

    def bad_weights(self) -> list[Tensor]:
        return confirmed(self._weights, self.weight_norms)

    def bad_buffers(self) -> list[int]:
        """The slots of the buffers that hold NaN or Inf, and must not."""
        slots = list(self._buffers)
        suspects = (slots[index] for index in self.buffer_norms.suspects())
        return [slot for slot in suspects if not self._model.allows(slot) and non_finite_kinds(self._buffers[slot])]

    def symptoms(self, start: StartState | None = None) -> list[Symptom]:
        """Those of the buffers and the weights. A buffer that was built since `start` with Inf is a mask."""
        model, names = self._model, []
        for slot in self.bad_buffers():
            buffer = self._buffers[slot]
            is_new = start and not model.is_statistic(slot) and start.is_new(slot, buffer)
            if is_new and non_finite_kinds(buffer) == "Inf":
                model.allow(slot)
            else:
                names.append(model.name_of_slot(slot))
        negative = []
        if any(lowest.values[0] < 0 for lowest in self._lowest_variances):
            negative = [model.name_of_slot(slot) for slot, variance in self._variances.items() if (variance < 0).any()]
        weights = list(map(model.name_of, self.bad_weights()))
        found = ((Kind.BUFFERS, names), (Kind.NEGATIVE_VARIANCE, negative), (Kind.WEIGHTS, weights))
        return [Symptom(kind, tuple(names)) for kind, names in found if names]

    def bad_moments(self) -> dict[str, Tensor]:
        """The name of each non-finite tensor in an optimizer's state, and the parameter that it belongs to."""
        suspects = (self._moments[index] for index in self._moment_norms.suspects())
        return {
            f"{type(optimizer).__name__}'s {key} of {self._model.name_of(parameter)}": parameter
            for optimizer, parameter, key, moment in suspects
            if non_finite_kinds(moment)
        }


def _lowest(tensors: list[Tensor], probe: Probe) -> list[Numbers]:
    groups = torch_compat.by_device_and_dtype(tensors).values() if tensors else ()
    flat = ([tensors[i] for i in places if tensors[i].ndim == 1 and tensors[i].numel()] for places in groups)
    return [probe.copy(torch.cat(group).min()) for group in flat if group]


def check_now(model: ModelState) -> StateCheck:
    """A check of all the state, read at once."""
    probe = Probe()
    check = StateCheck(model, probe, weights=True, moments=True)
    probe.read()
    return check


def is_usable(model: ModelState) -> bool:
    check = check_now(model)
    return not (check.symptoms() or check.bad_moments() or has_nan_rate(model))


def has_nan_rate(model: ModelState) -> bool:
    return any(map(math.isnan, model.learning_rates()))


def may_overflow_moments(model: ModelState, grad_norm: float | None) -> bool:
    """Whether the square of a gradient can have overflowed in the state of a float16 weight."""
    is_large = grad_norm is not None and grad_norm**2 > torch.finfo(torch.float16).max
    return is_large and any(weight.dtype == torch.float16 for weight in model.weights)


@torch.no_grad()
def reset_moments(model: ModelState, parameters: Sequence[Tensor]) -> None:
    """Let the optimizers start afresh on these parameters. Resetting one moment alone would make a huge update."""
    for optimizer in model.parts.optimizers:
        state = state_of(optimizer)
        for parameter in (parameter for parameter in parameters if parameter in state):
            if isinstance(optimizer, torch.optim.Adagrad):  # It builds its state only in its constructor.
                for value in state[parameter].values():
                    value.zero_()
            else:
                del state[parameter]


def ruinous_update(
    model: ModelState, updates: Sequence[Update], bad_weights: Sequence[Tensor], has_bad_state: bool
) -> RuinousUpdate | None:
    """The update that can have made the weights non-finite in this step."""
    for update in updates:
        optimizer = update.optimizer
        own = {id(parameter) for parameter in parameters_of(optimizer)}
        weight = next((weight for weight in bad_weights if id(weight) in own), None)
        if weight is None or not update.outcome.changes_weights:
            continue
        groups = optimizer.param_groups
        rate = max((abs(float(group["lr"])) for group in groups if group.get("lr") is not None), default=0.0)
        found = RuinousUpdate(
            optimizer=type(optimizer).__name__,
            weight=model.name_of(weight),
            half_dtype=str(weight.dtype).removeprefix("torch.") if weight.dtype in HALF else None,
            reach=rate * max(update.grad_norm or 0.0, 1.0),
            zero_eps=any(group.get("eps") == 0 for group in groups),
            from_torch=type(optimizer).__module__.startswith(torch.optim.__name__),
        )
        # Finite gradients keep float32 moments finite, so bad ones were bad before.
        return None if has_bad_state and not (found.half_dtype or found.reach >= 1e30) else found
    return None
