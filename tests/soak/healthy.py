"""The campaign of healthy runs that look alarming. A guard must say nothing, and change no bit."""

import itertools
import sys
import time
from collections import Counter
from functools import cache, partial

import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from benchmarks.faults.finite.healthy import HEALTHY
from benchmarks.faults.finite.run import Run, adam
from monai_nanguard import StepGuard, TrainingStopped
from monai_nanguard.demo.cases import load_template

MODES = ("warn", "act")
WITH_OUTLIERS = ("rare_hot_lesions", "outlying_regression_targets", "second_site", "rare_second_task")
BRAIN, PATCH = "brain_template", 16
LENGTHS = {BRAIN: 400}
LENGTH = 1500  # The envelopes are renewed after 1,000 steps.


def add_arguments(parser):
    parser.add_argument("--steps", type=int, default=300_000, help="at least so many healthy steps (default: 300,000)")


@cache
def brain():
    image, label, _ = load_template()
    return torch.from_numpy(image.copy()), torch.from_numpy(label).float()


def brain_run(seed, steps):
    """The demo's network and template, in patches from anywhere, so that many are blank or hold a sliver of brain."""
    network = partial(UNet, 3, 1, 3, channels=(8, 16), strides=(2,), num_res_units=1, norm="batch")
    run = Run(seed, adam, steps=steps, size=2, network=network, loss=DiceCELoss(to_onehot_y=True, softmax=True))
    corners = [torch.randint(side - PATCH, (len(run.images),), generator=run.generator) for side in brain()[0].shape]
    blocks = [tuple(slice(start, start + PATCH) for start in corner) for corner in torch.stack(corners, 1).tolist()]
    run.images, run.labels = (torch.stack([volume[block] for block in blocks])[:, None] for volume in brain())
    return run


def state_of(run):
    return [value for network in run.networks for value in network.state_dict().values()] + [torch.get_rng_state()]


def judge(name, seed, mode, steps):
    """What went wrong in one run, or `None`."""
    make = brain_run if name == BRAIN else HEALTHY[name]
    expected, run = state_of(make(seed, steps).train()), make(seed, steps)
    guard = StepGuard(network=run.networks, optimizer=run.optimizers, finite_faults=mode)
    try:
        run.train(guard(run.step))
    except TrainingStopped as stop:
        return str(stop)
    if said := [*guard.alerts, *guard.incidents]:
        return str(said[0])
    return None if all(map(torch.equal, expected, state_of(run))) else "It differs from the run with no guard."


def try_plan(plan):
    return judge(*plan)


def plans_from(first_seed, steps):
    """Each kind of run gets the two modes in turn, so that no step is counted twice. "warn" tells of any outlier."""
    for seed in itertools.count(first_seed):
        for index, name in enumerate((BRAIN, *HEALTHY)):
            if steps <= 0:
                return
            length = LENGTHS.get(name, LENGTH)
            steps -= length
            yield name, seed, "act" if name.startswith(WITH_OUTLIERS) else MODES[(seed + index) % 2], length


def main(options, map_runs):
    started, plans = time.monotonic(), list(plans_from(options.seed, options.steps))
    steps, failed = Counter(), 0
    for done, ((name, seed, mode, length), trouble) in enumerate(zip(plans, map_runs(try_plan, plans), strict=True), 1):
        steps[mode] += length
        if trouble:
            failed += 1
            print(f"\n{name}, seed {seed}, finite_faults={mode!r}: {trouble}", flush=True)
        if done % 10 == 0:
            print(f"{done:,} of {len(plans):,} healthy runs, {steps.total():,} steps, {failed} harmed", file=sys.stderr)
    by_mode = " and ".join(f"{steps[mode]:,} under {mode!r}" for mode in MODES)
    print(
        f"\n{steps.total():,} healthy steps ({by_mode}) in {len(plans):,} runs, {time.monotonic() - started:.0f} s: "
        f"{failed:,} runs had an alert, an action or a changed bit"
    )
    return not failed
