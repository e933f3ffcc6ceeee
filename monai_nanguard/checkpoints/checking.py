"""Which tensors of a checkpoint are not finite, and which of those are faults."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal

from monai_nanguard.checkpoints.formats import UnknownFormat, read_contents
from monai_nanguard.checkpoints.stored_tensors import StoredTensor, children_of, find_tensors
from monai_nanguard.tensors import values

Kind = Literal["weight", "running statistic", "optimizer state", "mask", "score"]

RUNNING_STATISTICS = ("running_mean", "running_var")
_COUNTERS = ("global_step", "iteration", "current_epoch", "epoch", "step", "iter")
_METRIC_WORDS = {"score", "scores", "metric", "metrics", "loss", "losses", "dice", "hausdorff", "history", "logging"}
_SCALAR_WORDS = _METRIC_WORDS | {"best", "worst", "min", "max", "callbacks", "loops"}
_SCALAR_WORDS |= {"lowest", "highest", "val", "valid", "validation"}


class DamagedCheckpoint(Exception):
    """The file starts as a checkpoint, and cannot be read to its end."""


@dataclass(frozen=True)
class TensorFinding:
    """A tensor with NaN or Inf, a running variance with negative values, or huge weights. Each number counts elements.

    Attributes:
        kind: "weight" is also every tensor that is not shown to be one of the others.
        huge: The finite values of a kernel or matrix that float16 cannot hold. Trained ones stay far below that,
            and a few such layers in a row overflow float32 too.
    """

    tensor: StoredTensor
    kind: Kind
    nan: int
    inf: int
    negative: int
    huge: int

    @property
    def is_fault(self) -> bool:
        """Whether training or inference from this file would suffer."""
        return self.kind not in ("mask", "score")


@dataclass(frozen=True)
class Checkpoint:
    """What one file holds.

    Attributes:
        modified: When it was last written, in seconds since 1970.
        counters: How far training had come, by the checkpoint's own names, such as `{"iteration": 300}`.
    """

    path: Path
    modified: float
    counters: dict[str, int]
    tensors: list[StoredTensor] = field(repr=False)
    findings: list[TensorFinding]

    @property
    def faults(self) -> list[TensorFinding]:
        """The findings that make it unsound."""
        return [finding for finding in self.findings if finding.is_fault]

    @cached_property
    def by_parent(self) -> dict[str, list[StoredTensor]]:
        """The tensors of each layer, and of each parameter's optimizer state."""
        groups: dict[str, list[StoredTensor]] = {}
        for tensor in self.tensors:
            groups.setdefault(tensor.parent, []).append(tensor)
        return groups


def check(path: Path) -> Checkpoint:
    """Read every floating-point tensor of a file once, a few megabytes at a time.

    Raises:
        UnknownFormat: If `torch.save` did not write it, or it holds no tensor.
        DamagedCheckpoint: If it is cut off or garbled.
        OSError: If it cannot be opened.
    """
    with path.open("rb") as stream:
        try:
            contents = read_contents(stream)
            tensors = list(find_tensors(contents))
            findings = [finding for tensor in tensors if (finding := _examine(tensor, stream))]
        except UnknownFormat:
            raise
        except Exception as error:  # Garbled bytes can make a parser raise anything.
            raise DamagedCheckpoint(f"{type(error).__name__}: {error}") from error
    if not tensors:
        raise UnknownFormat("it holds no tensor")
    return Checkpoint(path, path.stat().st_mtime, _counters(contents), tensors, findings)


def _examine(tensor: StoredTensor, stream: IO[bytes]) -> TensorFinding | None:
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return None
    nan = inf = negative = huge = 0
    is_kernel = tensor.key.endswith("weight") and len(tensor.shape) > 1 and tensor.owner != "optimizer"
    for part in tensor.parts(stream):
        if not values.all_finite(part):
            counts = values.count_non_finite(part)
            nan, inf = nan + counts[0], inf + counts[1]
        if tensor.key == "running_var":
            negative += values.count_where(part, lambda block: (block < 0) & (block > -math.inf))
        if is_kernel and not values.fits_half(part):
            huge += values.count_where(part, values.beyond_half)
    if not (nan or inf or negative or huge):
        return None
    totals = (count * tensor.repeats for count in (nan, inf, negative, huge))
    return TensorFinding(tensor, _kind(tensor, bool(nan), stream), *totals)


def _kind(tensor: StoredTensor, has_nan: bool, stream: IO[bytes]) -> Kind:
    if tensor.owner == "optimizer":
        return "optimizer state"
    if tensor.key in RUNNING_STATISTICS:
        return "running statistic"
    if _is_score(tensor, has_nan):
        return "score"
    return "mask" if not has_nan and _is_mask(tensor, stream) else "weight"


def _is_score(tensor: StoredTensor, has_nan: bool) -> bool:
    """A best score starts at Inf, and the Dice of an empty mask is NaN. In a network, only the first is harmless."""
    if tensor.key.endswith(("weight", "weights", "bias")) or len(tensor.shape) > 1:
        return False
    if tensor.owner == "network":
        return not has_nan and bool(_words(tensor.key) & _SCALAR_WORDS)
    return bool(_words(tensor.name) & (_SCALAR_WORDS if tensor.size == 1 else _METRIC_WORDS))


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _is_mask(tensor: StoredTensor, stream: IO[bytes]) -> bool:
    """Whether its Inf are all negative, and it is called a mask or holds only zeros besides."""
    if tensor.key.endswith("weight") or (tensor.key.endswith("bias") and len(tensor.shape) < 2):
        return False  # A bias may start as zeros.
    is_named = tensor.key.lower().endswith(("mask", "masks"))

    def is_out_of_place(block: Any) -> Any:
        return block == math.inf if is_named else (block != 0) & (block != -math.inf)

    return not any(values.count_where(part, is_out_of_place) for part in tensor.parts(stream))


def _counters(contents: Any) -> dict[str, int]:
    top = children_of(contents)
    entries = {**children_of(top.get("trainer")), **top}  # ignite keeps the counter in the engine's state.
    return {name: entries[name] for name in _COUNTERS if isinstance(entries.get(name), int)}


def newest(checkpoints: Sequence[Checkpoint]) -> tuple[Checkpoint, str | None]:
    """The latest by a counter that they all have, and its name. Copying changes a file's time, so that comes second."""
    counter = next((name for name in _COUNTERS if all(name in each.counters for each in checkpoints)), None)
    return max(checkpoints, key=lambda each: (each.counters[counter] if counter else 0, each.modified)), counter
