"""The hooks around `optimizer.step`, which let an update through or hold it back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from monai_nanguard import hooks, torch_compat
from monai_nanguard.hooks import hookable
from monai_nanguard.patching import Undo
from monai_nanguard.step.result import Outcome, Update
from monai_nanguard.torch_compat import parameters_of

# Gets the optimizer, a closure's loss, and whether a scaler has already refused the update.
Judge = Callable[[Optimizer, Any, bool], Update]


class OptimizerHooks:
    """Hooks the optimizers until `undo` is run.

    Args:
        adopt: Gets an unknown optimizer that is about to step, and says whether it is guarded from now on.
        lr_factor: What the learning rates are multiplied by while an optimizer steps.
        lr_cap: The upper limit of an optimizer's highest rate. The ratios between its groups' rates stay the same.

    Attributes:
        updates: What became of each call of `optimizer.step`.
    """

    def __init__(
        self,
        undo: list[Undo],
        judge: Judge,
        adopt: Callable[[Optimizer], bool],
        lr_factor: float,
        lr_cap: float | None = None,
    ) -> None:
        self._undo, self._judge, self._adopt, self._lr_factor = undo, judge, adopt, lr_factor
        self._lr_cap = lr_cap
        self.updates: list[Update] = []
        self._hooked: list[Optimizer] = []
        self._depth = 0
        self._position = 0
        self._after_update, self._disguise = ExitStack(), ExitStack()

    def install(self, optimizers: list[Optimizer]) -> None:
        self._undo.append(self._after_update.close)
        for optimizer in optimizers:
            self._hook(optimizer)
        # This runs before an optimizer's own hooks, so one that is hooked there is hooked in time.
        hooks.before_any_optimizer(self._undo, self.meet)

    @property
    def is_in_optimizer(self) -> bool:
        return self._depth > 0

    def _hook(self, optimizer: Optimizer) -> None:
        self._hooked.append(optimizer)
        self._undo.append(optimizer.register_step_pre_hook(self._before).remove)
        self._undo.append(optimizer.register_step_post_hook(self._after).remove)

    def meet(self, optimizer: Any, *arguments: Any) -> None:
        """Hook a new optimizer if `adopt` accepts it. A run may replace its optimizer, as to unfreeze an encoder."""
        is_new = not self._depth and optimizer not in self._hooked and hookable(optimizer) is optimizer
        if is_new and self._adopt(optimizer):
            self._hook(optimizer)

    def refused_by_scaler(self, optimizer: Any) -> None:
        """Judge an update that a scaler skipped on overflow, in which case the optimizer's own hooks do not run."""
        for hooked in self._hooked:
            if hooked.param_groups is optimizer.param_groups:
                self.updates.append(self._judge(hooked, None, True))

    @torch_compat.never_compiled
    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # A subclass's step that calls its parent's runs the hooks again.
            return None
        self._position = len(self.updates)
        self._scale_learning_rates(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._decide(optimizer, None)
            return None

        # The gradients do not exist until the optimizer calls this.
        def judged() -> Any:
            self._disguise.close()
            loss = closure()
            self._decide(optimizer, loss)
            return loss

        if isinstance(optimizer, LBFGS):
            self._after_update.callback(self._restore_if_vetoed, _remember(optimizer))
        return ((args[0], judged, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": judged})

    @torch_compat.never_compiled
    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._after_update.close()

    def _decide(self, optimizer: Optimizer, loss: Any) -> None:
        """Judge an update. To block the update, set the gradients to `None` until `optimizer.step` returns."""
        update = self._judge(optimizer, loss, False)
        self.updates[self._position :] = [update]
        if update.outcome in (Outcome.VETOED, Outcome.DROPPED):  # On overflow a fused optimizer skips by itself.
            # None, not zero: momentum and weight decay move a weight whose gradient is zero. The lines after
            # `optimizer.step()` may read the gradients, so they get them back.
            for parameter in parameters_of(optimizer):
                self._after_update.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            if not type(optimizer).step.__module__.startswith("torch."):
                self._after_update.enter_context(self._disguise).enter_context(_without_parameters(optimizer))

    def _scale_learning_rates(self, optimizer: Optimizer) -> None:
        """Apply `lr_factor` and `lr_cap` only while the optimizer runs, since schedulers overwrite or compound `lr`."""
        factor = self._lr_factor
        if self._lr_cap is not None:
            rates = (float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None)
            factor = min(factor, self._lr_cap / max([*rates, self._lr_cap]))
        for group in optimizer.param_groups if factor != 1 else ():
            if group.get("lr") is not None:
                self._after_update.callback(group.__setitem__, "lr", group["lr"])
                group["lr"] = group["lr"] * factor

    def _restore_if_vetoed(self, restore: Callable[[], None]) -> None:
        if any(update.outcome is Outcome.VETOED for update in self.updates[self._position :]):
            restore()


class _NoParameters(list[Tensor]):
    """A parameter list that looks empty, but still gives a parameter by index, as for reading the device."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters

    def __getitem__(self, index: Any) -> Any:
        return [] if isinstance(index, slice) else self._parameters[index]


@contextmanager
def _without_parameters(optimizer: Optimizer) -> Iterator[None]:
    """Hide an optimizer's parameters. Other libraries may fail on a missing gradient, read 0, or count the step."""
    saved = [(table, dict(table)) for table in (vars(optimizer), *optimizer.param_groups)]
    try:
        for group in optimizer.param_groups:
            group["params"] = _NoParameters(group["params"])
        yield
    finally:
        for table, content in saved:
            table.update(content)


def _remember(optimizer: LBFGS) -> Callable[[], None]:
    """Return a function that restores the weights and state of L-BFGS, which moves the weights before a veto."""
    parameters = parameters_of(optimizer)
    weights = [parameter.detach().clone() for parameter in parameters]
    state = {
        parameter: {key: value.clone() if isinstance(value, Tensor) else copy(value) for key, value in entry.items()}
        for parameter, entry in optimizer.state.items()
    }

    def restore() -> None:
        with torch.no_grad():
            torch_compat.copy_all(parameters, weights)
        optimizer.state.clear()
        optimizer.state.update(state)

    return restore
