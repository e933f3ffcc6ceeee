"""The messages about a run's set-up, rollbacks and stop."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from monai_nanguard import torch_compat
from monai_nanguard.guard.policy import Counters
from monai_nanguard.incidents.recorder import now
from monai_nanguard.incidents.records import Incident, Tally
from monai_nanguard.logs import logger
from monai_nanguard.state.training_state import TrainingState

HELD = "The program goes on, and this model gets no more updates."
UPDATE_STAYS = "An update was made before the fault showed. It is finite and stays; the rest of the step was undone."


def described(model: TrainingState) -> str:
    """Return a short list of the guarded networks, optimizers and scalers, as text."""
    parts, words = model.parts, []
    for network in parts.networks:
        sizes = [0 if is_lazy(parameter) else parameter.numel() for parameter in network.parameters()]
        if sizes:
            size = f"{sum(sizes):,} parameters" if network in model.trained or not model.is_training else "frozen"
            words.append(f"{_class_of(network)} ({size})")
    return ", ".join([*words, *(type(part).__name__ for part in (*parts.optimizers, *parts.scalers))])


def name_of(model: TrainingState) -> str:
    """What a person would call the run: the class of its first trained network."""
    return next(map(_class_of, (*model.trained, *model.parts.networks)), "")


def _class_of(network: Any) -> str:
    if isinstance(network, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _class_of(network.module)
    if torch_compat.uncompiled(network) is not network:
        return _class_of(torch_compat.uncompiled(network))
    return str(getattr(network, "original_name", type(network).__name__))


def announce(model: TrainingState, policy: str, ranks: int) -> None:
    """Log what is guarded, and warn of what could not be found."""
    parts = model.parts
    if words := described(model):
        logger.info(f"Guarding {words}{f' on {ranks} ranks' if ranks > 1 else ''}, with policy '{policy}'.")
    if not parts.networks and not parts.optimizers:
        logger.warning(
            "Found no network and no optimizer, so only outputs are checked and a bad update cannot be undone. "
            "Pass network= and optimizer=."
        )
    elif not parts.optimizers:
        logger.warning("Found no optimizer, so a bad update cannot be vetoed. Pass optimizer=.")
    elif not model.trained:
        logger.warning("Found no network for the optimizer, so BatchNorm statistics cannot be restored. Pass network=.")


def warn_of_idle_optimizers(steps: int) -> None:
    logger.warning(
        f"No optimizer has stepped inside the guarded function in {steps} steps, so no update can be vetoed. "
        "Move optimizer.step() into it."
    )


def warn_of_second_loss(name: str, iteration: int) -> None:
    logger.warning(
        f"Iteration {iteration}: the output's {name} is not finite. Only loss and pred are checked, since a logged "
        "part of the loss may be NaN in a healthy run. Choose what must be finite with output_transform."
    )


def incident_of_bad_scores(iteration: int, epoch: int, rank: int) -> Incident:
    evidence = {"symptom": "every score was NaN or Inf", "finding": "The predictions were finite."}
    advice = (
        "Choose the best model by a score that is finite for every case. A Hausdorff distance is Inf, and Dice can "
        "be NaN, for a case whose mask or label is empty."
    )
    return Incident(iteration, epoch, rank, "stopped", False, "unknown", evidence=evidence, advice=advice)


def alert_of_blank_inputs(tally: Tally, rank: int) -> Incident:
    evidence = {
        "time": now(),
        "symptom": "nearly all inputs are blank",
        "finding": f"{tally.blank_inputs:,} of the {tally.inputs:,} images that were measured have a single value.",
    }
    advice = (
        "Check that the intensity window or threshold fits these images, and that no NaN is spread and then filled. "
        "trace_transforms names the transform that blanks them."
    )
    return Incident(tally.steps, 0, rank, "warned", False, "blank_input", evidence=evidence, advice=advice)


def of_rollback(iteration: int, counters: Counters, before: Counters) -> str:
    if (counters.lr_factor, counters.lr_cap) == (before.lr_factor, before.lr_cap):
        return f"Went back to the state after iteration {iteration}; the learning rate stays."
    cap = "" if counters.lr_cap is None else f", and capped at {counters.lr_cap:.3g}"
    rate = f"the learning rate is now multiplied by {counters.lr_factor:g}{cap}"
    return f"Went back to the state after iteration {iteration}; {rate}."


def of_put_back(owners: list[str]) -> str | None:
    if not owners:
        return None
    return f"Non-finite values in also_restore ({', '.join(owners)}) were put back from their last finite copy."


def of_stop(reason: str, restored: int | None = None, is_finite: bool = True, has_file: bool = False) -> str:
    """Say why the run stopped and on what state. `restored` is the iteration of the restored snapshot, if any."""
    left = "The weights and buffers are finite."
    if not is_finite:
        left = (
            "No finite state is left in the networks." if has_file else "No finite state is left, so nothing is saved."
        )
    if restored is not None:
        left = f"Went back to the state after iteration {restored}."
    return f"Training stopped because {reason}. {left}"
