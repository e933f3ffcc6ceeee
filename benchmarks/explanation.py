"""The time of a bad step with its explanation and that of `save_state`, in healthy steps."""

import itertools
import tempfile
from functools import partial

import torch

from benchmarks import trainers
from benchmarks.machine import DEVICE, wait_for_device
from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from benchmarks.timing import in_turn, ratio
from monai_nanguard import StepGuard

TARGET = 10


def nan_voxel(image):
    image = image.clone()
    image.view(-1)[0] = torch.nan
    return image


def blank_sample(image):
    return torch.cat([torch.zeros_like(image[:1]), image[1:]])


def zero_voxel(image):
    return nan_voxel(image).nan_to_num(0.0)


def bright_voxel(image):
    return nan_voxel(image).nan_to_num(300.0)


# What is done to the batch, and a term of the loss that fails on it. Each needs other experiments.
FAULTS = {
    "a NaN voxel": (nan_voxel, lambda image, pred: 0),
    "log 0 in the loss": (zero_voxel, lambda image, pred: image.abs().log().mean()),
    "the slope of sqrt at 0": (zero_voxel, lambda image, pred: (pred.abs().mean() * image.abs().min()).sqrt()),
    "0/0 on a blank sample": (blank_sample, lambda image, pred: (image[0] / image[0].std()).mean()),
    "a float16 overflow": (bright_voxel, lambda image, pred: image.half().square().max()),
}


def run(quick):
    rows = {name: [name] for name in FAULTS}
    worst = 0.0
    for workload, name in itertools.product((trainers.unet(quick), trainers.transformer(quick)), FAULTS):
        with quietly():
            cost, cause = measure(workload, *FAULTS[name], rounds=1 if quick else 3)
        rows[name] += [cost, f"`{cause}`"]
        worst = max(worst, cost.median)
    with quietly():
        unet, vit = (
            save_state(make(quick), rounds=2 if quick else 15) for make in (trainers.unet, trainers.transformer)
        )
    note = (
        f"Target of at most {TARGET} steps: {verdict(worst <= TARGET)}. With `save_state=True`, a healthy guarded step "
        f"takes {unet} as long on the UNet, and {vit} on the ViT."
    )
    yield table("One explained step, in healthy steps", ("Fault", "UNet", "Cause", "ViT", "Cause"), rows.values(), note)


def make_step(workload, term=lambda image, pred: 0):
    torch.manual_seed(0)
    network = workload.network().to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)

    def step(batch):
        optimizer.zero_grad()
        image, label = trainers.on_device(batch)
        pred = network(image)
        loss = workload.loss(pred, label) + 1e-3 * term(image, pred)
        loss.backward()
        optimizer.step()
        wait_for_device()
        return loss.detach()

    return step, network, optimizer


def save_state(workload, rounds):
    """The time of a healthy step that copies its state first, in guarded steps that do not."""
    step, network, optimizer = make_step(workload)
    with tempfile.TemporaryDirectory() as folder:
        guards = {
            on: StepGuard(network=network, optimizer=optimizer, output_dir=folder, save_state=on)
            for on in (True, False)
        }
        jobs = {on: partial(guard(step), workload.batch) for on, guard in guards.items()}
        in_turn(jobs, 2)
        times = in_turn(jobs, rounds)
        del guards, jobs  # They write their history now, while the folder is there.
    return ratio(times[True], times[False])


def measure(workload, spoil, term, rounds):
    step, network, optimizer = make_step(workload, term)
    guards = []

    # A new guard for each round, since a guard stops replaying a fault that it has explained several times.
    def warmed_up():
        guards.append(StepGuard(network=network, optimizer=optimizer))
        guarded = guards[-1](step)
        guarded(workload.batch)
        return guarded

    steps = iter([warmed_up() for _ in range(rounds)])
    bad = {**workload.batch, "image": spoil(workload.batch["image"])}
    times = in_turn({"bad": lambda: next(steps)(bad), "healthy": lambda: step(workload.batch)}, rounds)
    return ratio(times["bad"], times["healthy"]), guards[-1].incidents[0].cause
