"""Measuring, clipping and repairing the gradients of some parameters."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from monai_nanguard.tensors.fused import Probe, confirmed, stored_values

# Beyond this, Adam's second moment overflows float32 and stays Inf.
LARGEST_NORM = 1.8e19


class Gradients:
    """The gradients that some parameters have now. Their norm is known once the probe has been read."""

    def __init__(self, parameters: Iterable[Tensor], probe: Probe) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.grad is not None]
        self._gradients: list[Tensor] = [parameter.grad for parameter in self._parameters]  # type: ignore[misc]
        self._norms = probe.norms(self._gradients)
        self._scale = 1.0

    def norm(self) -> float:
        return self._norms.norm() / self._scale

    @torch.no_grad()
    def allow_for_scale(self, scale: float) -> None:
        """Leave a loss scale out of the norm. In bfloat16 a scale grows until the scaled norm itself overflows."""
        if self._norms.suspects():
            probe = Probe()
            self._norms = probe.norms(torch._foreach_div(self._gradients, scale))
            probe.read()
        else:
            self._scale = scale

    def are_usable(self) -> bool:
        return self.norm() < LARGEST_NORM

    def non_finite(self) -> list[Tensor]:
        """The parameters whose gradient holds NaN or Inf."""
        bad = {id(gradient) for gradient in confirmed(self._gradients, self._norms)}
        return [p for p, gradient in zip(self._parameters, self._gradients, strict=True) if id(gradient) in bad]

    def largest(self) -> float:
        return max(float(stored_values(gradient).abs().max()) for gradient in self._gradients if gradient.numel())

    @torch.no_grad()
    def repaired(self) -> Gradients:
        """Zero the non-finite elements, and measure again."""
        for gradient in confirmed(self._gradients, self._norms):
            (gradient._values() if gradient.is_sparse else gradient).nan_to_num_(0.0, 0.0, 0.0)
        probe = Probe()
        gradients = Gradients(self._parameters, probe)
        probe.read()
        return gradients

    @torch.no_grad()
    def clip(self, most: float) -> None:
        """Scale the gradients as `clip_grad_norm_` does."""
        factor = most / (self.norm() + 1e-6)
        if factor < 1:
            torch._foreach_mul_([g._values() if g.is_sparse else g for g in self._gradients], factor)
