import json

import numpy as np
import pytest
from PIL import Image

from monai_nanguard import scan_dataset
from monai_nanguard.scan.checks.outliers import far_out
from tests.scan.samples import SHAPE, dicom_series, found, nifti, noise, retag


@pytest.mark.parametrize(
    ("scale", "spacing", "words"),
    [
        (1000, (0.8, 0.8, 3), "values are 1,000 to 1,998, about 770 times the usual"),
        (1 / 255, (0.8, 0.8, 3), "about 1/310 of the usual"),
        (1, (0.0008, 0.0008, 0.003), "about 1/1,000 of the usual 0.8 mm"),
        (1, (8, 8, 30), "spacing is 8 x 8 x 30 mm, about 10 times"),
        (1, (0.8, 0.8, 300), "about 100 times the usual 3 mm"),
        (8, (0.4, 0.4, 10), None),
    ],
)
def test_a_case_in_other_units_is_a_warning(tmp_path, scale, spacing, words):
    for number in range(6):
        nifti(tmp_path / f"{number}.nii", noise() * (1 + number / 10), np.diag([0.8, 0.8, 3, 1]))
    nifti(tmp_path / "odd.nii", noise() * scale, np.diag([*spacing, 1]))
    result = scan_dataset(tmp_path, workers=0)
    assert result.ok and found(result) == ([("odd.nii", "outlier", "warning")] if words else [])
    assert all(words in finding.message for finding in result.findings)


@pytest.mark.parametrize("count", [5, 12, 100, 2000])
def test_a_dataset_that_is_merely_varied_has_none(count):
    rng = np.random.default_rng(0)
    for _ in range(100):
        assert not far_out(rng.lognormal(7, 1, count), 30)  # MRI from many scanners.
        assert not far_out(np.geomspace(1, 10_000, count) * rng.uniform(0.9, 1.1, count), 30)
        assert not far_out(rng.uniform(1, 2, count) * np.resize([1, 1000], count), 30)
        assert set(far_out([*rng.uniform(1, 3, count), 300], 30)) == {count}


@pytest.mark.parametrize("pattern", ["p{n}_{kind}.nii", "{kind}/p{n}.nii", "sub-{n}/anat/sub-{n}_{kind}.nii"])
def test_each_modality_is_compared_with_its_own(tmp_path, pattern):
    for n in range(20):
        nifti(tmp_path / pattern.format(n=n, kind="CT"), noise() * 1000)
    for n in range(4):
        odd = nifti(tmp_path / pattern.format(n=n, kind="ADC"), noise() * (1000 if n == 3 else 0.001))
    assert [finding.file for finding in scan_dataset(tmp_path, workers=0).findings] == [odd]


def test_the_channels_of_nnunet_and_of_a_list_are_modalities(tmp_path):
    items = []
    for n in range(5):
        scales = (1, 1000) if n else (1000, 1)  # Swapped.
        for k in (0, 1):
            nifti(tmp_path / f"imagesTr/{'abcde'[n]}_000{k}.nii", noise() * scales[k])
        nifti(tmp_path / f"labelsTr/{'abcde'[n]}.nii")
        items.append({"image": [nifti(tmp_path / f".listed/{n}{'xy'[k]}.nii", noise() * scales[k]) for k in (0, 1)]})
    assert [name for name, _, _ in found(scan_dataset(items, workers=0))] == ["0x.nii", "0y.nii"]
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T2", "1": "B"}, "file_ending": ".nii"}))
    result = scan_dataset(tmp_path, workers=2)
    assert [name for name, _, _ in found(result)] == ["a_0000.nii", "a_0001.nii"]
    assert "(T2)" in result.findings[0].message


def test_dicom_and_a_column_name_their_modality(tmp_path):
    for n in range(6):
        for path in dicom_series(tmp_path / f"series/{n}", noise((6, 6, 2)) * 100):
            retag(path, Modality="CT" if n else "PT", RescaleSlope=1 if n else 0.001)
    assert scan_dataset(tmp_path, workers=0).findings == ()
    items = [
        {"image": nifti(tmp_path / f"{n}.nii", noise() * (1 if n else 999)), "modality": "AB"[not n]} for n in range(6)
    ]
    assert scan_dataset(items, workers=0).findings == ()


def test_one_blank_channel_is_a_warning(tmp_path):
    image = noise((*SHAPE, 3))
    image[..., 1] = -5
    nifti(tmp_path / "a.nii", image)
    np.save(tmp_path / "b.npy", np.moveaxis(image, -1, 0))
    nifti(tmp_path / "c.nii", image * 0)
    nifti(tmp_path / "one_hot_mask.nii", (image > 1.5).astype("u1"))
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == [("c.nii", "blank", "error"), ("a.nii", "blank", "warning"), ("b.npy", "blank", "warning")]
    assert result.findings[1].message == "Of its 3 channels, channel 1 is blank: all voxels are -5."


def test_opacity_and_a_colour_that_no_picture_uses_are_no_fault_but_one_grey_picture_is(tmp_path):
    for n in range(5):
        pixels = (noise((9, 7, 4)) * [99, 99 * (n != 2), 0, 0] + [0, 0, 0, 255]).astype("u1")
        Image.fromarray(pixels).save(tmp_path / f"{n}.png")
    Image.fromarray(pixels[..., 0]).save(tmp_path / "grey.png")
    assert found(scan_dataset(tmp_path, workers=0)) == [
        ("2.png", "blank", "warning"),
        ("grey.png", "outlier", "warning"),
    ]
