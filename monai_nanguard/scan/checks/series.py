"""Gaps, duplicates and disorder in a DICOM series. The loader spaces the slices evenly, wherever they lie."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from monai_nanguard.scan.output import counted
from monai_nanguard.scan.readers.volumes import Volume
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.summaries import Summary

_GAPS = "Export the series again, or resample it by its positions: the loader stretches the slices evenly over gaps."
_DUPLICATES = "Keep one slice for each position. If these are echoes or phases, give each a folder of its own."
_ORDER = "Number the slices by position, or convert the series to NIfTI: the loader stacks them by InstanceNumber."
_SAME_PLACE = 1e-2  # Millimetres.
_GAP = 1.5  # Times the usual step.


def check_volume(volume: Volume, summary: Summary) -> Iterator[Finding]:
    """Compare the slices' positions with an even grid."""
    if not volume.positions or not np.isfinite(volume.positions).all():
        return
    ordered = np.sort(volume.positions)
    apart = np.diff(ordered) > _SAME_PLACE
    steps, starts = np.diff(ordered)[apart], ordered[:-1][apart]
    if not steps.size:
        return  # Its affine is singular, which is an error already.

    def finding(message: str, advice: str) -> Finding:
        return Finding(volume.file, "series", "warning", message, advice, summary.member.key)

    usual = np.sort(steps)[(len(steps) - 1) // 2]
    gaps = steps > _GAP * usual
    even = np.linspace(ordered[0], ordered[-1], len(steps) + 1)[:-1]
    if gaps.any():
        missing, widest = int(np.round(steps[gaps] / usual - 1).sum()), steps.argmax()
        yield finding(
            f"It lacks about {counted(missing, 'slice')} in {counted(int(gaps.sum()), 'gap')}: slices are "
            f"{usual:.3g} mm apart, but {steps[widest]:.3g} mm after the one at {starts[widest]:.4g} mm.",
            _GAPS,
        )
    elif np.abs(starts - even).max() > usual / 2:
        yield finding(f"Its slices are unevenly spaced, from {steps.min():.3g} to {steps.max():.3g} mm apart.", _GAPS)
    if not apart.all():
        first = ordered[:-1][~apart][0]
        message = f"It has {len(ordered):,} slices at only {len(steps) + 1:,} positions; {first:.4g} mm is repeated."
        yield finding(message, _DUPLICATES)
    elif len(set(np.sign(np.diff(volume.positions)))) > 1:
        yield finding("Its InstanceNumbers do not follow the positions, so the slices load out of order.", _ORDER)
