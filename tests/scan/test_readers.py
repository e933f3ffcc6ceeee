import gzip
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
from PIL import Image

from monai_nanguard import scan_dataset
from tests.scan.samples import SHAPE, found, mask, nifti, noise, spoiled

NIBABEL = Path(nibabel.__file__).parent / "tests/data"


def test_the_healthy_samples_of_nibabel_give_no_error():
    names = "anatomical.nii example4d.nii.gz example_nifti2.nii.gz functional.nii standard.nii.gz test.mgz tiny.mnc"
    names += " minc1_4d.mnc example4d+orig.HEAD scaled+tlrc.HEAD phantom_EPI_asc_CLEAR_2_1.PAR row_major.dconn.nii"
    result = scan_dataset([NIBABEL / name for name in names.split()])
    assert result.errors == () and result.files == 12


def test_a_real_spm_result_holds_nan():
    (finding,) = scan_dataset(NIBABEL / "resampled_anat_moved.nii").findings
    assert finding.message.startswith("153 of 1,071 voxels are NaN")


PLACED = {"space directions": np.eye(3), "space origin": np.zeros(3)}
WRITERS = {
    "a.NII.GZ": nifti,
    "a.Nii.Gz": nifti,
    "a.Nii": nifti,
    "a.mgz": lambda path, array: nibabel.save(nibabel.MGHImage(array, np.eye(4)), path),
    "a.hdr": lambda path, array: nibabel.save(nibabel.Nifti1Pair(array, np.eye(4)), path),
    "a.nrrd": lambda path, array: nrrd.write(str(path), array, PLACED),
    "a.nhdr": lambda path, array: nrrd.write(str(path), array, PLACED),
    "a.npy": np.save,
    "a.npz": lambda path, array: np.savez(path, image=array, label=mask() * 1, spacing=np.ones(3), name="case"),
    "a.tif": lambda path, array: Image.fromarray(array[..., 0].T).save(
        path, save_all=True, append_images=[Image.fromarray(array[..., k].T) for k in range(1, array.shape[2])]
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_finding(tmp_path, name):
    WRITERS[name](tmp_path / name, spoiled())
    result = scan_dataset(tmp_path, workers=0)
    needs_reader = name.endswith((".mgz", ".hdr", ".nhdr", ".tif"))
    assert found(result) == [(name, "nan", "error")] + [(name, "unreadable", "warning")] * needs_reader
    assert "6 of 960 voxels are NaN, within [2:5, 3:5, 4:5]" in result.findings[0].message


def test_pictures(tmp_path):
    Image.fromarray((noise((9, 7, 3)) * 100).astype(np.uint8)).save(tmp_path / "a.PNG")
    Image.fromarray(mask((9, 7))).save(tmp_path / "a_mask.png")
    Image.new("L", (7, 9)).save(tmp_path / "b.png")
    Image.fromarray(mask((9, 8))).save(tmp_path / "b_mask.png")
    assert found(scan_dataset(tmp_path)) == [("b_mask.png", "mismatch", "error"), ("b.png", "blank", "error")]


def test_rgb_voxels_and_pickles_are_no_fault(tmp_path):
    colours = (noise((*SHAPE, 3)) * 100).astype(np.uint8).view([(name, "u1") for name in "RGB"])
    nifti(tmp_path / "a.nii", colours[..., 0])
    np.save(tmp_path / "properties.npy", {"spacing": 1})
    assert scan_dataset(tmp_path, workers=0).findings == ()


def test_a_slicer_segmentation_fits_its_nifti_image_unless_it_has_layers(tmp_path):
    nifti(tmp_path / "a.nii", affine=np.array([[-2, 0, 0, -5], [0, -1, 0, -6], [0, 0, 3, 7], [0, 0, 0, 1]]))
    path = str(tmp_path / "a.seg.nrrd")
    header = {"space": "left-posterior-superior", "space directions": np.diag([2, 1, 3]), "space origin": [5, 6, 7]}
    nrrd.write(path, mask(), header)
    assert found(scan_dataset(tmp_path, workers=0)) == []
    nrrd.write(path, mask(), {**header, "space origin": [5, 6, 9]})
    assert found(scan_dataset(tmp_path, workers=0)) == [("a.seg.nrrd", "mismatch", "warning")]
    nrrd.write(path, mask((2, *SHAPE)), {**header, "space directions": np.vstack([[np.nan] * 3, np.diag([2, 1, 3])])})
    (finding,) = scan_dataset(tmp_path, workers=0).findings
    assert finding.severity == "error" and "LoadImage raises on it: it has 4 axes in a space of 3" in finding.message


def test_a_wrong_checksum_is_a_warning_since_the_file_still_loads(tmp_path):
    content = bytearray(gzip.compress(Path(nifti(tmp_path / "a.nii", noise((40, 40, 40)))).read_bytes(), 0))
    (tmp_path / "sound.nii.gz").write_bytes(content + b"padding")
    content[1003] ^= 1
    (tmp_path / "flipped.nii.gz").write_bytes(content)
    assert np.asarray(nibabel.load(tmp_path / "flipped.nii.gz").dataobj).shape == (40, 40, 40)
    assert found(scan_dataset(tmp_path, workers=0)) == [("flipped.nii.gz", "unreadable", "warning")]


def test_gzip_is_read_without_isal_too(tmp_path):
    path = nifti(tmp_path / "a.nii.gz", spoiled())
    code = f"import sys; sys.modules['isal'] = None; import monai_nanguard as n; print(n.scan_dataset({path!r}).errors)"
    assert "6 of 960 voxels are NaN" in subprocess.check_output([sys.executable, "-c", code], text=True)


def cut_short(path):
    content = Path(nifti(path)).read_bytes()
    path.write_bytes(content[: len(content) // 2])


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.nii.gz", cut_short, "cannot be read"),
        ("a.nii", cut_short, "cut short"),
        ("a.nii", Path.touch, "0 bytes"),
        ("a.nii.gz", lambda path: path.write_text("<html>Sign in</html>"), "not that of a .nii.gz file"),
        ("a.nii", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        ("a.nii", lambda path: path.symlink_to("gone.nii"), "link to gone.nii"),
        ("a.nii", lambda path: path.symlink_to("a.nii"), "symbolic links"),
        ("a.nii", os.mkfifo, "not a regular file"),
        ("a.hdr", lambda path: path.write_bytes(nibabel.nifti1.Nifti1PairHeader().binaryblock), "a.img, is missing"),
        *((f"a.{end}", lambda path: path.write_text("text"), "It") for end in ("npy", "npz", "png", "nrrd", "dcm")),
    ],
)
def test_an_unreadable_file_is_named_with_the_reason(tmp_path, name, make, words):
    make(tmp_path / name)
    nifti(tmp_path / "z.nii", spoiled())
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == [("z.nii", "nan", "error"), (name, "unreadable", "error")]
    assert words in result.findings[1].message


def claim_nifti(path, side):
    header = nibabel.Nifti1Header()
    header.set_data_shape((side,) * 3)
    path.write_bytes(gzip.compress(header.binaryblock + bytes(1000)))


def claim_numpy(path, side):
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (side,) * 3})


def claim_nrrd(path, side):
    path.write_text(f"NRRD0004\ntype: float\ndimension: 3\nsizes: {side} {side} {side}\nencoding: raw\n\n")


@pytest.mark.parametrize(
    ("name", "claim", "side", "words"),
    [
        ("a.nii.gz", claim_nifti, 30_000, "over the limit of 4,000,000,000"),
        ("a.nii.gz", claim_nifti, 600, "cut short"),
        ("a.npy", claim_numpy, 30_000, "over the limit"),
        ("a.nrrd", claim_nrrd, 30_000, "over the limit"),
    ],
)
def test_a_header_that_claims_too_much_allocates_nothing(tmp_path, name, claim, side, words):
    claim(tmp_path / name, side)
    scan_dataset(tmp_path, workers=0)  # So that imports are not measured.
    tracemalloc.start()
    try:
        (finding,) = scan_dataset(tmp_path, workers=0).findings
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert finding.kind == "unreadable" and words in finding.message


def test_the_size_limit_is_adjustable(tmp_path):
    path = nifti(tmp_path / "a.nii")
    assert scan_dataset(path, max_voxels=960).ok
    assert "--max-voxels" in scan_dataset(path, max_voxels=959).findings[0].advice


@pytest.mark.parametrize(("name", "module", "package"), [("a.nrrd", "nrrd", "pynrrd"), ("a.dcm", "pydicom", "pydicom")])
def test_a_missing_reader_is_named_with_its_install_line(tmp_path, monkeypatch, name, module, package):
    (tmp_path / name).write_text("content")
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {package}" in scan_dataset(tmp_path, workers=0).findings[0].message


def test_nifti_needs_no_torch(tmp_path):
    path = nifti(tmp_path / "a.nii.gz", spoiled())
    code = f"import sys, monai_nanguard as n; print(n.scan_dataset({path!r}, workers=0), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 error in 1 case. False\n"
