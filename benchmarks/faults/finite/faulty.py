"""Faulty runs. `FAULTY[name].make(seed)` gives one, and `make(seed, faulty=False)` its twin without the fault."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.functional import mse_loss

from benchmarks.faults.finite.run import Run, adam, dice_loss, make_network, sgd


class Fault(NamedTuple):
    """`cause` is what a guard should call it, though a ruinous step may rightly get a second name later."""

    make: Callable
    cause: str


FAULTY = {}


def fault(cause, optimizers=(sgd, adam)):
    def added(function):
        for optimizer in optimizers:
            make = partial(build, function, optimizer)
            FAULTY[f"{function.__name__}-{optimizer.__name__}"] = Fault(make, cause)
        return function

    return added


def build(function, optimizer, seed=0, faulty=True):
    return function(partial(Run, seed, optimizer), faulty)


def spoil(run, faulty, step, key, change):
    """Change the first sample of one batch, in place."""
    if faulty:
        run.fault, run.spoiled = step, (run.batch(step)["image_meta_dict"]["filename_or_obj"][0], key)
        run.spoilers[step] = lambda batch: change(batch[key][0])
    return run


def reschedule(run, faulty, step, schedule):
    if faulty:
        run.fault, run.schedule = step, schedule
    return run


def without_norm():
    return make_network(nn.Identity)


@fault("spike")
def mask_of_255(new, faulty):
    return spoil(new(size=2), faulty, 340, "label", lambda label: label.mul_(255))


@fault("spike")
def image_in_other_units(new, faulty):
    return spoil(new(network=without_norm), faulty, 300, "image", lambda image: image.mul_(1000).sub_(200))


@fault("spike")
def hot_voxel(new, faulty):
    """Only BatchNorm's running statistics are harmed, so the loss stays as it was."""
    return spoil(new(), faulty, 350, "image", lambda image: image[0, 8, 8].fill_(1e6))


@fault("spike")
def one_step_at_a_huge_rate(new, faulty):
    return reschedule(new(), faulty, 300, lambda step: 3e4 if step == 300 else 1)


@fault("collapse")
def warm_up_too_high(new, faulty):
    run = new(network=without_norm)
    run.schedule = lambda step: min(step / 50, 1)
    return reschedule(run, faulty, 100, lambda step: min(step / 50, 1) * 300 ** min(max(step - 100, 0) / 150, 1))


@fault("collapse")
def rate_too_high_for_dice(new, faulty):
    """The sigmoid saturates, so neither the loss nor the gradient is ever large."""
    return reschedule(new(loss=dice_loss, network=without_norm), faulty, 200, lambda step: 1 if step < 200 else 100)


@fault("divergence", [sgd])
def divergence_to_nan(new, faulty):
    run = new(loss=lambda logits, label: mse_loss(logits, 2 * label - 1))
    run.schedule = lambda step: 0.2 * min(step / 50, 1)
    return reschedule(run, faulty, 1, lambda step: 60 * min(step / 300, 1))


@fault("stall")
def half_dice_overflows(new, faulty):
    """Each voxel stands for a 512 times larger volume, whose sum of chances is Inf in float16."""

    def loss(logits, label):
        chance = (logits.half() if faulty else logits).sigmoid()
        return 1 - (1024 * (chance * label).sum() + 1) / (512 * chance.sum() + 512 * label.sum() + 1)

    run = new(loss=loss, steps=200)
    run.fault = 1 if faulty else None
    return run


@fault("stall")
def dead_units(new, faulty):
    """No ReLU of the last layer ever fires, so only the last bias has a gradient."""
    run = new(steps=200)
    if faulty:
        run.fault = 1
        nn.init.constant_(run.network[4].bias, -100)
    return run


@fault("stall")
def only_overflows(new, faulty):
    """The slope of a root at 0 is infinite at every loss scale, under a finite loss."""
    run = new(steps=200)
    run.scaler = torch.amp.GradScaler("cpu")
    if faulty:
        run.fault, run.loss = 1, lambda logits, label: dice_loss(logits, label) + (0 * logits).sum().sqrt()
    return run


@fault("stall")
def rate_of_zero(new, faulty):
    return reschedule(new(steps=200), faulty, 1, lambda step: 0)
