import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset, ImageDataset, PersistentDataset

from monai_nanguard import (
    CheckVolumed,
    FillNonFinite,
    FillNonFinited,
    GuardedDataset,
    NanGuardError,
    scan_dataset,
    trace_transforms,
)
from tests.scan.samples import SHAPE, found, mask, nifti, noise, spoiled

KEYS = ("image", "label")


def loading(*steps, **options):
    return T.Compose([T.LoadImaged(KEYS, ensure_channel_first=True), *steps], **options)


def case(folder, name, image=None, label=None):
    label = nifti(folder / f"labelsTr/{name}.nii", mask() if label is None else label)
    return {"image": nifti(folder / f"imagesTr/{name}.nii", image), "label": label}


def scan(items, *steps, **options):
    return scan_dataset(items, transform=loading(*steps), workers=0, **options)


def crops(size=4):
    return T.RandSpatialCropSamplesd(KEYS, size, num_samples=5, random_size=False)


def test_a_healthy_pipeline_has_no_findings_though_label_crops_are_blank(tmp_path):
    label = np.zeros(SHAPE, np.uint8)
    label[0, 0, 0] = 1
    result = scan([case(tmp_path, "a", noise() * 1e6, label)], T.NormalizeIntensityd("image"), crops())
    assert result.findings == () and result.draws == 4


def test_a_nan_in_the_file_is_one_finding_that_names_what_spread_it(tmp_path):
    result = scan([case(tmp_path, "a", spoiled()), case(tmp_path, "b")], T.NormalizeIntensityd("image"), crops())
    (finding,) = result.findings
    assert finding.file.endswith("imagesTr/a.nii") and finding.transform is None and finding in result.slices
    assert "6 of 960 voxels are NaN" in finding.message and "NormalizeIntensityd (position 1) spread" in finding.message


def test_the_transform_that_makes_inf_is_named(tmp_path):
    items = [case(tmp_path, "a", spoiled(0)), case(tmp_path, "b")]
    result = scan(items, T.RandFlipd(KEYS), T.Lambdad("image", torch.log))
    (finding,) = result.findings
    assert (finding.file, finding.kind, finding.transform) == (items[0]["image"], "inf", "Lambdad")
    assert "made 6 Inf" in finding.message and finding in result.slices


def test_a_rare_fault_needs_several_draws(tmp_path):
    spoil = T.RandLambdad("image", lambda image: image * np.nan, prob=0.2)
    (finding,) = scan([case(tmp_path, "a")], spoil, draws=40).findings
    assert finding.transform == "RandLambdad" and "of 40 samples" in finding.message


def test_a_nan_that_is_filled_in_time_is_a_note(tmp_path):
    items = [case(tmp_path, "a", spoiled())]
    assert found(scan(items, FillNonFinited("image"), T.ScaleIntensityd("image"))) == [("a.nii", "nan", "note")]
    assert found(scan(items, T.ScaleIntensityd("image"), FillNonFinited("image"))) == [("a.nii", "nan", "error")]


def test_the_share_of_blank_crops_is_a_note_whichever_worker_drew_them(tmp_path):
    image = noise((40, 10, 8))
    image[:22] = 0
    items = [case(tmp_path, "a", image, mask((40, 10, 8))), case(tmp_path, "b")]
    result = scan(items, crops(), draws=20)
    (finding,) = result.findings
    assert (finding.kind, finding.severity, finding.transform) == ("blank", "note", "RandSpatialCropSamplesd")
    assert finding.share == pytest.approx(19 / 37, abs=0.15) and "of 100 crops" in finding.message
    assert scan_dataset(items, transform=loading(crops()), draws=20, workers=2) == result


def test_a_window_that_blanks_the_volume_is_an_error_but_not_if_it_blanks_a_crop(tmp_path):
    window = T.ScaleIntensityRanged("image", 100, 200, 0, 1, clip=True)
    items = [case(tmp_path, "a")]
    (finding,) = scan(items, T.RandFlipd(KEYS), window).findings
    assert (finding.kind, finding.severity, finding.transform) == ("blank", "error", "ScaleIntensityRanged")
    assert found(scan(items, crops(), window)) == [("a.nii", "blank", "note")]


