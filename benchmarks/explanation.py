"""The time of a bad step with its explanation, in healthy steps."""

import itertools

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
    note = f"Target of at most {TARGET} steps: {verdict(worst <= TARGET)}."
    yield table("One explained step, in healthy steps", ("Fault", "UNet", "Cause", "ViT", "Cause"), rows.values(), note)


def measure(workload, spoil, term, rounds):
    torch.manual_seed(0)
    network = workload.network().to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    guards = []

    def step(batch):
        optimizer.zero_grad()
        pred = network(batch["image"])
        loss = workload.loss(pred, batch["label"]) + 1e-3 * term(batch["image"], pred)
        loss.backward()
        optimizer.step()
        wait_for_device()
        return loss.detach()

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
