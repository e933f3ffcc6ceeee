"""Writes small real image files."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

SHAPE = (12, 10, 8)


def noise(shape=SHAPE):
    return np.random.default_rng(0).random(shape, dtype=np.float32) + 1


def spoiled(value=np.nan, shape=SHAPE):
    """Noise with six bad voxels, at [2:5, 3:5, 4]."""
    array = noise(shape)
    array[2:5, 3:5, 4] = value
    return array


def mask(shape=SHAPE):
    return (noise(shape) > 1.5).astype(np.uint8)


def nifti(path, array=None, affine=None):
    """The affine goes straight into the header, since nibabel refuses to write a bad one."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(noise() if array is None else array, None)
    rows = np.eye(4) if affine is None else affine
    image.header["sform_code"] = 1
    image.header["srow_x"], image.header["srow_y"], image.header["srow_z"] = rows[:3]
    spacing = np.linalg.norm(rows[:3, :3], axis=0)
    image.header["pixdim"][1:4] = np.where(spacing > 0, spacing, 1)  # Else MONAI drops the sform.
    plain = path.with_name("writing.nii.gz" if path.name.lower().endswith(".gz") else "writing.nii")
    nibabel.save(image, plain)
    return str(plain.rename(path))


def dicom_series(folder, volume, name="{}.dcm", orientation=(1, 0, 0, 0, 1, 0), step=(0, 0, 2)):
    """One file for each `volume[:, :, k]`."""
    folder.mkdir(parents=True, exist_ok=True)
    series, paths = generate_uid(), []
    for number in range(volume.shape[2]):
        tags = Dataset()
        tags.file_meta = FileMetaDataset()
        tags.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        tags.SOPClassUID, tags.SOPInstanceUID, tags.SeriesInstanceUID = CTImageStorage, generate_uid(), series
        tags.InstanceNumber = number + 1
        tags.ImageOrientationPatient = list(orientation)
        tags.ImagePositionPatient = [number * length for length in step]
        tags.PixelSpacing = [1, 1]
        tags.set_pixel_data(np.ascontiguousarray(volume[:, :, number].T).astype(np.int16), "MONOCHROME2", 16)
        paths.append(folder / name.format(number))
        tags.save_as(paths[-1], enforce_file_format=True)
    return paths


def retag(path, **values):
    """Change a DICOM file. `None` empties a tag, and `...` removes it."""
    tags = pydicom.dcmread(path)
    for keyword, value in values.items():
        if value is ...:
            tags.pop(keyword, None)
        else:
            setattr(tags, keyword, value)
    tags.save_as(path)


def found(result):
    """The findings as (file's name, kind, severity)."""
    return [(Path(finding.file).name, finding.kind, finding.severity) for finding in result.findings]
