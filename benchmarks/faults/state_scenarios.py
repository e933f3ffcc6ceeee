"""Faults in the weights, the buffers and the optimizer, which skipping a batch does not fix."""

import torch
from torch import nn

from benchmarks.faults.job import FAULT, adam, make_batch
from benchmarks.faults.scenario import GROWTH, IMAGE, Scenarios

SCENARIOS = Scenarios()
OPTIMIZER = r"\bAdam\b"
NORM = r"(?<!gradient )\bnorm\b"


def once(job, change):
    """Call `change(optimizer)` between two steps, as a handler with a bug would."""

    @torch.no_grad()
    def handler(iteration, optimizer):
        if iteration == FAULT:
            change(optimizer)

    job.between_steps.append(handler)


@SCENARIOS.add("Divergence: the learning rate is too high from the start", GROWTH)
def high_rate(job):
    job.optimizer = lambda parameters: torch.optim.SGD(parameters, 3.0)


@SCENARIOS.add("Divergence: a warm-up goes too far", GROWTH)
def long_warm_up(job):
    def schedule(iteration, optimizer):
        optimizer.param_groups[0]["lr"] = 0.05 if iteration < FAULT else min(0.5 * (iteration - FAULT + 1), 3.0)

    job.optimizer = lambda parameters: torch.optim.SGD(parameters, 0.05)
    job.between_steps.append(schedule)


@SCENARIOS.add("Divergence: one step at a huge rate, and nothing is ever NaN", GROWTH)
def one_huge_step(job):
    def schedule(iteration, optimizer):
        optimizer.param_groups[0]["lr"] = 100.0 if iteration == FAULT else 0.03

    job.between_steps.append(schedule)


@SCENARIOS.add(
    "Buffers: a finite 1e21 makes BatchNorm's variance Inf, under a finite loss", rf"{IMAGE}|{NORM}|batch_norm"
)
def variance_overflow(job):
    job.bad["image"][0, 0, 0, 0, 0] = 1e21


@SCENARIOS.add("Buffers: a handler writes NaN into a running mean", rf"running_mean|{NORM}")
def nan_buffer(job):
    once(job, lambda optimizer: job.network.norm.running_mean.fill_(torch.nan))


@SCENARIOS.add("Buffers: a running variance turns negative, so only evaluation is NaN", rf"running_var|{NORM}")
def negative_variance(job):
    once(job, lambda optimizer: job.network.norm.running_var.fill_(-1e6))


@SCENARIOS.add("GAN: batch size 1, and NaN in the generator's BatchNorm", IMAGE)
def gan_batch_of_one(job):
    job.use_gan()
    job.batches = [make_batch(1) for _ in job.batches]
    job.bad["image"][0, 0, 0, 0, 0] = torch.nan


@SCENARIOS.add("Weights: a handler writes NaN into one", r"\bhead\b")
def nan_weight(job):
    once(job, lambda optimizer: job.network.head.bias.fill_(torch.nan))


@SCENARIOS.add("Weights: the pretrained ones hold NaN", r"\bstem\b")
def nan_pretrained(job):
    job.network.stem.bias.data[0] = torch.nan


@SCENARIOS.add("Optimizer: NaN in Adam's moments", rf"exp_avg|{OPTIMIZER}")
def nan_moment(job):
    once(job, lambda optimizer: optimizer.state[job.network.head.bias]["exp_avg"].fill_(torch.nan))


@SCENARIOS.add("Optimizer: Adam with eps=0 meets a dead channel", OPTIMIZER)
def zero_epsilon(job):
    job.network.act = nn.ReLU()
    job.network.norm.bias.data[0] = -100
    job.optimizer = lambda parameters: adam(parameters, eps=0.0)


@SCENARIOS.add("Optimizer: Adam on float16 weights", OPTIMIZER)
def half_weights(job):
    job.network.half()
    for batch in (*job.batches, job.held_out):
        batch.update({key: value.half() for key, value in batch.items()})
