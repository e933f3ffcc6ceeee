import gzip
import json
import os
import pickle
from pathlib import Path

import pytest

from monai_nanguard import NanGuardError, ScanResult, scan_dataset
from monai_nanguard.report.scan import write_scan_page
from tests.scan.samples import nifti, spoiled


def test_a_saved_result_is_strict_json_and_opens_whole(tmp_path):
    nifti(tmp_path / os.fsdecode(b"data/caf\xe9.nii"), spoiled())
    result = scan_dataset(tmp_path / "data")
    path = result.save(tmp_path / "new/scan.json")
    stored = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert stored["format"] == 1 and {"file", "kind", "severity", "message"} <= set(stored["findings"][0])
    assert ScanResult.load(path) == result == pickle.loads(pickle.dumps(result))
    assert os.path.exists(ScanResult.load(path).findings[0].file)


def test_format_1_stays_readable(tmp_path):
    finding = {"file": "a.nii", "kind": "nan", "severity": "error", "message": "6 voxels are NaN.", "added": 1}
    content = {"format": 1, "files": 2, "cases": 3, "scanned": 1, "draws": 0, "findings": [finding]}
    (tmp_path / "scan.json").write_text(json.dumps(content))
    result = ScanResult.load(tmp_path / "scan.json")
    assert str(result) == "Interrupted after 1 of 3 cases. 1 error so far."
    assert str(result.errors[0]) == "error: a.nii: 6 voxels are NaN."


def test_what_the_first_release_stored_opens_whole(tmp_path):
    folder = Path(__file__).with_name("format_1")
    result = ScanResult.load(folder / "scan.json")
    assert result.to_dict() == json.loads((folder / "scan.json").read_bytes())
    assert str(result) == "2 errors, 1 warning, 1 note in 2 cases (3 files)."
    pickled = pickle.loads(gzip.decompress((folder / "result.pickle.gz").read_bytes()))
    assert pickled == result and pickled.slices[result.findings[0]][0].marks.any()
    assert "<img" in write_scan_page(pickled, tmp_path / "scan.html").read_text(encoding="utf-8")


def test_pickled_groups_open_under_their_stored_name():
    stored = b"cmonai_nanguard.scan.summaries\nGroup\n(Vimage\nI00\n(ttR."
    assert pickle.loads(stored).name == "image"


@pytest.mark.parametrize(
    ("content", "words"),
    [('{"format": 2, "findings": []}', "upgrade"), ('{"format": 1, "find', "cut"), ("[]", "no res")],
)
def test_other_files_are_refused(tmp_path, content, words):
    (tmp_path / "scan.json").write_text(content)
    with pytest.raises(NanGuardError, match=words):
        ScanResult.load(tmp_path / "scan.json")


def test_an_interrupted_scan_is_not_ok():
    assert ScanResult((), files=2, cases=2, scanned=2).ok
    assert not ScanResult((), files=1, cases=2, scanned=1).ok
