"""The networks, optimizers and scalers under guard, and their tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_nanguard.guard.discovery import Found
from monai_nanguard.guard.options import Options, hookable
from monai_nanguard.guard.unsupported import refuse_unsupported
from monai_nanguard.logs import logger
from monai_nanguard.tensors.fused import non_finite
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.values import count_non_finite

Slot = tuple[Any, str]  # A module's table of buffers, and a key in it. A forward pass may put a new tensor there.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer) -> dict[Any, Any]:
    """An optimizer's moments. `ZeroRedundancyOptimizer` keeps its share of them in an inner one."""
    inner = vars(optimizer).get("optim")
    return (inner if isinstance(inner, Optimizer) else optimizer).state


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


class Parts:
    """What one run guards. Arguments that the user gave take the place of what was found.

    Attributes:
        trained: The networks that an optimizer changes. The others are frozen.
        weights: Their parameters and the optimizers', which are checked after every step.
        slots: Every network's buffers.
        spoiled: The names of frozen weights that held NaN at the start.
        is_lazy: Whether some tensors wait for the first forward pass.
    """

    def __init__(self, options: Options, found: Found, training: bool) -> None:
        self.training = training
        self.networks = _outermost(options.networks or found.networks)
        optimizers = [inner for given in options.optimizers if (inner := hookable(given))] or found.optimizers
        self.optimizers: list[Optimizer] = list(dict.fromkeys(optimizers)) if training else []
        self.scalers = [s for s in dict.fromkeys(options.scalers or found.scalers) if training and s.is_enabled()]
        self.generators, self.draws_data = found.generators, found.draws_data
        refuse_unsupported((*found.unsupported, *self.networks, *self.optimizers))
        self._by_design: set[int] = set()
        self._masks: set[int] = set()
        self.spoiled: list[str] = []
        self.slots: list[Slot] = []
        self._slot_names: list[str] = []
        self._index()
        self._inspect_start()

    def refresh(self) -> None:
        """Catch up with lazy modules and new parameter groups."""
        if self.is_lazy or self._optimized != self._count_optimized():
            self._index()

    def are_stepped_by(self, optimizer: Optimizer) -> bool:
        return any(id(parameter) in self._names for parameter in parameters_of(optimizer))

    def adopt(self, optimizer: Optimizer, busy: Sequence[Optimizer]) -> None:
        """Guard a new optimizer, in place of those that had its parameters and are not `busy` in this step."""
        own = {id(parameter) for parameter in parameters_of(optimizer)}
        kept = (old for old in self.optimizers if old in busy or own.isdisjoint(map(id, parameters_of(old))))
        self.optimizers = [*kept, optimizer]
        self._index()

    def _count_optimized(self) -> int:
        return sum(len(group["params"]) for optimizer in self.optimizers for group in optimizer.param_groups)

    def _index(self) -> None:
        self._optimized = self._count_optimized()
        optimized = {id(p): p for optimizer in self.optimizers for p in parameters_of(optimizer)}
        self._names: dict[int, str] = {}
        self.trained: list[nn.Module] = []
        self._frozen: list[Tensor] = []
        weights: dict[int, Tensor] = {}
        known = {(id(table), key) for table, key in self.slots}
        several = sum(next(network.parameters(), None) is not None for network in self.networks) > 1
        for network in self.networks:
            prefix = f"{type(network).__name__}: " if several else ""
            own = dict(network.named_parameters())
            self._names.update({id(parameter): prefix + name for name, parameter in own.items()})
            if any(id(p) in optimized if optimized else p.requires_grad for p in own.values()):
                self.trained.append(network)
                weights.update({id(parameter): parameter for parameter in own.values()})
            else:
                self._frozen += own.values()
            for path, module in network.named_modules():
                for key, _ in module._buffers.items():
                    if (id(module._buffers), key) not in known:
                        known.add((id(module._buffers), key))
                        self.slots.append((module._buffers, key))
                        self._slot_names.append(f"{prefix}{path}.{key}" if path else prefix + key)
        every = list({**weights, **optimized}.values())
        self.is_lazy = any(map(is_lazy, [*every, *(table[key] for table, key in self.slots)]))
        self.all_weights = [weight for weight in every if not is_lazy(weight)]
        self.weights = [w for w in self.all_weights if can_be_non_finite(w) and id(w) not in self._by_design]
        self.devices = list(dict.fromkeys(weight.device for weight in (*every, *self._frozen)))

    def _inspect_start(self) -> None:
        fixed = [weight for weight in self.weights if not weight.requires_grad]
        for weight in non_finite(weight for weight in (*self._frozen, *fixed) if not is_lazy(weight)):
            self._by_design.add(id(weight))
            if count_non_finite(weight)[0]:
                self.spoiled.append(self.name_of(weight))
        if self.spoiled and self.training:
            logger.warning(f"The frozen weight {self.spoiled[0]} holds NaN. Check the checkpoint that it came from.")
        self.weights = [weight for weight in self.weights if id(weight) not in self._by_design]
        buffers = self.checked_buffers()
        odd = {id(buffer) for buffer in non_finite(buffers.values())}
        for index, buffer in buffers.items():
            # Nobody designs non-finite running statistics: they come from a poisoned checkpoint.
            if id(buffer) in odd and not self.slots[index][1].startswith("running_"):
                self.allow(index)

    def buffers(self) -> list[Tensor | None]:
        """The tensor in each slot now. A scripted module's table has no `get`."""
        return [table[key] if key in table else None for table, key in self.slots]  # noqa: SIM401

    def checked_buffers(self) -> dict[int, Tensor]:
        """The buffers that must stay finite, by slot."""
        return {
            index: buffer
            for index, buffer in enumerate(self.buffers())
            if buffer is not None
            and index not in self._masks
            and not is_lazy(buffer)
            and can_be_non_finite(buffer)
            and not buffer.is_meta
        }

    def allow(self, slot: int) -> None:
        """Accept that a buffer is non-finite by design."""
        self._masks.add(slot)

    def name_of(self, weight: Tensor) -> str:
        return self._names.get(id(weight), f"a parameter of shape {tuple(weight.shape)}")

    def name_of_slot(self, slot: int) -> str:
        return self._slot_names[slot]

    def bad_buffers(self) -> list[str]:
        buffers = self.checked_buffers()
        bad = {id(buffer) for buffer in non_finite(buffers.values())}
        return [self._slot_names[index] for index, buffer in buffers.items() if id(buffer) in bad]

    def bad_optimizer_state(self) -> list[str]:
        """The names of non-finite moments and learning rates."""
        names, tensors = {}, []
        for optimizer in self.optimizers:
            for parameter, state in state_of(optimizer).items():
                for key, value in state.items() if isinstance(state, dict) else ():
                    if (
                        isinstance(value, Tensor)
                        and isinstance(parameter, Tensor)
                        and value.numel() == parameter.numel()
                    ):
                        tensors.append(value)
                        names[id(value)] = f"{type(optimizer).__name__}'s {key} of {self.name_of(parameter)}"
        rates = ["the learning rate"] * any(rate != rate for rate in self.learning_rates())
        return rates + [names[id(tensor)] for tensor in non_finite(tensors)]

    def learning_rates(self) -> list[float]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [float(group["lr"]) for group in groups if group.get("lr") is not None]

    def with_gradients(self) -> list[Tensor]:
        """Every parameter that a backward pass can reach."""
        return [*self.all_weights, *self._frozen]

    def clear_gradients(self) -> None:
        for parameter in self.with_gradients():
            if not is_lazy(parameter):
                parameter.grad = None


def _outermost(networks: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {id(module) for network in networks for module in network.modules() if module is not network}
    return [network for network in dict.fromkeys(networks) if id(network) not in inner]
