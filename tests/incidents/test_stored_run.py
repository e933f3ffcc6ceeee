"""The files of a run that was stopped, as a release of format 1 wrote them. They must never be changed."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from monai_nanguard import NanGuardError, StepGuard, replay_incident
from monai_nanguard.incidents.files import read_runs
from monai_nanguard.report.training import write_report
from tests.support import assert_identical

FOLDER = Path(__file__).parent / "format_1" / "stopped_run"


class Job:
    """The program that wrote the files."""

    def __init__(self):
        self.network = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 1))
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.02)

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(self.network(batch["image"]), batch["label"])
        loss.backward()
        self.optimizer.step()
        return loss.item()


def make_batch():
    image = torch.randn(2, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    return {"image": image, "label": (image > 0).float()}


def test_the_incidents_and_the_alert_open_whole(tmp_path):
    (run,) = read_runs(FOLDER)
    for records, name in ((run.incidents, "incidents.jsonl"), (run.alerts, "alerts.jsonl")):
        lines = [json.loads(line) for line in (FOLDER / name).read_text().splitlines()]
        assert [record.evidence for record in records] == [line["evidence"] for line in lines]
    assert [incident.action for incident in run.incidents] == ["skipped", "rolled_back", "stopped"]
    assert [(alert.iteration, alert.cause, alert.files) for alert in run.alerts] == [(45, "spike", ["case_45_a"])]
    assert (run.tally.steps, run.tally.rollbacks, run.tally.alerts) == (60, 1, 1)
    page = write_report(FOLDER, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "case_45_a" in page and "max_rollbacks=1 is used up" in page


@pytest.mark.parametrize(("name", "lr_factor"), [("last_good.pt", 0.5), ("before_45.pt", 1.0)])
def test_training_resumes_from_a_saved_model(name, lr_factor):
    saved, job, guard = torch.load(FOLDER / name, weights_only=True), Job(), StepGuard()
    job.network.load_state_dict(saved["networks"][0])
    job.optimizer.load_state_dict(saved["optimizers"][0])
    guard.load_state_dict(saved["guard"])
    saved["guard"]["finite_faults"].pop("is_early", None)  # It follows from the rest.
    assert_identical(guard.state_dict(), saved["guard"])
    assert guard(job.step)(make_batch()) < 0.3
    assert (saved["format"], saved["iteration"], guard.lr_factor) == (1, 41, lr_factor)


@pytest.mark.parametrize(("iteration", "cause"), [(5, "bad_input"), (55, "corrupt_state")])
def test_a_saved_state_replays(iteration, cause):
    job = Job()
    incident = replay_incident(FOLDER / f"states/iteration{iteration}.pt", job.step, network=job.network)
    assert (incident.iteration, incident.cause) == (iteration, cause)
    assert incident.files[-1] == f"case_{iteration}_b"


def test_a_resumed_guard_knows_what_was_usual_in_the_stored_run():
    state, job = json.loads((FOLDER / "state_dict.json").read_text()), Job()
    job.network.load_state_dict(torch.load(FOLDER / "last_good.pt", weights_only=True)["networks"][0])
    guard = StepGuard(finite_faults="act")
    guard.load_state_dict(state)
    assert guard.state_dict() == state
    batch = make_batch()
    batch["label"][0] *= 255
    assert guard(job.step)(batch) is None
    assert "the usual values stay within 0 to 1" in str(guard.incidents[0])


def test_a_newer_state_of_finite_faults_is_refused_and_changes_nothing():
    state, guard = json.loads((FOLDER / "state_dict.json").read_text()), StepGuard()
    state["finite_faults"]["detectors"]["format"], before = 2, guard.state_dict()
    with pytest.raises(NanGuardError, match="format 2.*upgrade"):
        guard.load_state_dict(state)
    assert guard.state_dict() == before
