"""What the timings and the fault matrix share: the set-up of the peers, and silence."""

import io
import logging
import warnings
from contextlib import contextmanager, redirect_stdout

import torch
from ignite.engine import Events
from stabilityguard import GuardedOptimizer

RIVAL = "`GradScaler` and restored buffers"


def keep_buffers_finite(trainer, networks):
    """The five lines that a `GradScaler` lacks: it skips a bad update, but BatchNorm has already stored the NaN."""
    buffers = [buffer for network in networks for buffer in network.buffers() if buffer.is_floating_point()]
    saved = []

    @trainer.on(Events.GET_BATCH_COMPLETED)
    def save():
        saved[:] = [buffer.clone() for buffer in buffers]

    @trainer.on(Events.ITERATION_COMPLETED)
    def restore():
        if buffers and not torch.cat([buffer.flatten() for buffer in buffers]).isfinite().all():
            for buffer, before in zip(buffers, saved, strict=True):
                buffer.copy_(before)


def guarded_optimizer(optimizer, network, log_dir, action="skip"):
    return GuardedOptimizer(
        optimizer, network, spike_threshold=10.0, nan_action=action, log_every=50, log_dir=str(log_dir)
    )


@contextmanager
def quietly():
    """Keep what the tools print and warn of out of the tables."""
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
