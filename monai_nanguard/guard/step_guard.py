"""The guard for plain training loops."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from monai_nanguard.errors import ArgumentTypeError
from monai_nanguard.guard.base import Guard
from monai_nanguard.guard.discovery import Found, discover
from monai_nanguard.guard.step import Step, shallow_copy
from monai_nanguard.guard.training import Training
from monai_nanguard.tensors.nests import leaves

P = ParamSpec("P")
T = TypeVar("T")

_PARTS = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)


class StepGuard(Guard):
    """Guards a function that does one training step, `optimizer.step()` included. It takes `NanGuard`'s options.

    The guarded function returns `None` for a bad step, so that loggers and schedulers can wait, and raises
    `TrainingStopped` at a stop. A call after that starts a new run. A plain loop has no end that the guard could see,
    so the summary is logged at a stop, or when the guard is deleted or the program ends.

    Example:
        >>> @StepGuard(network=model, optimizer=optimizer)
        ... def step(image, label):
        ...     optimizer.zero_grad()
        ...     loss = dice_loss(model(image), label)
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.item()
    """

    _run: tuple[Training, _Calls] | None = None

    def __call__(self, function: Callable[P, T]) -> Callable[P, T | None]:
        if not callable(function):
            raise ArgumentTypeError(f"StepGuard wraps the function that does one step, got {type(function).__name__}.")

        @functools.wraps(function, updated=())  # A compiled function's attributes would tell torch to unwrap this.
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            return self._step(function, args, kwargs)

        return guarded

    @torch.compiler.disable
    def _step(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._run is None:
            calls = _Calls()
            self._run = Training(self._ledger, calls.search, shields_handlers=False), calls
            weakref.finalize(self, self._run[0].journal.close)
        (training, calls), data = self._run, _Arguments(args, kwargs)
        if calls.add(function, (*args, *kwargs.values())):
            training.look_again()
        step = Step(
            call=lambda: function(*args, **kwargs),
            again=lambda batch: data.call(function, batch),
            batch=data.batch,
            iteration=training.journal.tally.steps + 1,
        )
        outcome = training.step(step)
        if training.stop:
            self._run = None
            training.close()
            raise training.stop
        return outcome.output


class _Calls:
    """The functions that one guard wraps, and the networks and optimizers that they were lately called with."""

    def __init__(self) -> None:
        self._calls: dict[Callable[..., Any], dict[tuple[int, ...], tuple[Any, ...]]] = {}

    def add(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
        """Note a call. Returns whether it brings something new."""
        objects = tuple(value for value in arguments if not _is_data(value))
        known = self._calls.setdefault(function, {})
        key = tuple(id(value) for value in objects if isinstance(value, _PARTS))
        if key in known:
            return False
        if len(known) > 1:  # Two models may take turns; a third is the next fold.
            del known[next(iter(known))]
        known[key] = objects
        return True

    def search(self) -> Found:
        calls = (functools.partial(f, *objects) for f, known in self._calls.items() for objects in known.values())
        return discover(list(calls), opaque=(Guard,))


class _Arguments:
    """A call's data as one batch: the only argument that can hold tensors, or a tuple or dictionary of them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._count = len(args)
        self._values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._keys = [key for key, value in self._values.items() if _is_data(value)]
        data = [shallow_copy(self._values[key]) for key in self._keys]
        self._named = len(data) > 1 and all(isinstance(key, str) for key in self._keys)
        self.batch = (
            dict(zip(self._keys, data, strict=True)) if self._named else data[0] if len(data) == 1 else tuple(data)
        )

    def call(self, function: Callable[..., Any], batch: Any) -> Any:
        data = batch.values() if self._named else [batch] if len(self._keys) == 1 else batch
        values = {**self._values, **dict(zip(self._keys, data, strict=True))}
        args = [values.pop(index) for index in range(self._count)]
        return function(*args, **values)


def _is_data(value: Any) -> bool:
    """Whether an argument is more than a counter, a model or `self`."""
    is_names = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    return is_names or (next(leaves(value), None) is not None and not isinstance(value, float))
