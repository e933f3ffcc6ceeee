"""Faults that are in most batches of a small regression, each with its fix by hand, and the ways to train on them."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from ignite.engine import Engine
from torch import nn
from torch.utils.data import DataLoader

from monai_nanguard import NanGuard, StepGuard, guard_training

mse = nn.functional.mse_loss
STEPS = 150


def data(count=STEPS, seed=1):
    """The last column of a target says whether the others are annotated."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 16, 8, generator=generator)
    is_known = (torch.rand(count, 16, 1, generator=generator) > 0.2).float()
    return list(zip(x, torch.cat([x[..., :3] - x[..., 3:6], is_known], 2), strict=True))


class Gate(nn.Module):
    """Nearly the identity, by way of a sum of squares that passes 65,504."""

    def forward(self, x):
        energy = ((x[:, None] * 300) @ (x[..., None] * 300))[:, 0]
        return x * (energy / (energy + 1))


class GateInFloat32(Gate):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class Length(nn.Module):
    """The identity, plus a root that is taken at 0 wherever the first feature is negative."""

    def __init__(self, epsilon: float = 0.0):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x):
        return x + 0.1 * ((x[:, :1] > 0) * x.square().sum(1, keepdim=True) + self.epsilon).sqrt()


def network(middle=nn.Identity):
    return nn.Sequential(OrderedDict(stem=nn.Linear(8, 16), middle=middle(), head=nn.Linear(16, 3)))


def error(pred, target):
    return (pred - target[:, :3].to(pred.dtype)) * target[:, 3:].to(pred.dtype)


def squared(pred, target):
    return error(pred.float(), target).square().mean()


def in_other_units(pred, target):
    errors = error(pred, target) * 1000
    return (errors * errors + 1).sqrt().square().mean() / 1e6


def distance(pred, target, epsilon=0.0):
    return (error(pred.float(), target).square().sum(1) + epsilon).sqrt().mean()


def focal(pred, target, epsilon=0.0):
    errors = error(pred, target).square()
    return ((errors + epsilon) ** 0.5 * (errors + 1)).mean()


def angle(pred, target, most=1.0):
    return (1 / (1 + error(pred, target).square().sum(1))).mul(most).acos().mean()


def spectrum(pred, target, noise=0.0):
    errors = error(pred, target)
    tensors = errors[:, :, None] * errors[:, None] + torch.eye(3, device=pred.device)
    values, vectors = torch.linalg.eigh(tensors + noise * torch.randn_like(tensors))
    return (vectors @ values.log().diag_embed() @ vectors.mT).diagonal(0, 1, 2).sum(1).mean()


@dataclass(frozen=True)
class Program:
    network: Callable = network
    loss: Callable = squared
    is_half: bool = False


@dataclass(frozen=True)
class Recurring:
    kind: str
    where: str
    broken: Program
    by_hand: Program


def in_loss(where, loss, **fix):
    return Recurring("gradient", where, Program(loss=loss), Program(loss=lambda pred, y: loss(pred, y, **fix)))


FAULTS = {
    "module overflows": Recurring(
        "precision",
        "module 'middle'",
        Program(lambda: network(Gate), is_half=True),
        Program(lambda: network(GateInFloat32), is_half=True),
    ),
    "loss overflows": Recurring(
        "precision",
        "the loss",
        Program(loss=in_other_units, is_half=True),
        Program(loss=lambda pred, y: in_other_units(pred.float(), y), is_half=True),
    ),
    "root": in_loss("sqrt at", distance, epsilon=1e-8),
    "root in a module": Recurring(
        "gradient", "sqrt at", Program(lambda: network(Length)), Program(lambda: network(lambda: Length(1e-8)))
    ),
    "power": in_loss("pow at", focal, epsilon=1e-8),
    "acos": in_loss("acos at", angle, most=1 - 1e-6),
    "equal eigenvalues": in_loss("linalgeigh at", spectrum, noise=1e-4),
}


class Training:
    """One program, whose methods train it through each entry point and return the guard."""

    def __init__(self, program, accumulate=1, scale=None, wrap=lambda net: net, device="cpu", batches=None):
        torch.manual_seed(0)
        self.program, self.accumulate, self.device = program, accumulate, torch.device(device)
        self.net = wrap(program.network().to(device))
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.02)
        self.scaler = torch.amp.GradScaler(self.device.type, scale or 1.0, enabled=scale is not None)
        self.batches, self.count = batches or data(STEPS * accumulate), 0

    def loader(self):
        return DataLoader(self.batches, batch_size=None)

    def loss_of(self, batch):
        with torch.autocast(self.device.type, torch.float16) if self.program.is_half else nullcontext():
            return self.program.loss(self.net(batch[0].to(self.device)), batch[1].to(self.device))

    def step(self, batch, number):
        loss = self.loss_of(batch)
        self.scaler.scale(loss / self.accumulate).backward()
        if number % self.accumulate == 0:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss.item()

    def plain(self):
        for number, batch in enumerate(self.loader(), 1):
            self.step(batch, number)

    def unedited(self, **options):
        with guard_training(**options) as guard:
            self.plain()
        return guard

    def block(self, **options):
        guard = StepGuard(**options)
        for number, batch in enumerate(self.loader(), 1):
            with guard.step(batch):
                self.step(batch, number)
        return guard

    def function(self, guard=None, **options):
        guard = guard or StepGuard(network=self.net, optimizer=self.optimizer, scaler=self.scaler, **options)
        step = guard(lambda batch: self.step(batch, self.count))
        for self.count, batch in enumerate(self.loader(), 1):  # noqa: B020
            step(batch)
        return guard

    def engine(self, **options):
        trainer = Engine(lambda engine, batch: self.step(batch, engine.state.iteration))
        guard = NanGuard(network=self.net, optimizer=self.optimizer, scaler=self.scaler, **options).attach(trainer)
        trainer.run(self.loader())
        return guard

    def lightning(self, **options):
        import lightning.pytorch as pl

        from monai_nanguard.lightning import NanGuardCallback

        training = self

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = training.net

            def training_step(self, batch, index):
                return training.program.loss(self.net(batch[0]), batch[1])

            def configure_optimizers(self):
                return training.optimizer

        scaler = self.scaler if self.scaler.is_enabled() else torch.amp.GradScaler("cpu", 1.0, enabled=False)
        plugins = [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if self.program.is_half else []
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        guard = NanGuardCallback(**options)
        pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            accumulate_grad_batches=self.accumulate,
            enable_checkpointing=False,
            callbacks=[guard],
            plugins=plugins,
            **quiet,
        ).fit(Model(), self.loader())
        return guard

    @torch.no_grad()
    def score(self):
        """The share of the targets' variance that the network explains on new data."""
        x, target = (torch.cat(part).to(self.device) for part in zip(*data(8, seed=2), strict=True))
        return 1 - (mse(self.net(x), target[:, :3]) / target[:, :3].var()).item()


def score_by_hand(fault, **setting):
    training = Training(fault.by_hand, **setting)
    training.plain()
    assert training.score() > 0.97
    return training.score()
