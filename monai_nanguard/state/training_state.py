"""The networks, optimizers and scalers under guard, their tensors by name, and when the program loads new weights."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_nanguard import torch_compat
from monai_nanguard.hooks import hookable
from monai_nanguard.logs import logger
from monai_nanguard.options import Options
from monai_nanguard.state.discovery import DiscoveredObjects
from monai_nanguard.state.step_start import Parts
from monai_nanguard.tensors.fused import Probe, non_finite
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.values import count_non_finite
from monai_nanguard.torch_compat import parameters_of
from monai_nanguard.unsupported import refuse_unsupported

_LARGEST_CODEBOOK = 1 << 22  # Every step copies it.


def state_of(optimizer: Optimizer) -> dict[Any, Any]:
    """Return an optimizer's state. `ZeroRedundancyOptimizer` keeps its share in an inner optimizer."""
    inner = vars(optimizer).get("optim")
    return (inner if isinstance(inner, Optimizer) else optimizer).state


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


class TrainingState:
    """What one run guards. Arguments that the user gave take the place of what was found.

    Attributes:
        parts: The networks, optimizers and scalers.
        is_training: False for an evaluator.
        trained: The networks that an optimizer changes. The others are frozen.
        all_weights: The parameters of the trained networks and of the optimizers.
        weights: The part of `all_weights` that must stay finite, and is checked after every step.
        frozen: The parameters of the frozen networks.
        bad_at_start: The names of frozen weights that held NaN at the start.
        finite_at_start: The ids of the trained weights that were finite then.
    """

    def __init__(self, options: Options, found: DiscoveredObjects, is_training: bool) -> None:
        self.is_training = is_training
        optimizers = [inner for given in options.optimizers if (inner := hookable(given))] or found.optimizers
        wrappers = [given for given in options.optimizers if hookable(given) is not given]
        self.parts = Parts(
            networks=outermost(options.networks or found.networks),
            optimizers=list(dict.fromkeys(optimizers)) if is_training else [],
            scalers=[s for s in dict.fromkeys(options.scalers or found.scalers) if is_training and s.is_enabled()],
            generators=found.generators,
            counters=[*found.counters, *wrappers],
        )
        refuse_unsupported((*found.unsupported, *self.parts.networks, *self.parts.optimizers))
        self.bad_at_start: list[str] = []
        self._non_finite_by_design: set[int] = set()
        self._mask_slots: set[int] = set()
        self._slot_names: list[str] = []
        self._checked: tuple[list[Tensor | None], int, dict[int, Tensor]] = [], 0, {}
        self._index()
        self._inspect_new_parts(0)
        self.finite_at_start = set(map(id, self.weights)) - set(map(id, non_finite(self.weights)))

    def refresh(self) -> None:
        """Catch up with lazy modules and new parameter groups."""
        if self._is_lazy or self._optimized != self._count_optimized():
            self._index()

    def is_stepped_by(self, optimizer: Optimizer) -> bool:
        return any(id(parameter) in self._names for parameter in parameters_of(optimizer))

    def add_optimizer(self, optimizer: Optimizer, busy: Sequence[Optimizer]) -> None:
        """Guard a new optimizer. It replaces optimizers that share its parameters and are not `busy` in this step."""
        own = {id(parameter) for parameter in parameters_of(optimizer)}
        kept = (old for old in self.parts.optimizers if old in busy or own.isdisjoint(map(id, parameters_of(old))))
        self.parts.optimizers = [*kept, optimizer]
        self._index()

    def add_network(self, network: nn.Module) -> None:
        refuse_unsupported([network])
        known_slots = len(self.parts.slots)
        self.parts.networks = outermost([*self.parts.networks, network])
        self._index()
        self._inspect_new_parts(known_slots)

    def _count_optimized(self) -> int:
        return sum(len(group["params"]) for optimizer in self.parts.optimizers for group in optimizer.param_groups)

    def _index(self) -> None:
        parts = self.parts
        self._optimized = self._count_optimized()
        optimized = {id(p): p for optimizer in parts.optimizers for p in parameters_of(optimizer)}
        self._names: dict[int, str] = {}
        self.trained: list[nn.Module] = []
        self.frozen: list[Tensor] = []
        weights: dict[int, Tensor] = {}
        several = sum(next(network.parameters(), None) is not None for network in parts.networks) > 1
        for network in parts.networks:
            prefix = f"{type(network).__name__}: " if several else ""
            own = dict(network.named_parameters())
            self._names.update({id(parameter): prefix + name for name, parameter in own.items()})
            if any(id(p) in optimized if optimized else p.requires_grad for p in own.values()):
                self.trained.append(network)
                weights.update({id(parameter): parameter for parameter in own.values()})
            else:
                self.frozen += own.values()
            self._add_slots(network, prefix)
        every = list({**weights, **optimized}.values())
        self._is_lazy = any(is_lazy(tensor) for tensor in (*every, *parts.buffers()) if tensor is not None)
        self.all_weights = [weight for weight in every if not is_lazy(weight)]
        unchecked = self._non_finite_by_design | set(map(id, parts.buffers()))
        self.weights = [w for w in self.all_weights if can_be_non_finite(w) and id(w) not in unchecked]
        parts.devices = list(dict.fromkeys(weight.device for weight in (*every, *self.frozen)))

    def _add_slots(self, network: nn.Module, prefix: str) -> None:
        known = {(id(table), key) for table, key in self.parts.slots}
        for path, module in network.named_modules():
            for name, table, key in _changed_by_forward(module):
                if (id(table), key) not in known:
                    known.add((id(table), key))
                    self.parts.slots.append((table, key))
                    self._slot_names.append(f"{prefix}{path}.{name}" if path else prefix + name)

    def _inspect_new_parts(self, first_slot: int) -> None:
        """Stop checking fixed weights and buffers that start out non-finite, as masks do. Statistics stay checked."""
        fixed = [weight for weight in self.all_weights if not weight.requires_grad]
        for weight in self._newly_non_finite([*self.frozen, *fixed]):
            self._non_finite_by_design.add(id(weight))
            if count_non_finite(weight)[0]:
                self.bad_at_start.append(self.name_of(weight))
                if self.is_training and len(self.bad_at_start) == 1:
                    logger.warning(
                        f"The frozen weight {self.name_of(weight)} holds NaN. Check the checkpoint that it came from."
                    )
        self.weights = [weight for weight in self.weights if id(weight) not in self._non_finite_by_design]
        buffers = {slot: buffer for slot, buffer in self.checked_buffers().items() if slot >= first_slot}
        odd = {id(buffer) for buffer in non_finite(buffers.values())}
        for slot, buffer in buffers.items():
            if id(buffer) in odd and not self.is_statistic(slot):
                self.allow(slot)

    def _newly_non_finite(self, weights: list[Tensor]) -> list[Tensor]:
        return non_finite(w for w in weights if not is_lazy(w) and id(w) not in self._non_finite_by_design)

    def checked_buffers(self) -> dict[int, Tensor]:
        """The buffers that must stay finite, by slot. They are sorted out anew only when one has been replaced."""
        buffers, (known, masks, checked) = self.parts.buffers(), self._checked
        is_same = (len(known), masks) == (len(buffers), len(self._mask_slots)) and all(
            map(operator.is_, known, buffers)
        )
        if self._is_lazy or not is_same:
            checked = {
                slot: buffer
                for slot, buffer in enumerate(buffers)
                if buffer is not None
                and slot not in self._mask_slots
                and not is_lazy(buffer)
                and (buffer.is_floating_point() or buffer.is_complex())
                and not buffer.is_meta
            }
            self._checked = ([] if self._is_lazy else buffers), len(self._mask_slots), checked
        return checked

    def is_statistic(self, slot: int) -> bool:
        """Whether a buffer holds running statistics, which nobody makes non-finite on purpose."""
        return self.parts.slots[slot][1].startswith("running_")

    def allow(self, slot: int) -> None:
        """Accept that a buffer is non-finite by design."""
        self._mask_slots.add(slot)

    def allows(self, slot: int) -> bool:
        return slot in self._mask_slots

    def name_of(self, weight: Tensor) -> str:
        return self._names.get(id(weight), f"a parameter of shape {tuple(weight.shape)}")

    def name_of_slot(self, slot: int) -> str:
        return self._slot_names[slot]

    def moments(self) -> Iterator[tuple[Optimizer, Tensor, str, Tensor]]:
        """Each tensor of the optimizers' state that has one value for each weight, with its parameter and key."""
        for optimizer in self.parts.optimizers:
            for parameter, state in state_of(optimizer).items():
                for key, value in state.items() if isinstance(state, dict) and isinstance(parameter, Tensor) else ():
                    if isinstance(value, Tensor) and value.numel() == parameter.numel() and can_be_non_finite(value):
                        yield optimizer, parameter, key, value

    def bad_frozen_weights(self) -> list[str]:
        """The names of the frozen weights that have become non-finite, as those of an EMA copy can."""
        return list(map(self.name_of, self._newly_non_finite(self.frozen)))

    def learning_rates(self) -> list[float]:
        groups = (group for optimizer in self.parts.optimizers for group in optimizer.param_groups)
        return [float(group["lr"]) for group in groups if group.get("lr") is not None]

    def with_gradients(self) -> list[Tensor]:
        """Every parameter that a backward pass can reach."""
        return [*self.all_weights, *(weight for weight in self.frozen if not is_lazy(weight))]


