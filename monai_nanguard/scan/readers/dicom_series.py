"""Sorts DICOM files into series by their headers."""

from __future__ import annotations

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.formats import is_dicom, is_hidden
from monai_nanguard.scan.readers.volumes import Unreadable

_SERIES_UID = 0x0020000E
_LARGE_FOLDER = 100
_SAME_PLANE = 0.01


class Header(NamedTuple):
    """What is needed of one file to place it.

    Attributes:
        path: The file.
        kind: What it holds, such as `RT Plan`.
        numbered: Whether it has the tag `InstanceNumber`, without which MONAI leaves it out of a series.
        number: That tag's value, unless it is missing or empty.
        shape: Its columns, rows, frames and colours, or `()` if it has no pixels.
        series: Its series' UID.
        orientation: The directions of its rows and columns, or `()`.
        position: Where its first pixel lies, or `()`.
        modality: Such as `CT`.
        segmentation: Whether it is a DICOM SEG.
        instance: Its own UID, which copies share.
    """

    path: str
    kind: str
    numbered: bool
    number: int | None = None
    shape: tuple[int, ...] = ()
    series: str = ""
    orientation: tuple[float, ...] = ()
    position: tuple[float, ...] = ()
    modality: str = ""
    segmentation: bool = False
    instance: str = ""

    @property
    def is_slice(self) -> bool:
        """Whether it may be a part of a volume, and is not one in itself."""
        return bool(self.shape) and self.shape[2] == 1 and not self.segmentation

    @property
    def is_section(self) -> bool:
        """Whether it should have a place in the body, as a radiograph or a photograph has not."""
        return bool(self.orientation or self.position) or self.modality in ("CT", "MR", "PT")


def read_header(path: str) -> Header:
    """The header of one file. It raises if the file is damaged, or should have pixels and has none."""
    import pydicom

    if not os.path.isfile(path):
        raise OSError("it is a broken link, or no regular file")
    tags = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    sop_class = tags.get("SOPClassUID") or tags.file_meta.get("MediaStorageSOPClassUID")
    kind = getattr(sop_class, "name", "")
    if not tags.get("Rows") or not tags.get("Columns") or "SpectroscopyData" in tags:
        if "Image Storage" in kind:
            raise Unreadable("It has no pixels: they were taken out, or the file is cut short.", file=path)
        if not (sop_class or len(tags.file_meta) > 1):
            raise ValueError("it is not DICOM, or its header is cut short")
        return Header(path, kind.removesuffix(" Storage") or "unknown", "InstanceNumber" in tags)
    number = tags.get("InstanceNumber")
    return Header(
        path,
        kind.removesuffix(" Storage") or "unknown",
        "InstanceNumber" in tags,
        None if number in (None, "") else int(number),
        (
            int(tags.Columns),
            int(tags.Rows),
            int(tags.get("NumberOfFrames") or 1),
            int(tags.get("SamplesPerPixel") or 1),
        ),
        str(tags.get("SeriesInstanceUID")),
        _numbers(tags.get("ImageOrientationPatient"), 6),
        _numbers(tags.get("ImagePositionPatient"), 3),
        str(tags.get("Modality") or kind.partition(" Image")[0]),
        "SegmentSequence" in tags,
        str(tags.get("SOPInstanceUID")),
    )


def _numbers(value: Any, count: int) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):  # Whether such a tag matters is for MONAI's reader to show.
        if len(value) == count:
            return tuple(map(float, value))
    return ()


def sort_into_volumes(headers: Sequence[Header]) -> list[list[Header]]:
    """The files of each volume, the largest first. A localizer can share its series' UID, but not its plane."""
    volumes = [[header] for header in headers if header.shape and not header.is_slice]
    alike: dict[object, list[Header]] = defaultdict(list)
    for header in headers:
        if header.is_slice:
            alike[header.series, header.shape].append(header)
    for slices in alike.values():
        known = Counter(header.orientation for header in slices if header.orientation)
        usual = known.most_common(1)[0][0] if known else (0.0,) * 6
        planes: dict[tuple[float, ...], list[Header]] = defaultdict(list)
        for header in slices:
            own = header.orientation or usual
            same = (plane for plane in planes if np.allclose(plane, own, atol=_SAME_PLANE, equal_nan=True))
            planes[next(same, own)].append(header)
        for plane in planes.values():
            are_copies = len({(header.instance, header.number, header.position) for header in plane}) == 1
            volumes += [[header] for header in plane] if are_copies else [plane]
    return sorted(volumes, key=len, reverse=True)


def positions_of(slices: Sequence[Header]) -> tuple[float, ...]:
    """Where each slice lies along the first one's normal, or `()` if one does not say."""
    if not slices[0].orientation or not all(header.position for header in slices):
        return ()
    normal = np.cross(slices[0].orientation[:3], slices[0].orientation[3:])
    return tuple(float(normal @ header.position) for header in slices)


def files_in(folder: str) -> list[str]:
    """The DICOM files directly in a folder."""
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
        for file in files_in(member.path):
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
