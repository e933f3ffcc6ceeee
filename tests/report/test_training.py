import dataclasses
import json
import os

import pytest
import torch

from monai_nanguard import NanGuardError, StepGuard
from monai_nanguard.incidents.records import Origin
from monai_nanguard.report.pictures import COLOURS
from monai_nanguard.report.training import write_report
from monai_nanguard.scan.slices import INF, NAN
from tests.report.browser import Page, count, open_in_chromium
from tests.report.records import ADVICE, incident, write_batch, write_run
from tests.scan.samples import spoiled


def report(folder):
    return Page(write_report(folder).read_text(encoding="utf-8"))


def test_a_real_run_in_a_browser(tmp_path):
    network = torch.nn.Conv3d(1, 1, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)

    @StepGuard(network=network, optimizer=optimizer, output_dir=tmp_path, save_batch=True)
    def step(batch):
        optimizer.zero_grad()
        loss = network(batch["image"]).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for number in range(1, 31):
        step({"image": torch.tensor(spoiled(float("nan") if number == 12 else 1.0))[None, None]})
    page, screenshot = open_in_chromium(write_report(tmp_path))
    order = ["The guard caught 1 incident", "Fix:", "bad_input", "iteration 12", "Over time", "Saved batches"]
    places = [page.text.index(words) for words in order]
    assert places == sorted(places)
    assert len(page.pictures) == len(page.addresses) == 4
    assert count(screenshot, COLOURS[NAN]) > 5000 > count(screenshot, COLOURS[INF])


def test_names_stay_text_in_the_browser_and_the_terminal(tmp_path, capsys):
    name = '<img src=x><script>document.write("ran")</script>[red]{{ 7 }}$\\frac$\x1b[2J' + os.fsdecode(b"\xe9")
    write_run(tmp_path, [incident(name=name, advice=name, origin=Origin("forward", name)), incident(8, name)])
    page, _ = open_in_chromium(write_report(tmp_path, show=True))
    shown = name.replace("\x1b", "\\x1b").replace("\udce9", "\\udce9")
    assert "script" not in page.tags and page.tags.count("img") == 1 and shown in page.text
    out = capsys.readouterr().out
    assert shown in out and "\x1b" not in out


def test_a_healthy_run(tmp_path):
    write_run(tmp_path, overflows=3)
    page = report(tmp_path)
    assert "No bad steps 0 of 100 steps were bad; routine scaler overflows: 3." in page.text
    assert "Fix" not in page.text and len(page.pictures) == 1


def test_a_stop_leads_even_if_another_cause_is_more_frequent(tmp_path, capsys):
    stop = incident(50, action="stopped", cause="divergence", advice="Lower the learning rate.")
    write_run(tmp_path, [*map(incident, range(1, 20)), stop], stop_reason="3 rollbacks did not help")
    write_report(tmp_path, show=True)
    for text in (report(tmp_path).text, capsys.readouterr().out):
        assert "The guard stopped the run at iteration 50" in text and "3 rollbacks did not help" in text
        assert "20% of the steps were skipped" in text and "case_017.nii.gz (19" in text
        assert text.index("Lower the learning rate.") < text.index("bad_input")


def test_patterns_and_evidence_are_shown(tmp_path):
    seen = {"experiments": {"float32": "It is finite."}, "recent_losses": [0.5, float("inf")], "traces": ["A story."]}
    traits = {"bad": {"measured": 9, "empty_target": 9}, "good": {"measured": 91, "empty_target": 5}}
    write_run(tmp_path, [incident(step, evidence=seen) for step in range(9)], traits=traits)
    text = report(tmp_path).text
    assert all(
        words in text for words in ("all 9 bad steps had empty targets", "It is finite.", "0.5, inf", "A story.")
    )


def test_incidents_alone_with_no_evidence_and_a_torn_line(tmp_path, caplog):
    write_run(tmp_path, [dataclasses.replace(incident(), evidence={})], steps=0)
    with open(tmp_path / "incidents.jsonl", "a") as file:
        file.write('{"format": 1, "iterat')
    page = report(tmp_path)
    assert "caught 1 incident" in page.text and ADVICE in page.text and not page.pictures
    assert "line 2" in caplog.text


