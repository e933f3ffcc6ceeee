"""Checks on one tensor or NumPy array."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch


def all_finite(array: Any) -> bool:
    """Whether the array holds no NaN and no Inf."""
    return count_non_finite(array) == (0, 0)


def count_non_finite(array: Any) -> tuple[int, int]:
    """The numbers of NaN and of infinite elements."""
    if isinstance(array, torch.Tensor):
        return int(array.isnan().sum()), int(array.isinf().sum())
    return int(np.isnan(array).sum()), int(np.isinf(array).sum())
