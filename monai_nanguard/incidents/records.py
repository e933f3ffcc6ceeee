"""What a guard records. Reports are made from these alone."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monai_nanguard.logs import printable

TRACE_KEY = "nanguard_trace"  # Where a traced pipeline leaves the story that an incident quotes.
TRAINING, VALIDATION, INFERENCE = "training", "validation", "inference"  # What a sample is used for.
FAULTS_OF_FILES = {"nan": "nan", "inf": "inf", "empty": "empty", "blank": "blank", "half_range": "range"}  # By check.
WEAK_CAUSES = ("unknown", "transient")  # These say that nothing was shown.


class Story(str):
    """The text that a traced pipeline leaves in a sample, with what an incident needs of it as values.

    To collation, caches and the user's code it is a string, so a sample needs no further key.

    Attributes:
        files: For each key that something happened to, the file that was at fault. A bare array has the key "".
        fixes: For each key that was left with NaN or Inf, what to do about it.
        lost: The files whose NaN became most of an image, and was then hidden or filled.
    """

    files: dict[str, str]
    fixes: dict[str, str]
    lost: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sample:
    """A sample at fault: its `index` in the batch and, where they are known, its file and its index in the dataset."""

    index: int
    name: str | None = None
    dataset_index: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return by_file([self])[0]


@dataclass(frozen=True)
class AffectedFile:
    """A file that was damaged, filled or blank, and what was done about it.

    Attributes:
        name: Its path as loaded, or whatever else the sample is known by.
        index: The sample's index in its dataset.
        fault: `"unreadable"`, `"nan"`, `"inf"`, `"empty"`, `"blank"` or `"range"`.
        reason: One line on what is wrong, which starts with the name.
        use: `"training"`, `"validation"` or `"inference"`.
        action: `"replaced"`, `"skipped"`, `"excluded"`, `"filled"` or `"none"`.
        times: How often.
        dataset: Its dataset's size and a checksum of some of its paths, as `"size:checksum"`.
        is_final: Marks a record that only says that its loader was read once, after the last training step.
        is_told: Whether whoever left this note has logged it already.
        channels: In a transform's note, whether each channel had the fault. Each may come from a file of its own.
    """

    name: str | None
    index: int | None
    fault: str
    reason: str = field(default="", compare=False)
    use: str = ""
    action: str = "none"
    times: int = 1
    dataset: str | None = None
    is_final: bool = False
    is_told: bool = field(default=False, compare=False)
    channels: tuple[bool, ...] = field(default=(), compare=False)


def by_file(samples: Iterable[Sample]) -> list[str]:
    """The samples in words, with a file named once for all its crops."""
    indices: dict[str | None, list[str]] = {}
    for sample in samples:
        indices.setdefault(sample.name, []).append(str(sample.index))
    places = {name: f"sample{'s' * (len(found) > 1)} {some(found, 8)}" for name, found in indices.items()}
    return [f"{name} ({place})" if name else place for name, place in places.items()]


@dataclass(frozen=True)
class Origin:
    """The operation that made the non-finite values that reached the bad result.

    Attributes:
        phase: `"forward"`, `"backward"` or `"optimizer"`.
        op: The operator. In backward, the autograd node; in the optimizer phase, the optimizer's class.
        module: Its name in the network's `named_modules()`, or the class of a module outside it, such as a loss.
        source: `file:line` of the nearest code outside torch. In backward, the line of the forward operation.
    """

    phase: str
    op: str
    module: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        source = f" at {self.source}" if self.source else ""
        return f"{self.op} ({self.phase}){module}{source}"


@dataclass(frozen=True)
class Incident:
    """One bad step, case or alert: what the guard did about it, where it came from and how to prevent it.

    Attributes:
        iteration: The step's number, from 1.
        epoch: The epoch, as the framework counts it; 0 in a plain loop.
        rank: The rank that met the fault.
        action: `"skipped"`, `"repaired"`, `"rolled_back"`, `"voided"`, `"excluded"` or `"stopped"`. It is `"warned"`
            for an alert, `"fixed"` for a cure, and `"replayed"` from `replay_incident`.
        update_applied: Whether an optimizer changed the weights in this step.
        cause: `"bad_input"`, `"corrupt_state"`, `"divergence"`, `"blank_input"`, `"precision"`,
            `"unstable_op"`, `"transient"` or `"unknown"`; with finite numbers, `"spike"`, `"collapse"` or `"stall"`.
        origin: The operation at fault, where one was found.
        samples: The samples at fault. `evidence["files"]` names the whole batch.
        evidence: What was seen and tried, as JSON values. docs/formats.md lists the keys.
        advice: What to change.

    Example:
        >>> for incident in guard.incidents:
        ...     print(incident.cause, [sample.name for sample in incident.samples])
    """

    iteration: int
    epoch: int
    rank: int
    action: str
    update_applied: bool
    cause: str
    origin: Origin | None = None
    samples: tuple[Sample, ...] = ()
    evidence: dict[str, Any] = field(default_factory=dict)
    advice: str = ""

    @property
    def kind(self) -> str:
        """`"alert"`, `"voided"`, `"excluded"`, `"prediction"` for one that failed, or else `"step"`."""
        if self.action in ("warned", "voided", "excluded"):
            return "alert" if self.action == "warned" else self.action
        return "prediction" if self.evidence.get("phase") == "inference" else "step"

    @property
    def action_in_words(self) -> str:
        """The action as a message says it."""
        words = {"alert": "alert", "voided": "validation voided", "excluded": "case excluded from validation"}
        if self.kind == "prediction" and self.action == "skipped":
            return "prediction failed"
        return words.get(self.kind, self.action.replace("_", " "))

    @property
    def files(self) -> list[str]:
        """The files at fault, or where no sample was singled out, those of the whole batch."""
        named = [sample.name for sample in self.samples if sample.name]
        return list(dict.fromkeys(named or self.evidence.get("files") or ()))

    @property
    def replay_call(self) -> str | None:
        """The code that runs the step again, if its state was saved."""
        if not self.evidence.get("state_file"):
            return None
        path = os.path.join(self.evidence.get("output_dir", ""), self.evidence["state_file"])
        return f"monai_nanguard.replay_incident({path!r}, step, network=network, raise_at_origin=True)"

    def __str__(self) -> str:
        seen = self.evidence
        place = [f"epoch {self.epoch}"] if self.epoch else []
        if seen.get("world_size", 1) > 1:
            place.append(f"rank {self.rank}")
        where = f" ({', '.join(place)})" if place else ""
        comma = "" if self.kind == "step" or self.kind == "voided" else ","
        files = (seen[key] for key in ("last_good_file", "before_file") if seen.get(key))
        saved = [os.path.join(seen.get("output_dir", ""), file) for file in files]
        lines = [
            f"Iteration {self.iteration}{where}{comma} {self.action_in_words}: {seen.get('symptom', 'a bad step')}.",
            seen.get("outcome"),
            f"Cause: {self.cause}. {seen.get('finding', '')}".rstrip(),
            self.origin and f"Origin: {self.origin}",
            self.samples and f"Samples: {some(by_file(self.samples))}",
            not self.samples and seen.get("files") and f"Batch: {some(seen['files'])}",
            *(f"Trace: {story}" for story in seen.get("traces", [])[:2]),
            seen.get("left_non_finite") and f"Not restored, and not finite: {some(seen['left_non_finite'], 2)}",
            saved and f"Saved: {some(saved)}",
            self.replay_call and f"Replay: {self.replay_call}",
            self.advice and f"Fix: {self.advice}",
        ]
        return "\n  ".join(printable(str(line).replace("\n", " ")) for line in lines if line)


def some(names: list[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


class Point(NamedTuple):
    """One training step on the curves. A value is `None` where it was unknown or not finite."""

    iteration: int
    loss: float | None
    grad_norm: float | None
    loss_scale: float | None


@dataclass
class Tally:
    """The counts of one run, which stay small however long it is.

    Attributes:
        steps: Training steps, good and bad.
        bad_steps: Steps that were undone.
        cured_steps: Those whose fault has since been cured.
        repaired: Steps whose gradients were repaired.
        overflows: Routine gradient overflows under a `GradScaler`.
        windows: Gradient accumulation windows that reached their optimizer step.
        dropped_windows: Those whose update was dropped because of an earlier, bad micro-batch.
        rollbacks: Restored snapshots.
        validations: Runs of a guarded evaluator.
        voided: Those that were void.
        stop_reason: Why the guard stopped the run, if it did.
        excluded: Distinct damaged cases that were left out of validations.
        predictions: Cases of a guarded inference.
        failed_predictions: Those that got no output.
        alerts: What was noticed and not acted on.
        died_of: The exception that ended the run, if one did.
        bad_predictions: A plain loop's non-finite predictions since its last training step.
        standing: `"collapse"` or `"stall"`, if one was noticed and has not been undone or ended.
        inputs: How many images were measured.
        blank_inputs: Those that were blank.
        traits: For `"good"`, `"bad"` and `"overflow"` steps, how many batches were `"measured"`, and how many of
            those had a `"blank_input"` or an `"empty_target"`.
        overflow_files: For each of those two traits, some of the files that had it in a routine overflow.
    """

    steps: int = 0
    bad_steps: int = 0
    repaired: int = 0
    overflows: int = 0
    windows: int = 0
    dropped_windows: int = 0
    rollbacks: int = 0
    validations: int = 0
    voided: int = 0
    stop_reason: str | None = None
    excluded: int = 0
    predictions: int = 0
    failed_predictions: int = 0
    alerts: int = 0
    died_of: str | None = None
    bad_predictions: int = 0
    standing: str | None = None
    inputs: int = 0
    blank_inputs: int = 0
    cured_steps: int = 0
    traits: dict[str, dict[str, int]] = field(default_factory=dict)
    overflow_files: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """One run as read back from an output folder. `tally` is `None` if its history was not found."""

    id: str
    incidents: tuple[Incident, ...]
    points: tuple[Point, ...]
    tally: Tally | None
    alerts: tuple[Incident, ...] = ()
