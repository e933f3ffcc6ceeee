"""The tutorial's bundle, with the commands of its README."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigWorkflow, verify_net_in_out
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_nanguard.incidents.files import read_runs
from tests.support import is_finite

BUNDLE = Path(__file__).parents[2] / "tutorials" / "bundle"
CONFIG, METADATA = (str(BUNDLE / "configs" / name) for name in ("train.json", "metadata.json"))


@pytest.mark.parametrize(
    ("options", "actions"),
    [
        ("", []),
        ("--fill False", ["stopped"]),
        ("--fill False --guard#_target_ monai_nanguard.NanGuard", ["skipped"]),
    ],
)
def test_it_runs(options, actions, tmp_path):
    folder = shutil.copytree(BUNDLE, tmp_path / "bundle", ignore=shutil.ignore_patterns("data", "eval", "models"))
    readme = (folder / "README.md").read_text()
    assert options in readme
    command = re.search(r"```bash\npython (.*)\n", readme)[1].split() + options.split()
    done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr

    assert is_finite(torch.load(folder / "models" / "model.pt", weights_only=True))
    incidents = read_runs(folder / "eval")[0].incidents
    assert [(i.action, i.samples[0].name) for i in incidents] == [
        (action, "data/image_05.nii.gz") for action in actions
    ]
    assert ("1,024 of 32,768 voxels are NaN" in done.stderr) == bool(actions)
    if actions != ["stopped"]:
        events = EventAccumulator(str(folder / "eval")).Reload()
        assert len(events.Scalars("train_loss")) == 48 - len(actions)
        assert events.Scalars("val_mean_dice")[-1].value > 0.8


def test_its_metadata_describes_it():
    """MONAI's `verify_metadata` downloads its schema, so these are the checks that work offline."""
    verify_net_in_out("network_def", METADATA, CONFIG, device="cpu", n=8)
    workflow = ConfigWorkflow(CONFIG, logging_file=False)
    required = [entry["id"] for entry in workflow.properties.values() if entry["required"]]
    assert len(required) > 10 and [name for name in required if name not in workflow.parser] == []

    metadata = json.loads(Path(METADATA).read_text())
    assert {"schema", "task", "description", "authors", "copyright"} <= metadata.keys()
    assert metadata["version"] in metadata["changelog"]
    assert all(distribution(name) for name in metadata["required_packages_version"])
