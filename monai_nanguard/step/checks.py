"""The four checks of a step: of its batch, its gradients, its outputs and the state that it leaves."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Field
from monai_nanguard.batches.traits import Traits, measure
from monai_nanguard.state.step_start import Parts, StepStart
from monai_nanguard.state.training_state import TrainingState, state_of
from monai_nanguard.step.fault import RuinousUpdate
from monai_nanguard.step.result import Update
from monai_nanguard.step.screen import Screen, Spoil
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import (
    HALF,
    LARGEST_NORM,
    MOST_LEAVES,
    Numbers,
    Probe,
    confirmed,
    is_finite_on_host,
    non_finite,
    non_finite_kinds,
)
from monai_nanguard.tensors.memory import bare, can_be_non_finite
from monai_nanguard.tensors.nests import Path, checked_leaves, spell, tensor_leaves
from monai_nanguard.tensors.values import finite_range
from monai_nanguard.torch_compat import parameters_of


class BatchCheck:
    """Knows what is usual in a run's batches.

    Attributes:
        harmless: The keys that held NaN or Inf in a good step, as labels that use it for "ignore" do.
        usual_peaks: For each key, the largest magnitude that it reached in a good step.
    """

    def __init__(self, parts: Parts, name_key: Any) -> None:
        self._parts, self._name_key = parts, name_key
        self.harmless: set[str] = set()
        self.usual_peaks: dict[str, float] = {}
        self._first_screen: Screen | None = None

    def measure(self, batch: Any) -> Traits:
        return measure(batch, self._name_key)

    def note_good_batch(self, traits: Traits) -> None:
        self.harmless.update(field.key for field in traits.non_finite)
        for key, peak in traits.peaks.items():
            self.usual_peaks[key] = max(peak, self.usual_peaks.get(key, 0.0))

    def bad_fields(self, traits: Traits) -> tuple[Field, ...]:
        """The batch's non-finite tensors, except targets and the like that hold NaN in good steps too."""
        return tuple(field for field in traits.non_finite if field.role == "input" or field.key not in self.harmless)

    def screen(self, batch: Any, spoil: Spoil | None, is_unedited: bool) -> Screen | None:
        """A context for the step, in which a NaN of this batch reaches no kernel that asserts and ends no script.

        A batch on the host is checked there. One on the device costs a read, and is checked only if the run's first
        step called such a kernel.
        """
        is_on_cpu = bool(self._parts.devices) and not self._parts.is_on_device  # With none, no network is known yet.
        if is_on_cpu and not is_unedited:  # A kernel only raises there, which ends no more than the step.
            return None
        tensors = islice(tensor_leaves(batch), MOST_LEAVES)
        on_device = {id(leaf): leaf for leaf in tensors if not leaf.is_cpu and can_be_non_finite(leaf)}
        is_suspect = not is_finite_on_host(batch)
        if on_device and self._first_screen is None and not self._is_compiled():
            self._first_screen = Screen(is_suspect or bool(non_finite(on_device.values())), spoil)
            return self._first_screen
        if on_device and (self._first_screen is None or self._first_screen.saw_kernel):
            is_suspect = is_suspect or bool(non_finite(on_device.values()))
        fields = self.bad_fields(self.measure(batch)) if is_suspect else ()
        if fields and (torch_compat.has_compiled() or self._is_compiled()):
            # A screened step runs uncompiled. A program that handles its NaN must not pay that in every step.
            fields = () if is_on_cpu else tuple(field for field in fields if field.key not in self.harmless)
        return Screen(True, spoil) if fields else None

    def _is_compiled(self) -> bool:
        """Whether any network is compiled. A `TorchFunctionMode` would make compiled code compile twice."""
        return any(torch_compat.is_compiled(module) for network in self._parts.networks for module in network.modules())


class Gradients:
    """The gradients that some parameters have now. Their norm is known once the probe has been read."""

    def __init__(self, parameters: Iterable[Tensor], probe: Probe) -> None:
        self._parameters = list(parameters)
        self._gradients: list[Any] = [parameter.grad for parameter in self._parameters]
        if type(None) in map(type, self._gradients):
            self._parameters = [parameter for parameter in self._parameters if parameter.grad is not None]
            self._gradients = [gradient for gradient in self._gradients if gradient is not None]
        self._norms = probe.norms(self._gradients)
        self._scale = 1.0

    def norm(self) -> float:
        return self._norms.norm() / self._scale

    def live(self) -> tuple[int, list[Tensor]]:
        """Return how many trained parameters have a gradient, and the parameters whose gradient is not 0."""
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


_MOST_NAMED = 16


