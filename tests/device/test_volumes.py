"""Volumes that live on a device are checked there, in little memory."""

import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset
from torch.utils._python_dispatch import TorchDispatchMode

from monai_nanguard import CheckVolumed, FillNonFinited, trace_transforms
from monai_nanguard.tensors import values
from tests.support import INF, NAN


@pytest.mark.parametrize("label_dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("damage", [None, "nan", "blank"])
def test_tracing_a_pipeline_cached_on_the_device_copies_no_volume(standin, device, damage, label_dtype):
    keys, image, label = ["image", "label"], torch.rand(1, 48, 48, 48), torch.zeros(1, 48, 48, 48, dtype=label_dtype)
    label[0, 20, 20, 20] = 1  # No probe finds it, so the whole label has to be compared.
    if damage == "nan":
        image[0, 20, 20, 20] = NAN
    elif damage == "blank":
        image[:] = -1000
    steps = [mt.EnsureTyped(keys, device=device), mt.RandSpatialCropd(keys, 40), mt.RandFlipd(keys, 1, 0)]
    dataset = CacheDataset([{"image": image, "label": label}], trace_transforms(steps, action="flag"), progress=False)
    sample = dataset[0]
    assert sample["label"].device.type == device.type
    assert {None: "", "nan": "1 NaN", "blank": "is blank"}[damage] in sample["nanguard_trace"]
    assert standin.read_bytes < sample["label"].numel() / 10


def test_a_healthy_volume_passes_the_transforms_without_a_copy(standin, device):
    sample = {"image": torch.zeros(1, 48, 48, 48, device=device)}
    sample["image"][0, 20, 20, 20] = 1
    mt.Compose([FillNonFinited("image"), CheckVolumed("image")])(sample)
    assert standin.read_bytes < 1000


class LargestMaskSummed(TorchDispatchMode):
    """torch copies such a mask to int64 inside the kernel, where the stand-in does not count memory."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.sum, torch.ops.aten.count_nonzero) and args[0].dtype == torch.bool:
            self.elements = max(self.elements, args[0].numel())
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.permute(2, 1, 0), lambda t: t[:, :, ::2]])
def test_counting_takes_a_fraction_of_the_tensors_memory(standin, device, dtype, view):
    tensor = torch.ones(64, 64, 64)
    tensor[3, :5, 0], tensor[-1, -1, -2] = NAN, -INF
    tensor = view(tensor.to(device, dtype))
    standin.reset()
    with LargestMaskSummed() as mask:
        assert values.count_non_finite(tensor) == (5, 1)
    assert standin.peak - standin.used + 8 * mask.elements < tensor.nbytes / 2
    assert standin.reads <= 4 and standin.read_bytes < 100
