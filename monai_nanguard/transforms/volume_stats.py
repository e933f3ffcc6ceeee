"""One table of what a sample holds, to put between two transforms while looking for a fault."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import TransformBackends

from monai_nanguard.logs import logger, printable
from monai_nanguard.tensors import values
from monai_nanguard.tensors.memory import size
from monai_nanguard.transforms import arguments, volumes

_HEADER = ("key", "shape", "dtype", "device", "bytes", "min", "max", "NaN", "Inf", "zeros")
_TEXT_COLUMNS = 4


class VolumeStatsd(MapTransform):
    """Logs each volume's shape, dtype, device, bytes, finite range, and counts of NaN, Inf and zeros.

    The table is one INFO record of the logger `monai_nanguard`. The sample is passed on as it is.

    Args:
        keys: The entries to describe. By default, every tensor and array in the sample.
        allow_missing_keys: Pass over keys that a sample lacks.

    Example:
        >>> Compose([LoadImaged(["image", "label"]), VolumeStatsd(), NormalizeIntensityd("image"), VolumeStatsd()])
    """

    backend = [TransformBackends.TORCH, TransformBackends.NUMPY]

    def __init__(self, keys: KeysCollection | None = None, allow_missing_keys: bool = False) -> None:
        names = None if keys is None else arguments.key_names(keys)
        super().__init__(names, arguments.switch("allow_missing_keys", allow_missing_keys))
        self.all_arrays = keys is None

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sample = volumes.as_dictionary(data, self)
        if self.all_arrays:
            keys = [key for key in sample if volumes.is_volume(sample[key])]
        else:
            keys = list(self.key_iterator(sample))
        sample.update({key: volumes.current(sample[key]) for key in keys})
        rows = [_row(key, volumes.as_volume(sample[key], "VolumeStats", key)) for key in keys]
        file = next(filter(None, (volumes.file_of(sample[key], sample, key) for key in keys)), "Sample")
        table = _table([_HEADER, *rows]) if rows else f"No volumes among {list(sample)}. Put this after LoadImaged."
        logger.info(f"{printable(file)}\n{table}")
        return sample


def _row(key: Hashable, volume: Any) -> tuple[str, ...]:
    ends = values.finite_range(volume)
    counts = (*values.count_non_finite(volume), values.count_where(volume, np.logical_not))
    return (
        printable(str(key)),
        "x".join(map(str, volume.shape)) or "scalar",
        "record" if getattr(volume.dtype, "names", None) else str(volume.dtype).removeprefix("torch."),
        str(getattr(volume, "device", "cpu")),
        f"{size(volume) * volume.dtype.itemsize:,}",
        *([f"{end:g}" for end in ends] if ends else ["-", "-"]),
        *(f"{count:,}" for count in counts),
    )


def _table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < _TEXT_COLUMNS else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
