"""The gate before `optimizer.step`. It asks a judge, and lets the update through or holds it back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from monai_nanguard.guard.parts import Parts, parameters_of
from monai_nanguard.patching import patched


class Ruling(Enum):
    GO = "take the step"
    VETO = "drop the gradients, so that the step does nothing"
    OVERFLOW = "do nothing, and leave the gradients as the scaler would"


# Gets the optimizer, a closure's loss, and whether a scaler has already refused the step.
Judge = Callable[[Optimizer, Any, bool], Ruling]


class Gate:
    """Hooks the optimizers and scalers for one step only, so that they pickle and copy as ever between steps.

    Attributes:
        updated: The optimizers whose step went through.
    """

    def __init__(self, parts: Parts, judge: Judge, lr_factor: float = 1.0) -> None:
        self._parts, self._judge, self._lr_factor = parts, judge, lr_factor
        self.updated: list[Optimizer] = []
        self._asked = 0
        self._depth = 0
        self._ruling = Ruling.GO
        self._undo = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._parts.optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._before))
                stack.enter_context(optimizer.register_step_post_hook(self._after))
            for scaler in self._parts.scalers:
                stack.enter_context(patched(scaler, "step", self._scaler_step(scaler.step)))
            stack.enter_context(self._undo)
            yield

    def _scaler_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            asked = self._asked
            result = step(optimizer, *args, **kwargs)
            if self._asked == asked:  # On overflow a scaler never calls an unfused optimizer.
                for guarded in self._parts.optimizers:
                    if guarded.param_groups is optimizer.param_groups:
                        self._judge(guarded, None, True)
            return result

        return watched

    @torch.compiler.disable
    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # A subclass's step that calls its parent's runs the hooks again.
            return None
        self._asked += 1
        self._ruling = Ruling.GO
        self._scale_learning_rates(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._rule(optimizer, None)
            return None

        # The gradients do not exist until the optimizer calls this.
        def judged() -> Any:
            loss = closure()
            self._rule(optimizer, loss)
            return loss

        if isinstance(optimizer, LBFGS):
            self._undo.callback(self._undo_if_vetoed, _remember(optimizer))
        return ((args[0], judged, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": judged})

    @torch.compiler.disable
    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._undo.close()
            if self._ruling is Ruling.GO:
                self.updated.append(optimizer)

    def _rule(self, optimizer: Optimizer, loss: Any) -> None:
        self._ruling = self._judge(optimizer, loss, False)
        if self._ruling is not Ruling.GO:
            # None, not zero: momentum and weight decay move a weight whose gradient is zero.
            for parameter in parameters_of(optimizer):
                if self._ruling is Ruling.OVERFLOW:
                    self._undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None

    def _scale_learning_rates(self, optimizer: Optimizer) -> None:
        """Schedulers overwrite `lr` or compound it, so the factor is only there while the optimizer runs."""
        for group in optimizer.param_groups if self._lr_factor != 1 else ():
            if group.get("lr") is not None:
                self._undo.callback(group.__setitem__, "lr", group["lr"])
                group["lr"] = group["lr"] * self._lr_factor

    def _undo_if_vetoed(self, restore: Callable[[], None]) -> None:
        if self._ruling is Ruling.VETO:
            restore()


def _remember(optimizer: LBFGS) -> Callable[[], None]:
    """L-BFGS moves the weights between calls of its closure, so a veto comes too late and they must be put back."""
    parameters = parameters_of(optimizer)
    weights = [parameter.detach().clone() for parameter in parameters]
    state = {
        parameter: {key: value.clone() if isinstance(value, Tensor) else copy(value) for key, value in entry.items()}
        for parameter, entry in optimizer.state.items()
    }

    def restore() -> None:
        with torch.no_grad():
            torch._foreach_copy_(parameters, weights)
        optimizer.state.clear()
        optimizer.state.update(state)

    return restore


@contextmanager
def noting_losses(losses: list[Tensor]) -> Iterator[None]:
    """Add to `losses` each tensor that `backward` is called on. Nothing else shows the loss before the step ends."""
    backward = torch.autograd.backward

    def noted(tensors: Any, *args: Any, **kwargs: Any) -> None:
        losses.extend(t for t in (tensors if isinstance(tensors, list | tuple) else [tensors]) if isinstance(t, Tensor))
        backward(tensors, *args, **kwargs)

    with patched(torch.autograd, "backward", noted):
        yield
