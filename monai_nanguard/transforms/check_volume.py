"""The detector: refuses, logs or flags a volume that would spoil training."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform, Transform
from monai.transforms.traits import LazyTrait
from monai.utils import TransformBackends

from monai_nanguard.errors import ArgumentError, BadVolumeError
from monai_nanguard.logs import logger
from monai_nanguard.tensors.faults import KINDS, Role, VolumeFault, describe, find_faults, is_mostly_lost
from monai_nanguard.tensors.memory import bare, size
from monai_nanguard.tensors.values import has_channels, is_blank
from monai_nanguard.transforms import arguments, volumes

DEFAULT_CHECKS = ("nan", "inf", "empty", "blank", "affine")
_FINE_IN_A_LABEL = ("empty", "blank")
_NIFTI_INTEGERS = (2, 4, 8, 256, 512, 768, 1024, 1280)  # Codes of the header's `datatype`.
_TRACE = "Wrap the Compose in trace_transforms, which names the transform to fix."


class _LeavesPendingOperations(LazyTrait):
    """Compose resamples before any transform that is not lazy, which would change a lazy pipeline's voxels."""

    @property
    def lazy(self) -> bool:
        return True

    @lazy.setter
    def lazy(self, enabled: bool) -> None:
        """A check has nothing to put off, so there is nothing to switch."""

    @property
    def requires_current_data(self) -> bool:
        return False


class CheckVolume(Transform, _LeavesPendingOperations):
    """Checks a volume and passes it on unchanged. A clean one is read once and not copied.

    Blank crops are ordinary, so this belongs before cropping. In a lazy pipeline it applies nothing: it looks at a
    copy of a pending crop, and otherwise at the voxels from before the pending operations.

    Args:
        checks: Any of "nan", "inf", "empty" (no voxels), "blank" (all voxels equal), "affine" (non-finite or
            singular) and "half_range" (a value that float16 cannot hold).
        action: "raise" raises `BadVolumeError`, and "warn" logs its message. "flag" returns a MetaTensor whose
            `meta["issues"]` has the kinds found, joined by commas.
        channel_wise: One blank channel (the first axis), such as a missing modality, is a fault too.

    Example:
        >>> Compose([LoadImage(), CheckVolume(), EnsureChannelFirst(), NormalizeIntensity()])
    """

    backend = [TransformBackends.TORCH, TransformBackends.NUMPY]

    def __init__(
        self, checks: Sequence[str] | str = DEFAULT_CHECKS, action: str = "raise", *, channel_wise: bool = False
    ) -> None:
        self.checks = tuple(arguments.choice("Each of checks", check, KINDS) for check in arguments.several(checks))
        if not self.checks:
            raise ArgumentError(f"checks is empty. Choose from {', '.join(map(repr, KINDS))}.")
        self.action = arguments.choice("action", action, arguments.ACTIONS)
        self.channel_wise = arguments.switch("channel_wise", channel_wise)

    def __call__(self, img: Any, lazy: bool | None = None) -> Any:
        issues = self._check(img)
        return volumes.noted(img, "issues", issues) if self.action == "flag" else img

    def _check(self, value: Any, sample: Any = None, key: Hashable = None, is_label: bool = False) -> str:
        """Raise or log as the action says, and return the kinds found."""
        volume = volumes.as_volume(value, "CheckVolume", key)
        volume, checks = volumes.current(volume) if volumes.has_pending_crop(volume) else volume, self.checks
        if is_label or not volume.ndim:  # A single number is always constant.
            checks = tuple(check for check in checks if check not in _FINE_IN_A_LABEL)
        meta = volumes.metadata(volume, sample, key)
        role: Role = "target" if is_label else volumes.role_of(key)
        # A crop of air is blank, although PET and CT have different values there.
        by_channel = self.channel_wise or (
            "blank" in checks and has_channels(volume) and all(map(is_blank, bare(volume)))
        )
        faults = find_faults(volume, checks, meta.get("affine"), role, by_channel)
        if faults and self.action != "raise" and not (faults[0].kind == "blank" and volumes.is_crop(volume)):
            volumes.leave_note(volume, sample, key, faults[0].kind, "none")
        if faults and self.action != "flag":
            file = loaded = volumes.file_of(volume, sample, key)
            channel = min((fault.box[0][0] for fault in faults if fault.box), default=0)
            if file and channel and _may_be_stacked(meta):
                file += f" (or the file loaded with it as channel {channel})"
            # Later channels may come from other files than the one whose header was kept.
            was_finite = not channel and _is_stored_as_integers(meta)
            message = describe(_blaming_transforms(faults, size(volume), role, was_finite), volumes.subject(file, key))
            if key not in (None, "image") and any(fault.kind in _FINE_IN_A_LABEL for fault in faults):
                message += f"\nIf {key!r} is a label, add it to label_keys: labels may be empty or blank."
            if self.action == "raise":
                error = BadVolumeError(message)
                error.kind, error.key, error.file = faults[0].kind, None if key is None else str(key), loaded or None
                raise error
            logger.warning(message)
        return ",".join(fault.kind for fault in faults)


