from pathlib import Path

import numpy as np
import pydicom
import pytest
from monai.transforms import LoadImage

from monai_nanguard import scan_dataset
from tests.scan.samples import SHAPE, dicom_series, found, mask, nifti, noise

PYDICOM = Path(pydicom.__file__).parent / "data/test_files"


def scan_with_a_blank_slice():
    volume = noise() * 100
    volume[:, :, 0] = 0
    return volume


@pytest.mark.parametrize("name", ["{}.dcm", "IM{}", "1.2.840.{}", "{}.DCM"])
def test_a_series_is_one_volume(tmp_path, name):
    dicom_series(tmp_path / "good", scan_with_a_blank_slice(), name)
    dicom_series(tmp_path / "air", np.full(SHAPE, -1000), name)
    (tmp_path / "good/notes").write_text("no image")
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == [("air", "blank", "error")] and result.files == 2
    assert "960 voxels" in result.findings[0].message


def test_all_slices_by_name_are_the_series(tmp_path):
    result = scan_dataset(dicom_series(tmp_path, scan_with_a_blank_slice()), workers=0)
    assert result.findings == () and result.files == 1


def test_two_series_in_one_folder_are_kept_apart(tmp_path):
    dicom_series(tmp_path, noise() * 100, "a{}.dcm")
    dicom_series(tmp_path, np.zeros((6, 6, 3)), "b{}.dcm")
    assert found(scan_dataset(tmp_path, workers=0)) == [("b0.dcm", "blank", "error")]


def test_a_large_flat_folder_is_one_case_for_each_series(tmp_path):
    for number in range(50):
        dicom_series(tmp_path, scan_with_a_blank_slice()[:, :, :2] * (number != 7), f"{number}_{{}}.dcm")
    (tmp_path / "junk.dcm").write_text("text")
    result = scan_dataset(tmp_path)
    assert found(result) == [("junk.dcm", "unreadable", "error"), ("7_0.dcm", "blank", "error")] and result.cases == 51


@pytest.mark.parametrize("keep", [-50, 400])
def test_a_damaged_slice_is_named(tmp_path, keep):
    damaged = dicom_series(tmp_path, noise() * 100)[5]
    damaged.write_bytes(damaged.read_bytes()[:keep])
    assert found(scan_dataset(tmp_path, workers=0)) == [("5.dcm", "unreadable", "error")]


def test_single_sagittal_slices_and_time_series_have_no_bad_affine(tmp_path):
    dicom_series(tmp_path / "sagittal", noise((12, 10, 1)) * 100, orientation=(0, 1, 0, 0, 0, -1))
    dicom_series(tmp_path / "cine", noise() * 100, step=(0, 0, 0))
    result = scan_dataset(tmp_path, workers=0)
    assert result.findings == () and result.files == 2


def test_a_label_is_compared_with_the_grid_that_monai_loads(tmp_path):
    dicom_series(tmp_path / "ct", noise() * 100)
    affine = LoadImage(reader="PydicomReader")(tmp_path / "ct").affine.numpy()
    nifti(tmp_path / "fits.nii", mask(), affine)
    nifti(tmp_path / "off.nii", mask())
    (tmp_path / "list.csv").write_text("patient,image,label\nct,ct,fits.nii\nct,ct,off.nii\nx,gone,fits.nii\n")
    result = scan_dataset(tmp_path / "list.csv", workers=0)
    assert found(result) == [("gone", "unreadable", "error"), ("off.nii", "mismatch", "warning")]


def test_the_healthy_samples_of_pydicom_give_no_error():
    names = "CT_small MR_small MR_small_RLE MR_small_bigendian rtdose liver_1frame examples_rgb_color examples_palette"
    names += " examples_ybr_color examples_overlay image_dfl rtplan rtstruct test-SR waveform_ecg ExplVR_LitEndNoMeta"
    paths = [PYDICOM / f"{name}.dcm" for name in names.split()]
    result = scan_dataset([*paths, PYDICOM / "dicomdirtests/98892003", PYDICOM / "dicomdirtests/DICOMDIR"])
    assert result.errors == () and result.files > 11
