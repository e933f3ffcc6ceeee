import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_nanguard import VolumeStatsd, trace_transforms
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


def test_records_are_described_by_their_fields_if_those_are_numbers(caplog):
    rgb = np.ones((4, 5), [("R", "u1"), ("G", "u1"), ("B", "u1")])
    table = np.rec.array([(1.5, NAN, 0)], names="age,weight,sex")
    nested = np.zeros(1, [("age", "f4"), ("position", "f8", 2)])
    named = np.array([("a", 1.5)], [("name", "U4"), ("age", "f4")])
    sample = {"rgb": rgb, "table": table, "nested": nested, "named": named, "raw": np.zeros(2, "V4")}
    trace_transforms(VolumeStatsd(), action="flag")(sample)
    assert [line.split() for line in caplog.messages[0].splitlines()[2:]] == [
        ["rgb", "4x5", "record", "cpu", "60", "1", "1", "0", "0", "0"],
        ["table", "1", "record", "cpu", "24", "0", "1.5", "1", "0", "1"],
    ]
    with pytest.raises(TypeError, match="key 'named' is a NumPy array of .* not a tensor or an array of numbers"):
        VolumeStatsd("named")(sample)
