import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pydicom
import pytest
from monai.transforms import LoadImage

from monai_nanguard import scan_dataset
from tests.scan.samples import SHAPE, dicom_series, found, mask, nifti, noise, retag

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


def test_a_single_sagittal_slice_gets_a_warning_and_a_time_series_an_error(tmp_path):
    dicom_series(tmp_path / "sagittal", noise((12, 10, 1)) * 100, orientation=(0, 1, 0, 0, 0, -1))
    dicom_series(tmp_path / "cine", noise() * 100, step=(0, 0, 0))
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == [("cine", "affine", "error"), ("0.dcm", "affine", "warning")] and result.files == 2
    assert "all 8 slices lie at one position" in result.findings[0].message


@pytest.mark.parametrize(
    ("heights", "words"),
    [
        ([0, 2, 4, 6, 8, 10, 12, 14], None),
        ([14, 12, 10, 8, 6, 4, 2, 0], None),
        ([0, 0.6, 1.3, 1.9, 2.5, 3.1, 3.8, 4.4], None),
        ([0, 2, 4, 6, 16, 18, 20, 22], "4 slices in 1 gap: slices are 2 mm apart, but 10 mm after the one at 6"),
        ([0, 2, 6, 8, 10, 14, 16, 18], "lacks about 2 slices in 2 gaps"),
        ([0, 2, 4, 6, 8, 11, 14, 17], "unevenly spaced, from 2 to 3 mm"),
        ([0, 2, 4, 4, 6, 8, 10, 12], "8 slices at only 7 positions; 4 mm is repeated"),
        ([0, 4, 8, 12, 2, 6, 10, 14], "load out of order"),
    ],
)
def test_gaps_duplicates_and_disorder_are_warnings(tmp_path, heights, words):
    for path, height in zip(dicom_series(tmp_path / "ct", noise() * 100), heights, strict=True):
        retag(path, ImagePositionPatient=[0, 0, height])
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == ([("ct", "series", "warning")] if words else [])
    assert all(words in finding.message for finding in result.findings)


@pytest.mark.parametrize(
    ("which", "tags", "expected", "words"),
    [
        (slice(None), {"InstanceNumber": ...}, ("unreadable", "error"), "no InstanceNumber"),
        (slice(1), {"InstanceNumber": None}, ("unreadable", "error"), "empty InstanceNumber"),
        (slice(1), {"InstanceNumber": ...}, ("series", "warning"), "leaves out 1 of its 8 slices"),
        (slice(None), {"InstanceNumber": 1}, ("series", "warning"), "share InstanceNumbers"),
        (slice(None), {"ImageOrientationPatient": ...}, ("affine", "warning"), "no ImageOrientationPatient"),
        (slice(None), {"ImageOrientationPatient": None}, ("unreadable", "error"), "Patient of 0.dcm is empty"),
        (slice(1), {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, ("series", "warning"), "2 series or planes"),
        (slice(1), {"Rows": 12, "Columns": 10}, ("unreadable", "error"), "0.dcm is 10 x 12, and its other"),
    ],
)
def test_what_the_loader_does_with_odd_tags_is_said(tmp_path, which, tags, expected, words):
    for path in dicom_series(tmp_path / "ct", noise() * 100)[which]:
        retag(path, **tags)
    findings = [finding for finding in scan_dataset(tmp_path, workers=0).findings if words in finding.message]
    assert [(finding.kind, finding.severity) for finding in findings] == [expected]


def test_where_itk_loads_the_series_its_numbers_do_not_matter(tmp_path, monkeypatch):
    for path in dicom_series(tmp_path / "data", noise() * 100):
        retag(path, InstanceNumber=...)
    (tmp_path / "itk.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert scan_dataset(tmp_path / "data", workers=0).findings == ()
    monkeypatch.setenv("MONAI_DICOM_READER", "pydicom")
    assert not scan_dataset(tmp_path / "data", workers=0).ok


def test_a_file_with_no_pixels_matters_as_much_as_it_was_asked_for(tmp_path):
    plan, image = (shutil.copy(PYDICOM / name, tmp_path) for name in ("rtplan.dcm", "CT_small.dcm"))
    assert found(scan_dataset(tmp_path, workers=0)) == []
    (tmp_path / "list.txt").write_text("rtplan.dcm\nCT_small.dcm")
    other = nifti(tmp_path / "a.nii")
    assert found(scan_dataset([plan, other], workers=0)) == [("rtplan.dcm", "unreadable", "warning")]
    for source in (plan, tmp_path / "list.txt", [{"image": plan}, {"image": image}]):
        (finding,) = scan_dataset(source, workers=0).findings
        assert (finding.severity, finding.message) == ("error", "It holds no pixels: its DICOM class is RT Plan.")


def test_a_listed_folder_must_load_as_one_volume(tmp_path):
    for name in ("plan", "nested", "two"):
        dicom_series(tmp_path / name, noise() * 100)
    retag(shutil.copy(PYDICOM / "rtplan.dcm", tmp_path / "plan"), InstanceNumber=1)
    (tmp_path / "nested/old").mkdir()
    dicom_series(tmp_path / "two", noise((6, 6, 3)) * 100, "b{}.dcm")
    assert found(scan_dataset(tmp_path, workers=0)) == [("plan", "series", "warning")]
    for name in ("plan", "nested", "two"):
        with pytest.raises((ValueError, OSError)):
            LoadImage()(tmp_path / name)
        assert found(scan_dataset([{"image": tmp_path / name}], workers=0)) == [(name, "unreadable", "error")]


@pytest.mark.skipif(bool(find_spec("pylibjpeg") or find_spec("gdcm")), reason="The decoders are installed.")
@pytest.mark.parametrize("name", ["JPGExtended", "GDCMJ2K_TextGBR", "SC_rgb_jpeg_gdcm", "MR_small_jpeg_ls_lossless"])
def test_a_missing_decoder_is_an_install_line(name):
    (finding,) = scan_dataset(PYDICOM / f"{name}.dcm", workers=0).findings
    assert finding.message.endswith("pip install 'pylibjpeg[all]'") and finding.advice.startswith("Install")


def test_a_damaged_jpeg_is_no_install_line(tmp_path):
    content = (PYDICOM / "SC_rgb_jpeg_dcmtk.dcm").read_bytes()
    (tmp_path / "a.dcm").write_bytes(content.replace(b"\xff\xc0", b"\0\0"))
    (finding,) = scan_dataset(tmp_path / "a.dcm", workers=0).errors
    assert "install" not in f"{finding.message} {finding.advice}".lower()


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
