import pickle

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from monai.data import MetaTensor
from monai.transforms import Compose, CropForegroundd, EnsureTyped, LoadImaged, NormalizeIntensityd, RandSpatialCropd

from monai_nanguard import BadVolumeError, CheckVolume, CheckVolumeD, CheckVolumed, CheckVolumeDict, NanGuardError
from tests.tensors.volumes import volumes
from tests.transforms.cases import INF, KEYS, NAN, SPM_FILE, write_case

ALL = ("nan", "inf", "empty", "blank", "affine", "half_range")


@settings(max_examples=200)
@given(volumes(min_dims=1))
def test_flags_what_naive_numpy_finds(pair):
    volume, naive = pair
    found = {
        "nan": np.isnan(naive).any(),
        "inf": np.isinf(naive).any(),
        "empty": naive.size == 0,
        "blank": naive.size and naive.min() == naive.max(),
        "half_range": (np.abs(naive[np.isfinite(naive)].astype(float)) > 65504).any(),
    }
    expected = ",".join(kind for kind, hit in found.items() if hit)
    sample = {"image": volume}
    result = CheckVolumed("image", ALL, "flag")(sample)
    assert result["image_issues"] == expected
    assert result["image"] is volume
    assert list(sample) == ["image"]
    flagged = CheckVolume(ALL, "flag")(volume)
    assert flagged.meta["issues"] == expected
    assert "issues" not in getattr(volume, "meta", {})
    np.testing.assert_array_equal(flagged.numpy(), naive)


def test_message_about_a_real_file_has_file_key_count_place_and_fix():
    with pytest.raises(RuntimeError) as caught:
        Compose([LoadImaged("image", ensure_channel_first=True), CheckVolumed("image")])({"image": SPM_FILE})
    error = pickle.loads(pickle.dumps(caught.value.__cause__))
    assert isinstance(error, BadVolumeError)
    assert str(error) == (
        f"{SPM_FILE}, key 'image': 153 of 1,071 voxels are NaN, within [0:1, 0:17, 0:21, 0:3].\n"
        "Put FillNonFinited right after LoadImaged: intensity scaling turns one NaN into a whole volume of them."
    )


def test_healthy_file_passes_although_its_header_holds_nan(tmp_path):
    sample = LoadImaged(KEYS)(write_case(tmp_path, "a"))
    assert np.isnan(sample["image"].meta["scl_slope"])
    assert list(CheckVolumed(KEYS, ALL)(sample)) == KEYS


def test_warn_logs_and_flags_while_flag_is_silent(caplog, device):
    sample = {"image": torch.tensor([NAN, INF, 1], device=device), "other": torch.arange(3)}
    flagged = CheckVolumed(["image", "other"], action="flag")(sample)
    assert not caplog.records
    warned = CheckVolumed(["image", "other"], action="warn")(sample)
    for result in (flagged, warned):
        assert (result["image_issues"], result["other_issues"]) == ("nan,inf", "")
    assert len(caplog.records) == 1
    assert caplog.messages[0].startswith("key 'image': 1 of 3 voxels is NaN")


def test_only_the_chosen_checks_run():
    volume = np.array([INF, 1e6, 0])
    assert CheckVolume("nan")(volume) is volume
    assert CheckVolumed("image", action="flag")({"image": volume})["image_issues"] == "inf"


def test_cropping_to_an_empty_label_is_caught():
    sample = CropForegroundd(KEYS, "label")({"image": torch.rand(1, 4, 4, 4), "label": torch.zeros(1, 4, 4, 4)})
    with pytest.raises(BadVolumeError, match=r"no voxels, its shape is \(1, 0, 0, 0\)"):
        CheckVolumed(KEYS)(sample)


def test_blank_is_any_constant_and_the_message_speaks_of_crops():
    sample = NormalizeIntensityd("image")({"image": torch.full((1, 8, 8, 8), 0.7)})
    with pytest.raises(BadVolumeError, match=r"(?s)it is blank.*Blank crops are ordinary.*before cropping"):
        CheckVolumed("image")(sample)


