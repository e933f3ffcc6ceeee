"""What the report, the summary and an incident's text say of alerts, validations, predictions and a run that died."""

import logging

import pytest
import torch

from monai_nanguard import StepGuard
from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.recorder import IncidentLog, Recorder
from monai_nanguard.report.training import write_report
from tests.report.browser import Page, count, open_in_chromium
from tests.report.records import incident, write_run
from tests.support import warnings_in

ALERT_MARK = (219, 39, 119)


def alert(iteration=40, **evidence):
    seen = {"symptom": "the gradient norm jumped from 1.4 to 79", "before_file": "before_25.pt", **evidence}
    return incident(iteration, "mask_255.nii", evidence=seen, action="warned", cause="spike", advice="Map 255 to 1.")


def excluded(name):
    return incident(3, name, evidence={"phase": "validation"}, action="excluded")


def failed(name, iteration=3):
    return incident(iteration, name, evidence={"phase": "inference"})


def both(folder, capsys):
    """The text of the page and of the terminal."""
    return Page(write_report(folder, show=True).read_text(encoding="utf-8")).text, capsys.readouterr().out


def test_an_alert_leads_and_is_marked_on_the_curves(tmp_path, capsys):
    write_run(tmp_path, [incident(7), alert()], bad_steps=1, alerts=1)
    for text in both(tmp_path, capsys):
        assert "The guard gave 1 alert, and did not act on it" in text and "1 of 100 steps were bad; alerts: 1." in text
        assert text.index("Map 255 to 1.") < text.index("bad_input") and "before_25.pt" in text
    page, _ = open_in_chromium(tmp_path / "report.html")
    assert count(page.pictures[0], ALERT_MARK) > 20 and "1 alert in order" in page.text


@pytest.mark.parametrize("action", ["rolled_back", "voided", "stopped"])
def test_something_worse_leads_before_an_alert(action, tmp_path, capsys):
    write_run(tmp_path, [alert(), incident(60, action=action)], bad_steps=1, alerts=1)
    for text in both(tmp_path, capsys):
        assert text.index("bad_input") < text.index("spike (alert)")


def test_alerts_alone_make_a_report(tmp_path, capsys):
    write_run(tmp_path, [alert()], steps=0)
    assert all("gave 1 alert" in text and "mask_255.nii" in text for text in both(tmp_path, capsys))


def test_void_validations_and_excluded_cases_are_listed_with_their_files(tmp_path, capsys):
    void = incident(2, action="voided", samples=(), evidence={"files": ["v1.nii", "v2.nii"]})
    write_run(tmp_path, [void, excluded("torn.nii")], bad_steps=0, validations=20, voided=1, excluded=1)
    for text in both(tmp_path, capsys):
        assert "validations voided: 1; cases excluded from validation: 1." in text
        voids, cases = text.partition("Void validations")[2].split("Cases excluded from validation")
        assert "v1.nii" in voids and "v2.nii" in voids and "torn.nii" in cases


def test_failed_predictions_are_an_error_and_no_training_is_spoken_of(tmp_path, capsys):
    write_run(tmp_path, [failed("a.nii"), failed("b.nii")], steps=0, predictions=30, failed_predictions=2)
    for text in both(tmp_path, capsys):
        assert "2 of 30 predictions failed." in text and "steps" not in text and "training" not in text
        assert "a.nii" in text.partition("Failed predictions")[2] and "b.nii" in text.partition("Failed predictions")[2]
    assert 'class="card verdict error"' in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("counts", "words"),
    [({"predictions": 30}, "No failed predictions"), ({"validations": 2}, "0 of 2 validations were void.")],
)
def test_a_healthy_run_without_training(counts, words, tmp_path, capsys):
    write_run(tmp_path, steps=0, **counts)
    assert all(words in text for text in both(tmp_path, capsys))


def test_a_run_that_died_is_never_called_healthy(tmp_path, capsys):
    guard = StepGuard(output_dir=tmp_path)
    step = guard(lambda x: x @ torch.ones(2))
    step(torch.ones(2))
    with pytest.raises(RuntimeError):
        step(torch.ones(3))
    guard._run[0].close()
    write_run(tmp_path, run="a later, healthy run")
    for text in both(tmp_path, capsys):
        assert text.index("ended with RuntimeError") < text.index("The run died of an exception") < text.index("No bad")


def test_a_stop_of_an_earlier_release_gets_the_dominant_cause_too(tmp_path, capsys):
    steps = [incident(step, cause="divergence", advice="Lower the learning rate.") for step in range(1, 10)]
    write_run(tmp_path, [*steps, incident(10, action="stopped", cause="unknown", advice="Set output_dir.")])
    for text in both(tmp_path, capsys):
        assert text.index("divergence. It caused 9 of the 10 bad steps") < text.index("unknown")


def test_an_incident_says_what_became_of_what():
    starts = [str(one).partition(":")[0] for one in (alert(), excluded("a"), failed("a"), incident(action="voided"))]
    assert starts == [
        "Iteration 40 (epoch 1), alert",
        "Iteration 3 (epoch 1), case excluded from validation",
        "Iteration 3 (epoch 1), prediction failed",
        "Iteration 7 (epoch 1) validation voided",
    ]


def test_each_failed_prediction_is_logged_up_to_a_limit_and_all_are_in_the_summary(caplog):
    recorder, log = Recorder(None, 0), IncidentLog()
    recorder.tally.predictions, recorder.tally.failed_predictions = 1000, 150
    with caplog.at_level(logging.INFO, "monai_nanguard"):
        for number in range(150):
            recorder.record(failed(f"{number}.nii", number), log)
        recorder.close()
    assert [f"{number}.nii" in line for number, line in enumerate(warnings_in(caplog))] == [True] * 100
    assert "Summary: 150 of 1,000 predictions failed.\n  150 x bad_input (prediction failed): 0.nii" in caplog.text


def test_a_validation_is_marked_at_the_training_step_before_it(tmp_path):
    recorder = Recorder(OutputFolder(tmp_path), 0)
    for step in range(1, 101):
        recorder.add_point(step, 1 / step, None, None)
    recorder.record(incident(2, run=recorder.id, action="voided"), IncidentLog())
    (picture,) = Page(write_report(tmp_path).read_text(encoding="utf-8")).pictures
    columns = (picture == (100, 116, 139)).all(axis=-1).nonzero()[1]
    assert columns.min() > 0.9 * picture.shape[1]
