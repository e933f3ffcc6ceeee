"""The checks. Each module of this folder is one, and is found by itself. It defines any of these generators:

- `check_volume(volume, summary)` runs in a worker, while the voxels are in memory.
- `check_case(case, summaries)` runs there once all files of the case are read.
- `check_dataset(cases, groups)` runs at the end, on the summaries of all cases.

Each yields `Finding`s.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal

from monai_nanguard.scan.result import Finding

Stage = Literal["check_volume", "check_case", "check_dataset"]


@cache
def checks_of(stage: Stage) -> tuple[Callable[..., Iterable[Finding]], ...]:
    """The checks that run at one stage."""
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return tuple(getattr(module, stage) for module in modules if hasattr(module, stage))


def run_checks(stage: Stage, *arguments: Any) -> list[Finding]:
    """The findings of all checks of one stage."""
    return [finding for check in checks_of(stage) for finding in check(*arguments)]
