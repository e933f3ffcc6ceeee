"""Each piece of advice on NaN and Inf is followed, with its own code where it has some, and the task is learned."""

import re

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import Dataset, list_data_collate
from monai.losses import DiceCELoss
from torch import nn

from monai_nanguard import BadVolumeError, CheckVolumed, FillNonFinited, GuardedDataset, trace_transforms
from monai_nanguard.transforms.volumes import role_of
from tests.transforms.cases import INF, KEYS, NAN

LOAD, NORMALIZE = mt.LoadImaged(KEYS, ensure_channel_first=True), mt.NormalizeIntensityd("image")
DICE = DiceCELoss(sigmoid=True)


def checked(steps):
    return mt.Compose([*steps, CheckVolumed(KEYS)])


either_tool = pytest.mark.parametrize("tool", [checked, trace_transforms])


@pytest.fixture
def write(tmp_path):
    """Writes four cases in which the label marks a bright box. `change(index, image, label)` returns what is stored."""

    def write(change=lambda index, image, label: (image, label), name="case"):
        cases = []
        for index in range(4):
            label = np.zeros((10, 10, 4), np.float32)
            label[index : index + 5, 2:7] = 1
            image = label + np.random.default_rng(index).normal(0, 0.1, label.shape).astype(np.float32)
            cases.append({key: str(tmp_path / f"{name}_{index}_{key}.nii") for key in KEYS})
            for key, voxels in zip(KEYS, change(index, image, label), strict=True):
                nib.save(nib.Nifti1Image(voxels, np.eye(4)), cases[-1][key])
        return cases

    return write


def advice_from(pipeline, case):
    with pytest.raises((BadVolumeError, RuntimeError)) as caught:
        pipeline(case)
    error = caught.value if isinstance(caught.value, BadVolumeError) else caught.value.__cause__
    assert isinstance(error, BadVolumeError)
    return str(error).partition("\n")[2]


def code_in(advice):
    (code,) = re.findall("`(.+?)`", advice)
    return code


def tensors(dataset):
    batch = list_data_collate(list(dataset))
    return (batch[key].as_tensor() for key in KEYS)


def trained(dataset, loss=DICE):
    torch.manual_seed(0)
    net, (image, label) = nn.Conv3d(1, 1, 1), tensors(dataset)
    optimizer = torch.optim.Adam(net.parameters(), 0.2)
    for _ in range(120):
        optimizer.zero_grad()
        loss(net(image), label).backward()
        optimizer.step()
    return net


def segments(net, cases, steps):
    image, label = tensors(Dataset(cases, mt.Compose(steps)))
    return ((net(image) > 0) == label).float().mean() > 0.99


def is_learned(cases, steps):
    return segments(trained(Dataset(cases, mt.Compose(steps))), cases, steps)


@either_tool
@pytest.mark.parametrize("value", [NAN, -INF])
def test_an_image_with_a_few_bad_voxels_is_filled(write, tool, value):
    def spoil(index, image, label):
        image[9, 9, :2] = value
        return image, label

    cases = write(spoil)
    assert not is_learned(cases, [LOAD, NORMALIZE])
    assert advice_from(tool([LOAD]), cases[0]).startswith("Put FillNonFinited right after LoadImaged")
    assert is_learned(cases, [LOAD, FillNonFinited("image"), NORMALIZE])

    loaded = [LOAD(case) for case in cases]
    assert advice_from(trace_transforms(NORMALIZE), loaded[0]).startswith("Put FillNonFinited first in the pipeline")
    assert is_learned(loaded, [FillNonFinited("image"), NORMALIZE])


@either_tool
@pytest.mark.parametrize("key", KEYS)
def test_a_volume_with_too_little_left_is_dropped(write, tool, key):
    def spoil(index, image, label):
        if index == 0 and key == "image":
            image[:3], image[3:6] = NAN, INF  # Neither is the majority alone.
        elif index == 0:
            label[:] = NAN
        return image, label

    cases = write(spoil)
    assert not is_learned(cases, [LOAD])
    advice = advice_from(tool([LOAD]), cases[0])
    assert "FillNonFinite" not in advice and "drop it" in advice
    assert is_learned(cases[1:], [LOAD])
    assert segments(trained(GuardedDataset(Dataset(cases, tool([LOAD])))), cases[1:], [LOAD])


@either_tool
def test_an_image_whose_background_is_nan_is_exported_again(write, tool):
    cases = write(lambda index, image, label: (np.where(label, image, NAN), label))
    assert "with a number for its background" in advice_from(tool([LOAD]), cases[0])
    assert is_learned(write(lambda index, image, label: (np.where(label, image, 0), label)), [LOAD])


