"""What a step of an unedited loop worked on: its batch, and its calls, which can be run again without the loop."""

from __future__ import annotations

import builtins
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Batch
from monai_nanguard.batches.traits import measure
from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.state.step_start import RandomState
from monai_nanguard.step.step import length_of
from monai_nanguard.tensors.fused import is_finite_on_host
from monai_nanguard.tensors.memory import bare
from monai_nanguard.tensors.nests import Path, batch_versions, leaves, map_leaves, shallow_copy
from monai_nanguard.tensors.values import all_finite
from monai_nanguard.torch_compat import open_autocasts

_MOST_MODULE_CALLS = 64
_MOST_LOADERS = 8
_MOST_CALLS = 2048
_PLUMBING = ("torch", "monai_nanguard", "contextlib", "monai.data.meta_tensor")


class _Made(float):
    """The number of a tensor that an earlier call returned. It is a float, so that containers treat it as a leaf."""


@dataclass(frozen=True)
class _Given:
    """A tensor from outside the recorded calls. It `is_derived` if the loop computed it from a network's output."""

    tensor: Tensor
    needs_gradient: bool
    is_derived: bool


@dataclass(frozen=True)
class _RecordedCall:
    function: Callable[..., Any]
    arguments: Any
    given: dict[Path, _Given]
    autocasts: dict[str, torch.dtype]
    with_grad: bool
    random: RandomState | None
    source: tuple[str, int]
    results: dict[Path, int]


