"""Runs each scenario under each tool, and scores rescue and diagnosis apart."""

from tempfile import TemporaryDirectory

import torch

from benchmarks.faults import (
    data_scenarios,
    file_scenarios,
    finite_scenarios,
    numeric_scenarios,
    recurring_scenarios,
    state_scenarios,
)
from benchmarks.faults.healthy_scenarios import HEALTHY
from benchmarks.faults.spike_tools import Arc, LightningSpikes, SixSigma, ZClipping
from benchmarks.faults.tools import NAN_TOOLS, Ours
from benchmarks.faults.training import judge
from benchmarks.machine import threads
from benchmarks.peers import quietly
from benchmarks.tables import Long, table

OTHER_TOOLS = (*NAN_TOOLS, Arc, ZClipping, LightningSpikes, SixSigma)
TOOLS = (*OTHER_TOOLS, Ours)
SHORT_FAULTS = (*data_scenarios.SCENARIOS, *numeric_scenarios.SCENARIOS, *state_scenarios.SCENARIOS)
GROUPS = {
    "short": SHORT_FAULTS,
    "finite": finite_scenarios.SCENARIOS,
    "recurring": recurring_scenarios.SCENARIOS,
    "files": file_scenarios.SCENARIOS,
}
FAULTS = tuple(scenario for group in GROUPS.values() for scenario in group)
MARKS = {"finished": "F", "finite": "C", "learned": "L", "named": "O"}
LEGEND = "F: the run finished. C: its checkpoint is finite. L: it has learned. O: the origin was named."


def under_each_tool(scenario):
    outcomes = []
    for tool in TOOLS:
        with TemporaryDirectory() as folder, quietly(), threads(1):
            outcomes.append(judge(scenario, tool(folder)))
    return outcomes


def marks(outcome):
    return "".join(letter for field, letter in MARKS.items() if getattr(outcome, field)) or "-"


def ahead_of_us(outcomes, field):
    """The other tools that earn what `NanGuard()` does not."""
    names = [tool.name for tool, outcome in zip(OTHER_TOOLS, outcomes, strict=False) if getattr(outcome, field)]
    return "" if getattr(outcomes[-1], field) else "; ".join(names)


def disturbances(outcome, unguarded):
    """Whether the tool spoke up, changed the weights, and ended the run."""
    changed = outcome.finished and not all(map(torch.equal, outcome.state.values(), unguarded.state.values()))
    return outcome.reported, changed, not outcome.finished


def in_words(flags):
    words = ("false alarm", "changes the weights", "ends the run")
    return ", ".join(word for word, flag in zip(words, flags, strict=True) if flag) or "quiet"


def tables(quick):
    names = [tool.name for tool in TOOLS]
    groups = {
        kind: {scenario.name: under_each_tool(scenario) for scenario in (group[-1:] if quick else group)}
        for kind, group in GROUPS.items()
    }
    results = {name: outcomes for group in groups.values() for name, outcomes in group.items()}

    def counts(group, field):
        return [sum(getattr(outcome, field) for outcome in outcomes) for outcomes in zip(*group.values(), strict=True)]

    columns = {f"Rescued, of {len(group)} {kind}": counts(group, "rescued") for kind, group in groups.items()}
    for title, field in (("Reported", "reported"), ("Origin named", "named")):
        columns[f"{title}, of all {len(results)}"] = counts(results, field)
    yield table("Rescue and diagnosis", ("Tool", *columns), zip(names, *columns.values(), strict=True))

    rows = [(name, ahead_of_us(one, "rescued"), ahead_of_us(one, "named")) for name, one in results.items()]
    rows = [row for row in rows if any(row[1:])] or [("None", "", "")]
    yield table("Where another tool does better", ("Fault", "Rescued by", "Origin named by"), rows)
    rows = [(name, *map(marks, outcomes)) for name, outcomes in results.items()]
    yield Long(table("Each fault", ("Fault", *names), rows, LEGEND))

    healthy = {}
    for scenario in HEALTHY[:1] if quick else (*HEALTHY, *finite_scenarios.HEALTHY):
        unguarded, *outcomes = under_each_tool(scenario)
        healthy[scenario.name] = [disturbances(outcome, unguarded) for outcome in outcomes]
    by_tool = zip(names[1:], zip(*healthy.values(), strict=True), strict=True)
    rows = [(name, *map(sum, zip(*flags, strict=True))) for name, flags in by_tool]
    yield table(f"Harm to {len(healthy)} healthy runs", ("Tool", "False alarms", "Weights changed", "Runs ended"), rows)
    rows = [(name, *map(in_words, flags)) for name, flags in healthy.items()]
    yield Long(table("Each healthy run", ("Run", *names[1:]), rows))
