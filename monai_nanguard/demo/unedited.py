"""The demo's training in a process of its own: a plain script under `nanguard run`."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from monai_nanguard.demo import training
from monai_nanguard.demo.cases import Cases
from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents.files import read_runs
from monai_nanguard.logs import logger

TITLE = "A plain script under nanguard run"
CHECKPOINT = "unedited.pt"
RECORDS = "unedited"
_SCRIPT = Path(__file__).with_name("plain_script.py")


@contextmanager
def started(cases: Cases, folder: Path) -> Iterator[Callable[[Callable[[], Any]], training.Result]]:
    """The script runs beside the other trainings. Yields a function that reports its steps and waits for its result."""
    command = [sys.executable, "-m", "monai_nanguard", "run", f"--output-dir={folder / RECORDS}", str(_SCRIPT)]
    arguments = [
        str(folder / CHECKPOINT),
        str(training.epochs()),
        *(case["image"] for case in cases.training + cases.validation),
    ]

    def finish(on_step: Callable[[], Any]) -> training.Result:
        steps = 0
        for line in process.stdout or ():
            if line.startswith(b"loss"):
                steps += 1
                on_step()
        code = process.wait()
        log.seek(0)
        logger.info(text := log.read().decode(errors="replace").strip())
        if code:
            raise NanGuardError(f"The demo's script ended with the code {code}:\n{text[-2000:]}")
        incidents = [incident for run in read_runs(folder / RECORDS) for incident in run.incidents]
        return training.scored(folder / CHECKPOINT, cases, steps - len(incidents), incidents)

    with (
        TemporaryFile() as log,
        subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            yield finish
        finally:
            process.kill()
