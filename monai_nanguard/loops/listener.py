"""The hooks through which a `StepFinder` hears of a program's calls. None is on a module, so none is pickled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard import hooks, torch_compat
from monai_nanguard.hooks import hookable
from monai_nanguard.loops.step_finder import StepFinder
from monai_nanguard.patching import Undo
from monai_nanguard.step.accumulation import FIRST_STEPS
from monai_nanguard.step.exceptions import must_propagate


class LoopListener:
    """Tells a loop of the calls of modules, `backward`, optimizers and scalers."""

    def __init__(self, loop: StepFinder) -> None:
        self.loop = loop
        self._scaled: list[Any] = []

    def install(self, undo: list[Undo]) -> None:
        hooks.intercept(undo, nn.Module, "__call__", self._module_call)
        hooks.intercept(undo, torch.autograd, "backward", self._backward)
        hooks.intercept(undo, GradScaler, "scale", self._scale)
        hooks.intercept(undo, GradScaler, "step", self._scaler_step)
        hooks.before_any_optimizer(undo, self._before_optimizer)
        self.loop.networks.registry.listen(undo)

    def watch_zero_grad(self, undo: list[Undo]) -> None:
        """A block may clear the gradients before its backward pass, which shows where accumulation windows start."""
        latest = self.loop.latest
        if latest is None or latest.iteration < FIRST_STEPS:
            for kind in (Optimizer, nn.Module):
                hooks.intercept(undo, kind, "zero_grad", self._zero_grad)

    @torch_compat.skip_frame_in_compile
    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.loop.cleared_first |= self.loop.step is None or not self.loop.step.did_backward
        zero_grad(*args, **kwargs)

    def safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do some of the guard's own work, unseen by its hooks."""
        self.loop.depth += 1
        try:
            return work(*args)
        finally:
            self.loop.depth -= 1

    @torch_compat.skip_frame_in_compile
    def _module_call(self, call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        loop = self.loop
        if loop.depth or not self._hears():
            return call(module, *args, **kwargs)
        noted = self._before_module(module, args, kwargs)
        loop.depth += 1
        try:
            output = call(module, *args, **kwargs)
        except Exception as error:
            if loop.step and loop.is_unedited and not must_propagate(error):  # The script may catch it and go on.
                loop.step.error = error
            raise
        finally:
            loop.depth -= 1
        self._after_module(module, noted, args, output)
        return output

    @torch_compat.never_compiled
    def _hears(self) -> bool:
        return self.loop.is_listening and not torch_compat.is_being_traced()

    @torch_compat.never_compiled
    def _before_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.safely(self._note_call, module, args, kwargs)

    def _note_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        loop = self.loop
        if network := loop.networks.of(module):
            loop.calls_network(module, network, args)
        is_wanted = loop.guard.options.explain and loop.step is not None
        return loop.recording.note_call(module, args, kwargs) if is_wanted else None

    @torch_compat.never_compiled
    def _after_module(self, module: nn.Module, noted: Any, args: Any, output: Any) -> None:
        self.safely(self.note_output, module, noted, args, output)

    def note_output(self, module: nn.Module, noted: Any, args: Any, output: Any) -> None:
        self.loop.recording.note_result(noted, output)
        if self.loop.step and isinstance(output, Tensor) and not output.ndim and output.requires_grad:
            self.loop.step.last_loss = output.detach()
            self.loop.step.losses.add(output)

    @torch_compat.never_compiled
    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        loop = self.loop
        if not self._hears():
            return backward(*args, **kwargs)
        given = args[0] if args else kwargs.get("tensors")
        if not self._scaled:
            loop.recording.note_loss(args[:1])
        loss, self._scaled = self._scaled[-1] if self._scaled else given, []
        is_late = self.safely(loop.calls_backward, given, loss)
        loop.depth += 1
        try:  # A step that began only now has added a hook, of which `backward` does not know.
            return (torch.autograd.backward if is_late else backward)(*args, **kwargs)
        finally:
            loop.depth -= 1

    @torch_compat.skip_frame_in_compile
    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._note_scaled(outputs)
        return scale(scaler, outputs)

    @torch_compat.never_compiled
    def _note_scaled(self, outputs: Any) -> None:
        if self._hears():
            self._scaled = [outputs]
            self.loop.recording.note_loss(outputs)

    @torch_compat.skip_frame_in_compile
    def _scaler_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._note_scaler_step(scaler, optimizer)
        return step(scaler, optimizer, *args, **kwargs)

    @torch_compat.never_compiled
    def _note_scaler_step(self, scaler: Any, optimizer: Any) -> None:
        """On overflow the optimizer's own hooks never run."""
        if scaler.is_enabled() and self._hears() and (inner := hookable(optimizer)):
            self._before_optimizer(inner, (), {})
            if self.loop.step:
                self.loop.step.awaits_update = True
                self.loop.step.watch.meet(inner)

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if hookable(optimizer) is optimizer and self._hears():
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            self.safely(self.loop.calls_optimizer, optimizer, callable(closure))
            if self.loop.step and optimizer in self.loop.step.watch.context.model.parts.optimizers:
                self.loop.step.watch.meet(optimizer)
