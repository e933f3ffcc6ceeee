"""`GuardedInferer`: a MONAI inferer whose result is finite, or else an error that names the file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from monai.inferers import Inferer, PatchInferer, SimpleInferer, SliceInferer, SlidingWindowInferer
from torch import nn

from monai_nanguard.batches.batch import Batch
from monai_nanguard.errors import ArgumentTypeError, BadVolumeError
from monai_nanguard.evaluation.predictions import CheckPlan, PredictionCheck, active_check, kinds_in_batch
from monai_nanguard.explain.explainer import Explainer, RunFacts
from monai_nanguard.explain.precision import has_half_weights, in_float32, widened
from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.finite.detectors import Trend
from monai_nanguard.guard.base import Guard
from monai_nanguard.incidents.recorder import IncidentLog
from monai_nanguard.incidents.records import some
from monai_nanguard.logs import logger, printable
from monai_nanguard.state.discovery import discover
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.step import Step, StepInfo, StepRequests
from monai_nanguard.torch_compat import open_autocasts

_Infer = Callable[[Any, Any], Any]
# These do nothing with a network but call it, so a function may stand in for it.
_ONLY_CALL = (SimpleInferer, SlidingWindowInferer, SliceInferer, PatchInferer)


class GuardedInferer(Inferer):
    """Wraps any inferer, and raises rather than return a prediction that is, or was made from, NaN or Inf.

    It checks the result and every call of the network, and returns a healthy result untouched. Some -Inf among logits
    is taken for a mask. Public attributes of the inferer can be read and set through this one.

    Args:
        inferer: Such as a `SlidingWindowInferer`, `PatchInferer` or `SliceInferer`. By default a `SimpleInferer`.
        retry_float32: Computes a result that is non-finite under autocast again in float32, with a warning.

    Raises:
        BadVolumeError: When it is called, if the result stays non-finite. The message has the file and the cause.

    Example:
        >>> inferer = GuardedInferer(SlidingWindowInferer(roi_size=(96, 96, 96), sw_batch_size=4))
        >>> with torch.no_grad(), torch.autocast("cuda"):
        ...     logits = inferer(batch["image"].cuda(), network)
    """

    def __init__(self, inferer: Callable[..., Any] | None = None, *, retry_float32: bool = True) -> None:
        is_network = isinstance(inferer, nn.Module) and not isinstance(inferer, Inferer)
        if inferer is not None and (is_network or isinstance(inferer, type) or not callable(inferer)):
            raise _no_inferer(inferer)
        if not isinstance(retry_float32, bool):
            raise ArgumentTypeError(f"retry_float32 must be True or False, got {retry_float32!r}.")
        self.inferer = SimpleInferer() if inferer is None else inferer
        self.retry_float32 = retry_float32

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "inferer":
            raise AttributeError(f"'GuardedInferer' object has no attribute {name!r}")
        return getattr(self.inferer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in ("inferer", "retry_float32")
        if not is_own and hasattr(vars(self).get("inferer"), name):
            setattr(self.inferer, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(self, inputs: Any, network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The inferer's result for `inputs` and `network`. Further arguments are passed on to it."""

        def infer(given: Any, network: Any) -> Any:
            return self.inferer(given, network, *args, **kwargs)

        outer = active_check.get()
        if torch.compiler.is_compiling() or (outer and outer.plan.replayed_calls is not None):
            return infer(inputs, network)  # A guard's replay wants to see the bad values.
        batch = Batch({"image": inputs})
        plan = CheckPlan((network,) if isinstance(network, nn.Module) else (), bad_input=kinds_in_batch(batch)[0])
        result, check = self._checked(infer, inputs, network, plan)
        if not check.is_bad():
            return result
        del result  # The float32 pass needs the memory.
        names, symptom = batch.names(), check.symptoms()[0]
        if self.retry_float32 and not plan.bad_input and open_autocasts() and not has_half_weights(plan.networks):
            infer = partial(_in_float32, infer)
            result, check = self._checked(infer, inputs, network, plan)
            if not check.is_bad():
                logger.warning(f"{_files(names)}: {symptom} under autocast, so it was computed again in float32.")
                return result
            del result
        if outer:
            outer.take_over(check)
        # An evaluator's guard replays the step itself, and so does a trainer's.
        replays = outer is None and not (torch.is_grad_enabled() and getattr(network, "training", False))
        raise _error(
            batch, network, check, ReplayableStep(lambda again: infer(again["image"], network)) if replays else None
        )

    def _checked(self, infer: _Infer, inputs: Any, network: Any, plan: CheckPlan) -> tuple[Any, PredictionCheck]:
        check = PredictionCheck(plan)
        checked_network = check.around(network) if type(self.inferer) in _ONLY_CALL else None
        with check.watching(every_call=checked_network is None):
            result = infer(inputs, checked_network or network)
            check.observe(result)
        return result, check


def _no_inferer(given: object) -> ArgumentTypeError:
    what = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
    return ArgumentTypeError(
        f"GuardedInferer wraps an inferer, such as SlidingWindowInferer(roi_size), got {what}. "
        "The network is given when it is called: inferer(image, network)."
    )


def _in_float32(infer: _Infer, inputs: Any, network: Any) -> Any:
    with in_float32([]):
        return infer(widened(inputs), network)


def _files(names: list[str | None]) -> str:
    return printable(some(list(dict.fromkeys(filter(None, names)))) or "The input")


def _error(batch: Batch, network: Any, check: PredictionCheck, again: ReplayableStep | None) -> BadVolumeError:
    """Find the cause as a guard does, from a step that has the symptoms and does nothing."""
    context = StepContext(Guard()._state.options, partial(discover, network), is_training=False)
    watch = Step(context, StepInfo(batch.nest, 1), StepRequests())
    with watch.watching():
        watch.must_veto = True
    assert watch.result.fault is not None
    result = replace(watch.result, fault=replace(watch.result.fault, symptoms=tuple(check.symptoms())))
    replay = check.replayable(again) if again else NoReplay.SWITCHED_OFF
    found = Explainer(IncidentLog(), False, False).explain(result, replay, RunFacts("", 1, Trend())).incident
    lines = [f"{_files([sample.name for sample in found.samples] or batch.names())}: {check.symptoms()[0]}."]
    if again or found.cause != "unknown":
        lines += [
            f"Cause: {found.cause}. {found.evidence['finding']}",
            f"Origin: {found.origin}" if found.origin else "",
        ]
        lines.append(f"Fix: {found.advice}" if found.cause != "unknown" else "")
    return BadVolumeError("\n  ".join(map(printable, filter(None, lines))))
