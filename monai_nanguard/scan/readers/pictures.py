"""Reads PNG, JPEG, BMP and TIFF through MONAI's reader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.readers.volumes import (
    Reading,
    Volume,
    refuse_oversized,
    require,
)


def read_picture(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The volume of one file."""
    path = member.path
    require("PIL", "pictures")
    from monai.data import PILReader

    reader = PILReader()
    picture: Any = reader.read(path)
    with picture:
        refuse_oversized(picture.size, max_voxels)
        if getattr(picture, "n_frames", 1) == 1:
            yield Volume(path, reader.get_data(picture)[0], axes=(0, 1), colour=True)
            return
        # A TIFF stack is one volume, whose first page may well be blank.
        refuse_oversized((*picture.size, picture.n_frames), max_voxels)
        pages = []
        for number in range(picture.n_frames):
            picture.seek(number)
            pages.append(reader.get_data(picture)[0])
        pages = [page for page in pages if page.shape == pages[0].shape]  # Less thumbnails.
        yield Volume(path, np.stack(pages, axis=2), axes=(0, 1, 2), colour=True)
