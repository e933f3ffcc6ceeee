"""Which of a step's outputs and exceptions count as bad."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.explain.experiments import last_line
from monai_nanguard.incidents.records import some
from monai_nanguard.tensors.fused import Numbers, Probe, non_finite_kinds, stored_values
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.nests import Path, leaves, plain, spell

_JUDGED_KEYS = ("loss", "pred")
_REPORTS_NON_FINITE = re.compile(
    r"(?<![\w/\\.])(nans?|infs?|infinity|non-?finite|not finite|infinite (values?|loss|gradients?|tensors?))"
    r"(?![\w/\\]|\.\w)",  # Not as part of a name or a path.
    re.IGNORECASE,
)
_INTERVAL = re.compile(r"[\[(]\s*[-+\w.]+\s*,\s*[-+\w.]+\s*[\])]")
_NEVER_NUMERIC = (OSError, LookupError, AttributeError, NameError, ImportError, TypeError, MemoryError)


def judged_leaves(output: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The output's tensors and floats. Of a dictionary with `loss` or `pred`, only those: labels may hold NaN."""
    if isinstance(output, Mapping) and any(key in output for key in _JUDGED_KEYS):
        for key in _JUDGED_KEYS:
            yield from leaves(output.get(key), (key,))
    elif isinstance(output, list) and not path and all(isinstance(item, Mapping) for item in output):
        for item in output:  # A decollated output.
            yield from judged_leaves(item)
    else:
        yield from leaves(output, path)


def reports_non_finite(error: BaseException | None) -> bool:
    """Whether an exception, or one that it wraps, says that values were NaN or Inf."""
    for _ in range(8):
        if error is None or isinstance(error, (TrainingStopped, torch.OutOfMemoryError, *_NEVER_NUMERIC)):
            return False
        # TorchScript quotes source code around the failing line, and "[0, inf)" is no report either.
        text = last_line(error) if "TorchScript" in str(error) else str(error)
        if _REPORTS_NON_FINITE.search(_INTERVAL.sub(lambda found: found[0] * ("nan" in found[0].lower()), text)):
            return True
        if "between 0 and 1" in text and _cross_entropy_of_nan(error):
            return True
        error = error.__cause__
    return False


def _cross_entropy_of_nan(error: BaseException) -> bool:
    """`binary_cross_entropy` refuses a NaN in the same words as a value out of range, which is a real bug."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    calls = (frame.f_locals for frame in frames if frame.f_code is torch.nn.functional.binary_cross_entropy.__code__)
    return any(non_finite_kinds(call[name]) for call in calls for name in ("input", "target"))


class OutputWatch:
    """Checks the outputs of one step as they appear, with the reads that the guard makes anyway.

    Attributes:
        faults: What was non-finite, by name.
        loss: The loss, if an output looked like one.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._pending: list[tuple[Path, Any, Numbers | None]] = []
        self._seen: dict[int, Any] = {}
        self._loss_rank = 0
        self.faults: dict[str, str] = {}
        self.loss: float | None = None

    def observe(self, output: Any) -> None:
        for path, leaf in judged_leaves(output):
            if not isinstance(leaf, Tensor):
                self._pending.append((path, leaf, None))
            elif can_be_non_finite(leaf) and not leaf.is_meta and id(leaf) not in self._seen:
                self._seen[id(leaf)] = leaf
                self._pending.append((path, leaf, self._probe.total(leaf)))

    def settle(self) -> None:
        """Judge what was observed, once the probe has been read."""
        pending, self._pending = self._pending, []
        for path, leaf, total in pending:
            if total is None or total.suspects():
                kinds = non_finite_kinds(leaf if isinstance(leaf, float | Tensor) else np.asarray(leaf))
                self._note_fault(path, kinds or _hidden(leaf, total))
            self._note_loss(path, leaf, total)

    def symptoms(self) -> list[str]:
        names: dict[str, list[str]] = {}
        for name, kinds in self.faults.items():
            names.setdefault(kinds, []).append(name)
        return [f"{kinds} in {some(places, 3)}" for kinds, places in names.items()]

    def _note_fault(self, path: Path, kinds: str | None) -> None:
        if kinds and len(self.faults) < 16:
            self.faults.setdefault(spell(path, "" if path and isinstance(path[0], str) else "the output"), kinds)

    def _note_loss(self, path: Path, leaf: Any, total: Numbers | None) -> None:
        scalar = isinstance(leaf, float | np.floating) or (total is not None and leaf.numel() == 1)
        named = any("loss" in str(key).lower() for key in path)
        rank = 3 if path == ("loss",) else 2 if named else 0 if "pred" in path else 1
        if scalar and rank > self._loss_rank:
            self._loss_rank, self.loss = rank, total.values[0] if total else float(leaf)


def _hidden(leaf: Any, total: Numbers | None) -> str | None:
    """What a tensor held when its sum was taken, if it is finite now and too small for the sum to have overflowed."""
    if total is None or float(stored_values(plain(leaf)).abs().max()) * leaf.numel() > 1e38:
        return None
    return non_finite_kinds(total.values[0])
