"""Which keys of a sample hold inputs and which hold targets, by the whole words of their names."""

from __future__ import annotations

import re
from functools import lru_cache

INPUT_KEYS = ("image", "img", "input")
IMAGE_WORDS = {"image", "images", "img", "imgs", "im", "imaging", "volume", "volumes", "vol", "scan", "scans"}
LABEL_WORDS = {
    *("label", "labels", "lbl", "labelmap", "labelmaps", "mask", "masks", "msk", "brainmask", "roi", "rois"),
    *("seg", "segs", "segm", "segmentation", "segmentations", "dseg", "probseg", "aseg"),
    *("gt", "truth", "groundtruth", "annotation", "annotations"),
}
_OTHER_TARGETS = {"target", "targets", "box", "boxes", "bbox", "bboxes"}


def words(text: str) -> list[str]:
    """The lower-case words and numbers of a name: `labelsTr` has two, and so has `seg01`."""
    # The range is that of bytes which the locale cannot decode. They are letters as a rule.
    return re.findall(r"(?:[^\W\d_]|[\udc80-\udcff])+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


@lru_cache(maxsize=1024)
def is_target(key: str) -> bool:
    """`labels`, `gt`, `lesion_mask` and `target_dose` are targets. `masked_image` and `target_image` are none."""
    found = set(words(key))
    return bool(found & LABEL_WORDS or (found & _OTHER_TARGETS and not found & IMAGE_WORDS)) or key.lower() == "y"
