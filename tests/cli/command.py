"""Runs the `nanguard` command."""

import subprocess
import sys
from typing import NamedTuple

import pytest

from monai_nanguard.cli import main

COMMAND = [sys.executable, "-m", "monai_nanguard"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def in_new_process(*arguments, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def runner(monkeypatch, capsys):
    """The same entry point in the test's own process, which has already paid for its imports."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["nanguard", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            main()
        return Outcome(leaving.value.code or 0, *capsys.readouterr())

    return run
