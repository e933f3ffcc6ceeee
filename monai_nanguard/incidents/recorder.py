"""What a guard remembers, logs and writes."""

from __future__ import annotations

import logging
import math
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone

from monai_nanguard.errors import TrainingStopped, causes, class_and_message
from monai_nanguard.incidents.file_log import FileLog
from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.process import job_id, store_for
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
    """A guard's incidents, alerts and cures, over all its runs.

    Attributes:
        counts: How many there were of each action, and how many `"repaired"` steps were `"partly_undone"`.
        saved_batches: How many batches have been saved in the folder.
        saved_states: The cause and origin of each incident whose state has been saved there.
    """

    folder: OutputFolder | None = None
    on_incident: Callable[[Incident], object] | None = None
    incidents: list[Incident] = field(default_factory=list)
    alerts: list[Incident] = field(default_factory=list)
    fixes: list[Incident] = field(default_factory=list)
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


def _first_cause(error: BaseException) -> str:
    """An exception in one line. MONAI and a loader's worker wrap it in others, which say nothing."""
    chain, notes = causes(error), getattr(error, "__notes__", ())
    is_wrapper = ("applying transform", "Failed to evaluate", "Failed to instantiate")
    link = next((one for one in chain if not str(one).startswith(is_wrapper)), chain[-1])
    name, message = class_and_message(link)
    lines = [line.strip() for line in message.splitlines()] or [""]
    text = f"{name}: {lines[0]}".rstrip(": .")
    if "DataLoader worker process" in lines[0]:
        text = next((line for line in lines[1:] if re.match(r"[\w.]+(Error|Exception)\b", line)), text)
    file = next((note.removeprefix("nanguard: ") for note in notes if str(note).startswith("nanguard: ")), None)
    return (f"an error in loading: {file}" if file else text)[:400]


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
        self._first_id = self.id  # The ranks of a job take rank 0's as they go.
        self._start: dict[str, object] | None = None
        self.is_open = False

    def start(self, name: str, use: str, is_mirror: bool = False, shared_job: str | None = None) -> None:
        """Record that the run has begun, so that a job that is killed is known as such.

        Args:
            name: What a person would call the run.
            is_mirror: Whether rank 0 records the same run.
            shared_job: The job's id on another rank.
        """
        jobs = list(dict.fromkeys(filter(None, (job_id(), shared_job))))
        start = {"jobs": jobs, "name": name, "use": use, "rank": self._rank, "is_mirror": is_mirror}
        if start != self._start or not self.is_open:
            self._start, self.is_open = start, True
            self._add_event("start", **start)

    def end(self) -> None:
        """Record that the run has ended, with its counts."""
        if self.is_open and os.getpid() == self._process:
            self.is_open = False
            self._add_event("end", tally=asdict(self.tally))

    def note_validation(self, counted: bool, left_out: int) -> None:
        self._add_event("validation", iteration=self._iteration, counted=counted, left_out=left_out)

    def _add_event(self, event: str, **values: object) -> None:
        record = {"run": self._first_id, "event": event, "time": now(), **values}
        store_for(self.folder, self._rank).append("runs", self._rank, record)

    def count(self, **amounts: int) -> None:
        """Add to the counts of `Tally` that have these names."""
        for name, amount in amounts.items():
            setattr(self.tally, name, getattr(self.tally, name) + amount)

    def count_traits(self, outcome: str, traits: Iterable[str]) -> None:
        """Count what sets a measured batch apart, under the outcome of its step."""
        count_traits(self.tally, outcome, traits)

    def note_stop(self, reason: str) -> None:
        self.tally.stop_reason = reason

    def note_training(self) -> None:
        """Training has gone on, so the bad predictions so far were no results."""
        self.tally.bad_predictions = 0

    def note_standing(self, cause: str | None) -> None:
        """Keep the collapse or stall that the run is left with. `None` says that it is over."""
        self.tally.standing = cause

    def note_error(self, text: str | None) -> None:
        """Keep the exception that ends the run, in a few words. `None` says that the run has gone on after all."""
        self.tally.died_of = text

    def note_death(self, error: BaseException | None) -> None:
        """Keep the exception that ends the run, unless it is a guard's own stop or asks for a normal exit."""
        is_exit = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
        if error is not None and not (is_exit or isinstance(error, TrainingStopped)):
            self.note_error(_first_cause(error))

    def add_point(self, iteration: int, *values: float | None) -> None:
        self._iteration = iteration
        self.note_training()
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
        self.tally.bad_predictions += incident.evidence.get("phase") == "prediction"
        store_for(log.folder or self.folder, self._rank).add_incident(incident, self._rank)
        self._write_history()
        log.notify(incident)

    def record_fix(self, fix: Incident, log: IncidentLog) -> None:
        """Keep the record of a cure, and tell of it."""
        fix = replace(fix, evidence={"time": now(), **fix.evidence, "run": self.id})
        if len(log.fixes) < _INCIDENTS_KEPT:
            log.fixes.append(fix)
        if self._rank == fix.rank:
            logger.warning(str(fix))
        store_for(log.folder or self.folder, self._rank).add_incident(fix, self._rank)
        log.notify(fix)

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
        self._closed, tally = True, self.tally
        # A plain loop's guard ends with the program, and sees no exception outside its steps.
        error = None if threading.main_thread().is_alive() or hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if error and self.is_open and not (tally.died_of or tally.stop_reason):
            self.note_death(error)
        self.end()
        if not (tally.steps or tally.validations or tally.predictions or tally.died_of or self._cases_and_alerts):
            return
        self._write_history()
        # One incident that stopped the run has said it all.
        has_news = self._count or self._cases_and_alerts or tally.overflows
        if self._rank == 0 and has_news and not (tally.stop_reason and self._count == 1):
            warning = heavy_loss(tally)
            text = "\n  ".join(filter(None, (f"Summary: {summary(tally, self._groups)}", warning)))
            logger.log(logging.WARNING if warning or has_overflow_pattern(tally) else logging.INFO, text)
