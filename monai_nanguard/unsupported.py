"""Set-ups whose updates a veto cannot hold back. They are refused, since a guard that half works misleads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from monai_nanguard.errors import NanGuardError

_FRAMEWORKS = {
    "apex": ("Apex", "Use torch.autocast, torch.amp.GradScaler and torch's own optimizers."),
    "deepspeed": ("DeepSpeed", "Use DistributedDataParallel, or only the transforms and SafeWriter."),
    "torch.distributed.fsdp": ("FSDP", "Use DistributedDataParallel, or only the transforms and SafeWriter."),
}
_ORDINARY_LAYERS = ("apex.normalization", "apex.contrib")


def framework_of(value: Any) -> str | None:
    """The unsupported package that this object comes from."""
    if "_amp_stash" in getattr(value, "__dict__", ()):
        return "apex"
    for home in (str(kind.__module__) for kind in type(value).__mro__):
        for package in _FRAMEWORKS:
            if (home == package or home.startswith(f"{package}.")) and not home.startswith(_ORDINARY_LAYERS):
                return package
    return None


def refuse(package: str, what: str) -> None:
    name, fix = _FRAMEWORKS[package]
    raise NanGuardError(f"{name} cannot be guarded ({what}): it updates the weights in its own way. {fix}")


def refuse_unsupported(values: Iterable[Any]) -> None:
    for value in values:
        for part in value.modules() if isinstance(value, nn.Module) else [value]:
            if package := framework_of(part):
                refuse(package, type(part).__name__)
