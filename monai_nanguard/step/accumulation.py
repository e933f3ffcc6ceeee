"""Gradient accumulation: a window that lost a micro-batch is dropped, and where in doubt it is kept.

A window's end is known from the framework, from the user's clearing of the gradients, or from the length of earlier
windows. Nothing is written to the user's gradients to find it out.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_nanguard import hooks, torch_compat
from monai_nanguard.patching import Undo, run_all
from monai_nanguard.state.step_start import Parts
from monai_nanguard.torch_compat import parameters_of

_LONGEST_GUESS = 32
FIRST_STEPS = 16  # For this many steps, a run in its first window is watched for calls of `zero_grad`.


@dataclass(frozen=True)
class StepEnd:
    """How a step ended.

    Attributes:
        reached: The optimizers that the step called.
        with_gradients: The other optimizers that hold gradients now.
        ends_window: Whether the step was the last of its window, if the framework says so.
    """

    is_bad: bool
    raised: bool
    reached: Collection[Optimizer]
    with_gradients: Collection[Optimizer]
    ends_window: bool | None


class _Window:
    """The open accumulation window of one optimizer.

    Attributes:
        position: The number of steps in the window so far, good and bad.
        lost: The position of its latest bad step, or 0.
        goes_on: Whether the loop's behaviour, apart from any count of steps, shows that the window outlasted that step.
        is_whole: Whether `goes_on` was true after each bad step, so that `position` counts one window alone.
        is_told: Whether the framework said if the bad step ended the window.
        zeroes_first: Whether the user clears the gradients at the start of a window.
        accumulates: Whether a step has ever left its gradients for a later one.
        reuses_gradients: Whether the user zeroes the gradients in place.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.position = self.lost = 0
        self.goes_on = self.is_told = self.zeroes_first = self.accumulates = self.reuses_gradients = False
        self.is_whole = True
        self._lengths: Counter[int] = Counter()
        self._by_size: list[Tensor] = []
        self._watched: tuple[Tensor, Tensor, tuple[int, int]] | None = None
        self._last_update: tuple[Tensor, Tensor] | None = None

    @property
    def length(self) -> int:
        """The usual length of this optimizer's windows, or 0 before the first has ended."""
        return max(self._lengths, key=lambda length: (self._lengths[length], length), default=0)

    def _smallest_gradient(self) -> tuple[Tensor, Tensor] | None:
        if len(self._by_size) != sum(len(group["params"]) for group in self.optimizer.param_groups):
            self._by_size = sorted((p for p in parameters_of(self.optimizer) if not is_lazy(p)), key=Tensor.numel)
        return next(((p, p.grad) for p in self._by_size if p.grad is not None), None)

    def watch_gradients(self) -> None:
        found = self._smallest_gradient()
        self._watched = found and (*found, _versions(*found))

    def was_cleared(self) -> bool:
        """Whether the user has cleared the gradients, or used them, since `watch_gradients`."""
        if self._watched is None:
            return False
        parameter, gradient, versions = self._watched
        return parameter.grad is not gradient or _versions(parameter, gradient) != versions

    def restart(self) -> None:
        self.position, self.lost, self.is_whole, self._watched = 0, 0, True, None

    def close(self) -> bool:
        """End the window at an optimizer step. Returns whether it has lost a micro-batch."""
        before, since, length = self.lost, self.position + 1 - self.lost, self.length
        if self.is_whole:  # Bad windows count too, since the short ones are the likeliest to have no fault.
            self._lengths[before + since] += len(self._lengths) < 64 or before + since in self._lengths
        self.restart()
        self.reuses_gradients = self._last_update is not None and self._last_update[0].grad is self._last_update[1]
        self._last_update = self._smallest_gradient()
        if not before:
            return False
        if self.is_told:
            return True
        if max(before, since) <= length:
            return before + since <= length
        # Unless the bad step ended a window, the steps before it and after it cannot be two whole windows.
        return self.goes_on or (self.accumulates and before != since)

    def count_step(self) -> None:
        self.position += 1
        if not self.is_told and 0 < self.lost < self.length < self.position:  # The bad step ended a short window.
            self.position, self.lost = self.position - self.lost, 0

    def lose_step(self, end: StepEnd, did_backward: bool, clears_by_hand: bool) -> None:
        self.count_step()
        self._watched = None
        is_complete = did_backward and not end.raised
        was_cleared = is_complete and self.optimizer not in end.with_gradients
        self.is_told, self.goes_on = (
            end.ends_window is not None,
            (is_complete and not clears_by_hand) or self.zeroes_first,
        )
        self.is_whole &= self.goes_on
        if end.ends_window if self.is_told else was_cleared or self.position == self.length:
            self.restart()
        else:
            self.lost = self.position


