"""What `save_state` keeps of a step, in a form that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Arguments
from monai_nanguard.batches.saved_batch import storable
from monai_nanguard.explain.facts import Facts
from monai_nanguard.incidents.records import Story
from monai_nanguard.patching import undoing
from monai_nanguard.state.step_start import Parts, RandomState, overwrite
from monai_nanguard.tensors.host_copy import HostCopy
from monai_nanguard.tensors.nests import leaves, map_leaves
from monai_nanguard.torch_compat import open_autocasts, parameters_of

_DEEPEST = 12


class StateCopy:
    """The state from before the latest step, in host memory that is used again."""

    def __init__(self) -> None:
        self._host = HostCopy()
        self._state: dict[str, Any] | None = None
        self._random: RandomState | None = None

    def take(self, parts: Parts) -> None:
        self._state = None
        networks = with_state(parts.networks)
        tensors = [named_tensors(network) for network in networks]
        state = {"networks": tensors, "optimizers": [_state_of(optimizer) for optimizer in parts.optimizers]}
        copies = iter(self._host.take([leaf for _, leaf in leaves(state) if isinstance(leaf, Tensor)]))
        self._random = RandomState(parts.devices, parts.generators)
        self._state = {
            **map_leaves(state, lambda _, leaf: next(copies) if isinstance(leaf, Tensor) else leaf),
            "scalers": [scaler.state_dict() for scaler in parts.scalers],
            "trained": [is_trained(network, parts.optimizers) for network in networks],
            "training_modes": [{name: module.training for name, module in named_modules(net)} for net in networks],
            "optimizer_classes": [type(optimizer).__name__ for optimizer in parts.optimizers],
            "autocast": [str(dtype).removeprefix("torch.") for dtype in open_autocasts().values()],
            "grad_enabled": torch.is_grad_enabled(),
        }

    @contextmanager
    def old_weights(self, parts: Parts) -> Iterator[None]:
        """Inside, the weights are those before the step. A NaN loss with finite gradients is seen after the update."""
        with undoing() as undo:
            for network, old in zip(with_state(parts.networks), (self._state or {}).get("networks", ()), strict=False):
                for name, weight in named_tensors(network).items():
                    if isinstance(weight, nn.Parameter) and name in old and old[name].shape == weight.shape:
                        undo.append(partial(overwrite, weight, weight.detach().to("cpu", copy=True)))
                        overwrite(weight, old[name])
            yield

    def record(self, facts: Facts, lr_factor: float) -> dict[str, Any] | None:
        """The content of the file for a bad step, or `None` if no state was taken before it."""
        if self._state is None or self._random is None:
            return None
        result, fault, parts = facts.result, facts.fault, facts.result.start.parts
        random = self._random.values()
        # A scaler that was first seen in this step has been put back to where it began.
        late_scalers = [scaler.state_dict() for scaler in parts.scalers[len(self._state["scalers"]) :]]
        content = {
            **self._state,
            "scalers": [*self._state["scalers"], *late_scalers],
            "optimizer_types": types_of(self._state["optimizers"]),
            # In an inline loop the copy is made inside the step, where the step's own settings may be open.
            "autocast": self._state["autocast"] if open_autocasts() else [],
            "grad_enabled": self._state["grad_enabled"] or torch.is_grad_enabled(),
            "iteration": result.iteration,
            "epoch": result.epoch,
            "batch": result.batch,
            "batch_types": types_of(result.batch),
            "names": fault.traits.batch.names(),
            "changed_batch": fault.changed_batch,
            "random": random,
            "random_types": types_of(random),
            "devices": [device.type for device in parts.devices],
            "history": facts.history,
            "harmless": sorted(fault.harmless),
            "usual_peaks": fault.usual_peaks,
            "lr_factor": lr_factor,
        }
        return dict(storable(content))


def with_state(networks: list[nn.Module]) -> list[nn.Module]:
    """The networks that have weights or buffers."""
    return [
        network for network in networks if next(iter((*network.parameters(), *network.buffers())), None) is not None
    ]


def is_trained(network: nn.Module, optimizers: list[Optimizer]) -> bool:
    optimized = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    return any(id(parameter) in optimized for parameter in network.parameters())


def named_modules(network: nn.Module, name: str = "") -> list[tuple[str, nn.Module]]:
    """Without the wrappers of `torch.compile` and of parallel training, so that a file fits the plain network too."""
    if isinstance(network, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return named_modules(network.module, name)
    if torch_compat.uncompiled(network) is not network:
        return named_modules(torch_compat.uncompiled(network), name)
    children = (named_modules(child, f"{name}.{key}" if name else key) for key, child in network.named_children())
    return [(name, network), *(entry for entries in children for entry in entries)]


def named_slots(network: nn.Module) -> dict[str, tuple[Any, str]]:
    """The table and the key of each weight and buffer, by name."""
    return {
        f"{name}.{key}" if name else key: (table, key)
        for name, module in named_modules(network)
        for table in (torch_compat.parameter_table(module), torch_compat.buffer_table(module))
        for key, _ in table.items()
    }


def named_tensors(network: nn.Module) -> dict[str, Tensor]:
    tensors = {name: table[key] for name, (table, key) in named_slots(network).items()}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and not is_lazy(tensor)}


def _state_of(optimizer: Optimizer) -> dict[str, Any]:
    is_sharded = isinstance(vars(optimizer).get("optim"), Optimizer)  # Its own method needs every rank.
    return Optimizer.state_dict(optimizer) if is_sharded else optimizer.state_dict()


def types_of(value: Any, depth: int = 0) -> dict[str, Any]:
    """What `storable` drops of a value: the types of its containers and arrays, their devices, and metadata."""
    if isinstance(value, Tensor):
        found: dict[str, Any] = {"type": "tensor", "device": value.device.type, "requires_grad": value.requires_grad}
        if isinstance(meta := getattr(value, "meta", None), Mapping):
            found.update(meta=storable(meta), meta_types=types_of(meta), is_batch=getattr(value, "is_batch", False))
        return found
    if isinstance(value, Story):
        return {"type": "story", "files": value.files, "fixes": value.fixes}
    if isinstance(value, np.ndarray | np.generic):
        return {"type": "numpy", **({"text": value.tolist()} if value.dtype.kind == "U" else {})}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        kind, items = "object", [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        kind, items = "arguments" if isinstance(value, Arguments) else "dict", list(value.values())
    elif isinstance(value, list | tuple):
        kind, items = "tuple" if isinstance(value, tuple) else "list", list(value)
    else:
        return {}
    types = [types_of(item, depth + 1) for item in items] if depth < _DEEPEST else []
    return {"type": kind, "items": types if any(types) else [], "fields": list(getattr(value, "_fields", ()))}
