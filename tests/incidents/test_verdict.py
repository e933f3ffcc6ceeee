"""The verdict on real runs: whether their result can be used, and which files are to be fixed."""

import gc
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from ignite.engine import Events, create_supervised_evaluator
from monai.data import DataLoader, Dataset
from monai.transforms import LoadImaged, RandSpatialCropd, ScaleIntensityRanged
from torch.optim import SGD, Adam

from monai_nanguard import (
    CheckVolumed,
    FillNonFinited,
    NanGuard,
    NanGuardError,
    StepGuard,
    guard_training,
    replay_incident,
)
from monai_nanguard.incidents.process import SETTINGS
from monai_nanguard.report.training import write_report
from tests.cli.command import COMMAND, runner
from tests.data.damaged import KEYS, damage, dataset, fit_inline, make_network, save, shuffled, write_cases
from tests.data.test_entry_points import bundle, engine, lightning_trainer, script
from tests.report.browser import open_in_chromium
from tests.support import NAN, make_batches, make_net, make_step, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")
STORED = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def new_job(tmp_path, monkeypatch):
    """Returns what makes the runs after it those of another job."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

    def begin():
        monkeypatch.setenv(SETTINGS, json.dumps({"job": secrets.token_hex(4)}))

    begin()
    return begin


@pytest.fixture
def nanguard(monkeypatch, capsys):
    return runner(monkeypatch, capsys)


@pytest.fixture
def status(nanguard):
    def of(*folders):
        gc.collect()
        outcome = nanguard("status", *folders or ["run"], "--json")
        verdict = json.loads(outcome.out)
        assert outcome.status == (not verdict["trusted"]) == bool(verdict["reasons"])
        return verdict

    return of


def files_of(verdict):
    return {file["name"]: (file["use"], file["fault"], file["action"], file["times"]) for file in verdict["files"]}


def train(batches, optimizer=Adam, **options):
    net = make_net()
    with suppress(NanGuardError), guard_training(output_dir="run", **options) as guard:
        list(map(make_step(net, optimizer(net.parameters(), 1e-3)), batches))
    return guard


def test_a_clean_job(status):
    train(make_batches(5))
    runs = [{"name": "Sequential", "steps": 5, "bad_steps": 0, "ended": "finished"}]
    assert status() == {"format": 1, "trusted": True, "reasons": [], "runs": runs, "files": [], "fixes": []}


@pytest.mark.parametrize("fit", [script, engine, lightning_trainer, bundle])
def test_a_rescued_job_is_trusted_and_lists_each_file_once(fit, status):
    training, validation = write_cases(12), write_cases(4, "val")
    files = damage(training[5]["image"], "truncated"), damage(validation[1]["image"], "nan")
    blank = damage(training[7]["image"], "blank")
    fit(training, validation)
    verdict = status()
    assert verdict["trusted"] and len(verdict["runs"]) == 1
    assert [file["index"] for file in verdict["files"]] == [5, 1, 7]
    found = files_of(verdict)
    assert found[files[0]] == ("training", "unreadable", "replaced", 4)
    assert found[files[1]] == ("validation", "nan", "replaced" if fit is script else "excluded", 4)
    assert found[blank] == ("training", "blank", "none", 4)


@pytest.mark.parametrize(
    ("steps", "bad", "trusted"), [(16, 16, False), (4, 4, False), (60, 10, True), (60, 11, False), (120, 11, True)]
)
def test_many_bad_steps_spoil_it(steps, bad, trusted, status):
    train(make_batches(steps, range(steps - bad + 1, steps + 1)))
    assert status()["trusted"] == trusted


@pytest.mark.parametrize(("count", "damaged", "trusted"), [(12, 2, True), (12, 3, False), (30, 3, True)])
def test_many_damaged_samples_spoil_it(count, damaged, trusted, status):
    cases = write_cases(count)
    for case in cases[:damaged]:
        damage(case["image"], "missing")
    script(cases, write_cases(2, "val"))
    assert status()["reasons"] == ([] if trusted else ["3 of the 12 samples of the training data were damaged."])


def test_five_folds_are_named_and_the_file_that_hit_all_of_them_is_listed_once(status):
    cases = write_cases(15)
    file = damage(cases[4]["image"], "truncated")
    with guard_training(output_dir="run"):
        for fold in range(5):
            training = [case for index, case in enumerate(cases) if index % 5 != fold]
            fit_inline(shuffled(dataset(training)), DataLoader(dataset(cases[fold::5])), epochs=2)
    verdict = status()
    assert verdict["trusted"] and files_of(verdict) == {file: ("training", "unreadable", "replaced", 10)}
    assert [run["name"] for run in verdict["runs"]] == [f"Conv2d, run {number} of 5" for number in range(1, 6)]
    page, _ = open_in_chromium(write_report("run"))
    assert page.text.index("You can use") < page.text.index("run 5 of 5") < page.text.index(file)


def test_folds_with_folders_of_their_own_are_judged_together(status, new_job):
    for fold, bad in enumerate([(), range(1, 6), ()]):
        new_job()
        train(make_batches(5, bad))
        shutil.move("run", f"folds_{fold}")
    assert status("folds_0", "folds_2")["trusted"]
    assert status(".")["reasons"][0].startswith("Sequential, run 2 of 3: 5 of its 5 steps were bad")


def test_a_clean_rerun_leads(status, new_job, nanguard):
    train(make_batches(3, {2}), policy="stop")
    assert status()["runs"][0]["ended"] == "stopped"
    new_job()
    train(make_batches(3))
    assert status()["trusted"] and len(status()["runs"]) == 1
    text = nanguard("report", "run").out
    assert text.startswith("Verdict: You can use") and text.index("No bad steps") < text.index("earlier jobs")


def test_fills_in_workers_are_listed_and_ordinary_blank_crops_are_not(status):
    cases = write_cases(8)
    half = torch.arange(8.0).expand(8, 8) * (torch.arange(8) > 4)
    save(cases[0]["image"], half), save(cases[0]["label"], half > 5)
    with_nan, with_inf = (
        damage(cases[1]["image"], "nan"),
        save(cases[2]["image"], torch.rand(8, 8) / (1 - torch.eye(8))),
    )
    checks = FillNonFinited("image"), RandSpatialCropd(KEYS, 4), CheckVolumed("image", action="flag")
    with guard_training(output_dir="run"):
        fit_inline(
            shuffled(Dataset(cases, [LoadImaged(KEYS, ensure_channel_first=True), *checks]), num_workers=1), epochs=6
        )
    assert files_of(status()) == {
        with_nan: ("training", "nan", "filled", 6),
        with_inf: ("training", "inf", "filled", 6),
    }


def test_inputs_that_are_nearly_all_blank_get_an_alert(status):
    wrong_window = ScaleIntensityRanged("image", 100, 200, 0, 1, clip=True)
    with guard_training(output_dir="run") as guard:
        fit_inline(shuffled(dataset(write_cases(8), wrong_window)))
    assert [alert.cause for alert in guard.alerts] == ["blank_input"]
    assert "Nearly all inputs were blank: 32 of the 32" in status()["reasons"][0]


@pytest.mark.parametrize(("void", "trusted"), [(2, True), (3, False)])
def test_only_a_last_validation_that_is_void_spoils_it(void, trusted, status):
    net = make_net()
    trainer, evaluator = make_trainer(net, Adam(net.parameters())), create_supervised_evaluator(net)
    NanGuard(output_dir="run", bad_cases="void").attach(trainer).attach(evaluator)
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: evaluator.run(make_batches(1, {1} if trainer.state.epoch == void else ()))
    )
    trainer.run(make_batches(4), max_epochs=3)
    assert status()["trusted"] == trusted
    assert f"2 of 3. Not those after step {4 * void}." in write_report("run").read_text(encoding="utf-8")


def test_a_test_set_that_got_a_substitute_spoils_it(status):
    cases, network = write_cases(4, "test"), make_network()
    file = damage(cases[2]["image"], "nan")
    with guard_training(output_dir="run"):
        fit_inline(shuffled(dataset(write_cases(4))), network=network)
        with torch.no_grad():
            list(DataLoader(dataset(cases)))
    assert status()["reasons"] == [
        f"After the last training step, another case took the place of {file}, so that result lacks it."
    ]


@pytest.mark.parametrize("kind", ["nan", "truncated"])
def test_a_missing_prediction_spoils_it_although_the_script_goes_on(kind, status):
    scans, network = [{"image": case["image"]} for case in write_cases(4)], make_network().eval()
    file = damage(scans[2]["image"], kind)
    with guard_training(output_dir="run"), torch.no_grad(), suppress(NanGuardError):
        for batch in DataLoader(dataset(scans)):
            network(batch["image"])
    verdict = status()
    assert "no prediction" in verdict["reasons"][0] and files_of(verdict)[file][0] == "inference"


@pytest.mark.parametrize("steps_after", [0, 1])
def test_a_bad_prediction_spoils_it_if_no_training_follows(steps_after, status):
    net = make_net()
    with guard_training(output_dir="run"):
        step = make_step(net, Adam(net.parameters()))
        list(map(step, make_batches(2)))
        with torch.no_grad():
            net.eval()(torch.full((1, 4), NAN))
        for batch in make_batches(steps_after):
            step(batch)
    assert status()["trusted"] == bool(steps_after)


@pytest.mark.parametrize("ends", [False, True])
def test_a_stall_spoils_it_only_if_it_is_left_standing(ends, status):
    net, guard = make_net(), StepGuard(output_dir="run")
    optimizer = SGD(net.parameters(), 0.0)
    step = guard(make_step(net, optimizer))
    for number, batch in enumerate(make_batches(120)):
        optimizer.param_groups[0]["lr"] = 0.01 * (ends and number > 100)
        step(batch)
    assert [alert.cause for alert in guard.alerts] == ["stall"]
    del guard, step
    assert status()["reasons"] == ([] if ends else ["Sequential: Its stall was not undone."])


PROGRAM = """
import os, signal, sys
from tests.support import *
from monai_nanguard import NanGuard, StepGuard

