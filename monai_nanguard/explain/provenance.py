"""Follows non-finite values through a replay, so that a bad result leads back to the operator that made them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from monai_nanguard.explain.places import Place, Places
from monai_nanguard.explain.sandbox import Sandbox, memory_of, tensors_in
from monai_nanguard.incidents.records import Origin
from monai_nanguard.tensors.fused import stored_values
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.values import all_finite, count_non_finite

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize"}
_OVERWRITERS = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random"}
_MASKERS = {"masked_fill", "full", "full_like", "new_full", "fill", "scalar_tensor", "where", "index_fill"}
_MASKERS |= {"constant_pad_nd", "scatter", "threshold"}
_POLES = {"log", "log2", "log10", "log1p", "xlogy", "logit", "div", "reciprocal", "rsqrt", "atanh", "lgamma"}
_POLES |= {"digamma", "addcdiv", "linalg_inv_ex", "_linalg_slogdet", "logit_backward", "_ctc_loss"}
_LARGE = 1e15  # Beyond this, a sum of squares can overflow float32.


@dataclass(frozen=True)
class Culprit:
    """The operator at the root of some non-finite values.

    Attributes:
        kind: `"singular"` on ordinary values; `"overflow"`; `"given"` a NaN or Inf that no operator made;
            `"mask"`, an Inf put there on purpose; `"unmasked"`, the first operator that such an Inf ruined;
            `"uninitialized"` memory.
        order: Its position among the replay's operators.
        largest: The largest finite magnitude among its inputs.
        rows: The length of the result's first axis, and the rows that are not finite.
        memory: For `"given"`, the memory of the tensor that it was given.
    """

    kind: str
    origin: Origin
    order: int
    dtype: torch.dtype
    largest: float = 0.0
    rows: tuple[int, tuple[int, ...]] = (0, ())
    memory: int | None = None


@dataclass(frozen=True)
class _Input:
    """A non-finite input of an operator, and where it came from, if from this replay."""

    tensor: Tensor
    has_nan: bool
    whole: bool
    culprit: Culprit | None

    @property
    def is_mask(self) -> bool:
        return not self.has_nan and (self.culprit is None or self.culprit.kind == "mask")


class Provenance(Sandbox):
    """Remembers, for each non-finite tensor of a replay, which operator is to blame.

    Blame travels with the values. An Inf that is masked out or overwritten takes its blame with it.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self._places = Places(networks)
        self._blame: dict[int, Culprit] = {}
        self._forward_places: dict[int, Place] = {}
        self._last_inspected: Culprit | None = None
        self._count = 0

    def culprit_of(self, results: Iterable[Any]) -> Culprit | None:
        """The earliest culprit of these bad results. A float or an exception goes back to the last tensor read."""
        found = [
            self._blame.get(memory_of(result)) if isinstance(result, Tensor) else self._last_inspected
            for result in results
        ]
        return min((c for c in found if c and c.kind != "mask"), key=lambda culprit: culprit.order, default=None)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        self._count += 1
        name = op.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
        if torch._C._current_autograd_node() is None:
            # An operator's autograd node has just taken the latest sequence number.
            number = torch.autograd._get_sequence_nr() - 1
            if number not in self._forward_places:
                self._forward_places[number] = self._places.current()
        if op.is_view:
            if name == "lift_fresh":  # A new constant may sit where a blamed tensor used to be.
                self._blame.pop(memory_of(args[0]), None)
            return op(*args, **kwargs)
        inputs = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if can_be_non_finite(tensor)]
        if name == "where" and len(args) == 3 and self._blame:
            inputs = _chosen(*args)
        # Batch normalization writes its running statistics without declaring it.
        statistics = list(tensors_in(args[3:5])) if name.endswith("batch_norm") else []
        changed = {id(tensor) for tensor in (*written, *statistics)}
        # What an in-place operator overwrites cannot be examined afterwards.
        keep = name not in _OVERWRITERS and name not in _ALLOCATORS
        read = [tensor for tensor in inputs if keep or id(tensor) not in changed]
        carried = self._carried(read)
        before = [] if carried else [self._examine(tensor, copy=True) for tensor in read if id(tensor) in changed]
        try:
            result = op(*args, **kwargs)
        except RuntimeError:
            self._note_inspection(inputs)
            raise
        inputs = [tensor for tensor in inputs if id(tensor) not in changed]
        outputs = [tensor for tensor in tensors_in([written or result, statistics]) if can_be_non_finite(tensor)]
        if not outputs and self._blame:
            self._note_inspection(inputs)
        for output in outputs:
            if name in _ALLOCATORS:
                self._blame[memory_of(output)] = Culprit("uninitialized", self._origin(name), self._count, output.dtype)
            elif carried and (_starts_with_nan(output) or (written and not all_finite(output))):
                self._blame[memory_of(output)] = carried
            elif not all_finite(output):
                bad = [found for found in (*before, *map(self._examine, inputs)) if found]
                self._blame[memory_of(output)] = self._judge(op, name, [*args, *kwargs.values()], inputs, bad, output)
            elif not written:
                self._blame.pop(memory_of(output), None)
        return result

    def _carried(self, inputs: list[Tensor]) -> Culprit | None:
        """A short cut for all that comes after a fault, where a glance at one element shows a NaN with one culprit."""
        blamed = ((self._blame.get(memory_of(tensor)), tensor) for tensor in inputs if self._blame)
        culprits = {culprit for culprit, tensor in blamed if culprit and _starts_with_nan(tensor)}
        culprit = culprits.pop() if len(culprits) == 1 else None
        return culprit if culprit and culprit.kind not in ("mask", "uninitialized") else None

    def _examine(self, tensor: Tensor, copy: bool = False) -> _Input | None:
        nan, inf = count_non_finite(tensor)
        if not nan and not inf:
            return None
        culprit = self._blame.get(memory_of(tensor))
        return _Input(tensor.clone() if copy else tensor, nan > 0, nan + inf == tensor.numel(), culprit)

    def _note_inspection(self, inputs: list[Tensor]) -> None:
        for tensor in inputs:
            culprit = self._blame.get(memory_of(tensor))
            if culprit and culprit.kind != "mask" and not all_finite(tensor):
                self._last_inspected = culprit

    def _judge(
        self, op: Any, name: str, args: list[Any], inputs: list[Tensor], bad: list[_Input], out: Tensor
    ) -> Culprit:
        nan, inf = count_non_finite(out)
        if nan and any(found.has_nan for found in bad):
            bad = [found for found in bad if found.has_nan]
        elif bad and _fails_elsewhere(op, bad, out, nan > 0):
            bad = []
        inherited = [found.culprit for found in bad if found.culprit and not found.is_mask]
        if inherited:
            return min(inherited, key=lambda culprit: (culprit.kind == "uninitialized", culprit.order))
        culprit = Culprit("given", self._origin(name), self._count, out.dtype, rows=_bad_rows(out))
        if bad and all(found.is_mask for found in bad):
            ruined = nan or (inf == out.numel() and not all(found.whole for found in bad))
            memory = bad[0].culprit.memory if bad[0].culprit else memory_of(bad[0].tensor)
            return replace(culprit, kind="unmasked" if ruined else "mask", memory=memory)
        if bad:
            return replace(culprit, memory=memory_of(bad[0].tensor))
        if any(isinstance(arg, float) and not math.isfinite(arg) for arg in args) and "norm" not in name:
            return replace(culprit, kind="mask") if name in _MASKERS and not nan else culprit
        largest = max(map(_largest, inputs), default=0.0)
        root = name == "pow" and not (isinstance(args[1], int | float) and args[1] >= 1) and isinstance(args[0], Tensor)
        singular = largest < _LARGE and (nan or name in _POLES or root)
        return replace(culprit, kind="singular" if singular else "overflow", largest=largest)

    def _origin(self, name: str) -> Origin:
        node = torch._C._current_autograd_node()
        if node is None:
            return Origin("forward", name, *self._places.current())
        return Origin("backward", node.name(), *self._forward_places.get(node._sequence_nr(), (None, None)))


