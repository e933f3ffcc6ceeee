"""Finds, for a module that a loop calls, the whole network that it is part of and the optimizers that train it."""

from __future__ import annotations

import gc
import time
import weakref
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from monai_nanguard.explain.start_state import parameters_of
from monai_nanguard.guard.model_state import outermost
from monai_nanguard.guard.options import hookable

_SEARCH_SECONDS, _SEARCH_SHARE = 5.0, 0.01  # A loop may make a new module in every step.


@dataclass
class Network:
    """What is known of a module with weights or buffers.

    Attributes:
        root: The outermost module that holds it.
        is_trained: Whether an optimizer has some of its weights.
        was_searched: Whether the process has been searched for both.
    """

    root: weakref.ref[nn.Module]
    has_buffers: bool
    is_trained: bool = False
    was_searched: bool = False


class Networks:
    """Holds no module and no optimizer alive."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[nn.Module, Network | None] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._accelerate: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        self._started, self._spent = time.monotonic(), 0.0

    def of(self, module: nn.Module) -> Network | None:
        """`None` for a module that holds no state, as most losses do."""
        if type(module).__hash__ is None:
            return None
        if module not in self._known:
            has_buffers = next(module.buffers(), None) is not None
            has_state = has_buffers or next(module.parameters(), None) is not None
            is_network = has_state or isinstance(module, torch.jit.ScriptModule)
            self._known[module] = Network(weakref.ref(module), has_buffers) if is_network else None
        network = self._known[module]
        if network and network.root() is None:  # It has been taken out of its network.
            del self._known[module]
            return self.of(module)
        if network and not network.was_searched and torch.is_grad_enabled():
            network.was_searched = True
            if weights := {id(weight) for weight in module.parameters() if weight.requires_grad}:
                self._search(weights, module)
        return self._known[module]

    def trained_by(self, optimizer: Optimizer) -> list[nn.Module]:
        """The networks whose weights it has."""
        self._optimizers.add(optimizer)
        return self._search(set(map(id, parameters_of(optimizer))))

    def optimizers_of(self, network: nn.Module) -> list[Optimizer]:
        """Of two that share a weight only one is given. If it is the wrong one, the other takes over at its step."""
        free, found = set(map(id, network.parameters())), []
        for optimizer in self._optimizers:
            if not free.isdisjoint(own := set(map(id, parameters_of(optimizer)))):
                found.append(optimizer)
                free -= own
        return found

    def ends_window(self, optimizers: list[Optimizer]) -> bool | None:
        """Whether the latest step ended their accumulation window, if Accelerate knows."""
        states = (self._accelerate.get(optimizer) for optimizer in optimizers)
        return next((bool(state.sync_gradients) for state in states if state and state.num_steps > 1), None)

    def only_optimizer(self) -> Optimizer | None:
        """The process's optimizer, if it has exactly one."""
        self._search(set())
        return next(iter(self._optimizers)) if len(self._optimizers) == 1 else None

    def _search(self, weights: set[int], inside: nn.Module | None = None) -> list[nn.Module]:
        start = time.monotonic()
        has_time = self._spent <= _SEARCH_SECONDS + _SEARCH_SHARE * (start - self._started)
        alive: list[Any] = gc.get_objects() if has_time else []
        alive += self._known  # After `gc.freeze()` the collector lists none of the older objects.
        kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, nn.Module | Optimizer)}
        alive = list({id(value): value for value in alive if type(value) in kinds}.values())
        optimizers = (value for value in alive if isinstance(value, Optimizer) and "param_groups" in vars(value))
        self._optimizers.update(optimizer for optimizer in optimizers if hookable(optimizer) is optimizer)
        for wrapper in (value for value in alive if "gradient_state" in vars(value)):
            if (inner := hookable(wrapper)) is not None:
                self._accelerate[inner] = vars(wrapper)["gradient_state"]
        modules = [value for value in alive if isinstance(value, nn.Module) and _is_built(value)]
        holders = [m for m in modules if not weights.isdisjoint(map(id, m.parameters()))] if weights else []
        roots = outermost([m for m in holders if inside is None or any(part is inside for part in m.modules())])
        roots = roots if inside is None else roots[:1]
        optimized = set(map(id, chain.from_iterable(map(parameters_of, self._optimizers))))
        for root in roots:
            is_trained = not optimized.isdisjoint(map(id, root.parameters()))
            has_buffers = next(root.buffers(), None) is not None
            for part in root.modules():
                if type(part).__hash__ is not None and (part is root or next(part.parameters(), None) is not None):
                    self._known[part] = Network(weakref.ref(root), has_buffers, is_trained, was_searched=True)
        self._spent += time.monotonic() - start if has_time else 0
        return roots


def _is_built(module: nn.Module) -> bool:
    try:
        next(module.parameters(), None)
    except Exception:  # Its constructor is still running, or it only poses as a module.
        return False
    return type(module).__hash__ is not None
