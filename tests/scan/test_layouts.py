"""BIDS, and nnU-Net's preprocessed folder."""

import json

import blosc2
import numpy as np
import pytest

from monai_nanguard import scan_dataset
from tests.scan.samples import SHAPE, found, mask, nifti, noise, spoiled

OTHER = (6, 5, 4)
RAW = "sub-01/ses-1/anat/sub-01_ses-1"
DRAWN = f"derivatives/manual/{RAW}"


@pytest.mark.parametrize(
    ("image", "label"),
    [
        (f"{RAW}_T1w", f"{DRAWN}_T1w_label-lesion_mask"),
        (f"{RAW}_T1w", f"{DRAWN}_space-orig_desc-brain_mask"),
        (f"{RAW}_T1w", f"{DRAWN}_space-T1w_dseg"),
        (f"{RAW}_T1w", f"derivatives/labels/{RAW}_T1w_lesion-manual"),
        (f"{RAW}_run-2_T1w", f"{DRAWN}_run-2_seg"),
        (f"rawdata/{RAW}_T1w", f"{DRAWN}_mask"),
        (f"{DRAWN}_space-MNI_desc-preproc_T1w", f"{DRAWN}_space-MNI_label-GM_probseg"),
    ],
)
def test_a_derivative_mask_is_compared_with_its_image(tmp_path, image, label):
    for unrelated in (
        "sub-01/ses-2/anat/sub-01_ses-2_T1w",
        "sub-02/anat/sub-02_T1w",
        "sub-01/ses-1/dwi/sub-01_ses-1_dwi",
    ):
        nifti(tmp_path / f"{unrelated}.nii", noise(OTHER))
    image = nifti(tmp_path / f"{image}.nii")
    label = nifti(tmp_path / f"{label}.nii", mask())
    assert scan_dataset(tmp_path, workers=0).findings == ()
    nifti(label, mask(OTHER))
    (finding,) = scan_dataset(tmp_path, workers=0).findings
    assert (finding.file, finding.kind) == (label, "mismatch") and image in finding.message


def test_a_mask_is_not_compared_with_another_space_run_or_contrast(tmp_path):
    for name in ("run-1_T1w", "run-2_T1w", "FLAIR"):
        nifti(tmp_path / f"{RAW}_{name}.nii", noise() if name == "run-1_T1w" else noise(OTHER))
    for name in ("space-MNI_mask", "res-2_mask"):
        nifti(tmp_path / f"{DRAWN}_{name}.nii", mask((3, 3, 3)))
    nifti(tmp_path / f"{DRAWN}_desc-any_mask.nii", mask())
    assert scan_dataset(tmp_path, workers=0).findings == ()
    for name in ("FLAIR_mask", "run-2_T1w_mask"):
        nifti(tmp_path / f"{DRAWN}_{name}.nii", mask())
    assert [name[13:-4] for name, _, _ in found(scan_dataset(tmp_path, workers=0))] == ["FLAIR_mask", "run-2_T1w_mask"]


def write_npz(path, data, seg):
    np.savez_compressed(f"{path}.npz", data=data, seg=seg)


def write_unpacked(path, data, seg):
    np.save(f"{path}.npy", data)
    np.save(f"{path}_seg.npy", seg)


def write_blosc2(path, data, seg):
    blosc2.asarray(data, urlpath=f"{path}.b2nd")
    blosc2.asarray(seg, urlpath=f"{path}_seg.b2nd")


@pytest.mark.parametrize("write", [write_npz, write_unpacked, write_blosc2])
def test_a_preprocessed_folder(tmp_path, write):
    task = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "a": 1}, "file_ending": ".nii"}
    (tmp_path / "dataset.json").write_text(json.dumps(task))
    folder = tmp_path / "nnUNetPlans_3d_fullres"
    folder.mkdir()
    data, seg = noise((2, *SHAPE)), mask((1, *SHAPE)).astype("i1")
    seg[0, 0] = -1  # Outside the body.
    cases = {
        "mask_1": (data, seg),
        "mask_2": (data, seg * (seg < 0)),
        "nan": (np.stack([noise(), spoiled()]), seg),
        "short": (data, seg[:, 1:].copy()),
        "class": (data, np.where(seg > 0, 3, seg)),
        "dark": (data * np.float32([1, 0])[:, None, None, None], seg),
    }
    for name, arrays in cases.items():
        write(folder / name, *arrays)
        (folder / f"{name}.pkl").write_text("never opened")
        nifti(tmp_path / f"gt_segmentations/{name}.nii", mask((20, 20, 20)))
    expected = [("nan", "nan", "error"), ("short", "mismatch", "error"), ("class", "label_values", "error")]
    for source in (tmp_path, folder):
        result = scan_dataset(source, workers=0)
        cases = [(name.split(".")[0].removesuffix("_seg"), *rest) for name, *rest in found(result)]
        assert cases == [*expected, ("dark", "blank", "warning")] and "(ADC)" in result.findings[-1].message


def test_a_missing_or_damaged_preprocessed_label_is_an_error(tmp_path):
    folder = tmp_path / "nnUNetResEncUNetLPlans_2d"
    folder.mkdir()
    for name in "ab":
        write_blosc2(folder / name, noise((1, *SHAPE)), mask((1, *SHAPE)))
    (folder / "a_seg.b2nd").unlink()
    (folder / "b_seg.b2nd").write_bytes((folder / "b_seg.b2nd").read_bytes()[:200])
    assert found(scan_dataset(tmp_path)) == [(f"{name}_seg.b2nd", "unreadable", "error") for name in "ab"]


def test_the_last_channel_of_the_first_version_is_the_label(tmp_path):
    folder = tmp_path / "nnUNetData_plans_v2.1_stage0"
    folder.mkdir()
    np.savez(folder / "a.npz", data=np.stack([noise(), mask() * 0]))
    assert found(scan_dataset(tmp_path, workers=0)) == [("a.npz", "blank", "note")]
