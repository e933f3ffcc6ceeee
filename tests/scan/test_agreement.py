"""The scan's verdict, range and affine beside those of MONAI's `LoadImage`, on generated and on public files."""

import gzip
import tempfile
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.transforms import Lambdad, LoadImage
from PIL import Image
from scipy.spatial.transform import Rotation

from monai_nanguard import scan_dataset
from monai_nanguard.scan.cases import MAX_VOXELS, Member
from monai_nanguard.scan.readers.files import read_volumes
from monai_nanguard.scan.readers.volumes import Volume
from tests.scan.samples import dicom_series, found, mask, nifti, noise, retag

pytestmark = pytest.mark.filterwarnings("ignore")
one_of = st.sampled_from


def faults_in_training(image, flat):
    """The kinds of error that the loaded image deserves, worked out naively."""
    voxels, affine = image.numpy(), image.affine.numpy()
    kinds = {"nan"} if np.isnan(voxels).any() else set()
    kinds |= {"inf"} if np.isinf(voxels).any() else set()
    kinds |= {"blank"} if not kinds and voxels.min() == voxels.max() else set()
    axes = affine[:-1, : 2 if flat else -1]  # The third axis of a 2D image means nothing.
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(axes, tol=1e-6) < axes.shape[1]:
        kinds.add("affine")
    return kinds


def assert_agreement(path, reader=None):
    """Returns whether the file loads."""
    result = scan_dataset([{"image": str(path)}], workers=0)
    kinds = {finding.kind for finding in result.errors}
    try:
        image = LoadImage(reader)(path)
    except Exception:
        assert "unreadable" in kinds, result.findings
        return False
    if any("in the file system's order" in finding.message for finding in result.findings):
        return True  # What training gets differs from disk to disk.
    items = read_volumes(Member(str(path), origin="listed"), MAX_VOXELS)
    (volume,) = (item for item in items if isinstance(item, Volume))
    flat = volume.axes == (0, 1)
    assert kinds == faults_in_training(image, flat), result.findings
    np.testing.assert_array_equal(volume.array.astype(np.float32), image.numpy())
    ((summary,),) = (group.summaries for group in result.groups)
    finite = image.numpy()[np.isfinite(image.numpy())]
    assert summary.range == (pytest.approx((finite.min(), finite.max())) if finite.size else None)
    affine = image.affine.numpy()
    if volume.affine is None:  # The loader's default, with or without DICOM's swap of rows and columns.
        assert np.array_equal(abs(affine).sum(axis=0), np.ones(4))
    else:
        columns = [0, 1, -1] if flat else [0, 1, 2, 3]
        np.testing.assert_allclose(volume.affine[: len(affine) - 1, columns], affine[:-1, columns], atol=1e-9)
    return True


def grid(spacing, degrees=0, origin=(0, 0, 0)):
    rotation = Rotation.from_euler("xz", [degrees, 2 * degrees], degrees=True).as_matrix()
    return nibabel.affines.from_matvec(rotation * spacing, origin)


GRIDS = [grid((1, 1, 1)), grid((0.8, 0.8, 3), 0, (5, 6, 7)), grid((0.8, -0.8, 3), 20, (-9, 0, 4)), grid((2, 2, 2), 45)]
BAD_GRIDS = [np.zeros((4, 4)), grid((0.8, 0.8, 0)), grid((1, np.nan, 1)), grid((1, 1, 1), 0, (np.inf, 0, 0))]


