"""Reads a file that `save_state` wrote, and puts its content into the user's objects."""

from __future__ import annotations

import dataclasses
import os
from collections import namedtuple
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Arguments
from monai_nanguard.errors import ArgumentError, NanGuardError
from monai_nanguard.explain.facts import History
from monai_nanguard.explain.saved_state import is_trained, named_modules, named_slots, with_state
from monai_nanguard.incidents.files import check_format
from monai_nanguard.incidents.records import Story, some
from monai_nanguard.logs import logger
from monai_nanguard.state.step_start import Parts, RandomState, overwrite
from monai_nanguard.step.exceptions import in_short
from monai_nanguard.torch_compat import parameters_of

_KEYS = ("networks", "optimizers", "scalers", "batch", "batch_types", "random", "history")
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")  # These belong to the machine, not to the training.


def read_state(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of the file, on the host."""
    where = "Name the file of the incident's `Replay:` line: evidence['state_file'], within output_dir."
    if not Path(path).is_file():
        raise ArgumentError(f"{path} is no file. {where}")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch.load has no fixed set of errors for a damaged file.
        raise NanGuardError(f"{path} is incomplete or damaged, or is no saved state ({in_short(error)}).") from error
    if isinstance(content, dict) and "format" in content:
        check_format(content, path)
    if not isinstance(content, dict) or any(key not in content for key in _KEYS):
        raise NanGuardError(f"{path} is not the state of an incident, which save_state=True writes. {where}")
    return content


class SavedState:
    """A file's content, matched with the objects that it goes into. Nothing is changed before `load`.

    Raises:
        NanGuardError: If the file does not fit them.
    """

    def __init__(self, content: dict[str, Any], parts: Parts, given: Sequence[nn.Module], name: object) -> None:
        self.content, self._parts = content, parts
        self._device = next((device for device in parts.devices), torch.device("cpu"))
        self._networks: dict[int, nn.Module] = {}
        for network in with_state(parts.networks):
            free = [index for index in range(len(content["networks"])) if index not in self._networks]
            # A teacher and its student have the same shapes.
            free.sort(key=lambda index: content["trained"][index] != is_trained(network, parts.optimizers))
            misfits = {index: _misfit(network, content["networks"][index]) for index in free}
            if fitting := [index for index in free if not misfits[index]]:
                self._networks[fitting[0]] = network
            elif network in given:
                why = misfits[free[0]] if free else "it holds no state for another network"
                raise NanGuardError(
                    f"{name} does not fit this {type(network).__name__}: {why}. Build it as in that run."
                )
        if missing := len(content["networks"]) - len(self._networks):
            logger.warning(
                f"{name} holds {missing} more network(s) than were given or found. Pass them all as network=."
            )
        self._optimizers: dict[int, Optimizer] = {}
        for optimizer in parts.optimizers:
            free = [index for index in range(len(content["optimizers"])) if index not in self._optimizers]
            fitting = [index for index in free if self._fits(optimizer, index)]
            if not fitting:
                saved = some(content["optimizer_classes"]) or "none"
                raise NanGuardError(
                    f"{name} does not fit this {type(optimizer).__name__}: its class or its parameters differ from "
                    f"those of the saved optimizers ({saved}). Build it as in that run."
                )
            self._optimizers[fitting[0]] = optimizer

    def _fits(self, optimizer: Optimizer, index: int) -> bool:
        saved, parameters = self.content["optimizers"][index], parameters_of(optimizer)
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if self.content["optimizer_classes"][index] != type(optimizer).__name__:
            return False
        return sizes == [len(group["params"]) for group in optimizer.param_groups] and all(
            is_lazy(parameters[at]) or moment.shape == parameters[at].shape
            for at, state in saved["state"].items()
            for key, moment in state.items()
            if key in ("exp_avg", "momentum_buffer", "square_avg") and isinstance(moment, Tensor)
        )

    def check(self) -> None:
        """Raise for content that a guard would not have written, before any of it is loaded."""
        content = self.content
        History(**content["history"]), float(content["lr_factor"]), int(content["iteration"]), int(content["epoch"])
        set(content["harmless"]), dict(content["usual_peaks"]), list(content["names"]), list(content["devices"])
        (
            bool(content["grad_enabled"]),
            bool(content["changed_batch"]),
            [getattr(torch, one) for one in content["autocast"]],
        )
        with_types(content["optimizers"], content["optimizer_types"]), self.batch()
        RandomState(self._parts.devices, self._parts.generators).with_values(
            with_types(content["random"], content["random_types"])
        )
        for index in self._networks:
            dict(content["training_modes"][index])

    def load(self) -> None:
        """Put the weights, buffers, modes, optimizers, scalers and random numbers as they were before the step."""
        content = self.content
        for index, network in self._networks.items():
            slots, modes = named_slots(network), content["training_modes"][index]
            for name, values in content["networks"][index].items():
                table, key = slots[name]
                if is_lazy(table[key]):
                    table[key].materialize(values.shape)
                if table[key] is None:
                    table[key] = values.to(self._device, copy=True)
                else:
                    overwrite(table[key], values.to(table[key].dtype))
            for name, module in named_modules(network):
                module.training = modes.get(name, module.training)
            network.zero_grad()
        for index, optimizer in self._optimizers.items():
            state = deepcopy(with_types(content["optimizers"], content["optimizer_types"])[index])
            for saved, own in zip(state["param_groups"], optimizer.param_groups, strict=True):
                saved.update({key: own[key] for key in _DEVICE_OPTIONS if key in own})
            optimizer.load_state_dict(state)
        for scaler, state in zip(self._parts.scalers, content["scalers"], strict=False):
            scaler.load_state_dict(state)
            torch_compat.forget_scaler_step(scaler)
        random = with_types(content["random"], content["random_types"])
        RandomState(self._parts.devices, self._parts.generators).with_values(random).restore()

    def batch(self) -> Any:
        """A fresh copy. What was on the networks' device then is on theirs now."""

        def place(tensor: Tensor, device: str) -> Tensor:
            return tensor.to(self._device if device != "cpu" or device in self.content["devices"] else "cpu", copy=True)

        return with_types(self.content["batch"], self.content["batch_types"], place)


def _misfit(network: nn.Module, saved: dict[str, Tensor]) -> str | None:
    """Why the saved tensors cannot go into the network. A buffer may be built or resized by a forward pass."""
    own = {name: table[key] for name, (table, key) in named_slots(network).items()}
    weights = {name: tensor for name, tensor in own.items() if isinstance(tensor, nn.Parameter) and not is_lazy(tensor)}
    if unknown := [name for name in saved if name not in own]:
        return f"the network has no {some(unknown, 2)}"
    if absent := [name for name in weights if name not in saved]:
        return f"the file has no {some(absent, 2)}"
    for name, weight in weights.items():
        if weight.shape != saved[name].shape:
            return f"{name} has shape {tuple(weight.shape)}, and {tuple(saved[name].shape)} in the file"
    return None


def with_types(value: Any, types: dict[str, Any], place: Callable[[Tensor, str], Tensor] = lambda t, _: t) -> Any:
    """A stored value as it was before `storable`. A dataclass or a named tuple gets a new class with its fields."""
    kind = types.get("type")
    if kind == "story":
        story = Story(value)
        story.files, story.fixes = types["files"], types["fixes"]
        return story
    if kind == "numpy":
        return value.numpy().copy()[()] if isinstance(value, Tensor) else np.array(types.get("text", value))
    if kind == "tensor" and isinstance(value, Tensor):
        tensor = place(value, types["device"]).requires_grad_(types["requires_grad"])
        return _with_metadata(tensor, types) if "meta" in types else tensor
    if not isinstance(value, dict | list):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    if types.get("items"):
        items = [with_types(item, own, place) for item, own in zip(items, types["items"], strict=False)]
    if kind == "object":
        return dataclasses.make_dataclass("Batch", list(value))(*items)
    if isinstance(value, dict):
        return (Arguments if kind == "arguments" else dict)(zip(value, items, strict=True))
    if types.get("fields"):
        return namedtuple("Batch", types["fields"])(*items)
    return tuple(items) if kind == "tuple" else items


def _with_metadata(tensor: Tensor, types: dict[str, Any]) -> Tensor:
    from monai.data import MetaTensor  # Here, since importing MONAI takes seconds.

    volume = MetaTensor(tensor)
    volume.meta, volume.is_batch = with_types(types["meta"], types["meta_types"]), types["is_batch"]
    return volume
