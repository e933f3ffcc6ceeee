"""What a guard remembers, logs and writes."""

from __future__ import annotations

import logging
import math
import os
import secrets
import time
from dataclasses import dataclass, field
from datetime import datetime, timezone

from monai_nanguard.explain.patterns import Groups, headline, heavy_loss, summary
from monai_nanguard.guard.options import Options
from monai_nanguard.guard.policy import Counters
from monai_nanguard.guard.ranks import own_rank
from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.records import Incident, Point, Tally
from monai_nanguard.logs import logger

_INCIDENTS_KEPT = 1000
_LOGGED_IN_FULL = 3
_NOVEL_LOGGED = 10
_POINTS_PER_LINE = 1000
_SECONDS_PER_LINE = 60


@dataclass
class Ledger:
    """The state behind a guard's public attributes. It outlives runs.

    Attributes:
        resumed: Whether the counters come from `load_state_dict`, so that the next run keeps them.
    """

    options: Options
    folder: OutputFolder | None
    incidents: list[Incident] = field(default_factory=list)
    incident_count: int = 0
    last_step_ok: bool = True
    stopped: bool = False
    counters: Counters = field(default_factory=Counters)
    resumed: bool = False
    saved_batches: int = 0


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


class Journal:
    """The record of one run, in bounded memory."""

    def __init__(self, folder: OutputFolder | None) -> None:
        self.id = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"
        self.tally = Tally()
        self.folder = folder
        self._rank, self._process = own_rank(), os.getpid()
        self._groups = Groups()
        self._causes: set[object] = set()
        self._count = 0
        self._points: list[Point] = []
        self._written = time.monotonic()
        self._closed = False

    def add_point(self, iteration: int, *values: float | None) -> None:
        if self.folder and self._rank == 0:
            short = (float(f"{v:.5g}") if v is not None and math.isfinite(v) else None for v in values)
            self._points.append(Point(iteration, *short))
            if len(self._points) >= _POINTS_PER_LINE or time.monotonic() - self._written > _SECONDS_PER_LINE:
                self._write_history()

    def record(self, incident: Incident, ledger: Ledger, log: bool = True) -> None:
        """Keep an incident in `ledger`, which for a nested evaluator may be another guard's.

        `log` is false for the stop that follows a void validation, which has been logged and counted.
        """
        ledger.incident_count += 1
        if len(ledger.incidents) < _INCIDENTS_KEPT:
            ledger.incidents.append(incident)
        if log:
            self._groups.add(incident)
            self._log(incident)
        if folder := ledger.folder or self.folder:
            folder.add_incident(incident, self._rank)
        self._write_history()

    def _log(self, incident: Incident) -> None:
        self._count += 1
        if self._rank not in (0, incident.rank):
            return
        kind = (incident.cause, incident.origin, incident.action)
        novel = kind not in self._causes and len(self._causes) < _NOVEL_LOGGED
        if novel:
            self._causes.add(kind)
        if novel or self._count <= _LOGGED_IN_FULL or "outcome" in incident.evidence:
            logger.warning(str(incident))
        elif self._count == _LOGGED_IN_FULL + 1 or str(self._count).rstrip("0") == "1":
            logger.warning(
                f"Iteration {incident.iteration}: incident {self._count:,} ({incident.cause}). So far "
                f"{headline(self.tally)} Repeats are logged at every power of ten."
            )

    def _write_history(self) -> None:
        if self.folder and self._rank == 0:
            self.folder.add_history(self.id, self._points, self.tally)
        self._points, self._written = [], time.monotonic()

    def close(self) -> None:
        """Write what is left, and log the summary."""
        if self._closed or os.getpid() != self._process:  # A forked worker may collect its copy of a guard.
            return
        self._closed = True
        tally = self.tally
        if not tally.steps:
            return
        self._write_history()
        # One incident that stopped the run has said it all.
        if self._rank == 0 and (self._count or tally.overflows) and not (tally.stop_reason and self._count == 1):
            warning = heavy_loss(tally)
            text = "\n  ".join(filter(None, (f"Summary: {summary(tally, self._groups)}", warning)))
            logger.log(logging.WARNING if warning else logging.INFO, text)
