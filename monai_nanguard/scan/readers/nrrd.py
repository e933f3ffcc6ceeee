"""Reads NRRD through MONAI's reader."""

from __future__ import annotations

import bz2
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.readers.inflate import GZIP_ERRORS, open_gzip
from monai_nanguard.scan.readers.volumes import (
    Reading,
    Unreadable,
    Volume,
    itk_is_installed,
    refuse_oversized,
    require,
    with_normal,
)
from monai_nanguard.scan.result import Finding

_CONVERT = 'Convert it to NIfTI, or install itk and load it with reader="ITKReader".'
_OPENERS: dict[str, Any] = {"gzip": open_gzip, "gz": open_gzip, "bzip2": bz2.open, "bz2": bz2.open}
_WIDEST_VOXEL = 8  # Bytes.
_CHUNK = 1 << 20


def read_nrrd(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The volume of one file. Its voxels are checked even if `LoadImage` raises on its header."""
    require("nrrd", "NRRD")
    import nrrd
    from monai.data import NrrdReader
    from monai.data.image_reader import NrrdImage

    path = member.path
    with open(path, "rb") as file:
        header = nrrd.read_header(file)
        refuse_oversized(header["sizes"], max_voxels)
        _refuse_surplus(header, file, path)
    array = nrrd.read(path)[0]
    axes = _spatial_axes(header)
    try:
        # The reader would copy the voxels, and only its affine is needed.
        loaded = np.asarray(NrrdReader().get_data(NrrdImage(np.empty(0), header))[1]["affine"])
    except (KeyError, ValueError):
        if not (path.lower().endswith(".nhdr") and itk_is_installed()):
            yield Finding(path, "unreadable", "error", f"LoadImage raises on it: {_why(header)}.", _CONVERT)
        yield Volume(path, array, None, axes)
        return
    rank = min(len(loaded) - 1, 3)
    affine = np.eye(4)
    affine[:rank, :rank], affine[:rank, 3] = loaded[:rank, :rank], loaded[:rank, -1]
    yield Volume(path, array, with_normal(affine) if rank < 3 else affine, tuple(range(rank)))


def _why(header: dict[str, Any]) -> str:
    if missing := [repr(field) for field in ("space directions", "space origin") if field not in header]:
        return f"its header has no {' and no '.join(missing)}"
    axes, space = np.shape(header["space directions"])
    return f"it has {axes} axes in a space of {space}, as a file with layers or channels has"


def _spatial_axes(header: dict[str, Any]) -> tuple[int, ...] | None:
    """Those that have a direction. Slicer gives the layers of a segmentation none."""
    directions = header.get("space directions", ())
    return tuple(axis for axis, row in enumerate(directions) if not np.isnan(row).all())[:3] or None


def _refuse_surplus(header: dict[str, Any], file: BinaryIO, path: str) -> None:
    """pynrrd holds all that the data expands to before it compares that with the header. This holds none of it."""
    with ExitStack() as stack:
        if detached := header.get("datafile", header.get("data file")):
            name = os.path.join(os.path.dirname(path), detached)
            if os.path.exists(name) and not os.path.isfile(name):
                raise Unreadable(f"The file that belongs with it, {name}, is not a regular file.")
            file = stack.enter_context(open(name, "rb"))
        if header.get("encoding") not in _OPENERS:
            return
        for _ in range(header.get("lineskip", header.get("line skip", 0))):
            if not file.readline():
                raise Unreadable("Its header skips more lines than it has.")
        # pynrrd skips these bytes in the file, and again in what that expands to.
        skip = header.get("byteskip", header.get("byte skip", 0))
        file.seek(max(skip, 0), os.SEEK_CUR)
        voxels = math.prod(map(int, header["sizes"]))
        room = voxels * _WIDEST_VOXEL + max(skip, 0) + _CHUNK
        with suppress(*GZIP_ERRORS), _OPENERS[header["encoding"]](file) as stream:  # pynrrd reports other damage.
            while room >= 0 and (chunk := stream.read(_CHUNK)):
                room -= len(chunk)
        if room < 0:
            raise Unreadable(f"Its compressed data expands far beyond the {voxels:,} voxels that its header claims.")
