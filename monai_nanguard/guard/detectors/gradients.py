"""Finds gradients that cannot be used, and clips and repairs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import LARGEST_NORM, Probe, confirmed
from monai_nanguard.tensors.memory import bare
from monai_nanguard.tensors.values import finite_range


class Gradients:
    """The gradients that some parameters have now. Their norm is known once the probe has been read."""

    def __init__(self, parameters: Iterable[Tensor], probe: Probe) -> None:
        found = [(parameter, gradient) for parameter in parameters if (gradient := parameter.grad) is not None]
        self._parameters, self._gradients = [pair[0] for pair in found], [pair[1] for pair in found]
        self._norms = probe.norms(self._gradients)
        self._scale = 1.0

    def norm(self) -> float:
        return self._norms.norm() / self._scale

    def live(self) -> tuple[int, list[Tensor]]:
        """How many trained parameters have a gradient, and those in which it is not 0."""
        if all(self._norms.values):
            return len(self._parameters), self._parameters
        trained = [(p, norm) for p, norm in zip(self._parameters, self._norms.values, strict=True) if p.requires_grad]
        return len(trained), [parameter for parameter, norm in trained if norm]

    @torch.no_grad()
    def allow_for_scale(self, scale: float) -> None:
        """Leave a loss scale out of the norm. In bfloat16 a scale grows until the scaled norm itself overflows."""
        if self._norms.suspects():
            self._measure([gradient / scale for gradient in self._gradients])
        else:
            self._scale = scale

    def symptom(self, name_of: Callable[[Tensor], str]) -> Symptom | None:
        if self.norm() < LARGEST_NORM:
            return None
        if bad := {id(gradient) for gradient in confirmed(self._gradients, self._norms)}:
            return Symptom(Kind.GRADIENTS, tuple(name_of(p) for p in self._parameters if id(p.grad) in bad))
        ends = (end for gradient in self._gradients for end in finite_range(bare(gradient, stored_only=True)) or ())
        return Symptom(Kind.GRADIENT_NORM, value=max(map(abs, ends)))

    @torch.no_grad()
    def repair(self) -> None:
        """Zero the non-finite elements, and measure again."""
        for gradient in confirmed(self._gradients, self._norms):
            _values(gradient).nan_to_num_(0.0, 0.0, 0.0)
        self._measure(self._gradients)

    @torch.no_grad()
    def clip(self, most: float) -> None:
        """Scale the gradients as `clip_grad_norm_` does."""
        factor = most / (self.norm() + 1e-6)
        if factor < 1:
            torch_compat.scale_all(list(map(_values, self._gradients)), factor)

    def _measure(self, gradients: list[Tensor]) -> None:
        probe = Probe()
        self._norms = probe.norms(gradients)
        probe.read()


def _values(gradient: Tensor) -> Tensor:
    return torch_compat.sparse_values(gradient) if gradient.is_sparse else gradient
