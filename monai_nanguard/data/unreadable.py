"""A sample for which the dataset raised: whether the sample can be at fault, and which of its files is."""

from __future__ import annotations

import errno
import os
import traceback
import zlib
from typing import Any

from torch import OutOfMemoryError

from monai_nanguard.data import inspection
from monai_nanguard.data.listing import files_of, first_file, is_a
from monai_nanguard.errors import BadVolumeError, NanGuardError, causes
from monai_nanguard.incidents.records import FAULTS_OF_FILES, AffectedFile
from monai_nanguard.logs import printable
from monai_nanguard.tensors.exceptions import is_numerical

_MACHINE_ERRORS = (MemoryError, OutOfMemoryError, ImportError, StopIteration)
_MACHINE_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_MACHINE_WORDS = ("out of memory", "allocate memory", "not enough memory", "No space left", "shared memory")


def is_fault_of_machine(error: BaseException) -> bool:
    """Whether no other sample would help: memory, the disk or a library is lacking, or a guard has given up."""
    return any(
        isinstance(link, _MACHINE_ERRORS)
        or getattr(link, "errno", None) in _MACHINE_CODES
        or (isinstance(link, NanGuardError) and not isinstance(link, BadVolumeError))
        or (isinstance(link, RuntimeError) and any(words in _first_line(link) for words in _MACHINE_WORDS))
        for link in causes(error)
    )


def is_surely_damage(error: BaseException) -> bool:
    """Whether the error comes from a check, a reader or bad numbers. Any other error may just as well be a bug."""
    chain = causes(error)
    is_known = any(isinstance(link, BadVolumeError) or _is_from_reader(link) for link in chain) or is_numerical(error)
    return is_known and not is_fault_of_machine(error)


def describe(error: BaseException, dataset: Any, index: int) -> AffectedFile:
    """The record of the sample `index`, for which `dataset` raised `error`. Compose may have wrapped the original."""
    chain, name = causes(error), first_file(dataset, index)
    for link in chain:
        if isinstance(link, BadVolumeError):
            facts, fault = _first_line(link), FAULTS_OF_FILES.get(link.kind, "unreadable")
            file = inspection.file_at_fault(dataset, index, link.key, fault, link.file) or link.file or name
            # A cache may have lost the name, and MONAI keeps only the first of several.
            if facts.startswith(("key '", "Volume: ")):
                facts = f"{printable(file or f'case {index}')}, {facts}"
            elif file and link.file and file != link.file:
                facts = f"{printable(file)}: {facts.partition(': ')[2]}"
            return AffectedFile(file, index, fault, facts)
    listed = [path for paths in files_of(dataset, index).values() for path in paths]
    for link in chain:
        file = _file_being_read(link)
        if file or _is_from_reader(link):
            file = file or _path_of(getattr(link, "filename", None)) or inspection.unreadable_file(listed) or name
            return AffectedFile(file, index, "unreadable", _because(file, index, "cannot be read", link))
    file = inspection.file_at_fault(dataset, index, None, "nan")
    verb = "holds NaN or Inf, and cannot be transformed" if file else "cannot be transformed"
    file = file or inspection.file_at_fault(dataset, index, None, "blank") or name
    return AffectedFile(file, index, "unreadable", _because(file, index, verb, chain[-1]))


def add_name(error: BaseException, damage: AffectedFile) -> BaseException:
    """The program's own error, with the file's name below its traceback. Python 3.10 keeps the note and omits it."""
    vars(error).setdefault("__notes__", []).append(f"nanguard: {damage.reason}")
    return error


def _because(file: str | None, index: int, verb: str, error: BaseException) -> str:
    return f"{printable(file or f'case {index}')} {verb}: {type(error).__name__}: {_first_line(error)}"


def _first_line(error: BaseException) -> str:
    return printable(str(error).strip().partition("\n")[0])


def _is_from_reader(error: BaseException) -> bool:
    is_from_nibabel = is_a(error, "ImageFileError") or is_a(error, "HeaderDataError")
    return isinstance(error, OSError | EOFError | zlib.error) or is_from_nibabel or bool(_file_being_read(error))


def _file_being_read(error: BaseException) -> str | None:
    """The path that was being read when `error` was raised, which a truncated file's error does not mention."""
    file, is_in_reader = None, False
    paths: list[str] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        variables, function = frame.f_locals, frame.f_code.co_name
        owner = variables.get("self")
        if function == "__call__" and is_a(owner, "LoadImage"):
            given = variables.get("filename")
            paths = list(filter(None, map(_path_of, given if isinstance(given, list | tuple) else [given])))
            file = next(iter(paths), file)
        elif function in ("read", "get_data") and is_a(owner, "ImageReader"):
            is_in_reader = True
            # Of several files under one key, the one that the reader's loop had got to.
            reached = (_path_of(variables.get(name)) for name in ("name", "filename", "i"))
            file = next((path for path in reached if path and path in paths), file)
        elif function in ("load", "open", "imread", "dcmread") and frame.f_code.co_argcount and not is_in_reader:
            # Such as torch's for the entry of a persistent cache, or NumPy's in a dataset of the user's.
            path = _path_of(variables.get(frame.f_code.co_varnames[0]))
            file, is_in_reader = path or file, bool(path)
    # Outside the readers, LoadImage raises RuntimeError when none of them copes. The rest is its misuse.
    return file if is_in_reader or isinstance(error, RuntimeError) else None


def _path_of(value: Any) -> str:
    """MONAI 1.4 loops over nibabel's images, and later versions over their paths too."""
    value = value.get_filename() if is_a(value, "FileBasedImage") else value
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
