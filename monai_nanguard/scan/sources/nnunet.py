"""The cases of nnU-Net's raw and preprocessed folders, in which the names show what is missing."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import is_hidden, split_suffix

_ARRAYS = (".npz", ".npy", ".b2nd")


def is_nnunet(content: Any) -> bool:
    """Whether this is the `dataset.json` of nnU-Net v2, which lists no files."""
    return isinstance(content, dict) and "file_ending" in content and "dataset" not in content


def raw_cases(folder: str, ending: str, channels: int) -> list[Case]:
    """Every training case must have all its channels and a label, so a file that is not there is missing."""
    found: dict[tuple[str, str | None], str] = {}
    for part, pattern in (("imagesTr", r"(.+)_(\d{4})"), ("labelsTr", r"(.+)()")):
        try:
            names = sorted(os.listdir(Path(folder, part)))
        except OSError:
            return []
        for name in names:
            if not is_hidden(name) and (match := re.fullmatch(pattern + re.escape(ending), name, re.IGNORECASE)):
                found[match[1], match[2]] = str(Path(folder, part, name))
    if not any(channel for _, channel in found):
        return []
    cases = []
    declared, present = (
        {f"{number:04}" for number in range(channels or 1)},
        {channel for _, channel in found if channel},
    )
    for name in sorted({name for name, _ in found}):
        members = []
        for channel in sorted(declared | {channel for channel in present if (name, channel) in found}):
            expected = str(Path(folder, "imagesTr", f"{name}_{channel}{ending}"))
            members.append(Member(found.get((name, channel), expected), False, "image"))
        members.append(Member(found.get((name, ""), str(Path(folder, "labelsTr", name + ending))), True, "label"))
        cases.append(Case(tuple(members)))
    return cases


def preprocessed_cases(folder: str, names: Sequence[str]) -> list[Case]:
    """The cases of one configuration, such as `nnUNetPlans_3d_fullres`, or none if the folder is something else."""
    layout = _layout(folder)
    if not layout:
        return []
    present = set(names)
    arrays = [parts for parts in map(split_suffix, names) if parts[1] in _ARRAYS]
    stems = {stem for stem, _ in arrays}
    # `a_seg` is the label of `a`, unless it is a case with properties and a label of its own.
    labels = {stem for stem in stems if stem.endswith("_seg") and not {f"{stem}.pkl", f"{stem}.npz"} & present}
    cases = []
    for stem, suffix in sorted({(stem[:-4] if stem in labels else stem, suffix) for stem, suffix in arrays}):
        members = [Member(str(Path(folder, stem + suffix)), False, "data", layout=layout)]
        label = f"{stem}_seg{suffix}"
        # nnU-Net reads what was not unpacked from the `.npz`.
        if label in present or (layout == "nnunet_v2" and f"{stem}.npz" not in present):
            members.append(Member(str(Path(folder, label)), True, "seg", layout=layout))
        cases.append(Case(tuple(members)))
    return cases


def _layout(folder: str) -> Literal["", "nnunet_v1", "nnunet_v2"]:
    whole = Path(os.path.abspath(folder))
    if re.fullmatch(r"nnUNetData\w*.*_stage\d", whole.name):
        return "nnunet_v1"
    plans = re.fullmatch(r"(.+?)_(2d|3d)(_.+)?", whole.name)
    if plans and (plans[1].startswith("nnUNet") or os.path.exists(whole.with_name(f"{plans[1]}.json"))):
        return "nnunet_v2"
    return ""
