"""Two real processes on loopback, with gloo, or with NCCL under `--device=cuda`. The scenarios are in two_ranks.py."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from monai_nanguard.incidents.files import read_incidents, read_runs
from tests.guard.two_ranks import LIKE_NEVER_SEEN
from tests.support import assert_identical, is_finite

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def launch(name, folder, launcher=TORCHRUN, module="tests.guard.two_ranks", device="cpu"):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "RANKS_DEVICE": device}
    environment |= {"NCCL_SOCKET_IFNAME": loopback, "NCCL_IB_DISABLE": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, *launcher, "-m", module, name, str(folder)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            job.send_signal(signal.SIGTERM)  # The launcher then ends its ranks.
            pytest.fail(f"The job hung:\n{job.communicate()[0]}")
    return job.returncode, output


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ranks_device):
    path = tmp_path_factory.mktemp("ranks")
    code, output = launch("all", path, device=ranks_device)
    assert code == 0, output
    return path


def agreed(folder, name, differing=()):
    """Rank 0's result of a scenario, after checking that rank 1's is the same."""
    first, second = (torch.load(folder / f"{rank}.pt", "cpu")[name] for rank in (0, 1))
    for key in set(first) - {"buffers", *differing}:
        assert_identical(first[key], second[key])
    assert is_finite([first, second])
    return first


@pytest.mark.parametrize(
    ("name", "incident"),
    [
        ("bad_input", (3, "skipped", "bad_input", 1, None)),
        ("bad_gradient", (3, "skipped", "unstable_op", 1, "SqrtBackward0")),
        ("lightning_raises", (3, "skipped", "unknown", 1, None)),
        ("lightning", (3, "skipped", "unstable_op", 1, "SqrtBackward0")),
    ],
)
def test_all_ranks_skip_and_name_the_guilty_one(folder, name, incident):
    result = agreed(folder, name)
    assert result["incidents"] == [incident]
    assert_identical(result["state"], agreed(folder, "clean")["state"])


@pytest.mark.parametrize(
    ("name", "incident", "iterations"),
    [
        ("bad_loss_alone", (3, "repaired", "unstable_op", 1, "log"), 5),
        ("repair", (3, "repaired", "unstable_op", 1, "SqrtBackward0"), 5),
        ("sharded_moments", (3, "rolled_back", "corrupt_state", 1, None), 5),
        ("moments_overflow_on_one_rank", (4, "repaired", "corrupt_state", 1, None), 6),
        ("stop", (3, "stopped", "bad_input", 0, None), 3),
        ("rollback", (4, "rolled_back", "corrupt_state", 1, None), 6),
    ],
)
def test_all_ranks_act_together(folder, name, incident, iterations):
    result = agreed(folder, name)
    assert (result["incidents"], result["iterations"]) == ([incident], iterations)


def test_a_step_with_collectives_of_its_own_is_not_replayed_into_a_hang(folder):
    result = agreed(folder, "talks_to_other_ranks", differing=["incidents"])
    assert [incident[:3] for incident in result["incidents"]] == [(3, "skipped", "unknown")]


def test_ranks_agree_when_the_guard_was_given_the_inner_network(folder):
    assert agreed(folder, "only_the_inner_network_is_given")["skipped"] == [False, False, True, False, False]


@pytest.mark.parametrize("name", LIKE_NEVER_SEEN)
def test_both_ranks_end_as_if_they_had_never_seen_the_batch(folder, name):
    result, options = agreed(folder, name), LIKE_NEVER_SEEN[name]
    assert_identical(result["state"], result["expected"])
    assert result["incidents"] == [(options["bad"], options.get("on", 1))]


def test_one_nan_does_not_stay_in_powersgds_buffers(folder):
    assert agreed(folder, "power_sgd")["skipped"] == [iteration == 5 for iteration in range(1, 9)]


def test_join_is_refused_by_name(folder):
    assert "join() cannot be guarded" in agreed(folder, "join")["error"]


def test_accumulation_and_amp(folder):
    assert agreed(folder, "accumulation")["steps"] == 2
    result = agreed(folder, "amp")
    assert result["scale"] < 2.0**17 and result["incidents"] == [(2, "skipped", "bad_input", 1, None)]


def test_uneven_shards_agree_on_a_void_validation(folder):
    result = agreed(folder, "void_validation")
    assert (result["validated"], result["iterations"]) == ([1, 3], 6)
    assert result["incidents"] == [(1, "voided", "bad_input", 0, None)]
    result = agreed(folder, "void_validation_stops")
    assert (result["validated"], result["iterations"], result["stopped"]) == ([1], 4, True)


def test_a_validation_on_one_rank_stops_all_at_the_next_step(folder):
    result = agreed(folder, "validation_on_one_rank_stops", differing=["validated", "incidents"])
    assert (result["iterations"], result["stopped"]) == (5, True)
    assert_identical(result["state"], agreed(folder, "void_validation_stops")["state"])


def test_one_collective_per_optimizer_step_and_one_more(folder):
    assert agreed(folder, "collectives")["added"] == 2


def test_each_rank_has_its_file_and_the_report_counts_the_incident_once(folder):
    (first,), (second,) = (read_incidents(folder / "out" / name) for name in ("incidents.jsonl", "incidents.1.jsonl"))
    assert first == second and "rank 1" in str(first)
    assert [run.incidents for run in read_runs(folder / "out")] == [(first,)]


def test_a_raise_before_a_collective_of_the_steps_own_ends_the_job_with_its_message(tmp_path, ranks_device):
    code, output = launch("raises_on_one_rank", tmp_path, device=ranks_device)
    assert code != 0 and "ValueError: cls_logits is NaN or Inf." in output
    assert read_incidents(tmp_path / "incidents.1.jsonl")[0].cause == "bad_input"


def test_a_guard_on_one_rank_alone_is_an_error_and_no_hang(tmp_path, ranks_device):
    code, output = launch("guard_on_one_rank", tmp_path, device=ranks_device)
    assert code != 0 and "No guard is running on rank 1" in output


def test_started_by_ignite_distributed(tmp_path):
    code, output = launch("under_ignite", tmp_path, launcher=[])
    assert code == 0, output
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_identical(first["state"], second["state"])
    assert first["incidents"] == second["incidents"] == [(3, "skipped", "bad_input", 1, None)]
