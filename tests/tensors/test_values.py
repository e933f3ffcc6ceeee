import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from monai.data import MetaTensor

from monai_nanguard.tensors import values
from monai_nanguard.tensors.faults import describe, find_faults
from tests.tensors.volumes import volumes

NAN, INF = float("nan"), float("inf")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@settings(max_examples=400)
@given(volumes())
def test_agrees_with_naive_numpy(pair):
    volume, naive = pair
    finite = naive[np.isfinite(naive)]
    assert values.all_finite(volume) is bool(np.isfinite(naive).all())
    assert values.count_non_finite(volume) == (np.isnan(naive).sum(), np.isinf(naive).sum())
    assert values.is_blank(volume) is bool(naive.size and naive.min() == naive.max())
    assert values.finite_range(volume) == ((finite.min(), finite.max()) if finite.size else None)
    too_large = np.abs(finite.astype(float)) > 65504
    assert values.fits_half(volume) == (not too_large.any())
    assert values.count_where(volume, values.beyond_half) == too_large.sum()
    places = np.argwhere(np.isnan(naive))
    box = tuple(zip(places.min(0), places.max(0) + 1, strict=True)) if len(places) else None
    assert values.bounding_box(volume, np.isnan) == box


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_sum_that_overflows_is_no_fault(dtype, device):
    huge = torch.full((1000,), torch.finfo(dtype).max, dtype=dtype, device=device)
    assert not huge.sum().isfinite()
    assert values.all_finite(huge)
    if dtype is not torch.bfloat16:
        assert values.all_finite(huge.cpu().numpy())


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2, torch.complex64])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.permute(2, 1, 0), lambda t: t[:, 1:, ::2]])
def test_one_odd_voxel_is_found_in_a_volume_of_many_blocks(dtype, view, device):
    for odd, counts in [(2.0, (0, 0)), (NAN, (1, 0)), (-INF, (0, 1))]:
        volume = torch.ones(3, 700, 601, device=device)
        assert values.is_blank(view(volume.to(dtype)))
        volume[-1, -1, -1] = odd
        volume = view(volume.to(dtype))
        assert not values.is_blank(volume)
        assert values.all_finite(volume) == (counts == (0, 0))
        assert values.count_non_finite(volume) == counts
        assert values.finite_range(volume)[1] == (2 if odd == 2 else 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.nn.Parameter,
        lambda t: MetaTensor(t.requires_grad_() * 1),
        lambda t: torch.nested.nested_tensor(list(t)),
        lambda t: t.cfloat().conj(),
        lambda t: t.numpy().astype(np.longdouble),
        lambda t: t.tolist(),
    ],
)
def test_unusual_containers(convert):
    bad = convert(torch.tensor([[0, NAN, 1], [INF, -INF, 0]]))
    assert not values.all_finite(bad)
    assert values.count_non_finite(bad) == (1, 2)
    good = convert(torch.tensor([[0, 1.0], [1, 0]]))
    assert values.all_finite(good)
    assert not values.is_blank(good)
    assert values.finite_range(good) == (0, 1)


def test_numbers_and_tensors_without_values():
    assert values.all_finite(1e39)
    assert values.count_non_finite(np.float32("nan")) == (1, 0)
    assert values.all_finite(torch.empty(3, device="meta"))


def test_rgb_records_are_read_as_numbers():
    rgb = np.zeros((4, 4), [("R", "u1"), ("G", "u1"), ("B", "u1")])
    assert [fault.kind for fault in find_faults(rgb)] == ["blank"]
    rgb["G"][1, 2] = 9
    assert find_faults(rgb) == []


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "i2"])
@pytest.mark.parametrize("view", [lambda a: a, np.transpose, lambda a: a[:, 1:-1, 1:-1]])
def test_a_clean_array_is_checked_without_a_volume_sized_allocation(dtype, view):
    volume = np.zeros((160, 160, 160), dtype)
    volume[-1, -2, -2] = 1
    tracemalloc.start()
    faults = find_faults(view(volume))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert faults == []
    assert peak < volume.size / 4


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.permute(2, 1, 0), lambda t: t[:, 1:-1, 1:-1]])
def test_a_clean_tensor_is_checked_without_a_volume_sized_allocation(dtype, view):
    volume = view(torch.rand(160, 160, 160).to(dtype))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        assert find_faults(volume) == []
    assert max(event.cpu_memory_usage for event in profile.events()) < volume.nbytes / 4


@pytest.mark.parametrize(
    ("affine", "fault"),
    [
        (np.eye(4), None),
        (np.eye(3), None),
        (np.diag([1e-7, 1e-7, 5.0, 1]), None),
        (torch.eye(4).repeat(2, 1, 1), None),
        (np.diag([1, NAN, 1, 1]), "non-finite"),
        (np.diag([1, 0, 1, 1]), "singular"),
        ([[1, 2, 0, 0], [2, 4, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], "singular"),
    ],
)
def test_affine_fault(affine, fault):
    assert values.affine_fault(affine) == fault


def test_faults_say_what_where_and_what_to_do():
    volume = np.ones((1, 10, 20, 30), np.float32)
    volume[0, 2:4, 5, 7:9] = NAN
    volume[0, 0, 0, 0] = INF
    volume[0, 9, 9, 9] = -1e6
    faults = find_faults(volume, affine=np.zeros((4, 4)))
    assert [(fault.kind, fault.count) for fault in faults] == [("nan", 4), ("inf", 1), ("affine", 0), ("half_range", 1)]
    assert describe(faults[:2], "a.nii").splitlines() == [
        "a.nii: 4 of 6,000 voxels are NaN, within [0:1, 2:4, 5:6, 7:9]; "
        "1 of 6,000 voxels is infinite, within [0:1, 0:1, 0:1, 0:1].",
        faults[0].advice,
    ]
    assert "up to -1e+06" in faults[3].text


def test_numpy_arrays_are_checked_without_importing_torch():
    code = (
        "import sys, numpy; from monai_nanguard.tensors.faults import find_faults;"
        "print(find_faults(numpy.array([1, numpy.nan]), affine=numpy.eye(4))[0].kind, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["nan", "False"]
