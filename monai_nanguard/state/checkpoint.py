"""The content of `last_good.pt`: state dictionaries that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monai_nanguard import torch_compat
from monai_nanguard.batches.saved_batch import storable
from monai_nanguard.state.snapshot import Snapshot
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.tensors.nests import map_leaves
from monai_nanguard.torch_compat import parameters_of


def checkpoint_of(model: TrainingState, snapshot: Snapshot | None, device_is_lost: bool = False) -> dict[str, Any]:
    """The `networks`, `optimizers` and `scalers` as they are now, or as the snapshot has them.

    A snapshot has no frozen weights. They come from the networks, and are left out if their device is lost.
    """
    parts = model.parts
    copies = snapshot.host_tensors() if snapshot else {}
    networks = sorted(parts.networks, key=lambda network: network not in model.trained)
    return {
        "networks": [state for network in networks if (state := _network_state(network, copies, device_is_lost))],
        "optimizers": [_optimizer_state(optimizer, snapshot) for optimizer in parts.optimizers],
        "scalers": [_scaler_state(scaler, snapshot) for scaler in parts.scalers],
    }


def _network_state(network: nn.Module, copies: dict[int, Tensor], device_is_lost: bool) -> dict[str, Any]:
    state = {key: copies.get(id(value), value) for key, value in network.state_dict(keep_vars=True).items()}
    return {
        key: storable(value)
        for key, value in state.items()
        if not isinstance(value, Tensor) or not (is_lazy(value) or (device_is_lost and not value.is_cpu))
    }


def _optimizer_state(optimizer: Optimizer, snapshot: Snapshot | None) -> dict[str, Any]:
    # Not the optimizer's own method: ZeroRedundancyOptimizer's needs every rank, and refuses.
    is_sharded = isinstance(vars(optimizer).get("optim"), Optimizer)
    state = Optimizer.state_dict(optimizer) if is_sharded else optimizer.state_dict()
    if snapshot and not is_sharded:
        moments = snapshot.host_moments(optimizer)
        state["state"] = {index: moments[p] for index, p in enumerate(parameters_of(optimizer)) if p in moments}
    # A scheduler may leave a NumPy number as the rate, which must not come back as a tensor.
    return storable(map_leaves(state, lambda _, leaf: leaf.item() if isinstance(leaf, np.number) else leaf))


def _scaler_state(scaler: Any, snapshot: Snapshot | None) -> dict[str, Any]:
    if snapshot is None:
        return scaler.state_dict()
    return torch_compat.scaler_state_dict(scaler, snapshot.scaler_values(scaler))
