"""Inputs that would hang the scan, or exhaust its stack or memory."""

import bz2
import gzip
import json
import os
import subprocess
import sys
import tracemalloc

import pytest

from monai_nanguard import NanGuardError, ScanResult, scan_dataset
from tests.scan.samples import found, nifti, spoiled


@pytest.mark.parametrize("depth", [150, 900, 5000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deeply_nested_json_is_refused(tmp_path, depth, opening, closing):
    (tmp_path / "list.json").write_text(opening * depth + "1" + closing * depth)
    with pytest.raises(NanGuardError, match="list.json is nested over 100 levels deep"):
        scan_dataset(tmp_path / "list.json")
    with pytest.raises(NanGuardError, match="no result"):
        ScanResult.load(tmp_path / "list.json")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", ["list.json", "list.csv", "list.txt", "63"])
def test_a_pipe_is_no_list(tmp_path, name):
    os.mkfifo(tmp_path / name)
    with pytest.raises(NanGuardError, match=f"{name} is a pipe"):
        scan_dataset(tmp_path / name)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.write_text("[" * 5000)])
def test_a_folder_is_scanned_without_such_a_description(tmp_path, caplog, make):
    nifti(tmp_path / "imagesTr/a.nii", spoiled())
    make(tmp_path / "dataset.json")
    assert found(scan_dataset(tmp_path, workers=0)) == [("a.nii", "nan", "error")] and "without it" in caplog.text


def test_folders_may_be_nested_200_deep(tmp_path):
    deepest = tmp_path.joinpath(*"a" * 200)
    nifti(deepest / "a.nii")
    assert scan_dataset(tmp_path, workers=0).files == 1
    (deepest / "a").mkdir()
    for source in (tmp_path, tmp_path / "**"):
        with pytest.raises(NanGuardError, match="nested over 200 deep"):
            scan_dataset(source)


@pytest.mark.parametrize("detached", [False, True])
@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("bzip2", bz2.compress)])
def test_nrrd_that_expands_beyond_its_header_is_not_held(tmp_path, encoding, compress, detached):
    header = f"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 4 4 4\nencoding: {encoding}\n".encode()
    content = compress(bytes(30_000_000), 1)
    (tmp_path / "voxels").write_bytes(content)
    (tmp_path / "a.nrrd").write_bytes(header + (b"data file: voxels\n" if detached else b"\n" + content))
    scan_dataset(tmp_path, workers=0)  # So that imports are not measured.
    tracemalloc.start()
    try:
        (finding,) = scan_dataset(tmp_path, workers=0).errors
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()
    assert "expands far beyond the 64 voxels" in finding.message


@pytest.mark.timeout(60)
def test_nrrd_whose_data_is_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "voxels")
    (tmp_path / "a.nhdr").write_text(
        "NRRD0004\ntype: uint8\ndimension: 1\nsizes: 4\nencoding: raw\ndata file: voxels\n"
    )
    assert "not a regular file" in scan_dataset(tmp_path, workers=0).errors[0].message


def test_names_in_a_list_are_found_in_an_ascii_locale(tmp_path):
    nifti(tmp_path / os.fsdecode("患者 é.nii".encode()), spoiled())
    (tmp_path / "list.json").write_text(json.dumps(["患者 é.nii", "ü.nii"]))
    (tmp_path / "list.csv").write_text("image\n患者 é.nii\nü.nii", encoding="utf-8")
    code = "import sys, monai_nanguard as n; print(sys.getfilesystemencoding(), "
    code += "*(f.message[:10] for name in ('list.json', 'list.csv') for f in n.scan_dataset(name).findings))"
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    out = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | locale, text=True)
    assert out == "ascii" + " 6 of 960 v The file i" * 2 + "\n"
