"""What the tracing says."""

import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from monai_nanguard import BadVolumeError, FillNonFinited, NanGuardError, trace_transforms
from monai_nanguard.transforms.tracing import trace_sample
from tests.transforms.cases import KEYS, NAN, SPM_FILE, write_case

LOAD = mt.LoadImaged(KEYS, ensure_channel_first=True, allow_missing_keys=True)


def log_of_negative(volume):
    return torch.log(volume - 1.5)


def told(steps, sample, **options):
    """For each sample that comes out, the kind, transform and position of its events."""
    trace = trace_sample(steps, sample, **options)
    assert trace.error is None
    return [[(event.kind, event.transform, event.position) for event in events] for events in trace.events]


@pytest.fixture
def healthy(tmp_path):
    return write_case(tmp_path, "healthy")


@pytest.fixture
def with_nan(tmp_path):
    return write_case(tmp_path, "with_nan", "nan")


def test_a_fault_in_the_file_is_followed_through_spreading_and_hiding():
    compose = mt.Compose([LOAD, mt.NormalizeIntensityd("image"), mt.ThresholdIntensityd("image", 0.0)])
    story = (
        f"{SPM_FILE}, key 'image': the file, as read by LoadImaged (position 0), already holds 153 NaN of 1,071 "
        "voxels; NormalizeIntensityd (position 1) spread them, from 153 to 1,071 NaN of 1,071 voxels; "
        "ThresholdIntensityd (position 2) hid them, from 1,071 to 0 of 1,071 voxels; "
        "ThresholdIntensityd (position 2) blanked it: 1,071 equal voxels."
    )
    assert trace_transforms(compose, action="flag")({"image": SPM_FILE})["nanguard_trace"] == story
    with pytest.raises(BadVolumeError) as caught:
        trace_transforms(compose)({"image": SPM_FILE})
    assert str(caught.value).startswith(f"{story}\nPut FillNonFinited right after LoadImaged")


def test_a_clean_sample_has_an_empty_story_or_none(healthy, caplog):
    compose = mt.Compose([LOAD, mt.CropForegroundd(KEYS, "image"), mt.NormalizeIntensityd("image")])
    assert trace_transforms(compose, action="flag")(healthy)["nanguard_trace"] == ""
    assert list(trace_transforms(compose)(healthy)) == list(compose(healthy))
    assert not caplog.records


def test_a_fault_that_the_pipeline_made(healthy, caplog):
    steps = [LOAD, mt.Lambdad("image", log_of_negative)]
    with pytest.raises(BadVolumeError, match=r"Lambdad \(position 1\) made \d+ NaN.*\nThe pipeline made this"):
        trace_transforms(steps)(healthy)
    assert trace_transforms(steps, action="warn")(healthy)["nanguard_trace"] in caplog.messages[0]


@pytest.mark.parametrize("hider", [mt.AsDiscreted("image", threshold=1.5), mt.CastToTyped("image", torch.int16)])
def test_hiding(with_nan, hider):
    assert told([LOAD, hider], with_nan) == [[("file", "LoadImaged", "0"), ("hid", type(hider).__name__, "1")]]


@pytest.mark.parametrize("container", [mt.Compose, mt.OneOf, mt.SomeOf, mt.RandomOrder])
def test_positions_inside_containers(healthy, container):
    steps = [LOAD, mt.Compose([mt.Flipd(KEYS), container([mt.Lambdad("image", log_of_negative)])])]
    assert told(steps, healthy) == [[("made", "Lambdad", "1.1.0")]]


def test_one_of_blames_the_branch_that_ran(healthy):
    compose = mt.Compose([LOAD, mt.OneOf([mt.Flipd(KEYS), mt.Lambdad("image", log_of_negative)])])
    traced = trace_transforms(compose, action="flag").set_random_state(0)
    samples = [traced(healthy) for _ in range(8)]
    outcomes = {(bool(s["image"].isnan().any()), "position 1.1" in s["nanguard_trace"]) for s in samples}
    assert outcomes == {(True, True), (False, False)}


