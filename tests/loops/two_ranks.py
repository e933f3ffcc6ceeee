"""Started by torchrun. Only rank 1 has the file whose NaN makes a call raise."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from monai_nanguard import guard_training
from tests.loops.test_refusals import cases, train


def wrap(net):
    return DistributedDataParallel(net, find_unused_parameters=True)


def run(script, key):
    data = cases(key if dist.get_rank() else None, 5)
    with guard_training() as guard:
        weights, _ = train(script, data, wrap)
    return guard.metrics["skipped"], weights, train(script, data[:4] + data[6:], wrap)[0]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    damaged = {"RetinaNet": "image", "BCELoss": "image", "DiceCELoss": "label"}
    results = {script: run(script, key) for script, key in damaged.items()}
    torch.save(results, Path(sys.argv[2]) / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
