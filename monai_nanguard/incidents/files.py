"""The files of an output folder: its records, as lines of JSON, and saved batches and states."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import IO, Any, TypeVar

from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents.records import AffectedFile, Incident, Origin, Point, Run, Sample, Tally
from monai_nanguard.logs import logger, printable

FORMAT = 1
HISTORY = "history.jsonl"
_OWNER_AND_GROUP = 0o660
_PLAIN_TYPES = {"int": int, "str": str, "bool": int, "dict": dict, "None": type(None)}
_Record = TypeVar("_Record")


def strict(value: Any) -> Any:
    """The value as strict JSON has it: a non-finite float becomes `"nan"`, `"inf"` or `"-inf"`."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)


def check_format(record: Mapping[str, Any], what: object, readable: int = FORMAT) -> None:
    """Refuse a stored record that this release cannot read whole."""
    if record.get("format") != readable:
        raise NanGuardError(
            f"{what} has format {record.get('format')!r}, and this release of monai-nanguard reads format "
            f"{readable}. If a later release wrote it, upgrade."
        )


class OutputFolder:
    """Writes a run's records. A disk that fails costs one warning, never the training."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._warned = False

    def add_incident(self, incident: Incident, rank: int) -> None:
        kind = {"warned": "alerts", "fixed": "fixes"}.get(incident.action, "incidents")
        self.append(kind, rank, dataclasses.asdict(incident))

    def add_file(self, file: AffectedFile, rank: int, job: str) -> None:
        record = {name: value for name, value in vars(file).items() if name not in ("channels", "is_told")}
        self.append("files", rank, {"job": job, **record})

    def add_history(self, run: str, points: Sequence[Point], tally: Tally) -> None:
        """Append the points since the last call, and the counts so far."""
        self.append("history", 0, {"run": run, "points": points, "tally": dataclasses.asdict(tally)})

    def save(self, name: str, content: Mapping[str, Any]) -> str | None:
        """Write a torch file at once or not at all, readable by its owner alone. A name that is taken gets a number.

        Returns:
            The file's path within the folder, or `None` on failure.
        """
        import torch  # Here, so that reading records needs no torch.

        write = partial(torch.save, {"format": FORMAT, **content})
        try:
            path = write_atomically(self.path / name, write, private=True, overwrite=False)
            return path.relative_to(self.path).as_posix()
        except (OSError, RuntimeError) as error:  # torch reports a full disk as RuntimeError.
            self._warn(error)
            return None

    def next_name(self, name: str) -> str:
        """The name that `save` would now give to a file at the top of the folder."""
        return next(path.name for path in _numbered(self.path / name) if not os.path.lexists(path))

    def append(self, kind: str, rank: int, record: Mapping[str, Any]) -> None:
        """Add a line to this rank's file of a kind of record. It names patients, so other users cannot read it."""
        line = json.dumps({"format": FORMAT, **strict(record)}, allow_nan=False).encode() + b"\n"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            path = self.path / (f"{kind}.{rank}.jsonl" if rank else f"{kind}.jsonl")
            with open(path, "a+b", opener=partial(os.open, mode=_OWNER_AND_GROUP)) as file:
                if (mode := os.fstat(file.fileno()).st_mode) & stat.S_IRWXO:  # An earlier release made the file.
                    with suppress(OSError):
                        path.chmod(mode & _OWNER_AND_GROUP)
                # A job killed in mid-write leaves a torn line, which must not swallow this one.
                if file.seek(0, os.SEEK_END):
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":
                        line = b"\n" + line
                file.write(line)
        except OSError as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                f"Cannot write to {self.path} ({error}). Training goes on, and the guard's `incidents` list is kept. "
                "Free some space or choose another output_dir."
            )


def write_atomically(
    path: Path, write: Callable[[IO[bytes]], object], *, private: bool = False, overwrite: bool = True
) -> Path:
    """Write a file whole or not at all, so that a full disk or a crash leaves an earlier file as it was.

    Args:
        path: The file. Missing folders are made.
        write: Fills an open temporary file, which it may also read.
        private: Let only the file's owner read it, as befits images of patients. Otherwise its group may too.
        overwrite: Replace an existing file. If false, a name that is taken gets a number.

    Returns:
        The path that the file got.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "x+b", opener=partial(os.open, mode=0o600 if private else _OWNER_AND_GROUP)) as file:
            write(file)
            file.flush()
            os.fsync(file)
        return temporary.replace(path) if overwrite else _take_free_name(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _numbered(path: Path) -> Iterator[Path]:
    return (path.with_stem(f"{path.stem}_{number}") if number > 1 else path for number in count(1))


def _take_free_name(finished: Path, wanted: Path) -> Path:
    """Give a finished file the first free name. A link fails if another process has just taken that name."""
    for target in _numbered(wanted):
        try:
            os.link(finished, target)
            break
        except OSError:
            if not os.path.lexists(target):  # This file system has no links.
                finished.replace(target)
                break
    return target


def records_in(path: Path, lines: Iterable[str] | None = None, is_quiet: bool = False) -> Iterator[dict[str, Any]]:
    """The records of a file, or of some of its `lines`. Torn lines are left out."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file if lines is None else lines, 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict):
                if record.get("format") != FORMAT:
                    check_format(record, f"{path}, line {number}," if lines is None else path)
                yield record
            elif line.strip() and not is_quiet:
                logger.warning(printable(f"{path}, line {number}, is incomplete and is left out."))


