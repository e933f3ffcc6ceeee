"""The files of an output folder: `incidents.jsonl`, `alerts.jsonl`, `history.jsonl`, and saved batches and states."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents.records import AffectedFile, Incident, Origin, Point, Run, Sample, Tally
from monai_nanguard.logs import logger

FORMAT = 1
HISTORY = "history.jsonl"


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
        name = "alerts" if incident.action == "warned" else "incidents"
        self._append(f"{name}.{rank}.jsonl" if rank else f"{name}.jsonl", dataclasses.asdict(incident))

    def add_file(self, file: AffectedFile, rank: int) -> None:
        record = {name: value for name, value in vars(file).items() if name not in ("channels", "is_told")}
        self._append(f"files.{rank}.jsonl" if rank else "files.jsonl", record)

    def add_history(self, run: str, points: Sequence[Point], tally: Tally) -> None:
        """Append the points since the last call, and the counts so far."""
        self._append(HISTORY, {"run": run, "points": points, "tally": dataclasses.asdict(tally)})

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

    def _append(self, name: str, record: Mapping[str, Any]) -> None:
        line = json.dumps({"format": FORMAT, **strict(record)}, allow_nan=False).encode() + b"\n"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with open(self.path / name, "a+b") as file:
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
        private: Let only the file's owner read it, as befits patient data.
        overwrite: Replace an existing file. If false, a name that is taken gets a number.

    Returns:
        The path that the file got.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "x+b", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            write(file)
            file.flush()
            os.fsync(file)
        return temporary.replace(path) if overwrite else _take_free_name(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _take_free_name(finished: Path, wanted: Path) -> Path:
    """Give a finished file the first free name. A link fails if another process has just taken that name."""
    for number in count(1):
        target = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}_{number}")
        try:
            os.link(finished, target)
            break
        except OSError:
            if not os.path.lexists(target):  # This file system has no links.
                finished.replace(target)
                break
    return target


def _records(path: Path) -> Iterator[dict[str, Any]]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict):
                check_format(record, f"{path}, line {number},")
                yield record
            else:
                logger.warning(f"{path}, line {number}, is incomplete and is left out.")


def _known(kind: type, record: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: record[field.name] for field in dataclasses.fields(kind) if field.name in record}


def read_incidents(path: str | os.PathLike[str]) -> list[Incident]:
    """The incidents of one file. Torn lines are left out."""
    incidents = []
    for record in _records(Path(path)):
        try:
            values = _known(Incident, record)
            values["origin"] = Origin(**_known(Origin, record["origin"])) if record.get("origin") else None
            values["samples"] = tuple(Sample(**_known(Sample, sample)) for sample in record.get("samples", ()))
            incidents.append(Incident(**values))
        except TypeError as error:
            raise NanGuardError(f"{path} holds a line that is no incident: {error}") from error
    return incidents


def read_runs(folder: str | os.PathLike[str]) -> list[Run]:
    """The runs recorded in an output folder, oldest first. An incident that several ranks wrote appears once."""
    folder = Path(folder)
    incidents, alerts = _by_run(folder, "incidents"), _by_run(folder, "alerts")
    points: dict[str, list[Point]] = {}
    tallies: dict[str, Tally] = {}
    if (folder / HISTORY).exists():
        for record in _records(folder / HISTORY):
            points.setdefault(record["run"], []).extend(Point(*point) for point in record["points"])
            tallies[record["run"]] = Tally(**_known(Tally, record["tally"]))
    return [
        Run(run, incidents.get(run, ()), tuple(points.get(run, ())), tallies.get(run), alerts.get(run, ()))
        for run in sorted({*incidents, *alerts, *tallies})
    ]


def _by_run(folder: Path, name: str) -> dict[str, tuple[Incident, ...]]:
    runs: dict[str, dict[Any, Incident]] = {}
    for path in sorted(folder.glob(f"{name}*.jsonl"), key=lambda path: (len(path.name), path.name)):
        for line, incident in enumerate(read_incidents(path)):
            seen = incident.evidence
            key = (seen.get("time", (path.name, line)), incident.iteration, incident.rank, incident.action)
            # One batch can hold several failed cases.
            runs.setdefault(seen.get("run", ""), {}).setdefault((*key, incident.cause, incident.samples), incident)
    return {
        run: tuple(sorted(found.values(), key=lambda one: one.evidence.get("time", ""))) for run, found in runs.items()
    }
