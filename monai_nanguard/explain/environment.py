"""The versions and numeric settings that an incident records."""

from __future__ import annotations

import platform
import sys
from collections.abc import Sequence
from typing import Any

import torch

_PACKAGES = ("monai_nanguard", "torch", "monai", "ignite", "lightning", "pytorch_lightning", "numpy")


def environment(devices: Sequence[torch.device], autocast: Sequence[str] | None) -> dict[str, Any]:
    """The settings now. `autocast` lists the regions that the step opens; only a replay can show them."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _PACKAGES}
    names = [f"{d} ({torch.cuda.get_device_name(d)})" if d.type == "cuda" else str(d) for d in devices]
    return {
        "versions": {"python": platform.python_version(), **{name: str(v) for name, v in loaded.items() if v}},
        "device": ", ".join(names) or "cpu",
        "autocast": "not observed" if autocast is None else ", ".join(autocast) or "off",
        "tf32": {"matmul": _tf32(torch.backends.cuda.matmul), "cudnn": _tf32(torch.backends.cudnn)},
    }


def _tf32(backend: Any) -> bool:
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # torch refuses the old flag once its successor has been set.
        return bool(getattr(backend, "conv", backend).fp32_precision == "tf32")
