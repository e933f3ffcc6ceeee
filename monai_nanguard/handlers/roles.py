"""What an engine is: what it works with, whether it trains or evaluates, and whether its data is sharded."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch.utils.data import DistributedSampler

from monai_nanguard.guard.base import Guard
from monai_nanguard.guard.discovery import Found, discover
from monai_nanguard.guard.options import Options
from monai_nanguard.guard.unsupported import refuse
from monai_nanguard.handlers import engine_internals as internals

_DATA = ("batch", "output", "dataloader", "data_loader", "metrics", "metric_details", "logger", "state")
_CLEANERS = ("FastaiLRFinder", "LogfileHandler", "SmartCacheHandler", "MLFlowHandler", "MLflowLogger")


def is_monai(engine: Engine, kind: str = "Workflow") -> bool:
    """Importing MONAI takes seconds, and an engine of its kind can only exist once someone has."""
    engines = sys.modules.get("monai.engines")
    return engines is not None and isinstance(engine, getattr(engines, kind))


def search(engine: Engine, function: Callable[..., Any]) -> Found:
    """What the engine's step works with. MONAI sets these attributes only after it has attached the handlers."""
    if "supervised_training_step_apex" in getattr(function, "__qualname__", ""):
        refuse("apex", 'amp_mode="apex"')
    attributes = {**vars(engine), **vars(engine.state)}
    among = [value for name, value in attributes.items() if name not in _DATA and not _is_plumbing(name, value)]
    return discover(function, among, opaque=(Engine, Guard))


def _is_plumbing(name: str, value: Any) -> bool:
    return name.startswith("_") and not hasattr(value, "state_dict")


def is_evaluator(engine: Engine, found: Found, options: Options, nested: bool) -> bool:
    if is_monai(engine, "Evaluator"):
        return True
    if is_monai(engine, "Trainer"):
        return False
    if nested:  # One method may serve for both training and validation, and so name the optimizer.
        return "backward" not in found.names or _has_metrics(engine)
    if "backward" in found.names or (found.optimizers and "step" in found.names):
        return False
    if found.names & {"eval", "no_grad", "inference_mode"}:
        return True
    return not (options.optimizers or found.optimizers) and (bool(found.networks) or _has_metrics(engine))


def looks_sharded(engine: Engine) -> bool:
    """Whether all ranks probably run this evaluator. Metrics usually wait for every rank."""
    return isinstance(getattr(engine.state.dataloader, "sampler", None), DistributedSampler) or _has_metrics(engine)


def _has_metrics(engine: Engine) -> bool:
    return any(isinstance(handler.owner, Metric) for handler in internals.handlers(engine, Events.EPOCH_COMPLETED))


def cleans_up(handler: internals.Handler) -> bool:
    """Whether a handler of `COMPLETED` must run even though no finite state is left."""
    return any(kind.__name__ in _CLEANERS for kind in type(handler.owner).__mro__)
