"""Exceptions that come from bad numbers and not from a bug, although their message need not say NaN."""

from __future__ import annotations

import traceback

import numpy as np
import torch
from torch.distributions import Distribution, constraints

from monai_nanguard.errors import causes
from monai_nanguard.tensors.values import all_finite

_MATRIX_CONSTRAINTS = (constraints.lower_cholesky, constraints.positive_definite)


def is_numerical(error: BaseException | None) -> bool:
    """Whether an exception, or one of its causes, is linear algebra or a distribution that refuses its values.

    A distribution's values are read from the traceback, so ask before its frames are cleared.
    """
    return any(_is_from_linear_algebra(link) or _is_from_distribution(link) for link in causes(error))


def _is_from_linear_algebra(error: BaseException) -> bool:
    if isinstance(error, np.linalg.LinAlgError):
        return "dimension" not in str(error).lower()  # NumPy also uses this class for a wrong shape.
    if isinstance(error, ValueError):
        return "must not contain infs or NaNs" in str(error)  # SciPy checks first, and then raises this instead.
    return isinstance(error, torch.linalg.LinAlgError)


def _is_from_distribution(error: BaseException) -> bool:
    """torch uses the same words for a NaN and for a negative scale, which is a bug, and prints only a few values."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not isinstance(error, ValueError) or not frames:
        return False
    if frames[-1].f_globals.get("__name__") != Distribution.__module__:
        return False
    variables = frames[-1].f_locals
    value, valid = variables.get("value"), variables.get("valid")
    if not isinstance(value, torch.Tensor) or not isinstance(valid, torch.Tensor):
        return False
    refused = value.detach()[~valid] if value.shape[: valid.ndim] == valid.shape else value.detach()
    # The check of a sample has no `constraint`: a 0 outside the support is no underflow.
    return not all_finite(refused) or _underflowed(refused, variables.get("constraint"))


def _underflowed(refused: torch.Tensor, constraint: object) -> bool:
    """Whether a parameter that must be positive, or the diagonal of a matrix of scales, fell to exactly 0."""
    constraint = getattr(constraint, "base_constraint", constraint)
    if constraint in _MATRIX_CONSTRAINTS:
        refused = refused.diagonal(dim1=-2, dim2=-1)
    elif not isinstance(constraint, constraints.greater_than):
        return False
    return refused.is_floating_point() and refused.min().item() == 0
