"""DDP after a bad step: a rank that left the step early catches up with the others' collectives."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from monai_nanguard import hooks, torch_compat
from monai_nanguard.errors import NanGuardError
from monai_nanguard.patching import Undo, patched
from monai_nanguard.ranks.votes import world_size
from monai_nanguard.tensors.fused import non_finite

_MOST_KNOWN = 16


def wrappers_of(networks: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    """The DDP wrappers that keep these networks in step, even where the guard was only given what is inside."""
    if world_size() == 1:
        return []
    if found := [m for network in networks for m in network.modules() if isinstance(m, DistributedDataParallel)]:
        return found
    own = {id(parameter) for network in networks for parameter in network.parameters()}
    alive = [value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel)]
    return [wrapper for wrapper in alive if not own or any(id(p) in own for p in wrapper.parameters())]


def refuse_join(wrappers: Sequence[Any]) -> None:
    if any(map(torch_compat.is_joining, wrappers)):
        raise NanGuardError(
            "DistributedDataParallel's join() cannot be guarded: a rank that has run out of batches would miss the "
            "guard's all-reduce. Give every rank the same number of batches, as DistributedSampler does."
        )


def reset_compression(wrappers: Sequence[Any]) -> None:
    """Clear NaN and Inf from PowerSGD's errors and factors, which would otherwise pass from step to step."""
    for state in (state for wrapper in wrappers for state in torch_compat.communication_states(wrapper)):
        for error in non_finite(getattr(state, "error_dict", {}).values()):
            error.zero_()
        factors = [getattr(state, name, {}) for name in ("p_memory_dict", "q_memory_dict")]
        if non_finite(tensor for table in factors for tensor in table.values()):
            for table in factors:
                table.clear()


class _Phase(Enum):
    FORWARD_BEGINS = auto()
    FORWARD_ENDS = auto()
    BACKWARD = auto()
    OWN_COLLECTIVE = auto()
    VOTE = auto()


class _Event(NamedTuple):
    """A point at which the ranks may communicate. `wrappers` take part, and `syncs` is false under `no_sync`."""

    kind: _Phase
    wrappers: tuple[Any, ...] = ()
    syncs: bool = False
    with_grad: bool = False


