"""Takes back what a bad step has given to the metrics of a module."""

from __future__ import annotations

import sys
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from monai_nanguard.lightning import internals
from monai_nanguard.patching import Undo
from monai_nanguard.state.step_start import refill

_LARGEST_COPIED = 1 << 20  # Elements. Every step pays for the copy, and FID's state is larger than many networks.
_LARGEST_SUM, _MOST_ENTRIES, _DEEPEST = 1 << 14, 256, 2


def torchmetrics_of(module: nn.Module) -> list[Any]:
    library = sys.modules.get("torchmetrics")
    return [part for part in module.modules() if isinstance(part, library.Metric)] if library else []


def keep_metrics(metrics: list[Any]) -> list[Undo]:
    """Returns what puts these metrics of torchmetrics back as they are now."""
    undo: list[Undo] = []
    for metric in metrics:
        states = metric.metric_state
        if sum(state.numel() for state in states.values() if isinstance(state, Tensor)) <= _LARGEST_COPIED:
            undo.append(partial(vars(metric).update, {**states, **internals.metric_counters(metric)}))
            undo += map(_keep, states.values())
    return undo


def keep_collected(module: nn.Module) -> list[Undo]:
    """The same for the module's own lists, dictionaries and sums, in which steps collect, and for MONAI's metrics."""
    cumulative = getattr(sys.modules.get("monai.metrics"), "Cumulative", ())
    undo: list[Undo] = []
    for name, value in vars(module).items():
        if isinstance(value, cumulative):
            undo.append(partial(vars(value).update, dict(vars(value))))
            tables = (part for part in vars(value).values() if type(part) is list)
            undo += [_keep(items) for table in tables for items in table if type(items) is list]
        elif type(value) is list:
            undo.append(_keep(value))
        elif not name.startswith("_"):  # The others are torch's and Lightning's.
            undo += _keep_entry(vars(module), name)
    return undo


def _keep_entry(table: dict[Any, Any], key: Any, depth: int = 0) -> list[Undo]:
    value = table[key]
    if type(value) in (dict, defaultdict) and depth < _DEEPEST and len(value) <= _MOST_ENTRIES:
        inner = [step for name in value for step in _keep_entry(value, name, depth + 1)]
        return [partial(refill, value, dict(value)), *inner]
    is_sum = isinstance(value, Tensor) and value.layout is torch.strided and value.numel() <= _LARGEST_SUM
    is_sum = is_sum and value.is_contiguous()  # An expanded constant cannot be written to.
    undo = [_keep(value)] if is_sum or type(value) is list else []
    return [*undo, partial(table.__setitem__, key, value)] if undo or type(value) in (int, float) else []


def _keep(state: Any) -> Undo:
    """In place, since the metrics of a collection may share their state."""
    if not isinstance(state, Tensor):
        return partial(state.__setitem__, slice(None), list(state))
    return partial(_copy_back, state, state.detach().clone())


def _copy_back(state: Tensor, copy: Tensor) -> None:
    with torch.inference_mode(state.is_inference()), torch.no_grad():
        state.copy_(copy)
