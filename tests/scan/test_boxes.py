import json

import numpy as np
import pytest

from monai_nanguard import scan_dataset
from tests.scan.samples import found, nifti

CORNERS = [[6, 5, 4, 11, 9, 7], [7, 6, 5, 12, 10, 8], [1, 1, 1, 3, 3, 3], [8, 4, 2, 11, 8, 6], [5, 5, 5, 9, 9, 7]]
SIZES = [[6, 5, 4, 2, 2, 2], [3, 3, 3, 4, 4, 4], [9, 7, 4, 3, 1, 5]]
WORLD = [[-50, -20, -300, 5, 5, 5]] * 8 + [[40, -20, -300, 5, 5, 5]]


def scan(folder, boxes, **extra):
    cases = [{"image": nifti(folder / f"{n}.nii"), "box": box, "label": [0], **extra} for n, box in enumerate(boxes)]
    (folder / "list.json").write_text(json.dumps({"training": cases}))
    return scan_dataset(folder / "list.json", workers=0)


@pytest.mark.parametrize(
    ("others", "box", "severity", "words"),
    [
        (SIZES, [2, 2, np.nan, 5, 6, 7], "error", "[2, 2, nan, 5, 6, 7] holds NaN"),
        (SIZES, [2, 2, None, 5, 6, 7], "error", "no number"),
        (SIZES, [2, 2, 2, 5, 6], "error", "has 5 numbers"),
        (SIZES, [2, 2, 2, 0, 6, 7], "error", "flat"),
        (WORLD, [-2, -2, -2, 5, -1, 7], "error", "inverted"),
        (CORNERS, [2, 2, 2, 2, 6, 7], "error", "is flat"),
        (CORNERS, [5, 6, 7, 2, 2, 2], "error", "is inverted"),
        (CORNERS[:2], [5, 6, 7, 2, 2, 2], "warning", "is inverted, if it is two corners"),
        (CORNERS[:1], [2, 2, 2, 2, 6, 7], "warning", "is flat, if"),
    ],
)
def test_a_bad_box_names_its_image(tmp_path, others, box, severity, words):
    result = scan(tmp_path, [[box], *([other] for other in others)])
    assert found(result) == [("0.nii", "box", severity)] and words in result.findings[0].message


@pytest.mark.parametrize(
    "boxes",
    [
        [CORNERS, [], [[]], CORNERS[0]],
        [SIZES],
        [WORLD],
        [[[-50, -20, -300, -45, -15, -295], [5, 5, 5, 9, 9, 9]]],
        [[[1, 5, -9, -2, 0, 3], [7, 9, -4, -1, 2, 6]]],
        [[[1, 2, 5, 6], [8, 8, 2, 1]]],
    ],
    ids=["corners", "sizes", "sizes in the world", "corners in the world", "xxyyzz", "2D"],
)
def test_sound_boxes_of_any_mode(tmp_path, boxes):
    assert scan(tmp_path, boxes).findings == ()


def test_a_declared_mode_leaves_no_doubt(tmp_path):
    assert found(scan(tmp_path, [SIZES], box_mode="xyzxyz")) == [("0.nii", "box", "error")]
    assert found(scan(tmp_path, [CORNERS + SIZES[:1]], box_mode="cccwhd")) == []


@pytest.mark.parametrize(
    "table",
    [
        "image,x_min,y_min,x_max,y_max\n0.nii,1,1,5,5\n0.nii,6,1,5,5\n1.nii,,,,\n2.nii,1,1,2,2",
        "image;X;Y;Width;Height\n0.nii;1;1;5;5\n0.nii;6;1;0,0;5\n1.nii;NaN;NaN;NaN;NaN\n2.nii;9;9;2,5;2",
        "image;xmin;ymin;xmax;ymax\n0.nii;1 200,5;1;900;5\n1.nii;900;1;1.200,5;5\n2.nii;900;1;1,200;5",
        'image,bbox\n0.nii,"[[1, 1, 5, 5], [1, nan, 5, 5]]"\n1.nii,[]\n2.nii,"[1, 1, 2, 2]"',
    ],
)
def test_tables_of_boxes(tmp_path, table):
    for number in range(3):
        nifti(tmp_path / f"{number}.nii")
    (tmp_path / "list.csv").write_text(table)
    result = scan_dataset(tmp_path / "list.csv", workers=0)
    assert found(result) == [("0.nii", "box", "error")] and result.cases == 3


def test_boxes_in_arrays(tmp_path):
    items = [{"image": nifti(tmp_path / "a.nii"), "boxes": np.float32([[1, 1, 0, 5], [1, 1, 5, 0], [1, 1, 4, 4]])}]
    (finding,) = scan_dataset(items, workers=0).errors
    assert (finding.kind, finding.key) == ("box", "boxes") and "2 of its boxes are bad" in finding.message


def test_full_width_digits_are_numbers(tmp_path):
    nifti(tmp_path / "a.nii")
    (tmp_path / "list.csv").write_text("image,xmin,ymin,xmax,ymax\na.nii,\uff11\uff0e\uff15,1,4,4\n", encoding="utf-8")
    assert scan_dataset(tmp_path / "list.csv", workers=0).findings == ()
