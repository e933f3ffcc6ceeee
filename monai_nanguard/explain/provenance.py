"""Follows non-finite values through a replay, so that a bad result leads back to the operator that made them."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from monai_nanguard import torch_compat
from monai_nanguard.errors import causes
from monai_nanguard.explain.places import Place, Places
from monai_nanguard.explain.sandbox import Sandbox, bytes_of, memory_of
from monai_nanguard.incidents.records import Origin
from monai_nanguard.tensors.exceptions import is_numerical
from monai_nanguard.tensors.memory import bare, can_be_non_finite
from monai_nanguard.tensors.nests import tensors_in
from monai_nanguard.tensors.values import all_finite, count_non_finite, finite_range

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize"}
_OVERWRITERS = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random"}
_MASKERS = {"masked_fill", "full", "full_like", "new_full", "fill", "scalar_tensor", "where", "index_fill"}
_MASKERS |= {"constant_pad_nd", "scatter", "threshold"}
_POLES = {"log", "log2", "log10", "log1p", "xlogy", "logit", "div", "reciprocal", "rsqrt", "atanh", "lgamma"}
_POLES |= {"digamma", "addcdiv", "linalg_inv_ex", "_linalg_slogdet", "logit_backward", "_ctc_loss"}
_POLES |= {"erfinv", "special_ndtri", "polygamma"}
_FACTORIZATIONS = ("linalg", "cholesky")
_TINY_MAP, _FLAT_MAP = 16, 100.0  # Values in a channel, and one over their standard deviation.
_UNWRITTEN = 0xFF  # In every float type these bytes are a NaN, of a pattern that arithmetic seldom makes.
_LARGE = 1e15  # Beyond this, a sum of squares can overflow float32.


@dataclass(frozen=True)
class Blame:
    """The operator at the root of some non-finite values.

    Attributes:
        kind: `"singular"` on ordinary values; `"overflow"`; `"given"` a NaN or Inf that no operator made;
            `"mask"`, an Inf put there on purpose; `"unmasked"`, the first operator that such an Inf ruined;
            `"uninitialized"` memory; `"batch"`, no operator but the batch; `"refused"`, one that raised.
        order: Its position among the replay's operators.
        forward_order: That of the forward operator that it belongs to.
        largest: The largest finite magnitude among its inputs.
        rows: The length of the result's first axis, and the rows that are not finite.
        memory: For `"batch"`, the memory of the batch's tensor.
        given_count: How many non-finite values it was handed, if no operator of the replay made them.
        is_compiled: Whether it lies in code that runs compiled outside a replay.
        lowest: The lowest finite value of its first input.
        had_zeros: Whether its module got only zeros, for the samples at which it failed.
    """

    kind: str
    origin: Origin
    order: int
    dtype: torch.dtype
    largest: float = 0.0
    rows: tuple[int, tuple[int, ...]] = (0, ())
    memory: int | None = None
    forward_order: int = 0
    given_count: int = 0
    is_compiled: bool = False
    lowest: float = 0.0
    had_zeros: bool = False


@dataclass(frozen=True)
class _Input:
    """A non-finite input of an operator, and where it came from, if from this replay."""

    tensor: Tensor
    has_nan: bool
    whole: bool
    blame: Blame | None

    @property
    def is_mask(self) -> bool:
        return not self.has_nan and (self.blame is None or self.blame.kind == "mask")


class Provenance(Sandbox):
    """Remembers, for each non-finite tensor of a replay, which operator is to blame.

    Blame travels with the values. An Inf that is masked out or overwritten takes its blame with it.

    Args:
        from_batch: The batch's non-finite tensors.

    Attributes:
        refusal: The function that raised on finite values, as linear algebra does on a singular matrix.
        flat_batch_norm: Whether BatchNorm took its statistics from one flat or tiny feature map.
    """

    def __init__(self, networks: Sequence[nn.Module], from_batch: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.refusal: Blame | None = None
        self.flat_batch_norm = False
        self._places = Places(networks)
        self._blame = {
            memory_of(tensor): Blame("batch", Origin("", ""), 0, tensor.dtype, memory=memory_of(tensor))
            for tensor in from_batch
        }
        self._forward_places: dict[int, tuple[Place, int, bool]] = {}
        self._factorization = ""
        self._last_inspected: Blame | None = None
        self._latest: Blame | None = None
        self._padded: set[int] = set()
        self._count = 0

    def blame_of(self, results: Iterable[Any]) -> Blame | None:
        """The earliest blame of these bad results. A float or an exception goes back to the last tensor read."""
        found = [self._blame_for(result) if isinstance(result, Tensor) else self._last_inspected for result in results]
        return min((c for c in found if c and c.kind != "mask"), key=lambda blame: blame.order, default=None)

    def note_error(self, error: Exception) -> None:
        link = next((link for link in reversed(causes(error)) if is_numerical(link)), None)
        if link is not None:
            frames = list(traceback.walk_tb(link.__traceback__))[::-1]
            owner = frames[0][0].f_locals.get("self")
            function = next((name for frame, _ in frames if not (name := frame.f_code.co_name).startswith("_")), "")
            if isinstance(link, torch.linalg.LinAlgError):
                function = self._factorization
            name = type(owner).__name__ if isinstance(owner, torch.distributions.Distribution) else function
            self.refusal = Blame("refused", Origin("forward", name, *self._places.of(frames)), 0, torch.float32)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        self._count += 1
        name = op.overloadpacket.__name__.removeprefix("_foreach_").rstrip("_")
        if torch_compat.running_node() is None:
            # An operator's autograd node has just taken the latest sequence number.
            number = torch_compat.latest_node_number()
            if number not in self._forward_places:
                self._forward_places[number] = self._here()
        if op.is_view:
            if name == "lift_fresh":  # A new constant may sit where a blamed tensor used to be.
                self._blame.pop(memory_of(args[0]), None)
            return op(*args, **kwargs)
        inputs = [tensor for tensor in tensors_in([*args, *kwargs.values()]) if can_be_non_finite(tensor)]
        if "attention" in name and "backward" in name:
            inputs = [tensor for tensor in inputs if memory_of(tensor) not in self._padded]
        if inputs and any(part in name for part in _FACTORIZATIONS):  # A later operator raises for it.
            self._factorization = name.lstrip("_").removesuffix("_ex")
            self._note_inspection(inputs)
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
        if name.endswith("batch_norm") and len(args[0]) == 1 and len(outputs) > 2 and outputs[2].numel():
            self.flat_batch_norm |= args[0][0, 0].numel() <= _TINY_MAP or bool(outputs[2].min() > _FLAT_MAP)
        if not outputs and self._blame:
            self._note_inspection(inputs)
        if "attention" in name and "backward" not in name:  # Fused kernels pad their logsumexp with Inf.
            self._padded.update(map(memory_of, outputs[1:]))
            del outputs[1:]
        for output in outputs:
            if name in _ALLOCATORS:
                self._blame[memory_of(output)] = self._blame_here("uninitialized", name, output)
                if name != "resize" and not all_finite(output):
                    bytes_of(output.untyped_storage()).fill_(_UNWRITTEN)
            elif carried and (_starts_with_nan(output) or (written and not all_finite(output))):
                self._blame[memory_of(output)] = carried
            elif not all_finite(output):
                bad = [found for found in (*before, *map(self._examine, inputs)) if found]
                self._blame[memory_of(output)] = blame = self._judge(
                    op, name, [*args, *kwargs.values()], inputs, bad, output
                )
                self._latest = self._latest if blame.kind in ("mask", "uninitialized") else blame
            elif not written:
                self._blame.pop(memory_of(output), None)
        return result

    def _blame_for(self, tensor: Tensor) -> Blame | None:
        """The blame of a non-finite tensor."""
        blame = self._blame.get(memory_of(tensor))
        if blame and blame.kind == "uninitialized" and not _has_unwritten(tensor):
            return self._latest  # A kernel such as Triton's filled it through a pointer, from inputs that nobody saw.
        return blame

    def _carried(self, inputs: list[Tensor]) -> Blame | None:
        """A short cut for all that comes after a fault, where a glance at one element shows a NaN with one blame."""
        blamed = ((self._blame.get(memory_of(tensor)), tensor) for tensor in inputs if self._blame)
        blames = {blame for blame, tensor in blamed if blame and _starts_with_nan(tensor)}
        blame = blames.pop() if len(blames) == 1 else None
        return blame if blame and blame.kind not in ("mask", "uninitialized") else None

    def _examine(self, tensor: Tensor, copy: bool = False) -> _Input | None:
        nan, inf = count_non_finite(tensor)
        if not nan and not inf:
            return None
        blame = self._blame_for(tensor)
        return _Input(tensor.to("cpu", copy=True) if copy else tensor, nan > 0, nan + inf == tensor.numel(), blame)

    def _note_inspection(self, inputs: list[Tensor]) -> None:
        for tensor in inputs:
            blame = self._blame.get(memory_of(tensor))
            # A loss looks at a target's NaN in order to leave it out.
            if blame and blame.kind not in ("mask", "batch") and not all_finite(tensor):
                self._last_inspected = blame

    def _judge(
        self, op: Any, name: str, args: list[Any], inputs: list[Tensor], bad: list[_Input], out: Tensor
    ) -> Blame:
        nan, inf = count_non_finite(out)
        if nan and any(found.has_nan for found in bad):
            bad = [found for found in bad if found.has_nan]
        elif bad and _fails_elsewhere(op, bad, out, nan > 0):
            bad = []
        inherited = [found.blame for found in bad if found.blame and not found.is_mask]
        if inherited:
            return min(inherited, key=lambda blame: (blame.kind == "uninitialized", blame.order))
        blame = replace(self._blame_here("given", name, out), rows=_bad_rows(out))
        if bad:
            count = bad[0].blame.given_count if bad[0].blame else sum(count_non_finite(bad[0].tensor))
            blame = replace(blame, given_count=count)
        if bad and all(found.is_mask for found in bad):
            ruined = nan or (inf == out.numel() and not all(found.whole for found in bad))
            return replace(blame, kind="unmasked" if ruined else "mask")
        if bad:
            return blame
        if any(isinstance(arg, float) and not math.isfinite(arg) for arg in args) and "norm" not in name:
            return replace(blame, kind="mask") if name in _MASKERS and not nan else blame
        largest = max(map(_largest, inputs), default=0.0)
        root = name == "pow" and not (isinstance(args[1], int | float) and args[1] >= 1) and isinstance(args[0], Tensor)
        singular = largest < _LARGE and (nan or name in _POLES or root)
        if not singular:
            return replace(blame, kind="overflow", largest=largest)
        lowest = (finite_range(bare(inputs[0], stored_only=True)) or (0.0,))[0] if inputs else 0.0
        had_zeros = blame.origin.phase == "forward" and _is_zero_at(self._places.input_of_module(), blame.rows)
        return replace(blame, kind="singular", largest=largest, lowest=lowest, had_zeros=had_zeros)

    def _blame_here(self, kind: str, name: str, output: Tensor) -> Blame:
        node = torch_compat.running_node()
        place, order, is_compiled = (
            self._forward_places.get(node[1], ((None, None), 0, False)) if node else self._here()
        )
        origin = Origin("backward", node[0], *place) if node else Origin("forward", name, *place)
        return Blame(kind, origin, self._count, output.dtype, forward_order=order, is_compiled=is_compiled)

    def _here(self) -> tuple[Place, int, bool]:
        return self._places.current(), self._count, torch_compat.is_in_compiled_code(sys._getframe())


def _is_zero_at(tensor: Tensor | None, bad_rows: tuple[int, tuple[int, ...]]) -> bool:
    if tensor is None or tensor.layout != torch.strided or not (tensor.ndim and tensor.numel()):
        return False
    values, (length, rows) = bare(tensor), bad_rows
    return not (values[list(rows)] if rows and length == len(values) and values.ndim > 1 else values).any()


def _has_unwritten(tensor: Tensor) -> bool:
    elements = bytes_of(tensor.untyped_storage()).cpu().view(-1, tensor.element_size())
    return bool((elements == _UNWRITTEN).all(dim=1).any())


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
    return max(map(abs, finite_range(bare(tensor, stored_only=True)) or (0.0,)))


def _bad_rows(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    if tensor.layout != torch.strided or not tensor.ndim or len(tensor) > 1024:
        return 0, ()
    rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(dim=1)
    return len(tensor), tuple(rows.nonzero().flatten().tolist())
