"""Runs each case through the preprocessing, several times, under tracing."""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from monai.data.utils import set_rnd
from monai.transforms import Compose, Transform
from monai.transforms.traits import RandomizableTrait

from monai_nanguard.errors import BadVolumeError, NanGuardError, causes
from monai_nanguard.scan.cases import Case, case_name
from monai_nanguard.scan.file_job import check_files
from monai_nanguard.scan.preprocessing.draws import Draws
from monai_nanguard.scan.preprocessing.labels import LabelWatch
from monai_nanguard.scan.readers.volumes import OVERSIZED
from monai_nanguard.scan.result import Harvest
from monai_nanguard.transforms.tracing import Trace, TracedCompose, trace_sample, trace_transforms


class PipelineJob:
    """Checks a case's files, and then what the transforms make of them.

    Args:
        cases: The files of each item, as far as they are known.
        items: What the first transform gets: a list, with `None` for a case whose files alone are checked, or a
            dataset that loads its items itself.
        transforms: Applied in turn. They are copied, so the user's random state stays as it was.
        draws: How often to draw the random part.
        max_voxels: The size limit for files.
        guarded: Whether training draws again when a check refuses a crop.
    """

    def __init__(
        self, cases: Sequence[Case], items: Any, transforms: list[Any], draws: int, max_voxels: int, guarded: bool
    ) -> None:
        self.cases, self.items, self.draws, self.max_voxels = cases, items, draws, max_voxels
        composes = [_untraced(transform) for transform in transforms]
        with suppress(Exception):  # One may hold an open file or a lock.
            composes = deepcopy(composes)
        self.compose = composes[0] if len(composes) == 1 else Compose(composes)
        self.opaque = not isinstance(items, list)
        self.guarded = guarded
        self._home = os.getpid()

    def __call__(self, number: int) -> Harvest:
        case = self.cases[number]
        harvest = check_files(self.cases, number, self.max_voxels)
        if case.files_only or any(finding.advice == OVERSIZED for finding in harvest.findings):
            return harvest
        draws = Draws(case, case_name(case, number), self.compose, self.opaque)
        labels = LabelWatch(harvest.summaries)
        with self._seeded(number), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for trace in self._traces(number, draws, labels):
                if self.guarded and _refused_a_blank_crop(trace):
                    trace = Trace([], trace.events)
                draws.add(trace)
                labels.see(trace.samples)
                if trace.error:
                    _raise_unless_the_case_is_at_fault(trace.error, harvest)
                    break
            if labels.parted:
                labels.add_findings(harvest, self._steps(number))
        harvest.summaries = labels.summaries()
        return draws.revise(harvest)

    def _steps(self, number: int) -> Iterator[tuple[str, int, Any]]:
        """Each transform's name and position, with what it returns in one more draw."""
        with suppress(Exception):  # The draws have reported it.
            item = deepcopy(self.items[number])
            for position, step in enumerate(self.compose.transforms):
                item = self.compose(item, start=position, end=position + 1)
                yield type(step).__name__, position, item

    def _traces(self, number: int, draws: Draws, labels: LabelWatch) -> Iterator[Trace]:
        if self.opaque:
            for _ in range(self.draws):
                try:
                    item = self.items[number]
                except Exception as error:
                    yield Trace([], [], error)
                else:
                    yield self._trace(item if len(self.compose.transforms) else _keyed(item))
            return
        item, start = self.items[number], _first_random(self.compose)
        if start is None:
            trace = self._trace(item if len(self.compose.transforms) else _keyed(item))
            draws.note_alignment(trace.samples)
            labels.see(trace.samples, fixed=True)
            yield trace
            return
        # Loading and resampling take most of the time, and are the same in every draw. A cut would end laziness.
        if start and isinstance(item, Mapping) and self.compose.lazy is False:
            try:
                item = trace_transforms(self.compose, action="flag")(deepcopy(item), end=start)
                samples = item if isinstance(item, list) else [item]
                draws.note_alignment(samples)
                labels.see(samples, fixed=True)
            except Exception:
                start = 0  # The first draw meets the error again, and keeps the events that led to it.
        else:
            start = 0
        for _ in range(self.draws):
            yield self._trace(item, start)

    def _trace(self, item: Any, start: int = 0) -> Trace:
        return trace_sample(self.compose, deepcopy(item), start=start)

    @contextmanager
    def _seeded(self, number: int) -> Iterator[None]:
        """Each case has its own seed, so that its findings do not depend on the worker or rank that got it."""
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(number)
        np.random.seed(number)
        torch.default_generator.manual_seed(number)
        self.compose.set_random_state(number)
        if self.opaque and os.getpid() != self._home:  # A worker's dataset is a copy.
            set_rnd(self.items, number)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])


def _untraced(transform: Any) -> Any:
    if isinstance(transform, TracedCompose):
        return transform.original
    if isinstance(transform, Compose):
        return transform
    compose = Compose()  # Its constructor would seed the user's transforms anew.
    compose.transforms = tuple(transform) if isinstance(transform, list | tuple) else (transform,)
    return compose


def _first_random(compose: Compose) -> int | None:
    """Where draws start to differ, by the rule of MONAI's caches, or `None` if they never do."""
    if type(compose).__call__ is not Compose.__call__:
        return 0
    return compose.get_index_of_first(
        lambda step: isinstance(step, RandomizableTrait) or not isinstance(step, Transform)
    )


def _keyed(item: Any) -> Any:
    """An `(image, label)` pair as a dictionary, since tracing would take it for two crops of an image."""
    if not isinstance(item, tuple):
        return item
    return {("image", "label")[index] if index < 2 else f"label {index}": part for index, part in enumerate(item)}


def _refused_a_blank_crop(trace: Trace) -> bool:
    refused = any(isinstance(error, BadVolumeError) for error in causes(trace.error))
    return refused and any(event.kind == "blanked" and event.cropped for events in trace.events for event in events)


def _raise_unless_the_case_is_at_fault(raised: BaseException, harvest: Harvest) -> None:
    for error in causes(raised):
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise MemoryError from error
        if "CUDA in forked subprocess" in str(error):
            raise NanGuardError(
                "The preprocessing uses the GPU, which the scan's workers cannot. Pass --workers 0 (workers=0)."
            ) from error
        if isinstance(error, ImportError) and not any(finding.kind == "unreadable" for finding in harvest.findings):
            raise NanGuardError(f"The preprocessing needs a library that is not installed: {error}") from error
