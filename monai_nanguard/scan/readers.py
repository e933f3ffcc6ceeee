"""Reads image files. NIfTI and NumPy need no torch; the other formats go through MONAI's readers, as in training."""

from __future__ import annotations

import logging
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError

from monai_nanguard.scan.dicom import read_dicom
from monai_nanguard.scan.formats import format_by_name, is_dicom, split_suffix
from monai_nanguard.scan.roles import key_is_label
from monai_nanguard.scan.volumes import Unreadable, Volume, explain_failure, refuse_oversized, require, with_normal
from monai_nanguard.tensors.memory import bare

MISSING = "Correct the path or restore the file, or take the case off the list."
_BEST_GZIP_RATIO = 1032


def read_volumes(path: str, max_voxels: int, series: Sequence[str] = ()) -> Iterator[Volume | Unreadable]:
    """The volumes of a file or DICOM folder, one at a time, or in place of one the reason that it cannot be read."""
    try:
        _check_presence(path)
        if os.path.isdir(path) or is_dicom(path):
            yield from read_dicom(path, max_voxels, series)
        elif kind := format_by_name(path):
            yield from _READERS[kind](path, max_voxels)
        else:
            raise Unreadable("The scan has no reader for this kind of file.", "Convert it, to NIfTI for example.")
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


def _load_nibabel(path: str) -> Any:
    header_log = logging.getLogger("nibabel.global")
    was_disabled, header_log.disabled = header_log.disabled, True  # It reports harmless repairs, and names no file.
    try:
        suffix = split_suffix(path)[1]
        spelled = path[-len(suffix) :]
        if suffix.startswith(".nii") and spelled not in (suffix, suffix.upper()):
            # nibabel.load would look for `a.Nii` under the name `a.nii`.
            return nibabel.Nifti1Image.from_file_map(nibabel.Nifti1Image.make_file_map({"image": path}))
        if suffix == ".mnc":
            with open(path, "rb") as file:
                if file.read(4) == b"\x89HDF":
                    require("h5py", "MINC 2")
        return nibabel.load(path)
    except ImageFileError as error:
        raise Unreadable(f"Its content is not that of a {suffix} file, or its header is cut short.") from error
    finally:
        header_log.disabled = was_disabled


def _read_nibabel(path: str, max_voxels: int) -> Iterator[Volume]:
    image = _load_nibabel(path)
    shape, proxy = tuple(map(int, image.shape)), image.dataobj
    refuse_oversized(shape, max_voxels)
    if isinstance(proxy, ArrayProxy) and isinstance(proxy.file_like, str):
        # nibabel allocates what the header claims before it finds the file too short.
        needed, stored = math.prod(shape) * proxy.dtype.itemsize, os.path.getsize(proxy.file_like)
        ending = os.path.splitext(proxy.file_like)[1].lower()
        if ending not in (".bz2", ".zst") and needed > stored * (_BEST_GZIP_RATIO if ending in (".gz", ".mgz") else 1):
            raise Unreadable(f"It is cut short: its {stored:,} bytes cannot hold {needed:,} bytes of voxels.")
    array = bare(np.asarray(proxy)) if math.prod(shape) else np.empty(shape)
    affine = getattr(image, "affine", None)  # CIFTI has none.
    if affine is not None and len(shape) < 3:
        affine = with_normal(affine)
    time_first = isinstance(image, nibabel.Minc1Image) and len(shape) > 3
    yield Volume(path, array, affine, tuple(range(len(shape))[-3:] if time_first else range(len(shape))[:3]))


def _read_numpy(path: str, max_voxels: int) -> Iterator[Volume]:
    if split_suffix(path)[1] == ".npy":
        with open(path, "rb") as file:
            if not _holds_numbers(file, max_voxels):
                return
        yield Volume(path, np.asarray(np.load(path, mmap_mode="r")))
        return
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as entry:
                if name.endswith(".npy") and _holds_numbers(entry, max_voxels):
                    entry.seek(0)
                    part = name.removesuffix(".npy")
                    yield Volume(path, np.lib.format.read_array(entry), part=part, label=key_is_label(part))


def _holds_numbers(file: Any, max_voxels: int) -> bool:
    """Read an array's header. Names and pickled objects are no images, and a pickle is never opened."""
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    refuse_oversized(shape, max_voxels)
    return dtype.kind in "biufc"


def _read_picture(path: str, max_voxels: int) -> Iterator[Volume]:
    require("PIL", "pictures")
    from monai.data import PILReader

    reader = PILReader()
    picture: Any = reader.read(path)
    with picture:
        refuse_oversized(picture.size, max_voxels)
        if getattr(picture, "n_frames", 1) == 1:
            yield Volume(path, reader.get_data(picture)[0], axes=(0, 1))
            return
        # A TIFF stack is one volume, whose first page may well be blank.
        refuse_oversized((*picture.size, picture.n_frames), max_voxels)
        pages = []
        for number in range(picture.n_frames):
            picture.seek(number)
            pages.append(reader.get_data(picture)[0])
        pages = [page for page in pages if page.shape == pages[0].shape]  # Less thumbnails.
        yield Volume(path, np.stack(pages, axis=2), axes=(0, 1, 2))


def _read_nrrd(path: str, max_voxels: int) -> Iterator[Volume]:
    require("nrrd", "NRRD")
    import nrrd
    from monai.data import NrrdReader

    header = nrrd.read_header(path)
    refuse_oversized(header["sizes"], max_voxels)
    image: Any = NrrdReader().read(path)
    # The reader's get_data raises on healthy files with no origin, or with a channel axis as Slicer writes them.
    directions = np.asarray(header.get("space directions", ()), dtype=np.float64)
    if directions.ndim != 2 or directions.shape[1] != 3:
        yield Volume(path, image.array)
        return
    axes = tuple(range(len(directions)))
    if len(axes) > 3 or (len(axes) == 3 and not set(header.get("kinds", ())) <= {"domain", "space"}):
        axes = tuple(axis for axis in axes if not np.isnan(directions[axis]).all())[:3]
    affine = np.eye(4)
    affine[:3, : len(axes)] = directions[list(axes)].T
    affine[:3, 3] = header.get("space origin", 0.0)
    space = header.get("space", "LPS").lower()
    affine[0] *= -1 if space.startswith("l") else 1
    affine[1] *= -1 if space == "lps" or "posterior" in space else 1
    yield Volume(path, image.array, with_normal(affine) if len(axes) < 3 else affine, axes)


def _read_metaimage(path: str, max_voxels: int) -> Iterator[Volume]:
    with open(path, "rb") as file:
        sizes = re.search(rb"^DimSize *= *([\d ]+)", file.read(1 << 16), re.MULTILINE)
    if not sizes:
        raise Unreadable("Its header has no DimSize, so it is no MetaImage.")
    shape = [int(size) for size in sizes[1].split()]
    refuse_oversized(shape, max_voxels)
    require("itk", "MetaImage")
    from monai.data import ITKReader

    reader = ITKReader()
    array, meta = reader.get_data(reader.read(path))
    affine = np.asarray(meta["affine"])
    yield Volume(path, array, affine if affine.shape == (4, 4) else None, tuple(range(min(len(shape), 3))))


_READERS: dict[str, Callable[[str, int], Iterator[Volume]]] = {
    "nibabel": _read_nibabel,
    "numpy": _read_numpy,
    "picture": _read_picture,
    "nrrd": _read_nrrd,
    "itk": _read_metaimage,
}
