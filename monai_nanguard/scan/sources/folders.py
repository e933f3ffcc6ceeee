"""Finds the cases in a folder, by its `dataset.json` where it has one and by the files' names elsewhere."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monai_nanguard.errors import ArgumentError
from monai_nanguard.logs import logger, printable
from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import format_by_name, is_dicom, is_hidden, split_suffix
from monai_nanguard.scan.sources.lists import json_rows, read_json
from monai_nanguard.scan.sources.nnunet import is_nnunet, preprocessed_cases, raw_cases
from monai_nanguard.scan.sources.records import cases_of_list
from monai_nanguard.scan.sources.roles import path_is_label
from monai_nanguard.scan.sources.tasks import task_of

DEEPEST = 200


def read_folder(root: str) -> tuple[list[Case], list[Member]]:
    """The cases that `dataset.json` files describe, and the other images at any depth, not yet paired."""
    cases: list[Case] = []
    paths: list[str] = []
    for folder, names in _walk(root):
        if names is None:
            paths.append(folder)  # Reading it fails again, and so becomes a finding.
            continue
        paths += _images(folder, names)
        cases += preprocessed_cases(folder, names)
        if "dataset.json" in names:
            try:
                file = str(Path(folder, "dataset.json"))
                content = read_json(file)
                task = task_of(content, file)
                cases += (case._replace(task=task) for case in _described(folder, content))
            except ArgumentError as error:
                logger.warning(printable(f"{error} The files are scanned without it."))
    listed = {os.path.abspath(member.path) for case in cases for member in case.members}
    return cases, [Member(path, path_is_label(path, root)) for path in paths if os.path.abspath(path) not in listed]


def too_deep(root: str) -> ArgumentError:
    """The refusal of a tree in which each step takes longer than the one before."""
    return ArgumentError(
        f"{root} has folders nested over {DEEPEST} deep, as a copy of a folder into itself makes them. "
        "Remove those, or name the folders that hold the images."
    )


def _walk(root: str) -> Iterator[tuple[str, list[str] | None]]:
    """Each folder once, with its files' names, or `None` if it cannot be listed."""
    top = Path(os.path.realpath(root))
    seen = set()
    pending = deque([(root, 0)])
    while pending:
        folder, depth = pending.popleft()
        if depth > DEEPEST:
            raise too_deep(root)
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
                pending.append((str(Path(entry)), depth + 1))  # Last, so that a folder is reported by its real name.
            else:
                pending.appendleft((str(Path(entry)), depth + 1))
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


def _described(folder: str, content: Any) -> list[Case]:
    if is_nnunet(content):
        names = content.get("channel_names")
        return raw_cases(folder, str(content["file_ending"]), len(names) if isinstance(names, dict | list) else 1)
    cases = cases_of_list(list(json_rows(content)), folder)
    # People delete imagesTs, which they have no labels for, and move datasets whose list has absolute paths.
    return [case for case in cases if any(os.path.isdir(os.path.dirname(item.path) or ".") for item in case.members)]
