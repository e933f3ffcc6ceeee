"""The models of one program. Each has a run of its own, as the folds of a cross-validation need."""

from __future__ import annotations

import gc
import math
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from monai_nanguard import torch_compat
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.stopping import forget_identity
from monai_nanguard.guard.training_run import TrainingRun
from monai_nanguard.incidents.process import when_dropped
from monai_nanguard.loops.first_use import note_guarded
from monai_nanguard.loops.registry import Registry
from monai_nanguard.state.discovery import DiscoveredObjects

_ANCHOR = "_guarded_run"


class Model:
    """One model's `TrainingRun` and progress. The optimizer keeps this object alive until the program drops the model.

    Attributes:
        stepped: The optimizers that the current iteration has called. A call of another optimizer continues it.
        hides_forward: Whether its forward pass is inside compiled code, so that a step must begin before it.
        has_trained: Whether a step has reached its optimizer.
        was_reloaded: Whether the program has written to its weights since the last update.
        batches: How many of a loader's batches it has trained on.
        last_batch: The number of the latest batch that the model has trained on.
        good_losses: The losses of its last good step, for each part of an iteration.
        began_at: The registry's clock when it was made.
        stepped_at: That clock at the start of its latest step. It is infinite before the first.
        late_optimizer: The latest optimizer of bare tensors that was made while it trained.
    """

    def __init__(self, guard: GuardState, registry: Registry) -> None:
        self.found = found = DiscoveredObjects(nearby=registry.untrained_modules)
        self.began_at, self.stepped_at = registry.clock, math.inf
        self.late_optimizer: Optimizer | None = None
        self.good_losses: dict[int, list[Tensor]] = {}
        self.run = TrainingRun(guard, lambda: found, is_plain_loop=True)
        self.counters = guard.counters
        self.iteration = self.batches = self.last_batch = 0
        self.stepped: list[Optimizer] = []
        self.hides_forward = self.has_trained = self.was_reloaded = False
        self._weights: list[tuple[Tensor, object, int]] = []
        when_dropped(self, self.run.recorder.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty tuple, since an optimizer may pickle all its attributes, including this object."""
        return tuple, ()

    def release(self) -> None:
        """Let go of the networks, the optimizers and the snapshots. A later step of this model finds them again."""
        self.run.release()
        self.found.networks, self.found.optimizers = [], []
        self.stepped, self._weights, self.late_optimizer = [], [], None

    def note_weights(self) -> None:
        """Note the weights' device, dtype and version, to detect a move or load. Once trained, one weight is enough."""
        weights = self.run.context.model.all_weights if self.run.context else []
        weights = weights[-1:] if self.has_trained else weights
        self._weights = [(w, (w.device, w.dtype), torch_compat.version_of(w)) for w in weights]

    def _was_moved(self) -> bool:
        return any((weight.device, weight.dtype) != place for weight, place, _ in self._weights)

    def _was_written(self) -> bool:
        return any(torch_compat.version_of(weight) != version for weight, _, version in self._weights)

    def needs_new_start(self) -> bool:
        """Whether the weights were moved, or loaded before any training. No rollback may undo such a change."""
        return self._was_moved() or (not self.has_trained and self._was_written())

    def catch_up(self) -> None:
        """Before a step, take note of what the program has done to the weights."""
        self.was_reloaded |= self._was_written()
        if (context := self.run.context) and self.needs_new_start():
            parts, context.is_outdated = context.model.parts, True
            self.found.networks, self.found.optimizers = list(parts.networks), list(parts.optimizers)


class Models:
    """The models of one program. A model that has an optimizer is held only by weak references.

    Attributes:
        without_optimizer: The newest model until it meets its optimizer. New networks join it.
    """

    def __init__(self, guard: GuardState, registry: Registry) -> None:
        self._guard, self._registry = guard, registry
        self._active: weakref.WeakSet[Model] = weakref.WeakSet()
        self._by_network: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Model]] = weakref.WeakKeyDictionary()
        self._all: weakref.WeakSet[Model] = weakref.WeakSet()
        self._latest: weakref.ref[Model] | None = None
        self.without_optimizer: Model | None = None

    @property
    def latest(self) -> Model | None:
        return self._latest() if self._latest else None

    def of(self, network: nn.Module) -> Model | None:
        model = self._by_network.get(network, lambda: None)()
        return model if model in self._all else None

    def of_optimizer(self, optimizer: Optimizer) -> Model | None:
        model = vars(optimizer).get(_ANCHOR)
        return model if isinstance(model, Model) and model in self._all else None

    def new(self) -> Model:
        """Make a new `Model`. Earlier models are released first, so that a dropped network can leave the device."""
        for alone in [model for model in self._active if model.run.context is None or model.run.is_alone]:
            alone.release()
            self._active.remove(alone)
        if self._active:  # Ranks must keep the same snapshots, and the others may not have this new model.
            gc.collect()
        model = self.without_optimizer = Model(self._guard, self._registry)
        self._all.add(model)
        note_guarded()
        return model

    def turn_to(self, model: Model) -> None:
        """Make `model` the latest, and give the guard its counters unless the program has just loaded counters."""
        self._active.add(model)
        if self.latest is not model:
            self._latest = weakref.ref(model)
            if not self._guard.resumed:
                self._guard.counters = model.counters

    def add_network(self, model: Model, network: nn.Module) -> None:
        self._by_network[network] = weakref.ref(model)

    def add_optimizer(self, model: Model, optimizer: Optimizer) -> None:
        vars(optimizer)[_ANCHOR] = model
        if self.without_optimizer is model:
            self.without_optimizer = None

    def drop(self, model: Model, is_done: bool = False) -> None:
        """Close a model's run, so that its next step starts a new run. With `is_done`, its identity is dropped too."""
        if is_done and model.run.context:
            forget_identity(model.run.context.model)
        for optimizer in model.run.context.model.parts.optimizers if model.run.context else ():
            vars(optimizer).pop(_ANCHOR, None)
        self._all.discard(model)
        self._active.discard(model)
        self._latest = self.without_optimizer = None
        model.run.close()
        model.release()

    def close(self) -> None:
        for model in list(self._all):
            self.drop(model)