def files_by_rank(folder: Path, kind: str) -> dict[int, Path]:
    """The files of one kind of record, such as `incidents.jsonl` and `incidents.1.jsonl`."""
    matches = (re.fullmatch(rf"{kind}(?:\.(\d+))?\.jsonl", name) for name in os.listdir(folder))
    return dict(sorted((int(found[1] or 0), folder / found[0]) for found in matches if found))


@contextmanager
def clear_errors(folder: Path) -> Iterator[None]:
    """Turn what goes wrong with a folder's records into a message that names the cause."""
    try:
        yield
    except NanGuardError:
        raise
    except OSError as error:
        raise NanGuardError(f"Cannot read {error.filename or folder}: {error.strerror or error}.") from error
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise NanGuardError(
            f"{folder} holds records that no guard wrote ({error!r}). Remove the edited lines from its .jsonl files."
        ) from error


def as_record(kind: type[_Record], record: Mapping[str, Any]) -> _Record:
    """The dataclass that a stored dictionary describes. Unknown keys are left out, and a wrong type raises."""
    values = {}
    for name, types in _fields_of(kind):  # type: ignore[arg-type]
        if name in record:
            values[name] = value = record[name]
            if types and not isinstance(value, types):
                raise TypeError(f"{name} is {value!r:.40}")
    return kind(**values)


@cache
def _fields_of(kind: Any) -> list[tuple[str, tuple[type, ...]]]:
    """Each field's name and, if they are plain ones, the types that it may have."""
    names = {
        field.name: [one.partition("[")[0] for one in str(field.type).split(" | ")]
        for field in dataclasses.fields(kind)
    }
    return [
        (name, tuple(map(_PLAIN_TYPES.__getitem__, own)) if _PLAIN_TYPES.keys() >= set(own) else ())
        for name, own in names.items()
    ]


def incident_from(record: Mapping[str, Any], source: object) -> Incident:
    try:
        origin = as_record(Origin, record["origin"]) if record.get("origin") else None
        samples = tuple(as_record(Sample, sample) for sample in record.get("samples", ()))
        return as_record(Incident, {**record, "origin": origin, "samples": samples})
    except TypeError as error:
        raise NanGuardError(f"{source} holds a line that is no incident: {error}") from error


def read_incidents(path: str | os.PathLike[str]) -> list[Incident]:
    """The incidents of one file. Torn lines are left out."""
    return [incident_from(record, path) for record in records_in(Path(path))]


def read_runs(folder: str | os.PathLike[str]) -> list[Run]:
    """The runs recorded in an output folder, oldest first. An incident that several ranks wrote appears once."""
    folder = Path(folder)
    incidents, alerts = _by_run(folder, "incidents"), _by_run(folder, "alerts")
    points: dict[str, list[Point]] = {}
    tallies: dict[str, Tally] = {}
    if (folder / HISTORY).exists():
        for record in records_in(folder / HISTORY):
            points.setdefault(record["run"], []).extend(Point(*point) for point in record["points"])
            tallies[record["run"]] = as_record(Tally, record["tally"])
    return [
        Run(run, incidents.get(run, ()), tuple(points.get(run, ())), tallies.get(run), alerts.get(run, ()))
        for run in sorted({*incidents, *alerts, *tallies})
    ]


def _by_run(folder: Path, name: str) -> dict[str, tuple[Incident, ...]]:
    runs: dict[str, dict[Any, Incident]] = {}
    for path in files_by_rank(folder, name).values() if folder.is_dir() else ():
        for line, incident in enumerate(read_incidents(path)):
            seen = incident.evidence
            key = (seen.get("time", (path.name, line)), incident.iteration, incident.rank, incident.action)
            # One batch can hold several failed cases.
            runs.setdefault(seen.get("run", ""), {}).setdefault((*key, incident.cause, incident.samples), incident)
    return {
        run: tuple(sorted(found.values(), key=lambda one: one.evidence.get("time", ""))) for run, found in runs.items()
    }
