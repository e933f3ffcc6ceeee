"""Trains one of the benchmarks' runs under each kind of guard. Each function returns the guard."""

import lightning.pytorch as pl
from ignite.engine import Engine
from torch.utils.data import DataLoader

from monai_nanguard import NanGuard, StepGuard, guard_training
from monai_nanguard.lightning import NanGuardCallback


def numbers(run):
    return range(1, run.steps + 1)


def decorator(run, **options):
    guard = StepGuard(network=run.networks, optimizer=run.optimizers, **options)
    run.train(guard(run.step))
    return guard


def block(run, **options):
    guard = StepGuard(**options)

    def step(batch):
        with guard.step(batch):
            run.step(batch)

    run.train(step)
    return guard


def unedited(run, **options):
    with guard_training(**options) as guard:
        for number, batch in enumerate(DataLoader(numbers(run), batch_size=None, collate_fn=run.batch), 1):
            run.prepare(number)
            run.step(batch)
    return guard


def ignite(run, guard=None, **options):
    def step(engine, batch):
        return run.step(batch)

    def batches():
        for number in numbers(run):
            run.prepare(number)
            yield run.batch(number)

    engine = Engine(step)
    guard = (guard or NanGuard)(network=run.networks, optimizer=run.optimizers, **options).attach(engine)
    engine.run(batches(), epoch_length=run.steps)
    return guard


def lightning(run, **options):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = run.network

        def on_train_batch_start(self, batch, index):
            run.prepare(index + 1)

        def training_step(self, batch, index):
            return run.objective(batch)

        def configure_optimizers(self):
            return run.optimizer

    guard = NanGuardCallback(**options)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[guard], **quiet)
    trainer.fit(Model(), DataLoader(numbers(run), batch_size=None, collate_fn=run.batch))
    return guard


GUARDS = (decorator, block, unedited, ignite, lightning)
