"""By default, a damaged case costs that case."""

from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.metrics import Loss
from monai.data import ArrayDataset, DataLoader, ImageDataset, ThreadDataLoader
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointSaver, MetricsSaver, ValidationHandler
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceLoss
from monai.metrics import MSEMetric
from monai.transforms import Compose, EnsureChannelFirst, EnsureTyped, LoadImage, RandSpatialCropSamplesd
from torch import nn
from torch.utils.data import ConcatDataset

from monai_nanguard import CheckVolumed, NanGuard, SafeTerminateOnNan
from monai_nanguard.incidents.files import read_runs
from tests.handlers.volumes import KEYS, apart_from, blamed, make_evaluator, make_loader, make_segmenter, write_cases
from tests.support import NAN, actions, make_batches, make_net

mse = nn.functional.mse_loss


def metrics_of(evaluator):
    evaluator.run()
    return evaluator.state.metrics


def test_one_damaged_file_among_20_still_gives_a_best_model(tmp_path):
    cases, net = write_cases(tmp_path, 20, nan=[7]), make_segmenter()
    guard = NanGuard(output_dir=tmp_path / "out")
    saver = CheckpointSaver(tmp_path, {"net": net}, save_key_metric=True)
    evaluator = make_evaluator(make_loader(cases), net, val_handlers=[saver, guard])
    loss, optimizer = DiceLoss(to_onehot_y=True, softmax=True), torch.optim.Adam(net.parameters())
    handlers = [ValidationHandler(1, evaluator), guard]
    SupervisedTrainer("cpu", 3, make_loader(cases[:2]), net, optimizer, loss, train_handlers=handlers).run()

    assert len(list(tmp_path.glob("*.pt"))) == 1
    assert blamed(guard) == [("excluded", "image_7.nii.gz")] and guard.incidents[0].evidence["phase"] == "validation"
    (run,) = read_runs(tmp_path / "out")
    assert (run.tally.validations, run.tally.excluded, run.tally.voided) == (3, 1, 0)


LOADERS = {
    "single cases": {},
    "batches": {"batch_size": 4},
    "shuffled": {"batch_size": 3, "shuffle": True},
    "workers": {"batch_size": 3, "num_workers": 1, "persistent_workers": True, "shuffle": True},
    "a thread": {"batch_size": 2, "kind": ThreadDataLoader},
}


@pytest.mark.parametrize("loader", LOADERS)
def test_the_score_is_that_of_the_other_cases(loader, tmp_path):
    cases, guard = write_cases(tmp_path, 30, nan=[0], truncated=[2]), NanGuard()
    check = CheckVolumed("label")
    expected = metrics_of(make_evaluator(make_loader(apart_from(cases, {0, 2, 29}))))["dice"]
    cases[29]["label"] = cases[0]["image"]
    evaluator = make_evaluator(make_loader(cases, check, **LOADERS[loader]), val_handlers=[guard])
    for _ in range(2):
        assert metrics_of(evaluator) == {"dice": pytest.approx(expected), "nanguard_excluded": 3}
    assert sorted(blamed(guard)) == [("excluded", f"image_{index}.nii.gz") for index in (0, 0, 2)]  # One as a label.
    assert any("image_2.nii.gz cannot be read" in str(incident) for incident in guard.incidents)


def test_a_report_of_the_scores_has_the_right_file_in_each_row(tmp_path):
    def report(cases, folder, *guards):
        names = lambda batch: [sample["image"].meta for sample in batch]  # noqa: E731
        saver = MetricsSaver(str(tmp_path / folder), metric_details="*", batch_transform=names)
        windows = SlidingWindowInferer(4, 2)
        make_evaluator(make_loader(cases, batch_size=3), inferer=windows, val_handlers=[saver, *guards]).run()
        return (tmp_path / folder / "dice_raw.csv").read_text()

    cases = write_cases(tmp_path, 6, nan=[1])
    assert report(cases, "guarded", NanGuard()) == report(apart_from(cases, {1}), "clean")