def _starts_with_nan(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_complex():
        return False
    return math.isnan(tensor.as_strided((), ()).item())


def _chosen(condition: Tensor, *branches: Any) -> list[Tensor]:
    """The branches from which `where` takes non-finite values. The other often holds harmless ones."""
    pairs = zip(branches, (condition, condition.logical_not()), strict=True)
    return [b for b, taken in pairs if isinstance(b, Tensor) and (taken & ~b.isfinite().to(taken.device)).any()]


def _fails_elsewhere(op: Any, bad: list[_Input], output: Tensor, has_nan: bool) -> bool:
    """Whether an elementwise operator failed at a place where its inputs were fine, whatever Inf they hold."""
    if torch.Tag.pointwise not in op.tags or any(t.layout != torch.strided for t in (output, *(b.tensor for b in bad))):
        return False
    fresh = output.isnan() if has_nan else output.isinf()
    for found in bad:
        fresh = fresh & found.tensor.isfinite().to(fresh.device)
    return bool(fresh.any())


def _largest(tensor: Tensor) -> float:
    values = stored_values(tensor)
    return float(values.abs().nan_to_num(0.0, 0.0).max()) if values.numel() else 0.0


def _bad_rows(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    if tensor.layout != torch.strided or not tensor.ndim or len(tensor) > 1024:
        return 0, ()
    rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(dim=1)
    return len(tensor), tuple(rows.nonzero().flatten().tolist())
