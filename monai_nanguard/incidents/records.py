"""What a guard records. Reports are made from these alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monai_nanguard.logs import printable

TRACE_KEY = "nanguard_trace"  # Where a traced pipeline leaves the story that an incident quotes.
_ACTION_WORDS = {"rolled_back": "rolled back", "voided": "validation voided"}


@dataclass(frozen=True)
class Sample:
    """A guilty sample: its `index` in the batch, and its path as loaded, if the batch carries one."""

    index: int
    name: str | None = None

    def __str__(self) -> str:
        return f"{self.name} (sample {self.index})" if self.name else f"sample {self.index}"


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
    """One bad step: what the guard did about it, where it came from and how to prevent it.

    Attributes:
        iteration: The step's number, from 1.
        epoch: The epoch, as the framework counts it; 0 in a plain loop.
        rank: The rank that met the fault.
        action: `"skipped"`, `"repaired"`, `"rolled_back"`, `"voided"` or `"stopped"`.
        update_applied: Whether an optimizer changed the weights in this step.
        cause: `"bad_input"`, `"corrupt_state"`, `"divergence"`, `"blank_input"`, `"precision"`,
            `"unstable_op"`, `"transient"` or `"unknown"`.
        origin: The guilty operation, where one was found.
        samples: The guilty samples. `evidence["files"]` names the whole batch.
        evidence: What was seen and tried, as JSON values. docs/incidents.md lists the keys.
        advice: What to change.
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

    def __str__(self) -> str:
        seen = self.evidence
        place = [f"epoch {self.epoch}"] * bool(self.epoch) + [f"rank {self.rank}"] * (seen.get("world_size", 1) > 1)
        where = f" ({', '.join(place)})" if place else ""
        action = _ACTION_WORDS.get(self.action, self.action)
        lines = [
            f"Iteration {self.iteration}{where} {action}: {seen.get('symptom', 'a bad step')}.",
            seen.get("outcome"),
            f"Cause: {self.cause}. {seen.get('finding', '')}".rstrip(),
            self.origin and f"Origin: {self.origin}",
            self.samples and f"Samples: {some([str(sample) for sample in self.samples])}",
            not self.samples and seen.get("files") and f"Batch: {some(seen['files'])}",
            *(f"Trace: {story}" for story in seen.get("traces", [])[:2]),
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
        repaired: Steps whose gradients were repaired.
        overflows: Routine gradient overflows under a `GradScaler`.
        windows: Gradient accumulation windows that reached their optimizer step.
        dropped_windows: Those whose update was dropped because of an earlier, bad micro-batch.
        rollbacks: Restored snapshots.
        validations: Runs of a guarded evaluator.
        voided: Those that were void.
        stop_reason: Why the guard stopped the run, if it did.
        traits: For `"good"`, `"bad"` and `"overflow"` steps, how many batches were `"measured"`, and how many of
            those had a `"blank_input"` or an `"empty_target"`.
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
    traits: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """One run as read back from an output folder. `tally` is `None` if only its incidents were found."""

    id: str
    incidents: tuple[Incident, ...]
    points: tuple[Point, ...]
    tally: Tally | None
