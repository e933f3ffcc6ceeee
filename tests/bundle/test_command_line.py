"""`python -m monai.bundle run_workflow`, alone and on two ranks."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.bundle.configs import COMMAND, blamed, checkpoint, nested, recorded, target, write_cases, write_config
from tests.cli.command import in_new_process
from tests.support import assert_identical, is_finite

# As the published ones do it, this cuts the last handlers off on ranks above 0, and starts the group in `run`.
TWO_RANKS = {
    "network": target("torch.nn.parallel.DistributedDataParallel", module="@network_def"),
    "train#dataloader#sampler": target("DistributedSampler", dataset="@train#dataset", shuffle=False),
    "train#dataloader#shuffle": False,
    "train#trainer#train_handlers": "$@train#handlers[: -1 if dist.get_rank() > 0 else None]",
    "validate#dataloader#sampler": target("DistributedSampler", dataset="@validate#dataset", shuffle=False),
    "run": [
        "$import torch.distributed as dist",
        "$import ignite",
        "$dist.init_process_group(backend='gloo')",
        "$@train#trainer.run()",
        "$torch.save(@network_def.state_dict(), f'rank{dist.get_rank()}.pt')",
        "$dist.destroy_process_group()",
    ],
}


def on_two_ranks(extra, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    files = [write_config(nested()), write_config(extra, "configs/multi_gpu_train.json")]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, *COMMAND, "--config_file", json.dumps(files), *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output = job.communicate(timeout=200)[0]
        finally:
            job.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    return job.returncode, output


def test_the_scan_names_the_file_at_which_a_stop_exits_non_zero():
    write_cases(bad=[2])
    file = write_config(nested())
    scan = in_new_process("scan", "--bundle", file, "--workers", 0)
    assert scan.status == 1 and "image_2.nii" in scan.out

    command = [sys.executable, *COMMAND, "--config_file", file, "--nanguard#policy", "stop"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1 and "Failed to evaluate" not in done.stderr
    assert "data/image_2.nii" in done.stderr.rpartition("TrainingStopped: ")[2]
    assert is_finite(checkpoint())


def test_two_ranks_skip_and_void_together():
    write_cases(bad=[3, 7])
    status, output = on_two_ranks(TWO_RANKS, "--nanguard#raise_on_stop", "False")
    assert status == 0, output
    assert blamed(recorded()) == [("skipped", "data/image_3.nii"), *[("voided", "data/image_7.nii")] * 2]
    assert "no validation counted" in output
    assert {incident.rank for incident in recorded()} == {1}
    assert is_finite(checkpoint())
    assert_identical(*(torch.load(f"rank{rank}.pt") for rank in (0, 1)))


def test_a_stop_on_two_ranks_waits_for_a_slow_final_handler_on_rank_0():
    write_cases(bad=[3])
    slow = "lambda: dist.get_rank() or (time.sleep(8), open('written', 'w').close())"
    steps = list(TWO_RANKS["run"])
    steps[3:3] = ["$import time", f"$@train#trainer.add_event_handler(ignite.engine.Events.COMPLETED, {slow})"]
    status, output = on_two_ranks({**TWO_RANKS, "run": steps}, "--nanguard#policy", "stop")
    assert status != 0 and "TrainingStopped" in output
    assert Path("written").exists() and is_finite(checkpoint())
