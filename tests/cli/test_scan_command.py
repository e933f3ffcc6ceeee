import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from monai_nanguard import ScanResult
from tests.cli.command import COMMAND, in_new_process
from tests.scan.samples import nifti, spoiled


def test_warnings_exit_0_and_errors_exit_1(nanguard):
    nifti("data/large.nii", spoiled(1e6))
    status, out, _ = nanguard("scan", "data", "--json", "scan.json")
    assert status == 0 and out.endswith("No errors, 1 warning in 1 case.\n")
    nifti("data/nan.nii", spoiled())
    status, out, _ = nanguard("scan", "data", "--json", "scan.json", "--html", "pages/scan.html")
    assert status == 1 and out.index("data/nan.nii") < out.index("data/large.nii") < out.index("FillNonFinited")
    assert ScanResult.load("scan.json").errors[0].file == "data/nan.nii"
    assert "data/nan.nii" in Path("pages/scan.html").read_text(encoding="utf-8")
    assert sorted(os.listdir("data")) == ["large.nii", "nan.nii"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "Name a file"),
        ("a.nii --draws 0", "draws must"),
        ("a.nii --set a=1", "--bundle"),
        ("--bundle list.json --set dataset_dir", "KEY=VALUE"),
        ("a.nii --json list.json", "no earlier report"),
        ("a.nii --html a.nii", "no earlier report"),
        ("a.nii --json .", "is a folder"),
        ("a.nii --json a.nii/scan.json", "not a writable folder"),
        ("a.nii --json x --html x", "both name"),
    ],
)
def test_a_scan_that_cannot_run_exits_2_and_overwrites_nothing(nanguard, arguments, words):
    nifti("a.nii")
    Path("list.json").write_text('["a.nii"]')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = nanguard("scan", *arguments.split())
    assert (status, out) == (2, "") and words in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def write_bundle(function):
    steps = [{"_target_": "LoadImaged", "keys": "image"}, {"_target_": "Lambdad", "keys": "image", "func": function}]
    data = "$[{'image': @dataset_dir + f'/{number}.nii'} for number in range(@cases)]"
    dataset = {"_target_": "Dataset", "data": data, "transform": {"_target_": "Compose", "transforms": steps}}
    config = {"imports": ["$import signal"], "dataset_dir": "/nowhere", "cases": 99, "train": {"dataset": dataset}}
    Path("train.json").write_text(json.dumps(config))
    return ["scan", "--bundle", "train.json", "--set", "dataset_dir=data", "--set", "cases=2"]


def test_a_bundle_with_overrides(nanguard):
    nifti("data/0.nii")
    nifti("data/1.nii", spoiled(0))
    status, out, _ = nanguard(*write_bundle("$torch.log"))
    assert status == 1 and "data/1.nii" in out and "Lambdad (position 1) made 6 Inf" in out


def test_ctrl_c_in_a_terminal_keeps_the_results_so_far(nanguard):
    nifti("data/0.nii", spoiled())
    nifti("data/1.nii")
    arguments = write_bundle("$lambda x: x if x.isnan().any() else (print('waiting', flush=True), signal.pause())")
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, *arguments, "--workers", "1", "--json", "scan.json"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        env={**os.environ, "TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        os.close(terminal)
        shown = b""
        try:
            while not (b"waiting" in shown and b"1/2" in shown):
                shown += os.read(screen, 4096)
        finally:
            os.killpg(process.pid, signal.SIGINT)
        out = process.communicate(timeout=60)[0]
    os.close(screen)
    assert process.returncode == 130 and "Interrupted after 1 of 2 cases. 1 error so far." in out
    assert ScanResult.load("scan.json").errors[0].file == "data/0.nii"


def test_a_name_that_the_terminal_cannot_encode(tmp_path):
    nifti(tmp_path / "患者.nii", spoiled())
    status, out, err = in_new_process("scan", tmp_path, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert (status, err) == (1, "") and "\\u60a3\\u8005.nii" in out
