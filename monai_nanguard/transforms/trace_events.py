"""What a traced pipeline did to a sample, as records, and the story that they tell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from monai_nanguard.incidents.records import Story
from monai_nanguard.tensors.faults import ADVICE, advice_for
from monai_nanguard.transforms.volumes import role_of, subject

_LONGEST_STORY = 5  # Events for one key. Each resampling spreads NaN a little further, which is no news.
_NARROW_DTYPES = ("int8", "uint8", "int16", "uint16", "float16")


@dataclass(frozen=True)
class Counts:
    """How many of a volume's voxels are NaN and infinite, and how many it has."""

    nan: int = 0
    inf: int = 0
    voxels: int = 0

    @property
    def bad(self) -> int:
        """The number of non-finite voxels."""
        return self.nan + self.inf

    def __str__(self) -> str:
        parts = [f"{count:,} {name}" for count, name in ((self.nan, "NaN"), (self.inf, "Inf")) if count]
        return f"{' and '.join(parts) or '0'} of {self.voxels:,} voxels"


@dataclass(frozen=True)
class TraceEvent:
    """One change for the worse, or the end of one, in one entry of a sample.

    Attributes:
        kind: "file" (it was there as loaded), "input" (it was there when the pipeline got the array), "made",
            "spread", "hid" (it is gone, but nothing filled it), "filled" (a sanitizer replaced it) or "blanked".
        fault: "nan", "inf" (and no NaN), "blank", "empty" or "affine". The last comes only with "file" and "input".
        key: The sample's key as text, or None if the sample is a bare array.
        file: The path as loaded, or "" if it is not known.
        transform: The class or function. Lazy transforms that were resampled together are joined by " + ". It is
            "" for an array that was there from the start.
        position: Its index in the Compose, from 0. "3.1" is the second inside the fourth. Joined as `transform` is.
        before: The counts before the transform.
        after: The counts after it.
        cropped: Whether the transform left fewer spatial voxels than it got.
        source: For "spread" into a new key or a concatenation, the key that the values came from.
        dtype: For "made", the dtype that the transform got, such as "int16".
    """

    kind: str
    fault: str
    key: str | None
    file: str
    transform: str
    position: str
    before: Counts
    after: Counts
    cropped: bool = False
    source: str | None = None
    dtype: str = ""

    @property
    def is_total(self) -> bool:
        """Whether NaN or Inf now make up the whole image, a whole channel or, from a few voxels, its foreground."""
        bad, voxels = self.after.bad, self.after.voxels
        if self.kind not in ("file", "input", "spread") or bad < 2 or self.source is not None:
            return False
        fills_channels = any(bad * channels == voxels for channels in range(2, 9)) and bad >= 8 * self.before.bad
        return bad == voxels or (
            self.kind == "spread" and (fills_channels or (bad >= 100 * self.before.bad and 20 * bad >= voxels))
        )

    @property
    def text(self) -> str:
        """The event as a clause, without file and key."""
        who = f"{self.transform} (position {self.position})"
        if self.kind in ("file", "input"):
            what = {"blank": "is blank", "empty": "has no voxels", "affine": "has a non-finite or singular affine"}
            holder = f"the file, as read by {who}," if self.kind == "file" else "the input"
            return f"{holder} {what.get(self.fault, f'already holds {self.after}')}"
        if self.fault == "empty":
            return f"{who} left none of its {self.before.voxels:,} voxels"
        if self.kind == "blanked":
            return f"{who} blanked it{' by cropping' if self.cropped else ''}: {self.after.voxels:,} equal voxels"
        if self.kind == "made":
            return f"{who} made {self.after}, from 0 before"
        if self.source is not None:
            return f"{who} spread {self.after} into it from key {self.source!r}"
        verb = "hid them by cropping" if self.kind == "hid" and self.cropped else f"{self.kind} them"
        return f"{who} {verb}, from {self.before.bad:,} to {self.after}"


