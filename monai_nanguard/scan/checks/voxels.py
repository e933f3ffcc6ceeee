"""NaN, Inf, blank and empty volumes, bad affines, and values beyond float16."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from monai_nanguard.scan.output import sentence
from monai_nanguard.scan.readers.volumes import Volume
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.summaries import Summary
from monai_nanguard.tensors.faults import VolumeFault, find_faults
from monai_nanguard.tensors.values import HALF_MAX, affine_fault

OVERFLOW = "Correct the values or the header's scaling. To keep them, load with dtype=np.float64 and scale them down."
UPRIGHT_SLICE = "Resize it with Resized instead, or save it as a volume that is one voxel thick."
_IN_2D = np.ix_([0, 1, 3], [0, 1, 3])
_BACKGROUND = "Its background is NaN, as that of many maps is. Put FillNonFinited right after LoadImaged."
# The detector's advice on these two is about pipelines.
_FILE_ADVICE = {"blank": "Export the image again, or drop the case.", "empty": "Export it again, or drop the case."}
_BLANK_LABEL = "That is fine for a case with nothing to segment. If it has something, export the label again."
_ONE_POSITION = "If this is a time series, convert it to NIfTI. Otherwise export the series again."


def check_volume(volume: Volume, summary: Summary) -> Iterator[Finding]:
    """The summary shows which faults are worth another look at the voxels. For most volumes that is none."""
    kinds = [] if summary.finite else ["nan", "inf"]
    if volume.is_image:
        kinds += ["empty"] if summary.affine is not None else ["empty", "affine"]
        if summary.finite:
            kinds.append("blank")
        if summary.range and not summary.label and max(map(abs, summary.range)) > HALF_MAX:
            kinds.append("half_range")
    for fault in find_faults(volume.array, kinds, volume.affine, "target" if summary.label else "image"):
        yield _finding(fault, volume, summary)
    # MONAI resamples a 2D image in the world's first two axes.
    if summary.affine is not None and len(volume.axes or ()) == 2 and affine_fault(summary.affine[_IN_2D]):
        message = "It is one sagittal or coronal slice. MONAI makes its affine singular, so Spacingd raises on it."
        yield Finding(volume.file, "affine", "warning", message, UPRIGHT_SLICE, summary.member.key)


def _finding(fault: VolumeFault, volume: Volume, summary: Summary) -> Finding:
    severity = "warning" if fault.kind == "half_range" else "error"
    text, advice = fault.text, _FILE_ADVICE.get(fault.kind, fault.advice)
    if summary.label and fault.kind == "blank":
        severity, advice = "note", _BLANK_LABEL
    elif fault.kind == "nan" and not summary.label and _has_nan_background(volume, fault.count):
        advice = _BACKGROUND
    elif fault.kind == "inf" and volume.overflow:
        text, advice = f"{text}: LoadImage casts values of up to {volume.overflow:.3g} to float32", OVERFLOW
    elif fault.kind == "affine" and volume.positions and max(volume.positions) - min(volume.positions) < 1e-4:
        text, advice = f"{text}: all {len(volume.positions):,} slices lie at one position", _ONE_POSITION
    message = sentence(f"array {volume.part!r}: {text}" if volume.part else text)
    share = fault.count / volume.array.size if fault.count else None
    return Finding(volume.file, fault.kind, severity, message, advice, summary.member.key, share=share)


def _has_nan_background(volume: Volume, count: int) -> bool:
    """Whether all the corners are NaN, around enough finite voxels for an organ."""
    array = volume.array
    corners = array[np.ix_(*([0, -1] for _ in array.shape))]
    return bool(np.isnan(corners).all()) and count < 0.999 * array.size
