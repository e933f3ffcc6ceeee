"""The replays of a bad step: as it was, in float32, and with what is odd in its batch replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Batch, Field
from monai_nanguard.batches.traits import Traits
from monai_nanguard.explain.bad_data import HugeSample
from monai_nanguard.explain.precision import in_float32, noting_autocast, widened
from monai_nanguard.explain.provenance import Blame, Provenance
from monai_nanguard.explain.replay import Replay
from monai_nanguard.explain.sandbox import Sandbox, WouldCommunicate
from monai_nanguard.step.exceptions import in_short, release_frames
from monai_nanguard.tensors.nests import Path, map_leaves
from monai_nanguard.tensors.values import finite_range


class Experiments:
    """Runs replays. Each gives `True` if it was finite, `False` if it failed again and `None` if it could not run.

    Attributes:
        results: A sentence on each replay, for the incident's evidence.
        blame: Where the plain replay's bad result came from.
        half_dtypes: The half-precision types that the plain replay computed in.
        autocast: The autocast regions that it opened.
        flat_batch_norm: Whether it saw BatchNorm take its statistics from one flat or tiny feature map.
    """

    def __init__(self, replay: Replay, networks: Sequence[nn.Module], traits: Traits) -> None:
        self._replay, self.networks, self._traits = replay, networks, traits
        self.results: dict[str, str] = {}
        self.blame: Blame | None = None
        self.half_dtypes: set[torch.dtype] = set()
        self.autocast: set[str] = set()
        self.flat_batch_norm = False

    def replay(self) -> bool | None:
        is_finite = self._follow_values()
        if self.blame and torch_compat.FUSED_NODE in self.blame.origin.op:
            torch_compat.drop_fused_graphs(self.networks)
            return self._follow_values()
        return is_finite

    def _follow_values(self) -> bool | None:
        provenance = Provenance(self.networks, [field.tensor for field in self._traits.non_finite])
        bad = self._run("replay", self._traits.batch.nest, noting_autocast(self.autocast), provenance)
        self.half_dtypes, self.flat_batch_norm = provenance.half_dtypes, provenance.flat_batch_norm
        self.blame = provenance.blame_of(bad or ()) or (provenance.refusal if bad else None)
        return None if bad is None else not bad

    def without_blank_samples(self) -> bool | None:
        """Noise, in the range of the other samples, stands in for each blank input."""
        generator = torch.Generator().manual_seed(0)

        def add_noise(field: Field, values: Tensor) -> None:
            low, high = finite_range(values) or (0.0, 0.0)
            if low == high:
                low, high = (low + 0.05, low + 1) if values.is_floating_point() else (0, 100)
            for index, sample in enumerate(values, field.first):
                if index in self._traits.blank:
                    sample.copy_(low + (high - low) * (0.01 + 0.99 * torch.rand(sample.shape, generator=generator)))

        return self._with_changed("blank samples replaced", self._traits.batch.with_role("input"), add_noise)

    def without_non_finite_values(self) -> bool | None:
        """A value that the field holds anyway stands in for them, so that a class label stays valid."""

        def fill(_: Field, values: Tensor) -> None:
            low = (finite_range(values) or (0.0,))[0]
            values.nan_to_num_(low, low, low)

        return self._with_changed("NaN and Inf replaced", self._traits.non_finite, fill)

    def without_outliers(self, found: Sequence[HugeSample]) -> bool | None:
        limits = {outlier.field.path: outlier.usual for outlier in found}

        def clip(field: Field, values: Tensor) -> None:
            values.clamp_(-limits[field.path], limits[field.path])

        return self._with_changed("huge values clipped", [outlier.field for outlier in found], clip)

    def _with_changed(self, name: str, fields: Sequence[Field], change: Callable[[Field, Tensor], None]) -> bool | None:
        bad = self._run(name, _changed(self._traits.batch, fields, change), nullcontext(), Sandbox())
        return None if bad is None else not bad

    def in_float32(self) -> bool | None:
        on_device = any(not weight.is_cpu for network in self.networks for weight in network.parameters())
        with torch.autograd.graph.save_on_cpu() if on_device else nullcontext():  # Activations are twice their size.
            bad = self._run("float32", widened(self._traits.batch.nest), in_float32(self.networks), Sandbox())
        return None if bad is None else not bad

    def _run(self, name: str, batch: Any, setting: AbstractContextManager[Any], mode: Sandbox) -> list[Any] | None:
        try:
            bad = self._replay(batch, setting, mode)
        except WouldCommunicate as error:
            self.results[name] = f"not possible: the step talks to other ranks ({error})"
        except Exception as error:
            self.results[name] = f"not possible: it raised {in_short(error)}"
            release_frames(error)
        else:
            self.results[name] = "fails" if bad else "finite"
            return bad
        return None


def _changed(batch: Batch, fields: Sequence[Field], change: Callable[[Field, Tensor], None]) -> Any:
    """The batch with copies of these fields, which `change` writes to."""
    by_path = {field.path: field for field in fields if field.tensor.numel() and not field.tensor.is_complex()}

    def replaced(path: Path, leaf: Any) -> Any:
        if path not in by_path:
            return leaf
        values = by_path[path].tensor.clone()
        change(by_path[path], values)
        if isinstance(leaf, float):
            return values.item()
        values = values.reshape(leaf.shape)
        return leaf.detach().clone().copy_(values) if isinstance(leaf, Tensor) else values.numpy()

    return map_leaves(batch.nest, replaced)
