"""Pairs the masks of a BIDS dataset, which lie in `derivatives/`, with their images."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import format_by_name, split_suffix

# A mask lies on its image's grid only if these agree. The rest must agree where both names have them.
_GRID_ENTITIES = ("ses", "space", "res")
_SCAN_ENTITIES = ("task", "acq", "ce", "trc", "rec", "dir", "run", "echo", "chunk", "sample", "stain")
_NATIVE_SPACES = ("orig", "native", "individual")


class Name(NamedTuple):
    """`sub-01_T1w_label-lesion_mask` has the entities `sub` and `label`, and the words `T1w` and `mask`."""

    entities: dict[str, str]
    words: tuple[str, ...]


class _File(NamedTuple):
    member: Member
    name: Name
    pipeline: tuple[str, ...]  # The folders from `derivatives` to the subject's. Raw data has none.
    datatype: str


def parse_name(path: str) -> Name | None:
    """The parts of a BIDS file's name, or `None` if it is no such name."""
    stem = split_suffix(path)[0]
    if not stem.startswith("sub-"):
        return None
    parts = [part.partition("-") for part in stem.split("_")]
    entities = {key: value for key, dash, value in parts if dash}
    if entities.get("space") in _NATIVE_SPACES:
        del entities["space"]
    return Name(entities, tuple(key for key, dash, _ in parts if not dash))


def pair_bids(members: Sequence[Member]) -> tuple[list[Case], list[Member]]:
    """The cases of the masks that have an image, and the other files."""
    subjects: dict[object, list[_File]] = defaultdict(list)
    for member in members:
        if name := parse_name(member.path):
            folders = PurePath(os.path.abspath(member.path)).parent.parts
            subject = f"sub-{name.entities['sub']}"
            above = folders[: folders.index(subject)] if subject in folders else folders
            root = above[: above.index("derivatives")] if "derivatives" in above else above
            pipeline = above[len(root) :]
            root = root[:-1] if root[-1] in ("rawdata", "raw") else root
            is_picture = format_by_name(member.path) == "picture"  # Beside a volume, it is a preview.
            subjects[root, subject, is_picture].append(_File(member, name, pipeline, folders[-1]))
    masks: dict[tuple[Member, ...], list[Member]] = defaultdict(list)
    for files in subjects.values():
        for mask in (file for file in files if file.member.label):
            if images := _images_of(mask, [file for file in files if not file.member.label]):
                masks[images].append(mask.member)
    cases = [Case((*images, *own), loose=len(images) > 1) for images, own in masks.items()]
    paired = {member for case in cases for member in case.members}
    return cases, [member for member in members if member not in paired]


def _images_of(mask: _File, images: Sequence[_File]) -> tuple[Member, ...]:
    fitting = [image for image in images if image.pipeline in (mask.pipeline, ()) and _may_belong(mask, image)]
    # A pipeline that writes images too has as a rule resampled them.
    fitting = [image for image in fitting if image.pipeline == mask.pipeline] or fitting
    hints = {*mask.name.words, *mask.name.entities.values()}
    named = [image for image in fitting if image.name.words and image.name.words[-1] in hints]
    return tuple(image.member for image in named or fitting)


def _may_belong(mask: _File, image: _File) -> bool:
    ours, theirs = dict(mask.name.entities), image.name.entities
    if "space" not in theirs and ours.get("space") in image.name.words:  # `space-T1w` is the T1w image's own.
        del ours["space"]
    datatypes = {file.datatype for file in (mask, image) if not file.datatype.startswith(("sub-", "ses-"))}
    return (
        len(datatypes) < 2
        and all(ours.get(key) == theirs.get(key) for key in _GRID_ENTITIES)
        and all(ours[key] == theirs[key] for key in _SCAN_ENTITIES if key in ours and key in theirs)
    )
