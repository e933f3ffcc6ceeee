"""The three replays of a bad step: as it was, without its blank samples, and in float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from monai_nanguard.explain.precision import in_float32, noting_autocast, widened
from monai_nanguard.explain.provenance import Culprit, Provenance
from monai_nanguard.explain.sandbox import Sandbox, WouldCommunicate
from monai_nanguard.explain.traits import Traits
from monai_nanguard.tensors.nests import Path, map_leaves
from monai_nanguard.tensors.values import finite_range

# Runs the step again on a batch, in a setting and under a mode. Returns its bad results: tensors, floats or an error.
Rerun = Callable[[Any, AbstractContextManager[Any], Sandbox], list[Any]]


class Experiments:
    """Runs replays. Each gives `True` if it was finite, `False` if it failed again and `None` if it could not run.

    Attributes:
        results: A sentence on each replay, for the incident's evidence.
        culprit: Where the plain replay's bad result came from.
        half_dtypes: The half-precision types that the plain replay computed in.
        autocast: The autocast regions that it opened.
    """

    def __init__(self, rerun: Rerun, networks: Sequence[nn.Module], traits: Traits) -> None:
        self._rerun, self._networks, self._traits = rerun, networks, traits
        self.results: dict[str, str] = {}
        self.culprit: Culprit | None = None
        self.half_dtypes: set[torch.dtype] = set()
        self.autocast: set[str] = set()

    def replay(self) -> bool | None:
        provenance = Provenance(self._networks)
        bad = self._run("replay", self._traits.batch.nest, noting_autocast(self.autocast), provenance)
        self.half_dtypes = provenance.half_dtypes
        self.culprit = provenance.culprit_of(bad or ())
        return None if bad is None else not bad

    def without_blank_samples(self) -> bool | None:
        bad = self._run("blank samples replaced", _with_noise(self._traits), nullcontext(), Sandbox())
        return None if bad is None else not bad

    def in_float32(self) -> bool | None:
        bad = self._run("float32", widened(self._traits.batch.nest), in_float32(self._networks), Sandbox())
        return None if bad is None else not bad

    def _run(self, name: str, batch: Any, setting: AbstractContextManager[Any], mode: Sandbox) -> list[Any] | None:
        try:
            bad = self._rerun(batch, setting, mode)
        except WouldCommunicate as error:
            self.results[name] = f"not possible: the step talks to other ranks ({error})"
        except Exception as error:
            self.results[name] = f"not possible: it raised {type(error).__name__}: {last_line(error)}"
        else:
            self.results[name] = "fails" if bad else "finite"
            return bad
        return None


def last_line(error: BaseException) -> str:
    """An exception's message in short. TorchScript puts a listing of source code before it."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    return (lines[-1] if "TorchScript" in str(error) else lines[0]).strip().removeprefix("builtins.")[:200]


def _with_noise(traits: Traits) -> Any:
    """The batch with noise, in the range of its other samples, in place of each blank input."""
    fields = {field.path: field for field in traits.batch.with_role("input")}
    generator = torch.Generator().manual_seed(0)

    def change(path: Path, leaf: Any) -> Any:
        if path not in fields or not fields[path].tensor.numel() or fields[path].tensor.is_complex():
            return leaf
        values = fields[path].tensor.clone()
        low, high = finite_range(values) or (0.0, 0.0)
        if low == high:
            low, high = (low + 0.05, low + 1) if values.is_floating_point() else (0, 100)
        for index, sample in enumerate(values, fields[path].first):
            if index in traits.blank:
                sample.copy_(low + (high - low) * (0.01 + 0.99 * torch.rand(sample.shape, generator=generator)))
        values = values.reshape(leaf.shape)
        return leaf.detach().clone().copy_(values) if isinstance(leaf, Tensor) else values.numpy()

    return map_leaves(traits.batch.nest, change)
