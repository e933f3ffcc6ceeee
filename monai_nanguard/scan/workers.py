"""Runs a job's cases in worker processes, and outlives any of them.

The standard pools lose all their work when one process dies, and cannot tell which task it had.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from monai_nanguard.errors import NanGuardError
from monai_nanguard.scan.result import Harvest

# Checks a case by its number. Workers get the job once, and after that only numbers.
Job = Callable[[int], Harvest]

# Forked workers start at once, take lambdas, and need no `__main__` guard. Only on Linux is forking safe.
FORKS = sys.platform == "linux"
# On Windows, `wait` takes at most 63 handles, and a worker has two.
MOST_WORKERS = 30 if sys.platform == "win32" else sys.maxsize


class Died(NamedTuple):
    """A case killed its worker even when it ran alone. `how` is a clause."""

    how: str


def usable_cores() -> int:
    """The cores that this process may use, which in a container or a batch job are fewer than the host's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def run_all(job: Job, numbers: Iterable[int], workers: int) -> Generator[tuple[int, Harvest | Died], None, None]:
    """Each case's number and outcome, as they finish. With no workers, the job runs in this process."""
    if not workers:
        for number in numbers:
            try:
                yield number, job(number)
            except MemoryError:
                yield number, Died("ran out of memory")
        return
    suspects = []
    with contextlib.closing(_run(job, numbers, workers)) as outcomes:
        for number, outcome in outcomes:
            if isinstance(outcome, Died):
                suspects.append(number)
            else:
                yield number, outcome
    # When many large volumes together exhaust the memory, the system kills a worker whose file is healthy.
    yield from _run(job, suspects, 1)


def _run(job: Job, numbers: Iterable[int], workers: int) -> Generator[tuple[int, Harvest | Died], None, None]:
    waiting = deque(numbers)
    alive: list[_Worker] = []
    try:
        while waiting or alive:
            while waiting and len(alive) < min(workers, MOST_WORKERS):
                alive.append(_Worker(job))
                alive[-1].give(waiting.popleft())
            ready = wait([handle for worker in alive for handle in worker.handles])
            for worker in [worker for worker in alive if any(handle in ready for handle in worker.handles)]:
                number, outcome = worker.number, worker.take()
                if outcome is None:
                    continue
                if waiting and not isinstance(outcome, Died):
                    worker.give(waiting.popleft())
                else:
                    alive.remove(worker)
                    worker.end()
                yield number, outcome
    finally:
        for worker in alive:
            worker.end()


class _Worker:
    """One process, with one case at a time, so that it is known which case it died of."""

    def __init__(self, job: Job) -> None:
        context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._started = False
        self.handles = (self._pipe, self._process.sentinel)
        self.number = -1

    def give(self, number: int) -> None:
        self.number = number
        with contextlib.suppress(OSError):  # It is dead, as `take` will find.
            self._pipe.send(number)

    def take(self) -> Harvest | Died | None:
        """Its next message. The first, `None`, only says that it has started."""
        try:
            outcome = self._pipe.recv()
        except (EOFError, OSError) as error:
            self._process.join()
            if not self._started:
                raise NanGuardError(
                    "The scan's workers cannot start. Put the script's work under `if __name__ == '__main__':`, "
                    "or pass workers=0."
                ) from error
            code = self._process.exitcode
            return Died(f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}")
        self._started = True
        if isinstance(outcome, NanGuardError):
            raise outcome
        return outcome

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(job: Job, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent deals with it.
    sys.stdout = sys.stderr  # What a transform prints is no result.
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # Also since a forked copy of its thread pool would hang.
    parent: Any = multiprocessing.parent_process()
    with contextlib.suppress(EOFError, OSError):
        pipe.send(None)
        while pipe in wait([pipe, parent.sentinel]):
            number = pipe.recv()
            try:
                outcome: object = job(number)
            except MemoryError:
                outcome = Died("ran out of memory")
            except NanGuardError as error:
                outcome = error
            pipe.send(outcome)
