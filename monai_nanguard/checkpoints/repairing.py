"""Writing a copy of a checkpoint in which bad running statistics and optimizer state start afresh.

The values are overwritten in a copy of the file's bytes, so all else stays as it was, pickled objects included.
"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import IO

from monai_nanguard.checkpoints.checking import Checkpoint, TensorFinding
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
    if fault.kind == "running statistic":
        return [(tensor, _FRESH_STATISTICS[tensor.key]) for tensor in siblings if tensor.key in _FRESH_STATISTICS]
    if fault.kind == "optimizer state" and all(tensor.key in _FRESH_STATE for tensor in siblings):
        # All of them: an old first moment over a second one of 0 makes a huge update.
        return [(tensor, _FRESH_STATE[tensor.key]) for tensor in siblings]
    return None


def beyond_repair(checkpoint: Checkpoint) -> list[TensorFinding]:
    """The faults for which no fresh value is known."""
    return [fault for fault in checkpoint.faults if resets_for(fault, checkpoint) is None]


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
        for tensor, value in resets.values():
            tensor.fill(copy, value)
        update_checksums(copy, {tensor.storage.start for tensor, _ in resets.values()})
        shutil.copymode(checkpoint.path, copy.name)

    write_atomically(target, write, private=True)
