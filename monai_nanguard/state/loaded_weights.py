"""Notices that the program has loaded or reset its weights between two steps."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.tensors.fused import Probe

_ROUTINE = 20  # Steps. What rewrites the weights more often is a part of the training, as Lookahead is.
_ROUNDING = 1e-5
_HARMED = 1e3  # Times a tensor's norm. No load gives that, so such a write is harm to go back from.


class LoadedWeights:
    """Reads nothing from the device unless a weight was written to between the steps.

    A write through `.data` leaves no mark on a tensor. `Movement` notices a large one a step later.
    """

    def __init__(self, model: TrainingState) -> None:
        self._model = model
        self._weights: Sequence[Tensor] = ()
        self._versions: list[int] = []
        self._norms: Sequence[float] = ()
        self._first_norms: Sequence[float] = ()
        self._steps_since_write = _ROUTINE

    def note(self, norms: Sequence[float] | None = None) -> None:
        """Remember the weights as the guard leaves them. `norms` are theirs, if they are known."""
        weights = self._model.weights
        self._norms = self._measure() if norms is None or len(norms) != len(weights) else norms
        if len(weights) != len(self._weights):
            self._first_norms = self._norms
        self._weights, self._versions = weights, torch_compat.versions_of(weights)

    def share_loaded(self) -> float:
        """Before a step: the share of the weight tensors that the program has rewritten, if that was a load. Else 0."""
        if self._weights is not self._model.weights:
            self.note()
        self._steps_since_write += 1
        if (versions := torch_compat.versions_of(self._weights)) == self._versions:
            return 0.0
        steps, self._steps_since_write = self._steps_since_write, 0
        if steps == 1:  # A write after every step is a constraint, such as a clamp.
            return 0.0
        norms = self._measure()
        if steps < _ROUTINE and norms != self._first_norms:
            return 0.0
        pairs = zip(norms, self._norms, strict=True)
        if not any(new < _HARMED * (old + 1) and not math.isclose(new, old, rel_tol=_ROUNDING) for new, old in pairs):
            return 0.0
        self._first_norms = self._norms = norms
        return sum(map(operator.ne, versions, self._versions)) / len(versions)

    def are_usable(self, norms: Sequence[float]) -> bool:
        """Whether weights of these norms can come from a load."""
        return all(new < _HARMED * (old + 1) for new, old in zip(norms, self._norms, strict=False))

    def _measure(self) -> list[float]:
        probe = Probe()
        norms = probe.norms(self._model.weights)
        probe.read()
        return norms.values