def _changed_by_forward(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The name, table and key of each buffer, and of a codebook that is averaged from them, as in a VQ-VAE."""
    table = torch_compat.buffer_table(module)
    yield from ((key, table, key) for key, _ in table.items())
    if any(buffer is not None and buffer.is_floating_point() for _, buffer in table.items()):
        for name, child in module.named_children():
            weight = child.weight if isinstance(child, nn.Embedding) else None
            if weight is not None and not weight.requires_grad and weight.numel() <= _LARGEST_CODEBOOK:
                yield f"{name}.weight", torch_compat.parameter_table(child), "weight"


def outermost(networks: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {id(module) for network in networks for module in network.modules() if module is not network}
    return [network for network in dict.fromkeys(networks) if id(network) not in inner]


_ROUTINE = 20  # Steps. What rewrites the weights more often is a part of the training, as Lookahead is.
_ROUNDING = 1e-5
_HARMED = 1e3  # Times a tensor's norm. No load gives that, so such a write is harm to go back from.


class LoadedWeights:
    """Detects that the program has loaded weights between steps. Only a write causes an extra read from the device.

    A write through `.data` leaves no mark on a tensor. `Movement` notices a large one a step later.
    """

    def __init__(self, model: TrainingState) -> None:
        self._model = model
        self._weights: Sequence[Tensor] = ()
        self._versions: list[int] = []
        self._norms: Sequence[float] = ()
        self._first_norms: Sequence[float] = ()
        self._steps_since_write = _ROUTINE

    def note(self, norms: Sequence[float] | None = None) -> None:
        """Remember the weights' versions and norms as the guard leaves them. Without `norms`, measure the norms."""
        weights = self._model.weights
        self._norms = self._measure() if norms is None or len(norms) != len(weights) else norms
        if len(weights) != len(self._weights):
            self._first_norms = self._norms
        self._weights, self._versions = weights, torch_compat.versions_of(weights)

    def share_loaded(self) -> float:
        """Before a step: the share of the weight tensors that the program has rewritten, if that was a load. Else 0."""
        if self._weights is not self._model.weights:
            self.note()
        self._steps_since_write += 1
        if (versions := torch_compat.versions_of(self._weights)) == self._versions:
            return 0.0
        steps, self._steps_since_write = self._steps_since_write, 0
        if steps == 1:  # A write after every step is a constraint, such as a clamp.
            return 0.0
        norms = self._measure()
        if steps < _ROUTINE and norms != self._first_norms:
            return 0.0
        pairs = zip(norms, self._norms, strict=True)
        if not any(new < _HARMED * (old + 1) and not math.isclose(new, old, rel_tol=_ROUNDING) for new, old in pairs):
            return 0.0
        self._first_norms = self._norms = norms
        return sum(map(operator.ne, versions, self._versions)) / len(versions)

    def have_moved(self, norms: Sequence[float] | None) -> bool:
        """Whether these norms, from the end of a step, differ from those before it."""
        return norms is not None and len(norms) == len(self._norms) and list(norms) != list(self._norms)

    def are_usable(self, norms: Sequence[float]) -> bool:
        """Whether weights of these norms can come from a load."""
        return all(new < _HARMED * (old + 1) for new, old in zip(norms, self._norms, strict=False))

    def _measure(self) -> list[float]:
        probe = Probe()
        norms = probe.norms(self._model.weights)
        probe.read()
        return norms.values
