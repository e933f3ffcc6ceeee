"""Reads the files that list a dataset: JSON datalists, and tables as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet

from monai_nanguard.errors import ArgumentError
from monai_nanguard.scan.formats import format_by_name, holds_dicom
from monai_nanguard.scan.sources.records import Row, cell_texts, locate
from monai_nanguard.scan.sources.roles import key_is_image
from monai_nanguard.tensors.keys import is_target

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t| "
_SAMPLED_LINES = 100
_DEEPEST = 100
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # How zip, .xls and gzip files start.
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a\0"))
# A list has few letters beyond ASCII. Among all code pages, chardet would take most Western names for Baltic or Polish.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "gb18030", "cp932"),
)


def refuse_special_file(path: str) -> None:
    """Opening a pipe may wait for ever, and a device may never end."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ArgumentError(f"{path} is a pipe, a device or a folder, and no list. Save the list as a file.")


def read_text(path: str) -> str:
    """A text file in any of `_ENCODINGS`."""
    refuse_special_file(path)
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from error
    # Without the padding that some exports end with, which would pass for binary content.
    encoding = chardet.detect(raw.rstrip(b"\0\x1a"), max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None or raw.startswith(_ARCHIVES):
        raise ArgumentError(f"{path} is no text, but perhaps a workbook or an archive. Save it as CSV, or unpack it.")
    return raw.decode(encoding, errors="replace").translate(_INVISIBLE)


def read_json(path: str) -> Any:
    """The content of a JSON file."""
    text = read_text(path)
    too_deep = ArgumentError(f"{path} is nested over {_DEEPEST} levels deep, so it is no datalist. Check its source.")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        hint = " In JSON, a backslash is written twice." if "escape" in error.msg else ""
        place = f"line {error.lineno}, column {error.colno}"
        raise ArgumentError(f"{path} is not valid JSON: {error.msg} at {place}.{hint}") from error
    except ValueError as error:  # Such as a number of thousands of digits.
        raise ArgumentError(f"{path} cannot be read as JSON: {error}") from error
    level = [content]
    for _ in range(_DEEPEST):
        nests = (nest.values() if isinstance(nest, dict) else nest for nest in level if isinstance(nest, dict | list))
        level = [item for nest in nests for item in nest if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return content


def json_rows(content: Any) -> Iterator[Row]:
    """The entries of a datalist, from all its sections however they are named and nested."""
    if isinstance(content, list):
        for item in content:
            if isinstance(item, str):
                yield {0: item}
            else:
                yield from [item] if isinstance(item, dict) and _is_entry(item) else json_rows(item)
    elif isinstance(content, dict):
        if columns := _parallel_lists(content):
            yield from (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
        elif _is_entry(content):
            yield content
        else:
            for value in content.values():
                yield from json_rows(value)


def _parallel_lists(content: dict[str, Any]) -> dict[str, list[Any]]:
    """The columns of `{"images": [...], "labels": [...]}`, or none if this is something else."""
    columns = {
        key: value
        for key, value in content.items()
        if (key_is_image(key) or is_target(key))
        and isinstance(value, list)
        and any(map(format_by_name, cell_texts(value)))
    }
    has_both = len(set(map(is_target, columns))) == 2
    return columns if has_both and len(set(map(len, columns.values()))) == 1 else {}


def _is_entry(content: dict[str, Any]) -> bool:
    """Whether this is one case, such as `{"image": ..., "label": ...}`, and not the sections of a datalist."""
    lists = [value for value in content.values() if isinstance(value, list)]
    if any(isinstance(item, dict) and _is_entry(item) for value in lists for item in value[:1]):
        return False
    if any(key_is_image(key) and isinstance(value, str) for key, value in content.items()):
        return True
    # `{"images": [...]}` lists many cases, where `{"image": [t1, t2], "label": path}` is one.
    return any(isinstance(value, str) and format_by_name(value) for value in content.values()) or any(
        key.lower() == "image" and any(cell_texts(value)) for key, value in content.items()
    )


def table_rows(path: str, bases: Sequence[str]) -> list[Row]:
    """The rows of a table below its header. Columns are numbered if it has no header."""
    text = read_text(path)
    sample = "\n".join([line for line in text.splitlines() if line.strip()][:_SAMPLED_LINES])
    try:
        # csv.Sniffer fails on title rows. The right delimiter is the one that yields the most paths.
        delimiter = max(_DELIMITERS, key=lambda delimiter: _score(_split(sample, delimiter), bases, delimiter))
        table = _split(text, delimiter)
    except csv.Error as error:
        raise ArgumentError(f"{path} cannot be read as a table: {error}. Look for an unclosed quote.") from error
    for row in table:
        for cell in row:
            if "\n" in cell and any(map(format_by_name, cell.splitlines()[:-1])):
                raise ArgumentError(f"{path} has an unclosed quote before {cell.splitlines()[0]!r}. Remove it.")
    first = next((index for index, row in enumerate(table) if any(_is_path(cell, bases) for cell in row)), 0)
    width = max((len(row) for row in table[first:]), default=0)
    above = [row for row in table[:first] if len(row) > 1 or width == 1][::-1]
    # Titles come above the header, and units or rulers below it.
    header = max(above, key=lambda row: sum(key_is_image(cell) or is_target(cell) for cell in row), default=[])
    keys: list[Any] = []
    for index in range(width):
        name = header[index].lstrip("# ") if index < len(header) else ""
        keys.append(index if not name else f"{name} {index + 1}" if name in keys else name)
    rows = [row for row in table[first:] if row != header and not _is_comment(row, bases)]
    return [dict(zip(keys, row, strict=False)) for row in rows]


def _split(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip().strip(_QUOTES).strip() for cell in row] for row in reader)
    return [row for row in rows if any(row)]


def _score(rows: list[list[str]], bases: Sequence[str], delimiter: str) -> tuple[int, int, int]:
    cells = [cell for row in rows for cell in row if cell]
    found = sum(any(os.path.lexists(locate(cell, base)) for base in bases) for cell in cells)
    named = sum(map(bool, map(format_by_name, cells))) if delimiter != " " else 0
    return found, named, len(cells) if delimiter != " " else 0


def _is_path(cell: str, bases: Sequence[str]) -> bool:
    if key_is_image(cell) and cell.isalpha():  # A header, though a folder may have the same name.
        return False
    return bool(format_by_name(cell) or (cell and any(holds_dicom(locate(cell, base)) for base in bases)))


def _is_comment(row: list[str], bases: Sequence[str]) -> bool:
    return row[0].startswith("#") and not any(os.path.lexists(locate(row[0], base)) for base in bases)
