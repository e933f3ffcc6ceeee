"""What a `dataset.json` declares, in the Decathlon's form or nnU-Net's, and which cases that is about."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from monai_nanguard.errors import ArgumentError
from monai_nanguard.scan.cases import Case, Task
from monai_nanguard.scan.sources.lists import read_json

_DESCRIBED_FOLDERS = ("imagestr", "labelstr", "imagests", "labelsts", "gt_segmentations")


def task_of(content: Any, file: str) -> Task | None:
    """The declarations of a JSON file, if it has any."""
    if not isinstance(content, dict):
        return None
    names = content.get("channel_names", content.get("modality", content.get("modalities")))
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=lambda key: (len(key), key))]
    channels = tuple(map(str, names)) if isinstance(names, list) else ()
    classes = _classes(content.get("labels"))
    return Task(file, classes, channels) if classes or channels else None


def _classes(labels: Any) -> frozenset[int] | None:
    """From `{"1": "liver"}`, or from `{"liver": 1}`, where a region lists several values."""
    if not isinstance(labels, dict):
        return None
    values = [item for value in labels.values() for item in (value if isinstance(value, list) else [value])]
    for numbers in (values, labels):
        with suppress(TypeError, ValueError, OverflowError):
            classes = frozenset({0, *map(int, numbers)})
            return classes if len(classes) > 1 else None  # The background alone is a template that nobody filled in.
    return None


def with_tasks(cases: Sequence[Case]) -> list[Case]:
    """The cases with the `dataset.json` above their folder, so that it applies however they were named."""

    @cache
    def task_above(folder: str) -> Task | None:
        file = os.path.normpath(os.path.join(folder, os.pardir, "dataset.json"))
        with suppress(ArgumentError):  # A scan of that folder says what is wrong with it.
            return task_of(read_json(file), file)
        return None

    def task_for(case: Case) -> Task | None:
        # Labels first: those in a folder of another name need not be the ones that it declares.
        for member in sorted(case.members, key=lambda member: not member.label)[:1]:
            folder = os.path.dirname(member.path)
            if member.layout or os.path.basename(os.path.abspath(folder)).lower() in _DESCRIBED_FOLDERS:
                return task_above(folder)
        return None

    return [case if case.task else case._replace(task=task_for(case)) for case in cases]
