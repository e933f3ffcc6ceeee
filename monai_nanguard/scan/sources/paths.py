"""Turns the paths that a user names into cases."""

from __future__ import annotations

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from monai_nanguard.errors import ArgumentError
from monai_nanguard.incidents.records import some
from monai_nanguard.logs import logger, printable
from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import format_by_name, is_dicom
from monai_nanguard.scan.readers.dicom_series import split_folder
from monai_nanguard.scan.sources.folders import read_folder, too_deep
from monai_nanguard.scan.sources.lists import TABLE_SUFFIXES, json_rows, read_json, refuse_special_file, table_rows
from monai_nanguard.scan.sources.nnunet import is_nnunet
from monai_nanguard.scan.sources.records import best_base, cases_of_list
from monai_nanguard.scan.sources.roles import pair, path_is_label
from monai_nanguard.scan.sources.tasks import task_of, with_tasks

_READS = "The scan reads NIfTI, Analyze, MGH, MINC, PAR/REC, AFNI, NRRD, DICOM, MetaImage, NumPy and pictures."


def find_cases(paths: Sequence[str | os.PathLike[str]], data_root: str | None = None) -> list[Case]:
    """The cases of any mix of image files, folders and lists, each once.

    Raises:
        ArgumentError: If a folder or list does not exist or cannot be understood, or there is no image at all.
    """
    names = [name for path in paths for name in _expand(os.fsdecode(path))]
    cases: list[Case] = []
    unpaired: list[Member] = []
    empty = []
    for name in names:
        listed, others = _read_source(name, data_root, alone=len(names) == 1)
        cases += listed
        unpaired += others
        if not listed and not others:
            empty.append(name)
    if not cases and not unpaired:
        raise ArgumentError(f"Found no images in {', '.join(empty[:3]) or 'an empty list'}. {_READS}")
    if len(names) < 10 or len(empty) < 3:  # A shell's `*` brings stray files along, which need no mention each.
        for name in empty:
            logger.warning(printable(f"Found no images in {name}."))
    members = {os.path.abspath(member.path): member for member in _as_series(unpaired)}.values()
    cases += pair(part for member in members for part in split_folder(member))
    cases = with_tasks(_each_once(cases))
    if not any(os.path.lexists(member.path) for case in cases for member in case.members):
        raise ArgumentError(f"{cases[0].members[0].path} does not exist.")
    return cases


def _expand(name: str) -> list[str]:
    """The path as the user meant it. Windows' shells and Python leave `*` and `~` to the program."""
    if not name:
        raise ArgumentError("The path is empty. Name a file, a folder or a list; `.` is the current folder.")
    name = os.path.expanduser(name)
    try:
        matches = [] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
    except RecursionError:
        raise too_deep(name) from None
    return [str(Path(match)) for match in matches or [name]]


def _read_source(name: str, data_root: str | None, alone: bool) -> tuple[list[Case], list[Member]]:
    if os.path.isdir(name):
        if not os.access(name, os.R_OK | os.X_OK):
            raise ArgumentError(f"Cannot read {name}: Permission denied.")
        return read_folder(name)
    if os.path.basename(name).startswith("._"):
        return [], []
    if format_by_name(name) or is_dicom(name):
        return [], [Member(name, path_is_label(name), origin="listed" if alone else "named")]
    if not os.path.exists(name):
        raise ArgumentError(f"{name} does not exist.")
    if alone:
        refuse_special_file(name)
    folder, task = os.path.dirname(name), None
    bases = [data_root] if data_root else [folder, "", os.path.normpath(os.path.join(folder, os.pardir))]
    if name.lower().endswith(".json"):
        content = read_json(name)
        if is_nnunet(content):
            return read_folder(data_root or folder or ".")
        task = task_of(content, name)
        rows = [] if isinstance(content, dict) and "findings" in content else list(json_rows(content))
    elif name.lower().endswith(TABLE_SUFFIXES):
        rows = table_rows(name, bases)
    elif name.lower().endswith((".xlsx", ".xls", ".ods")):
        raise ArgumentError(f"{name} is a workbook. Save its sheet as CSV and scan that.")
    else:
        return [], []
    cases = [case._replace(task=task) for case in cases_of_list(rows, best_base(rows, bases))]
    if cases and not any(os.path.lexists(member.path) for case in cases for member in case.members):
        raise ArgumentError(
            f"None of the files that {name} lists exists; the first is {cases[0].members[0].path}. "
            "If its paths are relative to another folder, name that with --data-root (data_root in Python)."
        )
    imageless = [case.members[0].path for case in cases if all(member.label for member in case.members)]
    if 0 < len(imageless) < len(cases):
        logger.warning(printable(f"{name} names no image for {some(imageless)}."))
    return cases, []


def _as_series(members: list[Member]) -> list[Member]:
    """`folder/*.dcm` means the folder's series, of which one slice may well be blank."""
    slices: dict[str, set[str]] = defaultdict(set)
    for member in members:
        if not os.path.isdir(member.path) and is_dicom(member.path):
            slices[os.path.dirname(member.path)].add(member.path)
    whole = {}
    for folder, paths in slices.items():
        if len(paths) > 1 and os.path.isdir(folder or "."):
            beside = (str(Path(folder, name)) for name in os.listdir(folder or ".") if not name.startswith("."))
            if all(path in paths or not is_dicom(path) for path in beside):
                whole.update(dict.fromkeys(paths, folder or "."))
    return [member._replace(path=whole.get(member.path, member.path)) for member in members]


def _each_once(cases: list[Case]) -> list[Case]:
    """Folds list a case again and again, and a folder holds the files that its list names."""
    unique: dict[tuple[str, ...], Case] = {}
    for case in cases:
        paths = tuple(sorted(os.path.abspath(member.path) for member in case.members))
        first = unique.setdefault(paths, case)
        if case.boxes and first is not case:  # A table has a row for each box.
            unique[paths] = first._replace(boxes=tuple(dict.fromkeys((*first.boxes, *case.boxes))))
    paired = {path for paths in unique if len(paths) > 1 for path in paths}
    return [case for paths, case in unique.items() if len(paths) > 1 or paths[0] not in paired]
