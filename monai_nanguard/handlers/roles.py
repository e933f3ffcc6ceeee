"""What an engine is: what it works with, whether it trains or evaluates, and whether its data is sharded."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch import nn
from torch.utils.data import Dataset, DistributedSampler

from monai_nanguard.guard.base import Guard
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.options import Options
from monai_nanguard.state.discovery import DiscoveredObjects, discover, values_used_by
from monai_nanguard.unsupported import refuse

ROLES = ("trainer", "evaluator", "inference")
_DATA = ("batch", "output", "dataloader", "data_loader", "metrics", "metric_details", "logger", "state")
_WRITERS = re.compile(r"^Save(Image|Classification)d?$|^ProbMapProducer$|(Saver|Writer)d?$")
_NO_WRITERS = re.compile(r"Checkpoint|Metric|Summary|Safe|Disk")
_DEEPEST, _LONGEST = 8, 64
_CLEANERS = ("FastaiLRFinder", "LogfileHandler", "SmartCacheHandler", "MLFlowHandler", "MLflowLogger")


def is_monai(engine: Engine, kind: str = "Workflow") -> bool:
    """Importing MONAI takes seconds, and an engine of its kind can only exist once someone has."""
    engines = sys.modules.get("monai.engines")
    return engines is not None and isinstance(engine, getattr(engines, kind))


def search(engine: Engine, function: Callable[..., Any]) -> DiscoveredObjects:
    """What the engine's step works with. MONAI sets these attributes only after it has attached the handlers."""
    if "supervised_training_step_apex" in getattr(function, "__qualname__", ""):
        refuse("apex", 'amp_mode="apex"')
    attributes = {**vars(engine), **vars(engine.state)}
    among = [value for name, value in attributes.items() if name not in _DATA and not _is_plumbing(name, value)]
    return discover(function, among, opaque=(Engine, Guard))


def search_with_handlers(engine: Engine, function: Callable[..., Any]) -> DiscoveredObjects:
    """`search` for a trainer, whose handlers may keep a moving average of the network."""
    handlers = [(handler.unfiltered, *handler.args) for handler in internals.all_handlers(engine)]
    beside = DiscoveredObjects.merged(discover(handler, opaque=(Engine, Guard)) for handler in handlers)
    return search(engine, function).look_beside(beside)


def _is_plumbing(name: str, value: Any) -> bool:
    return name.startswith("_") and not hasattr(value, "state_dict")


def guess_role(
    engine: Engine, found: DiscoveredObjects, options: Options, outer_optimizers: Sequence[Any] | None
) -> str:
    """The role that the step's code suggests. `outer_optimizers` are those of the trainer that runs this engine.

    An engine that is taken for an evaluator still becomes a trainer when its step reaches an optimizer.
    """
    if is_monai(engine, "Evaluator") or is_monai(engine, "Trainer"):
        return "trainer" if is_monai(engine, "Trainer") else "evaluator"
    steps = bool(found.optimizers) and "step" in found.names
    differentiates = "backward" in found.names
    if outer_optimizers is not None:  # One method may serve for both training and validation, and name the optimizer.
        has_its_own = any(optimizer not in outer_optimizers for optimizer in found.optimizers)
        trains = steps and (has_its_own or (differentiates and not _has_metrics(engine)))
    elif steps or differentiates:  # A saliency map needs a backward pass too.
        trains = steps or ("eval" not in found.names and _has_optimizer(engine, found, options))
    elif found.names & {"eval", "no_grad", "inference_mode"}:
        trains = False
    else:
        trains = bool(options.optimizers or found.optimizers) or not (found.networks or _has_metrics(engine))
    return "trainer" if trains else "evaluator"


def _has_optimizer(engine: Engine, found: DiscoveredObjects, options: Options) -> bool:
    """Whether there is one, in the step's code or in a handler that steps it."""
    handlers = [handler.unfiltered for handler in internals.handlers(engine, Events.ITERATION_COMPLETED)]
    in_handlers = discover(handlers, opaque=(Engine, Guard)).optimizers
    return bool(options.optimizers or found.optimizers or in_handlers or "step" in found.names)


def looks_sharded(engine: Engine) -> bool:
    """Whether all ranks probably run this evaluator. Metrics usually wait for every rank."""
    return isinstance(getattr(engine.state.dataloader, "sampler", None), DistributedSampler) or _has_metrics(engine)


def _has_metrics(engine: Engine) -> bool:
    return any(isinstance(handler.owner, Metric) for handler in internals.handlers(engine, Events.EPOCH_COMPLETED))


def only_writes(engine: Engine, function: Callable[..., Any]) -> bool:
    """Whether the engine has no metrics, and has one of MONAI's writers or savers, or one that is named like them."""
    owners = [handler.owner for handler in internals.all_handlers(engine)]
    waiting, seen = [(value, 0) for value in (function, *owners)], set()
    has_writer = False
    for value, depth in waiting:
        kinds = type(value).__mro__
        is_from_monai = any(str(kind.__module__).startswith("monai.") for kind in kinds)
        names = [kind.__name__ for kind in kinds] if is_from_monai or depth == 0 else []
        if any(kind.__name__ == "Metric" for kind in kinds):  # Of ignite, MONAI or torchmetrics.
            return False
        has_writer |= any(map(_WRITERS.search, names)) and not any(map(_NO_WRITERS.search, names))
        if depth < _DEEPEST and id(value) not in seen and not isinstance(value, Engine | Guard | nn.Module | Dataset):
            seen.add(id(value))
            waiting += [(part, depth + 1) for part in _parts_of(value, is_from_monai or depth == 0)]
    return has_writer


def _parts_of(value: Any, with_attributes: bool) -> list[Any]:
    if inspect.isfunction(value):
        return values_used_by(value)
    if inspect.ismethod(value):
        attributes = getattr(value.__self__, "__dict__", {})
        named = getattr(getattr(value.__func__, "__code__", None), "co_names", ())
        return [value.__func__, *(attributes[name] for name in named if name in attributes)]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple):
        return list(value) if len(value) <= _LONGEST else []
    return list(getattr(value, "__dict__", {}).values()) if with_attributes else []


def cleans_up(handler: internals.Handler) -> bool:
    """Whether a handler of `COMPLETED` must run even though no finite state is left."""
    return any(kind.__name__ in _CLEANERS for kind in type(handler.owner).__mro__)


def finds_rate(handler: internals.Handler) -> bool:
    return any(kind.__name__ == "FastaiLRFinder" for kind in type(handler.owner).__mro__)