def test_cropping_to_an_empty_label_is_named(tmp_path):
    result = scan([case(tmp_path, "a", label=mask() * 0)], T.CropForegroundd(KEYS, "label"), crops())
    assert [(finding.kind, finding.transform) for finding in result.errors] == [("empty", "CropForegroundd")]


def test_a_transform_that_raises_is_named_unless_the_file_explains_it(tmp_path):
    items = [case(tmp_path, "small"), case(tmp_path, "nan", spoiled()), case(tmp_path, "cut")]
    (tmp_path / "imagesTr/cut.nii").write_text("text")
    result = scan(items, CheckVolumed(KEYS), T.RandCropByPosNegLabeld(KEYS, "label", (64, 64, 64)))
    assert [(name, kind) for name, kind, _ in found(result)] == [
        ("nan.nii", "nan"),
        ("cut.nii", "unreadable"),
        ("small.nii", "unreadable"),
    ]
    assert result.findings[2].message.startswith("RandCropByPosNegLabeld (position 2) raises ValueError")


def test_a_library_that_a_transform_lacks_blames_no_file(tmp_path):
    needy = loading(T.Lambdad("image", lambda image: __import__("no_such_library")))
    with pytest.raises(NanGuardError, match="not installed.*no_such_library"):
        scan_dataset([case(tmp_path, "a")], transform=needy)


def test_the_range_that_counts_is_the_one_after_preprocessing(tmp_path):
    result = scan([case(tmp_path, "a")], T.ShiftIntensityd("image", 1e5))
    assert found(result) == [("a.nii", "half_range", "warning")]


def test_a_mismatch_that_the_pipeline_resamples_away_is_a_note(tmp_path):
    items = [case(tmp_path, "a", label=mask((6, 5, 8)))]
    assert found(scan(items, T.ResampleToMatchd("label", "image", mode="nearest"))) == [("a.nii", "mismatch", "note")]
    assert found(scan(items, T.Spacingd(KEYS, (1, 1, 1)))) == [("a.nii", "mismatch", "error")]


def test_files_that_the_pipeline_never_loads_do_not_matter(tmp_path):
    assert scan([{**case(tmp_path, "a"), "raw": "gone.nii", "old": nifti(tmp_path / "old.nii", spoiled())}]).ok


def test_a_transform_that_loads_nothing_hides_nothing(tmp_path):
    items = [case(tmp_path, "a", spoiled()), {"image": "gone.nii"}]
    assert [kind for _, kind, _ in found(scan_dataset(items, transform=lambda item: item))] == ["nan", "unreadable"]


@pytest.mark.parametrize(
    "wrap",
    [
        Dataset,
        lambda items, compose: Dataset(items, trace_transforms(compose)),
        lambda items, compose: CacheDataset(items, compose, progress=False),
        lambda items, compose: PersistentDataset(items, compose, cache_dir="cache"),
        lambda items, compose: Dataset(Dataset(items, compose), T.RandFlipd(KEYS)),
        lambda items, compose: DataLoader(GuardedDataset(Dataset(items, compose))),
        lambda items, compose: torch.utils.data.Subset(Dataset([{}, *items], compose), [1, 2]),
    ],
)
def test_datasets_are_scanned_past_their_caches(tmp_path, monkeypatch, wrap):
    monkeypatch.chdir(tmp_path)
    items = [case(tmp_path, "a"), case(tmp_path, "b", spoiled(-1))]
    (finding,) = scan_dataset(wrap(items, loading(T.Lambdad("image", torch.sqrt), crops(12)))).findings
    assert (finding.file, finding.kind, finding.transform) == (items[1]["image"], "nan", "Lambdad")
    assert not list(tmp_path.glob("cache/*"))


def test_a_dataset_that_loads_in_its_own_way_is_checked_by_its_output(tmp_path):
    images = [nifti(tmp_path / "a.nii"), nifti(tmp_path / "b.nii", spoiled())]
    labels = [nifti(tmp_path / "none.nii", mask() * 0)] * 2
    assert found(scan_dataset(ImageDataset(images, labels))) == [("b.nii", "nan", "error")]
    tensors = torch.utils.data.TensorDataset(torch.tensor(np.stack([noise(), spoiled()])), torch.zeros(2, *SHAPE))
    assert found(scan_dataset(tensors)) == [("item 1", "nan", "error")]


