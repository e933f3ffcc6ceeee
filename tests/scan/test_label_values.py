import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from monai_nanguard import scan_dataset
from monai_nanguard.scan.summarizing import label_values
from tests.scan.samples import SHAPE, found, nifti, noise

DECATHLON = {"0": "background", "1": "liver", "2": "tumour"}
NNUNET = {"background": 0, "whole": [1, 2], "core": 2, "ignore": "3"}


def dataset(folder, labels, declared=None):
    for number, values in enumerate(labels):
        nifti(folder / f"imagesTr/c{number}.nii")
        nifti(folder / f"labelsTr/c{number}.nii", np.resize(np.float32(values), SHAPE))
    if declared:
        (folder / "dataset.json").write_text(json.dumps({"labels": declared}))
    return folder


@pytest.mark.parametrize(
    ("odd", "declared", "severity", "words"),
    [
        ([0, 1, 4], DECATHLON, "error", "It holds 4, but"),
        ([-1, 1], DECATHLON, "error", "It holds -1, but"),
        ([0, 255], DECATHLON, "error", "declares only 0, 1, 2"),
        ([0, 1, 4], NNUNET, "error", "declares only 0, 1, 2, 3"),
        ([0, 0.6, 1], DECATHLON, "warning", "fractions such as 0.6"),
        ([0, 0.99998], None, "warning", "fractions such as 0.99998"),
        ([0, 255], None, "warning", "mask of 0 and 255"),
        ([0, 1, 4], None, "warning", "It holds 4, which none of the other 5 labels has"),
        ([0, 2], DECATHLON, "warning", "It holds 2, which none"),
    ],
)
def test_the_odd_label_is_named(tmp_path, odd, declared, severity, words):
    result = scan_dataset(dataset(tmp_path, [odd, *[[0, 1]] * 5], declared), workers=0)
    assert found(result) == [("c0.nii", "label_values", severity)]
    assert words in result.findings[0].message and "labelsTr" in result.findings[0].file


@pytest.mark.parametrize(
    ("labels", "declared"),
    [
        ([[0, 1, 2], *[[0, 1]] * 5], DECATHLON),
        ([[0, 1, 3], *[[0, 1, 2]] * 5], NNUNET),
        ([[0, 255]] * 5, {"0": "background", "255": "cell"}),
        ([[0, 1.0000001], *[[0, 1]] * 5], DECATHLON),
        ([[0, 255], *[[0, 1, 255]] * 5], None),
        ([[0], [0], [0, 1], *[[0, 0.3, 0.7]] * 4], None),
        ([range(count) for count in (3, 9, 5, 30, 12, 7)], None),
        ([[0, number] for number in range(1, 7)], None),
        ([[0, 1], [0, 2]], None),
        ([range(250), *[range(200)] * 5], None),
    ],
    ids=[
        "rare",
        "ignore",
        "declared 255",
        "scaled",
        "255 to ignore",
        "soft",
        "instances",
        "own numbers",
        "too few",
        "pictures",
    ],
)
def test_sound_labels_get_no_warning(tmp_path, labels, declared):
    findings = scan_dataset(dataset(tmp_path, labels, declared), workers=0).findings
    assert [finding for finding in findings if finding.severity != "note"] == []


def test_masks_that_are_all_255_are_warnings(tmp_path):
    result = scan_dataset(dataset(tmp_path, [[0, 255]] * 3), workers=0)
    assert result.ok and found(result) == [(f"c{number}.nii", "label_values", "warning") for number in range(3)]


def test_the_declaration_holds_however_the_files_are_named(tmp_path):
    dataset(tmp_path, [[0, 4]], DECATHLON)
    item = {"image": str(tmp_path / "imagesTr/c0.nii"), "label": str(tmp_path / "labelsTr/c0.nii")}
    for source in (tmp_path, tmp_path / "labelsTr", item["label"], [item]):
        assert found(scan_dataset(source, workers=0)) == [("c0.nii", "label_values", "error")]
    (tmp_path / "own.json").write_text(json.dumps({"labels": {"4": "vessel"}, "training": [item]}))
    assert scan_dataset(tmp_path / "own.json", workers=0).findings == ()


def test_an_image_that_is_listed_as_the_label(tmp_path):
    dataset(tmp_path, [], DECATHLON)
    nifti(tmp_path / "labelsTr/a.nii", (noise((30, 30, 30)) * 9000).astype("i2"))
    assert "thousands of values" in scan_dataset(tmp_path, workers=0).errors[0].message


@given(arrays(st.sampled_from(["i1", ">i2", "u8", "f4"]), array_shapes(max_dims=4), elements=st.integers(0, 9)))
def test_the_classes_are_those_of_numpy(array):
    for view in (array, array.T, array[..., ::2]):
        assert label_values(view) == (tuple(np.unique(view)), None)


def test_one_voxel_of_a_large_label_is_seen():
    array = np.zeros((80, 80, 80), "u1")
    array[-1, -1, -1], array.flat[1 << 17] = 9, 5
    assert label_values(array).classes == (0, 5, 9)


@pytest.mark.parametrize("classes", [(0,), (0, 1), (-1, 0, 3), (2, 4, 5, 16), (0, 7, 100)])
@pytest.mark.parametrize("dtype", ["int8", ">i2", "float32"])
def test_a_known_range_gives_the_same_classes(classes, dtype):
    array = np.full((100, 100, 30), classes[0], dtype, order="F")
    array[-1, -1, -len(classes) :] = classes
    assert label_values(array, (float(classes[0]), float(classes[-1]))) == (classes, None)
