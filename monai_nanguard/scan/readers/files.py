"""Checks that a file is there, and hands it to the reader of its format."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.formats import format_by_name, is_dicom, split_suffix
from monai_nanguard.scan.readers.arrays import read_blosc2, read_numpy
from monai_nanguard.scan.readers.dicom import read_dicom
from monai_nanguard.scan.readers.metaimage import read_metaimage
from monai_nanguard.scan.readers.nifti import read_nibabel
from monai_nanguard.scan.readers.nrrd import read_nrrd
from monai_nanguard.scan.readers.pictures import read_picture
from monai_nanguard.scan.readers.volumes import (
    NAME_THE_READER,
    Reading,
    Unreadable,
    Volume,
    as_float32,
    explain_failure,
    itk_is_installed,
)
from monai_nanguard.scan.result import Finding

MISSING = "Correct the path or restore the file, or take the case off the list."
_MGH = (".mgh", ".mgz")
# MONAI's readers can load these, but do not claim their suffixes. If itk is installed, its reader tries any file.
_NEEDS_READER = {
    **dict.fromkeys((*_MGH, ".hdr", ".hdr.gz", ".img", ".img.gz"), "NibabelReader"),
    **dict.fromkeys((".tif", ".tiff"), "PILReader"),
    ".nhdr": "NrrdReader",
}
_READERS: dict[str | None, Callable[[Member, int], Iterator[Reading]]] = {
    "nibabel": read_nibabel,
    "numpy": read_numpy,
    "blosc2": read_blosc2,
    "dicom": read_dicom,
    "picture": read_picture,
    "nrrd": read_nrrd,
    "itk": read_metaimage,
}


def read_volumes(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The volumes of a file or DICOM folder, one at a time, or in place of one the reason that it cannot be read."""
    path = member.path
    try:
        _check_presence(path)
        reader = _READERS.get("dicom" if os.path.isdir(path) or is_dicom(path) else format_by_name(path))
        if reader is None:
            raise Unreadable("The scan has no reader for this kind of file.", "Convert it, to NIfTI for example.")
        for item in reader(member, max_voxels):
            item = as_float32(item) if isinstance(item, Volume) else item  # The wider array is freed here.
            yield item
        if (name := _NEEDS_READER.get(suffix := split_suffix(path)[1])) and (suffix in _MGH or not itk_is_installed()):
            message = f"LoadImage chooses no reader for a {suffix} file by itself, and raises on it."
            yield Finding(path, "unreadable", "warning", message, f'{NAME_THE_READER} reader="{name}".')
    except Exception as error:  # Damaged files make readers raise almost anything.
        yield explain_failure(error)


def _check_presence(path: str) -> None:
    try:
        size = os.stat(path).st_size
    except (FileNotFoundError, NotADirectoryError) as error:
        if os.path.islink(path):
            raise Unreadable(f"It is a link to {os.readlink(path)}, which is missing.", MISSING) from error
        folder, name = os.path.split(path)
        beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        alike = [f" {other} differs only in letter case." for other in beside if other.lower() == name.lower()]
        raise Unreadable("The file is missing." + "".join(alike[:1]), MISSING) from error
    if os.path.isdir(path):
        return
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise Unreadable("It is not a regular file.")
    if not size:
        raise Unreadable("The file has 0 bytes.")
    with open(path, "rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise Unreadable("It is a Git LFS pointer, not the image.", "Fetch the images with `git lfs pull`.")
