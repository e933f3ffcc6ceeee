"""Reads NumPy files, and the arrays that nnU-Net's preprocessing writes."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.formats import split_suffix
from monai_nanguard.scan.readers.volumes import (
    Reading,
    Unsuitable,
    Volume,
    refuse_oversized,
    require,
)
from monai_nanguard.tensors.keys import is_target

_NO_NUMBERS = "It holds text or pickled objects, and no array of numbers."


def read_numpy(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The array of a `.npy` file, or each of a `.npz`."""
    path = member.path
    if split_suffix(path)[1] == ".npy":
        with open(path, "rb") as file:
            if not _holds_numbers(file, max_voxels):
                raise Unsuitable(_NO_NUMBERS)
        yield from _volumes(member, np.asarray(np.load(path, mmap_mode="r")))
        return
    found = False
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as entry:
                if name.endswith(".npy") and _holds_numbers(entry, max_voxels):
                    entry.seek(0)
                    found = True
                    yield from _volumes(member, np.lib.format.read_array(entry), name.removesuffix(".npy"))
    if not found:
        raise Unsuitable(_NO_NUMBERS)


def read_blosc2(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The array of a `.b2nd` file."""
    require("blosc2", "nnU-Net's .b2nd files")
    import blosc2

    # Some versions of `blosc2.open` evaluate an expression that a file holds in place of voxels.
    stored = blosc2.blosc2_ext.open(member.path, "r", 0, dparams={"nthreads": 1})
    refuse_oversized(stored.shape, max_voxels)
    yield from _volumes(member, np.asarray(stored[...]))


def _volumes(member: Member, array: np.ndarray, part: str | None = None) -> Iterator[Volume]:
    label = is_target(part or "")
    if not member.layout or array.ndim < 3:
        yield Volume(member.path, array, part=part, label=label)
        return
    axes = tuple(range(1, array.ndim))[:3]
    if member.layout == "nnunet_v1" and len(array) > 1:  # Its last channel is the label.
        yield Volume(member.path, array[:-1], axes=axes, part="data")
        yield Volume(member.path, array[-1:], axes=axes, part="seg", label=True)
    else:
        yield Volume(member.path, array, axes=axes, part=part, label=label)


def _holds_numbers(file: Any, max_voxels: int) -> bool:
    """Read an array's header. Names and pickled objects are no images, and a pickle is never opened."""
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    refuse_oversized(shape, max_voxels)
    return dtype.kind in "biufc"
