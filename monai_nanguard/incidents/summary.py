"""The summary of a run: its counts, its incidents in groups, and what the bad steps had in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from monai_nanguard.incidents.records import WEAK_CAUSES, Incident, Origin, Tally, some
from monai_nanguard.logs import printable

TRAITS = {"blank_input": "blank inputs", "empty_target": "empty targets"}
_KINDS = {"bad": "bad steps", "overflow": "scaler overflows"}
_SIGNIFICANT = 0.01  # Four tests are made on every run, and a false pattern sends people the wrong way.
_FEWEST = 3
_MOST_GROUPS = 100
_MOST_FILES = 1000
_OVERFLOW_FILES = 20
_DATA_CAUSES = {"bad_input", "blank_input"}
_IN_BFLOAT16 = "Or train in bfloat16 with clip_grad_norm_, since no scaler then holds the huge gradients back."
_FOR_OVERFLOWS = {
    "blank_input": f"Crop around the foreground, so that no input is blank. {_IN_BFLOAT16}",
    "empty_target": (
        "Keep these samples, since the model has to learn negatives. Where the loss divides by the number of "
        f"positives, divide by max(count, 1) instead of adding an epsilon. {_IN_BFLOAT16}"
    ),
}


@dataclass
class Group:
    """The incidents that share a kind, a cause and an origin, and how often each file was at fault."""

    first: Incident
    count: int = 0
    files: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        origin = f", from {self.first.origin}" if self.first.origin else ""
        files = some([f"{name} ({count:,})" for name, count in self.files.most_common()], 3)
        return f"{self.count:,} x {self.title}{origin}" + (f": {files}" if files else "")

    @property
    def title(self) -> str:
        """The cause, and what it did unless that was a bad step."""
        return self.first.cause + ("" if self.first.kind == "step" else f" ({self.first.action_in_words})")


class Groups:
    """Groups any number of incidents in bounded memory."""

    def __init__(self, incidents: Iterable[Incident] = ()) -> None:
        self._groups: dict[tuple[str, str, Origin | None], Group] = {}
        for incident in incidents:
            self.add(incident)

    def add(self, incident: Incident) -> None:
        key = (incident.kind, incident.cause, incident.origin)
        if key not in self._groups and len(self._groups) >= _MOST_GROUPS:
            key = (incident.kind, incident.cause, None)
        group = self._groups.setdefault(key, Group(incident))
        group.count += 1
        is_at_fault = bool(incident.samples) or incident.kind not in ("step", "alert")
        for name in incident.files if is_at_fault else ():
            if name in group.files or len(group.files) < _MOST_FILES:
                group.files[name] += 1

    def largest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: -group.count)

    def by_cause(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for group in self._groups.values():
            counts[group.first.cause] += group.count
        return counts

    def dominant(self) -> Incident | None:
        """The first incident of the most frequent cause that was shown, or else of the largest group."""
        counts = self.by_cause()
        groups = self.largest_first()
        best = max(groups, key=lambda g: (g.first.cause not in WEAK_CAUSES, counts[g.first.cause]), default=None)
        return best.first if best else None


class StepsToStop:
    """The bad steps that count towards a stop: the latest consecutive ones, and those that ended in a rollback."""

    def __init__(self, incidents: Iterable[Incident] = ()) -> None:
        self._rolled_back: Counter[str] = Counter()
        self._consecutive: Counter[str] = Counter()
        self._examples: dict[str, Incident] = {}
        self._iteration = 0
        for incident in incidents:
            self.add(incident)

    def add(self, incident: Incident) -> None:
        if incident.kind != "step" or incident.action not in ("skipped", "rolled_back"):
            return
        self._consecutive, self._iteration = self._up_to(incident), incident.iteration
        if self._consecutive[incident.cause] == 1 and incident.cause not in self._rolled_back:
            self._examples[incident.cause] = incident
        if incident.action == "rolled_back":
            self._rolled_back, self._consecutive = self._rolled_back + self._consecutive, Counter()

    def _up_to(self, incident: Incident) -> Counter[str]:
        """The causes of the consecutive bad steps that end with this one."""
        return Counter([incident.cause]) + (
            self._consecutive if incident.iteration <= self._iteration + 1 else Counter()
        )

    def with_dominant_cause(self, stop: Incident) -> Incident:
        """The stop with the cause of most of these steps. Its own may be only their last effect, or not be known."""
        counts = self._up_to(stop)
        if not counts.keys() <= _DATA_CAUSES:  # No rollback has a part in a stop for bad data.
            counts += self._rolled_back
        cause = max(counts, key=lambda cause: (cause not in WEAK_CAUSES, counts[cause], cause == stop.cause))
        if cause == stop.cause or cause in WEAK_CAUSES or "own_cause" in stop.evidence:
            return stop
        lead = self._examples[cause]
        finding = (
            f"It caused {counts[cause]:,} of the {counts.total():,} bad steps that led to this stop. "
            f"At iteration {lead.iteration:,}: {lead.evidence.get('finding', '')}"
        )
        evidence = {**stop.evidence, "finding": finding, "own_cause": stop.cause}
        return replace(stop, cause=lead.cause, origin=lead.origin, samples=(), evidence=evidence, advice=lead.advice)


def count_traits(tally: Tally, kind: str, traits: Iterable[str]) -> None:
    """Note the traits of one measured batch, whose step was `"good"`, `"bad"` or an `"overflow"`.

    `traits` may map each trait to the files that have it.
    """
    for trait, files in traits.items() if kind == "overflow" and isinstance(traits, Mapping) else ():
        known = tally.overflow_files.get(trait, [])
        tally.overflow_files[trait] = list(dict.fromkeys([*known, *files]))[:_OVERFLOW_FILES]
    counts = tally.traits.setdefault(kind, {})
    for name in ("measured", *traits):
        counts[name] = counts.get(name, 0) + 1


def share(tally: Tally, kind: str, trait: str) -> float:
    """The share of the measured steps of one kind that had the trait."""
    counts = tally.traits.get(kind, {})
    return counts.get(trait, 0) / max(counts.get("measured", 0), 1)


def patterns(tally: Tally) -> list[str]:
    """A sentence for each trait that bad steps or overflows have more often than chance allows."""
    return list(_patterns(tally).values())


def pattern_lines(tally: Tally) -> list[str]:
    """The patterns as they are printed. An overflow is no incident, so its pattern has its own files and fix."""
    lines = []
    for (kind, trait), pattern in _patterns(tally).items():
        lines.append(f"Pattern: {pattern}.")
        if kind == "overflow":
            files = tally.overflow_files.get(trait)
            lines[-1] += " The scaler skips each of those steps, and lowers the loss scale for all the others."
            lines[-1] += (f" Among their files: {some(files)}." if files else "") + f" Fix: {_FOR_OVERFLOWS[trait]}"
    return lines


def has_overflow_pattern(tally: Tally) -> bool:
    return any(kind == "overflow" for kind, _ in _patterns(tally))


def _patterns(tally: Tally) -> dict[tuple[str, str], str]:
    """By kind of step and trait.

    The test is a one-sided binomial test against the trait's rate in the whole run. Long runs measure only a
    sample of their good steps, so each kind of step is weighted by its true count.
    """
    totals = {"bad": tally.bad_steps + tally.repaired, "overflow": tally.overflows}
    totals["good"] = tally.steps - sum(totals.values())
    found = {}
    for kind, steps in _KINDS.items():
        measured = tally.traits.get(kind, {}).get("measured", 0)
        for trait, words in TRAITS.items():
            hits = tally.traits.get(kind, {}).get(trait, 0)
            if hits < _FEWEST or not tally.traits.get("good"):
                continue
            from scipy.special import bdtrc  # Here, since most runs never need it.

            rate = min(sum(share(tally, other, trait) * total for other, total in totals.items()) / tally.steps, 1.0)
            p = float(bdtrc(hits - 1, measured, rate))
            if p < _SIGNIFICANT and _beyond_sampling_error(tally, totals["good"], trait, hits, measured):
                how_many = f"all {hits:,}" if hits == measured else f"{hits:,} of {measured:,}"
                chance = "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
                found[kind, trait] = f"{how_many} {steps} had {words}; {_percent(rate)} of all steps do ({chance})"
    return found


def _beyond_sampling_error(tally: Tally, good_steps: int, trait: str, hits: int, measured: int) -> bool:
    """Where the good steps' rate is only an estimate, Fisher's test allows for its error."""
    good = tally.traits["good"]
    if good["measured"] >= good_steps:
        return True
    from scipy.stats import fisher_exact

    table = [[hits, measured - hits], [good.get(trait, 0), good["measured"] - good.get(trait, 0)]]
    return bool(fisher_exact(table, alternative="greater").pvalue < _SIGNIFICANT)


def _percent(rate: float) -> str:
    return f"{rate:.0%}" if rate >= 0.01 else f"{rate:.2%}"


def headline(tally: Tally) -> str:
    """The run's counts in one sentence."""
    voided, failed = tally.voided, tally.failed_predictions
    if tally.steps or not (tally.validations or tally.predictions or failed):
        start = f"{tally.bad_steps:,} of {tally.steps:,} steps were bad"
    elif tally.predictions or failed:
        start, failed = f"{failed:,} of {max(tally.predictions, failed):,} predictions failed", 0
    else:
        start, voided = f"{voided:,} of {tally.validations:,} validations were void", 0
    counts = {
        "repaired": tally.repaired,
        "rolled back": tally.rollbacks,
        "accumulation windows dropped": tally.dropped_windows,
        "validations voided": voided,
        "cases excluded from validation": tally.excluded,
        "predictions failed": failed,
        "alerts": tally.alerts,
        "routine scaler overflows": tally.overflows,
    }
    return start + "".join(f"; {words}: {count:,}" for words, count in counts.items() if count) + "."


