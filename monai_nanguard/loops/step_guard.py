"""The guard for a plain loop whose step is a function or a block."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import torch

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Arguments
from monai_nanguard.errors import ArgumentTypeError, NanGuardError
from monai_nanguard.explain.replay import ReplayableStep
from monai_nanguard.guard.base import Guard, with_options
from monai_nanguard.guard.training_run import TrainingRun
from monai_nanguard.hooks import owned_by, owner
from monai_nanguard.incidents.process import when_dropped
from monai_nanguard.loops.first_use import note_guarded
from monai_nanguard.loops.listener import LoopListener
from monai_nanguard.loops.step_finder import StepFinder
from monai_nanguard.patching import Undo, run_all, undoing
from monai_nanguard.state.discovery import DiscoveredObjects, discover, discover_in_frame
from monai_nanguard.step.step import StepInfo
from monai_nanguard.tensors.nests import leaves, shallow_copy

P = ParamSpec("P")
T = TypeVar("T")

_PARTS = (torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler)
_MOST_FUNCTIONS = 16


@with_options
class StepGuard(Guard):
    """Guards one training step of a plain loop, `optimizer.step()` included: as a decorator, or as a `step` block.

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

    _run: tuple[TrainingRun, _Functions] | None = None
    _blocks: LoopListener | None = None

    def _begin(self) -> None:
        """Follow the loaders from now on, since a loop reads its first batch before its first step."""
        undo: list[Undo] = []
        self._state.loaders.install(undo, trains=True)
        self._state.loaders.is_alive = when_dropped(self, run_all, undo).peek

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts a run of its own."""
        return {**vars(self), "_run": None, "_blocks": None}

    @contextmanager
    def step(self, batch: Any = None) -> Iterator[None]:
        """Guard the lines of one step. After the block, `last_step_ok` says whether the step was kept.

        An exception that reports NaN ends the block, and the loop goes on. The block is never run again: a bad step is
        explained from the calls that it made to networks and loss modules.

        Args:
            batch: What the step trains on, so that an incident can name its files. If left out, it is the network's
                arguments.

        Example:
            >>> for batch in loader:
            ...     with guard.step(batch):
            ...         optimizer.zero_grad()
            ...         dice_loss(model(batch["image"]), batch["label"]).backward()
            ...         optimizer.step()
        """
        listener = self._blocks = self._blocks or LoopListener(StepFinder(self._state, is_unedited=False))
        finder = listener.finder
        if owner() is finder:
            raise NanGuardError("This guard is already in a step. A `with guard.step(batch):` block cannot be nested.")
        with undoing() as undo, owned_by(finder):
            listener.install(undo)
            listener.watch_zero_grad(undo)
            undo.append(finder.leave_block)
            finder.fetched(batch)
            listener.safely(finder.begin_if_hidden)
            error = None
            try:
                yield
            except BaseException as raised:
                error = raised
            try:
                listener.safely(lambda: finder.step or finder.begin_unseen_step())
                if not finder.end_step(error) and error is not None:
                    raise error
            finally:
                del error

    def __call__(self, function: Callable[P, T]) -> Callable[P, T | None]:
        if not callable(function):
            raise ArgumentTypeError(f"StepGuard wraps the function that does one step, got {type(function).__name__}.")

        @functools.wraps(function, updated=())  # A compiled function's attributes would tell torch to unwrap this.
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            return self._call(function, args, kwargs)

        return guarded

    @torch_compat.never_compiled
    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._run is None:
            note_guarded()
            functions = _Functions(_used_by_caller())
            self._run = TrainingRun(self._state, functions.search, is_plain_loop=True), functions
            when_dropped(self, self._run[0].recorder.close)
        (run, functions), data = self._run, _StepArguments(function, args, kwargs)
        if functions.add(function, (*args, *kwargs.values())) and run.context:
            run.context.is_outdated = True
        checked, output = self._state.options.checked, None
        step = StepInfo(data.batch, run.recorder.tally.steps + 1, ends_window=run.prepare().found.ends_window)
        with owned_by(self), run.step(step, ReplayableStep(lambda batch: checked(data.again(batch)))) as watch:
            output = function(*args, **kwargs)
            watch.observe(checked(output))
        if run.stop and not run.is_held:
            self._run = None
            run.close()
            raise run.stop
        return None if run.action else output


class _Functions:
    """What the functions that one guard wraps work with. A function that is defined anew in each step counts once."""

    def __init__(self, beside: DiscoveredObjects) -> None:
        self._nearby = DiscoveredObjects().look_beside(beside).nearby
        self._found: dict[Hashable, dict[frozenset[int], DiscoveredObjects]] = {}
        self._latest: dict[Hashable, tuple[Any, tuple[Any, ...]]] = {}
        self._current: functools.partial[Any] | None = None

    def add(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
        """Note a call. Returns whether it brings new networks or optimizers."""
        code, parts = _code_of(function), tuple(value for value in arguments if isinstance(value, _PARTS))
        self._current = functools.partial(function, *(value for value in arguments if not _is_data(value)))
        if self._latest.get(code) == (function, parts):
            return False
        self._latest[code] = function, parts
        return self._search_current()

    def _search_current(self) -> bool:
        assert self._current is not None
        found, code = discover(self._current, opaque=(Guard,)), _code_of(self._current)
        # Not a loss module, which may be made anew in each step.
        networks = (network for network in found.networks if next(network.parameters(), None) is not None)
        key = frozenset(map(id, (*networks, *found.optimizers)))
        known = self._found[code] = self._found.pop(code, {})
        is_new = key not in known and not any(
            key <= frozenset().union(*other) for other in self._found.values() if other
        )
        known.pop(key, None)
        known[key] = found
        if len(known) > 2:  # Two models may take turns; a third is the next fold.
            del known[next(iter(known))]
        if len(self._found) > _MOST_FUNCTIONS:
            del self._latest[oldest := next(iter(self._found))], self._found[oldest]
        return is_new

    def search(self) -> DiscoveredObjects:
        self._search_current()
        merged = DiscoveredObjects.merged(found for known in self._found.values() for found in known.values())
        return replace(merged, nearby=self._nearby)


def _used_by_caller() -> DiscoveredObjects:
    """What the loop around the step works with, such as a moving average of the network."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("monai_nanguard", "torch"):
        frame = frame.f_back
    return discover_in_frame(frame, opaque=(Guard,)) if frame else DiscoveredObjects()


def _code_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(inspect.unwrap(function), "__code__", type(function))


class _StepArguments:
    """A call's data as one batch: the only argument that can hold tensors, or a dictionary of them by name."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function, self._count = function, len(args)
        self._values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._keys = [key for key, value in self._values.items() if _is_data(value)]
        data = [shallow_copy(self._values[key]) for key in self._keys]
        self.batch: Any = data[0] if len(data) == 1 else tuple(data)
        if len(data) > 1:
            known = _parameter_names(function)
            names = [known[key] if isinstance(key, int) and key < len(known) else key for key in self._keys]
            if all(isinstance(name, str) for name in names):
                self.batch = Arguments(zip(names, data, strict=True))

    def again(self, batch: Any) -> Any:
        data = [batch] if len(self._keys) == 1 else batch.values() if isinstance(batch, dict) else batch
        values = {**self._values, **dict(zip(self._keys, data, strict=True))}
        args = [values.pop(index) for index in range(self._count)]
        return self._function(*args, **values)


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _is_data(value: Any) -> bool:
    """Whether an argument is more than a counter, a model or `self`."""
    is_names = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    return is_names or (next(leaves(value), None) is not None and not isinstance(value, float))
