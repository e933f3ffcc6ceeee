"""A small, learnable training job. A scenario changes it, and a tool trains it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import mse_loss

from benchmarks.machine import DEVICE

EPOCHS, EPOCH_LENGTH = 4, 15
# After the first checkpoint and stabilityguard's ten steps of warm-up, and early enough to learn again.
FAULT = 20


def make_batch(size=4):
    image = torch.randn(size, 1, 6, 6, 6, device=DEVICE)
    return {"image": image, "label": torch.sigmoid(2 * image)}


def make_network(channels=1):
    layers = OrderedDict(
        stem=nn.Conv3d(channels, 8, 1),
        norm=nn.BatchNorm3d(8),
        act=nn.LeakyReLU(),
        middle=nn.Identity(),
        head=nn.Conv3d(8, 1, 1),
    )
    return nn.Sequential(layers).to(DEVICE)


class Layer(nn.Module):
    """A function as a module, so that it has a name in the network."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, features):
        return self.function(features)


def adam(parameters, **options):
    return torch.optim.Adam(parameters, 0.03, **options)


@dataclass
class Job:
    """What a user's script would hold.

    Attributes:
        folder: Where a scenario may write files.
        loader: If given, it is read in each epoch, in place of `batches`.
        optimizer: Makes the optimizer from the parameters.
        loss: A function of the prediction and the label.
        objective: If given, the loss as a function of the image and the label, in place of `loss`.
        has_learned: If given, says whether the network as it is has learned, in place of a test on `held_out`.
        autocast: The dtype of the forward pass, if it is not float32.
        loss_scale: The first scale of the job's own `GradScaler`, if it has one.
        clip: The `max_norm` of the job's own `clip_grad_norm_`.
        accumulate: How many batches make one update.
        critic: With one, the job is a GAN whose generator is `network`.
        adversarial_loss: A function of the critic's logits that is low when they say "real".
        between_steps: Handlers that run before each iteration, given its number and the optimizer.
        loggers: Handlers that run after each iteration.
        validation: Gives the validation batches of an epoch. With it, the best checkpoint is kept and not the last.
    """

    folder: Path | None = None
    loader: Iterable | None = None
    network: nn.Module = field(default_factory=make_network)
    batches: list = field(default_factory=lambda: [make_batch() for _ in range(EPOCHS * EPOCH_LENGTH)])
    held_out: dict = field(default_factory=make_batch)
    optimizer: Callable = adam
    loss: Callable = mse_loss
    objective: Callable | None = None
    has_learned: Callable | None = None
    autocast: torch.dtype | None = None
    loss_scale: float | None = None
    clip: float | None = None
    accumulate: int = 1
    critic: nn.Module | None = None
    adversarial_loss: Callable = lambda logits: nn.functional.softplus(-logits).mean()
    between_steps: list = field(default_factory=list)
    loggers: list = field(default_factory=list)
    validation: Callable | None = None

    @property
    def bad(self):
        """The batch at which most scenarios put their fault."""
        return self.batches[FAULT - 1]

    def add_to_loss(self, term):
        """Add a small multiple of `term(pred, label)`, which leaves a healthy batch's task as it was."""
        self.loss = lambda pred, label: mse_loss(pred, label) + 1e-3 * term(pred, label)

    def use_amp(self, loss_scale=2.0**10):
        self.autocast, self.loss_scale = torch.float16, loss_scale

    def use_gan(self):
        self.critic = make_network()
