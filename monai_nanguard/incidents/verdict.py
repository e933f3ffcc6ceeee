"""The verdict on a job: can its result be used, and which files must be fixed? It is made from the records alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from monai_nanguard.incidents.files import FORMAT
from monai_nanguard.incidents.job import COMMAND, PROGRAM, FileEvent, Job, RunRecord, Validation
from monai_nanguard.incidents.records import INFERENCE, TRAINING, AffectedFile, Tally, some
from monai_nanguard.logs import printable

_ACTIONS = ("replaced", "excluded", "filled", "skipped", "none")
_FAULTS = {"nan": "holds NaN", "inf": "holds Inf", "empty": "has no voxels", "range": "has values far out of range"}
_FEWEST_INPUTS, _NEARLY_ALL = 16, 0.95
_FROM_ANOTHER_RANK = re.compile(r"Connection (closed|reset)|Broken pipe|NCCL communicator was aborted|ChildFailedError")


@dataclass(frozen=True)
class RunVerdict:
    """One run of the job. `ended` is `"finished"`, `"stopped"` by the guard or an exception, or `"open"`."""

    id: str
    name: str
    use: str
    ended: str
    tally: Tally
    validations: tuple[Validation, ...]

    def __str__(self) -> str:
        tally, ending = self.tally, {"open": "has not ended"}.get(self.ended, self.ended)
        counts = {"steps": tally.steps, "bad steps": tally.bad_steps, "rollbacks": tally.rollbacks}
        counts |= {"predictions": tally.predictions, "failed predictions": tally.failed_predictions}
        words = [f"{noun}: {count:,}" for noun, count in counts.items() if count]
        if tally.validations:
            words.append(f"validations that counted: {tally.validations - tally.voided:,} of {tally.validations:,}")
        return f"{self.name}: {ending}" + "".join(f"; {part}" for part in words) + "."


@dataclass(frozen=True)
class Fix:
    """A cure that the guard applied, and the `edit` that makes it permanent."""

    kind: str
    where: str
    edit: str

    @property
    def what(self) -> str:
        done = "Computed {} in float32." if self.kind == "precision" else "Zeroed the non-finite gradients of {}."
        return done.format(self.where)

    def __str__(self) -> str:
        return f"{self.what} Fix: {self.edit}"


@dataclass(frozen=True)
class Verdict:
    """The conclusion on a job.

    Attributes:
        reasons: One sentence for each thing that spoils the job. There are none if it can be trusted.
        files: Each affected file once, with what happened to it most often and the count of all that happened.
        has_news: Whether anything happened at all.
    """

    reasons: tuple[str, ...]
    runs: tuple[RunVerdict, ...]
    files: tuple[AffectedFile, ...]
    has_news: bool
    fixes: tuple[Fix, ...] = ()

    @property
    def trusted(self) -> bool:
        return not self.reasons

    @property
    def title(self) -> str:
        return "You can use what this job produced" if self.trusted else "Do not use what this job produced"

    def as_json(self) -> dict[str, Any]:
        runs = [
            {"name": run.name, "steps": run.tally.steps, "bad_steps": run.tally.bad_steps, "ended": run.ended}
            for run in self.runs
        ]
        keys = ("name", "index", "use", "fault", "action", "times")
        files = [{key: getattr(file, key) for key in keys} for file in self.files]
        return {
            "format": FORMAT,
            "trusted": self.trusted,
            "reasons": list(self.reasons),
            "runs": runs,
            "files": files,
            "fixes": [vars(fix) for fix in self.fixes],
        }

    def text(self, most: int | None = None) -> str:
        """The verdict for a terminal, with at `most` so many reasons, runs and files."""

        def block(heading: str, lines: Sequence[Any], spell: Callable[[Any], str] = str) -> list[str]:
            rest = [f"and {len(lines) - most:,} more"] if most is not None and len(lines) > most else []
            return [f"  {heading}:", *(f"    {line}" for line in [*map(spell, lines[:most]), *rest])] if lines else []

        files = block("Files to fix", self.files, lambda file: f"{name_of(file)} {_what_happened(file)}.")
        lines = [f"Verdict: {self.title}.", *block("Reasons", self.reasons), *block("Runs", self.runs)]
        return "\n".join(map(printable, [*lines, *block("Cured", self.fixes), *files]))


def name_of(file: AffectedFile) -> str:
    return file.name or f"Sample {file.index} of the {file.use} data"


def _what_happened(file: AffectedFile) -> str:
    """Such as "holds NaN: replaced in training (met 20 times)"."""
    times = "once" if file.times == 1 else f"{file.times:,} times"
    action = "nothing was done" if file.action == "none" else file.action
    return f"{_FAULTS.get(file.fault, f'is {file.fault}')}: {action} in {file.use} (met {times})"


def judge(jobs: Sequence[Job]) -> Verdict:
    """The verdict on the records of one job, which may lie in several folders."""
    records = sorted((run for job in jobs for run in job.runs.values()), key=lambda run: run.id)
    listed = [run for run in records if run.use not in (PROGRAM, COMMAND) and not run.is_mirror and _has_worked(run)]
    names = _names(listed)
    runs = tuple(
        RunVerdict(run.id, names[run.id], run.use, _ending(run), run.tally, tuple(run.validations)) for run in listed
    )
    files = _files(jobs)
    reasons = [f"{names[run.id]}: {reason}" for run in listed for reason in _of_run(run, records)]
    reasons += _of_data(jobs, files)
    # An exit code that the program chose is no news to the program's user.
    has_ended_badly = any(_ending(run) != "finished" for run in records if run.use != COMMAND)
    has_news = bool(has_ended_badly or reasons or files or any(job.events for job in jobs))
    reasons = [*_of_endings(records, names, has_reason=bool(reasons)), *reasons]
    fixes = {key: Fix(*key, fix.advice) for job in jobs for key, fix in job.fixes.items()}
    return Verdict(tuple(dict.fromkeys(reasons)), runs, files, has_news, tuple(fixes.values()))


def is_mostly_blank(tally: Tally) -> bool:
    return tally.inputs >= _FEWEST_INPUTS and tally.blank_inputs >= _NEARLY_ALL * tally.inputs


def _has_worked(run: RunRecord) -> bool:
    tally = run.tally
    counts = tally.steps, tally.validations, tally.predictions, tally.failed_predictions, tally.alerts
    return any(counts) or bool(tally.died_of or tally.stop_reason) or not run.has_ended


def _names(runs: Sequence[RunRecord]) -> dict[str, str]:
    """Such as "UNet, run 3 of 5". Trainings are counted apart from validations and inferences."""
    totals, seen, names = Counter(run.use for run in runs), Counter[str](), {}
    for run in runs:
        seen[run.use] += 1
        kind = "run" if run.use == TRAINING else run.use
        place = f"{kind} {seen[run.use]} of {totals[run.use]}" if totals[run.use] > 1 else kind
        words = [run.name, place] if place != "run" or not run.name else [run.name]
        names[run.id] = ", ".join(filter(None, words)) if run.name else place.capitalize()
    return names


def _ending(run: RunRecord) -> str:
    return "stopped" if run.tally.stop_reason or run.tally.died_of else "finished" if run.has_ended else "open"


def _of_run(run: RunRecord, records: Sequence[RunRecord]) -> Iterator[str]:
    tally = run.tally
    uncured = tally.bad_steps - tally.cured_steps
    if tally.stop_reason:
        yield f"The guard stopped it, because {tally.stop_reason.rstrip('.')}."
    elif (uncured > 10 and 10 * uncured > tally.steps) or 0 < tally.steps == tally.bad_steps:
        yield f"{tally.bad_steps:,} of its {tally.steps:,} steps were bad, so the model missed that part of the data."
    if is_mostly_blank(tally):
        yield f"Nearly all inputs were blank: {tally.blank_inputs:,} of the {tally.inputs:,} that were measured."
    if run.validations and not run.validations[-1].counted and not tally.stop_reason:
        yield "Its last validation did not count."
    if tally.failed_predictions:
        yield f"{tally.failed_predictions:,} case{' has' if tally.failed_predictions == 1 else 's have'} no prediction."
    is_preview = not tally.steps and any(other.id > run.id and other.tally.steps for other in records)
    if tally.bad_predictions and not is_preview:
        yield "A prediction after the last training step was not finite, so its score or mask is wrong."
    if tally.standing:
        yield f"Its {tally.standing} was not undone."


def _of_endings(records: Sequence[RunRecord], names: dict[str, str], has_reason: bool) -> list[str]:
    """Why the job did not reach its end. One rank's error ends all the others, so only the first cause is given."""
    has_ranks = any(run.rank for run in records)

    def who(run: RunRecord) -> str:
        name = names.get(run.id) or run.name or "The program"
        return f"{name}, on rank {run.rank}" if has_ranks and run.use != COMMAND else name

    died = sorted((run for run in records if run.tally.died_of), key=lambda run: run.use in (PROGRAM, COMMAND))
    causes = [run for run in died if run.use != COMMAND and not _FROM_ANOTHER_RANK.search(run.tally.died_of or "")]
    still_open = [run for run in records if not run.has_ended and not run.tally.stop_reason]
    if not causes and still_open:
        shown = [run for run in still_open if run.id in names] or still_open[:1]
        how = next((run.tally.died_of for run in died if run.use == COMMAND), None)
        ending = (
            f"It has not ended: the job ended with {how}." if how else "It has not ended: it was killed, or still runs."
        )
        return [f"{who(run)}: {ending}" for run in shown]
    first = {run.tally.died_of: run for run in reversed(causes or ([] if has_reason else died[:1]))}
    return [f"{who(run)}: It ended with {str(text).rstrip('.')}." for text, run in first.items()]


