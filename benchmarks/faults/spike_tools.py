"""The tools that look for finite faults, each with the defaults of its own docs."""

import math
from collections import defaultdict, deque
from statistics import fmean

import arc
import numpy as np
import torch
from ignite.engine import Events
from lightning.fabric import Fabric
from lightning.fabric.utilities.spike import SpikeDetection
from zclip import ZClip

from benchmarks.faults.tools import NoGuard
from benchmarks.machine import DEVICE


class Arc(NoGuard):
    name = "arc-training"
    skips_the_scaler = True

    def attach(self, trainer, networks, optimizers, scaler):
        pairs = zip(networks, optimizers, strict=True)
        self.controllers = {network: arc.Controller(network, optimizer, scaler=scaler) for network, optimizer in pairs}

    def allows_update(self, network, optimizer, scaler, loss):
        action = self.controllers[network].step(loss)
        # Its warnings are a state that a user may poll, and no report.
        if action.should_skip or action.status.name == "FAILURE":
            self.places = self.places or [f"{action.failure_type} {action.message}"]
        return not action.should_skip


class ZClipping(NoGuard):
    """It clips, and never reports."""

    name = "zclip"

    def attach(self, trainer, networks, optimizers, scaler):
        self.clippers = {network: ZClip() for network in networks}

    def allows_update(self, network, optimizer, scaler, loss):
        scaler.unscale_(optimizer)
        self.clippers[network].step(network)
        return True


class LightningSpikes(NoGuard):
    """It raises, and leaves a list of batches for the user to leave out of a new run."""

    name = "`SpikeDetection`"

    def attach(self, trainer, networks, optimizers, scaler):
        fabric, callback = Fabric(accelerator=DEVICE.type, devices=1), SpikeDetection(exclude_batches_path=self.folder)

        @trainer.on(Events.ITERATION_COMPLETED)
        def check(engine):
            callback.on_train_batch_end(fabric, engine.state.output[-1], engine.state.batch, engine.state.iteration - 1)

    def first_report(self):
        return ["spike"] if any(self.folder.glob("*.json")) else []


class SixSigma(NoGuard):
    """Skips an update whose loss or gradient norm is six standard deviations above the last 128, or is not finite.

    It judges from the 11th step on, so that it is awake in the short runs too.
    """

    name = "six-sigma rule"

    def attach(self, trainer, networks, optimizers, scaler):
        self.seen = defaultdict(lambda: deque(maxlen=128))

    def allows_update(self, network, optimizer, scaler, loss):
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.get_total_norm([one.grad for one in network.parameters() if one.grad is not None])
        if scaler.is_enabled() and not norm.isfinite():
            return True  # The scaler skips it.
        faults = []
        for name, value in (("loss", float(loss)), ("gradient norm", float(norm))):
            seen = self.seen[network, name]
            if not math.isfinite(value):
                faults.append(f"the {name} is {value}")
                continue
            if len(seen) >= 10 and value > fmean(seen) + 6 * np.std(seen):
                faults.append(f"spike of the {name}")
            seen.append(value)
        self.places = self.places or faults
        return not faults
