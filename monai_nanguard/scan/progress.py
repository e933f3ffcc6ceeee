"""Shows how far a scan is, on standard error: a bar in a terminal, and now and then a line in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from monai_nanguard.logs import logger
from monai_nanguard.scan.output import counted
from monai_nanguard.scan.ranks import rank

_SECONDS_BETWEEN_FRAMES = 0.1
_SECONDS_BETWEEN_LINES = 30.0


@contextmanager
def progress(total: int) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the numbers of cases done and of errors found."""
    in_terminal = sys.stderr is not None and sys.stderr.isatty() and not rank()
    # It has no thread of its own to redraw it, since a worker must not be forked while that holds a lock.
    bar = Progress(
        *(TextColumn("Scanning"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)
    last = time.monotonic() - _SECONDS_BETWEEN_FRAMES

    def update(done: int, errors: int) -> None:
        nonlocal last
        if time.monotonic() - last < (_SECONDS_BETWEEN_FRAMES if in_terminal else _SECONDS_BETWEEN_LINES):
            return
        last = time.monotonic()
        if in_terminal:
            bar.update(task, completed=done, description=counted(errors, "error"), refresh=True)
        elif not rank():
            logger.info(f"Scanned {done:,} of {total:,} cases: {counted(errors, 'error')} so far.")

    if in_terminal:
        with bar:
            yield update
    else:
        yield update
