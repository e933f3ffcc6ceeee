"""A job as a Lightning module, under automatic optimization."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision

from monai_nanguard.lightning import NanGuardCallback
from tests.soak.job import AFTER_BACKWARD, check, loss_function


class Model(LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.network = job, job.network

    def training_step(self, batch, index):
        return loss_function(self.network(batch["image"]), batch["label"])

    def on_after_backward(self):
        check(self.job.batch["label"], AFTER_BACKWARD)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.job.update_ema()

    def configure_optimizers(self):
        scheduler = self.job.scheduler
        return self.job.optimizers, [{"scheduler": scheduler, "interval": "step"}] if scheduler else []


def fit(job, loader, epochs, guarded):
    guard = guarded(NanGuardCallback)
    Trainer(
        accelerator=job.setup.device,
        devices=1,
        max_epochs=epochs,
        accumulate_grad_batches=job.setup.window,
        plugins=[MixedPrecision("16-mixed", job.setup.device, job.scaler)] if job.scaler else None,
        callbacks=[guard] if guard else None,
        barebones=True,
    ).fit(Model(job), loader)
