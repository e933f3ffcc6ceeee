"""Small NIfTI cases on disk, healthy and damaged."""

from pathlib import Path

import nibabel as nib
import numpy as np

NAN, INF = float("nan"), float("inf")
KEYS = ["image", "label"]

# An SPM result with 153 NaN voxels of 1,071.
SPM_FILE = str(Path(nib.__file__).parent / "tests" / "data" / "resampled_anat_moved.nii")


def write_case(folder, name, damage=None, size=12):
    """Write an image and a label, and return their paths. `damage` is "nan", "blank", "truncated" or "missing"."""
    image = np.random.default_rng(list(name.encode())).random((size,) * 3, np.float32) + 1
    label = np.zeros((size,) * 3, np.uint8)
    label[3:7, 3:7, 3:7] = 1
    if damage == "nan":
        image[5, 5, 5:7] = NAN
    elif damage == "blank":
        image[:] = -1000
    case = {"image": str(folder / f"{name}.nii.gz"), "label": str(folder / f"{name}_seg.nii.gz")}
    nib.save(nib.Nifti1Image(image, np.eye(4)), case["image"])
    nib.save(nib.Nifti1Image(label, np.eye(4)), case["label"])
    path = Path(case["image"])
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:-2000])
    elif damage == "missing":
        path.unlink()
    return case


def write_cases(folder, damages):
    return [write_case(folder, f"case_{index}", damage) for index, damage in enumerate(damages)]
