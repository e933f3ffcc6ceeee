import json
from pathlib import Path

import numpy as np
import pytest

from monai_nanguard import NanGuardError, scan_dataset
from tests.scan.samples import SHAPE, found, mask, nifti, noise, spoiled


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("imagesTr/liver_1.nii.gz", "labelsTr/liver_1.nii.gz"),
        ("imagesTr/seg_1_0000.nii.gz", "labelsTr/seg_1.nii.gz"),
        ("IMAGESTR/a.nii", "LABELSTR/a.nii"),
        ("train/images/a.nii", "train/masks/a.nii.gz"),
        ("train_images/x/a.nii", "train_labels/x/a.nii"),
        ("img0.nii", "seg0.nii"),
        ("volume-3.nii", "segmentation-3.nii"),
        ("case_7/imaging.nii.gz", "case_7/segmentation.nii.gz"),
        ("p1/p1_t1ce.nii", "p1/p1_seg.nii"),
        ("lung_segmentation/frame01.nii", "lung_segmentation/frame01_gt.nii"),
        ("données é/sub-1_T1w.nii", "données é/sub-1_dseg.nii"),
    ],
)
def test_usual_names_give_roles_and_pairs(tmp_path, image, label):
    image = nifti(tmp_path / image, np.zeros(SHAPE, np.int16))
    label = nifti(tmp_path / label, np.zeros((12, 10, 7), np.uint8))
    result = scan_dataset(tmp_path, workers=0)
    expected = [(label, "mismatch", "error"), (image, "blank", "error"), (label, "blank", "note")]
    assert [(finding.file, finding.kind, finding.severity) for finding in result.findings] == expected


def test_a_guessed_pair_needs_one_fitting_image_but_nnunet_channels_must_all_fit(tmp_path):
    for name in ("p1_t2.nii", "p1_seg.nii", "imagesTr/b_0000.nii", "labelsTr/b.nii", "imagesTs/c.nii"):
        nifti(tmp_path / name)
    for name in ("p1_adc.nii", "p1_t2_roi.nii", "imagesTr/b_0001.nii", "labelsTr/c.nii"):
        nifti(tmp_path / name, noise((6, 5, 8)))
    assert found(scan_dataset(tmp_path, workers=0)) == [("b.nii", "mismatch", "error")]


def test_images_and_labels_named_apart_are_paired(tmp_path):
    nifti(tmp_path / "images/a.nii")
    nifti(tmp_path / "labels/a.nii", mask((3, 3, 3)))
    result = scan_dataset([tmp_path / "images", tmp_path / "labels", tmp_path / "images/*.nii"], workers=0)
    assert found(result) == [("a.nii", "mismatch", "error")] and (result.cases, result.files) == (1, 2)


def test_clutter_and_loops_change_nothing_and_nothing_is_written(tmp_path):
    data = tmp_path / "data"
    nifti(data / "deep/er/a.nii.gz", spoiled())
    clean = scan_dataset(data)
    nifti(tmp_path / "outside.nii", spoiled())
    for name in ("._a.nii.gz", ".DS_Store", "notes.txt", "Thumbs.db", "__MACOSX/b.nii", ".git/c.nii", "dataset.json"):
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).write_text("clutter")
    for name, target in (("loop", "."), ("up", ".."), ("alias", "deep"), ("self", "self"), ("deep/back", "..")):
        (data / name).symlink_to(target)
    before = sorted(data.iterdir())
    assert scan_dataset(data) == clean and len(clean.findings) == 1
    assert sorted(data.iterdir()) == before


def test_a_linked_folder_is_followed(tmp_path):
    nifti(tmp_path / "store/a.nii", spoiled())
    (tmp_path / "data").mkdir()
    (tmp_path / "data/site").symlink_to(tmp_path / "store")
    assert scan_dataset(tmp_path / "data").findings[0].file == str(tmp_path / "data/site/a.nii")


@pytest.mark.parametrize("channel", ["", "_0000"])
def test_a_decathlon_list_shows_what_is_missing(tmp_path, channel):
    training = [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in "ab"]
    content = {"labels": {"0": "background"}, "training": training, "test": ["./imagesTs/c.nii.gz"]}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    for name in (f"imagesTr/a{channel}", f"imagesTr/b{channel}", "labelsTr/a"):
        nifti(tmp_path / f"{name}.nii.gz")
    nifti(tmp_path / "imagesTr/unlisted.nii.gz", spoiled())
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == [("unlisted.nii.gz", "nan", "error"), ("b.nii.gz", "unreadable", "error")]


@pytest.mark.parametrize("source", [".", "dataset.json"])
def test_nnunet_needs_every_channel_and_label(tmp_path, source):
    content = {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0}, "file_ending": ".nii.gz"}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    for name in ("imagesTr/a_0000", "imagesTr/a_0001", "imagesTr/b_0000", "labelsTr/b", "imagesTs/c_0000"):
        nifti(tmp_path / f"{name}.nii.gz")
    result = scan_dataset(tmp_path / source, workers=0)
    missing = [Path(finding.file).relative_to(tmp_path).as_posix() for finding in result.findings]
    assert missing == ["imagesTr/b_0001.nii.gz", "labelsTr/a.nii.gz"]


def test_no_images_is_an_error(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing here")
    for source, words in ((tmp_path, "no images"), (tmp_path / "gone", "not exist"), (tmp_path / "a.nii", "not exist")):
        with pytest.raises(NanGuardError, match=words):
            scan_dataset(source)


@pytest.mark.parametrize("channels", ["2", '"CT"'])
def test_channel_names_that_are_no_collection_count_as_one_channel(tmp_path, channels):
    nifti(tmp_path / "imagesTr/a_0000.nii")
    nifti(tmp_path / "labelsTr/a.nii")
    (tmp_path / "dataset.json").write_text(f'{{"file_ending": ".nii", "channel_names": {channels}}}')
    assert scan_dataset(tmp_path, workers=0).findings == ()


def test_nnunet_takes_no_channel_that_it_does_not_declare(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "file_ending": ".nii"}))
    for name in ("imagesTr/a_0000", "imagesTr/a_0001", "labelsTr/a", "imagesTr/b_0000", "labelsTr/b"):
        nifti(tmp_path / f"{name}.nii")
    result = scan_dataset(tmp_path, workers=0)
    assert found(result) == [("a_0001.nii", "mismatch", "error")] and result.cases == 2