def _of_data(jobs: Sequence[Job], files: Sequence[AffectedFile]) -> Iterator[str]:
    for (use, dataset), indices in (entry for job in jobs for entry in job.damaged.items()):
        size = int(dataset.partition(":")[0])
        if len(indices) > 2 and 10 * len(indices) > size and use != INFERENCE:
            yield f"{len(indices):,} of the {size:,} samples of the {use} data were damaged."
    if final := [name for job in jobs for name in job.final]:
        yield f"After the last training step, another case took the place of {some(final)}, so that result lacks it."
    lost = (file for file in files if (file.use, file.fault, file.action) == (INFERENCE, "unreadable", "none"))
    if names := list(map(name_of, lost)):
        yield f"There is no prediction for {some(names)}."


def _files(jobs: Sequence[Job]) -> tuple[AffectedFile, ...]:
    merged: dict[object, dict[FileEvent, int]] = {}
    for key, counts in (entry for job in jobs for entry in job.files.items()):
        merged[key] = Counter(merged[key]) + Counter(counts) if key in merged else counts
    files = map(_summed_up, merged.values())
    return tuple(sorted(files, key=lambda file: (file.action in ("none", "filled"), name_of(file))))


def _summed_up(counts: dict[FileEvent, int]) -> AffectedFile:
    """That a file was met or filled matters less than what a guard had to do about it."""
    main = max(counts, key=lambda one: (one.action not in ("none", "filled"), counts[one], -_ACTIONS.index(one.action)))
    index = next((one.place for one in (main, *counts) if one.place is not None), None)
    times = sum(count for one, count in counts.items() if one.action != "none" or main.action == "none")
    return AffectedFile(main.name, index, main.fault, "", main.use, main.action, times)
