"""The sanitizer: replaces NaN and Inf with values that belong in the volume, and says how many."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import TransformBackends

from monai_nanguard.errors import ArgumentError
from monai_nanguard.logs import logger
from monai_nanguard.tensors import values
from monai_nanguard.tensors.filling import STATISTICS, filled
from monai_nanguard.tensors.memory import is_array, size
from monai_nanguard.transforms import arguments, volumes


class FillNonFinite(Transform):
    """Replaces NaN, and clamps +Inf and -Inf to the volume's largest and smallest finite value.

    Put it right after loading: intensity scaling turns one NaN into a whole volume of them. The result has the type,
    dtype, device and metadata of the input. A clean volume is returned as it is, and a bad one is never changed.

    Args:
        replacement: What NaN becomes: a number, or the "min", "mean" or "median" of the finite values, which is 0 if
            there are none.
        channel_wise: Take the statistics, the range and the share from each channel (the first axis) on its own.
        warn_above: Log a warning when more than this share of the voxels is filled. 1 never warns.

    Example:
        >>> Compose([LoadImage(), FillNonFinite(replacement=-1000), ScaleIntensityRange(-1000, 400, 0, 1)])
    """

    backend = [TransformBackends.TORCH, TransformBackends.NUMPY]

    def __init__(self, replacement: float | str = 0.0, *, channel_wise: bool = False, warn_above: float = 0.9) -> None:
        if not isinstance(replacement, str):
            replacement = arguments.number("replacement", replacement)
        elif replacement not in STATISTICS:
            raise ArgumentError(f"replacement must be a number, 'min', 'mean' or 'median', got {replacement!r}.")
        self.replacement = replacement
        self.channel_wise = arguments.switch("channel_wise", channel_wise)
        self.warn_above = arguments.number("warn_above", warn_above, 0, 1)

    def __call__(self, img: Any) -> Any:
        return self._fill(img)[0]

    def _fill(self, value: Any, sample: Any = None, key: Hashable = None) -> tuple[Any, int]:
        """The finite volume, and the number of voxels that were replaced."""
        value = volumes.current(value)
        volume = volumes.as_volume(value, "FillNonFinite", key)
        if values.all_finite(volume):
            return value, 0
        volumes.leave_note(volume, sample, key, "nan" if values.count_non_finite(volume)[0] else "inf", "filled")
        array: Any = volume if isinstance(volume, torch.Tensor) else np.asarray(volume)
        if isinstance(array, torch.Tensor):
            array = (array.as_tensor() if isinstance(array, MetaTensor) else array).to_dense()
        by_channel = self.channel_wise and array.ndim > 1
        parts, count = [], 0
        for channel, part in enumerate(array if by_channel else [array]):
            fixed, bad = filled(part, self.replacement)
            parts.append(fixed)
            count += bad
            if bad / size(part) > self.warn_above:
                where = volumes.subject(volumes.file_of(volume, sample, key), key)
                self._warn(f"{where}, channel {channel}" if by_channel else where, bad, size(part))
        if isinstance(array, torch.Tensor):
            return volumes.with_metadata_of(torch.stack(parts) if by_channel else parts[0], volume), count
        result = np.stack(parts, dtype=array.dtype) if by_channel else parts[0]
        if isinstance(value, np.ndarray):
            return result, count
        return result[()] if is_array(value) else result.tolist(), count

    @staticmethod
    def _warn(where: str, count: int, total: int) -> None:
        logger.warning(
            f"{where}: filled {count:,} of {total:,} voxels ({count / total:.0%}), which were NaN or Inf.\n"
            "If this comes after intensity scaling, which turns one NaN into a whole volume of them, move it to right "
            "after loading. If the file holds that many, check the file, or raise warn_above."
        )


class FillNonFinited(MapTransform):
    """Dictionary version of `FillNonFinite`, with the arguments of MONAI's `SignalFillEmptyd` in the same order.

    Writes the number of replaced voxels to `{key}_filled`, which is 0 for a clean or missing entry. `replacement`,
    `channel_wise` and `warn_above` take one value for all keys, or a sequence with one value for each key.

    Args:
        keys: The entries to fill.
        allow_missing_keys: Pass over keys that a sample lacks.
        replacement: What NaN becomes: a number, or the "min", "mean" or "median" of the finite values. It is 0 by
            default. A target, such as `label`, is filled only if you give one.
        channel_wise: Take the statistics, the range and the share from each channel (the first axis) on its own.
        warn_above: Log a warning when more than this share of the voxels is filled. 1 never warns.

    Example:
        >>> Compose([LoadImaged("image"), FillNonFinited("image", replacement="min"), NormalizeIntensityd("image")])
    """

    backend = FillNonFinite.backend

    def __init__(
        self,
        keys: KeysCollection,
        allow_missing_keys: bool = False,
        replacement: Sequence[float | str | None] | float | str | None = None,
        *,
        channel_wise: Sequence[bool] | bool = False,
        warn_above: Sequence[float] | float = 0.9,
    ) -> None:
        super().__init__(arguments.key_names(keys), arguments.switch("allow_missing_keys", allow_missing_keys))
        self.fillers: dict[Hashable, FillNonFinite] = {}
        options = {"replacement": replacement, "channel_wise": channel_wise, "warn_above": warn_above}
        for key, own in arguments.per_key(self.keys, **options).items():
            if own["replacement"] is None and volumes.role_of(key) == "target":
                raise ArgumentError(
                    f"FillNonFinited would fill the target {key!r} with 0, so voxels that nobody labelled would be "
                    "learned as background. Leave that key out and mask its NaN in the loss, or give replacement=."
                )
            value = own.pop("replacement")
            self.fillers[key] = FillNonFinite(0.0 if value is None else value, **own)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = volumes.as_dictionary(data, self)
        sample.update({f"{key}_filled": 0 for key in self.keys})
        for key in self.key_iterator(sample):
            sample[key], sample[f"{key}_filled"] = self.fillers[key]._fill(sample[key], sample, key)
        return sample


FillNonFiniteD = FillNonFiniteDict = FillNonFinited
