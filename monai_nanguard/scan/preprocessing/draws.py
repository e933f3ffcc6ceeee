"""Turns the traces of one case into findings, and revises the findings on its files in their light."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from monai.transforms import Compose
from monai.transforms.traits import RandomizableTrait

from monai_nanguard.errors import BadVolumeError, causes
from monai_nanguard.scan.cases import Case
from monai_nanguard.scan.checks.voxels import OVERFLOW, UPRIGHT_SLICE
from monai_nanguard.scan.output import sentence, spell_error
from monai_nanguard.scan.preprocessing.labels import PARTED
from monai_nanguard.scan.readers.volumes import NAME_THE_READER
from monai_nanguard.scan.result import Finding, Harvest
from monai_nanguard.scan.slices import Slice, cut
from monai_nanguard.scan.sources.records import cell_texts
from monai_nanguard.scan.sources.roles import key_is_image
from monai_nanguard.tensors.faults import ADVICE, find_faults
from monai_nanguard.tensors.keys import is_target
from monai_nanguard.tensors.memory import bare, is_array, to_numpy
from monai_nanguard.tensors.values import all_finite
from monai_nanguard.transforms.trace_events import TraceEvent, advice, unfixed
from monai_nanguard.transforms.tracing import Trace

_BLANK_CROPS = (
    "Blank crops are ordinary, but they can make huge gradients. If they are many, crop the foreground first "
    "or sample with RandCropByPosNegLabeld. FlagZeroInputd marks them."
)
_BLANKED = "The network never sees this case. Check that transform's settings against the file's range of values."
_FAILS = (
    "Training would raise here too. If most cases fail alike, the files are not at fault: check the transform's "
    "arguments. Otherwise fix the case, or drop it."
)
_FILLED = "Nothing, if such voxels are expected: the preprocessing fills them in time."
_FAILED_STEP = re.compile(r"applying transform .*?(\w+)(?: object)? at 0x\w+> at position ([\d.]*\d)")
_MOST_CLAUSES = 3


class Draws:
    """What the draws of one case showed. It keeps no sample, so memory does not grow with their number."""

    def __init__(self, case: Case, name: str, compose: Compose, opaque: bool) -> None:
        self._case, self._name, self._compose, self._opaque = case, name, compose, opaque
        self._samples = 0
        self._error: Exception | None = None
        self._aligned = False
        self._loaded: set[str | None] = set()
        self._unloaded: set[str] = set()
        self._stories: dict[str | None, list[TraceEvent]] = {}  # For each key, its worst run of NaN, Inf or emptiness.
        self._bad: Counter[str | None] = Counter()
        self._affines: dict[str | None, TraceEvent] = {}
        self._blank: Counter[TraceEvent] = Counter()
        self._large: dict[str | None, str] = {}
        self._slices: dict[str | None, tuple[Slice, ...]] = {}

    def note_alignment(self, samples: Sequence[Any]) -> None:
        """Note whether the transforms before the random ones brought all volumes onto one grid."""
        volumes = [value for sample in samples[:1] for _, value in _arrays(sample) if hasattr(value, "affine")]
        grids = [(value.shape[1:], to_numpy(bare(value.affine))) for value in volumes if value.ndim > 2]
        self._aligned = len(grids) > 1 and all(
            shape == grids[0][0] and np.allclose(affine, grids[0][1], atol=1e-3) for shape, affine in grids
        )

    def add(self, trace: Trace) -> None:
        """Take in one draw."""
        self._error = trace.error
        self._samples += len(trace.events)
        for events in trace.events:
            self._add_events(events)
        for sample in trace.samples:
            if isinstance(sample, Mapping):
                self._unloaded |= {str(key) for key, value in sample.items() if any(cell_texts(value))}
            for key, value in _arrays(sample):
                self._loaded.add(key)
                if key not in self._large and value.ndim > 1 and not is_target(key or ""):
                    self._large.update((key, fault.text) for fault in find_faults(value, ["half_range"]))
                if key in self._bad and key not in self._slices and not all_finite(value):
                    self._slices[key] = cut(to_numpy(bare(value)), range(max(value.ndim - 3, 1), value.ndim))

    def _add_events(self, events: Sequence[TraceEvent]) -> None:
        serious = {event.key for event in unfixed(events)}
        for key in dict.fromkeys(event.key for event in events):
            own = [event for event in events if event.key == key]
            story = [event for event in own if event.fault in ("nan", "inf", "empty")]
            if story and (key not in self._stories or (key in serious and key not in self._bad)):
                self._stories[key] = story
            self._affines.update((key, event) for event in own if event.fault == "affine")
            if key in serious:
                self._bad[key] += 1
            elif key not in self._affines:  # Else the blank is a symptom.
                self._blank.update([event for event in own if event.fault == "blank"][:1])

    def revise(self, harvest: Harvest) -> Harvest:
        """The findings on the case's files as the transforms bear them out, and those on the transforms."""
        revised = Harvest(harvest.scanned, harvest.files, summaries=harvest.summaries)
        for finding in harvest.findings:
            if kept := self._revised(finding):
                revised.note([kept], harvest.slices.get(finding, ()))
        known = {(finding.key, finding.kind) for finding in revised.findings}
        known |= {(None, kind) for _, kind in known}
        for finding in (*self._faults(), *self._blanks()):
            if finding.transform or (finding.key, finding.kind) not in known:
                revised.note([finding], self._slices.get(finding.key, ()) if finding.kind in ("nan", "inf") else ())
        for key, text in self._large.items():
            message = sentence(f"after the preprocessing, {_about(key)}{text}")
            revised.note([Finding(self._file(key), "half_range", "warning", message, ADVICE["half_range"], key)])
        if self._error and (failure := self._failure(self._error, revised)):
            revised.note([failure])
        return revised

    def _revised(self, finding: Finding) -> Finding | None:
        # A loader that leaves every path in place may have read any of the files.
        if finding.key in self._unloaded and any(member.key in self._loaded for member in self._case.members):
            return None
        if finding.kind == "half_range" and self._loaded and len(self._compose.transforms):
            return None  # What counts is the range that the network gets.
        loads = bool(self._loaded) and len(self._compose.transforms) > 0 and not self._error
        needs_reader = finding.advice.startswith(NAME_THE_READER)
        if loads and finding.kind == "unreadable" and (finding.severity == "error" or needs_reader):
            return None  # The pipeline has a reader or a way to the file that the scan lacks.
        if loads and finding.advice == UPRIGHT_SLICE:
            return None
        if finding.advice == OVERFLOW and loads and finding.key in self._loaded and finding.key not in self._stories:
            return None  # It loads in float64.
        if finding.kind == "mismatch" and self._aligned and finding.advice != PARTED:
            message = f"{finding.message} The preprocessing brings them onto one grid."
            return replace(finding, severity="note", message=message, advice="")
        story = self._stories.get(finding.key, [])
        if len(story) == 1 and finding.key not in self._bad:
            story = [*story, *self._as_part(finding.key)]
        if finding.kind in ("nan", "inf") and len(story) > 1 and story[0].kind == "file":
            finding = replace(finding, message=f"{finding.message} Then {_clauses(story[1:])}.")
            if finding.key not in self._bad:
                return replace(finding, severity="note", advice=_FILLED)
        return finding

    def _as_part(self, key: str | None) -> list[TraceEvent]:
        """How the story ended, if this key's values went into a concatenation or live on only under another key."""
        for story in self._stories.values():
            movers = {event.transform for event in story if key and event.source == key}
            if "ConcatItemsd" in movers or (movers and key not in self._loaded):
                return story[-1:]
        return []

    def _faults(self) -> Iterator[Finding]:
        for event in self._affines.values():
            yield self._finding(event, "error", event.text, ADVICE["affine"])
        for key, story in self._stories.items():
            is_copy = story[0].source is not None and story[0].source in self._bad
            if key not in self._bad or is_copy:
                continue
            # What a transform made counts even if the file had other bad voxels, which were filled.
            story = unfixed(story) or story
            text = _clauses(story)
            if self._bad[key] < self._samples:
                text += f", in {self._bad[key]:,} of {self._samples:,} samples"
            yield self._finding(story[0], "error", text, advice(story[0]), story[0].after.bad, story[0].after.voxels)

    def _blanks(self) -> Iterator[Finding]:
        for key in dict.fromkeys(event.key for event in self._blank):
            events = Counter({event: count for event, count in self._blank.items() if event.key == key})
            event, count = events.most_common(1)[0][0], events.total()
            is_image = key is None or key_is_image(key) or (event.kind == "file" and not is_target(key))
            whole = count == self._samples and not (self._opaque or event.cropped or self._crops_before(event))
            if whole and event.kind == "blanked":
                yield self._finding(event, "error" if is_image else "note", event.text, _BLANKED if is_image else "")
            elif whole and is_image:
                yield self._finding(event, "error", event.text, "Export the image again, or drop the case.")
            elif not whole and not is_target(key or ""):
                by = f", from {event.transform} (position {event.position})" if event.kind == "blanked" else ""
                text = f"{count:,} of {self._samples:,} crops ({count / self._samples:.0%}) are blank{by}"
                if event.kind != "file":
                    yield self._finding(event, "note", text, _BLANK_CROPS, count, self._samples)

    def _crops_before(self, event: TraceEvent) -> bool:
        """Whether a transform may have blanked only a random crop, such as one of air, and not the volume."""
        position = re.match(r"\d+", event.position)
        steps = list(self._compose.transforms[: int(position[0]) + 1] if position and event.kind == "blanked" else ())
        while steps:
            step = steps.pop()
            if isinstance(step, Compose):
                steps += step.transforms
            elif isinstance(step, RandomizableTrait) and re.search("Crop|Patch|Affine", type(step).__name__):
                return True
        return False

    def _finding(self, event: TraceEvent, severity: str, text: str, fix: str, part: int = 0, of: int = 0) -> Finding:
        transform = None if event.kind in ("file", "input") else event.transform
        message = sentence(_about(event.key) + text) if event.key else f"{text}."
        file = self._file(event.key, event.file)
        return Finding(file, event.fault, severity, message, fix, event.key, transform, part / of if part else None)

    def _file(self, key: str | None, loaded: str = "") -> str:
        return next((member.path for member in self._case.members if member.key == key), loaded or self._name)

    def _failure(self, error: BaseException, harvest: Harvest) -> Finding | None:
        """The finding on an exception, unless another finding is its reason."""
        *wrappers, error = causes(error)
        step = next(filter(None, (_FAILED_STEP.match(str(wrapper)) for wrapper in reversed(wrappers))), None)
        reasons = {finding.kind for finding in harvest.findings if finding.severity == "error"}
        reasons |= {"empty" for story in self._stories.values() for event in story if event.fault == "empty"}
        if reasons & {"unreadable", "empty", "affine", "mismatch"} or (reasons and isinstance(error, BadVolumeError)):
            return None
        who = f"{step[1]} (position {step[2]})" if step else "The dataset" if self._opaque else "The preprocessing"
        message = f"{who} raises {spell_error(error)}."
        return Finding(self._name, "unreadable", "error", message, _FAILS, transform=step[1] if step else None)


def _arrays(sample: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(sample, Mapping):
        yield from ((str(key), value) for key, value in sample.items() if is_array(value))
    elif is_array(sample):
        yield None, sample


def _about(key: str | None) -> str:
    return f"key {key!r}: " if key else ""


def _clauses(events: Sequence[TraceEvent]) -> str:
    """The first steps of a story, and how it ended."""
    told = events if len(events) <= _MOST_CLAUSES else [*events[: _MOST_CLAUSES - 1], events[-1]]
    return "; ".join(event.text for event in told)
