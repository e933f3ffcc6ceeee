"""Names a file's modality, or its kind of label, so that it is compared only with its like."""

from __future__ import annotations

import os
import re
from pathlib import PurePath

from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import split_suffix
from monai_nanguard.scan.sources.bids import parse_name
from monai_nanguard.scan.sources.roles import MODALITIES
from monai_nanguard.tensors.keys import LABEL_WORDS, words

# What else lies beside the images of a study, on a scale of its own.
_MAPS = re.compile(r"suv|ctres|cta|cbct|dose|us|cr|dx|xray|mra|swi|pd|bold|asl|cbf|cbv|mtt|tmax|ktrans|hbv|fa|md|phase")
_MODALITY_KEYS = ("modality", "sequence", "contrast")


def modality_of(case: Case, member: Member) -> str:
    """Such as `T2`, `channel 1` or `dseg`, or `""` if nothing tells."""
    path = PurePath(member.path)
    stem, suffix = split_suffix(member.path)
    if member.layout:  # Each configuration has its own spacing, and may be stored in two forms.
        return f"{os.path.basename(os.path.abspath(path.parent))} {suffix}"
    if name := parse_name(member.path):
        kinds = [name.entities[key] for key in ("desc", "label", "seg", "atlas", "part") if key in name.entities]
        if kinds := [*kinds, *(word for word in name.words if not word.isdigit())]:
            return " ".join(kinds)
    if member.label:
        return " ".join(word for word in words(stem) if word in LABEL_WORDS and word != "label")
    for key, value in (case.row or {}).items():
        if str(key).lower() in _MODALITY_KEYS and isinstance(value, str):
            return " ".join(filter(None, (value, _channel(case, member, stem))))
    folders = (part for part in path.parts[-3:-1][::-1] if len(words(part)) < 4)
    return _channel(case, member, stem) or next(filter(None, map(_modality_in, (stem, *folders))), "")


def _channel(case: Case, member: Member, stem: str) -> str:
    """Which channel of its case a file is, by nnU-Net's suffix or its place in a list."""
    names = case.task.channels if case.task else ()
    beside = [other for other in case.members if other.key == member.key and not other.label]
    # `liver_0003` may as well be the third case.
    if (match := re.search(r"_(000\d)$", stem)) and (
        len(names) > 1 or len(beside) > 1 or re.search(r"\d_000\d$", stem)
    ):
        index = int(match[1])
    elif member.key and len(beside) > 1:
        index = beside.index(member)
    else:
        return ""
    return f"channel {index}" + (f" ({names[index]})" if index < len(names) else "")


def _modality_in(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    tokens = [*re.findall(r"[a-z\d]+", spaced), *words(name)]
    found = [token for token in dict.fromkeys(tokens) if MODALITIES.fullmatch(token) or _MAPS.fullmatch(token)]
    return " ".join(found).upper()
