"""Synthetic cases, so that the bundle needs no download."""

from pathlib import Path

import nibabel as nib
import numpy as np
from monai.data import create_test_image_3d


def write_cases(folder, count, with_nan):
    """Write noisy volumes of spheres and their labels, and return the datalist. Existing files are kept.

    Args:
        folder: Where to write.
        count: The number of cases.
        with_nan: The cases whose first slice is NaN, as after resampling beyond the field of view.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    cases = []
    for index in range(count):
        random = np.random.RandomState(index)
        image, label = create_test_image_3d(32, 32, 32, 4, 8, 4, noise_max=0.4, num_seg_classes=1, random_state=random)
        if index in with_nan:
            image[:, :, 0] = np.nan
        case = {key: str(Path(folder) / f"{key}_{index:02}.nii.gz") for key in ("image", "label")}
        for name, voxels in ((case["image"], image.astype(np.float32)), (case["label"], label.astype(np.uint8))):
            if not Path(name).exists():
                nib.save(nib.Nifti1Image(voxels, np.eye(4)), name)
        cases.append(case)
    return cases
