"""The objects that all steps of a run share, and the ways to undo what a step has done to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from monai_nanguard.batches.batch import Batch
from monai_nanguard.batches.traits import Traits
from monai_nanguard.options import Options
from monai_nanguard.ranks import ddp
from monai_nanguard.ranks.votes import Ranks
from monai_nanguard.state.copies import NetworkCopies
from monai_nanguard.state.discovery import DiscoveredObjects
from monai_nanguard.state.step_start import StepStart
from monai_nanguard.state.training_state import TrainingState, gradients_of
from monai_nanguard.step import amp, checks
from monai_nanguard.step.accumulation import Accumulation
from monai_nanguard.step.checks import BatchCheck
from monai_nanguard.step.fault import Fault
from monai_nanguard.step.result import StepResult, Update
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import non_finite
from monai_nanguard.tensors.nests import map_leaves


class StepContext:
    """What lasts from one `Step` to the next, for as long as a run works with the same networks.

    Args:
        search: Finds the networks, optimizers and scalers that the step uses.

    Attributes:
        start: The state in which the current step began.
        window_start: The state in which the open accumulation window began.
        has_opened_window: Whether the last step opened an accumulation window, so that `start` is the window's start.
        is_outdated: Whether the step has turned to other networks, so that the next step needs a new `StepContext`.
    """

    def __init__(self, options: Options, search: Callable[[], DiscoveredObjects], is_training: bool) -> None:
        self.options, self._search = options, search
        self.found = search()
        self.model = TrainingState(options, self.found, is_training)
        parts, names = self.model.parts, self.found.names
        parts.wrappers = ddp.wrappers_of(parts.networks)
        trained_together = parts.wrappers if is_training else []
        self.ranks = Ranks(trained_together[0].process_group if trained_together else None, parts.devices)
        self.passes = ddp.Passes(trained_together)
        self.accumulation = Accumulation(parts, clears_by_hand="grad" in names and "zero_grad" not in names)
        self.batches = BatchCheck(parts, options.name_key)
        self.copies = NetworkCopies(self.model, self.found.nearby, options.also_restore)
        self.overflowed = amp.OverflowedGradients()
        self.start, self.window_start = StepStart(parts), StepStart(parts)
        self.is_outdated = self.has_opened_window = False
        self._searches_left = 3  # A step may make optimizers of its own all the time, as for adversarial noise.

    def add_network(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Guard a network that the open step is about to call for the first time."""
        parts = self.model.parts
        for optimizer in optimizers:
            if optimizer not in parts.optimizers:
                self.model.add_optimizer(optimizer, parts.optimizers)
        self.model.add_network(network)
        self.start.save_new_parts()
        wrappers = ddp.wrappers_of([network]) if next(network.parameters(), None) is not None else []
        parts.wrappers += [wrapper for wrapper in wrappers if wrapper not in parts.wrappers]
        if parts.wrappers and self.ranks.size == 1:
            self.ranks = Ranks(parts.wrappers[0].process_group, parts.devices)

    def adopt(self, optimizer: Optimizer, busy: Sequence[Optimizer]) -> bool:
        """Guard a new optimizer that trains a guarded network or that a new search finds. Returns whether guarded."""
        if optimizer in self.model.parts.optimizers:
            return True
        if not self.model.is_stepped_by(optimizer):
            if self.options.optimizers or not self._searches_left:
                return False
            self._searches_left -= 1
            if optimizer not in self._search().optimizers:
                return False
            self.is_outdated = True
        self.model.add_optimizer(optimizer, busy)
        return True

    def rewind_buffers(self, waiting_steps: int, keep_scale: bool = False) -> None:
        """Restore buffers and loss scales from the step's start, or from the window's start if `waiting_steps`."""
        (self.window_start if waiting_steps else self.start).restore(scalers=not keep_scale)

    @torch.no_grad()
    def clear_gradients(self, keep_tensors: bool = False) -> None:
        # A CUDA graph keeps the gradients' addresses, and DDP expects those that it saw under `no_sync`.
        unused_ones = any(wrapper.find_unused_parameters for wrapper in self.model.parts.wrappers)
        in_place = keep_tensors or self.accumulation.reuses_gradients or (unused_ones and self.accumulation.is_open)
        for parameter in self.model.with_gradients() if self.model.is_training or self.model.parts.optimizers else ():
            if in_place and parameter.grad is not None:
                parameter.grad.zero_()
            else:
                parameter.grad = None

    def describe_fault(
        self, symptoms: Sequence[Symptom], traits: Traits, updates: Sequence[Update], **more: Any
    ) -> Fault:
        """Collect the facts of a bad or repaired step. Call this after a bad step has been undone."""
        model, batches = self.model, self.batches
        check = checks.check_now(model)
        bad_weights, moments, has_nan_rate = check.bad_weights(), tuple(check.bad_moments()), checks.has_nan_rate(model)
        buffers = tuple(
            name for symptom in check.symptoms() if symptom.kind is not Kind.WEIGHTS for name in symptom.names
        )
        statistics = (model.name_of_slot(slot) for slot in model.checked_buffers() if model.is_statistic(slot))
        return Fault(
            symptoms=tuple(symptoms),
            traits=traits,
            bad_fields=batches.bad_fields(traits),
            harmless=frozenset(batches.harmless),
            usual_peaks=dict(batches.usual_peaks),
            bad_weights=tuple(map(model.name_of, bad_weights)),
            bad_buffers=buffers,
            has_bad_statistics=not set(buffers).isdisjoint(statistics),
            bad_moments=moments,
            has_nan_rate=has_nan_rate,
            bad_at_start=tuple(model.bad_at_start),
            trains=model.is_training,
            began_finite=bool(bad_weights) and all(id(weight) in model.finite_at_start for weight in bad_weights),
            ruinous_update=checks.ruinous_update(model, updates, bad_weights, bool(buffers or moments or has_nan_rate)),
            learning_rates=tuple(model.learning_rates()),
            loss_scale=min((scaler.get_scale() for scaler in model.parts.scalers), default=None),
            **more,
        )

    def result_without_device(self, batch: Any, iteration: int, epoch: int, error: str) -> StepResult:
        """Return the result of a step in which the device was lost, from data on the host alone."""
        on_host = map_leaves(batch, lambda _, leaf: leaf if getattr(leaf, "is_cpu", True) else None)
        traits = replace(self.batches.measure(on_host), batch=Batch(batch, self.options.name_key))
        fault = Fault((Symptom(Kind.EXCEPTION, detail=error),), traits, self.batches.bad_fields(traits))
        return StepResult(iteration, epoch, batch, self.start, is_bad=True, fault=fault)

    def rewind_if_buffers_are_bad(self) -> None:
        """Restore all buffers if any is not finite. Gradients stay, since a scaler may have yet to see an overflow."""
        if non_finite(self.model.checked_buffers().values()):
            self.start.restore(scalers=False)

    def restore_bad_buffers(self) -> None:
        """Put back only the buffers that are not finite, such as a memory bank that got a bad step's output."""
        buffers = self.model.checked_buffers()
        bad = set(map(id, non_finite(buffers.values())))
        self.start.restore_buffers(slot for slot, buffer in buffers.items() if id(buffer) in bad)

    def restore_after_error(self) -> None:
        """Clean up non-finite buffers and gradients after an exception, since its handlers may save a checkpoint."""
        if non_finite(self.model.checked_buffers().values()):
            self.start.restore()
        if self.model.is_training and non_finite(gradients_of(self.model.weights)):
            self.clear_gradients()
        amp.forget_step(self.model.parts)

    def close(self) -> None:
        self.accumulation.release()
