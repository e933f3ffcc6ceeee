"""What the timings and the fault matrix share of the peers: the set-up of stabilityguard's README, and silence."""

import io
import logging
import warnings
from contextlib import contextmanager, redirect_stdout

from stabilityguard import GuardedOptimizer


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