def _blaming_transforms(faults: list[VolumeFault], total: int, role: Role, was_finite: bool) -> list[VolumeFault]:
    """The faults with other advice, where a transform before this check must or may have made their NaN and Inf."""
    non_finite = [fault for fault in faults if fault.kind in ("nan", "inf")]
    if non_finite and was_finite:
        advice = f"The file holds integers, so a transform made these values. {_TRACE}"
    elif non_finite and is_mostly_lost(sum(fault.count for fault in non_finite), total, role):
        advice = f"An earlier transform may have made or spread these values. {_TRACE} If the file itself holds them: "
        advice += non_finite[0].advice
    else:
        return faults
    return [replace(fault, advice=advice) if fault in non_finite else fault for fault in faults]


def _is_stored_as_integers(meta: Mapping[str, Any]) -> bool:
    code = meta.get("datatype")
    return code is not None and size(code) == 1 and code in _NIFTI_INTEGERS


def _may_be_stacked(meta: Mapping[str, Any]) -> bool:
    """Whether the channels were loaded in front, as those from several files are. MONAI keeps only the first name."""
    axis = meta.get("original_channel_dim")
    return isinstance(axis, int) and axis == 0


class CheckVolumed(MapTransform, _LeavesPendingOperations):
    """Dictionary version of `CheckVolume`.

    Args:
        keys: The entries to check.
        checks: Any of "nan", "inf", "empty", "blank", "affine" and "half_range".
        action: "raise" raises `BadVolumeError`, and "warn" logs its message. "warn" and "flag" write `{key}_issues`:
            the kinds found, joined by commas, or "" for a clean or missing entry.
        label_keys: The keys that may be empty or blank, and that are never advised to be filled. By default they
            are those that are named as targets, such as `label`, `labels`, `gt` or `lesion_mask`.
        allow_missing_keys: Pass over keys that a sample lacks.
        channel_wise: One blank channel is a fault too. It is one value for all keys, or a sequence with one for each.

    Example:
        >>> Compose([LoadImaged(["image", "label"]), CheckVolumed(["image", "label"]), ...])
    """

    backend = CheckVolume.backend

    def __init__(
        self,
        keys: KeysCollection,
        checks: Sequence[str] | str = DEFAULT_CHECKS,
        action: str = "raise",
        label_keys: KeysCollection | None = None,
        allow_missing_keys: bool = False,
        *,
        channel_wise: Sequence[bool] | bool = False,
    ) -> None:
        super().__init__(arguments.key_names(keys), arguments.switch("allow_missing_keys", allow_missing_keys))
        options = arguments.per_key(self.keys, channel_wise=channel_wise)
        self.checkers = {key: CheckVolume(checks, action, **own) for key, own in options.items()}
        self.action = action
        named = (key for key in self.keys if volumes.role_of(key) == "target")
        self.label_keys = arguments.several(named if label_keys is None else label_keys)

    def __call__(self, data: Mapping[Hashable, Any], lazy: bool | None = None) -> dict[Hashable, Any]:
        sample = volumes.as_dictionary(data, self)
        issues = {
            key: self.checkers[key]._check(sample[key], sample, key, key in self.label_keys)
            for key in self.key_iterator(sample)
        }
        if self.action != "raise":
            sample.update({f"{key}_issues": issues.get(key, "") for key in self.keys})
        return sample


CheckVolumeD = CheckVolumeDict = CheckVolumed
