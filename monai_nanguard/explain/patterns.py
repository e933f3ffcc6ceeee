"""The summary of a run: its counts, its incidents in groups, and what the bad steps had in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from monai_nanguard.incidents.records import Incident, Origin, Tally, some
from monai_nanguard.logs import printable

TRAITS = {"blank_input": "blank inputs", "empty_target": "empty targets"}
_KINDS = {"bad": "bad steps", "overflow": "scaler overflows"}
_SIGNIFICANT = 0.01  # Four tests are made on every run, and a false pattern sends people the wrong way.
_FEWEST = 3
_MOST_GROUPS = 100
_MOST_FILES = 1000


@dataclass
class Group:
    """The incidents that share a cause and an origin, and how often each file was guilty."""

    first: Incident
    count: int = 0
    files: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        origin = f", from {self.first.origin}" if self.first.origin else ""
        files = some([f"{name} ({count:,})" for name, count in self.files.most_common()], 3)
        return f"{self.count:,} x {self.first.cause}{origin}" + (f": {files}" if files else "")


class Groups:
    """Groups any number of incidents in bounded memory."""

    def __init__(self, incidents: Iterable[Incident] = ()) -> None:
        self._groups: dict[tuple[str, Origin | None], Group] = {}
        for incident in incidents:
            self.add(incident)

    def add(self, incident: Incident) -> None:
        key = (incident.cause, incident.origin)
        if key not in self._groups and len(self._groups) >= _MOST_GROUPS:
            key = (incident.cause, None)
        group = self._groups.setdefault(key, Group(incident))
        group.count += 1
        for name in dict.fromkeys(sample.name for sample in incident.samples):
            if name and (name in group.files or len(group.files) < _MOST_FILES):
                group.files[name] += 1

    def largest_first(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: -group.count)


def count_traits(tally: Tally, kind: str, traits: Iterable[str]) -> None:
    """Note the traits of one measured batch, whose step was `"good"`, `"bad"` or an `"overflow"`."""
    counts = tally.traits.setdefault(kind, {})
    for name in ("measured", *traits):
        counts[name] = counts.get(name, 0) + 1


def share(tally: Tally, kind: str, trait: str) -> float:
    """The share of the measured steps of one kind that had the trait."""
    counts = tally.traits.get(kind, {})
    return counts.get(trait, 0) / max(counts.get("measured", 0), 1)


def patterns(tally: Tally) -> list[str]:
    """A sentence for each trait that bad steps or overflows have more often than chance allows.

    The test is a one-sided binomial test against the trait's rate in the whole run. Long runs measure only a
    sample of their good steps, so each kind of step is weighted by its true count.
    """
    totals = {"bad": tally.bad_steps + tally.repaired, "overflow": tally.overflows}
    totals["good"] = tally.steps - sum(totals.values())
    found = []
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
                found.append(f"{how_many} {steps} had {words}; {_percent(rate)} of all steps do ({chance})")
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
    counts = {
        "repaired": tally.repaired,
        "rolled back": tally.rollbacks,
        "accumulation windows dropped": tally.dropped_windows,
        "validations voided": tally.voided,
        "routine scaler overflows": tally.overflows,
    }
    more = "".join(f"; {words}: {count:,}" for words, count in counts.items() if count)
    return f"{tally.bad_steps:,} of {tally.steps:,} steps were bad{more}."


def heavy_loss(tally: Tally) -> str | None:
    """A warning if over a tenth of the steps, or of the validations, was thrown away."""
    for lost, total, what in (
        (tally.bad_steps, tally.steps, "steps"),
        (tally.dropped_windows, tally.windows, "accumulation windows"),
    ):
        if lost * 10 > total:
            return (
                f"{lost / total:.0%} of the {what} were skipped, so the model saw less data than planned, "
                "and not a random part of it. Fix the cause before you trust the result."
            )
    if tally.voided * 10 > tally.validations:
        return (
            f"{tally.voided:,} of {tally.validations:,} validations were void, and a void one can save no best model. "
            "Mend or remove the validation cases that the incidents name."
        )
    return None


def summary(tally: Tally, groups: Groups) -> str:
    """The end-of-run summary."""
    largest = groups.largest_first()
    lines = [headline(tally), *map(str, largest[:5])]
    if len(largest) > 5:
        lines.append(f"and {len(largest) - 5} smaller groups")
    lines += [f"Pattern: {pattern}." for pattern in patterns(tally)]
    return "\n  ".join(map(printable, lines))
