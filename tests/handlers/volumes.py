"""Small NIfTI cases, some of them damaged, and MONAI evaluators for them."""

from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import MeanDice, from_engine
from monai.transforms import AsDiscreted, Compose, LoadImaged, NormalizeIntensityd, SaveImaged
from torch import nn

KEYS = ["image", "label"]


def write_cases(folder, count, nan=(), truncated=()):
    cases = []
    for index in range(count):
        image = np.random.default_rng(index).normal(size=(8, 8, 8)).astype("float32")
        label = (image > 0.3).astype("float32")
        image[1, 2, 3] = np.nan if index in nan else 0
        cases.append({key: str(Path(folder) / f"{key}_{index}.nii.gz") for key in KEYS})
        for key, voxels in zip(KEYS, (image, label), strict=True):
            nib.save(nib.Nifti1Image(voxels, np.diag([1.0 + index, 1, 1, 1])), cases[-1][key])
        if index in truncated:
            file = Path(cases[-1]["image"])
            file.write_bytes(file.read_bytes()[:1500])
    return cases


def apart_from(cases, indices):
    return [case for index, case in enumerate(cases) if index not in indices]


def make_dataset(cases, *more):
    return Dataset(cases, Compose([LoadImaged(KEYS, ensure_channel_first=True), *more, NormalizeIntensityd("image")]))


def make_loader(cases, *more, kind=DataLoader, **options):
    return kind(make_dataset(cases, *more), **options)


def make_segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(1, 2, 3, padding=1), nn.BatchNorm3d(2))


def make_evaluator(loader, net=None, **options):
    dice = MeanDice(include_background=False, output_transform=from_engine(["pred", "label"]))
    labels = AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2)
    options = {"postprocessing": labels, "key_val_metric": {"dice": dice}, **options}
    return SupervisedEvaluator("cpu", loader, net or make_segmenter(), **options)


def make_predictor(loader, folder, net=None, **options):
    save = SaveImaged("pred", output_dir=folder, separate_folder=False, output_postfix="", print_log=False)
    postprocessing = Compose([AsDiscreted("pred", argmax=True), save])
    return SupervisedEvaluator("cpu", loader, net or make_segmenter(), postprocessing=postprocessing, **options)


def masks_in(folder):
    images = {file.name: nib.load(file) for file in Path(folder).glob("*.nii.gz")}
    return {name: (image.get_fdata().tolist(), image.affine.tolist()) for name, image in images.items()}


def blamed(guard):
    return [(i.action, *(Path(sample.name).name for sample in i.samples)) for i in guard.incidents]
