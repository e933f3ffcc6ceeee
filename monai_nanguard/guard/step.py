"""What an adapter hands to the guard for one step, and the guard's verdict on it."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from monai_nanguard.explain.traits import Traits


def _nothing() -> None:
    return None


def _everything(output: Any) -> Any:
    return output


def shallow_copy(batch: Any) -> Any:
    """The batch as it is now, for a step that pops or replaces its entries."""
    return copy(batch) if isinstance(batch, dict | list) else batch


@dataclass(frozen=True)
class Step:
    """One step, as a framework sees it.

    Attributes:
        call: Does the step and returns its output.
        again: Does it again on a given batch with the framework's handlers muted, or is the reason why it cannot.
        peek: Returns the outputs that exist so far, where a framework shows them before the step ends.
        judged: Picks what to check from the output, unless the user has an `output_transform`.
    """

    call: Callable[[], Any]
    again: Callable[[Any], Any] | str
    batch: Any
    iteration: int
    epoch: int = 0
    peek: Callable[[], Any] = _nothing
    judged: Callable[[Any], Any] = _everything


@dataclass
class Verdict:
    """What happened in one step. `bad`, `overflow`, `repaired` and `dropped` are the same on every rank.

    Attributes:
        symptoms: What was non-finite on this rank, in words.
        error: The exception that the step raised, if it was survived.
        overflow: A scaler skipped an optimizer.
        repaired: Non-finite gradient elements were zeroed.
        dropped: An optimizer was vetoed because an earlier micro-batch of its window was bad.
        reached: The optimizer of each gate that the step came to.
        updated: The optimizers that changed weights.
        failed_gate: The position in `reached` at which the fault showed.
        bad_gradients: The parameters whose gradients were non-finite.
        huge_gradient: The gradient norm, if it was too large although every element was finite.
        bad_weights: The weights that are non-finite now.
        shows_overflow: The output is bad after a routine overflow under a finite loss, so the lower scale must stay.
        changed_batch: The step wrote to its batch's tensors.
        traits: Those of the batch, if it was measured.
    """

    output: Any = None
    bad: bool = False
    symptoms: list[str] = field(default_factory=list)
    error: Exception | None = None
    overflow: bool = False
    repaired: bool = False
    dropped: bool = False
    reached: list[Optimizer] = field(default_factory=list)
    updated: list[Optimizer] = field(default_factory=list)
    failed_gate: int | None = None
    bad_gradients: list[Tensor] = field(default_factory=list)
    huge_gradient: float | None = None
    bad_weights: list[Tensor] = field(default_factory=list)
    shows_overflow: bool = False
    changed_batch: bool = False
    traits: Traits | None = None
    loss: float | None = None
    grad_norm: float | None = None
    weight_norm: float | None = None
    loss_scale: float | None = None
