"""Finds the copies of a network that follow it, such as an EMA or a teacher, so that they go back with it.

A module of the network's shape is such a copy if its values move toward the network's. A copy of the best model so
far does not: it jumps to them, and a rollback must leave it alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from monai_nanguard import torch_compat
from monai_nanguard.state.snapshot import content_of
from monai_nanguard.state.step_start import overwrite
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.tensors.fused import Numbers, Probe, non_finite
from monai_nanguard.tensors.nests import leaves

Shapes = tuple[tuple[int, ...], ...]

_MOST_WATCHED = 4
_TENSORS = _VALUES = 4  # So many values of so many tensors are watched.
_PROOF = 10  # Moves toward the network, after which a copy needs no more watching.
_LEAST_PART = 0.25  # A teacher may copy only a part of the network, such as its encoder.


def shapes_of(module: nn.Module) -> Shapes:
    return tuple(() if is_lazy(weight) else tuple(weight.shape) for weight in module.parameters())


class _Candidate:
    """A module that has the shapes of `source`, which is a trained network or a part of one.

    Attributes:
        moves: How often in a row it has moved toward the source.
    """

    def __init__(self, module: nn.Module, source: nn.Module, is_called: bool) -> None:
        self.module, self.source, self._is_called = weakref.ref(module), source, is_called
        self.moves = 0
        self.was_finite = not non_finite(module.buffers())
        trained = [index for index, weight in enumerate(source.parameters()) if weight.requires_grad]
        places = trained[:: -(len(trained) // _TENSORS or 1)][:_TENSORS]
        self._watched = [[weights[i] for i in places] for weights in ([*module.parameters()], [*source.parameters()])]
        self._queued: list[Numbers] = []
        self._last: list[list[float]] = []

    @property
    def is_proven(self) -> bool:
        """Whether the module has followed the trained network often enough to need no more watching."""
        return self.moves >= _PROOF

    def queue(self, probe: Probe) -> None:
        with torch.no_grad(), torch_compat.without_subclasses():
            self._queued = [probe.copy(_some_values(weights)) for weights in self._watched]

    def compare(self) -> None:
        """Update `moves` from the values that `queue` asked for. Call this after the probe has been read."""
        last, self._last = self._last, [numbers.values for numbers in self._queued]
        if not last or last[0] == self._last[0] or any(value != value for value in self._last[0]):
            return
        (old, old_source), (new, new_source) = last, self._last
        if new in (old_source, new_source) and not self._is_called:
            return
        is_toward = all(map(_is_between, new, old, old_source, new_source))
        self.moves = self.moves + 1 if is_toward and all(w.grad is None for w in self._watched[0]) else 0

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the copy's tensors with the source's. Buffers pair from the end, since a wrapper's own come first."""
        if (module := self.module()) is None:
            return
        yield from zip(module.parameters(), self.source.parameters(), strict=False) if self.moves else ()
        buffers = zip(reversed([*module.buffers()]), reversed([*self.source.buffers()]), strict=False)
        yield from ((own, source) for own, source in buffers if own.shape == source.shape)


def _some_values(weights: Sequence[Tensor]) -> Tensor:
    rows = (torch.atleast_1d(weight[(0,) * (weight.ndim - 1)])[:_VALUES] for weight in weights)
    return torch.cat([row.to(weights[0].device) for row in rows])


def _is_between(value: float, *ends: float) -> bool:
    rounding = 1e-6 * max(map(abs, ends))
    return not (value < min(ends) - rounding or value > max(ends) + rounding)


class NetworkCopies:
    """The copies of one run's networks. A run without a module of their shape pays nothing in a step.

    Args:
        nearby: Gives the modules of the program that may hold a copy of a network with these shapes.
        also_restore: The objects that the user has named. They are restored anyway, so they are no candidates.
    """

    def __init__(
        self, model: TrainingState, nearby: Callable[[Shapes], Iterable[nn.Module]], also_restore: Sequence[Any]
    ) -> None:
        self._model, self._nearby, self._also_restore = model, nearby, also_restore
        self.candidates: list[_Candidate] = []
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._shapes: list[Shapes] = []
        self._shapes_of: object = None

    def search(self) -> None:
        """Look at the modules that have appeared since the last search."""
        model = self._model
        if self._shapes_of is not model.all_weights:
            self._shapes_of, self._shapes = model.all_weights, list(map(shapes_of, model.trained))
        called = model.parts.networks if self._shapes else []
        for module in [*called, *(module for shapes in self._shapes for module in self._nearby(shapes))]:
            if id(module) not in self._seen and module not in model.trained:
                self._seen[id(module)] = module
                self._add(module, module in called)
        alive = [one for one in self.candidates if one.module() is not None]
        idle = [one for one in alive if not one.moves][:-_MOST_WATCHED]
        self.candidates = [one for one in alive if one not in idle]

    def _add(self, holder: nn.Module, is_called: bool) -> None:
        count = sum(1 for _ in holder.parameters())
        if not count:
            return
        least = _LEAST_PART * min(map(len, self._shapes))
        parts = (part for network in self._model.trained for part in network.modules())
        sources = {shapes: part for part in reversed([*parts]) if len(shapes := shapes_of(part)) >= least}
        named = (leaf for extra in self._also_restore for _, leaf in leaves(content_of(extra)))
        alive = (module for one in self.candidates if (module := one.module()) is not None)
        others = (weight for module in alive for weight in module.parameters())
        taken = {t.data_ptr() for t in (*self._model.all_weights, *named, *others) if _is_plain(t)}
        waiting = [holder]
        for module in waiting:
            source, weights = sources.get(shapes_of(module)), list(module.parameters())
            if source is None:
                waiting += module.children()
                continue
            is_idle = all(_is_plain(w) and w.grad is None and w.data_ptr() not in taken for w in weights)
            if is_idle and any(weight.requires_grad for weight in source.parameters()):
                self.candidates.append(_Candidate(module, source, is_called))

    @property
    def following(self) -> list[nn.Module]:
        return [module for one in self.candidates if one.moves and (module := one.module()) is not None]

    def reset(self, restored: Sequence[Any]) -> None:
        """After a rollback, a copy that the snapshot did not hold starts again from the network."""
        for candidate in self.candidates:
            if candidate.moves and not any(candidate.module() is other for other in restored):
                for own, source in candidate.pairs():
                    overwrite(own, source.detach())

    def repair(self) -> None:
        """After a bad step, give a copy the network's values wherever it has taken in that step's NaN."""
        for candidate in (one for one in self.candidates if one.was_finite or one.moves):
            pairs = {id(own): (own, source) for own, source in candidate.pairs()}
            for tensor in non_finite(own for own, _ in pairs.values()):
                if not non_finite([source := pairs[id(tensor)][1]]):
                    overwrite(tensor, source.detach())


def _is_plain(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and not is_lazy(value) and value.layout is torch.strided
    return is_dense and type(value) in (Tensor, nn.Parameter) and value.numel() > 0 and not value.is_meta
