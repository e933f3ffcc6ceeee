"""Everything about `GradScaler`: an overflow is routine if the loss is finite and the scale can still come down."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard import hooks, torch_compat
from monai_nanguard.patching import Undo
from monai_nanguard.state.step_start import Parts, StepStart
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.step.optimizer_hooks import OptimizerHooks
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import Numbers, Probe, non_finite
from monai_nanguard.torch_compat import parameters_of

_FUSED_ATTRIBUTES = ("found_inf", "grad_scale")


class ScalerHooks:
    """Hooks the `GradScaler` calls of one step. An unknown scaler is guarded from its first use."""

    def __init__(self, start: StepStart, optimizers: OptimizerHooks, note_loss: Callable[[Any], None]) -> None:
        self._start, self._optimizers, self._note_loss = start, optimizers, note_loss
        self._has_scaled = False

    def install(self, undo: list[Undo]) -> None:
        for name, handler in (("scale", self._scale), ("step", self._step)):
            for kind in hooks.with_own_method(GradScaler, name):
                hooks.intercept(undo, kind, name, handler)

    def take_scaled(self) -> bool:
        """Whether the loss of the coming backward pass has been noted already, before it was scaled."""
        has_scaled, self._has_scaled = self._has_scaled, False
        return has_scaled

    @torch_compat.skip_frame_in_compile
    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if self._guards(scaler):
            self._has_scaled = True
            self._note_loss(outputs)
        return scale(scaler, outputs)

    @torch_compat.skip_frame_in_compile
    def _step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        calls = self._before_step(scaler, optimizer)
        result = step(scaler, optimizer, *args, **kwargs)
        self._after_step(optimizer, calls)
        return result

    @torch_compat.never_compiled
    def _guards(self, scaler: Any) -> bool:
        if scaler.is_enabled() and scaler not in self._start.parts.scalers:
            self._start.parts.scalers.append(scaler)
            self._start.save_new_parts()
        return bool(scaler.is_enabled())

    @torch_compat.never_compiled
    def _before_step(self, scaler: Any, optimizer: Any) -> int | None:
        if not self._guards(scaler):
            return None
        self._optimizers.meet(optimizer)
        return len(self._optimizers.updates)

    @torch_compat.never_compiled
    def _after_step(self, optimizer: Any, calls: int | None) -> None:
        if calls == len(self._optimizers.updates):
            self._optimizers.refused_by_scaler(optimizer)


class FusedScale:
    """Reads the loss scale and the overflow flag that a scaler gives a fused optimizer with the scaled gradients."""

    def __init__(self, optimizer: Optimizer, probe: Probe) -> None:
        given = (getattr(optimizer, name, None) for name in _FUSED_ATTRIBUTES)
        self._found_inf, self._scale = (probe.copy(value) if isinstance(value, Tensor) else None for value in given)

    def overflowed(self) -> bool:
        return bool(self._found_inf and self._found_inf.values[0])

    def scale(self) -> float | None:
        return self._scale.values[0] if self._scale else None


def queue_scales(parts: Parts, probe: Probe) -> list[Numbers]:
    return [probe.copy(tensor) for scaler in parts.scalers for tensor in torch_compat.scaler_tensors(scaler)[:1]]


def symptom_of_overflow(losses: Sequence[Tensor], scale: float | None) -> Symptom | None:
    """Return a symptom if an overflow is not routine. `scale` is the loss scale if the scaler has just lowered it."""
    if non_finite(losses):
        return Symptom(Kind.LOSS)
    return Symptom(Kind.LOWEST_SCALE) if scale is not None and scale < 1 else None


def forget_step(parts: Parts) -> None:
    """Let the scalers start afresh after a step that never reached `update()`."""
    for scaler in parts.scalers:
        torch_compat.forget_scaler_step(scaler)
    for optimizer in parts.optimizers if parts.scalers else ():
        for name in _FUSED_ATTRIBUTES:
            vars(optimizer).pop(name, None)


class OverflowedGradients:
    """Keeps the gradients of a routine overflow from the code that runs between steps, such as histogram loggers."""

    def __init__(self) -> None:
        self._hidden: list[tuple[Tensor, Tensor, Tensor, int]] = []

    @torch.no_grad()
    def hide(self, model: TrainingState, waiting: Sequence[Optimizer], also_waiting: bool) -> None:
        """Zero non-finite gradients. Those of `waiting` optimizers stay, or are set aside if `also_waiting`."""
        unseen = {id(parameter) for optimizer in waiting for parameter in parameters_of(optimizer)}
        parameters = {id(p.grad): p for p in model.with_gradients() if p.grad is not None and model.parts.optimizers}
        for gradient in non_finite([parameter.grad for parameter in parameters.values()]):  # type: ignore[misc]
            parameter = parameters[id(gradient)]
            if id(parameter) not in unseen:
                gradient.zero_()  # Not None, so that the next step finds what it would without a guard.
            elif also_waiting:
                parameter.grad = zeros = torch.zeros_like(gradient)
                self._hidden.append((parameter, gradient, zeros, torch_compat.version_of(zeros)))

    def give_back(self) -> None:
        """Put back the gradients that `hide` set aside, unless the user has cleared the gradients since."""
        while self._hidden:
            parameter, gradient, zeros, version = self._hidden.pop()
            if parameter.grad is zeros and torch_compat.version_of(zeros) == version:
                parameter.grad = gradient
