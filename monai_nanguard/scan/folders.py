"""Finds the cases in a folder, by its `dataset.json` where it has one and by the files' names elsewhere."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai_nanguard.errors import ArgumentError
from monai_nanguard.logs import logger, printable
from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import format_by_name, is_dicom, is_hidden, split_suffix
from monai_nanguard.scan.lists import json_rows, read_json
from monai_nanguard.scan.records import cases_of_list
from monai_nanguard.scan.roles import path_is_label


def read_folder(root: str) -> tuple[list[Case], list[Member]]:
    """The cases that `dataset.json` files describe, and the other images at any depth, not yet paired."""
    cases: list[Case] = []
    paths: list[str] = []
    for folder, names in _walk(root):
        if names is None:
            paths.append(folder)  # Reading it fails again, and so becomes a finding.
            continue
        paths += _images(folder, names)
        if "dataset.json" in names:
            try:
                cases += _described(folder, read_json(os.path.join(folder, "dataset.json")))
            except ArgumentError as error:
                logger.warning(printable(f"{error} The files are scanned without it."))
    listed = {os.path.abspath(member.path) for case in cases for member in case.members}
    return cases, [Member(path, path_is_label(path, root)) for path in paths if os.path.abspath(path) not in listed]


def _walk(root: str) -> Iterator[tuple[str, list[str] | None]]:
    """Each folder once, with its files' names, or `None` if it cannot be listed."""
    top = Path(os.path.realpath(root))
    seen = set()
    pending = deque([root])
    while pending:
        folder = pending.popleft()
        real = Path(os.path.realpath(folder))
        if real in seen or real in top.parents:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry for entry in listing if not is_hidden(entry.name)), key=lambda e: e.name)
        except OSError:
            yield folder, None
            continue
        names = []
        for entry in entries:
            if not os.path.isdir(entry):
                names.append(entry.name)
            elif entry.is_symlink():
                pending.append(str(Path(entry)))  # Last, so that a folder is reported under its real name.
            else:
                pending.appendleft(str(Path(entry)))
        yield folder, names


def _images(folder: str, names: list[str]) -> Iterator[str]:
    """The image files of one folder. The folder itself stands for its DICOM files, which a worker sorts into series."""
    headers = {stem for stem, suffix in map(split_suffix, names) if suffix.startswith(".hdr")}
    has_dicom = False
    for name in names:
        path = str(Path(folder, name))
        stem, suffix = split_suffix(name)
        if format_by_name(name) in (None, "dicom"):
            has_dicom = has_dicom or is_dicom(path)
        elif not (suffix.startswith(".img") and stem in headers):
            yield path
    if has_dicom:
        yield folder


def is_nnunet(content: Any) -> bool:
    """Whether this is the `dataset.json` of nnU-Net v2, which lists no files."""
    return isinstance(content, dict) and "file_ending" in content and "dataset" not in content


def _described(folder: str, content: Any) -> list[Case]:
    if is_nnunet(content):
        names = content.get("channel_names")
        return _nnunet_cases(folder, str(content["file_ending"]), len(names) if isinstance(names, dict | list) else 1)
    cases = cases_of_list(list(json_rows(content)), folder)
    # People delete imagesTs, which they have no labels for, and move datasets whose list has absolute paths.
    return [case for case in cases if any(os.path.isdir(os.path.dirname(item.path) or ".") for item in case.members)]


def _nnunet_cases(folder: str, ending: str, channels: int) -> list[Case]:
    """Every training case must have all its channels and a label, so a file that is not there is missing."""
    found: dict[tuple[str, str | None], str] = {}
    for part, pattern in (("imagesTr", r"(.+)_(\d{4})"), ("labelsTr", r"(.+)()")):
        try:
            names = sorted(os.listdir(Path(folder, part)))
        except OSError:
            return []
        for name in names:
            if not is_hidden(name) and (match := re.fullmatch(pattern + re.escape(ending), name, re.IGNORECASE)):
                found[match[1], match[2]] = str(Path(folder, part, name))
    if not any(channel for _, channel in found):
        return []
    cases = []
    for name in sorted({name for name, _ in found}):
        members = []
        for channel in (f"{number:04}" for number in range(channels or 1)):
            expected = str(Path(folder, "imagesTr", f"{name}_{channel}{ending}"))
            members.append(Member(found.get((name, channel), expected), False, "image"))
        members.append(Member(found.get((name, ""), str(Path(folder, "labelsTr", name + ending))), True, "label"))
        cases.append(Case(tuple(members)))
    return cases
