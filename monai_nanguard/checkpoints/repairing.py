"""Writing a copy of a checkpoint in which bad running statistics and optimizer state start afresh.

The values are overwritten in a copy of the file's bytes, so all else stays as it was, pickled objects included.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import IO

import torch

from monai_nanguard.checkpoints.checking import RUNNING_STATISTICS, Checkpoint, TensorFinding
from monai_nanguard.checkpoints.formats import update_checksums
from monai_nanguard.checkpoints.stored_tensors import StoredTensor
from monai_nanguard.incidents.files import write_atomically

_FRESH_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
_MOMENTS = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "row_var", "col_var", "variance"),
)
# Only what is known: other optimizers keep step sizes or a copy of the weights here, which zeros would ruin.
# The count of steps restarts too, since Adam corrects young moments by it.
_FRESH_STATE = {**dict.fromkeys(_MOMENTS, 0), "step": 0, "mu_product": 1}


def resets_for(fault: TensorFinding, checkpoint: Checkpoint) -> list[tuple[StoredTensor, float]] | None:
    """The tensors to overwrite for one fault, each with its value. None if it cannot be repaired."""
    siblings = checkpoint.by_parent[fault.tensor.parent]
    # A file without an optimizer is for inference, where nothing would learn the statistics again.
    if fault.kind == "running statistic" and any(tensor.owner == "optimizer" for tensor in checkpoint.tensors):
        return [(tensor, _FRESH_STATISTICS[tensor.key]) for tensor in siblings if tensor.key in _FRESH_STATISTICS]
    if fault.kind == "optimizer state" and all(tensor.key in _FRESH_STATE for tensor in siblings):
        # All of them: an old first moment over a second one of 0 makes a huge update.
        return [(tensor, _FRESH_STATE[tensor.key]) for tensor in siblings]
    return None


def beyond_repair(checkpoint: Checkpoint) -> list[TensorFinding]:
    """The faults for which no fresh value is known."""
    return [fault for fault in checkpoint.faults if resets_for(fault, checkpoint) is None]


def _bad_channels(layer: list[StoredTensor], stream: IO[bytes]) -> torch.Tensor | None:
    """Marks the channels whose mean or variance is bad. `None` if the two do not have the same channels."""
    marks = []
    for tensor in (tensor for tensor in layer if tensor.key in RUNNING_STATISTICS and tensor.size):
        values = torch.cat([part.flatten() for part in tensor.parts(stream)])
        marks.append(~values.isfinite() | ((values < 0) & (tensor.key == "running_var")))
    return torch.stack(marks).any(0) if len({len(one) for one in marks}) == 1 else None


def write_repaired(checkpoint: Checkpoint, target: Path) -> None:
    """Write the copy of a checkpoint that has nothing `beyond_repair`. It appears whole or not at all."""
    resets = {
        tensor.name: (tensor, value)
        for fault in checkpoint.faults
        for tensor, value in resets_for(fault, checkpoint) or ()
    }

    def write(copy: IO[bytes]) -> None:
        with checkpoint.path.open("rb") as original:
            shutil.copyfileobj(original, copy)
        layers = {fault.tensor.parent for fault in checkpoint.faults if fault.kind == "running statistic"}
        channels = {layer: _bad_channels(checkpoint.by_parent[layer], copy) for layer in layers}
        for tensor, value in resets.values():
            bad = channels.get(tensor.parent) if tensor.key in _FRESH_STATISTICS else None
            if bad is None or bad.all():
                tensor.fill(copy, value)
            elif tensor.key in RUNNING_STATISTICS:
                tensor.fill(copy, value, bad)
        update_checksums(copy, {tensor.storage.start for tensor, _ in resets.values()})
        shutil.copymode(checkpoint.path, copy.name)

    write_atomically(target, write, private=True)