def test_history_alone_does_not_pass_for_healthy(tmp_path):
    write_run(tmp_path, bad_steps=2)
    assert "caught 2 incidents" in report(tmp_path).text


def test_the_runs_of_a_folder_of_the_first_release_are_one_job_and_none_is_lost(tmp_path, capsys):
    write_run(tmp_path, [incident(name="first.nii", run="a")], run="a")
    write_run(tmp_path, [incident(name="second.nii", run="b")], run="b")
    write_run(tmp_path, run="c")
    write_report(tmp_path, show=True)
    for text in (report(tmp_path).text, capsys.readouterr().out):
        assert text.index("first.nii") < text.index("second.nii") < text.index("Run 1 of 3: The guard caught")
        assert text.index("Run 2 of 3: The guard caught") < text.index("Run 3 of 3: No bad steps")


def test_very_many_incidents_make_a_small_page(tmp_path):
    line = {"format": 1, **dataclasses.asdict(incident())}
    with open(tmp_path / "incidents.jsonl", "w") as file:
        for step in range(20_000):
            print(json.dumps({**line, "iteration": step, "samples": [{"index": 0, "name": f"{step}.nii"}]}), file=file)
    write_run(tmp_path, steps=20_000, bad_steps=20_000)
    path = write_report(tmp_path)
    assert path.stat().st_size < 300_000 and "20,000 × bad_input" in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("tensor", "slices", "words"),
    [
        (torch.tensor(spoiled())[None].bfloat16(), 3, "bfloat16, 6 NaN"),
        (torch.tensor(spoiled(float("inf"))).permute(2, 0, 1), 1, "[4, :, :]"),
        (torch.zeros(1, 4, 4, 4, dtype=torch.bool), 3, "all values are 0"),
        (torch.tensor([[1.0, float("nan"), 3.0, 4.0]]), 0, "nan 3."),
        (torch.tensor(2), 0, "shape ()"),
        (torch.zeros(0, 6), 0, "shape (0, 6)"),
    ],
)
def test_saved_tensors_of_any_shape(tmp_path, tensor, slices, words):
    write_batch(tmp_path, tensor)
    page = report(tmp_path)
    assert len(page.pictures) == 1 + slices and words in page.text
    assert (tmp_path / "report.html").stat().st_mode & 0o077 == 0


def test_a_clean_label_is_cut_where_its_image_is_bad(tmp_path):
    write_batch(tmp_path, torch.ones(1, 12, 10, 8), torch.tensor(spoiled())[None])
    text = report(tmp_path).text
    assert text.index("field1") < text.index("field0") and text.count("[0, 3, :, :] [0, :, 3, :] [0, :, :, 4]") == 2


def test_a_batch_that_cannot_be_shown_costs_only_its_pictures(tmp_path):
    folder = tmp_path / "run"
    paths = [write_batch(folder, torch.ones(1, 4, 4), iteration=iteration) for iteration in range(4)]
    paths[0].unlink()
    paths[1].write_bytes(paths[1].read_bytes()[:100])
    paths[2].symlink_to(paths[2].rename(tmp_path / "outside.pt"))
    torch.save({"format": 2}, paths[3])
    write_run(folder, [incident(9, evidence={"batch_file": "../outside.pt"})])
    page = report(folder)
    assert len(page.pictures) == 1 and page.text.count("outside the output folder") == 2
    assert all(words in page.text for words in ("no longer there", "is damaged", "upgrade"))


def test_folders_with_no_records_say_what_to_name(tmp_path):
    with pytest.raises(NanGuardError, match="does not exist"):
        write_report(tmp_path / "gone")
    with pytest.raises(NanGuardError, match="only if it is given output_dir"):
        write_report(tmp_path)
    write_run(tmp_path / "eval")
    with pytest.raises(NanGuardError, match="Did you mean .*eval"):
        write_report(tmp_path)
    (tmp_path / "history.jsonl").write_text('{"format": 1}\n')
    with pytest.raises(NanGuardError, match="no guard wrote"):
        write_report(tmp_path)
    assert not (tmp_path / "report.html").exists()
