"""What is wrong with one volume, as records with their wording. Shared by the detector and the scan; no torch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from monai_nanguard.tensors import values
from monai_nanguard.tensors.memory import bare, size

KINDS = ("nan", "inf", "empty", "blank", "affine", "half_range")

Role = Literal["image", "target", "unknown"]

# Those for NaN and Inf are safe only for an image with few of them. `advice_for` knows the others.
ADVICE = {
    "nan": "Put FillNonFinited right after LoadImaged: intensity scaling turns one NaN into a whole volume of them.",
    "inf": "Put FillNonFinited right after LoadImaged: it clamps Inf to the finite range before scaling spreads it.",
    "empty": "CropForegroundd leaves no voxels if it finds no foreground. Check this case's source_key, or drop it.",
    "blank": (
        "If the file is blank, export it again or drop the case. Blank crops are ordinary: "
        "put this check before cropping, and FlagZeroInputd after it."
    ),
    "affine": "Repair the file's header: resampling with this affine gives a constant or distorted volume.",
    "half_range": "Scale or clip the intensities before the network: under float16 autocast these values become Inf.",
}
_MASK = (
    "Do not fill a target: the network would learn the filled value. If these voxels mean 'missing', mask them before "
    "the loss, with `known = label.isfinite(); pred, label = pred.where(known, 0), label.where(known, 0)`, and leave "
    "the target out of this check. Otherwise export it again, or drop the case."
)
_IF_TARGET = "If it is a target and not an image, do not fill it: mask these voxels before the loss."
_TOO_FEW_LEFT = (
    "Too few voxels are finite to fill or mask the others. Export the case again, with a number for its background, "
    "or drop it."
)


def is_mostly_lost(bad: int, total: int, role: Role) -> bool:
    """Whether so many voxels are non-finite that nothing can stand in for them. A target may be sparse by design."""
    return bad >= total if role == "target" else 2 * bad >= total


def advice_for(kind: str, bad: int, total: int, role: Role) -> str:
    """What to do about a fault of this kind, in a volume of `total` voxels of which `bad` are non-finite."""
    if kind not in ("nan", "inf"):
        return ADVICE[kind]
    if is_mostly_lost(bad, total, role):
        return _TOO_FEW_LEFT
    return {"image": ADVICE[kind], "target": _MASK, "unknown": f"{ADVICE[kind]} {_IF_TARGET}"}[role]


@dataclass(frozen=True)
class VolumeFault:
    """One thing that is wrong with a volume.

    Attributes:
        kind: One of `KINDS`.
        text: The fact, as a clause: "153 of 1,071 voxels are NaN, within [0:17, 0:21, 0:3]".
        count: How many voxels are affected. 0 for `empty` and `affine`.
        box: The start and stop of those voxels on each axis, unless they are the whole volume.
        advice: What to do about it, in full sentences.
    """

    kind: str
    text: str
    count: int = 0
    box: values.Box | None = None
    advice: str = ""


def find_faults(
    array: Any, checks: Collection[str] = KINDS, affine: Any = None, role: Role = "image", channel_wise: bool = False
) -> list[VolumeFault]:
    """The faults of one volume, in the order of `KINDS`.

    Args:
        array: A tensor or NumPy array.
        checks: The kinds to look for.
        affine: The volume's voxel-to-world matrix, if it has one.
        role: What the volume is to the network. It decides the advice.
        channel_wise: Whether one blank channel (the first axis) is a fault.
    """
    array = bare(array)
    total = size(array)
    faults, nan, inf = [], 0, 0
    if ("nan" in checks or "inf" in checks) and not values.all_finite(array):
        nan, inf = values.count_non_finite(array)
        if nan and "nan" in checks:
            faults.append(_located("nan", "NaN", nan, array, np.isnan))
        if inf and "inf" in checks:
            faults.append(_located("inf", "infinite", inf, array, lambda part: np.isinf(part) & ~np.isnan(part)))
    if "empty" in checks and not total:
        faults.append(VolumeFault("empty", f"it has no voxels, its shape is {tuple(array.shape)}"))
    if "blank" in checks and (blank := _blankness(array, channel_wise)):
        faults.append(blank)
    if "affine" in checks and affine is not None and (problem := values.affine_fault(affine)):
        faults.append(VolumeFault("affine", f"its affine is {problem}"))
    if "half_range" in checks and not values.fits_half(array):
        extreme = max(values.finite_range(array) or (0.0,), key=abs)
        what = f"beyond float16's {values.HALF_MAX:,.0f} (up to {extreme:g})"
        faults.append(
            _located("half_range", what, values.count_where(array, values.beyond_half), array, values.beyond_half)
        )
    return [replace(fault, advice=advice_for(fault.kind, nan + inf, total, role)) for fault in faults]


def _blankness(array: Any, channel_wise: bool) -> VolumeFault | None:
    total = size(array)
    if values.is_blank(array):
        return VolumeFault("blank", f"it is blank, all {total:,} voxels are {values.probe(array)[0]:g}", total)
    if not (channel_wise and array.ndim > 1 and total > len(array)):
        return None
    blank = [index for index, channel in enumerate(array) if values.is_blank(channel)]
    if not blank:
        return None
    text = f"channel {blank[0]} is" if len(blank) == 1 else f"channels {', '.join(map(str, blank))} are"
    box = ((blank[0], blank[-1] + 1), *((0, length) for length in array.shape[1:]))
    return VolumeFault("blank", f"{text} blank", len(blank) * total // len(array), box)


def _located(kind: str, what: str, count: int, array: Any, test: values.Test) -> VolumeFault:
    box = values.bounding_box(array, test)
    place = f", within [{', '.join(f'{start}:{stop}' for start, stop in box)}]" if box else ""
    verb = "is" if count == 1 else "are"
    return VolumeFault(kind, f"{count:,} of {size(array):,} voxels {verb} {what}{place}", count, box)


def describe(faults: Sequence[VolumeFault], subject: str = "") -> str:
    """A message of one line of facts, which starts with `subject`, and a line of advice for each remedy."""
    kinds = [fault.kind for fault in faults]
    facts = "; ".join(fault.text for fault in faults)
    advice = [fault.advice for fault in faults if fault.kind != "inf" or "nan" not in kinds]
    return "\n".join([f"{subject or 'Bad volume'}: {facts}.", *advice])
