"""Draws the batches of a run: their accumulation windows, and the faults among them.

Every fault here shows before any optimizer has moved a weight, so the guard must leave no trace of its window. What no
guard could get right is left out by `possible_faults`, and nowhere else.
"""

import random
from dataclasses import dataclass

from tests.soak.adapters import ADAPTERS
from tests.soak.job import BAD_LOSS, FAULTS, RAISING


@dataclass(frozen=True)
class Step:
    iteration: int  # From 1, over the whole run.
    work: str  # "train", "forward" or "nothing"
    fault: str | None
    closes_window: bool
    dropped: bool  # Its window holds a fault.


def draw_plan(setup, seed, rate=None):
    """A list of epochs of equal length, each a list of steps. `rate` is the chance of a fault in a step."""
    generator = random.Random(f"plan {seed}")
    rate = generator.choice([0.3, 0.5, 0.6]) / setup.window**0.5 if rate is None else rate
    lengths = [setup.window] * generator.randint(8, 20)
    if setup.short_window:
        lengths[-1] = generator.randint(1, setup.window - 1)
    epochs, iteration, length_is_known, work = [], 0, False, "train"
    for _ in range(3):
        epochs.append([])
        for length in lengths:
            if setup.pauses and generator.random() < 0.4:
                work = generator.choice(["train", "train", "forward", "nothing"])
            faults = []
            for place in range(1, length + 1):
                kinds = possible_faults(setup, work, length_is_known, place == length < setup.window)
                faults.append(generator.choice(kinds) if kinds and generator.random() < rate else None)
            for place, fault in enumerate(faults, 1):
                iteration += 1
                epochs[-1].append(Step(iteration, work, fault, place == length, any(faults)))
            length_is_known |= length == setup.window and not any(faults)
    return epochs


def possible_faults(setup, work, length_is_known, ends_short_window):
    if work != "train":
        return BAD_LOSS if work == "forward" else ()
    left_out = set(ADAPTERS[setup.adapter].lacks_faults)
    if setup.scaler:  # NaN gradients under a finite loss are exactly what a routine overflow looks like.
        left_out.add("nan_gradient")
    if setup.window > 1 and setup.zero_after and not setup.accelerate and (ends_short_window or not length_is_known):
        # A step that is cut off calls neither `step` nor `zero_grad`, so only the length of earlier windows tells
        # whether it was the last of its own. One cut at 2 and an update at 4 fit windows of two and windows of four.
        left_out.update(RAISING, BAD_LOSS if setup.early_return else ())
    return [fault for fault in FAULTS if fault not in left_out]


def steps_of(plan):
    return [step for epoch in plan for step in epoch]


def faults_of(plan):
    return [step for step in steps_of(plan) if step.fault]
