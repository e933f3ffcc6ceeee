"""In an inference, a bad case gets no output, and all others get theirs."""

import sys

import pytest
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator
from monai.handlers import ClassificationSaver, MeanDice, from_engine
from monai.inferers import sliding_window_inference
from monai.metrics import DiceMetric
from monai.transforms import SaveImage
from torch import nn

from monai_nanguard import NanGuard, SafeTerminateOnNan, TrainingStopped
from monai_nanguard.incidents.files import read_runs
from tests.handlers.volumes import (
    apart_from,
    blamed,
    make_loader,
    make_predictor,
    make_segmenter,
    masks_in,
    write_cases,
)
from tests.support import actions, make_batches, warnings_in


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_nan_case_gets_no_mask_and_the_others_get_theirs(batch_size, tmp_path, caplog):
    cases, guard = write_cases(tmp_path, 7, nan=[1], truncated=[4]), NanGuard(output_dir=tmp_path / "records")
    with pytest.raises(TrainingStopped, match="2 of 7 cases got no output"):
        make_predictor(make_loader(cases, batch_size=batch_size), tmp_path / "masks", val_handlers=[guard]).run()
    make_predictor(make_loader(apart_from(cases, {1, 4})), tmp_path / "clean").run()

    assert masks_in(tmp_path / "masks") == masks_in(tmp_path / "clean") and len(masks_in(tmp_path / "clean")) == 5
    assert blamed(guard) == [("skipped", "image_1.nii.gz"), ("skipped", "image_4.nii.gz")]
    assert f"2 of 7 cases got no output: {cases[1]['image']}, {cases[4]['image']}" in warnings_in(caplog)
    (run,) = read_runs(tmp_path / "records")
    assert (run.tally.predictions, run.tally.failed_predictions) == (7, 2)
    assert {incident.evidence["phase"] for incident in run.incidents} == {"inference"}


def test_raise_on_stop_waits_for_the_last_case(tmp_path):
    guard, loader = NanGuard(raise_on_stop=True), make_loader(write_cases(tmp_path, 3, nan=[0]))
    with pytest.raises(TrainingStopped, match="1 of 3 cases got no output: .*image_0"):
        make_predictor(loader, tmp_path / "masks", val_handlers=[guard]).run()
    assert len(masks_in(tmp_path / "masks")) == 2


def test_the_policy_stop_still_stops(tmp_path):
    guard = SafeTerminateOnNan()
    make_predictor(make_loader(write_cases(tmp_path, 4, nan=[1])), tmp_path / "masks", val_handlers=[guard]).run()
    assert list(masks_in(tmp_path / "masks")) == ["image_0.nii.gz"]
    assert guard.stopped and blamed(guard) == [("stopped", "image_1.nii.gz")]


def test_an_evaluator_with_metrics_voids_and_writes_no_bad_mask(tmp_path):
    guard, loader = NanGuard(bad_cases="void"), make_loader(write_cases(tmp_path, 3, nan=[1]))
    metric = {"dice": MeanDice(output_transform=from_engine(["pred", "label"]))}
    evaluator = make_predictor(loader, tmp_path / "masks", val_handlers=[guard], key_val_metric=metric)
    evaluator.run()
    assert list(masks_in(tmp_path / "masks")) == ["image_0.nii.gz"] and actions(guard) == [(2, "voided")]


class FailsOnLargeValues(nn.Linear):
    def forward(self, x):
        return super().forward((10 - x).sqrt())


def test_a_failure_of_the_model_costs_one_sample_and_no_replay_reaches_the_writer():
    net, batches, written = FailsOnLargeValues(4, 3), make_batches(2), []
    batches[0][0][2] = 11
    engine = Engine(torch.no_grad()(lambda engine, batch: written.extend(net(batch[0]).argmax(1).tolist())))
    guard = NanGuard(raise_on_stop=False).attach(engine, role="inference")
    engine.run(batches)
    images = torch.cat([images for images, _ in batches])
    assert written == net(images[images[:, 0] < 10]).argmax(1).tolist()
    (incident,) = guard.incidents
    assert (incident.action, incident.samples[0].index, incident.origin.op) == ("skipped", 2, "sqrt")


def test_a_writer_inside_the_step_gets_no_mask_whose_last_window_failed(device):
    class Roots(nn.Conv2d):
        def forward(self, x):
            return super().forward((10 - x).sqrt())

    net, images, written = Roots(1, 2, 1).to(device), torch.rand(3, 1, 1, 16, 16), []
    images[1, ..., -1, -1] = 11

    @torch.no_grad()
    def predict(engine, image):
        written.append((engine.state.iteration, sliding_window_inference(image.to(device), 8, 1, net).argmax(1)))

    engine = Engine(predict)
    NanGuard().attach(engine, role="inference")
    with pytest.raises(TrainingStopped, match="1 of 3 cases"):
        engine.run(images)
    assert [iteration for iteration, _ in written] == [1, 3]


@pytest.mark.parametrize("metric", [None, DiceMetric()])
def test_a_writer_inside_the_step_makes_an_inference_unless_a_metric_is_there_too(metric, tmp_path):
    net, save = make_segmenter().eval(), SaveImage(tmp_path / "masks", separate_folder=False, print_log=False)

    @torch.no_grad()
    def step(engine, batch):
        save(net.forward(batch["image"])[0].argmax(0, keepdim=True))
        if metric is not None:
            metric(batch["label"], batch["label"])

    engine = Engine(step)
    guard = NanGuard(bad_cases="void", raise_on_stop=False).attach(engine)
    engine.run(make_loader(write_cases(tmp_path, 3, nan=[1])))
    expected = (2, [(2, "skipped")]) if metric is None else (1, [(2, "voided")])
    assert (len(masks_in(tmp_path / "masks")), actions(guard)) == expected


@pytest.mark.parametrize("nan", [[1], [0, 1, 2]])
def test_a_table_of_classes_has_no_row_for_a_bad_case(nan, tmp_path):
    cases, net = write_cases(tmp_path, 3, nan), nn.Sequential(nn.Flatten(), nn.Linear(512, 2))
    names = lambda batch: [sample["image"].meta for sample in batch]  # noqa: E731
    saver = ClassificationSaver(str(tmp_path), batch_transform=names, output_transform=from_engine("pred"))
    SupervisedEvaluator(
        "cpu", make_loader(cases, batch_size=3), net, val_handlers=[saver, NanGuard(raise_on_stop=False)]
    ).run()
    rows = [line for file in tmp_path.glob("*.csv") for line in file.read_text().splitlines()]
    assert [row.split(",")[0] for row in rows] == [case["image"] for case in apart_from(cases, nan)]


def test_a_writer_of_the_users_makes_an_inference_whether_or_not_monai_was_imported(monkeypatch):
    class MaskWriter:
        def __call__(self, engine):
            written.append(engine.state.iteration)

    network, written = nn.Identity(), []
    engine = Engine(torch.no_grad()(lambda _, batch: network(batch)))
    engine.add_event_handler(Events.ITERATION_COMPLETED, MaskWriter())
    NanGuard().attach(engine)
    monkeypatch.delitem(sys.modules, "monai")
    with pytest.raises(TrainingStopped, match="1 of 3 cases got no output"):
        engine.run([torch.ones(1, 2), torch.full((1, 2), torch.nan), torch.ones(1, 2)])
    assert written == [1, 3]
