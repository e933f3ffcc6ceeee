"""Reads each DICOM series as one volume, through MONAI's reader."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from monai_nanguard.scan.cases import Member
from monai_nanguard.scan.formats import is_hidden
from monai_nanguard.scan.output import spell_error
from monai_nanguard.scan.readers.dicom_series import Header, files_in, positions_of, read_header, sort_into_volumes
from monai_nanguard.scan.readers.volumes import (
    INSTALL,
    Reading,
    Unreadable,
    Unsuitable,
    Volume,
    explain_failure,
    itk_reads_dicom,
    refuse_oversized,
    require,
    spell_shape,
    with_normal,
)
from monai_nanguard.scan.result import Finding

_DECODERS = "pip install 'pylibjpeg[all]'"
_CONVERT = "Export it again with all its tags, or convert it to NIfTI."
_ONE_SERIES = "Keep only the slices of one series in the folder: LoadImage stacks all that it finds there."
# Pillow reads all baseline JPEG, and pydicom all RLE. Other compressions have variants that need pylibjpeg.
_FULLY_SUPPORTED = ("1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.5")
_TAGS_THAT_NEED_A_VALUE = (
    "ImageOrientationPatient",
    "ImagePositionPatient",
    "PixelSpacing",
    "RescaleSlope",
    "RescaleIntercept",
)


def read_dicom(member: Member, max_voxels: int) -> Iterator[Reading]:
    """The series of a folder, or the image of one file."""
    path, is_folder = member.path, os.path.isdir(member.path)
    paths = files_in(path) if is_folder else list(member.series or [path])
    if not paths:
        raise Unreadable("It is a folder with no DICOM files in it.", "Name the folder that holds the slices.")
    require("pydicom", "DICOM")
    headers = []
    for file in paths:
        try:
            headers.append(read_header(file))
        except Exception as error:
            yield explain_failure(error, file)
    volumes = sort_into_volumes(headers)
    intact = len(headers) == len(paths)
    if not volumes and intact:
        raise Unsuitable(f"It holds no pixels: its DICOM class is {headers[0].kind}.")
    if volumes and is_folder and not itk_reads_dicom():
        volumes = yield from _as_monai_stacks(member, headers, volumes)
    for slices in volumes:
        name = path if len(volumes) == 1 and len(slices) > 1 else min(slices, key=_by_number).path
        try:
            refuse_oversized((*slices[0].shape[:2], slices[0].shape[2] * len(slices)), max_voxels)
            for item in _read_volume(name, slices, member.origin == "listed"):
                # The gap that a damaged slice leaves needs no finding of its own.
                yield replace(item, positions=()) if isinstance(item, Volume) and not intact else item
        except Exception as error:
            failure = explain_failure(error)
            failure.file = failure.file or name
            yield failure


def _by_number(header: Header) -> tuple[int, str]:
    return header.number or 0, header.path


def _as_monai_stacks(
    member: Member, headers: Sequence[Header], volumes: list[list[Header]]
) -> Generator[Finding, None, list[list[Header]]]:
    """MONAI makes one volume of a folder. That is so meant if it is listed, or its slices are of one series."""
    main, listed = volumes[0], member.origin == "listed"
    slices = [header for header in headers if header.is_slice]
    if not listed and not (len(main) > 1 and main[0].is_section and len({item.series for item in slices}) == 1):
        return volumes

    def finding(severity: str, message: str) -> Finding:
        return Finding(member.path, "unreadable" if severity == "error" else "series", severity, message, _ONE_SERIES)

    inner = [entry.name for entry in os.scandir(member.path) if entry.is_dir() and not is_hidden(entry.name)]
    if inner and listed:
        yield finding("error", f"LoadImage raises on it, since it holds the folder {min(inner)}.")
    others = [header for header in headers if header.numbered and header.shape != main[0].shape]
    if others:
        odd = min(others, key=lambda header: not header.is_slice)
        what = f"no slice, but of the class {odd.kind}"
        if odd.is_slice:
            what = f"{_spell_pixels(odd)}, and its other slices are {_spell_pixels(main[0])}"
        message = f"LoadImage raises on this folder: {os.path.basename(odd.path)} is {what}."
        yield finding("error" if listed or odd.is_slice else "warning", message)
    elif len(volumes) > 1 and all(volume[0].is_slice and volume[0].shape == main[0].shape for volume in volumes):
        yield finding("warning", f"It holds {len(volumes):,} series or planes, which LoadImage stacks into one volume.")
        return [slices]
    return volumes


def _spell_pixels(header: Header) -> str:
    return spell_shape(header.shape[:2]) + (" in colour" if header.shape[3] > 1 else "")


def _read_volume(name: str, slices: list[Header], listed: bool) -> Iterator[Reading]:
    # Radiographs of one series are loaded one by one, unless a list names their folder.
    is_stack = len(slices) > 1 and (listed or slices[0].is_section)
    slices = yield from _in_order(name, sorted(slices, key=_by_number), is_stack)
    first = slices[0]
    datasets = [_decode(header.path) for header in slices]
    bare = [header.path for header, tags in zip(slices, datasets, strict=True) if tags.preamble is None]
    if bare and not itk_reads_dicom():
        message = "It lacks DICOM's preamble, so LoadImage raises on it, or leaves it out of its series."
        yield Finding(bare[0], "unreadable", "error", message, "Load it with force=True, or export it again.")
    try:
        array, affine = _load(datasets, [header.path for header in slices])
    except MemoryError:
        raise
    except Exception as error:
        yield _refusal(name, error, slices, datasets)
        return
    placed = first.segmentation or bool(first.orientation and first.position)
    frames = first.shape[2] > 1 and not first.segmentation
    positions = positions_of(slices) if is_stack else ()
    if frames and itk_reads_dicom():
        array, placed = np.moveaxis(array, 2, 0), False
    elif positions and max(positions) == min(positions) and itk_reads_dicom():
        placed = False
        yield Finding(name, "series", "warning", f"All its {len(slices):,} slices lie at one position.", _CONVERT)
    elif frames and first.is_section:
        message = "LoadImage puts its frames on the second axis, and does not place them in space."
        yield Finding(
            name, "affine", "warning", message, "Install itk, which LoadImage then uses, or convert to NIfTI."
        )
    elif is_stack and not placed and first.is_section:
        lacks = "ImagePositionPatient" if first.orientation else "ImageOrientationPatient"
        message = f"It has no {lacks}, so LoadImage makes up its affine, and resampling will distort it."
        yield Finding(name, "affine", "warning", message, _CONVERT)
    flat = len(slices) == 1 and first.is_slice
    # MONAI puts the slices after the colours.
    axes = (0, 1) if flat else (0, 1, array.ndim - 1) if len(slices) > 1 else (0, 1, 2)
    one_frame = flat or (first.segmentation and array.shape[2] == 1)
    yield Volume(
        name,
        array,
        None if not placed else with_normal(affine) if one_frame else affine,
        axes,
        label=first.segmentation,
        colour=first.shape[3] > 1,
        modality=first.modality,
        positions=positions,
    )


def _in_order(name: str, slices: list[Header], is_stack: bool) -> Generator[Finding, None, list[Header]]:
    """The slices that training gets, in its order. They come sorted by their numbers."""
    positions = positions_of(slices)
    by_position = [header for _, header in sorted(zip(positions, slices, strict=False))] or slices
    numbered = [header for header in slices if header.numbered]
    if not is_stack or itk_reads_dicom():
        return by_position
    if not numbered or any(header.number is None for header in numbered):
        what = "an empty InstanceNumber in a slice" if numbered else "no InstanceNumber"
        message = f"LoadImage raises on it: it has {what}, and the slices are sorted by that."
        yield Finding(name, "unreadable", "error", message, _CONVERT)
        return by_position
    if len(numbered) < len(slices):
        message = f"LoadImage leaves out {len(slices) - len(numbered):,} of its {len(slices):,} slices"
        yield Finding(name, "series", "warning", f"{message}, for lack of an InstanceNumber.", _CONVERT)
    numbers = {header.number for header in numbered}
    # Copies of one slice may load in any order.
    if len(numbers) < len({header._replace(path="") for header in numbered}):
        message = f"Its {len(numbered):,} slices share InstanceNumbers, so they load in the file system's order."
        yield Finding(name, "series", "warning", message, _CONVERT)
        return [header for header in by_position if header.numbered]
    return numbered


def _decode(path: str) -> Any:
    """A file with its pixels decoded, which pydicom keeps. MONAI's reader would hide which slice fails, and why."""
    import pydicom

    syntax: Any = None
    try:
        tags = pydicom.dcmread(path, force=True)
        syntax = tags.file_meta.get("TransferSyntaxUID")
        if not any(keyword in tags for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
            raise Unreadable("It has no pixels: they were taken out, or the file is cut short.", file=path)
        _ = tags.pixel_array
        return tags
    except Exception as error:
        text = str(error)
        untried = "all available plugins" in text and "pylibjpeg:" not in text and syntax not in _FULLY_SUPPORTED
        if untried or "missing dependencies" in text:
            message = f"Its compression, {syntax.name}, needs a decoder that is not installed: {_DECODERS}"
            raise Unreadable(message, INSTALL, path) from error
        raise explain_failure(error, path) from error


def _load(datasets: list[Any], paths: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The voxels and affine that MONAI makes of these files. Its `read` takes only whole folders as series."""
    from monai.data import PydicomReader

    reader: Any = PydicomReader()
    reader.has_series = len(datasets) > 1
    reader.filenames = [paths] if reader.has_series else paths
    for number, tags in enumerate(datasets):
        tags.InstanceNumber = number
    array, meta = reader.get_data(datasets)
    return array, np.asarray(meta["affine"])


def _refusal(name: str, error: Exception, slices: Sequence[Header], datasets: Sequence[Any]) -> Reading:
    """Why MONAI's reader raises on files whose pixels are sound."""
    why = spell_error(error)
    if slices[0].segmentation:
        return Unsuitable(f"LoadImage raises on this DICOM SEG ({why}).", "Convert it to NIfTI.", name)
    for header, tags in zip(slices, datasets, strict=True):
        if empty := [keyword for keyword in _TAGS_THAT_NEED_A_VALUE if keyword in tags and tags[keyword].is_empty]:
            why = f"the {empty[0]} of {os.path.basename(header.path)} is empty"
            if itk_reads_dicom():
                return Finding(name, "unreadable", "warning", f"It was not checked, since {why}.", _CONVERT)
            break
    return Unreadable(f"LoadImage raises on it: {why}.", _CONVERT, name)
