"""The gate before `optimizer.step`. It asks a judge, and lets the update through or holds it back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monai_nanguard.explain.sandbox import tensors_in
from monai_nanguard.guard.options import hookable
from monai_nanguard.guard.parts import Parts, parameters_of
from monai_nanguard.patching import patched


class Ruling(Enum):
    GO = "take the step"
    VETO = "drop the gradients, so that the step does nothing"
    OVERFLOW = "do nothing, and leave the gradients as the scaler would"


# Gets the optimizer, a closure's loss, and whether a scaler has already refused the step.
Judge = Callable[[Optimizer, Any, bool], Ruling]
# Gets an unknown optimizer that is about to step, and says whether it is guarded from now on.
Adopt = Callable[[Optimizer], bool]


class Gate:
    """Hooks the optimizers and scalers for one step only, so that they pickle and copy as ever between steps.

    Attributes:
        updated: The optimizers whose step went through.
    """

    def __init__(self, parts: Parts, judge: Judge, lr_factor: float = 1.0, adopt: Adopt | None = None) -> None:
        self._parts, self._judge, self._lr_factor, self._adopt = parts, judge, lr_factor, adopt
        self._hooks = ExitStack()
        self._thread = threading.get_ident()
        self.updated: list[Optimizer] = []
        self._hooked: list[Optimizer] = []
        self._asked = 0
        self._depth = 0
        self._ruling = Ruling.GO
        self._undo = ExitStack()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._hooks as hooks:
            for optimizer in self._parts.optimizers:
                self._hook(optimizer)
            if self._adopt:  # Global hooks run before an optimizer's own, so one that is hooked there is in time.
                hooks.enter_context(register_optimizer_step_pre_hook(self._meet))
            for scaler in self._parts.scalers:
                hooks.enter_context(patched(scaler, "step", self._scaler_step(scaler.step)))
            with self._undo:
                yield

    def _hook(self, optimizer: Optimizer) -> None:
        self._hooked.append(optimizer)
        self._hooks.enter_context(optimizer.register_step_pre_hook(self._before))
        self._hooks.enter_context(optimizer.register_step_post_hook(self._after))

    @torch.compiler.disable
    def _meet(self, optimizer: Any, *arguments: Any) -> None:
        """A run may replace its optimizer, as when it unfreezes an encoder."""
        new = not self._depth and optimizer not in self._hooked and hookable(optimizer) is optimizer
        if new and threading.get_ident() == self._thread and self._adopt and self._adopt(optimizer):
            self._hook(optimizer)

    def _scaler_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            asked = self._asked
            self._meet(optimizer)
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
def noting_losses(losses: list[Tensor], owner: Any = torch.autograd, name: str = "backward") -> Iterator[None]:
    """Add to `losses` what is given to `backward`, or to a scaler's `scale`. Nothing else shows a loss so early."""
    function = getattr(owner, name)

    def noted(*args: Any, **kwargs: Any) -> Any:
        losses.extend(tensors_in(args[:1]))
        return function(*args, **kwargs)

    with patched(owner, name, noted):
        yield
