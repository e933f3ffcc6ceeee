"""The ways to run a job, each with and without a guard.

An adapter is a function `(job, loader, epochs, guarded)`. `guarded(make)` calls `make` with the guard's options and
returns the guard, or returns `None` in the run that has none.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from ignite.engine import Engine, Events, create_supervised_trainer
from monai.engines import IterationEvents, SupervisedTrainer

import monai_nanguard
from monai_nanguard import NanGuard, StepGuard
from tests.soak.job import AFTER_BACKWARD, RAISING, check, loss_function


@dataclass(frozen=True)
class Adapter:
    run: Callable
    weight: float  # How often it is drawn.
    lacks: tuple = ()  # Options of a set-up that it cannot have,
    always: dict = field(default_factory=dict)  # and those that it must have.
    lacks_faults: tuple = ()
    owns_scheduler: bool = False  # The framework steps the scheduler after every window, good or bad.


ADAPTERS = {}
# What only a hand-written step can do.
BY_HAND = ("second_optimizer", "clip", "zero_after", "zero_network", "accelerate", "early_return", "pauses")
# A guard that gets no return value cannot know of a loss that never reaches `backward`.
NEEDS_OUTPUT = ("early_return", "pauses")


def adapter(weight, **traits):
    def register(run):
        ADAPTERS[run.__name__] = Adapter(run, weight, **traits)
        return run

    return register


def batches(loader, epochs):
    for _ in range(epochs):
        yield from loader


def run_engine(engine, job, guarded):
    engine.add_event_handler(Events.ITERATION_COMPLETED, job.after_good_step)
    if guard := guarded(NanGuard):
        guard.attach(engine)
    return engine.run


@adapter(24)
def decorator(job, loader, epochs, guarded):
    guard = guarded(StepGuard)
    step = guard(job.step) if guard else job.step
    for batch in batches(loader, epochs):
        if step(batch) is not None:
            job.after_good_step()


@adapter(3)
def decorator_in_loop(job, loader, epochs, guarded):
    guard = guarded(StepGuard) or (lambda function: function)
    for batch in batches(loader, epochs):

        @guard
        def step(batch):
            return job.step(batch)

        if step(batch) is not None:
            job.after_good_step()


# With the update outside the guard, only the user could drop a window.
@adapter(6, lacks=("window", "accelerate", "early_return", "pauses"), always={"schedule_outside": True})
def optimizer_outside(job, loader, epochs, guarded):
    def backward(batch):
        loss = job.forward(batch["image"], batch["label"])
        job.backward(loss)
        check(batch["label"], AFTER_BACKWARD)
        return loss.item()

    guard = guarded(StepGuard)
    backward = guard(backward) if guard else backward
    for batch in batches(loader, epochs):
        if not job.setup.zero_after:
            job.zero_grad()
        if backward(batch) is not None:
            if job.setup.clip:
                job.clip()
            job.update()
            job.after_good_step()
        if job.setup.zero_after:
            job.zero_grad()


@adapter(12, lacks=NEEDS_OUTPUT)
def block(job, loader, epochs, guarded):
    guard = guarded(StepGuard)
    for batch in batches(loader, epochs):
        with guard.step(batch) if guard else nullcontext():
            job.step(batch)
        if not guard or guard.last_step_ok:
            job.after_good_step()


# Nothing catches an exception in a loop that was not edited.
@adapter(12, lacks=(*NEEDS_OUTPUT, "schedule_outside"), lacks_faults=RAISING)
def inline(job, loader, epochs, guarded):
    with guarded(monai_nanguard.guard_training) or nullcontext():
        for batch in batches(loader, epochs):
            job.step(batch)


@adapter(24)
def engine(job, loader, epochs, guarded):
    run_engine(Engine(lambda _, batch: job.step(batch)), job, guarded)(loader, epochs)


# The AMP of ignite's and MONAI's trainers needs CUDA. ignite's has no event between `backward` and the update.
@adapter(
    9,
    lacks=(*BY_HAND, "scaler", "keep_zeros", "short_window"),
    always={"schedule_outside": True},
    lacks_faults=("raise_after", "nan_raise_after"),
)
def ignite_trainer(job, loader, epochs, guarded):
    trainer = create_supervised_trainer(
        job.network,
        job.optimizers[0],
        loss_function,
        prepare_batch=lambda batch, **_: (batch["image"].to(job.setup.device), batch["label"].to(job.setup.device)),
        gradient_accumulation_steps=job.setup.window,
    )
    run_engine(trainer, job, guarded)(loader, epochs)


@adapter(7, lacks=(*BY_HAND, "scaler"), always={"schedule_outside": True})
def monai_trainer(job, loader, epochs, guarded):
    options = {"optim_set_to_none": not job.setup.keep_zeros, "accumulation_steps": job.setup.window}
    trainer = SupervisedTrainer(
        job.setup.device, epochs, loader, job.network, job.optimizers[0], loss_function, **options
    )
    trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, lambda: check(job.batch["label"], AFTER_BACKWARD))
    run_engine(trainer, job, guarded)()


@adapter(3, lacks=(*BY_HAND, "keep_zeros", "schedule_outside"), owns_scheduler=True)
def lightning(job, loader, epochs, guarded):
    from tests.soak.lightning_job import fit  # Lightning takes seconds to import.

    fit(job, loader, epochs, guarded)
