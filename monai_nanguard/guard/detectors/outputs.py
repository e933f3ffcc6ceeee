"""Finds NaN and Inf in what a step returns, and picks out its loss."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import Numbers, Probe, non_finite_kinds
from monai_nanguard.tensors.memory import bare, can_be_non_finite
from monai_nanguard.tensors.nests import Path, checked_leaves, spell
from monai_nanguard.tensors.values import finite_range

_MOST_NAMED = 16


class OutputCheck:
    """Checks the outputs of one step as they appear, with the reads that the guard makes anyway.

    Args:
        every_loss: Whether a second loss beside `loss`, such as `d_loss`, must be finite too.

    Attributes:
        loss: The loss, if an output looked like one.
        other_bad_losses: The names of second losses that were non-finite and did not have to be finite.
    """

    def __init__(self, probe: Probe, every_loss: bool) -> None:
        self._probe, self._every_loss = probe, every_loss
        self._pending: list[tuple[Path, Any, Numbers | None, bool]] = []
        self._seen: dict[int, weakref.ref[Tensor]] = {}
        self._bad: dict[str, str] = {}
        self._loss_rank = 0
        self.loss: float | None = None
        self.other_bad_losses: list[str] = []

    def observe(self, output: Any) -> None:
        if output is None:
            return
        for path, leaf in checked_leaves(output):
            self._queue(path, leaf, counts=True)
        if not isinstance(output, float | Tensor):
            for path, leaf in checked_leaves(output, every_loss=True):
                if path and path[0] not in ("loss", "pred") and isinstance(path[0], str) and "loss" in path[0].lower():
                    self._queue(path, leaf, counts=self._every_loss)

    def _queue(self, path: Path, leaf: Any, counts: bool) -> None:
        if not isinstance(leaf, Tensor):
            self._pending.append((path, leaf, None, counts))
        elif can_be_non_finite(leaf) and not leaf.is_meta and self._seen.get(id(leaf), lambda: None)() is not leaf:
            # Only a weak reference, since postprocessing may free a prediction to make room for its own.
            self._seen[id(leaf)] = weakref.ref(leaf)
            is_kept = leaf.is_cpu or leaf.numel() == 1
            self._pending.append((path, leaf if is_kept else self._seen[id(leaf)], self._probe.total(leaf), counts))

    def settle(self) -> None:
        """Judge what was observed, once the probe has been read."""
        pending, self._pending = self._pending, []
        for path, leaf, total, counts in pending:
            if kinds := _kinds(leaf() if isinstance(leaf, weakref.ref) else leaf, total):
                name = spell(path, "" if path and isinstance(path[0], str) else "the output")
                if not counts:
                    self.other_bad_losses += [] if name in self._bad else [name]
                elif len(self._bad) < _MOST_NAMED:
                    self._bad.setdefault(name, kinds)
            self._note_loss(path, leaf, total)

    def symptoms(self) -> list[Symptom]:
        names: dict[str, list[str]] = {}
        for name, kinds in self._bad.items():
            names.setdefault(kinds, []).append(name)
        return [Symptom(Kind.OUTPUT, tuple(places), kinds) for kinds, places in names.items()]

    def _note_loss(self, path: Path, leaf: Any, total: Numbers | None) -> None:
        is_scalar = isinstance(leaf, float | np.floating) or (isinstance(leaf, Tensor) and leaf.numel() == 1)
        is_named = any("loss" in str(key).lower() for key in path)
        rank = 3 if path == ("loss",) else 2 if is_named else 0 if "pred" in path else 1
        if is_scalar and rank > self._loss_rank:
            self._loss_rank, self.loss = rank, total.values[0] if total else float(leaf)


def _kinds(leaf: Any, total: Numbers | None) -> str | None:
    """What a leaf held when its sum was taken. It may have been overwritten or freed since."""
    if total is None:
        return non_finite_kinds(leaf if isinstance(leaf, float) else np.asarray(leaf))
    if not total.suspects():
        return None
    if leaf is not None:
        if kinds := non_finite_kinds(leaf):
            return kinds
        largest = max(map(abs, finite_range(bare(leaf, stored_only=True)) or (0.0,)))
        if largest * leaf.numel() > torch.finfo(torch.float32).max / 4:  # The sum merely overflowed.
            return None
    return non_finite_kinds(total.values[0])
