"""What each tool adds to a healthy training step."""

from statistics import mean
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks import trainers
from benchmarks.machine import ON_GPU
from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from benchmarks.timing import in_turn, milliseconds, ratio
from benchmarks.trainers import ANOMALY, LOOP, NO_GUARD, NORMS, OURS, STABILITYGUARD, TOOLS, Trainer
from monai_nanguard.guard.snapshots import Snapshots

TARGET = 1.25  # Times the own time of the norms alone.
FINITE_TARGET = 0.005
IGNORING, FINITE = '`NanGuard(finite_faults="ignore")`', "looking for finite faults, within `NanGuard()`"
CONTROL = "no guard again, as a control"
# These two also work inside the backward pass, so their own time cannot be told from the network's.
INSEPARABLE = (ANOMALY, STABILITYGUARD)


def run(quick):
    yield measure(trainers.unet(quick), quick, FINITE_TARGET)
    yield measure(trainers.transformer(quick), quick)
    if ON_GPU:
        yield measure(trainers.large_unet(quick), quick, FINITE_TARGET)


def measure(workload, quick, finite_target=None):
    # 100 steps hold one snapshot, as any 100 steps of a long run do.
    rounds, few = (3, 2) if quick else (100, 15)
    with TemporaryDirectory() as log_dir, quietly():
        runs = {tool: Trainer(workload, tool, log_dir) for tool in (NO_GUARD, CONTROL, *TOOLS)}
        runs[IGNORING] = Trainer(workload, OURS, finite_faults="ignore")
        in_turn(runs, 2)
        for trainer in runs.values():
            trainer.work.seconds = trainer.whole.seconds = 0.0
        with patch.object(Snapshots, "take", autospec=True, side_effect=Snapshots.take) as snapshots:
            times = in_turn(runs, few)
            closest = {tool: runs[tool] for tool in (NO_GUARD, OURS, IGNORING, NORMS, LOOP)}
            for tool, more in in_turn(closest, rounds - few).items():
                times[tool] += more
        shares = {tool: mean(times[tool]) / mean(times[NO_GUARD]) if ON_GPU else own_share(runs[tool]) for tool in runs}
        for trainer in runs.values():
            trainer.close()
    if said := [*runs[OURS].guard.incidents, *runs[OURS].guard.alerts]:
        raise RuntimeError(f"The steps are meant to be healthy: {said[0]}")

    rows = []
    for tool in (*TOOLS, CONTROL):
        paired = ratio(times[tool], times[NO_GUARD][: len(times[tool])])
        own = shares[tool] - shares[NO_GUARD]
        goal = ""
        if tool == OURS:
            times_norms = own / (shares[NORMS] - shares[NO_GUARD])
            goal = f"{times_norms:.2f}× the norms alone, of at most {TARGET}×: {verdict(times_norms <= TARGET)}"
            goal += f"; below the `isfinite` loop: {verdict(shares[OURS] < shares[LOOP])}"
        rows.append((tool, len(times[tool]), paired.as_overhead(), "" if tool in INSEPARABLE else f"{own:+.2%}", goal))
    own = shares[OURS] - shares[IGNORING]
    goal = f"at most {finite_target:.1%}: {verdict(own <= finite_target)}" if finite_target else ""
    rows.insert(1, (FINITE, len(times[OURS]), ratio(times[OURS], times[IGNORING]).as_overhead(), f"{own:+.2%}", goal))
    note = (
        f"An unguarded step takes {milliseconds(times[NO_GUARD])} ms and trains {runs[NO_GUARD].tensors()} parameter "
        f"tensors. Snapshots within the guard's timed steps: {snapshots.call_count // 2}."
    )
    header = ("Tool", "Steps", "Whole step", "Its mean" if ON_GPU else "Own time", "Target")
    return table(f"Healthy steps: {workload.name}", header, rows, note)


def own_share(trainer):
    """A mean and not a median, which would leave the snapshots out."""
    return trainer.whole.seconds / trainer.work.seconds - 1
