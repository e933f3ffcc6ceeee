"""Small NIfTI cases whose label is their bright half, ways to damage them, and a training for each entry point."""

import json
import math
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.data import DataLoader, Dataset
from monai.transforms import Compose, LoadImaged, NormalizeIntensityd
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

KEYS = ["image", "label"]


def save(name, voxels):
    nib.save(nib.Nifti1Image(np.asarray(voxels, "f4"), np.eye(4)), name)
    return str(name)


def write_cases(count, prefix="case"):
    images = np.random.default_rng(len(prefix)).normal(size=(count, 8, 8))
    return [
        {"image": save(f"{prefix}_{i:02}.nii.gz", image), "label": save(f"mask_{prefix}_{i:02}.nii.gz", image > 0)}
        for i, image in enumerate(images)
    ]


def damage(file, kind):
    if kind == "truncated":
        Path(file).write_bytes(Path(file).read_bytes()[:-30])
    elif kind == "missing":
        Path(file).unlink()
    else:
        voxels = nib.load(file).get_fdata()
        voxels[(3, 3) if kind == "nan" else ...] = 0 if kind == "blank" else math.nan
        save(file, voxels)
    return file


def pipeline(*more, keys=KEYS):
    return Compose([LoadImaged(keys, ensure_channel_first=True), NormalizeIntensityd("image"), *more])


def dataset(cases, *more, kind=Dataset, **options):
    return kind(cases, pipeline(*more, keys=[key for key in KEYS if key in cases[0]]), **options)


def make_network():
    """It starts wrong, so that an early model cannot pass for a trained one."""
    network = nn.Conv2d(1, 1, 1)
    network.load_state_dict({"weight": torch.full((1, 1, 1, 1), -0.5), "bias": torch.tensor([0.3])})
    return network


def has_learned(file):
    state = torch.load(file, weights_only=False)
    weight, bias = (value.item() for value in state.get("state_dict", state).values())
    return weight > 0 and abs(bias / weight) < 0.2


def train_step(network, optimizer, batch):
    optimizer.zero_grad()
    cross_entropy(network(batch["image"]), batch["label"]).backward()
    optimizer.step()


def fit_inline(training, validation=(), epochs=4, step=train_step, network=None):
    """Saves the model with the lowest validation loss, as scripts do. Returns the names in each batch."""
    network, best, seen = network or make_network(), None, []
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    for _ in range(epochs):
        network.train()
        for batch in training:
            seen.append(names(batch))
            step(network, optimizer, batch)
        network.eval()
        with torch.no_grad():
            loss = sum(cross_entropy(network(batch["image"]), batch["label"]).item() for batch in validation)
        if best is None or loss < best or not validation:
            best = loss
            torch.save(network.state_dict(), "best.pt")
    return seen


def names(batch):
    return list(getattr(batch["image"], "meta", {}).get("filename_or_obj", ()))


def shuffled(data, **options):
    return DataLoader(data, **{"batch_size": 2, "shuffle": True, **options})


def recorded(folder="run"):
    """The lines of files.jsonl, as `{(name, use, fault, action): times}`."""
    counts = {}
    for line in (line for file in Path(folder).glob("files*.jsonl") for line in file.read_text().splitlines()):
        record = json.loads(line)
        key = record["name"], record["use"], record["fault"], record["action"]
        counts[key] = counts.get(key, 0) + record["times"]
    return counts
