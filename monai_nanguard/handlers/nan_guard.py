"""The guards for ignite and MONAI engines."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ignite.engine import Engine
from ignite.handlers import TerminateOnNan
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard.errors import ArgumentTypeError, NanGuardError
from monai_nanguard.guard.base import Guard
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers.session import Session
from monai_nanguard.logs import logger

_Self = TypeVar("_Self", bound="NanGuard")


class _InstanceSignature:
    """Gives instances a signature, and leaves the class with that of its constructor."""

    def __get__(self, guard: NanGuard | None, kind: type) -> inspect.Signature | None:
        return None if guard is None else internals.announcing_signature(guard._added_as_handler)


class NanGuard(Guard, TerminateOnNan):
    """Skips, rolls back and explains the bad steps of an ignite or MONAI engine.

    Whatever the order of attachment, no handler of `ITERATION_COMPLETED` or a later event sees a non-finite output,
    weight or gradient. On an evaluator, a bad batch voids the validation. One guard may serve a trainer and its
    evaluators.

    Example:
        >>> guard = NanGuard().attach(trainer)
        >>> trainer.run()
        >>> print(*guard.incidents, sep="\\n")
    """

    logger = logger
    __signature__ = _InstanceSignature()

    def attach(self: _Self, engine: Engine) -> _Self:
        """Guard the engine, and return this handler. Attaching twice changes nothing."""
        if not isinstance(engine, Engine):
            raise ArgumentTypeError(
                f"{type(self).__name__} attaches to an ignite or MONAI engine, got {type(engine).__name__}. "
                "Use StepGuard for a plain loop, and monai_nanguard.lightning.NanGuardCallback for Lightning."
            )
        self._session(engine).handler = None
        return self

    def __call__(self, engine: Engine) -> None:
        """Lets the guard be added with `add_event_handler`. The work is done around each step, not here."""
        session = internals.interceptor_of(engine)
        if session is None or session.ledger is not self._ledger:  # Called from another handler.
            self._session(engine).judge_finished_step()

    def _added_as_handler(self, engine: Engine) -> None:
        self._session(engine, handler=self)

    def _session(self, engine: Engine, handler: NanGuard | None = None) -> Session:
        session: Session | None = internals.interceptor_of(engine)
        if session and session.ledger is self._ledger:
            return session
        if session and session.is_removed:
            session.release()
        elif session:
            raise NanGuardError(
                "This engine already has a guard. Keep one: NanGuard does all that SafeTerminateOnNan does."
            )
        return Session(engine, self._ledger, handler)


class SafeTerminateOnNan(NanGuard):
    """A drop-in for ignite's `TerminateOnNan` that stops before the bad update, and lets no handler see it.

    It is `NanGuard` with the policy `"stop"`, and its arguments mean the same.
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
        raise_on_stop: bool = False,
    ) -> None:
        super().__init__(
            network=network,
            optimizer=optimizer,
            scaler=scaler,
            policy="stop",
            explain=explain,
            output_dir=output_dir,
            save_batch=save_batch,
            output_transform=output_transform,
            raise_on_stop=raise_on_stop,
        )
