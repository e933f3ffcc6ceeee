"""Small bundles in the layouts of the model zoo, and what they leave behind."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.bundle import create_workflow

from monai_nanguard.incidents.files import read_runs

KEYS = ["image", "label"]
WORKFLOW = "monai_nanguard.GuardedWorkflow"
COMMAND = ["-m", "monai.bundle", "run_workflow", WORKFLOW]


def target(name, **arguments):
    return {"_target_": name, **arguments}


def write_cases(bad=(), bad_labels=()):
    """Eight cases in `data`. The last two are for validation."""
    Path("data").mkdir(exist_ok=True)
    for index in range(8):
        image = np.random.default_rng(index).normal(size=(8, 8, 8)).astype("float32")
        label = (image > 0).astype("float32")
        for key, voxels, damaged in (("image", image, bad), ("label", label, bad_labels)):
            if index in damaged:
                voxels[1, 2, 3] = np.nan
            nib.save(nib.Nifti1Image(voxels, np.eye(4)), f"data/{key}_{index}.nii")


def _common():
    return {
        "bundle_root": ".",
        "output_dir": "$@bundle_root + '/out'",
        "cases": [{key: f"data/{key}_{index}.nii" for key in KEYS} for index in range(8)],
        "network_def": target("UNet", spatial_dims=3, in_channels=1, out_channels=1, channels=[2, 4], strides=[2]),
        "network": "$@network_def.to('cpu')",
        "optimizer": target("torch.optim.Adam", params="$@network.parameters()", lr=0.01),
        "fixed": [
            target("LoadImaged", keys=KEYS),
            target("EnsureChannelFirstd", keys=KEYS),
            target("NormalizeIntensityd", keys="image"),
        ],
        "random": [target("RandSpatialCropd", keys=KEYS, roi_size=4), target("RandGaussianNoised", keys="image")],
        "saver": target(
            "CheckpointSaver",
            save_dir="models",
            save_dict={"m": "@network_def"},
            save_final=True,
            final_filename="m.pt",
        ),
    }


def _trainer(loader, handlers):
    parts = {"network": "@network", "optimizer": "@optimizer", "loss_function": target("DiceLoss", sigmoid=True)}
    return target(
        "SupervisedTrainer", device="cpu", max_epochs=2, train_data_loader=loader, train_handlers=handlers, **parts
    )


def nested():
    """`train#trainer`, a transform list that an expression builds, a cache, validation and `run`."""
    error = target("MeanAbsoluteError", output_transform="$monai.handlers.from_engine(['pred', 'label'])")
    return {
        **_common(),
        "train": {
            "preprocessing": target("Compose", transforms="$@fixed + @random"),
            "dataset": target("CacheDataset", data="$@cases[:6]", transform="@train#preprocessing", progress=False),
            "dataloader": target("DataLoader", dataset="@train#dataset", shuffle=True),
            "handlers": [target("ValidationHandler", validator="@validate#evaluator", interval=1), "@saver"],
            "trainer": _trainer("@train#dataloader", "@train#handlers"),
        },
        "validate": {
            "preprocessing": target("Compose", transforms="%fixed"),
            "dataset": target("Dataset", data="$@cases[6:]", transform="@validate#preprocessing"),
            "dataloader": target("DataLoader", dataset="@validate#dataset"),
            "evaluator": target(
                "SupervisedEvaluator",
                device="cpu",
                val_data_loader="@validate#dataloader",
                network="@network",
                key_val_metric={"error": error},
            ),
        },
        "initialize": ["$monai.utils.set_determinism(seed=1)"],
        "run": ["$@train#trainer.run()"],
    }


def flat():
    """A top-level `trainer`, a plain list as the transform, and `training`, which sets the seed itself."""
    dataset = target("Dataset", data="$@cases[:6]", transform="$@fixed + @random")
    return {
        **_common(),
        "loader": target("DataLoader", dataset=dataset, shuffle=True),
        "trainer": _trainer("@loader", ["@saver"]),
        "training": ["$monai.utils.set_determinism(seed=1)", "$@trainer.run()"],
    }


def write_config(config, name="configs/train.json"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(config))
    Path(name).with_name("metadata.json").write_text("{}")
    return name


def create(config, workflow=WORKFLOW, **overrides):
    return create_workflow(workflow, write_config(config), **overrides)


def run(config, workflow=WORKFLOW, **overrides):
    workflow = create(config, workflow, **overrides)
    workflow.run()
    workflow.finalize()
    return workflow


def checkpoint():
    return torch.load("models/m.pt", weights_only=True)


def recorded(folder="out"):
    return [incident for run in read_runs(Path(folder)) for incident in run.incidents]


def blamed(incidents):
    return [(incident.action, *(sample.name for sample in incident.samples)) for incident in incidents]
