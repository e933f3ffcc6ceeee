"""Finds the boxes in a row of a detection list: under one key, or in a column for each coordinate."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from monai_nanguard.scan.cases import Box
from monai_nanguard.tensors.keys import words

_BOX_KEYS = re.compile(r"(gt|label|target)?(b|bounding)?box(es)?")
_MODES = {
    **dict.fromkeys(("xyxy", "xyzxyz"), "xyzxyz"),
    **dict.fromkeys(("xxyy", "xxyyzz"), "xxyyzz"),
    **dict.fromkeys(("xywh", "xyzwhd", "ccwh", "cccwhd"), "size"),
    "xyxyzz": "xyxyzz",
}
# The columns of a 3D box. Without each third one, they are those of a 2D box.
_COLUMNS = {
    ("xmin", "ymin", "zmin", "xmax", "ymax", "zmax"): "xyzxyz",
    ("x1", "y1", "z1", "x2", "y2", "z2"): "",  # They may as well be the ends of a line.
    ("x", "y", "z", "width", "height", "depth"): "size",
    ("x", "y", "z", "w", "h", "d"): "size",
}
NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}


def boxes_of(row: Mapping[Any, Any]) -> tuple[Box, ...]:
    """All boxes of a row."""
    keys = {"".join(words(key)): key for key in row if isinstance(key, str)}
    mode = _MODES.get(str(row.get(keys.get("boxmode", "mode"))).lower(), "")
    boxes = [
        Box(key, box, mode) for plain, key in keys.items() if _BOX_KEYS.fullmatch(plain) for box in _in_cell(row[key])
    ]
    for names, mode in _COLUMNS.items():
        for columns in (names, (*names[:2], *names[3:5])):
            if all(name in keys for name in columns):
                cells = [row[keys[name]] for name in columns]
                texts = [str(cell).strip().lower() for cell in cells]
                # A case with nothing to detect has empty cells. And `1,200` may be either of two numbers.
                if not set(texts) <= NO_VALUE and not any(
                    re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) for text in texts
                ):
                    boxes.append(Box(keys[columns[0]], tuple(map(_number, cells)), mode))
                break
    return tuple(boxes)


def _in_cell(cell: Any) -> Iterator[tuple[float, ...]]:
    if isinstance(cell, str):  # As a table holds a list. Other text, such as a path, has no brackets.
        cell = [re.findall(r"[^\s,;]+", box) for box in re.findall(r"[\[(]([^\[\]()]*)[\])](?=[\s,\])]|$)", cell)]
    elif hasattr(cell, "tolist") and getattr(cell, "ndim", 0) in (1, 2):
        cell = cell.tolist()
    if not isinstance(cell, list | tuple) or any(isinstance(item, str | Mapping) for item in cell):
        return
    for box in cell if any(isinstance(item, list | tuple) or getattr(item, "ndim", 0) for item in cell) else [cell]:
        if hasattr(box, "__len__") and len(box):
            yield tuple(map(_number, box))


def _number(value: Any) -> float:
    if isinstance(value, str):  # Of a spreadsheet's marks, the last is the decimal one.
        value = re.sub(r"[\s'\u2019]|[.,](?=.*[.,])", "", unicodedata.normalize("NFKC", value)).replace(",", ".")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
