"""What the verdict needs of one job's records, gathered line by line so that any number of them fits in memory."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from monai_nanguard.errors import ArgumentError, NanGuardError
from monai_nanguard.incidents.files import HISTORY, as_record, clear_errors, files_by_rank, incident_from, records_in
from monai_nanguard.incidents.records import INFERENCE, TRAINING, VALIDATION, AffectedFile, Incident, Tally

PROGRAM, COMMAND = "program", "command"  # Beside the runs, these two have a start and an end.
_DEEPEST = 4
_KINDS = ("runs", "history", "incidents", "alerts", "fixes", "files")
_RUN = re.compile(r'"run": "([^"]*)"')


@dataclass(frozen=True)
class Validation:
    """One validation of an evaluator: the training step before it, whether it counted, and the cases left out."""

    iteration: int
    counted: bool
    left_out: int


class FileEvent(NamedTuple):
    """One thing that happened to a file. `place` is the sample's index in its dataset."""

    name: str | None
    place: int | None
    fault: str
    use: str
    action: str


@dataclass
class RunRecord:
    """One run on one rank.

    Attributes:
        use: `"training"`, `"validation"` or `"inference"`; or `PROGRAM` or `COMMAND` for what holds the runs.
        is_mirror: Whether rank 0 has the same run, as under DistributedDataParallel.
        jobs: Its job's id as its own process knows it, and then as another rank does.
        has_ended: Whether its end was recorded.
    """

    id: str
    name: str = ""
    use: str = TRAINING
    rank: int = 0
    is_mirror: bool = False
    jobs: Sequence[str] = ()
    has_ended: bool = False
    tally: Tally = field(default_factory=Tally)
    validations: list[Validation] = field(default_factory=list)


class Job:
    """The runs and the affected files of one job, on all its ranks.

    Attributes:
        runs: By id, which sorts by time.
        files: For each file, how often each thing happened to it.
        damaged: For each dataset, by its `"size:checksum"`, the indices of its damaged samples.
        final: The files that got a substitute in a loader that was read once, after the last training step.
        fixes: Each cure once, by its kind and place.
        events: How many incidents, alerts and cures there were.
    """

    def __init__(self) -> None:
        self.runs: dict[str, RunRecord] = {}
        self.files: dict[object, dict[FileEvent, int]] = defaultdict(dict)
        self.damaged: dict[tuple[str, str], set[int]] = defaultdict(set)
        self.final: dict[str, None] = {}
        self.fixes: dict[tuple[str, str], Incident] = {}
        self.events = 0

    def add_run_event(self, record: Mapping[str, Any]) -> None:
        """Take in a line of `runs.jsonl`. A run may start again, under a better name or for its next validation."""
        run = self.runs.setdefault(record["run"], RunRecord(record["run"]))
        if record["event"] == "validation":
            run.validations.append(as_record(Validation, record))
        elif record["event"] == "start":
            known = as_record(RunRecord, {**record, "id": run.id})
            self.runs[run.id] = replace(known, tally=run.tally, validations=run.validations)
        else:
            run.has_ended, run.tally = True, as_record(Tally, record["tally"])

    def as_seen_by(self, own: str) -> Job:
        """Leave out what another command of the same job has yet to end, as on another machine. Returns this object."""
        others = [run for run in self.runs.values() if run.jobs[0] != own and (run.use == COMMAND or not run.has_ended)]
        for run in others:
            del self.runs[run.id]
        return self

    def add_incident(self, incident: Incident) -> None:
        self.events += 1
        if incident.action == "fixed":
            self.fixes.setdefault((incident.evidence["fix"], incident.evidence["where"]), incident)
        for file in files_at_fault(incident):
            self.add_file(file)

    def add_file(self, file: AffectedFile) -> None:
        if file.is_final:
            self.final[file.name or f"case {file.index}"] = None
        elif file.name is not None or file.index is not None:
            counts = self.files[file.name or (file.dataset, file.index)]
            event = FileEvent(file.name, file.index, file.fault, file.use, file.action)
            counts[event] = counts.get(event, 0) + file.times
        if file.dataset and file.index is not None and file.action in ("replaced", "skipped", "excluded"):
            self.damaged[file.use, file.dataset].add(file.index)


def files_at_fault(incident: Incident) -> list[AffectedFile]:
    """The files that an incident shows to be damaged. A sound sample that met a fault of the code is not among them."""
    seen = incident.evidence
    fault = seen.get("fault") or _fault_in_words(incident.cause, seen.get("finding") or "")
    if not fault:
        return []
    phase = seen.get("phase")
    use = INFERENCE if phase == INFERENCE else VALIDATION if phase in (VALIDATION, "prediction") else TRAINING
    action = {"excluded": "excluded", "voided": "none", "warned": "none"}.get(incident.action, "skipped")
    if incident.action == "stopped" and seen.get("symptom", "").startswith("in validation"):
        return []  # It repeats the void validation's incident.
    samples = dict.fromkeys((sample.name, sample.dataset_index) for sample in incident.samples)  # Crops count once.
    return [AffectedFile(*sample, fault, "", use, action, dataset=seen.get("dataset")) for sample in samples]


