"""The public names and the layers."""

import ast
from pathlib import Path

import pytest

import monai_nanguard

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
    {"explain", "step", "finite", "state", "ranks", "options", "unsupported"},
    {"transforms", "data", "batches"},
    {"incidents"},
    {"tensors"},
    {"hooks"},
    {"torch_compat"},
    {"errors", "logs", "patching"},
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


def test_the_guard_knows_no_training_framework():
    files = [*PACKAGE.glob("guard/*.py"), *PACKAGE.glob("explain/*.py")]
    used = {parts[0] for file in files for parts in imports_of(file)}
    assert "torch" in used and not used & {"ignite", "monai", "lightning", "pytorch_lightning"}
