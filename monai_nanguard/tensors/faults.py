"""What is wrong with one volume, as records with their wording. Shared by the detector and the scan; no torch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from monai_nanguard.tensors import values
from monai_nanguard.tensors.memory import bare, size

KINDS = ("nan", "inf", "empty", "blank", "affine", "half_range")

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


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with a volume.

    Attributes:
        kind: One of `KINDS`.
        text: The fact, as a clause: "153 of 1,071 voxels are NaN, within [0:17, 0:21, 0:3]".
        count: How many voxels are affected. 0 for `empty` and `affine`.
        box: The start and stop of those voxels on each axis, for `nan`, `inf` and `half_range`.
    """

    kind: str
    text: str
    count: int = 0
    box: values.Box | None = None

    @property
    def advice(self) -> str:
        """What to do about it, in full sentences."""
        return ADVICE[self.kind]


def find_faults(array: Any, checks: Collection[str] = KINDS, affine: Any = None) -> list[Fault]:
    """The faults of one volume, in the order of `KINDS`.

    Args:
        array: A tensor or NumPy array.
        checks: The kinds to look for.
        affine: The volume's voxel-to-world matrix, if it has one.
    """
    array = bare(array)
    total = size(array)
    faults = []
    if ("nan" in checks or "inf" in checks) and not values.all_finite(array):
        nan, inf = values.count_non_finite(array)
        if nan and "nan" in checks:
            faults.append(_located("nan", "NaN", nan, array, np.isnan))
        if inf and "inf" in checks:
            faults.append(_located("inf", "infinite", inf, array, lambda part: np.isinf(part) & ~np.isnan(part)))
    if "empty" in checks and not total:
        faults.append(Fault("empty", f"it has no voxels, its shape is {tuple(array.shape)}"))
    if "blank" in checks and values.is_blank(array):
        faults.append(Fault("blank", f"it is blank, all {total:,} voxels are {values.probe(array)[0]:g}", total))
    if "affine" in checks and affine is not None and (problem := values.affine_fault(affine)):
        faults.append(Fault("affine", f"its affine is {problem}"))
    if "half_range" in checks and not values.fits_half(array):
        extreme = max(values.finite_range(array) or (0.0,), key=abs)
        what = f"beyond float16's {values.HALF_MAX:,.0f} (up to {extreme:g})"
        faults.append(
            _located("half_range", what, values.count_where(array, values.beyond_half), array, values.beyond_half)
        )
    return faults


def _located(kind: str, what: str, count: int, array: Any, test: values.Test) -> Fault:
    box = values.bounding_box(array, test)
    place = f", within [{', '.join(f'{start}:{stop}' for start, stop in box)}]" if box else ""
    verb = "is" if count == 1 else "are"
    return Fault(kind, f"{count:,} of {size(array):,} voxels {verb} {what}{place}", count, box)


def describe(faults: Sequence[Fault], subject: str = "") -> str:
    """A message of one line of facts, which starts with `subject`, and a line of advice for each remedy."""
    kinds = [fault.kind for fault in faults]
    facts = "; ".join(fault.text for fault in faults)
    advice = [ADVICE[kind] for kind in kinds if kind != "inf" or "nan" not in kinds]
    return "\n".join([f"{subject or 'Bad volume'}: {facts}.", *advice])