class Passes:
    """Notes the forward and backward passes of each step, so that this rank knows what the others do next."""

    def __init__(self, wrappers: Sequence[Any]) -> None:
        self._wrappers = wrappers
        self._known: set[tuple[_Event, ...]] = set()
        self._events: list[_Event] = []
        self._collectives = 0.0
        self._is_inside = False
        modules = (module for wrapper in wrappers for module in wrapper.modules())
        self._has_sync_batch_norm = any(isinstance(module, nn.SyncBatchNorm) for module in modules)

    def begin_step(self, undo: list[Undo]) -> None:
        if self._wrappers:
            refuse_join(self._wrappers)
            self._events, self._is_inside = [], False
            self._collectives = self._count()
            hooks.intercept(undo, DistributedDataParallel, torch_compat.DDP_BEFORE_FORWARD, self._before_forward)
            hooks.intercept(undo, DistributedDataParallel, torch_compat.DDP_AFTER_FORWARD, self._after_forward)

    def end_good_step(self) -> None:
        if self._events and len(self._known) < _MOST_KNOWN:
            self._known.add(tuple(self._events))

    def _count(self) -> float:
        return torch_compat.collectives_so_far(self._wrappers[0].process_group)

    @contextmanager
    def _noting(self, event: Callable[[], _Event]) -> Iterator[None]:
        if not self._wrappers:
            yield
            return
        self._note_own_collectives()
        self._is_inside = True
        yield
        self._events.append(event())
        self._is_inside, self._collectives = False, self._count()

    def _note_own_collectives(self) -> None:
        if self._count() != self._collectives:
            self._events.append(_Event(_Phase.OWN_COLLECTIVE))
            self._collectives = self._count()

    def _forward(self, kind: _Phase, call: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        with_grad = torch.is_grad_enabled()
        with self._noting(
            lambda: _Event(kind, (wrapper,), with_grad and wrapper.require_backward_grad_sync, with_grad)
        ):
            return call(wrapper, *args, **kwargs)

    @torch_compat.never_compiled
    def _before_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(_Phase.FORWARD_BEGINS, *args, **kwargs)

    @torch_compat.never_compiled
    def _after_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(_Phase.FORWARD_ENDS, *args, **kwargs)

    def backward(self) -> Any:
        """Return a context that notes a backward pass, and which of the DDP wrappers the pass reaches."""
        waiting = self._waiting()
        before = [_gradient_versions(wrapper) for wrapper in waiting] if len(self._wrappers) > 1 else None

        def event() -> _Event:
            reached = (w for index, w in enumerate(waiting) if before is None or _gradient_versions(w) != before[index])
            return _Event(_Phase.BACKWARD, tuple(reached))

        return self._noting(event)

    def vote(self) -> Any:
        """A context for one of the guard's own collectives."""
        return self._noting(lambda: _Event(_Phase.VOTE))

    def _waiting(self) -> list[Any]:
        """The wrappers that will average their gradients in the next backward pass."""
        waiting: dict[Any, bool] = {}
        for event in self._events:
            if event.kind is _Phase.BACKWARD or (event.kind is _Phase.FORWARD_BEGINS and event.with_grad):
                waiting.update(dict.fromkeys(event.wrappers, event.syncs))
        return [wrapper for wrapper, syncs in waiting.items() if syncs]

    def catch_up(self) -> bool:
        """Join the other ranks' collectives with zeros, up to their next vote. Returns False if this is impossible."""
        if not self._wrappers:
            return True
        self._note_own_collectives()
        plan = None if self._is_inside else self._plan()
        if plan is None or any(event.kind is _Phase.OWN_COLLECTIVE for event in plan):
            return False
        if plan and self._has_sync_batch_norm:
            return False
        for event in plan:
            _join_with_zeros(event)
        self._events += plan
        self._collectives = self._count()
        return True

    def _plan(self) -> tuple[_Event, ...] | None:
        done = tuple(self._events)
        rests = {known[len(done) :] for known in self._known if known[: len(done)] == done}
        plans = {rest[: [*rest, _Event(_Phase.VOTE)].index(_Event(_Phase.VOTE))] for rest in rests}
        if plans or not done:
            return plans.pop() if len(plans) == 1 else None
        # No step has gone this way yet. Nearly all go on with the end of the forward pass and one backward pass.
        ends = [done[-1]._replace(kind=_Phase.FORWARD_ENDS)] if done[-1].kind is _Phase.FORWARD_BEGINS else []
        waiting = () if done[-1].kind in (_Phase.BACKWARD, _Phase.VOTE) else tuple(self._waiting())
        return (*ends, _Event(_Phase.BACKWARD, waiting)) if waiting else tuple(ends)


def _gradient_versions(wrapper: Any) -> list[tuple[int, int]]:
    return [(id(p.grad), torch_compat.version_of(p.grad)) for p in wrapper.parameters() if p.grad is not None]


def _join_with_zeros(event: _Event) -> None:
    is_backward = event.kind is _Phase.BACKWARD
    with torch.set_grad_enabled(event.with_grad or is_backward):
        outputs: list[Tensor] = []
        for wrapper in event.wrappers:
            name = (
                torch_compat.DDP_BEFORE_FORWARD
                if event.kind is _Phase.FORWARD_BEGINS
                else torch_compat.DDP_AFTER_FORWARD
            )
            zero = sum(parameter.sum() for parameter in wrapper.parameters() if parameter.requires_grad) * 0
            with patched(wrapper, "require_backward_grad_sync", event.syncs or is_backward):
                outputs.append(getattr(wrapper, name)(zero))
        if is_backward and outputs:
            torch.autograd.backward(outputs)