def test_labels_may_be_blank_or_empty_but_not_nan():
    check = CheckVolumed(["label", "box", "age"], action="flag")
    result = check({"label": torch.zeros(1, 4, 4), "box": [], "age": 63})
    assert [result[f"{key}_issues"] for key in check.keys] == ["", "", ""]
    result = check({"label": torch.full((1, 4, 4), NAN), "box": [[0, INF]], "age": NAN})
    assert [result[f"{key}_issues"] for key in check.keys] == ["nan", "inf", "nan"]
    with pytest.raises(BadVolumeError, match="If 'lesions' is a label, add it to label_keys"):
        CheckVolumed("lesions")({"lesions": torch.zeros(1, 4, 4)})
    assert CheckVolumed("lesions", label_keys="lesions")({"lesions": torch.zeros(1, 4, 4)})


@pytest.mark.parametrize(("value", "word"), [(NAN, "non-finite"), (0, "singular")])
def test_bad_affine_in_a_metatensor_or_beside_an_array(value, word):
    affine = np.diag([1.0, value, 1, 1])
    meta = {"affine": affine, "filename_or_obj": "a\n.nii"}
    for sample in (
        {"image": MetaTensor(torch.rand(1, 3, 3, 3), meta=meta)},
        {"image": np.arange(8).reshape(2, 2, 2), "image_meta_dict": meta},
    ):
        with pytest.raises(BadVolumeError, match=rf"^a\\n.nii, key 'image': its affine is {word}"):
            CheckVolumed("image")(sample)


def test_big_endian_file_as_nibabel_reads_it():
    volume = np.asanyarray(nib.load(SPM_FILE).dataobj)
    assert not volume.dtype.isnative
    with pytest.raises(BadVolumeError, match="^Volume: 153 of 1,071 voxels are NaN"):
        CheckVolume()(volume)


def test_missing_keys():
    with pytest.raises(KeyError, match="image"):
        CheckVolumed("image")({})
    assert CheckVolumed("image", action="flag", allow_missing_keys=True)({}) == {"image_issues": ""}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": ("nan", "zero")}, "'blank', 'affine', 'half_range', got 'zero'"),
        ({"checks": ()}, "checks is empty"),
        ({"action": "skip"}, "'raise', 'warn', 'flag', got 'skip'"),
        ({"keys": None}, "keys must name"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(NanGuardError, match=message):
        CheckVolumed(**{"keys": "image", **options})


def test_aliases():
    assert CheckVolumeD is CheckVolumeDict is CheckVolumed


def test_the_first_of_several_files_is_not_blamed_for_another(tmp_path):
    good, bad = write_case(tmp_path, "good")["image"], write_case(tmp_path, "bad", "nan")["image"]
    load = LoadImaged("image", ensure_channel_first=True)
    with pytest.raises(BadVolumeError, match=r"good.nii.gz \(or the file loaded with it as channel 2\), key 'image'"):
        CheckVolumed("image")(load({"image": [good, good, bad]}))
    with pytest.raises(BadVolumeError, match=r"bad.nii.gz, key 'image'"):
        CheckVolumed("image")(load({"image": [bad, good]}))


def test_one_blank_modality_is_named_by_its_channel():
    image = torch.rand(4, 6, 6, 6)
    image[2] = 0
    assert (
        CheckVolumed(["a", "b"], action="flag", channel_wise=[False, True])({"a": image, "b": image})["a_issues"] == ""
    )
    with pytest.raises(BadVolumeError, match="key 'b': channel 2 is blank"):
        CheckVolumed(["a", "b"], channel_wise=[False, True])({"a": image, "b": image})
    with pytest.raises(BadVolumeError, match="channels 0, 1 are blank"):
        CheckVolume()(torch.stack([torch.zeros(6, 6, 6), torch.full((6, 6, 6), -1000.0)]))


def test_a_lazy_pipeline_has_its_crops_checked_as_an_eager_one_has():
    image = torch.rand(1, 24, 8, 8)
    image[:, :10] = 0

    def issues(lazy):
        steps = [EnsureTyped("image"), RandSpatialCropd("image", (6, 8, 8)), CheckVolumed("image", action="flag")]
        pipeline = Compose(steps, lazy=lazy).set_random_state(0)
        return [pipeline({"image": image})["image_issues"] for _ in range(30)]

    assert "blank" in issues(False) and issues(True) == issues(False)
