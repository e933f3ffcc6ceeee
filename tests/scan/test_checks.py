import numpy as np
import pytest

from monai_nanguard import scan_dataset
from monai_nanguard.scan import checks
from tests.scan.samples import SHAPE, found, mask, nifti, noise, spoiled


@pytest.mark.parametrize(
    ("array", "affine", "kind", "severity", "words"),
    [
        (spoiled(), None, "nan", "error", "6 of 960 voxels are NaN, within [2:5, 3:5, 4:5]"),
        (spoiled(-np.inf), None, "inf", "error", "6 of 960 voxels are infinite"),
        (np.full(SHAPE, np.inf, np.float32), None, "inf", "error", "960 of 960"),
        (np.full(SHAPE, -1000, np.int16), None, "blank", "error", "all 960 voxels are -1000"),
        (np.zeros((4, 0, 4), np.float32), None, "empty", "error", "no voxels"),
        (noise(), np.eye(4) + np.diag([np.nan], 3), "affine", "error", "non-finite"),
        (noise(), np.diag([1, 1, 0, 1]), "affine", "error", "singular"),
        (spoiled(1e6), None, "half_range", "warning", "up to 1e+06"),
    ],
)
def test_each_fault_is_one_finding(tmp_path, array, affine, kind, severity, words):
    nifti(tmp_path / "good.nii.gz")
    path = nifti(tmp_path / "bad.nii.gz", array, affine)
    result = scan_dataset(tmp_path, workers=0)
    (finding,) = result.findings
    assert (finding.file, finding.kind, finding.severity) == (path, kind, severity)
    assert words in finding.message and finding.advice
    assert result.ok == (severity != "error") and result.files == 2


def test_the_worst_comes_first(tmp_path):
    nifti(tmp_path / "a_mask.nii", np.zeros(SHAPE, np.uint8))
    nifti(tmp_path / "b.nii", spoiled(1e6))
    nifti(tmp_path / "c.nii", spoiled())
    nifti(tmp_path / "d.nii", noise() * np.nan)
    assert found(scan_dataset(tmp_path)) == [
        ("d.nii", "nan", "error"),
        ("c.nii", "nan", "error"),
        ("b.nii", "half_range", "warning"),
        ("a_mask.nii", "blank", "note"),
    ]


def shifted(millimetres):
    affine = np.eye(4)
    affine[0, 3] = millimetres
    return affine


@pytest.mark.parametrize(
    ("label", "affine", "severity"),
    [
        (mask((12, 10, 7)), None, "error"),
        (mask((12, 10, 1)), None, "error"),
        (mask(), shifted(0.5), "warning"),
        (mask(), np.diag([-1, 1, 1, 1]), "warning"),
        (mask(), shifted(1e-3), None),
        (mask((*SHAPE, 3)), None, None),
        (mask().astype(np.int32) * 100_000, None, None),
    ],
)
def test_a_label_must_lie_on_the_grid_of_its_image(tmp_path, label, affine, severity):
    image = nifti(tmp_path / "imagesTr/a.nii", noise((*SHAPE, 4)))
    nifti(tmp_path / "labelsTr/a.nii", label, affine)
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == ([("a.nii", "mismatch", severity)] if severity else [])
    assert all(image in finding.message and "labelsTr" in finding.file for finding in result.findings)


@pytest.mark.parametrize(
    ("image", "label", "fits"),
    [
        ((2, 12, 10, 8), (12, 10, 8), True),
        ((12, 10, 8, 5), (1, 12, 10, 8), True),
        ((12, 10, 3), (12, 10), True),
        ((12, 10, 8), (5, 6), True),
        ((12, 10, 8), (12, 10, 7), False),
        ((12, 10), (10, 12), False),
    ],
)
def test_arrays_may_have_channels_at_either_end(tmp_path, image, label, fits):
    np.save(tmp_path / "a.npy", noise(image))
    np.save(tmp_path / "a_label.npy", mask(label))
    assert found(scan_dataset(tmp_path, workers=0)) == ([] if fits else [("a_label.npy", "mismatch", "error")])


def test_a_2d_image_may_have_no_third_axis(tmp_path):
    assert scan_dataset(nifti(tmp_path / "a.nii", noise((9, 7)), np.diag([1, 1, 0, 1])), workers=0).findings == ()


def test_slices_are_kept_for_the_worst_files_only(tmp_path):
    for number in range(30):
        array = noise()
        array.flat[: number + 1] = np.nan
        nifti(tmp_path / f"{number}.nii", array)
    result = scan_dataset(tmp_path)
    assert len(result.findings) == 30 and set(result.slices) == set(result.findings[:24])


def test_a_new_check_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "thin.py").write_text(
        "from monai_nanguard.scan.result import Finding\n"
        "def check_volume(volume, summary):\n"
        "    yield Finding(volume.file, 'thin', 'note', f'It has {summary.shape[2]} slices.')\n"
    )
    monkeypatch.setattr(checks, "__path__", [*checks.__path__, str(tmp_path)])
    checks.checks_of.cache_clear()
    try:
        (finding,) = scan_dataset(nifti(tmp_path / "a.nii"), workers=0).findings
    finally:
        checks.checks_of.cache_clear()
    assert (finding.kind, finding.message) == ("thin", "It has 8 slices.")
