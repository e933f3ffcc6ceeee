import re

import numpy as np

from monai_nanguard import ScanResult, scan_dataset
from monai_nanguard.report import scan_overview
from monai_nanguard.report.pictures import COLOURS
from monai_nanguard.report.scan import print_scan, write_scan_page
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.slices import INF, NAN
from tests.report.browser import Page, count, open_in_chromium
from tests.scan.samples import mask, nifti, noise, spoiled

ODD_NAME = "<img src=x>[bold]:smile:\x1b[2J.nii"


def test_the_page_shows_the_bad_voxels_in_a_browser(tmp_path):
    nifti(tmp_path / ODD_NAME, spoiled())
    nifti(tmp_path / "b.nii", spoiled(np.inf))
    path = write_scan_page(scan_dataset(tmp_path), tmp_path / "scan.html")
    page, screenshot = open_in_chromium(path)
    assert page.text.index("2 errors in 2 cases") < page.text.index("FillNonFinited") < page.text.index("<img src=x>")
    assert len(page.pictures) == 6 and all(address.startswith(("data:", "#")) for address in page.addresses)
    assert min(count(screenshot, COLOURS[NAN]), count(screenshot, COLOURS[INF])) > 5000
    assert path.stat().st_mode & 0o077 == 0


def test_the_page_shows_each_case_against_the_dataset(tmp_path, monkeypatch):
    for number in range(8):
        affine = np.diag([0.8, 0.8, 3, 1]) * ([1000, 1000, 1000, 1] if number == 2 else 1)
        nifti(tmp_path / f"images/{number}.nii", mask() * np.float32({4: 5000, 6: 30}.get(number, 10)), affine)
        nifti(tmp_path / f"labels/{number}.nii", mask() * np.uint8(7 if number == 5 else 1), affine)
    result = scan_dataset(tmp_path, workers=0)
    path = write_scan_page(result, tmp_path / "scan.html")
    page, screenshot = open_in_chromium(path, "1100,1400")
    table = page.text[page.text.index("Median range") :]
    assert "image (8) 0 to 10 0.8 x 0.8 x 3 label (8) 0.8 x 0.8 x 3 0 in 8 1 in 7 7 in 1" in table
    assert re.findall(r"(\d)\.nii", table) == list("24560137")
    assert "2.nii warning 0 to 10 800 x 800 x 3,000 0 1 4.nii warning 0 to 5,000 0.8 x 0.8 x 3 0 1" in table
    assert path.read_text(encoding="utf-8").count('class="far"') == 2 and count(screenshot, (224, 134, 0)) > 300
    monkeypatch.setattr(scan_overview, "MOST_CASES", 3)
    assert "Not shown: 5 more cases" in write_scan_page(result, path).read_text(encoding="utf-8")


def test_the_table_takes_volumes_with_nothing_to_measure(tmp_path):
    nifti(tmp_path / "nan.nii", noise() * np.nan, np.diag([1, 1, 0, 1]))
    nifti(tmp_path / "zero.nii", noise() * 0)
    nifti(tmp_path / "alone_mask.nii", noise((20, 20, 20)))
    np.save(tmp_path / "huge.npy", (noise() - 1.5) * 3e38)
    page = Page(write_scan_page(scan_dataset(tmp_path), tmp_path / "scan.html").read_text(encoding="utf-8"))
    assert "zero.nii error 0 to 0" in page.text and "alone_mask.nii 1 x 1 x 1 fractions" in page.text


def test_a_clean_page(tmp_path):
    page = Page(write_scan_page(ScanResult((), 3, 3, 3), tmp_path / "scan.html").read_text(encoding="utf-8"))
    assert "No errors in 3 cases." in page.text and "table" not in page.tags


def test_in_a_pipe_a_finding_is_one_line_of_plain_text(capsys):
    file = "a long folder/" * 20 + ODD_NAME
    print_scan(ScanResult((Finding(file, "nan", "error", "Six voxels are NaN.", "Fill them."),), 1, 1, 1))
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split(maxsplit=2)[:2] == ["error", "nan"] and file.replace("\x1b", "\\x1b") in lines[1]
    assert lines[-3:] == ["  nan (1 error): Fill them.", "", "1 error in 1 case."]


def test_a_flood_of_one_kind_does_not_hide_the_next(capsys):
    flood = [Finding(f"{number}.nii", "unreadable", "error", "Missing.") for number in range(700)]
    print_scan(ScanResult((*flood, Finding("air.nii", "blank", "error", "Blank.")), 701, 701, 701))
    out = capsys.readouterr().out
    assert "air.nii" in out and "650 more unreadable errors" in out and out.count("\n") < 70
