"""Trains through a fault that only rank 1 meets. tests/cures/test_ranks.py starts this file."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.cures.faults import FAULTS, Training, data

CASES = [(name, entry) for name in ("module overflows", "root") for entry in ("unedited", "function", "engine")]


def train(name, entry):
    batches = data(seed=dist.get_rank() + 3)
    if dist.get_rank() == 0:
        batches = [(x / 100, torch.cat([y[:, :3] / 100, torch.ones(16, 1)], 1)) for x, y in batches]

    def wrap(net):
        net.stem.bias.data.zero_()
        return DistributedDataParallel(net)

    training = Training(FAULTS[name].broken, wrap=wrap, batches=batches)
    guard = getattr(training, entry)()
    return {
        "fixes": [(fix.evidence["fix"], fix.rank) for fix in guard.fixes],
        "lost": guard.incident_count,
        "weights": training.net.state_dict(),
        "score": training.score(),
    }


if __name__ == "__main__":
    os.chdir(folder := Path(sys.argv[2]))
    dist.init_process_group("gloo")
    torch.save({case: train(*case) for case in CASES}, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