def _versions(parameter: Tensor, gradient: Tensor) -> tuple[int, int]:
    return torch_compat.version_of(parameter), torch_compat.version_of(gradient)


class Accumulation:
    """Follows the windows of a run's optimizers.

    Args:
        clears_by_hand: Whether the step's code clears the gradients without `zero_grad`, which a bad step hides.

    Attributes:
        good_steps: The good steps, up to the latest, whose gradients are known to be waiting for an optimizer.
    """

    def __init__(self, parts: Parts, clears_by_hand: bool) -> None:
        self._parts, self._clears_by_hand = parts, clears_by_hand
        self._windows: dict[Optimizer, _Window] = {}
        self._between_steps: list[Undo] = []
        self._steps = 0
        self._did_backward = self._in_step = False
        self.good_steps = 0
        weakref.finalize(self, run_all, self._between_steps)

    def _all(self) -> list[_Window]:
        if list(self._windows) != self._parts.optimizers:
            self._windows = {o: self._windows.get(o) or _Window(o) for o in self._parts.optimizers}
        return list(self._windows.values())

    @property
    def is_open(self) -> bool:
        """Whether some optimizer is in the middle of a window."""
        return any(window.position for window in self._windows.values())

    @property
    def accumulates(self) -> bool:
        """Whether a good step has ever left its gradients for a later one."""
        return any(window.accumulates for window in self._windows.values())

    @property
    def reuses_gradients(self) -> bool:
        return any(window.reuses_gradients for window in self._windows.values())

    def begin_step(self, undo: list[Undo]) -> None:
        self._steps, self._did_backward, self._in_step = self._steps + 1, False, True
        self.look()
        if self._steps <= FIRST_STEPS and not self._between_steps and not all(w.length for w in self._all()):
            self._watch_zero_grad(undo)

    def look(self) -> None:
        """Restart each window whose gradients the user has cleared. The next backward pass would hide the clearing."""
        for window in self._all():
            if window.was_cleared():
                self._restart(window)

    def after_backward(self) -> None:
        self._did_backward = True
        for window in self._all():
            if window.position:
                window.watch_gradients()

    def close(self, optimizer: Optimizer) -> tuple[bool, bool]:
        """End the optimizer's window. Returns whether the window had several steps, and whether it lost a step."""
        self._all()
        window = self._windows.get(optimizer)
        return (False, False) if window is None else (window.position > 0, window.close())

    def end_step(self, end: StepEnd) -> None:
        self._in_step = False
        for window in self._all():
            if window.optimizer in end.reached:
                continue
            has_gradients = window.optimizer in end.with_gradients
            window.accumulates |= self._did_backward and has_gradients and not end.is_bad
            if end.is_bad:
                window.lose_step(end, self._did_backward, self._clears_by_hand)
            elif window.lost or (has_gradients and (self._did_backward or window.position)):
                window.count_step()
                window.watch_gradients()
            else:
                self._restart(window)
        is_waiting = self._did_backward and self.is_open and not (end.is_bad or end.reached)
        # Far beyond any window, the gradients are more likely being used and cleared in a way that cannot be seen.
        longest = max((window.length or _LONGEST_GUESS for window in self._windows.values()), default=0)
        is_plausible = all(window.position <= 2 * longest for window in self._windows.values())
        self.good_steps = self.good_steps + 1 if is_waiting and is_plausible else 0
        # A bad step leaves no gradients whose clearing could be seen, so until its window ends the call is watched.
        if not any(window.lost for window in self._windows.values()):
            self.release()
        elif not self._between_steps:
            self._watch_zero_grad(self._between_steps)

    def note_cleared_first(self) -> None:
        for window in self._all():
            window.zeroes_first = True

    def release(self) -> None:
        run_all(self._between_steps)

    def _restart(self, window: _Window) -> None:
        self.good_steps = 0 if window.position else self.good_steps
        window.restart()

    def _watch_zero_grad(self, undo: list[Undo]) -> None:
        note = weakref.WeakMethod(self._note_zero_grad)

        @torch_compat.skip_frame_in_compile
        def zero_grad(call: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
            if method := note():
                method(owner)
            return call(owner, *args, **kwargs)

        for kind in (Optimizer, nn.Module):
            hooks.intercept(undo, kind, "zero_grad", zero_grad)

    @torch_compat.never_compiled
    def _note_zero_grad(self, owner: Optimizer | nn.Module) -> None:
        cleared = set(map(id, parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()))
        for window in self._all():
            if not cleared.isdisjoint(map(id, parameters_of(window.optimizer))):
                window.zeroes_first |= self._in_step and not self._did_backward
                self._restart(window)
