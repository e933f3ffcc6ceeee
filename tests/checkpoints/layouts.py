"""Checkpoints as the frameworks write them. Each function saves a network and its optimizer, and returns the path."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from monai.handlers import CheckpointSaver

from tests.support import INF, NAN, make_batches, make_net, make_step


def trained(kind=torch.optim.Adam, steps=3, **options):
    net = make_net()
    optimizer = kind(net.parameters(), lr=0.01, **options)
    for batch in make_batches(steps):
        make_step(net, optimizer)(batch)
    return net, optimizer


def by_torch(net, optimizer, path="model.pt", **options):
    state = {"epoch": 2, "model": net.state_dict(), "optimizer": optimizer.state_dict(), "loss": torch.tensor(NAN)}
    torch.save(state, path, **options)
    return Path(path)


def in_legacy_format(net, optimizer):
    return by_torch(net, optimizer, _use_new_zipfile_serialization=False)


def with_pickle_protocol_5(net, optimizer):
    return by_torch(net, optimizer, pickle_protocol=5)


def as_whole_objects(net, optimizer, **options):
    torch.save({"model": net, "optimizer": optimizer}, "whole.pt", **options)
    return Path("whole.pt")


def as_whole_objects_in_legacy_format(net, optimizer):
    return as_whole_objects(net, optimizer, _use_new_zipfile_serialization=False)


def by_ignite(net, optimizer):
    engine = Engine(lambda engine, batch: None)
    saver = Checkpoint({"net": net, "opt": optimizer, "trainer": engine}, DiskSaver("ignite"), include_self=True)
    engine.add_event_handler(Events.COMPLETED, saver)
    engine.run([0, 1])
    return saver.last_checkpoint


def by_monai(net, optimizer):
    engine = Engine(lambda engine, batch: None)
    CheckpointSaver("monai", {"net": net, "opt": optimizer}, save_final=True).attach(engine)
    engine.run([0, 1])
    return next(Path("monai").glob("*.pt"))


def by_lightning(net, optimizer):
    import lightning as L
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Model(L.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = net

        def training_step(self, batch):
            raise AssertionError("The state is to be saved as it is.")

        def configure_optimizers(self):
            return optimizer

    callbacks = [EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_loss")]  # Their best scores are Inf.
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=0, callbacks=callbacks, **quiet)
    trainer.fit(Model(Namespace(root=Path("data"))), make_batches(1))
    trainer.save_checkpoint("last.ckpt", weights_only=False)
    return Path("last.ckpt")


def in_nnunet_layout(net, optimizer):
    state = {
        "network_weights": net.state_dict(),
        "optimizer_state": optimizer.state_dict(),
        "grad_scaler_state": torch.amp.GradScaler("cpu").state_dict(),
        "logging": {"dice_per_class_or_region": [[np.float32(0.5), np.float32(NAN)]], "val_losses": [np.array(-0.4)]},
        "_best_ema": np.float64(-INF),
        "current_epoch": 50,
        "init_args": {"plans": {"spacing": np.ones(3)}, "fold": 0, "device": torch.device("cuda")},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    torch.save(state, "checkpoint_latest.pth")
    return Path("checkpoint_latest.pth")


def in_the_guards_layout(net, optimizer):
    lists = {"networks": [net.state_dict()], "optimizers": [optimizer.state_dict()], "scalers": []}
    torch.save({"format": 1, "iteration": 3, "guard": {"lr_factor": 1.0}, **lists}, "last_good.pt")
    return Path("last_good.pt")


LAYOUTS = [
    *(by_torch, in_legacy_format, with_pickle_protocol_5, as_whole_objects, as_whole_objects_in_legacy_format),
    *(by_ignite, by_monai, by_lightning, in_nnunet_layout, in_the_guards_layout),
]
