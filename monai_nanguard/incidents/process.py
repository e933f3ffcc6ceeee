"""Which job this process belongs to, and the verdict with which the process ends."""

from __future__ import annotations

import atexit
import hashlib
import json
import logging
import multiprocessing
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents.files import OutputFolder, as_record, incident_from
from monai_nanguard.incidents.job import Job, read_job
from monai_nanguard.incidents.records import AffectedFile
from monai_nanguard.incidents.verdict import judge
from monai_nanguard.logs import logger

# The environment variable of `nanguard run`: the guard's `options`, the `job`'s id, and a `scratch` folder.
SETTINGS = "NANGUARD_RUN"
GUARDED, FOLDERS, RECORDS = "guarded", "folders", "records"  # What the command's processes leave in that folder.
LINES_AT_THE_END = 10
_SECONDS_FOR_OTHER_RANKS = 3.0

_folders: dict[Path, None] = {}
_endings: list[weakref.finalize] = []
_rank = {"own": 0, "process": 0}


def command_settings() -> dict[str, Any]:
    """What `nanguard run` has told its command, if this process runs under it."""
    return json.loads(os.environ.get(SETTINGS) or "{}")


def job_id() -> str:
    """A job is one `nanguard run`, or else one program with its `multiprocessing` children, or one notebook cell."""
    if given := command_settings().get("job"):
        return str(given)
    family = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:12]
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return f"{family}-{shell.execution_count}" if shell else family


class _InMemory(OutputFolder):
    """Keeps only what the verdict needs, for the guards that have no `output_dir`."""

    def __init__(self) -> None:
        self.job = Job()

    def append(self, kind: str, rank: int, record: Mapping[str, Any]) -> None:
        if kind == "runs":
            self.job.add_run_event(record)
        elif kind == "files":
            self.job.add_file(as_record(AffectedFile, record))
        elif kind != "history":
            self.job.add_incident(incident_from(record, kind))


_memory = _InMemory()


def store_for(folder: OutputFolder | None, rank: int) -> OutputFolder:
    """Where the verdict will find a record: in the guard's own folder if it has one."""
    if _rank["process"] != os.getpid():
        _rank["process"], _rank["own"], _memory.job = os.getpid(), 0, Job()
        if multiprocessing.parent_process():  # A forked child ends without `atexit`.
            Finalize(None, _end, exitpriority=50)
    _rank["own"] = max(rank, _rank["own"])
    scratch = command_settings().get("scratch")
    if folder is None:
        return OutputFolder(Path(scratch, RECORDS)) if scratch and os.path.isdir(scratch) else _memory
    if folder.path not in _folders:
        _folders[folder.path] = None
        with suppress(OSError), open(Path(scratch, FOLDERS) if scratch else os.devnull, "a") as file:
            file.write(json.dumps(str(folder.path)) + "\n")
    return folder


def when_dropped(owner: object, end: Callable[..., object], *arguments: Any) -> weakref.finalize:
    """Call `end` when the program drops `owner`, or else at the program's end and before the verdict."""
    if len(_endings) % 64 == 63:
        _endings[:] = [one for one in _endings if one.alive]
    _endings.append(weakref.finalize(owner, end, *arguments))
    return _endings[-1]


def leave_out_verdict() -> None:
    """Forget the records so far, so that they do not end standard error."""
    _folders.clear()
    _memory.job = Job()


@atexit.register
def _end() -> None:
    """Write the verdict to standard error, if anything happened. Under `nanguard run`, the command does that."""
    if _rank["process"] != os.getpid():
        return
    while _endings:
        _endings.pop()()
    _rank["process"] = 0
    if _rank["own"] or command_settings() or not logger.isEnabledFor(logging.WARNING):
        return
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
    with suppress(NanGuardError, OSError, ValueError):  # The folder, or standard error, may be gone.
        while True:
            jobs = [read_job(folder, job_id()) for folder in _folders if folder.is_dir()]
            if time.monotonic() > deadline or all(r.has_ended or not r.rank for j in jobs for r in j.runs.values()):
                break
            time.sleep(0.2)
        if (verdict := judge([*(job.as_seen_by(job_id()) for job in jobs), _memory.job])).has_news:
            sys.stdout.flush()
            sys.stderr.write(f"nanguard: {verdict.text(LINES_AT_THE_END)}\n")
