import pytest
from monai.data import Dataset, IterableDataset
from monai.transforms import LoadImaged

from monai_nanguard import NanGuardError, scan_dataset


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (".", {"draws": 0}, "draws must be a whole number of at least 1, got 0"),
        (".", {"workers": -1}, "workers must"),
        (".", {"workers": 1.5}, "workers must"),
        (".", {"max_voxels": 0}, "max_voxels must"),
        (".", {"data_root": "no such folder"}, "is not a folder"),
        (".", {"transform": LoadImaged}, "transform must be"),
        ("", {}, "path is empty"),
        ([], {}, "no images"),
        ([{"age": 3}], {}, "no images"),
        (None, {}, "got NoneType"),
        ({"image": "a.nii"}, {}, "got dict"),
        (Dataset([]), {}, "dataset is empty"),
        (IterableDataset([1]), {}, "a length and an index"),
    ],
)
def test_bad_arguments_are_named(source, options, words):
    with pytest.raises(NanGuardError, match=words):
        scan_dataset(source, **options)
