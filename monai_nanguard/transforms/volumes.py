"""Getting a volume, its file and its affine out of a sample, as all the transforms here must."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.lazy.functional import apply_pending
from monai.utils import TraceKeys

from monai_nanguard.errors import ArgumentTypeError
from monai_nanguard.incidents import notes
from monai_nanguard.incidents.records import FAULTS_OF_FILES, AffectedFile
from monai_nanguard.logs import printable
from monai_nanguard.tensors.faults import Role
from monai_nanguard.tensors.keys import INPUT_KEYS, is_target
from monai_nanguard.tensors.memory import bare, is_array
from monai_nanguard.tensors.values import all_finite

_MOST_FILES = 16  # Under one key.


def is_volume(value: Any) -> bool:
    """Whether this is an array of numbers, or of records whose fields are single numbers, as NIfTI's RGB voxels are."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "V":
        fields = value.dtype.fields or {}
        return bool(fields) and all(field[0].kind in "biufc" for field in fields.values())
    return is_array(value)


def role_of(key: Hashable) -> Role:
    """What a key's name says of its volume: "brainmask" and "dose_gt" are targets, and "image_t1" is an image."""
    if is_target(str(key)):
        return "target"
    return "image" if any(word in str(key).lower() for word in INPUT_KEYS) else "unknown"


def as_dictionary(data: Any, transform: object) -> dict[Hashable, Any]:
    """A shallow copy of the sample, so that the caller's is never changed."""
    if not isinstance(data, Mapping):
        hint = "Use the class without the final 'd'" if is_array(data) else "Put it in a Compose to map it over a list"
        raise ArgumentTypeError(f"{type(transform).__name__} takes a dictionary, got a {type(data).__name__}. {hint}.")
    return dict(data)


def as_volume(value: Any, transform: str, key: Hashable = None) -> Any:
    """`value` if it is an array. Numbers and lists of them, such as class labels and boxes, become one."""
    if is_volume(value):
        return value
    if _only_numbers(value):
        try:
            return np.asarray(value)
        except ValueError:
            pass  # Ragged, which is no array either.
    what = "its input" if key is None else f"key {key!r}"
    if path := path_in(value):
        problem = f"is the path {path!r}, not a volume. Put it after LoadImage{'' if key is None else 'd'}"
    elif isinstance(value, Mapping) and key is None:
        problem = f"is a dictionary. Use {transform}d, with keys"
    else:
        kind = f"NumPy array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        problem = f"is a {kind}, not a tensor or an array of numbers. Convert it first, or leave it out"
    raise ArgumentTypeError(f"{transform}{'' if key is None else 'd'}: {what} {problem}.")


def _only_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_only_numbers, value))
    return isinstance(value, int | float | complex | np.number)


def path_in(value: Any) -> str:
    """The path that a loader would read from this value, the first if there are several, or ""."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""


def metadata(volume: Any, sample: Any = None, key: Hashable = None) -> Mapping[str, Any]:
    """A MetaTensor's own metadata, or else the sample's `{key}_meta_dict`."""
    if isinstance(volume, MetaTensor):
        return volume.meta
    beside = sample.get(f"{key}_meta_dict") if isinstance(sample, Mapping) else None
    return beside if isinstance(beside, Mapping) else {}


def file_of(volume: Any, sample: Any = None, key: Hashable = None) -> str:
    """The path that the volume was loaded from, or "" if it has been lost. A batch has no single path."""
    name = metadata(volume, sample, key).get("filename_or_obj") or metadata(None, sample, key).get("filename_or_obj")
    return "" if isinstance(name, list | tuple) and len(name) > 1 else path_in(name)


def leave_note(volume: Any, sample: Any, key: Hashable, kind: str, action: str) -> None:
    """Tell whichever guard reads this sample's loader that its file has a fault of this kind."""
    if kind not in FAULTS_OF_FILES:
        return
    channels = bare(volume) if kind in ("nan", "inf") and volume.ndim > 2 and len(volume) <= _MOST_FILES else ()
    bad = tuple(not all_finite(channel) for channel in channels)
    notes.leave(
        AffectedFile(file_of(volume, sample, key) or None, None, FAULTS_OF_FILES[kind], action=action, channels=bad)
    )


def is_crop(volume: Any) -> bool:
    """Whether a crop has been applied to the volume, so that it may be blank although its file is not."""
    applied = volume.applied_operations if isinstance(volume, MetaTensor) else ()
    return any(
        "Crop" in str(operation.get(TraceKeys.CLASS_NAME)) for operation in applied if isinstance(operation, Mapping)
    )


def subject(file: str, key: Hashable = None) -> str:
    """How a message starts: "imagesTr/case_017.nii.gz, key 'image'", or as much of that as is known."""
    return printable(", ".join(filter(None, [file, "" if key is None else f"key {key!r}"]))) or "Volume"


def with_metadata_of(tensor: torch.Tensor, source: Any) -> Any:
    """`tensor` with a copy of the metadata and history of `source`, if that has any."""
    if not isinstance(source, MetaTensor):
        return tensor
    return tensor.as_subclass(type(source)).copy_meta_from(source)


def noted(volume: Any, name: str, value: str | bool) -> MetaTensor:
    """A MetaTensor of the same voxels whose `meta` has one more entry. It is where array transforms keep a flag."""
    if isinstance(volume, MetaTensor):
        result = with_metadata_of(volume.as_tensor(), volume)
    elif isinstance(volume, torch.Tensor):
        result = MetaTensor(volume)
    else:
        # torch has no foreign byte order, negative strides or read-only memory.
        array = np.asarray(volume)
        if not array.dtype.isnative or not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        result = MetaTensor(array)
    result.meta[name] = value
    return result


def has_pending_crop(volume: Any) -> bool:
    """Whether a lazy transform has put off a crop, after which the volume may be blank or may have lost its NaN."""
    pending = volume.pending_operations if isinstance(volume, MetaTensor) else ()
    return any("Crop" in str(operation.get(TraceKeys.CLASS_NAME)) for operation in pending)


def current(volume: Any) -> Any:
    """The volume with its pending lazy operations applied. Inside a Compose, that has been done already."""
    if isinstance(volume, MetaTensor) and volume.has_pending_operations:
        return apply_pending(with_metadata_of(volume.as_tensor(), volume))[0]  # It empties its argument's list.
    return volume