def test_arrays_in_memory():
    items = [{"image": noise(), "label": mask() * 0}, {"image": noise() * 0}, {"image": spoiled(np.inf)}]
    assert found(scan_dataset(items)) == [("item 2", "inf", "error"), ("item 1", "blank", "error")]


def test_folders_and_lists_go_through_a_transform(tmp_path):
    case(tmp_path, "a", spoiled(-1))
    nifti(tmp_path / "imagesTs/unlabelled.nii")
    (tmp_path / "list.csv").write_text("Image,Label Path,age\nimagesTr/a.nii,labelsTr/a.nii,40\n")
    root = T.Lambdad("image", torch.sqrt)
    expected = [("a.nii", "nan", "error")]
    assert found(scan(tmp_path, root)) == found(scan(tmp_path / "list.csv", root, T.SelectItemsd("age"))) == expected
    assert found(scan_dataset(tmp_path, transform=[T.LoadImage(), T.Lambda(torch.sqrt)])) == expected


def test_a_lazy_pipeline(tmp_path):
    lazy = loading(T.Spacingd(KEYS, (2, 2, 2)), T.RandFlipd(KEYS), T.Lambdad("image", torch.log), lazy=True)
    result = scan_dataset([case(tmp_path, "a", -noise())], transform=lazy, workers=0)
    assert [(finding.kind, finding.transform) for finding in result.findings] == [("nan", "Lambdad")]


def test_a_scan_leaves_items_and_random_state_alone():
    def draw(scan_first):
        torch.manual_seed(1)
        np.random.seed(1)
        items = [{"image": noise()[None]}]
        compose = T.Compose([T.Lambdad("image", lambda x: x.__iadd__(1)), T.RandGaussianNoised("image", prob=1)])
        dataset = Dataset(items, compose.set_random_state(5))
        if scan_first:
            assert scan_dataset(dataset, workers=0).ok
        return dataset[0]["image"].tolist(), torch.rand(1).item(), np.random.rand()

    assert draw(scan_first=True) == draw(scan_first=False)


def test_a_nan_that_is_filled_after_a_concatenation_is_a_note(tmp_path):
    item = {"t1": nifti(tmp_path / "t1.nii"), "t2": nifti(tmp_path / "t2.nii", spoiled())}
    steps = [T.LoadImaged(list(item), ensure_channel_first=True), T.ConcatItemsd(list(item), "image")]
    assert found(scan_dataset([item], transform=steps, workers=0)) == [("t2.nii", "nan", "error")]
    filled = scan_dataset([item], transform=[*steps, FillNonFinited("image")], workers=0)
    assert found(filled) == [("t2.nii", "nan", "note")]


def test_a_nan_that_an_array_pipeline_fills_is_a_note(tmp_path):
    nifti(tmp_path / "a.nii", spoiled())
    result = scan_dataset(tmp_path, transform=[T.LoadImage(), FillNonFinite()], workers=0)
    assert found(result) == [("a.nii", "nan", "note")]


def test_a_transform_that_raises_on_a_readable_file_is_suspected_first(tmp_path):
    (finding,) = scan([case(tmp_path, "a")], T.Resized(KEYS, (4, 4))).findings
    assert finding.transform == "Resized" and "arguments" in finding.advice


def test_a_nan_that_is_filled_under_another_key_is_a_note_only_if_the_first_is_dropped(tmp_path):
    items, steps = [case(tmp_path, "a", spoiled())], [T.CopyItemsd("image", names="x"), FillNonFinited("x")]
    assert found(scan(items, *steps)) == [("a.nii", "nan", "error")]
    assert found(scan(items, *steps, T.DeleteItemsd("image"))) == [("a.nii", "nan", "note")]


def test_blank_crops_that_a_guarded_dataset_draws_again_are_a_note(tmp_path):
    image = noise()
    image[2:] = 0
    dataset = Dataset([case(tmp_path, "a", image)], loading(T.RandSpatialCropd(KEYS, 4), CheckVolumed(KEYS)))
    assert not scan_dataset(dataset, workers=0, draws=20).ok
    result = scan_dataset(DataLoader(GuardedDataset(dataset)), workers=0, draws=20)
    assert found(result) == [("a.nii", "blank", "note")] and "of 20 crops" in result.findings[0].message


