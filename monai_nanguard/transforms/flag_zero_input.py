"""The flagger: marks crops with nothing in them, on which normalisation layers give huge gradients."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import TransformBackends

from monai_nanguard.tensors.blankness import is_nearly_blank
from monai_nanguard.tensors.memory import bare, size
from monai_nanguard.tensors.values import has_channels
from monai_nanguard.transforms import arguments, volumes


class FlagZeroInput(Transform):
    """Tells whether a volume is blank: all its voxels are equal, as in a crop of air or padding, or it has none.

    Each channel may have its own constant, as PET and CT have in air.

    A call passes the voxels on, as a MetaTensor with the answer in `meta["is_blank"]`. The method `is_blank` returns
    the answer alone. A few probes settle it for most volumes.

    Args:
        zeros_only: Only zeros are blank. By default any constant is, such as the -1000 of air in CT.
        atol: The volume is blank if its range, or with `zeros_only` its largest magnitude, is at most this.
        min_foreground: It is also blank if less than this share of its voxels differ from the background by more than
            `atol`. The background is 0 with `zeros_only`, and else the most common value of 1,024 spread-out voxels.
        channel_wise: It is blank if any one channel (the first axis) is, such as a missing modality.

    Example:
        >>> FlagZeroInput(min_foreground=0.01).is_blank(patch)
    """

    backend = [TransformBackends.TORCH, TransformBackends.NUMPY]

    def __init__(
        self, *, zeros_only: bool = False, atol: float = 0.0, min_foreground: float = 0.0, channel_wise: bool = False
    ) -> None:
        self.zeros_only = arguments.switch("zeros_only", zeros_only)
        self.atol = arguments.number("atol", atol, 0)
        self.min_foreground = arguments.number("min_foreground", min_foreground, 0, 1)
        self.channel_wise = arguments.switch("channel_wise", channel_wise)

    def __call__(self, img: Any) -> MetaTensor:
        img = volumes.current(img)
        blank = self.is_blank(img)
        return volumes.noted(img, "is_blank", blank)

    def is_blank(self, img: Any) -> bool:
        """Whether the volume is blank by this transform's settings."""
        array = bare(volumes.current(volumes.as_volume(img, "FlagZeroInput")))
        is_blank = partial(is_nearly_blank, zeros_only=self.zeros_only, atol=self.atol)
        parts = array if self.channel_wise and array.ndim > 1 and size(array) else [array]
        if any(is_blank(part, min_foreground=self.min_foreground) for part in parts):
            return True
        return has_channels(array) and all(map(is_blank, array))


class FlagZeroInputd(MapTransform):
    """Dictionary version of `FlagZeroInput`, for use after cropping.

    Writes the bool `{key}_is_blank`, which is False for a missing entry. Each option but the last takes one value for
    all keys, or a sequence with one value for each key.

    Args:
        keys: The entries to look at.
        zeros_only: Only zeros are blank. By default any constant is.
        atol: Differences up to this do not count.
        min_foreground: Also flag a crop in which less than this share of the voxels differ from the background.
        channel_wise: Flag a volume if any one channel is blank.
        allow_missing_keys: Pass over keys that a sample lacks.

    Example:
        >>> Compose([..., RandSpatialCropd("image", (96, 96, 96)), FlagZeroInputd("image", min_foreground=0.01)])
    """

    backend = FlagZeroInput.backend

    def __init__(
        self,
        keys: KeysCollection,
        *,
        zeros_only: Sequence[bool] | bool = False,
        atol: Sequence[float] | float = 0.0,
        min_foreground: Sequence[float] | float = 0.0,
        channel_wise: Sequence[bool] | bool = False,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(arguments.key_names(keys), arguments.switch("allow_missing_keys", allow_missing_keys))
        options = arguments.per_key(
            self.keys, zeros_only=zeros_only, atol=atol, min_foreground=min_foreground, channel_wise=channel_wise
        )
        self.flaggers = {key: FlagZeroInput(**own) for key, own in options.items()}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = volumes.as_dictionary(data, self)
        sample.update({f"{key}_is_blank": False for key in self.keys})
        for key in self.key_iterator(sample):
            sample[key] = volumes.current(sample[key])
            volume = volumes.as_volume(sample[key], "FlagZeroInput", key)
            sample[f"{key}_is_blank"] = self.flaggers[key].is_blank(volume)
        return sample


FlagZeroInputD = FlagZeroInputDict = FlagZeroInputd
