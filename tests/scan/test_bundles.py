import json
import sys

import pytest
import yaml

from monai_nanguard import NanGuardError
from monai_nanguard.scan.api import scan_bundle
from tests.scan.samples import found, nifti, spoiled

SCRIPT = "def root(image):\n    print('called')\n    return image.sqrt()\n"
COMMON = {
    "imports": ["$import glob", "$from scripts.steps import root"],
    "bundle_root": ".",
    "dataset_dir": "$@bundle_root + '/data'",
    "files": "$[{'image': path} for path in sorted(glob.glob(@dataset_dir + '/*.nii'))]",
    "load": [{"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True}],
    "more": [{"_target_": "Lambdad", "keys": "image", "func": "$root"}],
    "steps": {"_target_": "Compose", "transforms": "$@load + @more"},
    "network": "$open(@bundle_root + '/network was built', 'w')",
    "initialize": ["$open(@bundle_root + '/initialized', 'w')"],
}
DATASET = {"_target_": "CacheDataset", "data": "@files", "transform": "@steps"}
PERSISTENT = {**DATASET, "_target_": "PersistentDataset", "cache_dir": "$@bundle_root + '/cache'"}


def trainer(loader):
    return {"_target_": "SupervisedTrainer", "network": "@network", "train_data_loader": loader}


LAYOUTS = {
    "train section": {
        "train": {
            "dataset": DATASET,
            "dataloader": {"_target_": "DataLoader", "dataset": "@#dataset"},
            "trainer": trainer("@train#dataloader"),
        }
    },
    "top level, own names": {
        "dataset": {**DATASET, "data": []},
        "real": PERSISTENT,
        "batches": {"_target_": "DataLoader", "dataset": "@real"},
        "trainer": trainer("@batches"),
    },
    "inline": {"trainer": trainer({"_target_": "DataLoader", "dataset": {**PERSISTENT, "_target_": "LMDBDataset"}})},
    "expression": {"train_ds": "$monai.data.CacheDataset(@files, @steps)"},
    "smart cache": {"train_dataset": {**DATASET, "_target_": "SmartCacheDataset", "cache_num": 2, "replace_rate": 0.5}},
}


@pytest.fixture
def bundle(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/__init__.py").touch()
    (tmp_path / "scripts/steps.py").write_text(SCRIPT)
    (tmp_path / "configs/train.json").write_text(json.dumps({**COMMON, **LAYOUTS["train section"]}))
    nifti(tmp_path / "data/good.nii")
    nifti(tmp_path / "data/nan.nii", spoiled())
    nifti(tmp_path / "data/negative.nii", spoiled(-1))
    yield tmp_path
    for name in ("scripts", "scripts.steps"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_are_scanned_without_caching_building_or_writing(bundle, layout, capsys):
    (bundle / "configs/train.json").write_text(json.dumps({**COMMON, **layout}))
    before, path = sorted(bundle.rglob("*")), list(sys.path)
    result = scan_bundle([str(bundle)], {}, draws=1, workers=0)
    assert found(result) == [("nan.nii", "nan", "error"), ("negative.nii", "nan", "error")]
    assert [finding.transform for finding in result.findings] == [None, "Lambdad"]
    out, err = capsys.readouterr()
    assert (out, err.count("called")) == ("", 3)
    assert sorted(bundle.rglob("*")) == before and sys.path == path


def test_later_files_and_overrides_win(bundle):
    (bundle / "configs/plain.yaml").write_text(yaml.safe_dump({"more": []}))
    nifti(bundle / "other/fine.nii", spoiled(-1))
    configs = [f"{bundle}/configs/train.json,{bundle}/configs/plain.yaml"]
    assert found(scan_bundle(configs, {})) == [("nan.nii", "nan", "error")]
    result = scan_bundle(configs, {"dataset_dir": str(bundle / "other")})
    assert result.ok and result.cases == 1


def test_other_paths_are_scanned_as_files_and_none_twice(bundle):
    nifti(bundle / "data/held_out/inf.nii", spoiled(float("inf")))
    result = scan_bundle([str(bundle)], {}, paths=[str(bundle / "data")])
    assert [name for name, _, _ in found(result)] == ["nan.nii", "negative.nii", "inf.nii"] and result.cases == 4


@pytest.mark.parametrize(
    ("overrides", "options", "words"),
    [
        ({"dataset_dir": "/nowhere"}, {}, "no images. Its dataset_dir is '/nowhere'.*--set"),
        ({"files": [{"image": "gone.nii"}]}, {}, "None of the bundle's files exists; the first is gone.nii"),
        ({"datset_dir": "data"}, {}, "no 'datset_dir' to set.*dataset_dir"),
        ({"a#b#c": 1}, {}, "Cannot set 'a#b#c'"),
        ({"files": "$open('list.json')"}, {}, "Cannot build.*FileNotFoundError.*list.json"),
        ({"train": {}}, {}, "Tried .*train#dataset.*--dataset"),
        ({}, {"dataset_id": "validate#dataset"}, "Tried 'validate#dataset'"),
    ],
)
def test_a_bundle_that_cannot_be_scanned_says_why(bundle, overrides, options, words):
    with pytest.raises(NanGuardError, match=words):
        scan_bundle([str(bundle)], overrides, **options)


def test_a_missing_or_broken_config(bundle):
    (bundle / "broken.json").write_text("{")
    for name, words in (("broken.json", "Cannot read the config"), ("gone.json", "does not exist")):
        with pytest.raises(NanGuardError, match=words):
            scan_bundle([str(bundle / name)], {})