class Recording:
    """The calls of one step. It keeps their arguments, and none of their results.

    Attributes:
        frozen: The frozen networks that were called before the step began, as an encoder of the batch is.
    """

    def __init__(self) -> None:
        self._calls: list[_RecordedCall] = []
        self._made: dict[int, tuple[weakref.ref[Tensor], int, bool]] = {}
        self.frozen: list[nn.Module] = []
        self._count = 0
        self._roots: list[int | None] = []
        self.module_calls = 0

    @property
    def is_full(self) -> bool:
        return self.module_calls >= _MOST_MODULE_CALLS or len(self._calls) >= _MOST_CALLS

    def note_call(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        draws: bool = True,
        random: RandomState | None = None,
    ) -> _RecordedCall | None:
        """Record a call before it runs. Afterwards, pass the returned record and the call's output to `note_result`.

        Args:
            draws: Whether the call may draw random numbers.
            random: The random state, if it has just been copied anyway.
        """
        if self.is_full:
            return None
        self.module_calls += isinstance(function, nn.Module)
        given: dict[Path, _Given] = {}

        def change(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or isinstance(leaf, nn.Parameter):
                return leaf
            if (number := self._number_of(leaf)) is not None:
                return _Made(number)
            with torch_compat.without_subclasses():
                given[path] = _Given(leaf.detach(), leaf.requires_grad, leaf.grad_fn is not None)
            # A MetaTensor's metadata names its file.
            return given[path].tensor if given[path].needs_gradient else leaf

        arguments = map_leaves((args, kwargs), change)
        if draws and random is None:
            random = RandomState(list({item.tensor.device for item in given.values()}))
        call = _RecordedCall(
            function, arguments, given, open_autocasts(), torch.is_grad_enabled(), random, _source(), {}
        )
        self._calls.append(call)
        return call

    def note_result(self, call: _RecordedCall | None, result: Any) -> None:
        for path, leaf in leaves(result) if call else ():
            if call and isinstance(leaf, Tensor):
                self._count += 1
                call.results[path] = self._count
                self._made[id(leaf)] = weakref.ref(leaf), self._count, leaf.requires_grad

    def forget_if_useless(self, call: _RecordedCall | None) -> None:
        """Drop a function's call that made no tensor and changed none."""
        if call and not call.results and getattr(call.function, "__name__", "") != "__setitem__":
            self._calls.pop()

    def note_loss(self, loss: Any) -> None:
        self._roots += [self._number_of(leaf) for _, leaf in leaves(loss) if isinstance(leaf, Tensor)]

    def _number_of(self, tensor: Tensor) -> int | None:
        """A custom `Function` shows only its forward calls, and then gives their result a gradient of its own."""
        reference, number, had_gradient = self._made.get(id(tensor), (lambda: None, None, False))
        return number if reference() is tensor and tensor.requires_grad == had_gradient else None

    def inputs(self) -> list[Tensor]:
        """The tensors that the loop gave to the calls, as far as they do not come from a network."""
        found = {}
        for call in self._calls:
            originals = dict(leaves(call.arguments))
            for path, given in call.given.items():
                if not given.is_derived and given.tensor.ndim:
                    found[id(originals[path])] = originals[path]
        return list(found.values())

    def again(self, batch: Any) -> ReplayableStep | NoReplay:
        """Return a replay of the recorded calls, or `NoReplay`. A replay may replace the tensors of `batch`."""
        if not self._calls:
            return NoReplay.NOT_RECORDED
        givens, fields = [given for call in self._calls for given in call.given.values()], list(leaves(batch))
        places = {id(given): [] if given.is_derived else _places_of(given.tensor, fields) for given in givens}
        # What the loop derived from a bad output would stay bad in every experiment. A frozen network's has no graph.
        after_frozen = [given for call in self._calls[len(self.frozen) :] for given in call.given.values()]
        derived = [one for one in givens if one.is_derived] + [
            one for one in after_frozen if self.frozen and not places[id(one)]
        ]
        stale = {id(given) for given in derived if not all_finite(given.tensor)}
        has_gaps = stale or any(given.is_derived for given in givens)
        is_whole = bool(self._roots) and None not in self._roots and not has_gaps and not self.is_full
        return ReplayableStep(
            lambda batch: self._run(dict(leaves(batch)), places, stale), is_whole=is_whole, networks=tuple(self.frozen)
        )

    def _run(self, batch: dict[Path, Any], places: dict[int, list[Path]], stale: set[int]) -> Any:
        made: dict[int, Tensor] = {}
        unused: set[int] = set()
        outputs: list[Tensor] = []
        cut_off: list[Tensor] = []  # No gradient gets from these to the weights.
        for call in self._calls:
            numbers = {int(leaf) for _, leaf in leaves(call.arguments) if isinstance(leaf, _Made)}
            if not (stale.isdisjoint(map(id, call.given.values())) and numbers <= made.keys()):
                continue

            def change(path: Path, leaf: Any, call: _RecordedCall = call) -> Any:
                if path not in call.given:
                    return made[int(leaf)] if isinstance(leaf, _Made) else leaf
                given = call.given[path]
                parts = [torch.as_tensor(batch[place]) for place in places[id(given)]] or [leaf]
                tensor = parts[0] if parts[0].ndim == given.tensor.ndim else torch.stack(parts)
                tensor = tensor.to(given.tensor.device, given.tensor.dtype)
                if not given.needs_gradient:
                    return tensor
                cut_off.append(tensor.detach().requires_grad_())
                return cut_off[-1].clone()

            result = dict(leaves(_repeat(call, change)))
            new = {number: result[path] for path, number in call.results.items() if path in result}
            made.update(new)
            unused = unused - numbers | new.keys()
            outputs += new.values() if isinstance(call.function, nn.Module) else []
        roots = [made[number] for number in self._roots if number in made]
        ends = roots if len(roots) == len(self._roots) else [made[number] for number in sorted(unused)]
        ends = [end for end in ends if end.requires_grad and end.numel()]
        if ends and self._roots and all(map(all_finite, ends)):
            torch.autograd.backward(ends, [torch.full_like(end, 1 / end.numel()) for end in ends])
        is_loss = ends and roots and len(roots) == len(self._roots)
        gradients = [tensor.grad for tensor in cut_off if tensor.grad is not None] if is_loss else []
        return [*ends, *gradients] if is_loss else [*outputs, *ends]


def _places_of(tensor: Tensor, fields: list[tuple[Path, Any]]) -> list[Path]:
    """Return the batch's paths to `tensor`, or to the samples that were stacked into `tensor`, or else `[]`."""
    for parts in ([tensor], tensor if tensor.ndim > 1 and len(tensor) <= len(fields) else ()):
        found = [next((path for path, leaf in fields if is_copy(part, leaf)), None) for part in parts]
        if found and None not in found:
            return [path for path in found if path is not None]
    return []


def _repeat(call: _RecordedCall, change: Callable[[Path, Any], Any]) -> Any:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(call.with_grad))
        args, kwargs = map_leaves(call.arguments, change)
        for kind in {*open_autocasts(), *call.autocasts}:
            stack.enter_context(torch.autocast(kind, call.autocasts.get(kind), enabled=kind in call.autocasts))
        if call.random:
            call.random.restore()
        # The origin is read from the call stack, so the call is made from a frame that has the loop's file and line.
        code = _CALL.__code__.replace(co_filename=call.source[0], co_firstlineno=call.source[1])
        return FunctionType(code, {"__builtins__": builtins})(call.function, args, kwargs)


