"""The two networks that steps are measured on, and an ignite trainer for each way of guarding them."""

import itertools
import time
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from ignite.engine import Engine, Events
from ignite.handlers import TerminateOnNan
from monai.losses import DiceCELoss
from monai.networks.nets import DynUNet, UNet, ViT
from torch import nn

from benchmarks.machine import DEVICE, ON_GPU, wait_for_device
from benchmarks.peers import RIVAL, guarded_optimizer, keep_buffers_finite
from monai_nanguard import NanGuard

NO_GUARD, OURS = "no guard", "`NanGuard()`"
TERMINATE, LOOP = "`TerminateOnNan`", "per-parameter `isfinite` loop"
ANOMALY, STABILITYGUARD = "`detect_anomaly`", "stabilityguard"
NORMS = "the norms of all gradients and weights, and nothing else"
TOOLS = (OURS, NORMS, TERMINATE, LOOP, RIVAL, ANOMALY, STABILITYGUARD)


class Workload(NamedTuple):
    name: str
    network: Callable[[], nn.Module]
    loss: Callable
    batch: dict


def as_loaded(image, label):
    """A batch as a DataLoader gives it: on the host, and pinned for a GPU."""
    return {key: value.pin_memory() if ON_GPU else value for key, value in {"image": image, "label": label}.items()}


def on_device(batch):
    return (batch[key].to(DEVICE, non_blocking=True) for key in ("image", "label"))


def unet(quick):
    side, channels = (8, (2, 4)) if quick else (64, (16, 32, 64, 128, 256))
    image = torch.randn(2, 1, side, side, side, generator=torch.Generator().manual_seed(0))
    return Workload(
        f"3D UNet (channels {channels[0]} to {channels[-1]}, BatchNorm, batch 2×{side}³)",
        lambda: UNet(3, 1, 2, channels, (2,) * (len(channels) - 1), num_res_units=2, norm="batch"),
        DiceCELoss(to_onehot_y=True, softmax=True),
        as_loaded(image, (image > 0.5).float()),
    )


def large_unet(quick):
    """The size that nnU-Net plans. It keeps a GPU busy, where the other two leave it waiting for Python."""
    side, filters = (8, (2, 4, 4)) if quick else (128, (32, 64, 128, 256, 320, 320))
    image = torch.randn(2, 1, side, side, side, generator=torch.Generator().manual_seed(0))
    strides = (2,) * (len(filters) - 1)
    return Workload(
        f"3D DynUNet (channels {filters[0]} to {filters[-1]}, batch 2×{side}³)",
        lambda: DynUNet(3, 1, 2, (3,) * len(filters), (1, *strides), strides, filters),
        DiceCELoss(to_onehot_y=True, softmax=True),
        as_loaded(image, (image > 0.5).float()),
    )


class Classifier(ViT):
    def forward(self, image):
        return super().forward(image)[0]


def transformer(quick, layers=None):
    side, width, usual_layers = (16, 12, 2) if quick else (48, 96, 24)
    layers = layers or usual_layers
    image = torch.randn(2, 1, side, side, side, generator=torch.Generator().manual_seed(0))
    return Workload(
        f"3D ViT ({layers} layers of width {width}, batch 2×{side}³)",
        lambda: Classifier(1, side, 8, width, 4 * width, layers, num_heads=3, classification=True, qkv_bias=True),
        nn.CrossEntropyLoss(),
        as_loaded(image, torch.tensor([0, 1])),
    )


@torch.no_grad()
def read_norms(tensors):
    """Twice a step, this is what it costs to know of a bad update before it is made, and of bad weights after it."""
    return torch.stack(torch._foreach_norm(tensors)).tolist()


class BareChecks:
    """The floor for a guard that can undo a step: one copy of the buffers, and the norms of gradients and weights."""

    def __init__(self, network):
        self._weights, buffers = list(network.parameters()), list(network.buffers())
        groups = [[one for one in buffers if one.dtype == dtype] for dtype in {one.dtype for one in buffers}]
        self._buffers = [([one.clone() for one in group], group) for group in groups]

    def before_step(self):
        for copies, buffers in self._buffers:
            torch._foreach_copy_(copies, buffers)

    def before_update(self):
        read_norms([weight.grad for weight in self._weights if weight.grad is not None])

    def after_update(self):
        read_norms(self._weights)


class Stopwatch:
    def __init__(self):
        self.seconds = 0.0

    @contextmanager
    def running(self):
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class TimedAdam(torch.optim.Adam):
    """Times the update alone. Step hooks, where a guard does its checks, run outside this method."""

    stopwatch = None

    def step(self, closure=None):
        with self.stopwatch.running():
            return super().step(closure)


class Trainer:
    """An engine that does one iteration for each call, so that several can take turns.

    Attributes:
        work: The time in the forward pass, the backward pass and the update. It means nothing on a GPU, since to wait
            for the device there would hide what a tool's own waits cost.
        whole: The time in the engine, which adds that of ignite and of the tool.
    """

    def __init__(self, workload, tool, log_dir=None, **options):
        torch.manual_seed(0)
        self.network = network = workload.network().to(DEVICE)
        self.batch, self.work, self.whole = workload.batch, Stopwatch(), Stopwatch()
        optimizer = TimedAdam(network.parameters(), 1e-4)
        optimizer.stopwatch = work = self.work
        if tool == STABILITYGUARD:
            optimizer = guarded_optimizer(optimizer, network, log_dir)
        parameters = list(network.parameters())
        scaler = torch.amp.GradScaler(DEVICE.type) if tool == RIVAL else None

        def step(engine, batch):
            with work.running(), torch.autograd.detect_anomaly() if tool == ANOMALY else nullcontext():
                optimizer.zero_grad()
                image, label = on_device(batch)
                pred = network(image)
                loss = workload.loss(pred, label)
                (scaler.scale(loss) if scaler else loss).backward()
            if tool == NORMS:
                read_norms([p.grad for p in parameters if p.grad is not None])
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            elif tool != LOOP or all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None):
                optimizer.step()
            if tool == NORMS:
                read_norms(parameters)
            return {"pred": pred.detach(), "loss": loss.detach()}

        self.engine = Engine(step)
        self.guard = NanGuard(**options).attach(self.engine) if tool == OURS else None
        if tool == RIVAL:
            keep_buffers_finite(self.engine, [network])
        if tool == TERMINATE:
            self.engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan(lambda output: output["loss"]))
        self.engine.add_event_handler(Events.ITERATION_COMPLETED, self.engine.interrupt)
        self._data = (self.batch for _ in itertools.count())

    def __call__(self):
        with self.whole.running():
            self.engine.run(self._data, max_epochs=1, epoch_length=10**9)
            wait_for_device()

    def close(self):
        """End the run. An engine that is dropped while interrupted logs an error."""
        self.engine.terminate()
        self()

    def tensors(self):
        """The number of parameter tensors that are trained, once a step has been done."""
        return sum(parameter.grad is not None for parameter in self.network.parameters())
