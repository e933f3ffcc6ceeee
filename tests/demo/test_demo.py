"""The demo as a user runs it. One real run serves most of the tests."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_nanguard.demo import training
from monai_nanguard.demo.run import run_demo
from monai_nanguard.errors import NanGuardError
from tests.cli.command import in_new_process
from tests.support import assert_identical, is_finite

ROW = re.compile(r"^(\S.*?) +(\d+) of (\d+) +(finite|NaN) +(\d\.\d\d) *$", re.MULTILINE)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    place = tmp_path_factory.mktemp("demo")
    outcome = in_new_process("demo", cwd=place)
    assert outcome.status == 0, outcome.err
    return outcome, place / "nanguard_demo"


def test_the_table_tells_what_each_guard_saved(demo):
    outcome, folder = demo
    rows = [(int(done), int(planned), state, float(dice)) for _, done, planned, state, dice in ROW.findall(outcome.out)]
    stock, safe, mended, guarded, unedited = rows
    incidents = (folder / "nan_guard" / "incidents.jsonl").read_text().splitlines()
    first_bad = json.loads(incidents[0])["iteration"]
    assert [json.loads(line)["action"] for line in incidents] == ["skipped", "excluded"]

    assert [row[0] for row in rows[:4]] == [first_bad, first_bad - 1, mended[1], guarded[1] - 1]
    assert [row[2] for row in rows] == ["NaN", "finite", "finite", "finite", "finite"]
    assert stock[3] == 0 and max(safe[3], 0.8) < min(mended[3], guarded[3], unedited[3])
    checkpoints = [torch.load(folder / way.checkpoint, weights_only=True) for way in training.WAYS]
    assert [is_finite(weights) for weights in checkpoints] == [False, True, True, True]


def test_the_plain_script_knows_no_guard_and_ends_with_the_weights_of_the_guarded_engine(demo):
    outcome, folder = demo
    assert "nanguard" not in Path(training.__file__).with_name("plain_script.py").read_text()
    engines, scripts = ROW.findall(outcome.out)[-2:]
    assert "nanguard run" in scripts[0] and scripts[1:] == engines[1:]
    assert_identical(*(torch.load(folder / name, weights_only=True) for name in ("unedited.pt", "nan_guard.pt")))


def test_a_mask_of_255_is_named_and_the_guard_saves_the_run(demo):
    text = " ".join(demo[0].out.split())
    unguarded, guarded = map(float, re.search(r"Dice: (\S+) without the guard, and (\S+)", text).groups())
    assert unguarded + 0.2 < guarded and re.search(r"Iteration 70 skipped.*spike.*case_\d+.nii.gz reaches 255", text)


def test_it_names_the_files_that_it_damaged_and_no_others(demo):
    outcome, folder = demo
    images, truncated = {}, []
    for file in sorted((folder / "cases" / "images").iterdir()):
        try:
            images[file.name] = nib.load(file).get_fdata()
        except EOFError:
            truncated.append(file.name)
    *with_nan, validation = [name for name, voxels in images.items() if np.isnan(voxels).any()]
    blank = [name for name, voxels in images.items() if not voxels.any()]
    text = " ".join(outcome.out.split())
    assert f"injected: {' and '.join(with_nan)} are NaN outside the brain mask, {blank[0]} is blank" in text
    assert f"{' and '.join(truncated)} is truncated, and the validation case {validation} has" in text
    assert len(blank) == 1 and "not accuracy" in text


def test_it_ends_with_an_incident_and_its_report(demo):
    outcome, folder = demo
    guilty = re.search(r"Cause: bad_input.*\n  Samples: (\S+)", outcome.out)[1]
    assert np.isnan(nib.load(folder.parent / guilty).get_fdata()).any()
    page = (folder.parent / re.search(r"Report: +(\S+)", outcome.out)[1]).read_text()
    assert guilty in page
    assert "192/192" in outcome.err and "Cause" not in outcome.err


def test_a_second_run_replaces_only_the_first_ones_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training, "_EPOCHS", 2)
    own = [tmp_path / name for name in ("notes.pt", "cases/images/mine.nii.gz", "nan_guard/batches/mine.pt")]
    for file in own:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")

    def run():
        run_demo(tmp_path)
        lines = (tmp_path / "nan_guard" / "incidents.jsonl").read_text().splitlines()
        return capsys.readouterr().out, len(lines), len(list(tmp_path.rglob("*")))

    assert run() == run()
    assert [file.read_text() for file in own] == ["mine"] * 3


def test_a_file_that_no_demo_wrote_is_not_overwritten(tmp_path):
    (tmp_path / "training.log").write_text("mine")
    with pytest.raises(NanGuardError, match=r"would overwrite .*training\.log.*--output-dir"):
        run_demo(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NanGuardError, match=r"Cannot write .*file.*--output-dir"):
        run_demo(tmp_path / "file")


def test_without_nilearn_it_says_what_to_install_and_writes_nothing(tmp_path):
    program = "import sys; sys.modules['nilearn'] = None; from monai_nanguard.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'monai-nanguard[demo]'" in done.stderr
    assert not list(tmp_path.iterdir())


def test_it_ends_with_its_verdict(demo):
    outcome, folder = demo
    verdict = in_new_process("status", "nanguard_demo/nan_guard", cwd=folder.parent)
    assert verdict.status == 0 and outcome.out.endswith(verdict.out) and "Verdict" not in outcome.err
    assert [line.split()[0][-14:-7] for line in verdict.out.partition("Files to fix:\n")[2].splitlines()] == [
        f"case_{index:02}" for index in (1, 7, 43, 58, 21)
    ]
