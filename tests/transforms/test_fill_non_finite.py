import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import Compose, LoadImaged, NormalizeIntensity, NormalizeIntensityd, SignalFillEmptyd

from monai_nanguard import FillNonFinite, FillNonFinited, NanGuardError
from tests.tensors.volumes import volumes
from tests.transforms.cases import INF, NAN, SPM_FILE


def naive_fill(array, replacement):
    finite = array[np.isfinite(array)].astype(np.longdouble)
    if isinstance(replacement, str):
        replacement = getattr(np, replacement)(finite) if finite.size else 0
    low, high = (finite.min(), finite.max()) if finite.size else (replacement, replacement)
    return np.nan_to_num(array.astype(np.longdouble), nan=replacement, neginf=low, posinf=high).astype(array.dtype)


@settings(max_examples=300)
@given(volumes(), st.sampled_from([0.0, -3, "min", "mean", "median"]), st.booleans())
def test_fills_as_naive_numpy_does(pair, replacement, channel_wise):
    volume, naive = pair
    sample = {"image": volume}
    result = FillNonFinited("image", replacement=replacement, channel_wise=channel_wise)(sample)
    count = int((~np.isfinite(naive)).sum())
    assert type(result["image_filled"]) is int
    assert result["image_filled"] == count
    assert list(sample) == ["image"]
    np.testing.assert_array_equal(np.asarray(sample["image"]), naive)
    if not count:
        assert result["image"] is volume
        return
    assert (type(result["image"]), result["image"].dtype) == (type(volume), volume.dtype)
    parts = naive if channel_wise and naive.ndim > 1 else [naive]
    expected = np.stack([naive_fill(part, replacement) for part in parts]).reshape(naive.shape).astype(float)
    largest = float(np.abs(naive[np.isfinite(naive)]).max(initial=1))
    rounding = largest * float(np.finfo(naive.dtype).eps) * 4 if replacement in ("mean", "median") else 0
    np.testing.assert_allclose(np.asarray(result["image"]).astype(float), expected, rtol=0, atol=rounding)


@pytest.mark.parametrize("view", [lambda a: a, np.transpose, lambda a: a[:, 1:, ::2]])
def test_a_volume_of_many_blocks(view):
    volume = np.random.default_rng(0).random((3, 500, 601), np.float32)
    volume[0, 1, 0], volume[1, 250, 300], volume[-1, -1, -1] = -INF, NAN, INF
    np.testing.assert_array_equal(FillNonFinite("median")(view(volume)), naive_fill(view(volume), "median"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float8_e5m2, torch.complex64])
def test_torch_dtypes_and_devices(dtype, device):
    result = FillNonFinite(3)(torch.tensor([NAN, INF, -INF, 1, 4], device=device).to(dtype))
    assert (result.dtype, result.device.type) == (dtype, device.type)
    assert result.tolist() == [3, 4, 1, 1, 4]


def test_a_replacement_too_large_for_the_dtype_makes_no_new_inf():
    assert FillNonFinite(1e6)(torch.tensor([NAN, 1]).half()).tolist() == [65504, 1]


def test_gradients_flow_to_the_finite_voxels():
    volume = torch.tensor([NAN, 2.0], requires_grad=True)
    FillNonFinite()(volume).sum().backward()
    assert volume.grad.tolist() == [0, 1]


def test_numbers_and_lists_keep_their_type():
    result = FillNonFinited(["age", "box"], replacement=0)({"age": NAN, "box": [[1.0, NAN]]})
    assert result == {"age": 0.0, "box": [[1.0, 0.0]], "age_filled": 1, "box_filled": 1}


def test_inf_is_clamped_where_the_stock_transform_ruins_normalisation():
    volume = torch.rand(1, 8, 8)
    volume[0, 0, :2] = INF
    assert NormalizeIntensity()(SignalFillEmptyd("image")({"image": volume})["image"]).isnan().all()
    assert NormalizeIntensity()(FillNonFinite()(volume)).isfinite().all()


def test_drop_in_for_the_stock_transform_on_a_real_file(caplog):
    sample = LoadImaged("image", ensure_channel_first=True)({"image": SPM_FILE})
    arguments = (["image", "absent"], True, -5.0)
    ours, stock = FillNonFinited(*arguments)(sample), SignalFillEmptyd(*arguments)(dict(sample))
    assert torch.equal(ours["image"], stock["image"])
    assert (ours["image_filled"], ours["absent_filled"]) == (153, 0)
    assert isinstance(ours["image"], MetaTensor)
    assert torch.equal(ours["image"].affine, sample["image"].affine)
    assert ours["image"].meta["filename_or_obj"] == SPM_FILE
    assert ours["image"].meta is not sample["image"].meta
    assert not caplog.records


def test_warns_when_placed_after_normalisation(caplog):
    result = Compose([LoadImaged("image"), NormalizeIntensityd("image"), FillNonFinited("image")])({"image": SPM_FILE})
    assert not result["image"].any()
    assert caplog.messages[0].startswith(f"{SPM_FILE}, key 'image': filled 1,071 of 1,071 voxels (100%)")
    assert "right after loading" in caplog.messages[0]


def test_the_warning_share_is_per_channel_and_can_be_switched_off(caplog):
    volume = torch.tensor([[1, 2], [NAN, NAN]])
    FillNonFinite()(volume)
    FillNonFinite(channel_wise=True, warn_above=1)(volume)
    assert not caplog.records
    FillNonFinite(channel_wise=True)(volume)
    assert "channel 1: filled 2 of 2" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replacement": "max"}, "a number, 'min', 'mean' or 'median', got 'max'"),
        ({"replacement": NAN}, "finite number, got nan"),
        ({"replacement": {}}, "must be a number, got {}"),
        ({"warn_above": 90}, "from 0 to 1, got 90"),
        ({"allow_missing_keys": "mean"}, "True or False, got 'mean'"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(NanGuardError, match=message):
        FillNonFinited("image", **options)


def test_each_key_is_filled_with_its_own_replacement():
    volume = torch.tensor([[np.nan, 3.0, 5.0]])
    filled = FillNonFinited(["ct", "pet", "adc"], replacement=[-1000, None, "min"])(
        dict.fromkeys(["ct", "pet", "adc"], volume)
    )
    assert [filled[key][0, 0].item() for key in ("ct", "pet", "adc")] == [-1000, 0, 3]
    with pytest.raises(ValueError, match="replacement has 2 values for the 3 keys"):
        FillNonFinited(["ct", "pet", "adc"], replacement=[-1000, 0.0])
    with pytest.raises(ValueError, match="target 'label'"):
        FillNonFinited(["ct", "label"], replacement=[-1000, None])
