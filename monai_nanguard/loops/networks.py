"""Finds, for a module that a loop calls, the whole network that it is part of and the optimizers that train it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monai_nanguard.cures.gradients import graph_of
from monai_nanguard.loops.registry import Registry
from monai_nanguard.torch_compat import parameters_of


@dataclass
class Network:
    """What is known of a module with weights or buffers.

    Attributes:
        root: The outermost module that holds it.
        is_trained: Whether an optimizer, or the loop by hand, updates some of its weights.
        was_searched: Whether `root` and `is_trained` were looked up, which waits for a call with gradients.
    """

    root: weakref.ref[nn.Module]
    has_buffers: bool
    is_trained: bool = False
    was_searched: bool = False


class Networks:
    """Finds and caches the `Network` of each module. Keeps no module and no optimizer alive."""

    def __init__(self) -> None:
        self.registry = Registry()
        self._known: weakref.WeakKeyDictionary[nn.Module, Network | None] = weakref.WeakKeyDictionary()

    def of(self, module: nn.Module) -> Network | None:
        """Return a module's `Network`, or `None` for a module without weights or buffers, such as most losses."""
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
            if any(weight.requires_grad for weight in module.parameters()):
                self.registry.meet(module)
                self._known[module] = self._note(self._root_of(module))
        return self._known[module]

    def _root_of(self, module: nn.Module) -> nn.Module:
        registry = self.registry
        roots = registry.outermost(module)
        if roots == [module] and type(module) is nn.Sequential and registry.made_at(module) > registry.settled:
            # A slice, as in `encoder[:4](image)`, is a new module in each step. Its layers have a lasting home.
            weights = set(map(id, module.parameters()))
            homes = (home for layer in module if _has_weights(layer) for home in registry.outermost(layer))
            roots = [home for home in homes if weights <= set(map(id, home.parameters()))] or roots
        return max(roots, key=lambda root: (sum(1 for _ in root.parameters()), -registry.made_at(root)))

    def _note(self, root: nn.Module, is_trained: bool = False) -> Network:
        is_trained = is_trained or bool(self.optimizers_of(root))
        network = Network(weakref.ref(root), next(root.buffers(), None) is not None, is_trained, was_searched=True)
        for part in root.modules():
            if type(part).__hash__ is not None and (part is root or _has_weights(part)):
                self._known[part] = network
        return network

    def holding(self, weights: Iterable[Tensor]) -> list[nn.Module]:
        """The networks that hold these weights."""
        weights = list(weights)
        self.registry.meet_weights(weight for weight in weights if isinstance(weight, nn.Parameter))
        modules = dict.fromkeys(module for w in weights if (module := self.registry.module_of(w)) is not None)
        roots: list[nn.Module] = []
        covered: set[int] = set()
        for module in (module for module in modules if id(module) not in covered):
            roots.append(self._root_of(module))
            covered.update(map(id, roots[-1].modules()))
        return roots

    def trained_by(self, optimizer: Optimizer) -> list[nn.Module]:
        self.registry.meet(optimizer)
        return self.note_trained(self.holding(parameters_of(optimizer)))

    def note_trained(self, networks: list[nn.Module]) -> list[nn.Module]:
        for network in networks:
            self._note(network, is_trained=True)
        return networks

    def optimizers_of(self, network: nn.Module) -> list[Optimizer]:
        """Return a network's optimizers. If two share a weight, the newer is given; the older can take over later."""
        return self.registry.optimizers_of(network.parameters())

    def behind(self, loss: Any) -> tuple[Optimizer | None, list[Tensor]]:
        """Return the optimizer that will use a loss's gradients. If there is none, list the loss's leaf tensors too."""
        weights: list[Tensor] = []
        self.registry.meet_weights(())
        for weight in _leaves_of(loss):
            if found := self.registry.optimizers_of([weight]):
                return found[0], []
            weights.append(weight)
        self.registry.meet_weights(weights)
        return next(iter(self.registry.optimizers_of(weights)), None), weights

    def ends_window(self, optimizers: list[Optimizer]) -> bool | None:
        """Whether the latest step ended the optimizers' accumulation window, or `None` unless Accelerate knows."""
        states = map(self.registry.accelerate_state, optimizers)
        return next((bool(state.sync_gradients) for state in states if state and state.num_steps > 1), None)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _leaves_of(loss: Any) -> Iterator[Tensor]:
    """The tensors that a backward pass gives gradients to, the nearest first."""
    leaves = (getattr(node, "variable", None) for node in graph_of(loss))
    return (leaf for leaf in leaves if isinstance(leaf, Tensor))
