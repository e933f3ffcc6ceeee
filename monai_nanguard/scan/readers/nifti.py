"""Reads NIfTI and nibabel's other formats, without importing torch."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.minc1 import MincHeader
from nibabel.tripwire import TripWireError
from nibabel.volumeutils import apply_read_scaling

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.formats import split_suffix
from monai_nanguard.scan.output import spell_spacing
from monai_nanguard.scan.readers.inflate import GZIP_ERRORS, open_gzip
from monai_nanguard.scan.readers.volumes import (
    INSTALL,
    NAME_THE_READER,
    REPLACE,
    Reading,
    Unreadable,
    Unsuitable,
    Volume,
    refuse_oversized,
    require,
    with_normal,
)
from monai_nanguard.scan.result import Finding
from monai_nanguard.tensors.memory import bare

_BEST_GZIP_RATIO = 1032
# nibabel reads these, but MONAI's NibabelReader raises on their headers.
_UNLOADABLE = {".mnc": "MINC", ".mnc.gz": "MINC", ".par": "PAR/REC", ".head": "AFNI"}
_SAVE_AGAIN = "Save it again with nibabel.Nifti1Image(voxels, affine), which makes the header's fields agree."


def read_nibabel(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The volume of one file."""
    path = member.path
    header, proxy, affine = _open(path)
    shape = tuple(map(int, proxy.shape))
    refuse_oversized(shape, max_voxels)
    _refuse_cut_short(proxy)
    array, checksum_holds = _voxels(proxy) if math.prod(shape) else (np.empty(shape), True)
    if not checksum_holds:
        message = "Its gzip checksum is wrong, so voxels may have changed since it was written. It loads anyway."
        yield Finding(path, "unreadable", "warning", message, REPLACE)
    if name := _UNLOADABLE.get(split_suffix(path)[1]):
        message = f"MONAI has no reader of its own for {name}, so expect LoadImage to raise on it."
        yield Finding(path, "unreadable", "warning", message, f"{NAME_THE_READER} a reader that can load it.")
    if isinstance(header, nibabel.Nifti1Header) and array.size and _take_the_form_that_fits(header):
        affine = header.get_best_affine()
        if not header["qform_code"]:
            message = (
                f"Its sform disagrees with its pixdim of {spell_spacing(header.get_zooms()[:3])}, and it has no "
                "qform. LoadImage drops the sform, and with it the image's direction and origin."
            )
            yield Finding(path, "affine", "warning", message, _SAVE_AGAIN)
    if affine is not None and len(shape) < 3:
        affine = with_normal(affine)
    time_first = isinstance(header, MincHeader) and len(shape) > 3
    axes = tuple(range(len(shape))[-3:] if time_first else range(len(shape))[:3])
    yield Volume(path, bare(array), affine, axes, colour=bool(array.dtype.names))
    if array.dtype.names:
        yield Unsuitable("Its voxels are RGB records, which LoadImage cannot cast.", "Save the colours as a 4th axis.")
    elif affine is None:
        yield Unsuitable("It is CIFTI, which has no grid of voxels for LoadImage to load.")


def _take_the_form_that_fits(header: Any) -> bool:
    """Of the header's two affines, MONAI takes the one whose voxel sizes are `pixdim`. Returns whether it changed."""
    pixdim = np.array(header.get_zooms())
    rank = len(pixdim)

    def fits(affine: np.ndarray) -> bool:
        # As in MONAI, a length of 0 counts as 1, and a fourth axis is measured by the origin.
        lengths = np.linalg.norm(affine[:rank, :rank], axis=0)
        return bool((np.abs(np.where(lengths == 0, 1, lengths) - pixdim) <= 1e-8 + 1e-5 * np.abs(pixdim)).all())

    if rank > 4 or fits(header.get_best_affine()):
        return False
    sform, qform = header.get_sform(), header.get_qform()
    if header["sform_code"] and fits(qform):
        header.set_sform(qform)
        return True
    if header["qform_code"] and fits(sform):
        header.set_qform(sform)
        return True
    return False


def _refuse_cut_short(proxy: Any) -> None:
    """nibabel allocates what the header claims before it finds the file too short."""
    if isinstance(proxy, ArrayProxy) and isinstance(proxy.file_like, str):
        needed, stored = math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize, os.path.getsize(proxy.file_like)
        ending = os.path.splitext(proxy.file_like)[1].lower()
        if ending not in (".bz2", ".zst") and needed > stored * (_BEST_GZIP_RATIO if ending in (".gz", ".mgz") else 1):
            raise Unreadable(f"It is cut short: its {stored:,} bytes cannot hold {needed:,} bytes of voxels.")


def _voxels(proxy: Any) -> tuple[np.ndarray, bool]:
    """The scaled voxels, and whether the checksum holds, if there is one. Inflating is most of a scan's time."""
    if type(proxy) is not ArrayProxy or not str(proxy.file_like).lower().endswith((".gz", ".mgz")):
        return np.asarray(proxy), True
    stored = np.empty(math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize, np.uint8)
    try:
        with open_gzip(proxy.file_like) as file:
            file.seek(proxy.offset)
            if file.readinto(stored.data) < stored.size:
                raise EOFError
            file.read(1)  # The checksum is compared at the end of the stream.
    except GZIP_ERRORS as error:
        return np.asarray(proxy), "CRC" not in str(error)  # Training reads it with nibabel, so that decides.
    array = stored.view(proxy.dtype).reshape(proxy.shape, order=proxy.order)
    scaling: list[Any] = [np.asarray(proxy.slope), np.asarray(proxy.inter)]
    return apply_read_scaling(array, *scaling), True


def _open(path: str) -> tuple[Any, Any, np.ndarray | None]:
    """A file's header, the proxy of its voxels, and its affine."""
    suffix = split_suffix(path)[1]
    header_log = logging.getLogger("nibabel.global")
    was_disabled, header_log.disabled = header_log.disabled, True  # It reports harmless repairs, and names no file.
    try:
        if suffix in (".nii", ".nii.gz") and (header := _nifti1_header(path, suffix)) is not None:
            return header, ArrayProxy(path, header), header.get_best_affine()
        image = _load(path, suffix)
        return image.header, image.dataobj, getattr(image, "affine", None)
    finally:
        header_log.disabled = was_disabled


def _nifti1_header(path: str, suffix: str) -> Any:
    """The usual case. For a small volume, `nibabel.load` takes longer than inflating it."""
    with suppress(Exception), open_gzip(path) if suffix.endswith(".gz") else open(path, "rb") as file:
        if nibabel.Nifti1Header.may_contain_header(file.peek(348)):
            return nibabel.Nifti1Header.from_fileobj(file)
    return None  # `nibabel.load` says what else it is, or what is wrong with it.


def _load(path: str, suffix: str) -> Any:
    try:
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
    except TripWireError as error:
        raise Unreadable(
            "Its compression needs a library that is not installed: pip install 'nibabel[zstd]'", INSTALL
        ) from error
