"""`nanguard run`: starts a command so that every Python process in it guards what it trains."""

from __future__ import annotations

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from monai_nanguard.errors import ArgumentError

_SETTINGS = "NANGUARD_RUN"  # loops/first_use.py reads it.
_HOOK = Path(__file__).parents[1] / "loops" / "startup"
_NEED_CODE = ("network", "optimizer", "scaler", "also_restore", "output_transform", "on_incident")
_WORDS = {"True": True, "False": False, "None": None}
_NEVER_GUARDED = (
    "nanguard: The command ended without having been guarded: no Python process in it called a torch network on the "
    "thread that imported torch. It must use a Python that has monai-nanguard, without -E, -I or -S, and keep "
    "PYTHONPATH.\n"
)


def run_command(words: Sequence[str], output_dir: Path, settings: Sequence[str]) -> int:
    """Become the command, so that it has this process's id, signals and exit code. On Windows, wait for it."""
    command = _command(words)
    options = _options(settings, output_dir)
    folder = Path(tempfile.mkdtemp(prefix="nanguard-"))
    environment = {
        **os.environ,
        _SETTINGS: json.dumps({"options": options, "marker": str(folder / "guarded")}),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_HOOK), os.environ.get("PYTHONPATH")))),
    }
    if os.name != "posix":
        signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the command too.
        code = subprocess.run(command, env=environment).returncode
        _report(folder)
        return code
    _report_when_it_ends(folder)
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, which the command would inherit.
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        (folder / "guarded").touch()
        raise ArgumentError(f"Cannot start {words[0]}: {error.strerror}.") from None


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


def _report(folder: Path) -> None:
    if not (folder / "guarded").exists():
        os.write(2, _NEVER_GUARDED.encode())
    shutil.rmtree(folder, ignore_errors=True)


def _report_when_it_ends(folder: Path) -> None:
    """Leave a process that sleeps until the command's end closes a pipe. It is no child of the command."""
    read_end, write_end = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.set_inheritable(write_end, True)
        return
    try:
        if os.fork() == 0:
            for name in ("SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
            for descriptor in (write_end, 0, 1):
                os.close(descriptor)
            os.read(read_end, 1)
            _report(folder)
    finally:
        os._exit(0)
