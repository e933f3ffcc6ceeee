"""Reads MetaImage through MONAI's reader."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.readers.volumes import (
    Reading,
    Unreadable,
    Volume,
    refuse_oversized,
    require,
)


def read_metaimage(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The volume of one file."""
    path = member.path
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