def _fault_in_words(cause: str, finding: str) -> str | None:
    """The fault of an incident that does not state it, as those of the first release do not."""
    if cause in ("spike", "collapse") or (cause == "bad_input" and " reaches " in finding):
        return "range"
    if cause == "bad_input" and finding.startswith("The batch holds"):
        return "nan" if "NaN" in finding.partition("'")[0] else "inf"
    return {"blank_input": "blank", "bad_input": "unreadable"}.get(cause)


def folders_under(top: str | os.PathLike[str]) -> list[Path]:
    """The folder and those below it that hold records, as the folds of a cross-validation may have one each."""
    top = Path(top).expanduser()
    if not top.is_dir():
        problem = "is not a folder" if top.exists() else "does not exist"
        raise ArgumentError(f"{top} {problem}. Name the output_dir that the guard was given.")

    def refuse(error: OSError) -> None:
        if Path(error.filename) == top:
            raise NanGuardError(f"Cannot read {top}: {error.strerror}.") from error

    found = []
    for folder, below, names in os.walk(top, onerror=refuse):
        below[:] = sorted(below) if len(Path(folder).relative_to(top).parts) < _DEEPEST else []
        if any(name.partition(".")[0] in _KINDS and name.endswith(".jsonl") for name in names):
            found.append(Path(folder))
    return found


def read_job(folder: Path, wanted: str | None = None) -> Job:
    """The job with the id `wanted`, or else the folder's latest. A folder of the first release counts as one job."""
    with clear_errors(folder):
        return _read_job(folder, wanted)


def _read_job(folder: Path, wanted: str | None) -> Job:
    job = Job()
    events = [record for path in files_by_rank(folder, "runs").values() for record in records_in(path)]
    starts = [record for record in events if record["event"] == "start"]
    ids = _ids_of_job(starts, wanted)
    own = {record["run"] for record in starts if ids.intersection(record["jobs"])}
    for record in (record for record in events if record["run"] in own):
        job.add_run_event(record)
    is_old = not starts and wanted is None
    for run, tally in _latest_tallies(folder / HISTORY):
        if is_old:  # That release recorded no ends.
            job.runs[run] = RunRecord(run, has_ended=True, tally=as_record(Tally, tally))
        elif run in job.runs and not job.runs[run].has_ended:
            job.runs[run].tally = as_record(Tally, tally)
    for incident in (
        incident for kind in ("alerts", "incidents", "fixes") for incident in _each_incident_once(folder, kind)
    ):
        run = incident.evidence.get("run", "")
        if is_old:
            _complete_old_run(job.runs.setdefault(run, RunRecord(run)), incident)
        if is_old or run in own:
            job.add_incident(incident)
    for record in (record for path in files_by_rank(folder, "files").values() for record in records_in(path)):
        if record["job"] in ids:
            job.add_file(as_record(AffectedFile, record))
    return job


def _ids_of_job(starts: list[dict[str, Any]], wanted: str | None) -> set[str]:
    """Ranks that were started one by one have an id each, and share one of them from their first run on."""
    ids = {wanted} if wanted else set(max(starts, key=lambda record: record["run"])["jobs"]) if starts else set()
    for _ in range(2):
        ids.update(*(record["jobs"] for record in starts if ids.intersection(record["jobs"])))
    return ids


def _latest_tallies(history: Path) -> Iterator[tuple[str, Any]]:
    """The last whole tally of each run. Only that is parsed, since the curves make up most of the file."""
    latest: dict[str, list[str]] = {}
    if history.is_file():
        with open(history, encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                if found := _RUN.search(line, 0, 200):
                    latest[found[1]] = [*latest.get(found[1], ())[-1:], line]
                elif line.rstrip().endswith("}"):
                    raise KeyError("run")
    for run, lines in latest.items():
        if whole := list(records_in(history, lines, is_quiet=True)):
            yield run, whole[-1]["tally"]


def _each_incident_once(folder: Path, kind: str) -> Iterator[Incident]:
    """Every rank writes the incidents of all ranks, so each is taken from the file of the rank that met it."""
    paths = files_by_rank(folder, kind)
    for rank, path in paths.items():
        for record in records_in(path):
            met_on = record.get("rank", rank)
            if met_on == rank or (met_on not in paths and rank == min(paths)):
                yield incident_from(record, path)


def _complete_old_run(run: RunRecord, incident: Incident) -> None:
    """Take from an incident what the first release's counts do not hold."""
    tally = run.tally
    if incident.action == "stopped":
        run.has_ended, tally.stop_reason = True, tally.stop_reason or "a step was bad"
    elif incident.action == "warned" and incident.cause in ("collapse", "stall"):
        tally.standing = incident.cause
    elif incident.evidence.get("phase") == "prediction" and incident.iteration >= tally.steps:
        tally.bad_predictions += 1
    elif incident.action == "voided":
        is_last = tally.voided == tally.validations or incident.evidence.get("training_iteration", -1) >= tally.steps
        run.validations = [Validation(tally.steps, False, 0)] if is_last else []
