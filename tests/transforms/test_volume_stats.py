import numpy as np
import torch
from monai.data import MetaTensor

from monai_nanguard import VolumeStatsd
from tests.transforms.cases import INF, NAN

SAMPLE = {
    "image": MetaTensor(torch.tensor([[NAN, INF, 0], [-2.5, 0, 1e6]]), meta={"filename_or_obj": "a.nii"}),
    "label": np.ones((40, 50), np.uint8),
    "box": torch.empty(0, 6, dtype=torch.bfloat16),
    "site": "A",
}


def test_one_table_for_all_arrays(caplog):
    result = VolumeStatsd()(SAMPLE)
    assert all(result[key] is SAMPLE[key] for key in result.keys() | SAMPLE.keys())
    (message,) = caplog.messages
    assert message.splitlines() == [
        "a.nii",
        "key    shape  dtype     device  bytes   min    max  NaN  Inf  zeros",
        "image  2x3    float32   cpu        24  -2.5  1e+06    1    1      2",
        "label  40x50  uint8     cpu     2,000     1      1    0    0      0",
        "box    0x6    bfloat16  cpu         0     -      -    0    0      0",
    ]


def test_chosen_keys(caplog):
    VolumeStatsd(["label", "absent"], allow_missing_keys=True)(SAMPLE)
    assert [line.split()[0] for line in caplog.messages[0].splitlines()] == ["Sample", "key", "label"]


def test_says_so_if_nothing_is_loaded_yet(caplog):
    VolumeStatsd()({"image": "a.nii"})
    assert "No volumes among ['image']. Put this after LoadImaged." in caplog.text