@pytest.mark.parametrize("damage", ["nan", "truncated"])
def test_a_void_validation_names_the_option_that_leaves_the_case_out(damage, tmp_path):
    guard = NanGuard(bad_cases="void")
    loader = make_loader(write_cases(tmp_path, 4, **{damage: [1]}))
    assert metrics_of(make_evaluator(loader, val_handlers=[guard])) == {}
    assert blamed(guard) == [("voided", "image_1.nii.gz")] and 'bad_cases="exclude"' in str(guard.incidents[0])


def test_the_loader_raises_again_afterwards_and_under_the_policy_stop(tmp_path):
    loader = make_loader(write_cases(tmp_path, 3, truncated=[1]), num_workers=1, persistent_workers=True)
    make_evaluator(loader, val_handlers=[NanGuard()]).run()
    for run in (lambda: list(loader), make_evaluator(loader, val_handlers=[SafeTerminateOnNan()]).run):
        with pytest.raises(RuntimeError, match="LoadImaged"):
            run()


def test_a_bug_in_a_transform_passes(tmp_path):
    loader = make_loader(write_cases(tmp_path, 2), lambda sample: sample["imgae"])
    with pytest.raises(RuntimeError, match="applying transform"):
        make_evaluator(loader, val_handlers=[NanGuard()]).run()


@pytest.mark.parametrize(("count", "nan", "is_void"), [(4, 2, False), (5, 3, True), (2, 1, False), (1, 1, True)])
def test_too_many_damaged_cases_void_it(count, nan, is_void, tmp_path):
    guard = NanGuard()
    metrics = metrics_of(make_evaluator(make_loader(write_cases(tmp_path, count, range(nan))), val_handlers=[guard]))
    assert ("dice" not in metrics) == is_void
    if is_void:
        (incident,) = guard.incidents
        assert [Path(file).name for file in incident.evidence["files"]] == [f"image_{i}.nii.gz" for i in range(nan)]


def evaluated(net, batches, **options):
    evaluator = create_supervised_evaluator(net, {"loss": Loss(mse)})
    guard = NanGuard(**options).attach(evaluator)
    return evaluator.run(batches).metrics, guard


@pytest.mark.parametrize("beside", [None, "a damaged case", "its own NaN label"])
def test_a_failure_on_a_finite_input_always_voids(beside):
    batches = make_batches(9, {2} if beside == "a damaged case" else ())
    batches[1][0][4, 0] = 11
    if beside == "its own NaN label":
        batches[1][1][4] = NAN

    class Root(nn.Linear):
        def forward(self, x):
            return super().forward((10 - x).sqrt())

    net = Root(4, 1)
    metrics, guard = evaluated(net, batches)
    assert metrics == {} and actions(guard) == [(2, "voided")] and guard.incidents[0].cause == "unstable_op"


def test_a_finite_result_is_scored_whatever_the_input():
    class Tolerant(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    metrics, guard = evaluated(Tolerant(4, 1), make_batches(3, {1, 2, 3}))
    assert list(metrics) == ["loss"] and guard.incident_count == 0


def test_a_batch_that_cannot_be_split_goes_whole():
    net, batches = make_net(), make_batches(12, {2})
    evaluator = create_supervised_evaluator(net, {"loss": Loss(mse)}, prepare_batch=lambda batch, **_: batch[:2])
    expected = evaluator.run([batches[0], *batches[2:]]).metrics["loss"]
    evaluator = create_supervised_evaluator(net, {"loss": Loss(mse)}, prepare_batch=lambda batch, **_: batch[:2])
    guard = NanGuard().attach(evaluator)
    metrics = evaluator.run([(*batch, torch.zeros(7)) for batch in batches]).metrics
    assert metrics == {"loss": expected, "nanguard_excluded": 6} and "cannot be split" in str(guard.incidents[0])


def test_a_metric_inside_the_step_never_gets_the_damaged_case():
    net, metric, batches, calls = make_net().eval(), MSEMetric(), make_batches(3, {2}), []

    @torch.no_grad()
    def step(engine, batch):
        calls.append(len(batch[0]))
        metric(net(batch[0]), batch[1])

    evaluator = Engine(step)
    evaluator.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: calls.append(("done", len(evaluator.state.batch[0])))
    )
    guard = NanGuard().attach(evaluator)
    evaluator.run(batches)
    assert len(metric.get_buffer()) == 17 and metric.get_buffer().isfinite().all()
    assert calls == [6, ("done", 6), 6, 5, 1, ("done", 5), 6, ("done", 6)]
    assert guard.incidents[0].samples[0].index == 1