net, ending, folder = make_net(), sys.argv[1], sys.argv[2] or None
if ending == "killed":
    trainer = make_trainer(net, torch.optim.Adam(net.parameters()))
    NanGuard(output_dir=folder).attach(trainer)
    trainer.run(os.kill(os.getpid(), signal.SIGKILL) for _ in "1")
step = StepGuard(output_dir=folder)(make_step(net, torch.optim.Adam(net.parameters())))
list(map(step, make_batches(3, {2} if ending == "rescued" else ())))
assert ending != "dies", "outside the step"
"""


@pytest.mark.parametrize(
    ("ending", "folder", "words"),
    [
        ("clean", "run", None),
        (
            "rescued",
            "",
            "Verdict: You can use what this job produced.\n  Runs:\n    Sequential: finished; steps: 3; bad",
        ),
        ("dies", "run", "Sequential: It ended with AssertionError: outside the step."),
        ("killed", "run", None),
    ],
)
def test_a_programs_standard_error_ends_with_the_verdict_if_anything_happened(
    ending, folder, words, status, monkeypatch
):
    monkeypatch.delenv(SETTINGS)
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    )
    done = subprocess.run([sys.executable, "-c", PROGRAM, ending, folder], capture_output=True, text=True)
    last = done.stderr.rpartition("nanguard: ")[2]
    assert (words in last and last.startswith("Verdict")) if words else "Verdict" not in done.stderr
    assert done.returncode == {"dies": 1, "killed": -signal.SIGKILL}.get(ending, 0)
    if folder:
        assert [run["ended"] for run in status()["runs"]] == [
            {"dies": "stopped", "killed": "open"}.get(ending, "finished")
        ]


def test_the_folders_of_the_first_release_get_a_verdict(status, tmp_path):
    shutil.copytree(STORED, "old", ignore=shutil.ignore_patterns("stopped_run"))
    old, stopped = status("old"), status(STORED / "stopped_run")
    assert old["runs"][0]["bad_steps"] > 0 and {file["fault"] for file in old["files"]} == {"nan"}
    assert "The guard stopped it" in stopped["reasons"][0] and stopped["runs"][0]["ended"] == "stopped"


def test_status_imports_no_torch():
    train(make_batches(3, {2}))
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "status", "run"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "monai_nanguard" in done.stderr and " torch" not in done.stderr


FOREIGN = [
    '{"format": 1}',
    '{"format": 2, "run": "a"}',
    '{"loss": 0.5}',
    '{"format": 1, "run": 7, "event": "start", "jobs": 3, "job": [], "iteration": "x", "points": 1, "tally": []}',
]


@pytest.mark.parametrize("kind", ["runs", "incidents", "history", "files"])
@pytest.mark.parametrize("line", ['{"format": 1, "run": "2', "\x00\x00[[[", *FOREIGN])
def test_a_torn_or_foreign_line_gives_a_clear_message(line, kind, nanguard):
    train(make_batches(3, {2}))
    with open(f"run/{kind}.jsonl", "a") as file:
        print(line, file=file)
    for command in ("status", "report"):
        status, out, err = nanguard(command, "run")
        assert "Traceback" not in err
        assert (status == 2 and "run" in err) if status else out.startswith("Verdict: You can use")
        assert not status or line in FOREIGN


@pytest.mark.parametrize("key", ["trained", "history", "lr_factor", "batch_types", "training_modes", "random"])
def test_a_saved_state_that_was_edited_gives_a_clear_message(key):
    net = make_net()
    step = make_step(net, Adam(net.parameters()))
    StepGuard(output_dir="run", save_state=True)(step)(make_batches(1, {1})[0])
    torch.save({**torch.load("run/states/iteration1.pt"), key: None if key != "batch_types" else 7}, "edited.pt")
    with pytest.raises(NanGuardError, match="edited.pt"):
        replay_incident("edited.pt", step, network=net)


@pytest.mark.parametrize("folder", ["gone", "."])
def test_no_such_run(folder, nanguard):
    status, out, err = nanguard("status", folder)
    assert (status, out) == (2, "") and "output_dir" in err


def test_names_stay_text_and_no_other_user_can_read_them(status, nanguard):
    name = 'DOE<b>\x1b[2J"\n' + os.fsdecode(b"\xe9")
    before = os.umask(0)
    try:
        Path("run").mkdir()
        Path("run/incidents.jsonl").touch()  # As an earlier release left it.
        net = make_net()
        with guard_training(output_dir="run"):
            step = make_step(net, Adam(net.parameters()))
            for x, y, _ in torch.utils.data.DataLoader(
                [(*batch, [name] * 6) for batch in make_batches(3, {2})], batch_size=None
            ):
                step((x, y))
        write_report("run")
    finally:
        os.umask(before)
    assert [file.name for file in Path("run").iterdir() if file.stat().st_mode & 0o007] == []
    assert list(files_of(status())) == [name]
    assert 'DOE<b>\\x1b[2J"\\n\\udce9 holds NaN' in nanguard("status", "run").out
    assert "DOE&lt;b&gt;" in Path("run/report.html").read_text(encoding="utf-8")
