"""A NaN never costs you a run, and you are told where it came from."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from monai_nanguard.bundle.workflow import GuardedWorkflow
    from monai_nanguard.data.guarded_dataset import GuardedDataset
    from monai_nanguard.errors import BadVolumeError, NanGuardError, TrainingStopped
    from monai_nanguard.handlers.events import NanGuardEvents
    from monai_nanguard.handlers.nan_guard import NanGuard, SafeTerminateOnNan
    from monai_nanguard.handlers.safe_writer import SafeWriter
    from monai_nanguard.handlers.score import finite_score
    from monai_nanguard.incidents.records import Incident
    from monai_nanguard.inferers.guarded_inferer import GuardedInferer
    from monai_nanguard.loops.reproduce import replay_incident
    from monai_nanguard.loops.step_guard import StepGuard
    from monai_nanguard.loops.unedited import guard_training
    from monai_nanguard.scan.api import scan_dataset
    from monai_nanguard.scan.result import ScanResult
    from monai_nanguard.transforms.check_volume import CheckVolume, CheckVolumeD, CheckVolumed, CheckVolumeDict
    from monai_nanguard.transforms.fill_non_finite import (
        FillNonFinite,
        FillNonFiniteD,
        FillNonFinited,
        FillNonFiniteDict,
    )
    from monai_nanguard.transforms.flag_zero_input import (
        FlagZeroInput,
        FlagZeroInputD,
        FlagZeroInputd,
        FlagZeroInputDict,
    )
    from monai_nanguard.transforms.tracing import trace_transforms
    from monai_nanguard.transforms.volume_stats import VolumeStatsd

__version__ = "0.1.0"

__all__ = [
    "BadVolumeError",
    "CheckVolume",
    "CheckVolumeD",
    "CheckVolumeDict",
    "CheckVolumed",
    "FillNonFinite",
    "FillNonFiniteD",
    "FillNonFiniteDict",
    "FillNonFinited",
    "FlagZeroInput",
    "FlagZeroInputD",
    "FlagZeroInputDict",
    "FlagZeroInputd",
    "GuardedDataset",
    "GuardedInferer",
    "GuardedWorkflow",
    "Incident",
    "NanGuard",
    "NanGuardError",
    "NanGuardEvents",
    "SafeTerminateOnNan",
    "SafeWriter",
    "ScanResult",
    "StepGuard",
    "TrainingStopped",
    "VolumeStatsd",
    "finite_score",
    "guard_training",
    "replay_incident",
    "scan_dataset",
    "trace_transforms",
]

# Names are imported on first use, so that `nanguard --help` and the scan's workers start without torch.
_HOMES = {
    "bundle.workflow": ("GuardedWorkflow",),
    "data.guarded_dataset": ("GuardedDataset",),
    "errors": ("BadVolumeError", "NanGuardError", "TrainingStopped"),
    "handlers.events": ("NanGuardEvents",),
    "handlers.nan_guard": ("NanGuard", "SafeTerminateOnNan"),
    "handlers.safe_writer": ("SafeWriter",),
    "handlers.score": ("finite_score",),
    "incidents.records": ("Incident",),
    "inferers.guarded_inferer": ("GuardedInferer",),
    "loops.reproduce": ("replay_incident",),
    "loops.step_guard": ("StepGuard",),
    "loops.unedited": ("guard_training",),
    "scan.api": ("scan_dataset",),
    "scan.result": ("ScanResult",),
    "transforms.check_volume": ("CheckVolume", "CheckVolumeD", "CheckVolumed", "CheckVolumeDict"),
    "transforms.fill_non_finite": ("FillNonFinite", "FillNonFiniteD", "FillNonFinited", "FillNonFiniteDict"),
    "transforms.flag_zero_input": ("FlagZeroInput", "FlagZeroInputD", "FlagZeroInputd", "FlagZeroInputDict"),
    "transforms.tracing": ("trace_transforms",),
    "transforms.volume_stats": ("VolumeStatsd",),
}


def __getattr__(name: str) -> object:
    if name == "lightning":
        return _import_module(f"{__name__}.lightning")
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(_import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
