"""Runs a command as a child that gets each signal once, whether it was sent to this process or to the whole job."""

from __future__ import annotations

import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SECONDS_TO_REACH_ALL = 0.3
_SET_PARENT_DEATH_SIGNAL = 1


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Wait for the command, and return its exit code, or minus the signal that ended it.

    A terminal or a scheduler may signal every process of the job, and the command must then not get the signal again.
    So an idle witness stands beside the command: a signal that ends the witness has reached the command too.
    """
    if os.name != "posix":
        signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the command too.
        return subprocess.run(command, env=environment).returncode
    events: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    numbers = [number for name in _PASSED_ON if signal.getsignal(number := getattr(signal, name)) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: events.put(number)) for number in numbers}
    witness = _start_witness(command)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_end_with_parent)
        threading.Thread(target=_tell_of_end, args=(child, events), daemon=True).start()
        while (number := _next(events)) is not None:
            with suppress(subprocess.TimeoutExpired):
                witness.wait(_SECONDS_TO_REACH_ALL)
            if witness.returncode != -number:
                child.send_signal(number)
            if witness.returncode is not None:
                witness.communicate()
                witness = _start_witness(command)
        return child.returncode
    finally:
        witness.communicate()
        for number, handler in before.items():
            signal.signal(number, handler)


def _tell_of_end(child: subprocess.Popen[bytes], events: queue.SimpleQueue[int | None]) -> None:
    child.wait()
    events.put(None)


def _next(events: queue.SimpleQueue[int | None]) -> int | None:
    while True:
        with suppress(queue.Empty):  # Another thread may have taken the signal, which wakes nobody.
            return events.get(timeout=0.5)


def _start_witness(command: Sequence[str]) -> subprocess.Popen[bytes]:
    """It carries the command's words as unused arguments, so that `pkill -f` finds it with the command."""
    return subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; read line", *command], stdin=subprocess.PIPE)


def _end_with_parent() -> None:
    """SIGKILL cannot be passed on, so Linux is asked to do that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def end_by(number: int) -> None:
    """End this process by the signal that ended the command, so that a shell or a scheduler sees the same."""
    with suppress(OSError, ValueError, ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
