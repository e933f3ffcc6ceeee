"""What a run says of its set-up, and of how it ended."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from monai_nanguard.guard.parts import Parts
from monai_nanguard.logs import logger


def described(parts: Parts) -> str:
    """What is guarded, in a few words."""
    words = []
    for network in parts.networks:
        sizes = [0 if is_lazy(parameter) else parameter.numel() for parameter in network.parameters()]
        if sizes:
            size = f"{sum(sizes):,} parameters" if network in parts.trained or not parts.training else "frozen"
            words.append(f"{_class_of(network)} ({size})")
    return ", ".join([*words, *(type(part).__name__ for part in (*parts.optimizers, *parts.scalers))])


def _class_of(network: Any) -> str:
    if isinstance(network, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _class_of(network.module)
    if hasattr(network, "_orig_mod"):
        return _class_of(network._orig_mod)
    return str(getattr(network, "original_name", type(network).__name__))


def announce(parts: Parts, policy: str, ranks: int) -> None:
    """Log what is guarded, and warn of what could not be found."""
    if words := described(parts):
        logger.info(f"Guarding {words}{f' on {ranks} ranks' * (ranks > 1)}, with policy '{policy}'.")
    if not parts.networks and not parts.optimizers:
        logger.warning(
            "Found no network and no optimizer, so only outputs are checked and a bad update cannot be undone. "
            "Pass network= and optimizer=."
        )
    elif not parts.optimizers:
        logger.warning("Found no optimizer, so a bad update cannot be vetoed. Pass optimizer=.")
    elif not parts.trained:
        logger.warning("Found no network for the optimizer, so BatchNorm statistics cannot be restored. Pass network=.")


def warn_of_idle_optimizers(steps: int) -> None:
    logger.warning(
        f"No optimizer has stepped inside the guarded function in {steps} steps, so no update can be vetoed. "
        "Move optimizer.step() into it."
    )


def of_rollback(iteration: int, lr_factor: float) -> str:
    return f"Went back to the state after iteration {iteration}; the learning rate is now multiplied by {lr_factor:g}."


def of_stop(reason: str, restored: int | None = None, is_finite: bool = True) -> str:
    """Why the run stopped and on what state. `restored` is the iteration of the snapshot that it went back to."""
    left = "The weights and buffers are finite." if is_finite else "No finite state is left, so nothing is saved."
    if restored is not None:
        left = f"Went back to the state after iteration {restored}."
    return f"Training stopped because {reason}. {left}"
