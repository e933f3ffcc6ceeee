"""Ranks that torch's own launcher and backends do not describe."""

import os
import subprocess
import sys

import pytest
import torch

from monai_nanguard.ranks import votes

RANK = """
import sys, torch, torch.distributed as dist
from monai_nanguard import StepGuard

rank = int(sys.argv[1])
dist.Backend.register_backend("uncounted", lambda *arguments: dist.ProcessGroupGloo(*arguments), devices=["cpu"])
dist.init_process_group("uncounted", init_method=sys.argv[2], rank=rank, world_size=2)
net, guard = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), StepGuard()
optimizer = torch.optim.SGD(net.parameters(), 0.1)

@guard
def step(x):
    optimizer.zero_grad()
    (net(x) - 1).square().mean().backward()
    optimizer.step()

for number in range(1, 30):
    step(torch.full((2, 2), float("nan") if (number, rank) == (3, 1) else 1.0))
assert [(one.iteration, one.action, one.rank) for one in guard.incidents] == [(3, "skipped", 1)]
assert abs(net.module(torch.ones(2)).item() - 1) < 1e-3
dist.barrier()
"""


def test_a_backend_that_does_not_count_its_collectives_trains_through_a_nan(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([sys.executable, "-c", RANK, rank, (tmp_path / "store").as_uri()] for rank in "01")
    jobs = [subprocess.Popen(command, env=environment, text=True, stderr=subprocess.PIPE) for command in commands]
    try:
        errors = [job.communicate(timeout=120)[1] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0, 0], errors


@pytest.mark.parametrize(
    ("variables", "world", "gpus", "wanted"),
    [
        ({"LOCAL_WORLD_SIZE": "2"}, 16, 8, 2),
        ({}, 16, 8, 8),
        ({}, 4, 8, 4),
        ({}, 4, 0, 4),
        ({}, 1, 8, 1),
        ({"SLURM_TASKS_PER_NODE": "4(x2)"}, 8, 1, 4),
    ],
)
def test_the_ranks_of_a_host_are_counted_under_any_launcher(variables, world, gpus, wanted, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(votes, "world_size", lambda: world)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    assert votes.ranks_sharing_host() == wanted
