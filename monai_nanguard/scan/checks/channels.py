"""A blank channel of an image, and an image with another number of channels than the rest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from monai_nanguard.incidents.records import some
from monai_nanguard.scan.cases import Case
from monai_nanguard.scan.formats import split_suffix
from monai_nanguard.scan.output import counted, sentence
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.summaries import MOST_CHANNELS, Summary, VolumeGroup

_BLANK = "A modality is missing from this image. Export it again, unless the network is meant to cope without it."
_COUNT = "Convert it to the others' channels: a network takes one number of them, and so does a batch."
_UNDECLARED = "Remove the file, or declare its channel and give it to every case."
_FEWEST_IMAGES = 4


def check_case(case: Case, summaries: Sequence[Summary]) -> Iterator[Finding]:
    """nnU-Net takes each file that it finds for a case as a channel, whether it is declared or not."""
    if case.task and (count := len(case.task.channels)):
        found = (member for member in case.members if (member.origin, member.key) == ("found", "image"))
        for member in [member for member in found if re.search(r"_\d{4}$", split_suffix(member.path)[0])][count:]:
            message = f"It is a further channel, but {case.task.file} declares only {count}."
            yield Finding(member.path, "mismatch", "error", message, _UNDECLARED, member.key)


def check_dataset(cases: Sequence[Case], groups: Sequence[VolumeGroup]) -> Iterator[Finding]:
    """Compare the channels within each modality."""
    for group in groups:
        if not group.label:
            yield from _blank_channels(group)
            yield from _odd_counts(group)


def _blank_channels(group: VolumeGroup) -> Iterator[Finding]:
    blank_in = Counter(index for summary in group.summaries for index in summary.blank_channels)
    total = len(group.summaries)
    for summary in group.summaries:
        if summary.range and summary.range[0] == summary.range[1]:
            continue  # The whole image is blank, which is an error already.
        blank = summary.blank_channels
        if summary.colour:  # Opacity is constant as a rule, and a stain may use only two colours.
            alpha = summary.channel_count - 1 if summary.channel_count in (2, 4) and summary.spatial else None
            blank = tuple(index for index in blank if index != alpha and blank_in[index] <= max(total / 2, 1))
        if blank:
            names = some([group.channel_name(index) for index in blank])
            ends = summary.channels[blank[0]] if summary.channels and len(blank) == 1 else None
            text = f"of its {summary.channel_count:,} channels, {names} {'is' if len(blank) == 1 else 'are'} blank"
            yield _finding(summary, "blank", text + (f": all voxels are {ends[0]:g}" if ends else ""), _BLANK)


def _odd_counts(group: VolumeGroup) -> Iterator[Finding]:
    known = [summary for summary in group.summaries if summary.spatial]
    if len(known) < _FEWEST_IMAGES:
        return
    usual, count = Counter(summary.channel_count for summary in known).most_common(1)[0]
    if usual <= MOST_CHANNELS and count >= 0.75 * len(known):
        for summary in known:
            if summary.channel_count != usual and summary.channel_count <= MOST_CHANNELS:
                text = f"it has {counted(summary.channel_count, 'channel')}, where {count:,} other images have {usual}"
                yield _finding(summary, "outlier", text, _COUNT)


def _finding(summary: Summary, kind: str, text: str, advice: str) -> Finding:
    message = sentence(f"array {summary.part!r}: {text}" if summary.part else text)
    return Finding(summary.file, kind, "warning", message, advice, summary.member.key)
