"""Reads the files of one case, and runs the checks on them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.checks import run_checks
from monai_nanguard.scan.readers.files import read_volumes
from monai_nanguard.scan.readers.volumes import Unreadable, Unsuitable, Volume
from monai_nanguard.scan.result import Finding, Harvest
from monai_nanguard.scan.slices import cut
from monai_nanguard.scan.summaries import Summary
from monai_nanguard.scan.summarizing import summarize

# A folder holds plans and reports beside its images, and a shell's `*` brings them along. Training reads a whole list.
_SEVERITY_OF_UNSUITABLE = {"listed": "error", "named": "warning", "found": None}


def check_files(cases: Sequence[Case], number: int, max_voxels: int) -> Harvest:
    """Read one case's files in turn, so that only one volume is in memory, and then compare their summaries."""
    case, harvest = cases[number], Harvest(scanned=1)
    comparable = []
    # Readers warn about oddities that training does not mind, and do not say in which file.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for member in case.members:
            summaries = _check_member(case, number, member, max_voxels, harvest)
            # Of several series or arrays, it is unknown which one is meant.
            if len(summaries) == 1 or member.layout:
                comparable += summaries
        harvest.note(run_checks("check_case", case, comparable))
    return harvest


def _check_member(case: Case, number: int, member: Member, max_voxels: int, harvest: Harvest) -> list[Summary]:
    """The summaries of a member's images, or none if a part of it cannot be read."""
    summaries, whole = [], True
    for item in read_volumes(member, max_voxels):
        file = item.file or member.path
        if isinstance(item, Finding):
            harvest.note([replace(item, key=member.key)])
        elif isinstance(item, Unreadable):
            severity = _SEVERITY_OF_UNSUITABLE[member.origin] if isinstance(item, Unsuitable) else "error"
            if severity:
                harvest.files.add(file)
                harvest.note([Finding(file, "unreadable", severity, str(item), item.advice, member.key)])
                whole = False
        else:
            harvest.files.add(file)
            summary = summarize(item, member, number)
            findings = run_checks("check_volume", item, summary)
            pictured = any(finding.kind in ("nan", "inf") for finding in findings)
            harvest.note(findings, cut(item.array, _axes(item), summary.spacing) if pictured else ())
            if item.array.size and item.is_image:
                summaries.append(summary)
                harvest.summaries.append(summary._replace(affine=None))  # They are kept for every file.
    return summaries if whole else []


def _axes(volume: Volume) -> Sequence[int]:
    """The spatial axes, or else the three longest."""
    shape = volume.array.shape
    return volume.axes or sorted(sorted(range(len(shape)), key=lambda axis: (shape[axis], axis))[-3:])
