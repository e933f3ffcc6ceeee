import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from torch.optim import SGD

from monai_nanguard import NanGuard, NanGuardError, StepGuard
from monai_nanguard.incidents.files import read_incidents, read_runs
from monai_nanguard.report.training import write_report
from tests.support import NAN, make_batches, make_net, make_step, make_trainer, nan_gradient, warnings_in

FORMAT_1 = Path(__file__).parent / "format_1"


def run(folder, **options):
    net = make_net()
    batches = make_batches(6, {2})
    batches[3][1].zero_()
    trainer = make_trainer(
        net, SGD(net.parameters(), 0.01), lambda p, y: (p - y).abs().mean() + (0 if y.any() else nan_gradient(p))
    )
    guard = NanGuard(output_dir=folder, **options).attach(trainer)
    assert trainer.run(batches).iteration == 6
    return guard


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON.")


def test_incidents_come_back_whole_from_strict_json(tmp_path):
    guard = run(tmp_path / "new" / "folder")
    file = tmp_path / "new" / "folder" / "incidents.jsonl"
    assert [json.loads(line, parse_constant=refuse)["format"] for line in file.read_text().splitlines()] == [1, 1]
    assert read_incidents(file) == guard.incidents

    (recorded,) = read_runs(file.parent)
    assert [point.loss is None for point in recorded.points] == [False, True, False, False, False, False]
    assert (recorded.tally.steps, recorded.tally.bad_steps) == (6, 2)
    assert not (file.parent / "batches").exists()


def test_a_nan_in_the_evidence_is_written_as_text(tmp_path):
    net = make_net()
    optimizer = SGD(net.parameters(), 0.1)
    step = StepGuard(output_dir=tmp_path)(make_step(net, optimizer))
    optimizer.param_groups[0]["lr"] = NAN
    with pytest.raises(NanGuardError):
        step(make_batches(1)[0])
    record = json.loads((tmp_path / "incidents.jsonl").read_text(), parse_constant=refuse)
    assert record["evidence"]["learning_rates"] == ["nan"]


def test_nothing_is_written_without_an_output_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(None).incident_count == 2
    assert list(tmp_path.iterdir()) == []


def test_a_torn_line_costs_only_itself(tmp_path):
    first, file = run(tmp_path), tmp_path / "incidents.jsonl"
    file.write_bytes(file.read_bytes()[:-40])
    assert read_incidents(file) == first.incidents[:1]
    second = run(tmp_path)
    assert [recorded.incidents for recorded in read_runs(tmp_path)] == [
        tuple(first.incidents[:1]),
        tuple(second.incidents),
    ]


@pytest.mark.parametrize("trouble", ["full disk", "not a folder"])
def test_a_failing_disk_gives_one_warning(trouble, tmp_path, caplog):
    folder = tmp_path / "out"
    if trouble == "full disk":
        folder.mkdir()
        for name in ("incidents.jsonl", "history.jsonl", "batches"):
            (folder / name).symlink_to("/dev/full")
    else:
        folder.touch()
    assert run(folder, save_batch=True).incident_count == 2
    assert sum("Cannot write" in message for message in warnings_in(caplog)) == 1


def test_a_later_format_is_refused_by_name(tmp_path):
    (tmp_path / "incidents.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(NanGuardError, match="format 2.*upgrade"):
        read_runs(tmp_path)
    with pytest.raises(NanGuardError, match="format 2.*upgrade"):
        NanGuard().load_state_dict({"format": 2})


def test_the_first_three_batches_are_saved_and_load_safely(tmp_path):
    guard = StepGuard(output_dir=tmp_path, save_batch=True)
    step = guard(lambda batch: batch["image"].sum())
    images = torch.rand(2, 1, 3, 3)
    images[1, 0, 0, 0] = NAN
    cases = [
        {"image": MetaTensor(image, meta={"filename_or_obj": "a.nii"}), "size": image.numpy()[0, 0]} for image in images
    ]
    for _ in range(5):
        step({**list_data_collate(cases), "path": Path("a"), "reader": object()})

    assert len(list((tmp_path / "batches").iterdir())) == 3
    file = tmp_path / guard.incidents[0].evidence["batch_file"]
    saved = torch.load(file, weights_only=True)
    torch.testing.assert_close(saved["batch"]["image"], images, equal_nan=True)
    assert (saved["format"], saved["names"]) == (1, ["a.nii", "a.nii"])
    assert [(field["key"], field["sample"]) for field in saved["fields"]] == [("image", 1)]
    assert os.stat(file).st_mode & 0o077 == 0


def test_a_plain_loop_gets_its_summary_and_curves_when_the_program_ends(tmp_path):
    script = (
        "from monai_nanguard import StepGuard\n"
        "step = StepGuard(output_dir='.')(lambda loss: loss)\n"
        "[step(loss) for loss in (1.0, float('nan'), 2.0)]"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "nanguard: Summary: 1 of 3 steps were bad." in result.stderr and not result.stdout
    assert [point.loss for point in read_runs(tmp_path)[0].points] == [1.0, None, 2.0]


def test_files_of_format_1_open_whole(tmp_path):
    """These files were written by the first release, and must never be changed."""
    (recorded,) = read_runs(FORMAT_1)
    lines = [json.loads(line) for line in (FORMAT_1 / "incidents.jsonl").read_text().splitlines()]
    assert [incident.evidence for incident in recorded.incidents] == [line["evidence"] for line in lines]
    first, second = recorded.incidents
    assert (first.iteration, first.action, first.cause, first.samples[0].name) == (
        2,
        "skipped",
        "bad_input",
        "case_1.nii.gz",
    )
    assert (second.origin.phase, second.origin.op, second.origin.source) == ("backward", "SqrtBackward0", "train.py:9")
    assert (len(recorded.points), recorded.tally.bad_steps) == (4, 2)

    guard, state = NanGuard(), json.loads((FORMAT_1 / "state_dict.json").read_text())
    guard.load_state_dict(state)
    assert state.items() <= guard.state_dict().items()
    assert (guard.lr_factor, guard.incident_count) == (0.25, 21)

    saved = torch.load(FORMAT_1 / first.evidence["batch_file"], weights_only=True)
    assert saved["names"] == ["case_1.nii.gz"] and saved["batch"]["image"].isnan().all()
    assert "case_1.nii.gz" in write_report(FORMAT_1, tmp_path / "report.html").read_text(encoding="utf-8")
