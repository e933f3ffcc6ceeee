"""Tells labels from images by their key, their column or the usual names, and finds the ones that belong together."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath

from monai_nanguard.scan.cases import Case, Member
from monai_nanguard.scan.formats import format_by_name, split_suffix
from monai_nanguard.scan.sources.bids import pair_bids
from monai_nanguard.tensors.keys import IMAGE_WORDS, INPUT_KEYS, LABEL_WORDS, is_target, words

_LABEL_FOLDERS = {"labels", "masks", "segs", "segmentations", "annotations", "gt", "groundtruth", "labelmaps"}
# `a_roi` is as often a crop of `a` as its mask, so the two are not paired.
_ROLE_WORDS = (LABEL_WORDS | IMAGE_WORDS) - {"roi", "rois"}
MODALITIES = re.compile(r"t1|t1c|t1ce|t1gd|t1n|t1w|t2|t2f|t2w|flair|adc|dwi|ct|pet|mr|mri")
_SPLITS = {"tr", "ts", "train", "training", "val", "valid", "validation", "test", "testing"}


def key_is_image(key: str) -> bool:
    """Whether a key or column is plainly one of the network's inputs."""
    plain = key.lower() in INPUT_KEYS or MODALITIES.fullmatch(key.lower())
    return not is_target(key) and bool(plain or IMAGE_WORDS.intersection(words(key)))


@lru_cache(maxsize=1024)
def _folder_role(name: str) -> tuple[bool | None, tuple[str, ...]]:
    """Whether a folder holds labels (`None` if its name does not say), and the rest of its name."""
    parts = words(re.sub(r"(?i)^(images|labels)(tr|ts|val)$", r"\1 \2", name).replace("ground_truth", "gt"))
    core = [word for word in parts if word not in _SPLITS]
    # A project folder such as `lung_segmentation` says nothing about its files, but `lung_masks` does.
    if core and (core[-1] in _LABEL_FOLDERS or (len(core) == 1 and core[0] in LABEL_WORDS)):
        return True, tuple(word for word in parts if word in _SPLITS)
    if core and core[-1] in IMAGE_WORDS:
        return False, tuple(word for word in parts if word in _SPLITS)
    return None, (name,)


def path_is_label(path: str, root: str | None = None) -> bool:
    """Whether a file is a label, by its name and its folders up to `root`, or else its own folder."""
    whole = PurePath(os.path.abspath(path))
    if whole.parent.name.lower() in ("imagestr", "imagests"):
        return False
    if not LABEL_WORDS.isdisjoint(words(split_suffix(path)[0])):
        return True
    depth = len(whole.parts) - len(PurePath(os.path.abspath(root)).parts) if root else 1
    roles = (_folder_role(folder.name)[0] for folder in whole.parents[: max(depth, 1)])
    return next((role for role in roles if role is not None), False)


def _identity(path: str) -> tuple[tuple[object, ...], tuple[str, ...]]:
    """What an image and its label share: their place and their name, less the words that tell them apart."""
    place = tuple(_folder_role(part)[1] for part in PurePath(os.path.abspath(path)).parent.parts)
    name = [word for word in words(split_suffix(path)[0]) if word not in _ROLE_WORDS]
    # A PNG beside a volume is a preview, and an array is often a resampled copy.
    family = kind if (kind := format_by_name(path)) in ("picture", "numpy") else "volume"
    return (family, *place), tuple(name)


def _without_channel(name: Sequence[str]) -> Iterable[tuple[tuple[str, ...], bool]]:
    """The name less a trailing channel, and whether that is nnU-Net's `_0000`, which promises one grid."""
    if len(name) > 1 and re.fullmatch(r"00\d\d", name[-1]):
        yield tuple(name[:-1]), True
    for count in range(1, min(len(name), 3) + 1):
        if MODALITIES.fullmatch("".join(name[-count:])):
            yield tuple(name[:-count]), False


def pair(members: Iterable[Member]) -> list[Case]:
    """Cases from files that came with no list. A file that matches no other is a case of its own."""
    labels: dict[object, list[Member]] = defaultdict(list)
    images = []
    cases, others = pair_bids(list(members))
    for member in others:
        if member.label:
            labels[_identity(member.path)].append(member)
        else:
            images.append(member)
    paired: dict[object, list[tuple[Member, bool]]] = defaultdict(list)
    for image in images:
        place, name = _identity(image.path)
        for stem, sure in ((name, False), *_without_channel(name)):
            if (place, stem) in labels:
                paired[place, stem].append((image, sure))
                break
        else:
            cases.append(Case((image,)))
    for identity, group in labels.items():
        found = paired.get(identity, [])
        cases.append(Case((*(image for image, _ in found), *group), loose=not all(sure for _, sure in found)))
    return sorted(cases, key=lambda case: case.members[0].path)