@settings(max_examples=400)
@given(
    kind=one_of([nibabel.Nifti1Header, nibabel.Nifti2Header]),
    suffix=one_of([".nii", ".nii.gz"]),
    order=one_of("<>"),
    shape=one_of([(4, 5, 3), (4, 5, 3), (4, 5, 3), (4, 5), (4, 5, 1), (4, 5, 3, 2), (4, 5, 3, 1, 2)]),
    voxels=one_of(
        [("u1", 99), ("i2", -999), ("i4", 1e9), ("f4", 1), ("f4", 1e38), ("f8", 1), ("f8", 1e300), ("f8", 1e-60)]
    ),
    scaling=one_of([(np.nan, np.nan), (np.nan, np.nan), (0, 5), (2, -1024), (1e38, 0), (1e-9, 1e3), (1, np.nan)]),
    qform=one_of(GRIDS),
    sform=one_of(GRIDS + BAD_GRIDS),
    codes=st.tuples(one_of([1, 1, 0]), one_of([1, 2, 0])),
    damage=one_of(
        [{}] * 6 + [{"pixdim": np.ones(8)}, {"pixdim": np.zeros(8)}, {"quatern_b": 2}, {"qoffset_x": np.nan}]
    ),
)
def test_generated_nifti(kind, suffix, order, shape, voxels, scaling, qform, sform, codes, damage):
    header = kind(endianness=order)
    header.set_data_shape(shape)
    header.set_data_dtype(voxels[0])
    header.set_qform(qform)
    header["srow_x"], header["srow_y"], header["srow_z"] = sform[:3]
    header["qform_code"], header["sform_code"] = codes
    header["scl_slope"], header["scl_inter"] = scaling
    header["vox_offset"] = header.single_vox_offset
    for field, value in damage.items():
        header[field] = value
    stored = (noise(shape).astype("f8") * voxels[1]).astype(header.get_data_dtype())
    content = header.binaryblock + bytes(4) + stored.tobytes("F")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a" + suffix)
        path.write_bytes(gzip.compress(content) if suffix.endswith("gz") else content)
        assert_agreement(path)


ODD_TAGS = [
    *({keyword: value} for value in (..., None) for keyword in ("InstanceNumber", "PixelSpacing")),
    *({keyword: value} for value in (..., None) for keyword in ("ImageOrientationPatient", "ImagePositionPatient")),
    {"ImageOrientationPatient": [0] * 6},
    {"ImagePositionPatient": [1, 2, 3]},
    {"PixelSpacing": [0.5, 2]},
    {"PixelSpacing": [0, 0]},
    {"RescaleSlope": 2.5, "RescaleIntercept": -1024},
    {"RescaleSlope": 1e38},
    {"RescaleSlope": 0},
    {"RescaleSlope": None},
    {"PixelData": ...},
    {"PixelData": b"\0\0"},
]


@settings(max_examples=250)
@given(
    form=one_of(["series", "series", "slice", "frames"]),
    orientation=one_of([(1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1), (0.8, 0.6, 0, 0, 0, 1)]),
    step=one_of([(0, 0, 2), (1, -2, -3), (0, 0, 0)]),
    changes=st.lists(
        st.tuples(one_of([slice(None), slice(1), slice(1, 2), slice(3, 4)]), one_of(ODD_TAGS)), max_size=2
    ),
)
def test_generated_dicom(form, orientation, step, changes):
    with tempfile.TemporaryDirectory() as folder:
        volume = noise((5, 6, 4 if form == "series" else 1)) * 100
        paths = dicom_series(Path(folder), volume, orientation=orientation, step=step)
        if form == "frames":
            retag(paths[0], NumberOfFrames=3, PixelData=np.arange(90, dtype="i2").tobytes())
        for which, tags in changes:
            for path in paths[which]:
                retag(path, **tags)
        assert_agreement(folder if form == "series" else paths[0])


@settings(max_examples=120)
@given(
    rank=one_of([3, 3, 2, 4]),
    space=one_of([None, "left-posterior-superior", "right-anterior-superior", "left-anterior-superior", "LPS"]),
    affine=one_of(GRIDS + BAD_GRIDS[1:2]),
    lacks=one_of([None, None, None, "space origin", "space directions"]),
    encoding=one_of(["raw", "gzip", "bzip2", "ascii"]),
    voxels=one_of([("i2", 100), ("f4", 1), ("f8", 1e300)]),
)
def test_generated_nrrd(rank, space, affine, lacks, encoding, voxels):
    directions = affine[:3, :3].T[:rank, :rank] if rank < 4 else np.vstack([[np.nan] * 3, affine[:3, :3].T])
    header = {
        "space": space,
        "space directions": directions,
        "space origin": affine[:3, 3][:rank],
        "encoding": encoding,
    }
    header = {field: value for field, value in header.items() if value is not None and field != lacks}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/a.nrrd"
        nrrd.write(path, (noise((3, 4, 5, 6)[:rank]).astype("f8") * voxels[1]).astype(voxels[0]), header)
        assert assert_agreement(path) == (not lacks and rank < 4)


