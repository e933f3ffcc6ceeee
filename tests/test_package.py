"""The public names, the layers, and how much code a reader must know to follow a step."""

import ast
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import monai_nanguard
from tests.support import make_batches, make_net, make_step

PACKAGE = Path(monai_nanguard.__file__).parent
LAYERS = [
    {"__init__", "__main__"},
    {"cli", "demo"},
    {"bundle"},
    {"report", "checkpoints"},
    {"scan"},
    {"loops"},
    {"handlers"},
    {"lightning", "inferers"},
    {"evaluation"},
    {"guard"},
    {"cures"},
    {"explain"},
    {"step"},
    {"finite"},
    {"state"},
    {"ranks"},
    {"options"},
    {"transforms", "data"},
    {"batches"},
    {"incidents"},
    {"tensors"},
    {"hooks"},
    {"torch_compat"},
    {"errors", "imports", "logs", "patching", "unsupported"},
]
TRANSFORMS = {
    name + end for name in ("CheckVolume", "FillNonFinite", "FlagZeroInput") for end in ("", "d", "D", "Dict")
}
PUBLIC = TRANSFORMS | {
    *("VolumeStatsd", "trace_transforms", "GuardedDataset", "GuardedWorkflow", "scan_dataset", "ScanResult"),
    *("NanGuard", "SafeTerminateOnNan", "StepGuard", "NanGuardEvents", "Incident", "SafeWriter", "finite_score"),
    *("NanGuardError", "BadVolumeError", "TrainingStopped"),
    *("guard_training", "GuardedInferer", "replay_incident"),
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = [node.module] if isinstance(node, ast.ImportFrom) else []
            yield from (".".join([*start, alias.name]).split(".") for alias in node.names)


def layer_of(name):
    (depth,) = (depth for depth, names in enumerate(LAYERS) if name in names)
    return depth


def test_exactly_the_promised_names_are_exported():
    assert set(monai_nanguard.__all__) == PUBLIC
    assert all(callable(getattr(monai_nanguard, name)) for name in PUBLIC)
    assert monai_nanguard.lightning.__all__ == ["NanGuardCallback"]
    with pytest.raises(AttributeError, match="Training"):
        _ = monai_nanguard.Training


def test_imports_point_down():
    upward = [
        f"{file.relative_to(PACKAGE)} imports {'.'.join(parts)}"
        for file in PACKAGE.rglob("*.py")
        for parts in imports_of(file)
        if parts[0] == "monai_nanguard" and parts[1:] not in ([], ["__version__"])
        if layer_of(parts[1]) < layer_of(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert upward == []


def test_no_import_circle_exists_even_inside_functions():
    modules = {file.relative_to(PACKAGE.parent).with_suffix("").parts: file for file in PACKAGE.rglob("*.py")}
    graph = {
        module: {name for parts in imports_of(file) for name in (tuple(parts), tuple(parts[:-1])) if name in modules}
        for module, file in modules.items()
    }
    order = list(TopologicalSorter(graph).static_order())
    assert order.index(("monai_nanguard", "step", "step")) < order.index(("monai_nanguard", "guard", "training_run"))


def test_no_two_classes_have_one_name():
    nodes = (node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_a_healthy_inline_step_runs_few_files_and_none_that_explains():
    network, files = make_net(), set()
    step = make_step(network, torch.optim.Adam(network.parameters()))
    with monai_nanguard.guard_training():
        for index, batch in enumerate(DataLoader(make_batches(304), batch_size=None)):
            # The first few hundred steps, and a sample of the later ones, also measure their batches.
            sys.setprofile((lambda frame, *_: files.add(Path(frame.f_code.co_filename))) if index == 302 else None)
            step(batch)
    folders = [file.relative_to(PACKAGE).parts[0] for file in files if file.is_relative_to(PACKAGE)]
    assert "step" in folders and "explain" not in folders and len(folders) <= 28


def test_the_core_imports_no_training_framework():
    files = [
        file for folder in ("guard", "explain", "step", "finite", "state") for file in PACKAGE.glob(f"{folder}/*.py")
    ]
    used = {parts[0] for file in files for parts in imports_of(file)}
    assert "torch" in used and not used & {"ignite", "monai", "lightning", "pytorch_lightning"}
