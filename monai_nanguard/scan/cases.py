"""The unit of a scan's work: a case and its files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

# About 15 times a whole-body CT of 512 x 512 x 1,000.
MAX_VOXELS = 4_000_000_000


class Member(NamedTuple):
    """One file of a case, or a folder of DICOM slices.

    Attributes:
        path: Where it is.
        label: Whether it is a label.
        key: The key or column that listed it.
        series: If it stands for one of many series in its folder, all the files of that series.
        origin: Whether it was found in a folder, named among other paths, or listed as something to train on.
        layout: The version of nnU-Net that preprocessed it, which tells how its arrays are laid out.
    """

    path: str
    label: bool = False
    key: str | None = None
    series: tuple[str, ...] = ()
    origin: Literal["found", "named", "listed"] = "found"
    layout: Literal["", "nnunet_v1", "nnunet_v2"] = ""


class Task(NamedTuple):
    """What a `dataset.json` declares.

    Attributes:
        file: Its path.
        classes: The values that labels may hold, or `None` if it does not say.
        channels: The names of the modalities, in order.
    """

    file: str
    classes: frozenset[int] | None
    channels: tuple[str, ...]


class Box(NamedTuple):
    """One box of a detection list.

    Attributes:
        key: The key or first column that holds it.
        numbers: As listed, with NaN for what is no number.
        mode: `"size"` or an order of corners such as `"xyzxyz"`, if the list says which.
    """

    key: str
    numbers: tuple[float, ...]
    mode: str = ""


class Case(NamedTuple):
    """Images and the labels that belong to them.

    Attributes:
        members: The files.
        loose: Whether a label need only fit one of the images, since it is a guess that they all share a grid.
        row: Its entry in a list, which may hold more than files, such as a class or boxes.
        files_only: Whether it is kept out of the preprocessing.
        task: What its dataset declares.
        boxes: The boxes of all rows that list it.
    """

    members: tuple[Member, ...]
    loose: bool = False
    row: Mapping[Any, Any] | None = None
    files_only: bool = False
    task: Task | None = None
    boxes: tuple[Box, ...] = ()


def case_name(case: Case, number: int) -> str:
    """What to call a case: its first image, or its place in the dataset if it has no files."""
    return min(case.members, key=lambda member: member.label).path if case.members else f"item {number}"