@pytest.mark.parametrize(
    ("name", "write", "loads"),
    [
        ("a.npy", lambda path: np.save(path, noise().astype("f8") * 1e300), True),
        ("a.npy", lambda path: np.save(path, {"spacing": 1}), False),
        ("a.npz", lambda path: np.savez(path, image=noise()), True),
        ("a.npz", lambda path: np.savez(path, name="case"), False),
        ("a.png", lambda path: Image.fromarray((noise((9, 7, 3)) * 99).astype("u1")).save(path), True),
        ("a.png", lambda path: Image.fromarray((noise((9, 7)) * 9999).astype("u2")).save(path), True),
        ("a.nii", lambda path: nifti(path, mask((4, 4, 4, 3)).view([(name, "u1") for name in "RGB"])[..., 0]), False),
    ],
)
def test_other_listed_files(tmp_path, name, write, loads):
    write(tmp_path / name)
    assert assert_agreement(tmp_path / name) == loads


def public_files():
    ours, theirs = Path(nibabel.__file__).parent, Path(pydicom.__file__).parent / "data"
    files = [file for pattern in ("*.nii", "*.nii.gz", "*.mgz", "*.dcm") for file in ours.rglob(pattern)]
    series = {file.parent for file in (theirs / "test_files/dicomdirtests").glob("*/**/*") if file.is_file()}
    return sorted([*files, *theirs.rglob("*.dcm"), *series])


@pytest.mark.parametrize("path", public_files(), ids=lambda path: path.name)
def test_the_public_files_of_nibabel_and_pydicom(path):
    assert_agreement(path, "NibabelReader" if path.suffix == ".mgz" else None)


@pytest.mark.parametrize("name", ["tiny.mnc", "phantom_EPI_asc_CLEAR_2_1.PAR", "example4d+orig.HEAD"])
def test_a_format_that_only_nibabel_reads_is_a_warning(name):
    path = Path(nibabel.__file__).parent / "tests/data" / name
    with pytest.raises(RuntimeError):
        LoadImage("NibabelReader")(path)
    assert found(scan_dataset(path, workers=0)) == [(name, "unreadable", "warning")]
    own_loader = Lambdad("image", lambda file: nibabel.load(file).get_fdata())
    assert scan_dataset(path, transform=own_loader, workers=0).findings == ()


def test_as_a_folder_they_give_no_error_for_a_file_that_loads():
    result = scan_dataset(Path(pydicom.__file__).parent / "data", workers=0)
    assert result.files > 100 and result.errors
    for finding in result.errors:
        with pytest.raises(Exception):  # noqa: B017
            LoadImage()(finding.file)


def test_a_label_is_compared_with_the_form_that_is_loaded(tmp_path):
    def save(name, voxels, qform, sform):
        image = nibabel.Nifti1Image(voxels, None)
        image.header.set_qform(qform, 1)
        image.header.set_sform(sform, 1)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        nibabel.save(image, tmp_path / name)

    for name, sform, label in (
        ("apart", GRIDS[0], GRIDS[0]),
        ("fits", GRIDS[0], GRIDS[1]),
        ("zero", BAD_GRIDS[0], GRIDS[1]),
    ):
        save(f"images/{name}.nii", noise(), GRIDS[1], sform)
        save(f"labels/{name}.nii", mask(), label, label)
    assert found(scan_dataset(tmp_path, workers=0)) == [("apart.nii", "mismatch", "warning")]


def test_an_sform_that_is_dropped_for_no_qform_is_a_warning(tmp_path):
    image = nibabel.Nifti1Image(noise(), None)
    image.header.set_sform(GRIDS[2], 1)
    nibabel.save(image, tmp_path / "a.nii")
    assert LoadImage()(tmp_path / "a.nii").affine.tolist() == np.eye(4).tolist()
    assert found(scan_dataset(tmp_path, workers=0)) == [("a.nii", "affine", "warning")]


@pytest.mark.parametrize(("other", "shift"), [(noise(), 0), (noise(), 1e-3), (noise((12, 10, 7)), 0)])
def test_files_under_one_key_must_stack(tmp_path, other, shift):
    files = [nifti(tmp_path / "a.nii"), nifti(tmp_path / "b.nii", other, grid((1, 1, 1), 0, (shift, 0, 0)))]
    try:
        expected = [] if len(LoadImage()(files)) == 2 else None
    except RuntimeError:
        expected = [("b.nii", "unreadable", "error")]
    assert found(scan_dataset([{"image": files}], workers=0)) == expected
