"""The fault matrix: every scenario under every tool."""

from tempfile import TemporaryDirectory

import torch

from benchmarks.faults import data_scenarios, numeric_scenarios, state_scenarios
from benchmarks.faults.healthy_scenarios import HEALTHY
from benchmarks.faults.tools import TOOLS
from benchmarks.faults.training import judge
from benchmarks.machine import threads
from benchmarks.peers import quietly
from benchmarks.tables import table

FAULTS = (*data_scenarios.SCENARIOS, *numeric_scenarios.SCENARIOS, *state_scenarios.SCENARIOS)
MARKS = {
    "finished": ("F", "the run finished"),
    "finite": ("C", "the checkpoint evaluates finite"),
    "learned": ("L", "the checkpoint has learned the task"),
    "named": ("O", "the true origin was named"),
}


def under_each_tool(scenario):
    outcomes = []
    for tool in TOOLS:
        with TemporaryDirectory() as folder, quietly(), threads(1):
            outcomes.append(judge(scenario, tool(folder)))
    return outcomes


def marks(outcome):
    return "".join(letter for field, (letter, _) in MARKS.items() if getattr(outcome, field)) or "-"


def behind(outcomes):
    """The marks that ours, the last tool, lacks and another has. Finishing on NaN weights is no win."""
    *others, ours = outcomes
    best = "".join(marks(other._replace(finished=other.finished and other.finite)) for other in others)
    return "".join(letter for letter, _ in MARKS.values() if letter in best and letter not in marks(ours))


def disturbance(outcome, unguarded):
    if not outcome.finished:
        return "ends the run"
    same = all(map(torch.equal, outcome.state.values(), unguarded.state.values()))
    return ", ".join(["false alarm"] * bool(outcome.places) + ["changes the weights"] * (not same)) or "quiet"


def run(quick):
    names = [tool.name for tool in TOOLS]
    results = {scenario.name: under_each_tool(scenario) for scenario in (FAULTS[::16] if quick else FAULTS)}
    by_tool = list(zip(*results.values(), strict=True))
    totals = [
        (f"{letter}: {words}", *(sum(getattr(outcome, field) for outcome in outcomes) for outcomes in by_tool))
        for field, (letter, words) in MARKS.items()
    ]
    totals.append(("All four", *(sum(len(marks(one)) == len(MARKS) for one in outcomes) for outcomes in by_tool)))
    yield table(f"Totals of {len(results)} faults", ("Outcome", *names), totals)

    rows = [(name, *map(marks, outcomes), behind(outcomes)) for name, outcomes in results.items()]
    yield table("Each fault", ("Scenario", *names, "Where another tool does better"), rows)

    rows = []
    for scenario in HEALTHY[:1] if quick else HEALTHY:
        outcomes = under_each_tool(scenario)
        rows.append((scenario.name, *(disturbance(outcome, outcomes[0]) for outcome in outcomes[1:])))
    yield table("Healthy runs", ("Scenario", *names[1:]), rows)
