"""Counts, logs and stores what happened to each damaged or filled file."""

from __future__ import annotations

from dataclasses import replace

from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.process import job_id, store_for
from monai_nanguard.incidents.records import AffectedFile
from monai_nanguard.logs import logger, printable

_MOST_FILES = 100_000
_MOST_LOGGED = 20


class FileLog:
    """A guard's affected files, over all its runs.

    A file's line is written when its count doubles, and at the end. So the folder stays small over many epochs, and a
    job that is killed has still listed every file.
    """

    def __init__(self, folder: OutputFolder | None) -> None:
        self._folder = folder
        self._counts: dict[AffectedFile, list[int]] = {}  # How often it happened, and how much of that is written.
        self._logged = 0

    def add(self, file: AffectedFile, rank: int) -> int:
        """Count one more time that this happened to the file, and return the count."""
        if file not in self._counts and len(self._counts) >= _MOST_FILES:
            return 1
        counts = self._counts.setdefault(file, [0, 0])
        counts[0] += 1
        if counts[0] >= 2 * counts[1]:
            self._write(file, rank)
        if counts[0] == 1 and file.reason and not file.is_told and (file.action == "replaced" or file.fault == "blank"):
            self._logged += 1
            if self._logged <= _MOST_LOGGED:
                last = " Further files are only recorded." * (self._logged == _MOST_LOGGED)
                outcome = "another sample takes its place" if file.action == "replaced" else "it is used as it is"
                logger.warning(printable(f"{file.reason.rstrip('.')}. In {file.use}, {outcome}.{last}"))
        return counts[0]

    def flush(self, rank: int) -> None:
        for file, (count, written) in self._counts.items():
            if count > written:
                self._write(file, rank)

    def write(self, file: AffectedFile, rank: int) -> None:
        store_for(self._folder, rank).add_file(file, rank, job_id())

    def _write(self, file: AffectedFile, rank: int) -> None:
        counts = self._counts[file]
        self.write(replace(file, times=counts[0] - counts[1]), rank)
        counts[1] = counts[0]