def masked(loss, advice):
    def masked_loss(pred, label):
        names = {"pred": pred, "label": label}
        exec(code_in(advice), names)
        return loss(names["pred"], names["label"])

    return masked_loss


@either_tool
@pytest.mark.parametrize("share", [0.4, 0.8])
def test_missing_targets_are_masked_before_the_loss(write, tool, share):
    def with_gaps(index, label):
        return np.where(np.random.default_rng(index).random(label.shape) < share, np.float32(NAN), label)

    cases = write(lambda index, image, label: (image, with_gaps(index, label + 5)))
    advice = advice_from(tool([LOAD]), cases[0])
    assert "FillNonFinite" not in advice
    image, _ = tensors(Dataset(cases, LOAD))
    assert trained(Dataset(cases, [LOAD, FillNonFinited("label", replacement=0)]), nn.MSELoss())(image).median() < 4
    assert trained(Dataset(cases, LOAD), masked(nn.MSELoss(), advice))(image).median().item() == pytest.approx(5, 0.03)

    cases = write(lambda index, image, label: (image, with_gaps(index, label)))
    assert segments(trained(Dataset(cases, LOAD), masked(DICE, advice)), write(name="whole"), [LOAD])


def test_int16_is_cast_before_the_transform_that_overflows(write):
    cases = write(lambda index, image, label: ((image * 35_000 - 17_000).clip(-32e3, 32e3).astype(np.int16), label))
    load, contrast = mt.LoadImaged(KEYS, ensure_channel_first=True, dtype=None), mt.AdjustContrastd("image", 0.9)
    assert not is_learned(cases, [load, contrast, NORMALIZE])
    advice = advice_from(checked([load, contrast]), cases[0])
    assert "a transform made these values" in advice and "trace_transforms" in advice and "Fill" not in advice
    advice = advice_from(trace_transforms([load, contrast]), cases[0])
    assert "AdjustContrastd got int16" in advice and "FillNonFinite" not in advice
    cast = eval(code_in(advice), {**vars(mt), "torch": torch})
    assert is_learned(cases, [load, cast, contrast, NORMALIZE])


def test_a_label_is_taken_out_of_a_transform_for_images(write):
    def standardized(keys):
        return mt.Lambdad(keys, lambda volume: volume / volume[volume > 0.5].std())

    cases = write()
    advice = advice_from(checked([LOAD, standardized(KEYS)]), cases[0])
    assert "trace_transforms" in advice and "FillNonFinite" not in advice
    advice = advice_from(trace_transforms([LOAD, standardized(KEYS)]), cases[0])
    assert "If Lambdad is meant for images, take 'label' out of its keys" in advice and "FillNonFinite" not in advice
    assert is_learned(cases, [LOAD, standardized("image")])


def test_a_log_of_negative_values_is_fixed_where_it_is_taken(write):
    cases = write()
    advice = advice_from(trace_transforms([LOAD, mt.Lambdad("image", torch.log)]), cases[0])
    assert "look in Lambdad for a division by 0, or a log" in advice and "FillNonFinite" not in advice
    assert is_learned(cases, [LOAD, mt.Lambdad("image", lambda image: image.clamp(min=0.1).log())])


def test_values_from_an_untraced_key_lead_to_that_key():
    sample, copy = {"image": torch.tensor([NAN, 1, 2])}, mt.CopyItemsd("image", names="copy")
    assert "came from key 'image'. Trace that key too" in advice_from(trace_transforms(copy, "copy"), sample)
    assert "FillNonFinited" in advice_from(trace_transforms(copy, ["copy", "image"]), sample)


def test_a_key_of_unknown_role_gets_both_remedies_unless_it_is_named_a_label():
    sample = {"dose": torch.tensor([NAN, 1, 2])}
    assert "If it is a target and not an image, do not fill it" in advice_from(CheckVolumed("dose"), sample)
    assert advice_from(CheckVolumed("dose", label_keys="dose"), sample).startswith("Do not fill a target")


@pytest.mark.parametrize(
    ("role", "keys"),
    [
        ("target", ["label", "brainmask", "dose_gt", "Targets", "image_seg"]),
        ("image", ["image", "fixed_image", "img2"]),
        ("unknown", ["length", "t1", 0, None]),
    ],
)
def test_the_role_of_a_key(role, keys):
    assert {role_of(key) for key in keys} == {role}
