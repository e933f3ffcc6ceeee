"""Cuts the demo's NIfTI cases from the MNI152 template that ships with nilearn, and damages a few."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np

from monai_nanguard.errors import NanGuardError

CREDIT = "MNI ICBM152 2009 template (Fonov et al., McConnell Brain Imaging Centre), as shipped with nilearn"
_SIDE = 32
# Corners in the 2 mm grid. Training cases end at y = 60, where the held-out ones begin, so they share no voxel.
_TRAINING = tuple(itertools.product((12, 26, 40, 54), (10, 16, 22, 28), (18, 30, 42)))
_HELD_OUT = tuple(itertools.product((20, 48), (60, 72), (24, 40)))
WITH_NAN = (7, 43)
BLANK = (21,)
TRUNCATED = (1,)
_VALIDATION = ((34, 60, 24), (34, 72, 40), (34, 66, 32))  # The last is damaged.


class Template(NamedTuple):
    """The T1 image at 2 mm, and its labels: 1 is grey matter, 2 is white."""

    image: np.ndarray
    label: np.ndarray
    affine: np.ndarray


@dataclass(frozen=True)
class Cases:
    """The `image` and `label` files of the training and validation cases, and of those that score the result."""

    training: list[dict[str, str]]
    held_out: list[dict[str, str]]
    validation: list[dict[str, str]]

    @classmethod
    def within(cls, folder: Path) -> Cases:
        """The names alone. Nothing is written yet."""
        files = [
            {key: str(folder / f"{key}s" / f"case_{index:02}.nii.gz") for key in ("image", "label")}
            for index in range(len(_TRAINING) + len(_HELD_OUT) + len(_VALIDATION))
        ]
        return cls(files[: len(_TRAINING)], files[len(_TRAINING) : -len(_VALIDATION)], files[-len(_VALIDATION) :])

    def files(self) -> list[Path]:
        return [Path(name) for case in self.training + self.held_out + self.validation for name in case.values()]

    def write(self, template: Template) -> None:
        image, label, affine = template
        cases = self.training + self.held_out + self.validation
        for index, (case, corner) in enumerate(zip(cases, _TRAINING + _HELD_OUT + _VALIDATION, strict=True)):
            block = tuple(slice(start, start + _SIDE) for start in corner)
            voxels = image[block].copy()
            if index in WITH_NAN:  # As SPM and other tools mark what lies outside the brain mask.
                voxels[voxels == 0] = np.nan
            if case is self.validation[-1]:
                voxels[:, :, _SIDE // 2] = np.nan
            if index in BLANK:  # As a failed conversion leaves it.
                voxels[:] = 0
            placed = affine @ nib.affines.from_matvec(np.eye(3), corner)
            for name, array in ((case["image"], voxels), (case["label"], label[block])):
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                nib.save(nib.Nifti1Image(array, placed), name)
            if index in TRUNCATED:  # As a copy that was interrupted leaves it.
                Path(case["image"]).write_bytes(Path(case["image"]).read_bytes()[:5000])


def load_template() -> Template:
    try:
        from nilearn import datasets
    except ImportError as error:
        raise NanGuardError(
            f"The demo takes its brain from nilearn, which cannot be imported ({error}). "
            "Install it: pip install 'monai-nanguard[demo]'"
        ) from error
    maps = datasets.load_mni152_template(), datasets.load_mni152_gm_template(), datasets.load_mni152_wm_template()
    # The template is smooth, so taking every second voxel does as well as resampling it, which takes seconds.
    image, grey, white = (np.asarray(volume.dataobj, dtype=np.float32)[::2, ::2, ::2] for volume in maps)
    label = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    return Template(image, label, maps[0].affine @ np.diag([2.0, 2.0, 2.0, 1.0]))