def test_a_healthy_validation_is_as_without_the_guard(tmp_path):
    def run(*guards):
        torch.manual_seed(3)
        evaluator = make_evaluator(make_loader(cases, shuffle=True), val_handlers=guards)
        return metrics_of(evaluator), evaluator.state.metric_details["dice"].tolist(), torch.rand(1)

    cases = write_cases(tmp_path, 5)
    assert run(NanGuard()) == run()


@pytest.mark.parametrize("options", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("bad_cases", ["exclude", "void"])
def test_a_case_that_has_lost_its_metadata_is_named_from_the_dataset(tmp_path, options, bad_cases):
    cases = write_cases(tmp_path, 20, nan=[7], truncated=[6] * (bad_cases == "exclude"))
    guard, loader = NanGuard(bad_cases=bad_cases), make_loader(cases, **options)
    loader.dataset.transform = Compose([loader.dataset.transform, EnsureTyped(KEYS, track_meta=False)])
    make_evaluator(loader, val_handlers=[guard]).run()
    assert max(blamed(guard))[1:] == ("image_7.nii.gz",)


def images_and_labels(cases):
    return [[case[key] for case in cases] for key in KEYS]


def from_arrays(cases):
    (images, labels), load = images_and_labels(cases), Compose([LoadImage(ensure_channel_first=True)])
    return ArrayDataset(images, load, labels, load)


def from_images(cases):
    return ImageDataset(*images_and_labels(cases), transform=EnsureChannelFirst(), seg_transform=EnsureChannelFirst())


@pytest.mark.parametrize(
    "dataset", [from_arrays, from_images, lambda cases: ConcatDataset([from_images(cases[:2]), from_arrays(cases[2:])])]
)
def test_an_unreadable_case_is_named_in_any_dataset_that_lists_files(tmp_path, dataset):
    evaluator = create_supervised_evaluator(nn.Conv3d(1, 1, 1), {"loss": Loss(mse)})
    guard = NanGuard().attach(evaluator)
    evaluator.run(DataLoader(dataset(write_cases(tmp_path, 4, truncated=[2])), batch_size=2))
    assert blamed(guard) == [("excluded", "image_2.nii.gz")]


@pytest.mark.parametrize(("nan", "action", "count"), [([3], "excluded", 1), ([1, 2, 3], "voided", None)])
def test_the_crops_of_one_file_are_one_case(tmp_path, nan, action, count):
    guard, loader = NanGuard(), make_loader(write_cases(tmp_path, 5, nan=nan), batch_size=2)
    loader.dataset.transform = Compose([loader.dataset.transform, RandSpatialCropSamplesd(KEYS, 4, 3)])
    assert metrics_of(make_evaluator(loader, val_handlers=[guard])).get("nanguard_excluded") == count
    assert [incident.action for incident in guard.incidents] == [action]


@pytest.mark.parametrize("damage", ["nan", "truncated"])
def test_the_handlers_at_the_end_get_the_last_good_batch_if_the_last_case_is_left_out(damage, tmp_path):
    evaluator, seen = (
        make_evaluator(make_loader(write_cases(tmp_path, 4, **{damage: [3]})), val_handlers=[NanGuard()]),
        [],
    )
    evaluator.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: seen.extend(evaluator.state.output + evaluator.state.batch)
    )
    evaluator.run()
    assert [Path(one["image"].meta["filename_or_obj"]).name for one in seen] == ["image_2.nii.gz"] * 2
