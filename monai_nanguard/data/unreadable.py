"""Telling a bad case from a bug: which exceptions another sample can avoid, and on which file."""

from __future__ import annotations

import errno
import traceback
import zlib
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from monai.data import ArrayDataset, CacheDataset, Dataset, ImageDataset, ImageReader, PersistentDataset, ZipDataset
from monai.transforms import LoadImage
from monai.utils import OptionalImportError, ensure_tuple
from nibabel.filebasedimages import FileBasedImage, ImageFileError
from nibabel.spatialimages import HeaderDataError
from torch import OutOfMemoryError
from torch.utils.data import ConcatDataset, Subset

from monai_nanguard.errors import BadVolumeError
from monai_nanguard.logs import printable
from monai_nanguard.tensors.exceptions import causes, is_numerical
from monai_nanguard.transforms.volumes import path_in

_READ_ERRORS = (OSError, EOFError, zlib.error, ImageFileError, HeaderDataError)
_MACHINE_ERRORS = (MemoryError, OutOfMemoryError, ImportError, OptionalImportError)
_MACHINE_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_IN_LISTED_ORDER = {Dataset, CacheDataset, PersistentDataset, ImageDataset, ArrayDataset, ZipDataset}
_IN_LISTED_ORDER |= {Subset, ConcatDataset}


def reason_for(error: BaseException, case: str) -> str | None:
    """One line on why a sample failed, with its file. None if the fault is not the case's, and must pass through.

    Args:
        error: What the dataset raised. Compose wraps the original, possibly several times.
        case: The case's name, for an error that names no file.
    """
    chain = causes(error)
    for link in chain:
        if isinstance(link, BadVolumeError):
            facts = _first_line(link)
            # A cache may have lost the volume's file name.
            is_nameless = facts.startswith(("key '", "Volume: "))
            return f"{printable(case)}, {facts}" if is_nameless else facts
    if any(isinstance(link, _MACHINE_ERRORS) or getattr(link, "errno", None) in _MACHINE_CODES for link in chain):
        return None
    for link in chain:
        file = _file_being_read(link)
        if file is not None or isinstance(link, _READ_ERRORS):
            file = file or path_in(getattr(link, "filename", None)) or case
            return f"{printable(file)} cannot be read: {type(link).__name__}: {_first_line(link)}"
    for link in reversed(chain):
        if is_numerical(link):
            return f"{printable(case)} cannot be transformed: {type(link).__name__}: {_first_line(link)}"
    return None


def _first_line(error: BaseException) -> str:
    return printable(str(error).strip().partition("\n")[0])


def _file_being_read(error: BaseException) -> str | None:
    """The path that LoadImage was reading when this was raised, which a truncated file's error does not mention."""
    file, is_in_reader = None, False
    paths: list[str] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name not in ("__call__", "read", "get_data"):
            continue
        owner = frame.f_locals.get("self")
        if isinstance(owner, LoadImage):
            paths = [path_in(path) for path in ensure_tuple(frame.f_locals.get("filename"))]
            file = next(filter(None, paths), file)
        elif isinstance(owner, ImageReader):
            is_in_reader = True
            # Of several files under one key, the one that the reader's loop had got to.
            reached = (_path_of(frame.f_locals.get(name)) for name in ("name", "filename", "i"))
            file = next((path for path in reached if path and path in paths), file)
    # Outside the readers, LoadImage raises RuntimeError when none of them copes. The rest is its misuse.
    return file if is_in_reader or isinstance(error, RuntimeError) else None


def _path_of(value: Any) -> str:
    """MONAI 1.4 loops over nibabel's images, and later versions over their paths too."""
    return path_in(value.get_filename() if isinstance(value, FileBasedImage) else value)


def case_name(dataset: Any, index: int) -> str:
    """The first path in the case's entry of a MONAI dataset's list, or else its index."""
    return listed_path(dataset, index, only_if_sure=False) or f"case {index}"


def listed_path(dataset: Any, index: int, only_if_sure: bool = True) -> str:
    """That path, or "". It is sure in the datasets that are known to make each sample from the entry of its index."""
    if only_if_sure and type(dataset) not in _IN_LISTED_ORDER:
        return ""
    if isinstance(dataset, Subset):
        return listed_path(dataset.dataset, dataset.indices[index], only_if_sure)
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return listed_path(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part], only_if_sure)
    if isinstance(dataset, ArrayDataset | ZipDataset):
        return listed_path(dataset.data[0] if isinstance(dataset, ZipDataset) else dataset.dataset, index, only_if_sure)
    data = dataset.image_files if isinstance(dataset, ImageDataset) else getattr(dataset, "data", None)
    if hasattr(data, "data") and not hasattr(data, "shape"):  # A dataset of a dataset.
        return listed_path(data, index, only_if_sure)
    entry = data[index] if isinstance(data, list | tuple) and index < len(data) else None
    candidates = [entry.get("image"), *entry.values()] if isinstance(entry, Mapping) else [entry]
    return next(filter(None, map(path_in, candidates)), "")