class OutputCheck:
    """Checks the outputs of one step as they appear, with the reads that the guard makes anyway.

    Args:
        every_loss: Whether a second loss beside `loss`, such as `d_loss`, must be finite too.

    Attributes:
        loss: The loss, if an output looked like one.
        other_bad_losses: The names of second losses that were non-finite and did not have to be finite.
    """

    def __init__(self, probe: Probe, every_loss: bool) -> None:
        self._probe, self._every_loss = probe, every_loss
        self._pending: list[tuple[Path, Any, Numbers | None, bool]] = []
        self._seen: dict[int, weakref.ref[Tensor]] = {}
        self._bad: dict[str, str] = {}
        self._loss_rank = 0
        self.loss: float | None = None
        self.other_bad_losses: list[str] = []

    def observe(self, output: Any) -> None:
        if output is None:
            return
        for path, leaf in checked_leaves(output):
            self._queue(path, leaf, counts=True)
        if not isinstance(output, float | Tensor):
            for path, leaf in checked_leaves(output, every_loss=True):
                if path and path[0] not in ("loss", "pred") and isinstance(path[0], str) and "loss" in path[0].lower():
                    self._queue(path, leaf, counts=self._every_loss)

    def _queue(self, path: Path, leaf: Any, counts: bool) -> None:
        if not isinstance(leaf, Tensor):
            self._pending.append((path, leaf, None, counts))
        elif (
            (leaf.is_floating_point() or leaf.is_complex())
            and not leaf.is_meta
            and self._seen.get(id(leaf), lambda: None)() is not leaf
        ):
            # Only a weak reference, since postprocessing may free a prediction to make room for its own.
            self._seen[id(leaf)] = weakref.ref(leaf)
            is_kept = leaf.is_cpu or leaf.numel() == 1
            self._pending.append((path, leaf if is_kept else self._seen[id(leaf)], self._probe.total(leaf), counts))

    def settle(self) -> None:
        """Judge what was observed, once the probe has been read."""
        pending, self._pending = self._pending, []
        for path, leaf, total, counts in pending:
            if kinds := _kinds(leaf() if isinstance(leaf, weakref.ref) else leaf, total):
                name = spell(path, "" if path and isinstance(path[0], str) else "the output")
                if not counts:
                    self.other_bad_losses += [] if name in self._bad else [name]
                elif len(self._bad) < _MOST_NAMED:
                    self._bad.setdefault(name, kinds)
            self._note_loss(path, leaf, total)

    def symptoms(self) -> list[Symptom]:
        names: dict[str, list[str]] = {}
        for name, kinds in self._bad.items():
            names.setdefault(kinds, []).append(name)
        return [Symptom(Kind.OUTPUT, tuple(places), kinds) for kinds, places in names.items()]

    def _note_loss(self, path: Path, leaf: Any, total: Numbers | None) -> None:
        is_scalar = isinstance(leaf, float | np.floating) or (isinstance(leaf, Tensor) and leaf.numel() == 1)
        is_named = any("loss" in str(key).lower() for key in path)
        rank = 3 if path == ("loss",) else 2 if is_named else 0 if "pred" in path else 1
        if is_scalar and rank > self._loss_rank:
            self._loss_rank, self.loss = rank, total.values[0] if total else float(leaf)


def _kinds(leaf: Any, total: Numbers | None) -> str | None:
    """Name the non-finite values that a leaf held when summed, or `None`. The leaf may have changed since."""
    if total is None:
        return non_finite_kinds(leaf if isinstance(leaf, float) else np.asarray(leaf))
    if not total.suspects():
        return None
    if leaf is not None:
        if kinds := non_finite_kinds(leaf):
            return kinds
        largest = max(map(abs, finite_range(bare(leaf, stored_only=True)) or (0.0,)))
        if largest * leaf.numel() > torch.finfo(torch.float32).max / 4:  # The sum merely overflowed.
            return None
    return non_finite_kinds(total.values[0])


