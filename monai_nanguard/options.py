"""A guard's options, checked once."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard.errors import ArgumentError, ArgumentTypeError
from monai_nanguard.hooks import hookable
from monai_nanguard.incidents.records import Incident
from monai_nanguard.unsupported import refuse_unsupported

MAX_CONSECUTIVE = 10
_CHOICES = {
    "policy": ("stop", "skip", "rollback"),
    "finite_faults": ("warn", "act", "ignore"),
    "bad_cases": ("void", "exclude"),
}


class _Default(str):
    """A default value that can be told from the same text given by the user."""


EXCLUDE_BY_DEFAULT = _Default("exclude")


@dataclass(kw_only=True)
class Options:
    """The options that all guards share.

    Args:
        network: One or several. If left out, they are found when the run starts, as are the next two.
        optimizer: One or several.
        scaler: One or several `GradScaler`s.
        policy: `"stop"` undoes a bad step and stops. `"skip"` undoes it and goes on. `"rollback"` skips, and goes
            back to a healthy snapshot with a lower learning rate when skipping does not help.
        max_consecutive: So many bad steps in a row that their batches do not explain end the skipping.
        max_rollbacks: After so many, the next harm stops the run on the last healthy snapshot. Ten healthy
            snapshots in a row refill this budget.
        snapshot_every: Good steps between snapshots.
        lr_backoff: What each rollback multiplies `lr_factor` by.
        also_restore: Tensors, or objects with `state_dict` and `load_state_dict`, to roll back too: an EMA copy.
            After a skip, their values that have become non-finite are put back.
        max_grad_norm: Clips each optimizer's unscaled gradients to this norm.
        repair_gradients: Cures a singular gradient from the first time: zeroes it at its operator, and takes the step.
        explain: Replays a bad step to find its cause. The step function then runs again, up to the optimizer
            step that failed.
        output_dir: Where incidents, the curves for `nanguard report` and, at a stop, `last_good.pt` are written.
            Without it, nothing is.
        save_batch: Keeps the first three bad batches in `output_dir`. They are patient data.
        output_transform: Picks what to check from the step's output.
        raise_on_stop: Whether an engine or a trainer raises `TrainingStopped`, after its last handlers, if the
            guard gave up or an inference lacks a case. By default it does, except under the policy `"stop"`.
        name_key: The batch's key that names its samples, where the usual ones, such as `name` or the file's path
            in the metadata, do not.
        on_incident: Called with each incident and alert. An error in it never ends the run.
        finite_faults: For a spike, a collapse or a stall with finite numbers. `"act"` undoes harm that was shown,
            `"warn"` gives an alert instead, and `"ignore"` does not look.
        bad_cases: `"exclude"` gives a damaged sample a substitute in training and in a plain loop's validation, and
            leaves it out of an evaluator's. `"void"` only names the file, and gives that validation no score.
            The policy `"stop"` stops at such a case, unless you pass `"exclude"` yourself.
        save_state: Saves what `replay_incident` needs in `output_dir`, for the first three distinct incidents.
            It copies the weights and the optimizers' state before each step, and the files are patient data.
    """

    network: nn.Module | Iterable[nn.Module] | None = None
    optimizer: Optimizer | Iterable[Optimizer] | None = None
    scaler: GradScaler | Iterable[GradScaler] | None = None
    policy: str = "rollback"
    max_consecutive: int = MAX_CONSECUTIVE
    max_rollbacks: int = 3
    snapshot_every: int = 100
    lr_backoff: float = 0.5
    also_restore: Any = ()
    max_grad_norm: float | None = None
    repair_gradients: bool = False
    explain: bool = True
    output_dir: str | os.PathLike[str] | None = None
    save_batch: bool = False
    output_transform: Callable[[Any], Any] | None = None
    raise_on_stop: bool | None = None
    name_key: Hashable = None
    on_incident: Callable[[Incident], object] | None = None
    finite_faults: str = "act"
    bad_cases: str = EXCLUDE_BY_DEFAULT
    save_state: bool = False

    def __post_init__(self) -> None:
        self.networks, self.optimizers, self.scalers = map(several, (self.network, self.optimizer, self.scaler))
        self.also_restore = several(self.also_restore)
        self.every_loss = False  # Whether a second loss must be finite too, as for `SafeTerminateOnNan`.
        if self.bad_cases is EXCLUDE_BY_DEFAULT:
            self.bad_cases = "void" if self.policy == "stop" else "exclude"
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ArgumentError(f"{name} must be one of {choices}, got {getattr(self, name)!r}.")
        for name, least in (("max_consecutive", 1), ("max_rollbacks", 0), ("snapshot_every", 1)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
                raise ArgumentError(f"{name} must be a whole number of at least {least}, got {value!r}.")
        if not _within(self.lr_backoff, 1.0):
            raise ArgumentError(f"lr_backoff must be above 0 and at most 1, got {self.lr_backoff!r}.")
        if self.max_grad_norm is not None and not _within(self.max_grad_norm, math.inf):
            raise ArgumentError(f"max_grad_norm must be a positive number or None, got {self.max_grad_norm!r}.")
        for name in ("repair_gradients", "explain", "save_batch", "save_state"):
            if getattr(self, name) not in (True, False):
                raise ArgumentTypeError(f"{name} must be True or False, got {getattr(self, name)!r}.")
        if self.raise_on_stop not in (True, False, None):
            raise ArgumentTypeError(f"raise_on_stop must be True, False or None, got {self.raise_on_stop!r}.")
        for name in ("output_transform", "on_incident"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ArgumentTypeError(f"{name} must be callable, got {getattr(self, name)!r}.")
        if not isinstance(self.name_key, Hashable) or callable(self.name_key):
            raise ArgumentTypeError(f"name_key must be one key of the batch, such as 'case', got {self.name_key!r}.")
        if self.output_dir is not None and not isinstance(self.output_dir, str | os.PathLike):
            raise ArgumentTypeError(f"output_dir must be a path or None, got {self.output_dir!r}.")
        for name in ("save_batch", "save_state"):
            if getattr(self, name) and self.output_dir is None:
                raise ArgumentError(f"{name}=True needs an output_dir to save the files in.")
        self._check_objects()

    @property
    def raises(self) -> bool:
        """Whether an engine or a trainer raises after a stop, or after an inference that lacks a case."""
        return self.policy != "stop" if self.raise_on_stop is None else self.raise_on_stop

    @property
    def gives_substitutes(self) -> bool:
        return self.bad_cases == "exclude" and self.policy != "stop"

    def checked(self, output: Any) -> Any:
        """The part of a step's output that must be finite."""
        return output if self.output_transform is None else self.output_transform(output)

    def _check_objects(self) -> None:
        refuse_unsupported((*self.networks, *self.optimizers, *self.scalers))
        for name, values, fits, wanted in (
            ("network", self.networks, lambda value: isinstance(value, nn.Module), "a torch.nn.Module"),
            ("optimizer", self.optimizers, hookable, "a torch.optim.Optimizer"),
            ("scaler", self.scalers, lambda value: isinstance(value, torch.amp.GradScaler), "a torch.amp.GradScaler"),
            (
                "also_restore",
                self.also_restore,
                _restorable,
                "a tensor or an object with state_dict and load_state_dict",
            ),
        ):
            for value in values:
                if not fits(value):
                    raise ArgumentTypeError(f"{name} must be {wanted}, or several of them, got {type(value).__name__}.")


def several(value: Any) -> tuple[Any, ...]:
    """None, one object or a collection of them, as a tuple."""
    if isinstance(value, nn.Module | torch.Tensor | str) or not isinstance(value, Iterable):
        return () if value is None else (value,)
    return tuple(item for item in (value.values() if isinstance(value, Mapping) else value) if item is not None)


def _within(value: Any, most: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= most


def _restorable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict"))
