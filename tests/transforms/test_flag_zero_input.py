import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor

from monai_nanguard import FlagZeroInput, FlagZeroInputd, NanGuardError
from tests.tensors.volumes import volumes
from tests.transforms.cases import NAN


def naive_blank(array, zeros_only, atol):
    if not array.size:
        return True
    low, high = array.min().item(), array.max().item()
    return bool(max(abs(low), abs(high)) <= atol if zeros_only else low == high or high - low <= atol)


@settings(max_examples=300)
@given(volumes(), st.booleans(), st.sampled_from([0, 0.5, 200]), st.booleans())
def test_flags_as_naive_numpy_does(pair, zeros_only, atol, channel_wise):
    volume, naive = pair
    parts = naive if channel_wise and naive.ndim > 1 and naive.size else [naive]
    result = FlagZeroInputd("image", zeros_only=zeros_only, atol=atol, channel_wise=channel_wise)({"image": volume})
    assert result["image_is_blank"] is any(naive_blank(part, zeros_only, atol) for part in parts)
    assert result["image"] is volume


@given(volumes(min_dims=1), st.sampled_from([0.01, 0.3, 0.8]), st.booleans())
def test_min_foreground_as_naive_numpy_does(pair, share, zeros_only):
    volume, naive = pair
    background = (naive == 0).sum() if zeros_only else max(((naive == v).sum() for v in naive.flat), default=0)
    expected = not naive.size or (naive.size - background) / naive.size < share
    assert FlagZeroInput(min_foreground=share, zeros_only=zeros_only).is_blank(volume) == expected


@pytest.mark.parametrize("background", [0.0, -1000.0, 0.3])
@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_min_foreground_is_exact_on_a_large_crop_with_any_background(background, noise, device):
    crop = background + noise * torch.rand(1, 100, 100, 30, device=device)
    flagger = FlagZeroInput(min_foreground=0.01, atol=2 * noise)
    crop.view(-1)[-2999:] = torch.linspace(-50, -5, 2999)
    assert flagger.is_blank(crop)
    assert not FlagZeroInput(atol=2 * noise).is_blank(crop)
    crop.view(-1)[0] = 7
    assert not flagger.is_blank(crop)


def test_air_is_blank_unless_only_zeros_count():
    air = np.full((1, 4, 4), -1000, np.int16)
    assert FlagZeroInput().is_blank(air)
    assert not FlagZeroInput(zeros_only=True).is_blank(air)


def test_a_nan_that_the_probes_miss_is_not_blank():
    crop = torch.zeros(1, 60, 60, 60)
    crop[0, 0, 0, 1] = NAN
    assert not FlagZeroInput(atol=1).is_blank(crop)
    assert not FlagZeroInput(atol=1, zeros_only=True).is_blank(crop)


def test_a_missing_modality_needs_channel_wise():
    volume = torch.stack([torch.rand(4, 4), torch.zeros(4, 4)])
    assert not FlagZeroInput().is_blank(volume)
    assert FlagZeroInput(channel_wise=True).is_blank(volume)


def test_the_array_version_passes_the_voxels_on_and_leaves_its_input_alone():
    volume = MetaTensor(torch.zeros(1, 4, 4), meta={"site": "a"})
    result = FlagZeroInput()(volume)
    assert (result.meta["is_blank"], result.meta["site"]) == (True, "a")
    assert result.data_ptr() == volume.data_ptr()
    assert "is_blank" not in volume.meta


def test_a_missing_key_still_gets_its_flag():
    assert FlagZeroInputd("image", allow_missing_keys=True)({}) == {"image_is_blank": False}


@pytest.mark.parametrize("options", [{"atol": -1}, {"min_foreground": 5}, {"zeros_only": "no"}])
def test_wrong_arguments_are_refused_at_once(options):
    with pytest.raises(NanGuardError, match=f"{next(iter(options))} must be"):
        FlagZeroInputd("image", **options)


def test_air_is_blank_although_pet_and_ct_have_different_values_there():
    air = torch.stack([torch.zeros(6, 6, 6), torch.full((6, 6, 6), -1000.0)])
    no_uptake = torch.stack([torch.zeros(6, 6, 6), torch.rand(6, 6, 6)])
    flag = FlagZeroInputd(["a", "b", "c", "age_and_sex"], channel_wise=[False, False, True, False])
    flags = flag({"a": air, "b": no_uptake, "c": no_uptake, "age_and_sex": torch.tensor([63.0, 1.0])})
    assert [flags[f"{key}_is_blank"] for key in flag.keys] == [True, False, True, False]
