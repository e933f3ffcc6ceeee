"""The benchmarks run, and the fault matrix judges by what happened. Nothing here is timed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.faults.matrix import FAULTS, TOOLS, marks, under_each_tool
from benchmarks.faults.spike_tools import SixSigma
from benchmarks.faults.tools import NoGuard, Scaler, ScalerAndBuffers
from benchmarks.faults.training import judge
from benchmarks.timing import ratio

ROOT = Path(__file__).parents[1]


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}  # Threads that spin would starve the other tests.
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(900)
def test_quick_mode_prints_the_tables_that_the_docs_show(tmp_path):
    done = benchmarks("--quick", "--output", tmp_path / "all.md")
    assert done.returncode == 0, done.stderr
    sections = done.stdout.split("### ")[1:]
    shown = (ROOT / "docs/performance.md").read_text(encoding="utf-8").split("\n### ")[1:]
    assert len(sections) == 19 and len(shown) == 1
    assert {section.split()[0] for section in shown} <= {section.split()[0] for section in sections}
    written = (tmp_path / "all.md").read_text(encoding="utf-8").split("### ")[1:]
    assert [section.splitlines()[0] for section in written if section not in sections] == [
        "Each fault",
        "Each healthy run",
    ]
    for section in written:
        rows = [line for line in section.splitlines() if line.startswith("|")]
        assert len(rows) > 2
        assert len({row.count("|") for row in rows}) == 1


def test_an_unknown_name_is_refused_with_the_known_ones():
    done = benchmarks("transfroms")
    assert done.returncode == 2
    assert "no benchmark 'transfroms'. Choose from transforms" in done.stderr


def test_a_ratio_is_paired_so_that_drift_and_one_outlier_do_not_move_it():
    baseline = [1.0 + index for index in range(20)]
    times = [1.02 * seconds for seconds in baseline]
    times[3] *= 5
    assert ratio(times, baseline) == pytest.approx((1.02, 1.02, 1.02))


def test_the_matrix_has_25_distinct_faults_with_a_known_origin():
    assert len({scenario.name for scenario in FAULTS if scenario.origin}) == len(FAULTS) >= 25


def test_the_matrix_gives_each_tool_what_it_earns():
    (scenario,) = (scenario for scenario in FAULTS if "without smoothing" in scenario.name)
    earned = {tool.name: marks(outcome) for tool, outcome in zip(TOOLS, under_each_tool(scenario), strict=True)}
    assert earned == {
        "no guard": "F",
        "`TerminateOnNan`": "-",
        "`GradScaler`": "FCL",
        "`GradScaler` and restored buffers": "FCL",
        "`detect_anomaly`": "CLO",
        "stabilityguard, skip": "FCL",
        "stabilityguard, rollback": "FCL",
        "sherlorch": "FO",
        "arc-training": "FCL",
        "zclip": "F",
        "`SpikeDetection`": "CL",
        "six-sigma rule": "FCL",
        "`NanGuard()`": "FCLO",
    }


def test_restored_buffers_rescue_a_run_that_the_scaler_alone_loses():
    (scenario,) = (scenario for scenario in FAULTS if scenario.name == "Data: one NaN voxel")
    assert [judge(scenario, tool("")).rescued for tool in (Scaler, ScalerAndBuffers)] == [False, True]


def test_a_finite_fault_counts_as_rescued_only_near_the_dice_of_its_twin():
    (scenario,) = (scenario for scenario in FAULTS if scenario.name == "Finite: one image in other units, under SGD")
    unguarded, skipping = (judge(scenario, tool("")) for tool in (NoGuard, SixSigma))
    assert (marks(unguarded), unguarded.reported) == ("FC", False)
    assert (marks(skipping), skipping.reported) == ("FCL", True)
