"""Checks what networks return, before an argmax, a threshold or a writer can hide or store it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from monai_nanguard import hooks, torch_compat
from monai_nanguard.batches.batch import Batch
from monai_nanguard.explain.replay import ReplayableStep
from monai_nanguard.patching import undoing
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import Probe, non_finite, non_finite_kinds, peak_of
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.nests import checked_leaves, leaves, spell

_WRITERS = ("SaveImage", "SaveClassificationd")
_MOST_NAMED = 16
_MOST_WAITING = 64

# Of nested checks, such as a GuardedInferer's inside an evaluator's, only the innermost looks.
active_check: ContextVar[PredictionCheck | None] = ContextVar("active_check", default=None)
_returns_floats: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class EndStep(BaseException):
    """Ends a step whose prediction is bad. No `except Exception` in the step may swallow it."""


class _Inside(Enum):
    """Whether the modules that are called inside the running module are checked."""

    CHECKED = "they are networks in their own right"
    ON_TRIAL = "they count if the running one turns out to return no floats, as after an argmax"
    IGNORED = "they are its layers"


@dataclass(frozen=True)
class CheckPlan:
    """How one step's predictions are checked.

    Attributes:
        networks: Modules to check even though they have no parameters.
        containers: Modules whose children are networks in their own right.
        bad_input: `"NaN"`, `"Inf"` or both, if the input holds them. Each call of a network is then judged at once.
        ends_step: Whether a network's bad output raises `EndStep`, if it is known in time.
        may_train: Whether the step may turn out to be a training step, so that it goes on if it records gradients.
        reads_early: Whether to judge each call at once, since the step may write the result with code of its own.
        minus_inf_is_bad: In a replay, whether the step had failed for an output of nothing but -Inf.
        replayed_calls: Makes this a replay, which writes nothing, and ends after so many calls unless that is 0.
    """

    networks: tuple[nn.Module, ...] = ()
    containers: tuple[nn.Module, ...] = ()
    bad_input: str = ""
    ends_step: bool = False
    may_train: bool = False
    reads_early: bool = False
    minus_inf_is_bad: bool = False
    replayed_calls: int | None = None


def kinds_in_batch(batch: Batch) -> tuple[str, bool]:
    """The kinds of non-finite values in a batch apart from its targets, and whether a target has any. One read."""
    bad = set(map(id, non_finite(field.tensor for field in batch.fields)))
    fields = [field for field in batch.fields if id(field.tensor) in bad]
    kinds = " ".join(str(non_finite_kinds(field.tensor)) for field in fields if field.role != "target")
    return kinds, any(field.role == "target" for field in fields)


class PredictionCheck:
    """Checks the predictions of one step. However many windows there are, it keeps only a few numbers.

    A prediction is bad if it holds NaN or +Inf, or nothing but -Inf. Some -Inf is how logits are masked, unless it is
    in a loss or a vector, or the input holds Inf.

    Attributes:
        network_failed: Whether a network's own output was bad.
        input_was_finite: Whether that network is known to have been given finite values.
        saw_float16: Whether a network was called under float16 autocast.
        bad_values: In a replay, the bad tensors and numbers.
    """

    def __init__(self, plan: CheckPlan) -> None:
        self.plan = plan
        self.network_failed = self.input_was_finite = self.saw_float16 = self._saw_minus_inf = False
        self.bad_values: list[Any] = []
        self._peaks: dict[tuple[str, torch.device], Tensor] = {}
        self._waiting: list[tuple[str, Tensor]] = []
        self._outputs: list[tuple[str, Tensor]] = []
        self._seen: dict[int, ref[Tensor]] = {}
        self._bad_outputs: dict[str, str] = {}
        self._bad_networks: dict[str, str] = {}
        self._inside, self._depth, self._calls = _Inside.CHECKED, 0, 0

    @contextmanager
    def watching(self, every_call: bool = True) -> Iterator[None]:
        """Check the networks that this thread calls inside, and keep bad predictions from MONAI's writers.

        Without `every_call`, only a network from `around` is checked, which saves milliseconds of patching.
        """
        with undoing() as undo:
            outer = active_check.get()
            undo.append(lambda: active_check.set(outer))
            active_check.set(self)
            if every_call:
                hooks.intercept(undo, nn.Module, "__call__", self._call)
                hooks.intercept(undo, torch.ScriptMethod, "__call__", self._call)  # For `network.forward(x)`.
                for name in _WRITERS if (transforms := sys.modules.get("monai.transforms")) else ():
                    hooks.intercept(undo, getattr(transforms, name), "__call__", self._write)
            with suppress(EndStep):
                yield

    def around(self, network: Any) -> Callable[..., Any] | None:
        """A function that calls the network and checks its output, if it is known that nothing inside needs a check."""
        if not isinstance(network, nn.Module) or self._classify(network) != (True, _Inside.IGNORED):
            return None

        name, is_routine = _name_of(network), self.plan == CheckPlan(self.plan.networks)

        def call(*args: Any, **kwargs: Any) -> Any:
            output = network(*args, **kwargs)
            # A slice takes little time and leaves the caches cold, so all but its one reduction is put off.
            try:
                with torch_compat.without_subclasses():
                    peak = Tensor.amax(output) if is_routine else None
            except Exception:  # It is no dense, real tensor with values.
                peak = None
            if peak is None:
                self._after_call(network, (args, kwargs), output, None)
                return output
            self._calls += 1
            self._waiting.append((name, peak))
            if len(self._waiting) >= _MOST_WAITING:
                self._take_in_waiting()
            return output

        return call

    @torch_compat.skip_frame_in_compile
    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._inside
        if outer is _Inside.IGNORED or active_check.get() is not self:
            return call(module, *args, **kwargs)
        is_network, self._inside = self._classify(module)
        peaks, is_on_trial = self._peaks, self._inside is _Inside.ON_TRIAL
        self._peaks, self._depth = {} if is_on_trial else peaks, self._depth + 1
        try:
            output = call(module, *args, **kwargs)
        finally:
            inner_peaks, self._peaks = self._peaks, peaks if is_on_trial else self._peaks
            self._inside, self._depth = outer, self._depth - 1
        if is_network:
            self._after_call(module, (args, kwargs), output, inner_peaks if is_on_trial else None)
        return output

    @torch_compat.never_compiled
    def _classify(self, module: nn.Module) -> tuple[bool, _Inside]:
        kind = type(module)
        if torch_compat.is_being_traced():
            return False, _Inside.IGNORED
        if isinstance(module, torch.ScriptMethod):
            return module.name == "forward" and not self._depth, _Inside.IGNORED
        if hasattr(kind, "compute") or any(base.__name__.endswith("Loss") for base in kind.__mro__):
            return False, _Inside.IGNORED  # A metric is NaN for an empty mask.
        is_network = isinstance(module, torch.jit.ScriptModule) or module in self.plan.networks
        is_network = is_network or next(module.parameters(), None) is not None
        if self._inside is _Inside.ON_TRIAL or torch_compat.is_compiled(module):
            return is_network, _Inside.IGNORED
        # MONAI's detectors keep theirs as `network`, and drop the boxes whose score is NaN.
        wraps = isinstance(module, nn.parallel.DistributedDataParallel) or "network" in dict(module.named_children())
        if not is_network or wraps or module in self.plan.containers or _returns_floats.get(module) is False:
            return is_network, _Inside.CHECKED
        return True, _Inside.IGNORED if module in _returns_floats else _Inside.ON_TRIAL

    @torch_compat.never_compiled
    def _after_call(self, module: nn.Module, given: Any, output: Any, inner_peaks: dict[Any, Tensor] | None) -> None:
        floats = [leaf for _, leaf in checked_leaves(output) if isinstance(leaf, Tensor) and can_be_non_finite(leaf)]
        if inner_peaks is not None:
            _returns_floats[module] = bool(floats)
            for (name, _), peak in () if floats else inner_peaks.items():
                self._keep_highest(name, peak)
        plan, self.saw_float16 = self.plan, self.saw_float16 or torch_compat.under_float16()
        for leaf in floats:
            if (own := peak_of(leaf, "Inf" in plan.bad_input)) is not None:
                self._keep_highest(_name_of(module), own)
                if plan.replayed_calls is not None and _is_bad(float(own), plan.minus_inf_is_bad):
                    self.bad_values.append(leaf)
        if self._depth:  # DistributedDataParallel must finish its forward pass.
            return
        self._calls += 1
        if (plan.bad_input or plan.reads_early) and not self.network_failed and self._read(is_last=False):
            self.input_was_finite = not any(non_finite_kinds(leaf) for _, leaf in leaves(given))
        ends_step = plan.ends_step and not (plan.may_train and torch.is_grad_enabled())
        if (self.network_failed and ends_step) or self.bad_values or self._calls == plan.replayed_calls:
            raise EndStep

    def _keep_highest(self, name: str, peak: Tensor) -> None:
        before = self._peaks.get((name, peak.device))
        self._peaks[name, peak.device] = peak if before is None else torch.maximum(before, peak)

    def _take_in_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for name, peak in waiting:
            if peak.is_floating_point() and not peak.is_meta:
                self._keep_highest(name, peak.detach())

    def _write(self, write: Callable[..., Any], writer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.plan.replayed_calls is None and not self.is_bad():
            return write(writer, *args, **kwargs)
        return args[0] if args else kwargs.get("img", kwargs.get("data"))  # Both writers return what they are given.

    def observe(self, output: Any) -> None:
        """Check an output of the step too."""
        for path, leaf in checked_leaves(output):
            name = spell(path, "" if path and isinstance(path[0], str) else "the output")
            if isinstance(leaf, Tensor):
                if self._seen.get(id(leaf), lambda: None)() is leaf:
                    continue
                self._seen[id(leaf)] = ref(leaf)
            is_strict = "Inf" in self.plan.bad_input or "loss" in name.lower() or getattr(leaf, "ndim", 0) < 2
            if can_be_non_finite(leaf) and (peak := peak_of(leaf, is_strict)) is not None:
                self._outputs.append((name, peak))
                if self.plan.replayed_calls is not None and not math.isfinite(peak):
                    self.bad_values.append(leaf)

    def take_over(self, inner: PredictionCheck) -> None:
        """Count the failure that a nested check has found as a network's."""
        self._bad_networks.update({**inner._bad_networks, **inner._bad_outputs})
        self.network_failed, self.input_was_finite = True, not inner.plan.bad_input

    def is_bad(self) -> bool:
        """Whether anything so far was bad. This reads from the device, if anything is new."""
        return self._read(is_last=True) or bool(self._bad_outputs)

    def _read(self, is_last: bool) -> bool:
        """Read the peaks and return `network_failed`. One window may be all -Inf, so -Inf counts only if `is_last`."""
        self._take_in_waiting()
        probe, outputs, self._outputs = Probe(), self._outputs, []
        queued = [(self._bad_outputs, name, probe.copy(peak)) for name, peak in outputs]
        queued += [(self._bad_networks, name, probe.copy(peak)) for (name, _), peak in self._peaks.items()]
        probe.read()
        for bad, name, numbers in queued:
            (value,) = numbers.values
            if _is_bad(value, is_last) and len(bad) < _MOST_NAMED:
                self._saw_minus_inf |= value == -math.inf
                bad.setdefault(name, str(non_finite_kinds(value)))
        if is_last:
            self._peaks.clear()
        self.network_failed = bool(self._bad_networks)
        return self.network_failed

    def symptoms(self) -> list[Symptom]:
        """Return the symptoms that `is_bad` has found."""
        names: dict[str, list[str]] = {}
        for name, kinds in (self._bad_outputs or self._bad_networks).items():
            names.setdefault(kinds, []).append(name)
        return [Symptom(Kind.OUTPUT, tuple(places), kinds) for kinds, places in names.items()]

    def replayable(self, again: ReplayableStep) -> ReplayableStep:
        """Wrap `again` in a replay that makes the same checks, ends where this step ended, and writes nothing."""
        plan = replace(
            self.plan,
            ends_step=False,
            minus_inf_is_bad=self._saw_minus_inf,
            replayed_calls=self._calls if self.network_failed else 0,
        )

        def run(batch: Any) -> list[Any]:
            check = PredictionCheck(plan)
            with check.watching():
                check.observe(again.run(batch))
                check.observe(again.peek())
            return check.bad_values

        return ReplayableStep(run, is_whole=again.is_whole)


def _is_bad(peak: float, minus_inf_is_bad: bool) -> bool:
    return not math.isfinite(peak) and (minus_inf_is_bad or peak != -math.inf)


def _name_of(network: nn.Module) -> str:
    if isinstance(network, torch.ScriptMethod):
        return "the output of a scripted network"
    return f"the output of {torch_compat.class_name(network)}"


def parameterless(networks: Iterable[nn.Module]) -> tuple[nn.Module, ...]:
    """Return the networks without parameters, which are checked only if a `CheckPlan` names them."""
    return tuple(network for network in networks if next(network.parameters(), None) is None)
