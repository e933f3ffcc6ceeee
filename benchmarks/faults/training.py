"""Trains a job under one tool, and judges the outcome by rules that know no tool."""

import re
import traceback
from copy import deepcopy
from typing import NamedTuple

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from ignite.metrics import MeanSquaredError
from torch.nn.functional import mse_loss

from benchmarks.faults.job import EPOCHS, Job, adam
from benchmarks.faults.tools import line_at
from benchmarks.machine import DEVICE

MOST_PLACES = 3  # A report that points everywhere has named nothing.


class Outcome(NamedTuple):
    """`reported` is whether the tool itself spoke up, and `state` is the checkpoint."""

    finished: bool
    finite: bool
    learned: bool
    named: bool
    reported: bool
    state: dict | None

    @property
    def rescued(self):
        return self.finished and self.finite and self.learned


def judge(scenario, tool):
    outcome = attempt(scenario, tool)
    return attempt(scenario, tool) if tool.wants_second_run() else outcome


def attempt(scenario, tool):
    torch.manual_seed(0)
    job = Job(tool.folder)
    scenario.spoil(job)
    trainer, saved = build(job, tool)
    crash = []
    try:
        # Not the list, which ignite would start again in each epoch.
        trainer.run(job.loader or iter(job.batches), max_epochs=EPOCHS, epoch_length=len(job.batches) // EPOCHS)
    except Exception as error:
        crash = [place_of(error)]
    report = tool.first_report()
    places = report or crash
    named = scenario.origin and len(places) <= MOST_PLACES and any(re.search(scenario.origin, p) for p in places)
    state = saved[-1] if saved else None
    finite, learned = evaluate(job, state) if state else (False, False)
    finished = not crash and trainer.state.iteration == len(job.batches)
    return Outcome(finished, finite, learned, bool(named), bool(report), state)


def place_of(error):
    """An exception's last line, and the innermost line of the scenario that it passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "scenarios" in frame.filename]
    source = line_at(f"{frames[-1].filename}:{frames[-1].lineno}") if frames else ""
    return f"{str(error).strip().splitlines()[-1]} {source}"


@torch.no_grad()
def evaluate(job, state):
    """Whether the checkpoint's prediction for a clean batch is finite, and explains half of the label's variance."""
    job.network.load_state_dict(state)
    job.network.eval()
    image, label = job.held_out["image"], job.held_out["label"]
    if job.objective:
        return bool(job.objective(image, label).isfinite()), bool(job.has_learned and job.has_learned())
    error = mse_loss(job.network(image).float(), label.float())
    return bool(error.isfinite()), bool(error < label.var() / 2)


def build(job, tool):
    """The trainer, and the list that its checkpoints are added to."""
    networks = [job.network, job.critic] if job.critic else [job.network]
    optimizers = [job.optimizer(job.network.parameters()), *(adam(critic.parameters()) for critic in networks[1:])]
    loss_scale = job.loss_scale or tool.loss_scale
    scaler = torch.amp.GradScaler(DEVICE.type, loss_scale or 1.0, enabled=loss_scale is not None)
    trainer = Engine(make_step(job, tool, scaler, *map(tool.wrap, optimizers, networks)))
    tool.attach(trainer, networks, optimizers, scaler if loss_scale else None)
    for handler in job.between_steps:
        trainer.on(Events.ITERATION_STARTED, handler)(lambda engine, call: call(engine.state.iteration, optimizers[0]))
    for logger in job.loggers:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, logger)

    saved = []

    def save(state, filename, metadata=None):
        saved.append(deepcopy(state))

    save.remove = lambda filename: None
    if job.validation:
        evaluator = make_evaluator(job, tool)
        best = Checkpoint({"network": job.network}, save, score_function=lambda engine: -engine.state.metrics["mse"])
        evaluator.add_event_handler(Events.COMPLETED, best)
        trainer.on(Events.EPOCH_COMPLETED)(lambda engine: evaluator.run(job.validation(engine.state.epoch)))
    else:
        trainer.on(Events.EPOCH_COMPLETED | Events.COMPLETED)(lambda: save(job.network.state_dict(), ""))
    return trainer, saved


def make_step(job, tool, scaler, optimizer, critic_optimizer=None):
    skipped = []

    def learn(network, optimizer, objective, first=True, last=True):
        if first:
            optimizer.zero_grad()
        with tool.watching(job.network) as look_at:
            with torch.autocast(DEVICE.type, job.autocast, enabled=job.autocast is not None):
                loss = objective()
            scaler.scale(loss / job.accumulate).backward()
            look_at(loss)
        if last and not tool.allows_update(network, optimizer, scaler, loss):
            skipped.append(network)
        elif last:
            if job.clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(network.parameters(), job.clip)
            scaler.step(optimizer)
        return loss.detach()

    def step(engine, batch):
        # A line for each, so that a tool that can only name a source line can name the batch.
        def image():
            return batch["image"].to(DEVICE)

        def label():
            return batch["label"].to(DEVICE)

        def critic_objective():
            fake = job.network(image()).detach()
            return job.adversarial_loss(job.critic(label())) + job.adversarial_loss(-job.critic(fake))

        def objective():
            if job.objective:
                return job.objective(image(), label())
            pred = job.network(image())
            loss = job.loss(pred, label())
            return loss + 1e-3 * job.adversarial_loss(job.critic(pred)) if job.critic else loss

        job.network.train()
        skipped.clear()
        position = (engine.state.iteration - 1) % job.accumulate
        first, last = position == 0, position == job.accumulate - 1
        losses = [learn(job.critic, critic_optimizer, critic_objective)] if job.critic else []
        losses.append(learn(job.network, optimizer, objective, first, last))
        if last and not (skipped and tool.skips_the_scaler):
            scaler.update()
        return losses

    return step


def make_evaluator(job, tool):
    @torch.no_grad()
    def predict(engine, batch):
        with tool.watching(job.network) as look_at:
            pred = job.network.eval()(batch["image"].to(DEVICE))
            look_at(pred)
        return pred, batch["label"]

    evaluator = Engine(predict)
    MeanSquaredError().attach(evaluator, "mse")
    tool.attach_to_evaluator(evaluator)
    return evaluator
