"""A volume as a reader hands it over, and the ways in which reading one can fail."""

from __future__ import annotations

import importlib.util
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from monai_nanguard.errors import NanGuardError
from monai_nanguard.scan.result import Finding
from monai_nanguard.tensors.values import finite_range

REPLACE = "Copy or export the file again, or drop the case."
NAME_THE_READER = "Convert it to NIfTI, or give LoadImage"
OVERSIZED = "If the size is real, raise --max-voxels (max_voxels in Python). If not, the header is damaged."
INSTALL = "Install the reader and scan again: these files were not checked."
_PACKAGES = {"nrrd": "pynrrd", "PIL": "pillow"}


@dataclass(frozen=True)
class Volume:
    """The voxels of one image.

    Attributes:
        file: What to call it in a finding.
        array: The values, scaled as the header says.
        affine: Its 4 x 4 matrix from voxels to RAS millimetres, if the file has one.
        axes: The spatial axes, or `None` if the format does not tell them from channels.
        part: Its name within a file that holds several arrays.
        label: Whether the file itself says that it is a segmentation.
        colour: Whether its channels are colours.
        modality: The modality that its header names.
        positions: For a DICOM series, where each slice lies along the normal, in the order in which they load.
        overflow: Its largest value before the cast to float32, if that made it Inf.
    """

    file: str
    array: np.ndarray
    affine: np.ndarray | None = None
    axes: tuple[int, ...] | None = None
    part: str | None = None
    label: bool = False
    colour: bool = False
    modality: str = ""
    positions: tuple[float, ...] = ()
    overflow: float | None = None

    @property
    def is_image(self) -> bool:
        """A vector or number beside the images, such as a spacing or a class, is none, and may be constant or empty."""
        return self.array.ndim > 1 or bool(self.axes)


class Unreadable(NanGuardError):
    """A file that cannot be checked: why, and what to do."""

    def __init__(self, message: str, advice: str = REPLACE, file: str | None = None) -> None:
        super().__init__(message)
        self.advice = advice
        self.file = file


class Unsuitable(Unreadable):
    """A sound file that `LoadImage` cannot make an image of, such as a report. It matters if training is to load it."""

    def __init__(self, message: str, advice: str = "Take it off the list.", file: str | None = None) -> None:
        super().__init__(message, advice, file)


# A `Finding` is about a volume that could still be read.
Reading = Volume | Unreadable | Finding


def as_float32(volume: Volume) -> Volume:
    """Wider floats as `LoadImage` casts them. Integers always fit, and are smaller as they are."""
    if volume.array.dtype.kind != "f" or volume.array.itemsize <= 4:
        return volume
    try:
        with np.errstate(over="raise"):
            return replace(volume, array=volume.array.astype(np.float32))
    except FloatingPointError:
        with np.errstate(over="ignore"):
            largest = max(finite_range(volume.array) or (0.0,), key=abs)
            return replace(volume, array=volume.array.astype(np.float32), overflow=float(largest))


def itk_is_installed() -> bool:
    """If it is, `LoadImage` reads DICOM and `.nhdr` with ITK, which needs fewer tags than the other readers."""
    return importlib.util.find_spec("itk") is not None


def itk_reads_dicom() -> bool:
    """MONAI lets an environment variable choose another reader."""
    return itk_is_installed() and os.environ.get("MONAI_DICOM_READER", "itk").lower() == "itk"


def explain_failure(error: Exception, file: str | None = None) -> Unreadable:
    """A reader's exception in words."""
    if isinstance(error, Unreadable):
        return error
    if isinstance(error, MemoryError):
        raise error  # Other workers may hold the memory, so this is not yet the file's fault.
    if isinstance(error, PermissionError):
        return Unreadable("Permission to read it is denied.", "Ask its owner for read access.", file)
    if isinstance(error, FileNotFoundError) and error.filename:
        return Unreadable(f"The file that belongs with it, {error.filename}, is missing.", file=file)
    text = " ".join(str(error).split())[:300].rstrip(".")
    return Unreadable(f"It cannot be read: {text or type(error).__name__}.", file=file)


def require(module: str, what: str) -> None:
    """Name the library that a format needs, if it is not installed."""
    if importlib.util.find_spec(module) is None:
        package = _PACKAGES.get(module, module)
        raise Unreadable(f"Reading {what} needs a library that is not installed: pip install {package}", INSTALL)


def refuse_oversized(shape: Sequence[int], max_voxels: int) -> None:
    """Stop before anything of the size that a header claims is allocated."""
    sizes = [int(size) for size in shape]
    if min(sizes, default=0) < 0:
        raise Unreadable(f"Its header claims the impossible shape {spell_shape(sizes)}.")
    if math.prod(sizes) > max_voxels:
        raise Unreadable(f"Its header claims {spell_shape(sizes)} voxels, over the limit of {max_voxels:,}.", OVERSIZED)


def spell_shape(shape: Sequence[int]) -> str:
    """`512 x 512 x 300`."""
    return " x ".join(str(size) for size in shape) or "1"


def with_normal(affine: np.ndarray) -> np.ndarray:
    """A 2D image's affine with a unit normal as its third axis, about which such files are free to say anything."""
    affine = np.array(affine, dtype=np.float64)
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    affine[:3, 2] = normal / (np.linalg.norm(normal) or 1.0)
    return affine
