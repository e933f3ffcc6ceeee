"""What is kept of a volume once its voxels are gone: enough to compare it with its case and with the dataset."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from monai_nanguard.scan.cases import Member

Range = tuple[float, float]

MOST_CHANNELS = 16  # More are a time series, or the directions of a diffusion scan.
_MOST_COORDINATES = 6


class Values(NamedTuple):
    """The values of a label.

    Attributes:
        classes: Its whole values in order, or `None` if they are too many to be classes.
        fraction: A value that is not whole, if it has one.
    """

    classes: tuple[int, ...] | None
    fraction: float | None = None


class Summary(NamedTuple):
    """One volume, as `LoadImage` gives it.

    Attributes:
        file: What to call it in a finding.
        member: The file or folder that it is from.
        case: Its case's number.
        label: Whether it is a label.
        shape: Its spatial shape, or its whole shape if `spatial` is false.
        spatial: Whether the format tells space from channels.
        part: Its name within a file that holds several arrays.
        affine: Its affine, if it has a sound one. It is dropped when its case is done.
        spacing: The voxel's size along each spatial axis, if it has a sound affine.
        finite: Whether it holds no NaN and no Inf.
        range: Its smallest and largest finite value, if it has any.
        channels: The range of each channel, for an image of 2 to `MOST_CHANNELS`.
        channel_count: How many channels or time points it has.
        blank_channels: Those that hold one value throughout.
        colour: Whether the channels are colours, or only guessed from the shape.
        modality: What the file itself says that it is.
        values: For a label, its values.
        final_values: Those values after the preprocessing, if one ran and they are known.
    """

    file: str
    member: Member
    case: int
    label: bool
    shape: tuple[int, ...]
    spatial: bool
    part: str | None = None
    affine: np.ndarray | None = None
    spacing: tuple[float, ...] | None = None
    finite: bool = True
    range: Range | None = None
    channels: tuple[Range | None, ...] = ()
    channel_count: int = 1
    blank_channels: tuple[int, ...] = ()
    colour: bool = False
    modality: str = ""
    values: Values | None = None
    final_values: Values | None = None

    @property
    def is_table(self) -> bool:
        """Whether it holds boxes or landmarks, which lie on no grid."""
        return not self.spatial and len(self.shape) == 2 and min(self.shape) <= _MOST_COORDINATES


class VolumeGroup(NamedTuple):
    """Volumes that should be alike: the images of one modality, or the labels of one kind.

    Attributes:
        name: Such as `image T1`, or `label`.
        label: Whether they are labels.
        summaries: One for each volume.
        channel_names: What the dataset calls the channels within one file.
    """

    name: str
    label: bool
    summaries: tuple[Summary, ...]
    channel_names: tuple[str, ...] = ()

    def channel_name(self, index: int) -> str:
        """`channel 1 (T2)`."""
        return f"channel {index}" + (f" ({self.channel_names[index]})" if index < len(self.channel_names) else "")

    def ranges_by_channel(self) -> dict[int | None, list[tuple[Summary, Range]]]:
        """The ranges that can be compared with each other. The key is `None` for the images as a whole."""
        columns: dict[int | None, list[tuple[Summary, Range]]] = {}
        for summary in self.summaries:
            by_channel = summary.channels and not summary.colour
            for channel, ends in enumerate(summary.channels) if by_channel else [(None, summary.range)]:
                if ends:
                    columns.setdefault(channel, []).append((summary, ends))
        return columns


Group = VolumeGroup  # The pickled results of earlier releases store the class under this name.
