"""`nanguard run`: starts a command so that every Python process in it guards what it trains."""

from __future__ import annotations

import inspect
import json
import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from monai_nanguard.cli.child import end_by, run_child
from monai_nanguard.errors import ArgumentError, NanGuardError
from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.job import COMMAND, read_job
from monai_nanguard.incidents.process import (
    FOLDERS,
    GUARDED,
    LINES_AT_THE_END,
    RECORDS,
    SETTINGS,
    command_settings,
    leave_out_verdict,
)
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.incidents.verdict import judge
from monai_nanguard.logs import printable

NOT_TRUSTED = 3
_SIGNALS = {number.value: number.name for number in signal.Signals}
_HOOK = Path(__file__).parents[1] / "loops" / "startup"
_NEED_CODE = ("network", "optimizer", "scaler", "also_restore", "output_transform", "on_incident")
_WORDS = {"True": True, "False": False, "None": None}
_NEVER_GUARDED = (
    "nanguard: The command ended without having been guarded: no Python process in it called a torch network on the "
    "thread that imported torch. It must use a Python that has monai-nanguard, without -E, -I or -S, and keep "
    "PYTHONPATH.\n"
)


def run_command(words: Sequence[str], output_dir: Path, settings: Sequence[str]) -> int:
    """Run the command, and end standard error with the verdict. Returns the exit code, unless a signal ended it."""
    command, options = _command(words), _options(settings, output_dir)
    with tempfile.TemporaryDirectory(prefix="nanguard-", ignore_cleanup_errors=True) as scratch:
        job = command_settings().get("job") or secrets.token_hex(6)
        folder = OutputFolder(options["output_dir"] or Path(scratch, RECORDS))
        environment = {
            **os.environ,
            SETTINGS: json.dumps({"options": options, "job": job, "scratch": scratch}),
            "PYTHONPATH": os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH")))),
        }
        recorder = Recorder(folder, 0)
        recorder.start("The command", COMMAND, shared_job=job)
        try:
            code = run_child(command, environment)
        except OSError as error:
            recorder.note_death(error)
            recorder.end()
            raise ArgumentError(f"Cannot start {words[0]}: {error.strerror}.") from None
        if code:
            recorder.note_error(f"exit code {code}" if code > 0 else f"the signal {_SIGNALS.get(-code, -code)}")
        recorder.end()
        leave_out_verdict()
        is_trusted = _tell_verdict(Path(scratch), folder.path, job)
    if code < 0:
        end_by(-code)
    return 128 - code if code < 0 else code or (0 if is_trusted else NOT_TRUSTED)


def _tell_verdict(scratch: Path, own_folder: Path, job: str) -> bool:
    """The command's guards may have had folders of their own, or none."""
    listed = (scratch / FOLDERS).read_text().splitlines() if (scratch / FOLDERS).exists() else []
    folders = dict.fromkeys(
        path.resolve() for path in (own_folder, scratch / RECORDS, *map(Path, map(json.loads, listed)))
    )
    try:
        jobs = [read_job(folder, job).as_seen_by(job) for folder in folders if folder.is_dir()]
    except NanGuardError as error:
        print(f"nanguard: There is no verdict. {printable(str(error))}", file=sys.stderr)
        return False
    verdict = judge(jobs)
    with suppress(OSError):  # The terminal may be gone.
        if not (scratch / GUARDED).exists():
            sys.stderr.write(_NEVER_GUARDED)
        if verdict.has_news:
            sys.stderr.write(f"nanguard: {verdict.text(LINES_AT_THE_END)}\n")
        sys.stderr.flush()
    return verdict.trusted


def _command(words: Sequence[str]) -> list[str]:
    if not words:
        raise ArgumentError("Name a script or a command: nanguard run train.py, or nanguard run -- torchrun train.py")
    first, *rest = words
    # The environment of `nanguard` comes second, for when it has not been activated.
    program = (
        None if first.endswith(".py") else shutil.which(first) or shutil.which(first, path=Path(sys.executable).parent)
    )
    if program:
        return [program, *rest]
    if not os.path.isfile(first):
        raise ArgumentError(f"There is no {'script' if first.endswith('.py') else 'script or command'} {first!r}.")
    if first.endswith((".sh", ".ipynb")):
        fix = (
            f"nanguard run -- bash {first}"
            if first.endswith(".sh")
            else "monai_nanguard.guard_training() in its first cell"
        )
        raise ArgumentError(f"{first} is no Python script and cannot be started by itself. Use {fix}")
    return [sys.executable, first, *rest]


def _options(settings: Sequence[str], output_dir: Path) -> dict[str, Any]:
    options: dict[str, Any] = {"output_dir": str(output_dir)}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ArgumentError(f"--set takes OPTION=VALUE, such as policy=skip, got {setting!r}.")
        try:
            options[name.replace("-", "_")] = json.loads(text)
        except ValueError:
            options[name.replace("-", "_")] = _WORDS.get(text, text)
    if settings:
        _check(options)
    if options["output_dir"] is not None:  # The command may change its folder.
        options["output_dir"] = folder = os.path.abspath(os.path.expanduser(options["output_dir"]))
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise ArgumentError(f"{folder} is a file. Choose another folder with --output-dir.")
    return options


def _check(options: dict[str, Any]) -> None:
    from monai_nanguard.guard.base import Guard  # Here, since they import torch.
    from monai_nanguard.loops.unedited import filling_for, guard_training

    known = [name for name in inspect.signature(guard_training).parameters if name not in _NEED_CODE]
    for name in options:
        if name in _NEED_CODE:
            raise ArgumentError(f"{name} takes an object, so pass it in the script: guard_training({name}=...).")
        if name not in known:
            close = get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise ArgumentError(f"--set knows no option {name!r}. {hint}")
    Guard(**{name: value for name, value in options.items() if name != "fill"})
    filling_for(options.get("fill"))
