"""Two real gloo processes on loopback. The scenarios are in sharded.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from monai_nanguard.incidents.files import read_runs
from tests.handlers.volumes import apart_from, make_evaluator, make_loader, masks_in, write_cases

LAUNCHER = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
LOOPBACK = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("sharded")
    torch.save(write_cases(path, 20, nan=[1], truncated=[7]), path / "cases.pt")
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        [sys.executable, *LAUNCHER, *LOOPBACK, "-m", "tests.handlers.sharded", str(path)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=150)
        except subprocess.TimeoutExpired:
            job.terminate()  # The launcher then ends its ranks.
            pytest.fail(f"The job hung:\n{job.communicate()[0]}")
    assert job.returncode == 0, output
    return path


def agreed(folder, name):
    first, second = (torch.load(folder / f"rank{rank}.pt")[name] for rank in range(2))
    assert str(first) == str(second)
    return first


@pytest.mark.parametrize("name", ["single cases", "batches"])
def test_the_score_is_that_of_the_other_cases(folder, name):
    alone = make_evaluator(make_loader(apart_from(torch.load(folder / "cases.pt"), {1, 7})))
    alone.run()
    metrics, blamed = agreed(folder, name)
    assert metrics == {"dice": pytest.approx(alone.state.metrics["dice"]), "nanguard_excluded": 2}
    assert sorted(blamed) == [("excluded", "image_1.nii.gz"), ("excluded", "image_7.nii.gz")]


def test_a_rank_with_no_case_left_voids(folder):
    assert agreed(folder, "an empty rank") == ({}, [("voided", "image_1.nii.gz")])


def test_every_rank_finishes_its_predictions_and_then_raises(folder):
    assert agreed(folder, "inference").startswith("2 of 20 cases got no output")
    (run,) = read_runs(folder / "records")
    assert (len(masks_in(folder / "masks")), len(run.incidents), run.tally.predictions) == (18, 2, 20)


def test_a_step_with_a_collective_is_never_repeated_or_cut_short(folder):
    assert agreed(folder, "a collective") == [(1, "voided")]


def test_lightning(folder):
    scores, actions = agreed(folder, "lightning")
    assert scores["count"] == 11.5 and actions == ["excluded"]
    assert agreed(folder, "lightning with an empty rank")[1] == ["voided", "voided"]