def nearly_alike(folder):
    """The same shape and, to a tenth of a voxel, the same grid."""
    image = nifti(folder / "imagesTr/a.nii", noise((8, 8, 31)), np.diag([1, 1, 2.9999, 1]))
    return [{"image": image, "label": nifti(folder / "labelsTr/a.nii", mask((8, 8, 31)), np.diag([1, 1, 3.0021, 1]))}]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("later", [[], [T.RandFlipd(KEYS)]])
def test_shapes_that_part_in_resampling_are_an_error(tmp_path, later, lazy):
    pipeline = loading(T.Spacingd(KEYS, (1, 1, 4), mode="nearest"), *later, lazy=lazy)
    assert scan_dataset(nearly_alike(tmp_path), workers=0).findings == ()
    (finding,) = scan_dataset(nearly_alike(tmp_path), transform=pipeline, workers=0).findings
    assert (finding.kind, finding.severity, finding.transform, finding.key) == (
        "mismatch",
        "error",
        "Spacingd",
        "label",
    )
    assert "After Spacingd (position 1) it is 8 x 8 x 24, but" in finding.message and "8 x 8 x 23" in finding.message


def test_parted_shapes_that_later_transforms_join(tmp_path):
    items, spacing = nearly_alike(tmp_path), T.Spacingd(KEYS, (1, 1, 4), mode="nearest")
    assert found(scan(items, spacing, T.ResampleToMatchd("label", "image", mode="nearest"))) == []
    assert found(scan(items, spacing, T.RandFlipd(KEYS), T.Resized(KEYS, (8, 8, 8), mode="nearest"))) == []
    assert found(scan(items, spacing, T.RandSpatialCropd(KEYS, 4))) == [("a.nii", "mismatch", "warning")]


def test_an_image_that_is_resized_alone_may_be_meant_so(tmp_path):
    (finding,) = scan([case(tmp_path, "a")], T.Resized("image", (6, 5, 4))).findings
    assert (finding.kind, finding.severity, finding.transform) == ("mismatch", "warning", "Resized")


def test_label_values_that_the_pipeline_maps_are_a_note(tmp_path):
    items, binary = [case(tmp_path, "a", label=mask() * 255)], T.AsDiscreted("label", threshold=1)
    assert found(scan(items, crops())) == [("a.nii", "label_values", "warning")]
    for steps in ([binary], [binary, crops()], [crops(), binary]):
        assert found(scan(items, *steps)) == [("a.nii", "label_values", "note")]


def test_a_value_that_the_crops_miss_still_counts(tmp_path):
    (tmp_path / "dataset.json").write_text('{"labels": {"0": "background", "1": "liver"}}')
    label = mask()
    label[0, 0, 0] = 4
    items = [case(tmp_path, "a", label=label)]
    assert found(scan(items, T.RandSpatialCropd(KEYS, 4, random_center=False))) == [("a.nii", "label_values", "error")]


def test_values_beyond_float32_are_inf_unless_the_pipeline_loads_in_float64(tmp_path):
    items = [case(tmp_path, "a", noise().astype("f8") * 1e300)]
    (finding,) = scan(items).errors
    assert finding.kind == "inf" and "values of up to 2e+300 to float32" in finding.message
    wide = [T.LoadImaged(KEYS, dtype=np.float64), T.Lambdad("image", lambda image: image / 1e300)]
    assert scan_dataset(items, transform=wide, workers=0).findings == ()


@pytest.mark.parametrize(("mode", "severities"), [("bilinear", ["warning"]), ("nearest", [])])
def test_resampling_that_blends_declared_classes_is_a_warning(tmp_path, mode, severities):
    (tmp_path / "dataset.json").write_text('{"labels": {"0": "background", "1": "liver"}}')
    case(tmp_path, "a")
    findings = scan(tmp_path, T.Spacingd(KEYS, (1.3, 1.3, 1.3), mode=("bilinear", mode))).findings
    assert [finding.severity for finding in findings] == severities
    assert all("preprocessing" in finding.message and 'mode="nearest"' in finding.advice for finding in findings)
