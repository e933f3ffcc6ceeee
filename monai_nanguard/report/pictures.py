"""Paints slices, with their bad voxels in colour."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from monai_nanguard.report.page import png_uri
from monai_nanguard.scan.slices import INF, NAN, Slice

# They differ in brightness too, for colour-blind readers. The legend in style.css has the same two.
COLOURS = {NAN: (255, 45, 120), INF: (0, 215, 255)}
_FRAME_COLOUR = (255, 214, 10)
_FRAME_GAP = 7
_HARD_TO_SEE = 150  # Pixels.


class Picture(NamedTuple):
    """A slice as a page shows it."""

    caption: str
    uri: str


def paint(slices: Iterable[Slice]) -> list[Picture]:
    """One picture for each slice."""
    from matplotlib.image import imsave  # Here, since a scan without --html should not wait for it.

    pictures = []
    for piece in slices:
        rgb = np.repeat(piece.grey[..., None], 3, axis=-1)
        rows, columns = np.nonzero(piece.marks)
        if 0 < len(rows) < _HARD_TO_SEE:
            top, bottom = np.clip([rows.min() - _FRAME_GAP, rows.max() + _FRAME_GAP], 0, rgb.shape[0] - 1)
            left, right = np.clip([columns.min() - _FRAME_GAP, columns.max() + _FRAME_GAP], 0, rgb.shape[1] - 1)
            rgb[[top, bottom], left : right + 1] = _FRAME_COLOUR
            rgb[top : bottom + 1, [left, right]] = _FRAME_COLOUR
        for mark, colour in COLOURS.items():
            rgb[piece.marks == mark] = colour
        file = io.BytesIO()
        imsave(file, rgb, format="png")
        pictures.append(Picture(piece.caption, png_uri(file.getvalue())))
    return pictures