class StateCheck:
    """Queues the checks of a model's state on a probe. The methods give the results once it has been read."""

    def __init__(self, model: TrainingState, probe: Probe, *, weights: bool, moments: bool) -> None:
        self._model = model
        self._weights = model.weights if weights else []
        self._buffers = model.checked_buffers()
        self._moments = list(model.moments()) if moments else []
        self.weight_norms = probe.norms(self._weights)
        self.buffer_norms = probe.norms(list(self._buffers.values()))
        self._moment_norms = probe.norms([moment for *_, moment in self._moments])
        slots = model.parts.slots
        self._variances = {slot: b for slot, b in self._buffers.items() if slots[slot][1] == "running_var"}
        self._lowest_variances = _lowest(list(self._variances.values()), probe)

    def weight_norm(self) -> float | None:
        return self.weight_norms.norm() if self._weights else None

    def variance_norms(self) -> dict[str, float]:
        """Return each running variance's norm by name, or its largest value if the norm overflows."""
        norms = zip(self._buffers, self.buffer_norms.values, strict=True)
        return {
            self._model.name_of_slot(slot): norm if norm < math.inf else float(self._variances[slot].max())
            for slot, norm in norms
            if slot in self._variances
        }

    def bad_weights(self) -> list[Tensor]:
        return confirmed(self._weights, self.weight_norms)

    def bad_buffers(self) -> list[int]:
        """The slots of the buffers that hold NaN or Inf, and must not."""
        slots = list(self._buffers)
        suspects = (slots[index] for index in self.buffer_norms.suspects())
        return [slot for slot in suspects if not self._model.allows(slot) and non_finite_kinds(self._buffers[slot])]

    def symptoms(self, start: StepStart | None = None) -> list[Symptom]:
        """Return the symptoms of the buffers and weights. A buffer built since `start` with Inf counts as a mask."""
        model, names = self._model, []
        for slot in self.bad_buffers():
            buffer = self._buffers[slot]
            is_new = start and not model.is_statistic(slot) and start.is_new(slot, buffer)
            if is_new and non_finite_kinds(buffer) == "Inf":
                model.allow(slot)
            else:
                names.append(model.name_of_slot(slot))
        negative = []
        if any(value < 0 for lowest in self._lowest_variances for value in lowest.values):
            negative = [model.name_of_slot(slot) for slot, variance in self._variances.items() if (variance < 0).any()]
        weights = list(map(model.name_of, self.bad_weights()))
        found = ((Kind.BUFFERS, names), (Kind.NEGATIVE_VARIANCE, negative), (Kind.WEIGHTS, weights))
        return [Symptom(kind, tuple(names)) for kind, names in found if names]

    def bad_moments(self) -> dict[str, Tensor]:
        """The name of each non-finite tensor in an optimizer's state, and the parameter that it belongs to."""
        suspects = (self._moments[index] for index in self._moment_norms.suspects())
        return {
            f"{type(optimizer).__name__}'s {key} of {self._model.name_of(parameter)}": parameter
            for optimizer, parameter, key, moment in suspects
            if non_finite_kinds(moment)
        }


def _lowest(tensors: list[Tensor], probe: Probe) -> list[Numbers]:
    with suppress(RuntimeError):  # Nearly always they are vectors on one device.
        return [probe.copy(torch.cat(tensors).amin(0, keepdim=True))] if tensors else []
    return [probe.copy(tensor.min()) for tensor in tensors if tensor.numel()]


def check_now(model: TrainingState) -> StateCheck:
    """A check of all the state, read at once."""
    probe = Probe()
    check = StateCheck(model, probe, weights=True, moments=True)
    probe.read()
    return check


def is_usable(model: TrainingState) -> bool:
    check = check_now(model)
    return not (check.symptoms() or check.bad_moments() or has_nan_rate(model))


def has_nan_rate(model: TrainingState) -> bool:
    return any(map(math.isnan, model.learning_rates()))


def may_overflow_moments(model: TrainingState, grad_norm: float | None) -> bool:
    """Whether the square of a gradient can have overflowed in the state of a float16 weight."""
    is_large = grad_norm is not None and grad_norm**2 > torch.finfo(torch.float16).max
    return is_large and any(weight.dtype == torch.float16 for weight in model.weights)


@torch.no_grad()
def reset_moments(model: TrainingState, parameters: Sequence[Tensor]) -> None:
    """Let the optimizers start afresh on these parameters. Resetting one moment alone would make a huge update."""
    for optimizer in model.parts.optimizers:
        state = state_of(optimizer)
        for parameter in (parameter for parameter in parameters if parameter in state):
            if isinstance(optimizer, torch.optim.Adagrad):  # It builds its state only in its constructor.
                for value in state[parameter].values():
                    value.zero_()
            else:
                del state[parameter]


def ruinous_update(
    model: TrainingState, updates: Sequence[Update], bad_weights: Sequence[Tensor], has_bad_state: bool
) -> RuinousUpdate | None:
    """The update that can have made the weights non-finite in this step."""
    for update in updates:
        optimizer = update.optimizer
        own = {id(parameter) for parameter in parameters_of(optimizer)}
        weight = next((weight for weight in bad_weights if id(weight) in own), None)
        if weight is None or not update.outcome.changes_weights:
            continue
        groups = optimizer.param_groups
        rate = max((abs(float(group["lr"])) for group in groups if group.get("lr") is not None), default=0.0)
        found = RuinousUpdate(
            optimizer=type(optimizer).__name__,
            weight=model.name_of(weight),
            half_dtype=str(weight.dtype).removeprefix("torch.") if weight.dtype in HALF else None,
            reach=rate * max(update.grad_norm or 0.0, 1.0),
            zero_eps=any(group.get("eps") == 0 for group in groups),
            from_torch=type(optimizer).__module__.startswith(torch.optim.__name__),
        )
        # Finite gradients keep float32 moments finite, so bad ones were bad before.
        return None if has_bad_state and not (found.half_dtype or found.reach >= 1e30) else found
    return None
