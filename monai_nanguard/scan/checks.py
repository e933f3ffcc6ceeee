"""Checks the files of one case."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_nanguard.scan.cases import Case, Harvest, Member
from monai_nanguard.scan.grids import Grid, mismatches
from monai_nanguard.scan.readers import read_volumes
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.slices import cut
from monai_nanguard.scan.volumes import Unreadable, Volume
from monai_nanguard.tensors.faults import KINDS, Fault, find_faults

# The detector's advice on these two is about pipelines.
_FILE_ADVICE = {"blank": "Export the image again, or drop the case.", "empty": "Export it again, or drop the case."}
_BLANK_LABEL = "That is fine for a case with nothing to segment. If it has something, export the label again."
_NAN_LABEL = "Export the label again, or set these voxels to the background with FillNonFinited after LoadImaged."


@dataclass(frozen=True)
class FileJob:
    """Checks cases by their number. Workers get it once, and after that only numbers."""

    cases: Sequence[Case]
    max_voxels: int

    def __call__(self, number: int) -> Harvest:
        return check_case(self.cases[number], self.max_voxels)


def check_case(case: Case, max_voxels: int) -> Harvest:
    """Read the files in turn, so that only one volume is in memory, and then compare their grids."""
    harvest = Harvest(scanned=1)
    grids = []
    # Readers warn about oddities that training does not mind, and do not say in which file.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for member in case.members:
            found = _check_member(member, max_voxels, harvest)
            if len(found) == 1:  # Of several series or arrays, it is unknown which one is meant.
                grids += found
        harvest.note(mismatches(grids, case.loose))
    return harvest


def _check_member(member: Member, max_voxels: int, harvest: Harvest) -> list[Grid]:
    grids, whole = [], True
    for volume in read_volumes(member.path, max_voxels, member.series):
        file = volume.file or member.path
        harvest.files.add(file)
        if isinstance(volume, Unreadable):
            harvest.note([Finding(file, "unreadable", "error", str(volume), volume.advice, member.key)])
            whole = False
            continue
        # A vector or number beside the images, such as a spacing or a class, may be constant or empty.
        checks = KINDS if volume.array.ndim > 1 or volume.axes else ("nan", "inf")
        label = member.label or volume.label
        faults = find_faults(
            volume.array, [kind for kind in checks if kind != "half_range" or not label], volume.affine
        )
        kinds = {fault.kind for fault in faults}
        if "inf" in kinds:
            faults = [fault for fault in faults if fault.kind != "blank"]
        affine = None if "affine" in kinds else volume.affine
        slices = cut(volume.array, _axes(volume), _spacing(affine)) if kinds & {"nan", "inf"} else ()
        harvest.note([_finding(fault, volume, member.key, label) for fault in faults], slices)
        if volume.array.size and (volume.array.ndim > 1 or volume.axes):
            shape = volume.array.shape
            spatial = tuple(shape[axis] for axis in volume.axes) if volume.axes else shape
            grids.append(Grid(member, spatial, bool(volume.axes), affine))
    return grids if whole else []


def sentence(clause: str) -> str:
    """A fault's clause as a sentence."""
    return f"{clause[0].upper()}{clause[1:]}."


def _finding(fault: Fault, volume: Volume, key: str | None, label: bool) -> Finding:
    severity = "warning" if fault.kind == "half_range" else "error"
    advice = _FILE_ADVICE.get(fault.kind, fault.advice)
    if label and fault.kind == "blank":
        severity, advice = "note", _BLANK_LABEL
    elif label and fault.kind == "nan":
        advice = _NAN_LABEL
    message = sentence(f"array {volume.part!r}: {fault.text}" if volume.part else fault.text)
    share = fault.count / volume.array.size if fault.count else None
    return Finding(volume.file, fault.kind, severity, message, advice, key, share=share)


def _axes(volume: Volume) -> Sequence[int]:
    """The spatial axes, or else the three longest."""
    shape = volume.array.shape
    return volume.axes or sorted(sorted(range(len(shape)), key=lambda axis: (shape[axis], axis))[-3:])


def _spacing(affine: np.ndarray | None) -> list[float] | None:
    return None if affine is None else np.linalg.norm(affine[:3, :3], axis=0).tolist()
