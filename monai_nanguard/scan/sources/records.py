"""Turns the rows of a list (CSV, JSON or Python) into cases: which cells are files, and where those files are."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import format_by_name, holds_dicom, split_suffix
from monai_nanguard.scan.sources.boxes import NO_VALUE, boxes_of
from monai_nanguard.scan.sources.roles import key_is_image, pair, path_is_label
from monai_nanguard.tensors.keys import is_target, words

Row = Mapping[Any, Any]

_DESCRIPTIVE = {"id", "name", "original", "source"}
_SAMPLED_ROWS = 200


def cell_texts(value: Any) -> Iterator[str]:
    """The texts in a cell, which may list several modalities."""
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value).strip()
        if text.lower() not in NO_VALUE:
            yield text
    elif isinstance(value, list | tuple):
        for item in value:
            yield from cell_texts(item)


def locate(text: str, base: str) -> str:
    """The path that a cell means, whichever system wrote it."""
    slashed = os.path.expanduser(text.replace("\\", "/"))
    # macOS and Linux store accents in different forms that look the same.
    spellings = (text, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    for spelling in dict.fromkeys((*spellings, *map(_as_utf8, spellings))):
        if os.path.lexists(path := str(PurePath(base, spelling))):
            return path
    return text if re.match(r"[A-Za-z]:/", slashed) else str(PurePath(base, _as_utf8(slashed)))


def _as_utf8(text: str) -> str:
    """The name that has this text's UTF-8 bytes. It differs where the locale is not UTF-8, as in many batch jobs."""
    try:
        return os.fsdecode(text.encode("utf-8", "surrogateescape"))
    except UnicodeError:
        return text


def _files(text: str, base: str) -> list[str]:
    """Usually one file. The lists of nnU-Net v1 name `case.nii.gz` for `case_0000.nii.gz` and its siblings."""
    path = locate(text, base)
    stem, suffix = split_suffix(path)
    channels: list[str] = []
    if suffix and not os.path.lexists(path):
        while os.path.lexists(channel := os.path.join(os.path.dirname(path), f"{stem}_{len(channels):04}{suffix}")):
            channels.append(channel)
    return channels or [path]


def best_base(rows: Sequence[Row], bases: Sequence[str]) -> str:
    """The folder under which most of the list's paths exist. It is one for all rows, so that no two datasets mix."""
    sample = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    texts = [text for row in sample for value in row.values() for text in cell_texts(value)]
    return max(bases, key=lambda base: sum(_is_image(_files(text, base)[0]) for text in texts))


def _is_image(path: str) -> bool:
    return os.path.lexists(path) if format_by_name(path) else holds_dicom(path)


def _file_keys(rows: Sequence[Row], base: str) -> dict[Any, bool]:
    """The keys that hold files, and for each whether it has DICOM paths with no suffix to know them by."""
    columns: dict[Any, list[str]] = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key] += cell_texts(value)
    keys, absent = {}, []
    for key, texts in columns.items():
        named = [text for text in texts if format_by_name(text)]
        others = [text for text in texts if not format_by_name(text)][:_SAMPLED_ROWS]
        # A patient's ID or a class is often also the name of the folder in which the listed files are.
        may_be_dicom = key_is_image(str(key)) or not isinstance(key, str) or _looks_like_path(others)
        bare = may_be_dicom and any(holds_dicom(locate(text, base)) for text in others)
        if bare or named or (key_is_image(str(key)) and _looks_like_path(others) and not _descriptive(key)):
            keys[key] = bare
            if not bare and _descriptive(key) and not any(_is_image(locate(text, base)) for text in named):
                absent.append(key)
    # `original_name` beside `image` describes the file and is no path.
    return {key: bare for key, bare in keys.items() if key not in absent} or keys


def _holds_only_files(key: Any, rows: Sequence[Row]) -> bool:
    """Whether most cells of this column of images or labels name a file, so that the loader gets the others too."""
    if not isinstance(key, str) or _descriptive(key) or not (key_is_image(key) or is_target(key)):
        return False
    are_files = [bool(format_by_name(text)) for row in rows for text in cell_texts(row.get(key))]
    return 2 * sum(are_files) > len(are_files)


def _descriptive(key: Any) -> bool:
    return not _DESCRIPTIVE.isdisjoint(words(str(key)))


def _looks_like_path(texts: Sequence[str]) -> bool:
    return any(re.search(r"[/\\]|\.[A-Za-z]\w*$", text) for text in texts)


def cases_of_rows(rows: Sequence[Row], base: str = "") -> list[Case]:
    """One case for each row. It has no members if the row names no file.

    Args:
        rows: Keys or column names with their cells. A key that is not a string is a column with no name.
        base: The folder that relative paths start from.
    """
    keys = _file_keys(rows, base)
    strict = [key for key in keys if _holds_only_files(key, rows)]
    cases = []
    for row in rows:
        members = []
        is_case = any(format_by_name(text) for key in keys for text in cell_texts(row.get(key)))  # And no footer.
        for key, bare in keys.items():
            for text in cell_texts(row.get(key)):
                if bare or _looks_like_path([text]) or (is_case and key in strict):
                    members += [_member(path, key) for path in _files(text, base)]
        label_keys = {member.key for member in members if member.label}
        unsure = any(not member.label and not key_is_image(member.key or "image") for member in members)
        cases.append(Case(tuple(members), loose=unsure or len(label_keys) > 1, row=row, boxes=boxes_of(row)))
    return cases


def cases_of_list(rows: Sequence[Row], base: str) -> list[Case]:
    """The cases of a whole list. A list of bare paths is paired up as the files of a folder are."""
    cases = [case for case in cases_of_rows(rows, base) if case.members]
    if all(len(case.members) == 1 and case.members[0].key is None and not case.boxes for case in cases):
        return pair(dict.fromkeys(case.members[0] for case in cases))
    return cases


def _member(path: str, key: Any) -> Member:
    if not isinstance(key, str):
        return Member(path, path_is_label(path), origin="listed")
    return Member(path, is_target(key) or (not key_is_image(key) and path_is_label(path)), key, origin="listed")
