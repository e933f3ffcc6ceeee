"""What looking for damaged samples adds to the loading of healthy ones."""

import tempfile
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import torch
from monai.data import CacheDataset, DataLoader, Dataset
from monai.transforms import LoadImaged, NormalizeIntensityd, RandAffined, RandSpatialCropd

from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from benchmarks.timing import in_turn, milliseconds, ratio, seconds
from monai_nanguard import StepGuard

TARGET = 0.01
KEYS = ["image", "label"]


def run(quick):
    side, count, rounds = (16, 4, 3) if quick else (128, 8, 15)
    crop = RandSpatialCropd(KEYS, side * 3 // 4)
    load = [LoadImaged(KEYS, ensure_channel_first=True), NormalizeIntensityd("image")]
    with tempfile.TemporaryDirectory() as folder, quietly():
        cases = write_cases(Path(folder), count, side)
        augmented = [*load, crop, RandAffined(KEYS, prob=0.5, rotate_range=0.2, mode=["bilinear", "nearest"])]
        rows = [
            compare("Training, from `.nii.gz`", Dataset(cases, [*load, crop]), True, rounds),
            compare("Validation, from `.nii.gz`", Dataset(cases, load), False, rounds),
            compare(
                "Training, cached, with `RandAffined`", CacheDataset(cases, augmented, progress=False), True, rounds
            ),
            compare("Validation, cached", CacheDataset(cases, load, progress=False), False, rounds),
        ]
    note = f"{count} cases of {side}³ voxels, in batches of 2 with no workers, {rounds} passes each."
    yield table("Healthy loading", ("What", "Unguarded pass, ms", "Whole pass", "Own time", "Target"), rows, note)


def write_cases(folder, count, side):
    cases = [{key: folder / f"{key}_{index}.nii.gz" for key in KEYS} for index in range(count)]
    for index, case in enumerate(cases):
        image = np.random.default_rng(index).normal(100, 20, (side,) * 3).astype("int16")
        nib.save(nib.Nifti1Image(image, np.eye(4)), case["image"])
        nib.save(nib.Nifti1Image((image > 150).astype("uint8"), np.eye(4)), case["label"])
    return cases


def compare(name, dataset, trains, rounds):
    """The own time is that of a pass, less the time inside torch's fetch, whose noise is larger than all the rest."""
    weight = torch.zeros(1, requires_grad=True)
    optimizer, guard = torch.optim.SGD([weight], 0.1), StepGuard()
    step = guard(lambda batch: (weight.sum().backward(), optimizer.step()))
    for batch in DataLoader(dataset, batch_size=2, shuffle=True):
        step(batch)
    loader = DataLoader(dataset, batch_size=2, shuffle=trains)
    for batch in loader if trains else ():
        step(batch)
    own = {"plain": [], "guarded": []}

    def read(key):
        inside = []
        with torch.set_grad_enabled(trains):
            iterator = iter(loader) if key == "guarded" else loader._get_iterator()
            fetch = iterator._dataset_fetcher.fetch

            def timed(indices):
                batches = []
                inside.append(seconds(lambda: batches.append(fetch(indices))))
                return batches[0]

            iterator._dataset_fetcher.fetch, kept = timed, []
            own[key].append(seconds(lambda: kept.extend(iterator)) - sum(inside))

    times = in_turn({key: lambda key=key: read(key) for key in own}, rounds)
    share = (median(own["guarded"]) - median(own["plain"])) / median(times["plain"])
    whole = ratio(times["guarded"], times["plain"]).as_overhead()
    return (
        name,
        milliseconds(times["plain"]),
        whole,
        f"{share:+.2%}",
        f"at most {TARGET:.0%}: {verdict(share <= TARGET)}",
    )