def _by_key(events: Sequence[TraceEvent]) -> list[list[TraceEvent]]:
    groups: dict[str | None, list[TraceEvent]] = {}
    for event in events:
        groups.setdefault(event.key, []).append(event)
    return list(groups.values())


def story(events: Sequence[TraceEvent]) -> str:
    """One sentence for each key that something happened to, all on one line. "" if nothing did."""
    sentences = []
    for group in _by_key(events):
        clauses = [event.text for event in group]
        if len(clauses) > _LONGEST_STORY:
            clauses[_LONGEST_STORY - 2 : -1] = [f"{len(clauses) - _LONGEST_STORY + 1} more changes followed"]
        sentences.append(f"{subject(group[0].file, group[0].key)}: {'; '.join(clauses)}.")
    return " ".join(sentences)


def as_story(events: Sequence[TraceEvent], earlier: str = "") -> str:
    """The story after an `earlier` one, with each key's file and fix as values. A plain "" if there is none."""
    if not events:
        return earlier
    told = Story(f"{earlier} {story(events)}".strip())
    first = {group[0].key: group[0] for group in _by_key(unfixed(events))}
    told.files = {group[0].key or "": group[0].file for group in _by_key(events) if group[0].file}
    told.fixes = {key or "": advice(first.get(event.source or key, event)) for key, event in first.items()}
    told.lost = tuple(group[0].file for group in _by_key(events) if _is_lost(group))
    if isinstance(earlier, Story):
        told.lost += earlier.lost
        told.files, told.fixes = {**told.files, **earlier.files}, {**told.fixes, **earlier.fixes}
    return told


def _is_lost(events: Sequence[TraceEvent]) -> bool:
    """Whether the NaN that an image came with took it over, and then went away. The image is then finite and wrong."""
    came_with_nan = events[0].kind in ("file", "input") and events[0].fault in ("nan", "inf")
    is_gone = any(event.kind in ("hid", "filled") and not event.cropped for event in events)
    return came_with_nan and is_gone and role_of(events[0].key) != "target" and any(event.is_total for event in events)


def unfixed(events: Sequence[TraceEvent]) -> list[TraceEvent]:
    """The events that make the sample bad: NaN, Inf or no voxels, unless a sanitizer came in time."""
    serious: list[TraceEvent] = []
    for event in events:
        if event.kind == "filled":
            # The values may have come from other keys, such as the parts of a concatenation.
            fixed = {event.key, *(earlier.source for earlier in serious if earlier.key == event.key)}
            serious = [earlier for earlier in serious if earlier.key not in fixed]
        elif event.fault in ("nan", "inf", "empty"):
            serious.append(event)
    return serious


def advice(event: TraceEvent) -> str:
    """What to do about the first of the `unfixed` events."""
    if event.fault == "empty":
        return ADVICE["empty"]
    if event.source is not None:
        return f"The values came from key {event.source!r}. Trace that key too, to see where they began."
    if event.kind not in ("file", "input"):
        return f"The pipeline made this, not the file, and filling would only hide it. {_fix_for_transform(event)}"
    text = advice_for(event.fault, event.after.bad, event.after.voxels, role_of(event.key))
    if event.kind == "input":
        text = text.replace("right after LoadImaged", "first in the pipeline")
        text += " If the sample comes from a persistent cache, clear that too."
    return text


def _fix_for_transform(event: TraceEvent) -> str:
    name = event.transform
    search = f"look in {name} for a division by 0, or a log, root or power of a value that is 0 or negative."
    if role_of(event.key) == "target":
        return f"If {name} is meant for images, take {event.key!r} out of its keys. Otherwise {search}"
    if event.dtype in _NARROW_DTYPES:
        cast = "CastToType(" if event.key is None else f"CastToTyped({event.key!r}, "
        return (
            f"{name} got {event.dtype}, whose arithmetic overflows easily: put `{cast}dtype=torch.float32)` before it. "
            f"If that does not help, {search}"
        )
    return f"To fix it, {search}"