_CALL = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731  # It must be all on one line.


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _source() -> tuple[str, int]:
    for frame in _frames():
        module = str(frame.f_globals.get("__name__"))
        if module not in _PLUMBING and module.partition(".")[0] not in _PLUMBING:
            return frame.f_code.co_filename, frame.f_lineno
    return __file__, 1


def is_copy(tensor: Tensor, other: Any) -> bool:
    """Whether a tensor holds the same values as a leaf of a batch, from which it may have been moved or cast."""
    if not isinstance(other, Tensor) or tensor.shape != other.shape or tensor.layout != other.layout:
        return False
    ours = bare(tensor)
    theirs = bare(other).to(ours.device, ours.dtype)
    return bool(((ours == theirs) | ((ours != ours) & (theirs != theirs))).all())


class Batches:
    """The last batches that loaders gave to the loop. A loop may fetch ahead, or zip several loaders.

    Attributes:
        current: The latest batch, for as long as its iteration lasts.
        source: The id of the iterator that gave the latest batch.
        count: How many batches have been fetched.
    """

    def __init__(self) -> None:
        self._recent: list[tuple[int | None, Any]] = []
        self._fresh = self.count = 0
        self._versions: list[int] = []
        self._loader: Callable[[], Any] = lambda: None
        self._has_bad_target: bool | None = None
        self.current: Any = None
        self.source: int | None = None

    def before_fetch(self, source: Any) -> None:
        self.current, self.source = None, id(source)
        self._loader = weakref.ref(source)  # An iterator's workers end when the loop drops it.
        if self._recent and any(not getattr(leaf, "is_cpu", True) for _, leaf in leaves(self._recent[-1][1])):
            self._recent.clear()  # The loop may have dropped it to make room on the device.

    def add(self, batch: Any) -> None:
        self.current, self._versions = shallow_copy(batch), batch_versions(batch)
        self._fresh, self._has_bad_target = self._fresh + 1, None
        # Keep the batches since the last step, one for each loader, and at least the previous batch.
        earlier = dict(self._recent[-max(min(self._fresh - 1, _MOST_LOADERS), 1) :])
        self._recent = [*earlier.items(), (self.source, self.current)]
        self.count += 1

    def has_bad_target(self) -> bool:
        """Whether a target of the current batch holds NaN or Inf. One on a device does not count: it costs a read."""
        if self._has_bad_target is None:
            # Finding the targets costs a small step more than a look at all its values.
            targets = () if is_finite_on_host(self.current) else Batch(self.current).with_role("target")
            self._has_bad_target = any(field.tensor.is_cpu and not all_finite(field.tensor) for field in targets)
        return self.current is not None and self._has_bad_target

    def pass_length(self) -> float:
        """The number of batches in one pass of the latest loader."""
        return length_of(self._loader())

    def note_step(self) -> None:
        self._fresh = 0

    def behind(self, inputs: Sequence[Tensor]) -> Any:
        """Return the batch from which a bad step's `inputs` came, or `None` if none is found."""
        newest_first = [batch for _, batch in reversed(self._recent)]
        fresh = newest_first[: self._fresh] if self.current is not None else []
        used = [
            b
            for b in newest_first
            if any(is_copy(given, leaf) for given in inputs[:_MOST_LOADERS] for _, leaf in leaves(b))
        ]
        # With one fresh batch and an older one in use, the loop fetches ahead, and the fresh one is not this step's.
        for batch in (*used, *(fresh if len(fresh) > 1 and not all(map(all_finite, inputs)) or not used else ())):
            if measure(batch).non_finite:
                return batch
        return next(iter(used or fresh), None)

    def was_changed(self, batch: Any) -> bool:
        """Whether this is the latest batch, and the loop has written to its tensors since it was fetched."""
        return batch is not None and batch is self.current and batch_versions(batch) != self._versions