def death(tally: Tally) -> str | None:
    """A sentence on the exception that ended the run, if one did."""
    return f"The run ended with {tally.died_of.rstrip('.')}." if tally.died_of else None


def heavy_loss(tally: Tally) -> str | None:
    """A warning if over a tenth of the steps, or of the validations, was thrown away."""
    for lost, total, what in (
        (tally.bad_steps, tally.steps, "steps"),
        (tally.dropped_windows, tally.windows, "accumulation windows"),
    ):
        if lost * 10 > total:
            return (
                f"{lost / total:.0%} of the {what} were skipped, so the model saw less data than planned, "
                f"and not a random part of it. Fix the cause{' before you trust the result' * (lost > 10)}."
            )
    if tally.voided * 10 > tally.validations:
        return (
            f"{tally.voided:,} of {tally.validations:,} validations were void, and a void one can save no best model. "
            "Fix or remove the validation cases that the incidents name."
        )
    return None


def summary(tally: Tally, groups: Groups) -> str:
    """The end-of-run summary."""
    largest = groups.largest_first()
    lines = [" ".join(filter(None, (headline(tally), death(tally)))), *map(str, largest[:5])]
    if len(largest) > 5:
        lines.append(f"and {len(largest) - 5} smaller groups")
    return "\n  ".join(map(printable, [*lines, *pattern_lines(tally)]))
