"""Computes a network's call again in float32 at once, where a plain loop cannot skip an overflow in float16."""

from __future__ import annotations

import math
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from monai_nanguard import hooks, torch_compat
from monai_nanguard.cures.cure import PRECISION, Cure
from monai_nanguard.explain import advice
from monai_nanguard.explain.hidden_overflow import Overflows
from monai_nanguard.explain.places import Places
from monai_nanguard.explain.precision import has_half_weights, in_float32, widened
from monai_nanguard.explain.sandbox import WouldCommunicate
from monai_nanguard.incidents.recorder import now
from monai_nanguard.incidents.records import Incident, Origin
from monai_nanguard.ranks.votes import own_rank, world_size
from monai_nanguard.state.step_start import RandomState
from monai_nanguard.step.exceptions import in_short, reports_non_finite
from monai_nanguard.tensors.fused import Probe, non_finite, peak_of
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.nests import tensor_leaves


def fix_by_retry(incident: Incident, network: str, symptom: str) -> Incident:
    """The record of the retries of one network, from the incident of its first overflow."""
    cure = Cure(PRECISION, network, incident.advice)
    outcome = f"The guard has computed {network} again in float32, and does so after each such overflow."
    return cure.as_fix(incident, symptom, outcome)


class Retries:
    """Calls the networks of a plain loop that run under float16 autocast.

    A call is made again if it raises for NaN or Inf, which would end the script, or if it gives a bad prediction.

    Args:
        record: Is given the record of each network's first retry.
    """

    def __init__(self, record: Callable[[Incident], None]) -> None:
        self._record = record
        self._inner: weakref.WeakKeyDictionary[nn.Module, frozenset[int]] = weakref.WeakKeyDictionary()
        self._told: set[str] = set()

    def targets(self, module: nn.Module) -> frozenset[int]:
        """The ids of the modules to call again for a call of `module`: the networks inside any wrappers."""
        if module not in self._inner:
            self._inner[module] = frozenset(map(id, _innermost(module)))
        return self._inner[module]

    @torch_compat.skip_frame_in_compile
    def call(
        self, module: nn.Module, call: Callable[..., Any], rewind: Callable[[], None], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Return `call(*args, **kwargs)`. `rewind` undoes what a call has done to the module's buffers."""
        arguments = args, kwargs
        try:
            output = call(*args, **kwargs)
        except Exception as error:
            if reports_non_finite(error):
                traceback.clear_frames(error.__traceback__)  # Float32 needs the memory of these activations.
                if found := self._again(module, call, arguments, rewind, f"raised {in_short(error)}"):
                    return found[0]
            raise
        if (module.training and torch.is_grad_enabled()) or not has_bad_peak(output):
            return output
        return (self._again(module, call, arguments, rewind, "returned NaN or Inf") or (output,))[0]

    @torch_compat.never_compiled
    def _again(
        self, module: nn.Module, call: Callable[..., Any], arguments: Any, rewind: Callable[[], None], symptom: str
    ) -> tuple[Any] | None:
        """The output in float32, or `None` if that is bad too, so that the first call's fault stands."""
        if non_finite(tensor_leaves(arguments)) or (torch.is_grad_enabled() and has_half_weights([module], True)):
            return None
        name = f"the network {torch_compat.class_name(module)}"
        rewind()
        origin = None if name in self._told else _origin(module, partial(call, *arguments[0], **arguments[1]))
        rewind()
        try:
            with in_float32([module]):
                output = call(*widened(arguments[0]), **widened(arguments[1]))
        except Exception:  # The fault is not float16's, or float32 does not fit into the memory.
            return None
        if has_bad_peak(output):
            return None
        if name not in self._told:
            self._told.add(name)
            self._record(fix_by_retry(_incident(name, origin), name, f"under float16 autocast, {name} {symptom}"))
        return (output,)


def has_bad_peak(output: Any) -> bool:
    """Whether an output holds NaN or +Inf. Logits may be masked with -Inf."""
    probe = Probe()
    peaks = (peak_of(tensor, is_strict=False) for tensor in tensor_leaves(output) if can_be_non_finite(tensor))
    numbers = [probe.copy(peak) for peak in peaks if peak is not None]
    probe.read()
    return not all(one.values[0] < math.inf for one in numbers)


def _innermost(module: nn.Module) -> list[nn.Module]:
    """No call that talks to other ranks is made twice. A detector hides its `network`'s NaN by dropping boxes."""
    wrappers = [one for one in module.modules() if isinstance(one, nn.parallel.DistributedDataParallel)]
    if wrappers:
        return [inner for wrapper in wrappers for inner in _innermost(wrapper.module)]
    if world_size() > 1 and any(isinstance(one, nn.SyncBatchNorm) for one in module.modules()):
        return []
    is_detector = "Detector" in type(module).__name__ and isinstance(getattr(module, "network", None), nn.Module)
    return [module.get_submodule("network")] if is_detector else [module]


def _origin(module: nn.Module, call: Callable[[], Any]) -> Origin | None:
    mode = Overflows(Places([module]))
    random = RandomState(list({weight.device for weight in module.parameters()}))
    with hooks.replay_settings(), suppress(Exception, WouldCommunicate), torch.no_grad(), mode:
        call()
    mode.undo_writes()
    random.restore()
    torch.clear_autocast_cache()  # Its casts of the weights have no gradient.
    return mode.origin


def _incident(network: str, origin: Origin | None) -> Incident:
    evidence = {"time": now(), "world_size": world_size(), "finding": "The same call is finite in float32."}
    edit = advice.in_float32(f"module '{origin.module}'" if origin and origin.module else network)
    return Incident(0, 0, own_rank(), "", False, "precision", origin, (), evidence, edit)
