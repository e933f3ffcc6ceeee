"""The transforms together, in MONAI's pipelines, caches and loaders."""

from pathlib import Path

import pytest
import torch
from monai import transforms as mt
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor, PersistentDataset, decollate_batch

from monai_nanguard import CheckVolume, CheckVolumed, FillNonFinited, FlagZeroInputd, VolumeStatsd, trace_transforms
from tests.transforms.cases import KEYS, write_case, write_cases


def pipeline():
    return mt.Compose(
        [
            mt.LoadImaged(KEYS, ensure_channel_first=True),
            CheckVolumed(KEYS, action="flag"),
            FillNonFinited("image"),
            mt.Spacingd(KEYS, 1.5),
            mt.RandSpatialCropSamplesd(KEYS, 4, num_samples=2),
            FlagZeroInputd("image"),
        ]
    )


def assert_flags(batch):
    assert batch["image"].isfinite().all()
    assert batch["image_issues"] == ["", "", "nan", "nan", "blank", "blank"]
    assert batch["image_filled"].tolist() == [0, 0, 2, 2, 0, 0]
    assert batch["image_is_blank"].tolist() == [False] * 4 + [True] * 2


@pytest.fixture
def cases(tmp_path):
    return write_cases(tmp_path, [None, "nan", "blank"])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_flags_and_stories_come_out_of_workers(cases, context):
    dataset = Dataset(cases, trace_transforms(pipeline(), action="flag"))
    (batch,) = DataLoader(dataset, batch_size=3, num_workers=1, multiprocessing_context=context)
    assert_flags(batch)
    assert [bool(story) for story in batch["nanguard_trace"]] == [False] * 2 + [True] * 4
    third = decollate_batch(batch)[2]
    assert (third["image_issues"], third["image_filled"], third["image_is_blank"]) == ("nan", 2, False)


def test_the_whole_message_comes_out_of_a_worker(cases):
    batches = iter(DataLoader(Dataset(cases, [mt.LoadImaged(KEYS), CheckVolumed(KEYS)]), num_workers=1))
    with pytest.raises(RuntimeError, match=r"case_1.nii.gz, key 'image': 2 of 1,728 voxels are NaN.*\nPut FillNon"):
        list(batches)
    batches._shutdown_workers()  # Left to the garbage collector, this takes five seconds.


@pytest.mark.filterwarnings("error:Corrupt cache")
@pytest.mark.parametrize("persistent", [False, True])
def test_caching_goes_on_past_the_transforms(cases, tmp_path, persistent):
    dataset = PersistentDataset(cases, pipeline(), tmp_path / "c") if persistent else CacheDataset(cases, pipeline())
    assert_flags(next(iter(DataLoader(dataset, batch_size=3))))
    for case in cases:
        Path(case["image"]).unlink()
    assert_flags(next(iter(DataLoader(dataset, batch_size=3))))


def test_invertd_undoes_the_pipeline_around_them(tmp_path):
    steps = [mt.LoadImaged("image", ensure_channel_first=True), mt.SpatialPadd("image", 16), FillNonFinited("image")]
    compose = mt.Compose([*steps, CheckVolumed("image"), mt.Flipd("image"), FlagZeroInputd("image"), VolumeStatsd()])
    case = write_case(tmp_path, "a", "nan")
    sample = compose(case)
    restored = mt.Invertd("pred", compose, "image")({**sample, "pred": sample["image"].clone()})["pred"]
    assert torch.equal(restored, steps[0](case)["image"].nan_to_num())


@pytest.mark.parametrize("lazy", [True, None])
def test_the_detector_leaves_a_lazy_result_as_it_was(lazy):
    volume = torch.rand(1, 12, 12, 12)

    def run(*between):
        steps = [mt.Rotated("image", (0.3, 0, 0), lazy=True), *between, mt.Zoomd("image", 1.3, lazy=True)]
        return mt.Compose(steps, lazy=lazy)({"image": MetaTensor(volume)})["image"]

    assert not torch.equal(run(), run(mt.Identityd("image")))
    assert torch.equal(run(), run(CheckVolumed("image")))
    rotate, zoom = mt.Rotate((0.3, 0, 0), lazy=True), mt.Zoom(1.3, lazy=True)
    assert torch.equal(run(), mt.Compose([rotate, CheckVolume(action="flag"), zoom], lazy=lazy)(MetaTensor(volume)))


def test_the_others_see_the_current_voxels_in_a_compose_or_on_their_own(caplog):
    volume = torch.zeros(1, 8, 8, 8)
    volume[0, 0, 0, 0] = float("nan")
    crop = mt.CenterSpatialCropd("image", 4, lazy=True)
    for transform in (FlagZeroInputd("image"), FillNonFinited("image"), VolumeStatsd()):
        pending = crop({"image": MetaTensor(volume)})
        for result in (transform(pending), mt.Compose([crop, transform], lazy=True)({"image": MetaTensor(volume)})):
            assert result["image"].shape == (1, 4, 4, 4)
            assert result.get("image_is_blank", True)
            assert not result.get("image_filled")
        assert pending["image"].has_pending_operations
    assert caplog.text.count("1x4x4x4") == 2


@pytest.mark.parametrize("transform", [CheckVolumed, FillNonFinited, FlagZeroInputd, VolumeStatsd])
def test_what_is_no_array_gets_a_message_that_says_so(transform):
    with pytest.raises(TypeError, match=rf"{transform.__name__}: key 'image' is the path 'a.nii'.*after LoadImaged"):
        transform("image")({"image": Path("a.nii")})
    with pytest.raises(TypeError, match="key 'image' is a NoneType, not a tensor"):
        transform("image")({"image": None})
    with pytest.raises(TypeError, match="takes a dictionary, got a Tensor"):
        transform("image")(torch.ones(3))


def test_as_a_bundle_target():
    config = {"_target_": "monai_nanguard.CheckVolumed", "keys": ["image"], "checks": ["nan"], "action": "flag"}
    check = ConfigParser({"check": config}).get_parsed_content("check")
    assert check({"image": torch.tensor([float("nan")])})["image_issues"] == "nan"
