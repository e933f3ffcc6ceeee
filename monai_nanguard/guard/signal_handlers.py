"""Keeps a program's own signal handlers, which often save a checkpoint, from seeing the state of a bad step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class SignalHandlers:
    """Wraps the program's signal handlers from the start of a step until the guard has acted on the step.

    Each signal reaches its handler once. A signal that has no handler of the program's is left alone.

    Attributes:
        waits: Whether the guard is at work on the state, so that a handler is called only at `remove`.
    """

    def __init__(self) -> None:
        self.waits = False
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._waiting: list[tuple[Callable[..., Any], int, Any]] = []
        self._wrappers: dict[int, Callable[..., Any]] = {}

    def install(self, make_finite: Callable[[], None]) -> None:
        """Wrap the program's handlers. Unless `waits` is set, a signal calls `make_finite` and then its handler."""
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                self._handlers[number], self._wrappers[number] = handler, self._in_front_of(handler, make_finite)
                signal.signal(number, self._wrappers[number])

    def _in_front_of(self, handler: Callable[..., Any], make_finite: Callable[[], None]) -> Callable[..., Any]:
        def handle(number: int, frame: Any) -> Any:
            if self.waits:
                return self._waiting.append((handler, number, frame))
            if self._handlers:
                with suppress(RuntimeError):  # The device may be lost, and the handler must run all the same.
                    make_finite()
            return handler(number, frame)

        return handle

    def remove(self) -> None:
        """Restore the program's handlers, and deliver the signals that have waited."""
        self.waits = False
        while self._handlers:
            number, handler = self._handlers.popitem()
            if signal.getsignal(number) is self._wrappers.pop(number):
                signal.signal(number, handler)
        while self._waiting:
            handler, number, frame = self._waiting.pop(0)
            handler(number, frame)