def test_a_function_that_works_in_place_is_named(healthy):
    def spoil(sample):
        sample["image"].numpy()[0, 0, 0, 0] = NAN
        return sample

    assert told([LOAD, spoil, lambda sample: sample], healthy) == [[("made", "spoil", "1")]]


@pytest.mark.parametrize("lazy", [False, True])
def test_each_crop_has_its_own_story(lazy):
    image = torch.zeros(1, 32, 4, 4)
    image[:, 16:] = torch.rand(1, 16, 4, 4)
    steps = [mt.RandSpatialCropSamplesd("image", 4, num_samples=12), mt.Lambdad("image", lambda x: x / x.max())]
    traced = trace_transforms(mt.Compose(steps, lazy=lazy), action="flag").set_random_state(0)
    crops = traced({"image": MetaTensor(image)})
    assert {bool(crop["image"].isnan().any()) for crop in crops} == {True, False}
    for crop in crops:
        assert crop["nanguard_trace"] == (
            "key 'image': RandSpatialCropSamplesd (position 0) blanked it by cropping: 64 equal voxels; "
            "Lambdad (position 1) made 64 NaN of 64 voxels, from 0 before."
            if crop["image"].isnan().any()
            else ""
        )


def test_lazy_transforms_share_the_blame_for_their_resampling(with_nan):
    steps = [LOAD, mt.Rotated(KEYS, (0.3, 0.2, 0)), mt.RandFlipd(KEYS, prob=0), mt.Spacingd(KEYS, 0.9)]
    expected = [[("file", "LoadImaged", "0"), ("spread", "Rotated + Spacingd", "1 + 3")]]
    assert told(mt.Compose(steps, lazy=True), with_nan) == expected
    assert told(mt.Compose([*steps, mt.ShiftIntensityd("image", 1)], lazy=True), with_nan) == expected


def test_resizing_and_padding_are_not_spreading(with_nan):
    steps = [LOAD, mt.Resized(KEYS, (24, 24, 24), mode="nearest"), mt.SpatialPadd(KEYS, 30)]
    assert told(steps, with_nan) == [[("file", "LoadImaged", "0")]]


@pytest.mark.parametrize("sanitizer", [FillNonFinited("image"), mt.SignalFillEmptyd("image")])
def test_a_sanitizer_in_time_is_no_error_and_a_late_one_is(with_nan, sanitizer):
    normalize = mt.NormalizeIntensityd("image")
    assert trace_transforms([LOAD, sanitizer, normalize])(with_nan)["image"].isfinite().all()
    with pytest.raises(BadVolumeError, match=r"\(position 2\) hid them, from 1,728 to 0"):
        trace_transforms([LOAD, normalize, sanitizer])(with_nan)


def test_values_that_move_to_another_key_were_not_made_there(with_nan):
    steps = [LOAD, mt.ConcatItemsd(KEYS, "both"), mt.SelectItemsd("both")]
    with pytest.raises(BadVolumeError, match=r"ConcatItemsd \(position 1\) spread 2 NaN.* from key 'image'"):
        trace_transforms(steps, keys="both")(with_nan)
    assert trace_transforms([*steps, FillNonFinited("both")])(with_nan)["both_filled"] == 2


def test_numbers_that_become_a_tensor_were_in_the_input():
    assert told([mt.ToTensord("age")], {"age": NAN}) == [[("input", "ToTensord", "0")]]


def test_blanking_never_raises_and_is_logged_once(healthy, caplog):
    traced = trace_transforms([LOAD, mt.ScaleIntensityRanged("image", 100, 200, 0, 1, clip=True)])
    assert not traced(healthy)["image"].any()
    traced(healthy)
    (message,) = caplog.messages
    assert "ScaleIntensityRanged (position 1) blanked it" in message


def test_a_label_cropped_to_background_is_no_event_but_one_wiped_out_is(healthy):
    assert told([LOAD, mt.SpatialCropd(KEYS, roi_start=(8, 8, 8), roi_end=(12, 12, 12))], healthy) == [[]]
    assert told([LOAD, mt.AsDiscreted("label", threshold=2)], healthy) == [[("blanked", "AsDiscreted", "1")]]


