"""What a guard remembers, logs and writes."""

from __future__ import annotations

import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone

from monai_nanguard.incidents.file_log import FileLog
from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.records import Incident, Point, Tally, some
from monai_nanguard.incidents.summary import (
    Groups,
    StepsToStop,
    count_traits,
    has_overflow_pattern,
    headline,
    heavy_loss,
    summary,
)
from monai_nanguard.logs import logger, printable

_INCIDENTS_KEPT = 1000
_LOGGED_IN_FULL = 3
_NOVEL_LOGGED = 10
_CASES_LOGGED = 100
_POINTS_PER_LINE = 1000
_SECONDS_PER_LINE = 60


@dataclass
class IncidentLog:
    """A guard's incidents and alerts, over all its runs.

    Attributes:
        counts: How many there were of each action, and how many `"repaired"` steps were `"partly_undone"`.
        saved_batches: How many batches have been saved in the folder.
        saved_states: The cause and origin of each incident whose state has been saved there.
    """

    folder: OutputFolder | None = None
    on_incident: Callable[[Incident], object] | None = None
    incidents: list[Incident] = field(default_factory=list)
    alerts: list[Incident] = field(default_factory=list)
    incident_count: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    saved_batches: int = 0
    saved_states: set[object] = field(default_factory=set)
    _callback_failed: bool = False

    def __post_init__(self) -> None:
        self.files = FileLog(self.folder)

    def add(self, incident: Incident) -> None:
        kept = self.alerts if incident.action == "warned" else self.incidents
        self.incident_count += kept is self.incidents
        self.counts[incident.action] = self.counts.get(incident.action, 0) + 1
        if len(kept) < _INCIDENTS_KEPT:
            kept.append(incident)

    def notify(self, incident: Incident) -> None:
        try:
            if self.on_incident is not None:
                self.on_incident(incident)
        except Exception:
            if not self._callback_failed:
                logger.warning("on_incident raised. Training goes on, and this is logged only once.", exc_info=True)
            self._callback_failed = True


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


class Recorder:
    """The record of one run, in bounded memory. Anything may read `tally`, and only this class writes it."""

    def __init__(self, folder: OutputFolder | None, rank: int) -> None:
        self.id = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}"
        self.tally = Tally()
        self.folder = folder
        self._rank, self._process = rank, os.getpid()
        self._groups = Groups()
        self._steps_to_stop = StepsToStop()
        self._causes: set[object] = set()
        self._count = 0
        self._iteration = 0
        self._cases_and_alerts = 0
        self._points: list[Point] = []
        self._written = time.monotonic()
        self._closed = False

    def count(self, **amounts: int) -> None:
        """Add to the counts of `Tally` that have these names."""
        for name, amount in amounts.items():
            setattr(self.tally, name, getattr(self.tally, name) + amount)

    def count_traits(self, outcome: str, traits: Iterable[str]) -> None:
        """Count what sets a measured batch apart, under the outcome of its step."""
        count_traits(self.tally, outcome, traits)

    def note_stop(self, reason: str) -> None:
        self.tally.stop_reason = reason

    def note_error(self, text: str | None) -> None:
        """Keep the exception that ends the run, in a few words. `None` says that the run has gone on after all."""
        self.tally.died_of = text

    def add_point(self, iteration: int, *values: float | None) -> None:
        self._iteration = iteration
        if self.folder and self._rank == 0:
            short = (float(f"{v:.5g}") if v is not None and math.isfinite(v) else None for v in values)
            self._points.append(Point(iteration, *short))
            if len(self._points) >= _POINTS_PER_LINE or time.monotonic() - self._written > _SECONDS_PER_LINE:
                self._write_history()

    def record(self, incident: Incident, log: IncidentLog, is_news: bool = True) -> None:
        """Keep an incident or an alert in `log`, which for a nested evaluator may be another guard's.

        `is_news` is false for the stop that follows a void validation, which has been logged and counted.
        """
        if incident.kind in ("voided", "excluded") and self._iteration:  # Its own iteration is the evaluator's.
            incident.evidence.setdefault("training_iteration", self._iteration)
        log.add(incident)
        self.tally.alerts += incident.action == "warned"
        if is_news:
            self._groups.add(incident)
            self._steps_to_stop.add(incident)
            (self._log if incident.kind in ("step", "voided") else self._log_case_or_alert)(incident)
        if folder := log.folder or self.folder:
            folder.add_incident(incident, self._rank)
        self._write_history()
        log.notify(incident)

    def for_stop(self, incident: Incident) -> Incident:
        """The incident with which the run stops, under the cause that dominated the bad steps that led to it."""
        return self._steps_to_stop.with_dominant_cause(incident)

    def _log_case_or_alert(self, incident: Incident) -> None:
        """Each of these is news, since each concerns another file or another turn of the run."""
        self._cases_and_alerts += 1
        if self._rank not in (0, incident.rank) or self._cases_and_alerts > _CASES_LOGGED:
            return
        kind = (incident.cause, incident.origin, incident.kind)
        if kind not in self._causes or self._cases_and_alerts <= _NOVEL_LOGGED:
            self._causes.add(kind)
            logger.warning(str(incident))
        else:
            files = f": {some(incident.files)}" if incident.files else ""
            last = " Further ones are only counted." * (self._cases_and_alerts == _CASES_LOGGED)
            text = f"Iteration {incident.iteration}, {incident.action_in_words} ({incident.cause}){files}.{last}"
            logger.warning(printable(text))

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
        if not (tally.steps or tally.validations or tally.predictions or tally.died_of or self._cases_and_alerts):
            return
        self._write_history()
        # One incident that stopped the run has said it all.
        has_news = self._count or self._cases_and_alerts or tally.overflows
        if self._rank == 0 and has_news and not (tally.stop_reason and self._count == 1):
            warning = heavy_loss(tally)
            text = "\n  ".join(filter(None, (f"Summary: {summary(tally, self._groups)}", warning)))
            logger.log(logging.WARNING if warning or has_overflow_pattern(tally) else logging.INFO, text)
