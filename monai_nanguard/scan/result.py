"""What a scan found, and its JSON file."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents.files import check_format, strict
from monai_nanguard.logs import printable
from monai_nanguard.scan.output import counted, write_whole

if TYPE_CHECKING:
    from monai_nanguard.scan.slices import Slice
    from monai_nanguard.scan.summaries import Summary, VolumeGroup

FORMAT = 1
MOST_PICTURES = 24
SEVERITIES = ("error", "warning", "note")
# What ruins a model in silence comes before what merely raises. Other kinds follow, by name.
KINDS = ("nan", "inf", "affine", "empty", "unreadable", "mismatch", "blank", "half_range")


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a file, or with what the preprocessing makes of it.

    Attributes:
        file: Its path, starting as the source's did. For a DICOM series, the folder or the first slice.
        kind: `"nan"`, `"inf"`, `"affine"`, `"empty"`, `"unreadable"`, `"mismatch"`, `"blank"`, `"half_range"`,
            `"box"`, `"label_values"`, `"outlier"` or `"series"`.
        severity: `"error"`, `"warning"` or `"note"`.
        message: What was seen.
        advice: What to do.
        key: The key or column under which the file was listed.
        transform: The transform at fault. `None` if the fault is in the file.
        share: The share of the voxels that are affected, or of the crops that were blank.
    """

    file: str
    kind: str
    severity: str
    message: str
    advice: str = ""
    key: str | None = None
    transform: str | None = None
    share: float | None = None

    def __str__(self) -> str:
        return printable(f"{self.severity}: {self.file}: {self.message} {self.advice}".rstrip())


def worst_first(finding: Finding) -> tuple[Any, ...]:
    """The sort key of findings. It leaves no ties, so the order does not depend on which worker was faster."""
    place = KINDS.index(finding.kind) if finding.kind in KINDS else len(KINDS)
    rank = SEVERITIES.index(finding.severity), place, finding.kind, -(finding.share or 0.0)
    return *rank, finding.file, finding.message, finding.key or ""


@dataclass
class Harvest:
    """The findings and summaries of some cases. Harvests add up to the same whole in any order."""

    scanned: int = 0
    files: set[str] = field(default_factory=set)
    findings: set[Finding] = field(default_factory=set)
    slices: dict[Finding, tuple[Slice, ...]] = field(default_factory=dict)
    summaries: list[Summary] = field(default_factory=list)

    def add(self, other: Harvest) -> None:
        """Take over another harvest. Pictures are kept for the worst findings only, which bounds the memory."""
        self.scanned += other.scanned
        self.files |= other.files
        self.findings |= other.findings
        self.summaries += other.summaries
        if other.slices:
            slices = {**self.slices, **other.slices}
            self.slices = {finding: slices[finding] for finding in sorted(slices, key=worst_first)[:MOST_PICTURES]}

    def note(self, findings: Iterable[Finding], slices: tuple[Slice, ...] = ()) -> None:
        """Add the findings of one volume. Its slices go with the worst of them."""
        ranked = sorted(findings, key=worst_first)
        self.findings.update(ranked)
        if ranked and slices:
            self.slices[ranked[0]] = slices


@dataclass(frozen=True)
class ScanResult:
    """The outcome of `scan_dataset`.

    Attributes:
        findings: Worst first.
        files: How many files were read or found missing. A DICOM series counts once.
        cases: How many cases the source has. A case is an image with its other modalities and its labels.
        scanned: How many of those were checked. It is less than `cases` after Ctrl-C.
        draws: How often the random transforms were drawn for each case. 0 if only files were checked.
        slices: Pictures for the worst findings. They are patient data, so the JSON file leaves them out.
        groups: Each volume's range, spacing and label values, for the HTML page. The JSON file leaves them out too.
    """

    findings: tuple[Finding, ...]
    files: int
    cases: int
    scanned: int
    draws: int = 0
    slices: Mapping[Finding, tuple[Slice, ...]] = field(default_factory=dict, compare=False, repr=False)
    groups: tuple[VolumeGroup, ...] = field(default=(), compare=False, repr=False)

    @property
    def errors(self) -> tuple[Finding, ...]:
        """The findings of severity `"error"`."""
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def interrupted(self) -> bool:
        """Whether the scan ended before its last case."""
        return self.scanned < self.cases

    @property
    def ok(self) -> bool:
        """Whether every case was checked and none has an error."""
        return not self.errors and not self.interrupted

    def __str__(self) -> str:
        counts = {name: sum(finding.severity == name for finding in self.findings) for name in SEVERITIES}
        found = ", ".join(counted(count, name) for name, count in counts.items() if count)
        found = found if counts["error"] else f"No errors, {found}" if found else "No errors"
        if self.interrupted:
            return f"Interrupted after {self.scanned:,} of {counted(self.cases, 'case')}. {found} so far."
        files = f" ({counted(self.files, 'file')})" if self.files not in (0, self.cases) else ""
        return f"{found} in {counted(self.cases, 'case')}{files}."

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file."""
        counts = {name: getattr(self, name) for name in ("files", "cases", "scanned", "interrupted", "draws")}
        return {"format": FORMAT, **counts, "findings": strict([dataclasses.asdict(item) for item in self.findings])}

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the JSON file, and return its path."""
        return write_whole(path, json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ScanResult:
        """Read a file that `save` or `nanguard scan --json` wrote."""
        names = [item.name for item in dataclasses.fields(Finding)]
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
            rows = stored["findings"]
            check_format(stored, path, FORMAT)
            findings = tuple(Finding(**{name: row[name] for name in names if name in row}) for row in rows)
            return cls(findings, stored["files"], stored["cases"], stored["scanned"], stored["draws"])
        except OSError as error:
            raise NanGuardError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise NanGuardError(f"{path} is no result of `nanguard scan --json`, or is cut short: {error!r}") from error
