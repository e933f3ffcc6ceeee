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

from monai_nanguard import torch_compat
from monai_nanguard.errors import ArgumentError, ArgumentTypeError
from monai_nanguard.explain.replay import Again, NoReplay
from monai_nanguard.guard.unsupported import refuse_unsupported

MAX_CONSECUTIVE = 10
_CHOICES = {
    "policy": ("stop", "skip", "rollback"),
    "finite_faults": ("warn", "act", "ignore"),
    "bad_cases": ("void", "exclude"),
}
_INNER_OPTIMIZERS = ("optimizer", "_optimizer", "base_optimizer")


class _Default(str):
    """A default value that can be told from the same text given by the user."""


EXCLUDE_BY_DEFAULT = _Default("exclude")


@dataclass(frozen=True)
class Options:
    """The arguments of `Guard`, with one-or-several arguments as tuples. `every_loss` is `SafeTerminateOnNan`'s."""

    networks: tuple[nn.Module, ...]
    optimizers: tuple[Any, ...]
    scalers: tuple[Any, ...]
    policy: str
    max_consecutive: int
    max_rollbacks: int
    snapshot_every: int
    lr_backoff: float
    also_restore: tuple[Any, ...]
    max_grad_norm: float | None
    repair_gradients: bool
    explain: bool
    output_dir: str | os.PathLike[str] | None
    save_batch: bool
    output_transform: Callable[[Any], Any] | None
    raise_on_stop: bool | None
    name_key: Hashable
    on_incident: Callable[[Any], object] | None
    finite_faults: str
    bad_cases: str
    save_state: bool
    every_loss: bool = False

    def __post_init__(self) -> None:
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

    def checked(self, output: Any) -> Any:
        """The part of a step's output that must be finite."""
        return output if self.output_transform is None else self.output_transform(output)

    def may_replay(self, again: Again | NoReplay, draws_data: bool) -> Again | NoReplay:
        if not self.explain:
            return NoReplay.SWITCHED_OFF
        return NoReplay.DRAWS_DATA if draws_data else again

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


def hookable(optimizer: Any) -> torch.optim.Optimizer | None:
    """The torch optimizer that does the stepping: this one, or the one inside a wrapper such as Lookahead."""
    for _ in range(4):
        attributes = getattr(optimizer, "__dict__", {})
        inner = next((attributes[key] for key in _INNER_OPTIMIZERS if key in attributes), None)
        if inner is None and isinstance(optimizer, torch.optim.Optimizer):
            if torch_compat.has_step_hooks(optimizer):
                return optimizer
            inner = next((value for value in attributes.values() if isinstance(value, torch.optim.Optimizer)), None)
        optimizer = inner
    return None


def _within(value: Any, most: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= most


def _restorable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict"))