def test_an_error_further_on_does_not_bury_the_cause(healthy):
    steps = [LOAD, mt.Lambdad("label", torch.zeros_like), mt.CropForegroundd(KEYS, "label")]
    steps.append(mt.ScaleIntensityd("image"))
    with pytest.raises(BadVolumeError, match=r"CropForegroundd \(position 2\) left none of its 1,728 voxels"):
        trace_transforms(steps)(healthy)
    with pytest.raises(RuntimeError, match=r"ScaleIntensityd.* at position 3, on .*healthy.nii.gz. Before it:"):
        trace_transforms(steps, action="flag")(healthy)
    trace = trace_sample(steps, healthy)
    assert (trace.samples, type(trace.error), trace.events[0][-1].fault) == ([], RuntimeError, "empty")


def test_a_truncated_file_is_named_and_its_error_kept(tmp_path):
    with pytest.raises(RuntimeError, match="position 0, on .*cut.nii.gz") as caught:
        trace_transforms([LOAD])(write_case(tmp_path, "cut", "truncated"))
    assert isinstance(caught.value.__cause__, EOFError)


def test_a_bad_affine_is_part_of_the_story():
    image = MetaTensor(torch.rand(1, 4, 4, 4), affine=torch.diag(torch.tensor([1, NAN, 1, 1])))
    story = trace_transforms([], action="flag")({"image": image})["nanguard_trace"]
    assert story == "key 'image': the input has a non-finite or singular affine."


def test_only_the_chosen_keys_are_watched_and_a_misspelt_one_is_mentioned(with_nan, caplog):
    assert trace_transforms([LOAD], keys="label", action="flag")(with_nan)["nanguard_trace"] == ""
    assert not caplog.records
    trace_transforms([LOAD], keys="img")(with_nan)
    assert caplog.messages == ["trace_transforms never saw key 'img'. The sample has ['image', 'label']."]


def test_array_pipelines(with_nan):
    steps = [mt.LoadImage(), mt.NormalizeIntensity()]
    assert told(steps, with_nan["image"]) == [[("file", "LoadImage", "0"), ("spread", "NormalizeIntensity", "1")]]
    assert (
        "with_nan.nii.gz: the file" in trace_transforms(steps, action="flag")(with_nan["image"]).meta["nanguard_trace"]
    )


def test_a_long_story_is_cut_short():
    image = torch.rand(1, 40, 40)
    image[0, 20, 20] = NAN
    story = trace_transforms([mt.GaussianSmoothd("image", 0.4)] * 8, action="flag")({"image": image})["nanguard_trace"]
    assert story.count(";") == 4
    assert "5 more changes followed; GaussianSmoothd (position 7)" in story


@pytest.mark.parametrize("arguments", [("train",), (None,), ([mt.Flipd],), ([], None, "skip"), ([], [])])
def test_wrong_arguments_are_refused_at_once(arguments):
    with pytest.raises(NanGuardError, match="got"):
        trace_transforms(*arguments)


@pytest.mark.parametrize("name", ["both", "t1"])
def test_a_concatenation_blames_the_file_that_held_the_values(healthy, with_nan, name):
    steps = [mt.LoadImaged(["t1", "t2"], ensure_channel_first=True), mt.ConcatItemsd(["t1", "t2"], name)]
    (events,) = trace_sample(steps, {"t1": healthy["image"], "t2": with_nan["image"]}).events
    assert [(event.kind, event.key, event.source) for event in events] == [("file", "t2", None), ("spread", name, "t2")]
    assert {event.file for event in events} == {str(with_nan["image"])}


@pytest.mark.parametrize("name", ["both", "t1"])
def test_filling_a_concatenation_mends_all_its_parts(with_nan, name):
    keys = ["t1", "t2", "flair"]
    steps = [mt.LoadImaged(keys, ensure_channel_first=True), mt.ConcatItemsd(keys, name), mt.SelectItemsd(name)]
    sample = trace_transforms([*steps, FillNonFinited(name)])(dict.fromkeys(keys, with_nan["image"]))
    assert sample[f"{name}_filled"] == 6
