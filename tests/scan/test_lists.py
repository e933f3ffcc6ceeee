import json
import unicodedata

import numpy as np
import pytest

from monai_nanguard import NanGuardError, scan_dataset
from tests.scan.samples import SHAPE, found, nifti, spoiled

CLEAN = "image,label\nscans/é 1.nii,drawn/1.nii\nscans/2.nii,drawn/2.nii\n"
EXPECTED = [("é 1.nii", "nan", "error"), ("2.nii", "unreadable", "error"), ("1.nii", "blank", "note")]
ENTRIES = [{"image": "scans/é 1.nii", "label": "drawn/1.nii"}, {"image": "scans/2.nii", "label": "drawn/2.nii"}]


@pytest.fixture
def data(tmp_path):
    nifti(tmp_path / "data/scans/é 1.nii", spoiled())
    nifti(tmp_path / "data/drawn/1.nii", np.zeros(SHAPE, np.uint8))
    nifti(tmp_path / "data/scans/2.nii")
    return tmp_path / "data"


TABLES = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no byte-order mark": CLEAN.encode("utf-16-le"),
    "padded end": CLEAN.encode() + b"\x1a" + bytes(64),
    "an accent only after a megabyte": ("# note" * 20 + "\n").encode() * 9000 + CLEAN.encode(),
    "Windows code page": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN).encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "title": ("Image list, final\n\n" + CLEAN).encode(),
    "empty rows": CLEAN.replace("\n", "\n,\n\n").encode(),
    "footer and comment": (CLEAN + "# scans/old.nii,drawn/old.nii\nTotal,2\n").encode(),
    "repeated header": (CLEAN + CLEAN).encode(),
    "header words": CLEAN.replace("image,label", "Image Path , MASK_FILE").encode(),
    "backslashes": CLEAN.replace("/", "\\").encode(),
    "quotes and spaces": ('"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1]).encode(),
    "other columns": (
        "id,image_name,class," + CLEAN.replace("\ns", "\n7,exported.nii,N/A,s").replace("label\n", "label,\n")
    ).encode(),
}


@pytest.mark.parametrize("content", TABLES.values(), ids=TABLES)
def test_tables_as_people_save_them(data, content):
    (data / "list.CSV").write_bytes(content)
    result = scan_dataset(data / "list.CSV", workers=0)
    assert found(result) == EXPECTED and (result.cases, result.files) == (2, 4)


@pytest.mark.parametrize(
    "content",
    [
        ENTRIES,
        {"name": "a study", "labels": {"0": "background"}, "training": ENTRIES[:1], "validation": ENTRIES[1:]},
        {"train": {key: [entry[key] for entry in ENTRIES] for key in ("image", "label")}},
        {"fold0": {"train": ENTRIES}, "fold1": {"val": ENTRIES}},
        {"training": [{**entry, "image": [entry["image"]], "fold": 0, "box": [[1, 2]]} for entry in ENTRIES]},
        {"dataset": {str(n): {"images": [row["image"]], "label": row["label"]} for n, row in enumerate(ENTRIES)}},
    ],
)
def test_datalists_of_any_nesting(data, content):
    (data / "list.json").write_text(json.dumps(content), encoding="utf-8-sig")
    result = scan_dataset(data / "list.json", workers=0)
    assert found(result) == EXPECTED and result.cases == 2


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("gbk", ["肝脏肿瘤患者", "北京医院"]),
        ("shift_jis", ["肝臓の画像", "山田さん"]),
        ("cp1251", ["пациент", "Иванов"]),
        *(("cp1252", [name]) for name in ("François", "Muñoz", "Søren", "Zoë")),
    ],
)
def test_names_in_a_windows_code_page_are_found(tmp_path, encoding, names):
    for name in names:
        nifti(tmp_path / f"{name}.nii")
    (tmp_path / "list.csv").write_text("image\n" + "".join(f"{name}.nii\n" for name in names), encoding=encoding)
    result = scan_dataset(tmp_path / "list.csv", workers=0)
    assert result.findings == () and result.files == len(names)


def test_a_label_that_is_a_class_is_no_file(data):
    (data / "list.csv").write_text("image,label\nscans/2.nii,scans\nscans/2.nii,1\nscans/2.nii,N/A\n")
    result = scan_dataset(data / "list.csv", workers=0)
    assert result.findings == () and result.files == 1


def test_a_row_with_no_image_is_mentioned(data, caplog):
    (data / "list.csv").write_text("image,label\nscans/2.nii,\n,drawn/1.nii\n")
    assert scan_dataset(data / "list.csv", workers=0).ok
    assert "names no image for" in caplog.text and "1.nii" in caplog.text


def test_a_list_without_a_header_takes_roles_from_names(data):
    nifti(data / "2_mask.nii", np.zeros((3, 3, 3), np.uint8))
    for text in ("scans/2.nii,2_mask.nii", "scans/2.nii 2_mask.nii"):
        (data / "list.txt").write_text(text)
        assert [kind for _, kind, _ in found(scan_dataset(data / "list.txt", workers=0))] == ["mismatch", "blank"]


def test_relative_paths_start_at_the_list_or_here_or_the_data_root(data, tmp_path, monkeypatch):
    (tmp_path / "list.csv").write_text(CLEAN)
    with pytest.raises(NanGuardError, match="None of the files.*--data-root"):
        scan_dataset(tmp_path / "list.csv")
    assert found(scan_dataset(tmp_path / "list.csv", data_root=data)) == EXPECTED
    assert found(scan_dataset(ENTRIES, data_root=data)) == EXPECTED
    monkeypatch.chdir(data)
    assert found(scan_dataset(tmp_path / "list.csv")) == found(scan_dataset(ENTRIES)) == EXPECTED


def test_a_wrong_letter_case_is_pointed_out(data):
    result = scan_dataset([data / "scans/2.nii", data / "scans/2.NII"], workers=0)
    assert "2.nii differs only in letter case" in result.findings[0].message


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("list.json", '[{"image": "scans/2.nii"},]', "not valid JSON.*line 1"),
        ("list.json", r'["scans\2.nii"]', "backslash is written twice"),
        ("list.csv", 'image\n"scans/2.nii\nscans/3.nii\n', "unclosed quote"),
        ("list.csv", "PK\x03\x04", "workbook"),
        ("list.csv", "image\x01\x02\x03", "is no text"),
        ("list.xlsx", "PK\x03\x04", "Save its sheet as CSV"),
        ("list.csv", "image,label\n", "no images"),
        ("list.csv", "", "no images"),
    ],
)
def test_a_list_that_cannot_be_understood_says_why(data, name, content, words):
    (data / name).write_text(content)
    with pytest.raises(NanGuardError, match=words):
        scan_dataset(data / name)


@pytest.mark.parametrize("name", ["scans/._2.nii", "p7"])
def test_no_name_in_a_column_of_files_is_passed_over(data, name):
    (data / "scans/._2.nii").write_bytes(b"\0\5\26\7" + bytes(400))
    nifti(data / "drawn/2.nii", np.ones(SHAPE, np.uint8))
    rows = [{"image": image, "label": "drawn/2.nii"} for image in ("scans/2.nii", "scans/2.nii", name)]
    (data / "list.json").write_text(json.dumps(rows))
    for source in (data / "list.json", rows):
        (error,) = scan_dataset(source, data_root=data, workers=0).errors
        assert (error.file, error.kind) == (str(data / name), "unreadable")
