"""Sorts DICOM files into series, and reads each series as one volume."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.formats import is_dicom, is_hidden
from monai_nanguard.scan.volumes import (
    INSTALL,
    Unreadable,
    Volume,
    explain_failure,
    refuse_oversized,
    require,
    with_normal,
)

_DECODERS = "pip install 'pylibjpeg[all]'"
_SERIES_UID = 0x0020000E
_LARGE_FOLDER = 100


class _Header(NamedTuple):
    number: int
    path: str
    shape: tuple[int, int, int]
    series: object
    segmentation: bool
    has_geometry: bool


def _files_in(folder: str) -> list[str]:
    names = sorted(name for name in os.listdir(folder) if not is_hidden(name))
    return [file for name in names if is_dicom(file := str(Path(folder, name))) and not os.path.isdir(file)]


def split_folder(member: Member) -> list[Member]:
    """One member for each series of a large folder, so that all workers share a flat folder of radiographs."""
    with suppress(OSError):  # Not a folder, or one that its worker will report.
        names = os.listdir(member.path)
        if len(names) < _LARGE_FOLDER:
            return [member]
        # The usual large folder is one long series, which a few headers show.
        probes = [str(Path(member.path, name)) for name in sorted(names)[:: len(names) // 4]]
        if len({_series_uid(file) for file in probes} - {None}) < 2:
            return [member]
        series: dict[str, list[str]] = defaultdict(list)
        for file in _files_in(member.path):
            series[_series_uid(file) or file].append(file)
        return [member._replace(path=files[0], series=tuple(files)) for files in series.values()] or [member]
    return [member]


def _series_uid(path: str) -> str | None:
    with suppress(Exception), warnings.catch_warnings():  # What is wrong is for a worker to find and report.
        import pydicom

        warnings.simplefilter("ignore")
        if os.path.isfile(path):
            return str(pydicom.dcmread(path, stop_before_pixels=True, specific_tags=[_SERIES_UID])[_SERIES_UID].value)
    return None


def read_dicom(path: str, max_voxels: int, files: Sequence[str] = ()) -> Iterator[Volume | Unreadable]:
    """The series of a folder, or the image of one file. Plans, reports and contours have no voxels and yield none."""
    paths = list(files or [path])
    if os.path.isdir(path):
        paths = _files_in(path)
        if not paths:
            raise Unreadable("It is a folder with no DICOM files in it.", "Name the folder that holds the slices.")
    require("pydicom", "DICOM")
    series: dict[object, list[_Header]] = defaultdict(list)
    for file in paths:
        try:
            if header := _read_header(file):
                series[header.series].append(header)
        except Exception as error:
            yield explain_failure(error, file)
    for headers in series.values():
        headers.sort(key=lambda header: (header.number, header.path))  # MONAI's order, which a label must match.
        name = path if len(series) == 1 and len(headers) > 1 else headers[0].path
        try:
            refuse_oversized((*headers[0].shape[:2], headers[0].shape[2] * len(headers)), max_voxels)
            yield _read_series(name, headers)
        except Exception as error:
            failure = explain_failure(error)
            failure.file = failure.file or name
            yield failure


def _read_header(path: str) -> _Header | None:
    import pydicom

    if not os.path.isfile(path):
        raise OSError("it is a broken link, or no regular file")
    tags = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    if not tags.get("Rows") or not tags.get("Columns"):
        kind = tags.get("SOPClassUID") or tags.file_meta.get("MediaStorageSOPClassUID")
        if "Image Storage" in getattr(kind, "name", "") or not (kind or len(tags.file_meta) > 1):
            raise ValueError("it is not DICOM, or its header is cut short")
        return None
    if "SpectroscopyData" in tags:
        return None
    shape = (int(tags.Columns), int(tags.Rows), int(tags.get("NumberOfFrames") or 1))
    orientation = tuple(round(float(value), 2) for value in tags.get("ImageOrientationPatient") or ())
    segmentation = "SegmentSequence" in tags
    # A localizer can share the series' UID, but not its plane. A file of many frames is a volume in itself.
    series: object = (tags.get("SeriesInstanceUID"), shape, orientation, tags.get("SamplesPerPixel"))
    if shape[2] > 1 or segmentation:
        series = path
    has_geometry = bool(orientation and tags.get("ImagePositionPatient")) and series != path
    return _Header(int(tags.get("InstanceNumber") or 0), path, shape, series, segmentation, has_geometry)


def _read_slice(header: _Header) -> tuple[np.ndarray, np.ndarray | None]:
    from monai.data import PydicomReader

    try:
        reader = PydicomReader(force=True)
        tags: Any = reader.read(header.path)
        pixels = tags.pixel_array  # The reader would hide why this fails. pydicom keeps the result.
        if header.shape[2] > 1:
            return np.moveaxis(pixels, (0, 1, 2), (2, 1, 0)), None
        if not header.has_geometry:
            return pixels.swapaxes(0, 1), None
        array, meta = reader.get_data(tags)
        return array, meta["affine"]
    except Exception as error:
        if "missing dependencies" in str(error):
            message = f"Its compression needs a decoder that is not installed: {_DECODERS}"
            raise Unreadable(message, INSTALL, header.path) from error
        raise explain_failure(error, header.path) from error


def _read_series(name: str, headers: list[_Header]) -> Volume:
    # Slice by slice, so that a damaged one is named, and a folder may hold several series.
    arrays, affines = zip(*map(_read_slice, headers), strict=True)
    if headers[0].shape[2] > 1:
        return Volume(name, arrays[0], None, (0, 1, 2), label=headers[0].segmentation)
    affine = None if affines[0] is None else with_normal(affines[0])
    if affine is not None and len(headers) > 1 and affines[-1] is not None:
        step = (affines[-1][:3, 3] - affine[:3, 3]) / (len(headers) - 1)
        # The frames of a time series all lie in one plane, which is no fault.
        if not abs(step @ affine[:3, 2]) < 1e-4:
            affine[:3, 2] = step
    return Volume(name, np.stack(arrays, axis=2), affine, (0, 1, 2), label=headers[0].segmentation)
