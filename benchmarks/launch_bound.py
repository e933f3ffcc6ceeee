"""A step of many tiny operations, as a small step on a GPU is, beside the same step with the bare checks.

Each way of guarding runs in a process of its own. All share one core, and take turns every few steps.
"""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.machine import DEVICE, wait_for_device
from benchmarks.script import Repeated
from benchmarks.tables import table, verdict
from benchmarks.timing import milliseconds, ratio
from benchmarks.trainers import BareChecks
from monai_nanguard import StepGuard, guard_training

TARGET = 1.10
STEPS_PER_TURN, FIRST_TURNS = 4, 70  # The guard measures the batch in each of a run's first 256 steps.
FLOOR, CONTROL = "the bare checks", "the bare checks again, as a control"
GUARDED = ("a step function", "an unedited loop")
WAYS = (FLOOR, *GUARDED, "no guard", CONTROL)


def stepping(way):
    """Returns a function that fetches a batch and trains on it."""
    torch.manual_seed(0)
    guard = guard_training() if way == "an unedited loop" else StepGuard() if way in GUARDED else None
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(50))
    network = nn.Sequential(*blocks).to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5)
    checks = BareChecks(network) if way in (FLOOR, CONTROL) else None

    def step(batch):
        checks and checks.before_step()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(network(batch["image"].to(DEVICE)), batch["label"].to(DEVICE))
        loss.backward()
        checks and checks.before_update()
        optimizer.step()
        checks and checks.after_update()
        return loss.detach()

    step = guard(step) if way == "a step function" else step
    batches = iter(DataLoader(Repeated({"image": torch.randn(16, 8), "label": torch.rand(16, 8)}), batch_size=None))
    return guard, lambda: step(next(batches))


def take_turns(way):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    guard, step = stepping(way)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(STEPS_PER_TURN):
            step()
        wait_for_device()
        print((time.perf_counter() - start) / STEPS_PER_TURN, flush=True)
    if guard and (guard.incidents or guard.alerts):
        sys.exit("The steps are meant to be healthy.")


def run(quick):
    first, turns = (0, 3) if quick else (FIRST_TURNS, 150)
    times, order = {way: [] for way in WAYS}, random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with ExitStack() as stack:
        commands = {way: [sys.executable, "-m", __name__, way] for way in WAYS}
        root = Path(__file__).parents[1]
        jobs = {way: stack.enter_context(subprocess.Popen(one, cwd=root, **pipes)) for way, one in commands.items()}
        for _ in range(first + turns):
            for way in order.sample(WAYS, len(WAYS)):
                print(file=jobs[way].stdin, flush=True)
                times[way].append(float(jobs[way].stdout.readline()))
    if any(job.returncode for job in jobs.values()):
        raise RuntimeError("The steps are meant to be healthy.")
    floor, rows = times.pop(FLOOR)[first:], []
    for way, seconds in times.items():
        paired = ratio(seconds[first:], floor)
        goal = f"at most {TARGET:.2f}×: {verdict(paired.median <= TARGET)}" if way in GUARDED else ""
        rows.append((way, paired, f"{mean(seconds[first:]) / mean(floor):.2f}×", goal))
    note = f"With the bare checks, a step takes {milliseconds(floor)} ms. The mean has the snapshots in it."
    header = ("Way", "Against the bare checks", "Its mean", "Target")
    yield table("Launch-bound steps: 50 blocks of `Linear(8, 8)`, `BatchNorm1d` and `Tanh`", header, rows, note)


if __name__ == "__main__":
    take_turns(sys.argv[1])
