"""The scan calls no bad thing good, and leaves no file out."""

import json
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
import torch
from monai.transforms import EnsureChannelFirstd, LoadImage, LoadImaged, NormalizeIntensityd, Resized, Spacingd
from PIL import Image

from monai_nanguard import FillNonFinited, scan_dataset
from monai_nanguard.scan.api import scan_bundle


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def volume(nan=None):
    voxels = np.random.default_rng(0).random((10, 10, 10), "f4") + 0.1
    if nan is not None:
        voxels[nan] = np.nan
    return voxels


def save(name, voxels, affine=None):
    nib.save(nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine), "saved.nii.gz")
    return str(Path("saved.nii.gz").rename(name))


def found(source, **options):
    return [(one.file, one.kind, one.severity) for one in scan_dataset(source, workers=0, **options).findings]


@pytest.mark.parametrize("layout", ["sections", "flat", "through the evaluator"])
def test_a_bundles_validation_files_are_scanned(layout):
    def dataset(*files):
        return {"_target_": "Dataset", "data": [{"image": file} for file in files], "transform": "@load"}

    good, bad = dataset(save("a.nii.gz", volume())), dataset("a.nii.gz", save("b.nii.gz", volume((4, 4, 4))))
    config = {
        "sections": {"train": {"dataset": good}, "validate": {"dataset": bad}},
        "flat": {"train_ds": good, "val_ds": bad},
        "through the evaluator": {"train_ds": good, "x": bad, "evaluator": {"val_data_loader": {"dataset": "@x"}}},
    }[layout]
    Path("train.json").write_text(json.dumps({"load": {"_target_": "LoadImaged", "keys": "image"}, **config}))
    result = scan_bundle(["train.json"], {}, workers=0)
    assert [(one.file, one.kind) for one in result.findings] == [("b.nii.gz", "nan")] and result.files == 2
    assert scan_bundle(["train.json"], {}, dataset_id="train_ds" if layout != "sections" else "train#dataset").ok


@pytest.mark.parametrize(("blank", "is_ok"), [(20, False), (10, True)])
def test_a_dataset_that_is_blank_throughout_is_an_error(blank, is_ok):
    class Crops(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"image": torch.rand(1, 8, 8) * (index >= blank), "label": torch.zeros(1, 8, 8)}

    assert scan_dataset(Crops(), workers=0).ok == is_ok


def test_a_map_with_a_nan_background_is_to_be_filled_and_a_lost_scan_is_not():
    background = np.ones((10, 10, 10), bool)
    background[3:7, 3:7, 3:7] = False
    files = [save("map.nii.gz", volume(background)), save("lost.nii.gz", volume(np.s_[1:]))]
    advice = {one.file: one.advice for one in scan_dataset(files, workers=0).findings}
    assert "FillNonFinited" in advice["map.nii.gz"] and "drop" not in advice["map.nii.gz"]
    assert "FillNonFinited" not in advice["lost.nii.gz"]
    filled = [LoadImaged("image"), FillNonFinited("image"), NormalizeIntensityd("image")]
    assert scan_dataset(files[:1], transform=filled, workers=0).ok


PLACED = {"space": "left-posterior-superior", "space directions": np.eye(3), "space origin": np.zeros(3)}
WRITERS = {
    "a.nhdr": lambda name: nrrd.write(name, volume(), PLACED),
    "a.nrrd": lambda name: nrrd.write(name, volume(), PLACED),
    "a.mgz": lambda name: nib.save(nib.MGHImage(volume(), np.eye(4)), name),
    "a.hdr": lambda name: nib.save(nib.Nifti1Pair(volume(), np.eye(4)), name),
    "a.nii.bz2": lambda name: nib.save(nib.Nifti1Image(volume(), np.eye(4)), name),
    "a.tif": lambda name: Image.fromarray(volume()[0]).save(name),
    "a.bmp": lambda name: Image.fromarray((volume()[0] * 99).astype("u1")).save(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gets_a_finding_exactly_if_the_default_loader_refuses_it(name):
    WRITERS[name](name)
    findings = scan_dataset(name, workers=0).findings
    try:
        LoadImage()(name)
    except Exception:  # Whichever reader takes any file raises an error of its own.
        (finding,) = findings
        reader = finding.advice.split('"')[1]
        assert finding.severity == "warning" and not found(name, transform=LoadImaged("image", reader=reader))
    else:
        assert not findings


@pytest.mark.parametrize(("axes", "is_upright"), [([0, 1, 2, 3], False), ([1, 2, 0, 3], True), ([0, 2, 1, 3], True)])
def test_a_slice_gets_a_finding_exactly_if_spacing_refuses_it(axes, is_upright):
    file = save("slice.nii.gz", volume()[0], np.eye(4)[:, axes])
    load = [LoadImaged("image"), EnsureChannelFirstd("image")]
    assert scan_dataset(file, transform=[*load, Spacingd("image", 2.0)], workers=0).ok != is_upright
    assert found(file) == [(file, "affine", "warning")] * is_upright
    assert scan_dataset(file, transform=[*load, Resized("image", (5, 5))], workers=0).ok


@pytest.mark.parametrize("name", ["a\\b.nii.gz", "a\\.nii.gz", "a\\.b.nii.gz", "imagesTr\\a.nii.gz", "a\\._b.nii.gz"])
@pytest.mark.parametrize("source", ["folder", "file", "list"])
def test_a_file_with_a_backslash_in_its_name_is_scanned(name, source):
    Path("data").mkdir()
    files = [save("data/sound.nii.gz", volume()), save(f"data/{name}", volume((4, 4, 4)))]
    Path("cases.csv").write_text("\n".join(["image", *files]))
    assert found({"folder": "data", "file": files, "list": "cases.csv"}[source]) == [(files[1], "nan", "error")]
