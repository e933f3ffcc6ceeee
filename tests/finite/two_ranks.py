"""Finite faults on two gloo ranks. tests/finite/test_ranks.py starts this file, and reads what each rank saved."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.faults.finite.faulty import spoil
from benchmarks.faults.finite.run import Run, adam, dice_loss, sgd
from tests.finite.guards import decorator
from tests.finite.test_guards import bad_start, too_fast, with_mask


def train(run, **options):
    run.order = (run.order + dist.get_rank()) % len(run.images)
    run.network = DistributedDataParallel(run.network)
    run.networks = [run.network]
    with (
        patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as votes,
        patch.object(dist, "all_gather_object", side_effect=dist.all_gather_object) as gathers,
    ):
        guard = decorator(run, **options)
    return {
        "said": [(one.iteration, one.action, one.cause, one.rank) for one in (*guard.alerts, *guard.incidents)],
        "weights": [weight.detach() for weight in run.network.parameters()],
        "metrics": guard.metrics,
        "collectives": votes.call_count + gathers.call_count,
        "dice": run.dice(),
    }


def scenarios(folder):
    at = (60,) if dist.get_rank() == 1 else ()
    hot = spoil(Run(0, sgd, steps=70), dist.get_rank() == 1, 60, "image", lambda image: image[0, 8, 8].fill_(1e6))
    return {
        "healthy": train(with_mask()),
        "ignored": train(with_mask(), finite_faults="ignore"),
        "warned": train(with_mask(*at), output_dir=folder / "out", finite_faults="warn"),
        "skipped": train(with_mask(*at)),
        "hot_voxel": train(hot),
        "collapse": train(too_fast()),
        "bad_start": train(bad_start(lambda step: 3000)),
        "saturated": train(bad_start(lambda step: 1000, adam, dice_loss, steps=150)),
        "two_optimizers": train(too_fast().split(sgd)),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.save(scenarios(Path(sys.argv[2])), Path(sys.argv[2]) / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
