"""The guards for ignite and MONAI engines."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from ignite.engine import Engine
from ignite.handlers import TerminateOnNan
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard.errors import ArgumentError, ArgumentTypeError, NanGuardError
from monai_nanguard.guard.base import Guard, with_options
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers.guarded_engine import GuardedEngine
from monai_nanguard.handlers.roles import ROLES
from monai_nanguard.incidents.records import Incident
from monai_nanguard.logs import logger

_Self = TypeVar("_Self", bound="NanGuard")


class _InstanceSignature:
    """Gives instances a signature, and leaves the class with that of its constructor."""

    def __get__(self, guard: NanGuard | None, kind: type) -> inspect.Signature | None:
        return None if guard is None else internals.announcing_signature(guard._added_as_handler)


@with_options
class NanGuard(Guard, TerminateOnNan):
    """Skips, rolls back and explains the bad steps of an ignite or MONAI engine.

    Whatever the order of attachment, no handler of `ITERATION_COMPLETED` or a later event sees a non-finite output,
    weight or gradient. On an evaluator, a bad prediction reaches no metric and no writer: see `bad_cases`. One guard
    may serve a trainer and its evaluators.

    Example:
        >>> guard = NanGuard().attach(trainer)
        >>> trainer.run()
        >>> print(*guard.incidents, sep="\\n")
    """

    logger = logger
    __signature__ = _InstanceSignature()

    def attach(self: _Self, engine: Engine, role: str | None = None) -> _Self:
        """Guard the engine, and return this handler. Attaching twice changes nothing.

        Args:
            engine: An ignite or MONAI engine.
            role: `"trainer"`, `"evaluator"` or `"inference"`, for when the guard would guess wrong. By default an
                engine whose step reaches an optimizer is a trainer, and one that runs outside a trainer, with a MONAI
                writer and no metrics, is an inference.
        """
        if role is not None and role not in ROLES:
            raise ArgumentError(f"role must be one of {ROLES} or None, got {role!r}.")
        if not isinstance(engine, Engine):
            raise ArgumentTypeError(
                f"{type(self).__name__} attaches to an ignite or MONAI engine, got {type(engine).__name__}. "
                "Use StepGuard for a plain loop, and monai_nanguard.lightning.NanGuardCallback for Lightning."
            )
        guarded = self._guarded(engine)
        guarded.handler, guarded.role = None, role or guarded.role
        return self

    def __call__(self, engine: Engine) -> None:
        """Lets the guard be added with `add_event_handler`. The work is done around each step, not here."""
        guarded = internals.interceptor_of(engine)
        if guarded is None or guarded.guard is not self._state:  # Called from another handler.
            self._guarded(engine).judge_finished_step()

    def _added_as_handler(self, engine: Engine) -> None:
        self._guarded(engine, handler=self)

    def _guarded(self, engine: Engine, handler: NanGuard | None = None) -> GuardedEngine:
        guarded: GuardedEngine | None = internals.interceptor_of(engine)
        if guarded and guarded.guard is self._state:
            return guarded
        if guarded and guarded.is_removed:
            guarded.release()
        elif guarded:
            raise NanGuardError(
                "This engine already has a guard. Keep one: NanGuard does all that SafeTerminateOnNan does."
            )
        return GuardedEngine(engine, self._state, handler)


class SafeTerminateOnNan(NanGuard):
    """A drop-in for ignite's `TerminateOnNan` that stops before the bad update, and lets no handler see it.

    It is `NanGuard` with the policy `"stop"`. As ignite's handler does, it checks every loss of an output dictionary,
    such as `d_loss` beside `loss`. It only warns of faults whose numbers are finite.

    Args:
        output_transform: Picks what to check from the step's output.
        network: One or several. If left out, they are found when the run starts, as are the next two.
        optimizer: One or several.
        scaler: One or several `GradScaler`s.
        explain: Replays the bad step to find its cause. The step function then runs again.
        output_dir: Where the incident, the curves and `last_good.pt` are written. Without it, nothing is.
        save_batch: Keeps the bad batch in `output_dir`. It is patient data.
        raise_on_stop: Raises `TrainingStopped` once the stopped run has ended. By default the engine returns.
        name_key: The batch's key that names its samples, where the usual ones do not.
        on_incident: Called with each incident and alert. An error in it never ends the run.

    Example:
        >>> trainer.add_event_handler(Events.ITERATION_COMPLETED, SafeTerminateOnNan())
    """

    def __init__(
        self,
        output_transform: Callable[[Any], Any] | None = None,
        *,
        network: nn.Module | Iterable[nn.Module] | None = None,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        scaler: GradScaler | Iterable[GradScaler] | None = None,
        explain: bool = True,
        output_dir: str | os.PathLike[str] | None = None,
        save_batch: bool = False,
        raise_on_stop: bool | None = None,
        name_key: Hashable = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__(
            network=network,
            optimizer=optimizer,
            scaler=scaler,
            policy="stop",
            finite_faults="warn",
            explain=explain,
            output_dir=output_dir,
            save_batch=save_batch,
            output_transform=output_transform,
            raise_on_stop=raise_on_stop,
            name_key=name_key,
            on_incident=on_incident,
        )
        self._state.options.every_loss = True
