"""A small task for trying advice on: to predict 5 outside a bright box of a noisy image, and 6 inside it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from monai_nanguard import StepGuard, TrainingStopped

HALF = torch.float16
mse = nn.functional.mse_loss


def cases(count=12, size=2):
    generator, batches = torch.Generator().manual_seed(1), []
    for number in range(count):
        box = torch.zeros(size, 1, 8, 8)
        box[..., number % 4 : number % 4 + 4, 2:6] = 1
        image = box + 0.05 * torch.randn(box.shape, generator=generator)
        batches.append({"image": image, "label": box + 5, "name": [f"case_{number}_{at}" for at in range(size)]})
    return batches


def small_net(*middle):
    net = nn.Sequential(nn.Conv2d(1, 4, 1), *middle, nn.Conv2d(4, 1, 1))
    nn.init.constant_(net[-1].bias, 5.0)
    return net


@dataclass(frozen=True)
class Task:
    """`spoil` changes the eighth batch. `prepare` changes every batch after that, or drops it by returning `None`."""

    network: Callable = small_net
    loss: Callable = mse
    optimizer: Callable = lambda parameters: torch.optim.Adam(parameters, 0.02)
    spoil: Callable = lambda batch: None
    prepare: Callable = lambda batch: batch
    before_step: Callable = lambda number, net, optimizer: None
    autocast: torch.dtype | None = None
    options: dict = field(default_factory=dict)
    size: int = 2
    epochs: int = 8

    def train(self):
        """The guard, and the error on clean data. Predicting the mean has an error of 0.19."""
        torch.manual_seed(0)
        net = self.network()
        optimizer, guard = self.optimizer(net.parameters()), StepGuard(finite_faults="ignore", **self.options)
        batches = cases(size=self.size)
        self.spoil(batches[7])

        @guard
        def step(batch):
            optimizer.zero_grad()
            with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                loss = self.loss(net(batch["image"]), batch["label"])
            loss.backward()
            optimizer.step()
            return loss.item()

        with suppress(TrainingStopped):
            for number, batch in enumerate(list(filter(None, map(self.prepare, batches))) * self.epochs, 1):
                self.before_step(number, net, optimizer)
                step(batch)
        clean = self.prepare(cases(size=self.size)[0])
        return guard, mse(net.eval()(clean["image"]).float(), clean["label"]).item()


def advice_for(task, cause, words):
    incident = replace(task, epochs=min(task.epochs, 4)).train()[0].incidents[0]
    assert incident.cause == cause and words in incident.advice, str(incident)
    return incident.advice


def assert_learns(task, actions=()):
    guard, error = task.train()
    assert {incident.action for incident in guard.incidents} == set(actions), str(guard.incidents[0])
    assert error < 0.03


def set_to(key, value, where=(1, 0, 0, 0)):
    return lambda batch: batch[key].__setitem__(where, value)


def by_spread(x, eps=0.0):
    return x + 0 * x / (x.std((2, 3), keepdim=True) + eps)
