"""What the preprocessing does to a case's labels: whether they still fit their image, and which values they keep."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from monai_nanguard.scan.readers.volumes import spell_shape
from monai_nanguard.scan.result import Finding, Harvest
from monai_nanguard.scan.summaries import Summary, Values
from monai_nanguard.scan.summarizing import label_values
from monai_nanguard.tensors.memory import bare, is_array, size, to_numpy

PARTED = (
    "Unless that is meant, give the transform both keys, or put ResampleToMatchd after it: "
    "a spacing that differs by a hair can round to another shape."
)


class _Parting(NamedTuple):
    image: Summary
    image_shape: tuple[int, ...]
    label_shape: tuple[int, ...]


class LabelWatch:
    """Follows the labels of one case through its draws, by their keys.

    Args:
        summaries: Those of the case's files.
    """

    def __init__(self, summaries: Sequence[Summary]) -> None:
        self._summaries = list(summaries)
        self._labels = {item.member.key: item for item in summaries if item.label and not item.is_table}
        self._fixed: dict[str | None, Values] = {}
        self._drawn: dict[str | None, Values] = {}
        self._fit_at_the_end: set[str | None] = set()
        self.parted: dict[str | None, _Parting] = {}

    def see(self, samples: Sequence[Any], fixed: bool = False) -> None:
        """Take in the samples of a draw or, with `fixed`, what the transforms before the random ones return."""
        values = self._fixed if fixed else self._drawn
        for sample in samples:
            for key, parting in self._partings(sample):
                if parting:
                    self.parted.setdefault(key, parting)
                    self._fit_at_the_end.discard(key)
                elif not fixed and key not in self._drawn:
                    self._fit_at_the_end.add(key)
            for key in self._labels:
                if isinstance(sample, Mapping) and is_array(sample.get(key)) and size(sample[key]):
                    values[key] = _joined(label_values(to_numpy(bare(sample[key]))), values.get(key))

    def _partings(self, sample: Any) -> Iterator[tuple[str | None, _Parting | None]]:
        """Each label whose file has an image's shape, and how it now differs from all such images, if it does."""
        for key, label in self._labels.items():
            images = [item for item in self._summaries if not item.label and item.shape == label.shape]
            shapes = [(image, _shape(sample, image)) for image in images]
            own = _shape(sample, label)
            if own and (known := [(image, shape) for image, shape in shapes if len(shape) == len(own)]):
                yield key, None if any(shape == own for _, shape in known) else _Parting(*known[0], own)

    def add_findings(self, harvest: Harvest, steps: Iterable[tuple[str, int, Any]]) -> None:
        """Report the labels whose shape parted from their image's. `steps` replays the transforms one by one."""
        since: dict[str | None, tuple[str, int]] = {}
        names = []
        for name, position, item in steps:
            names.append(name)
            for key, parting in self._partings(item[0] if isinstance(item, list) and item else item):
                if parting:
                    since.setdefault(key, (name, position))
        for key, (image, image_shape, label_shape) in self.parted.items():
            label = self._labels[key]
            name, position = since.get(key, ("", 0))
            hidden = key in self._fit_at_the_end
            if hidden and not any("Crop" in later for later in names[position:]):
                continue  # A later transform resizes both.
            # A small difference is rounding. A large one may be meant, as in super-resolution, if the headers agree.
            slight = np.abs(np.subtract(image_shape, label_shape)).max() <= 1
            warned = {item for item in harvest.findings if item.kind == "mismatch" and item.file == label.member.path}
            who = f"{name} (position {position})" if name else "the preprocessing"
            message = (
                f"After {who} it is {spell_shape(label_shape)}, but its image {image.file} is "
                f"{spell_shape(image_shape)}. Their files are both {spell_shape(label.shape)}."
            )
            if hidden:
                message += " The crops that were drawn hide this."
            severity = "error" if (slight or warned) and not hidden else "warning"
            harvest.findings -= warned
            harvest.note([Finding(label.member.path, "mismatch", severity, message, PARTED, key, name or None)])

    def summaries(self) -> list[Summary]:
        """The summaries, with each label's values after the preprocessing."""
        return [item._replace(final_values=self._final(item)) if item.values else item for item in self._summaries]

    def _final(self, label: Summary) -> Values | None:
        """A crop may just have missed a value. So draws count only if they hold a class that was not there before."""
        before, drawn = self._fixed.get(label.member.key, label.values), self._drawn.get(label.member.key)
        if before and drawn and before.classes and drawn.classes and set(drawn.classes) - {0, *before.classes}:
            return drawn if drawn.fraction is None else before  # Interpolation makes new values too.
        return before


def _shape(sample: Any, summary: Summary) -> tuple[int, ...]:
    """The spatial shape of a file's voxels in a sample whose channels come first, or `()`."""
    value: Any = sample.get(summary.member.key) if isinstance(sample, Mapping) else None
    if not is_array(value) or not size(value) or not summary.spatial or value.ndim != len(summary.shape) + 1:
        return ()
    # Until EnsureChannelFirstd has run, a file's channels come last.
    shape = tuple(map(int, value.shape))
    return summary.shape if shape[:-1] == summary.shape else shape[1:]


def _joined(new: Values, old: Values | None) -> Values:
    if old is None:
        return new
    classes = None if new.classes is None or old.classes is None else tuple(sorted({*new.classes, *old.classes}))
    return Values(classes, old.fraction if new.fraction is None else new.fraction)
