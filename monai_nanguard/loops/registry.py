"""An index of the program's modules and optimizers, so that finding one costs no search of the heap."""

from __future__ import annotations

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from torch import Tensor, nn
from torch.optim import Optimizer

from monai_nanguard import hooks, torch_compat
from monai_nanguard.hooks import hookable
from monai_nanguard.patching import Undo
from monai_nanguard.state.copies import Shapes, shapes_of
from monai_nanguard.torch_compat import parameters_of

_SEARCH_SECONDS, _SEARCH_SHARE = 5.0, 0.01
_NEWEST = 16

_ById = WeakValueDictionary[int, Any]


class Registry:
    """Indexes each module and optimizer when it is made or copied, and keeps none of them alive.

    The heap is searched only for an object that the hooks missed: one made before the guard, or on another thread.

    Attributes:
        clock: How many modules and optimizers have been made. It tells what was made before what.
        settled: The clock when the latest iteration began or optimizer was made. What is newer may be temporary.
    """

    def __init__(self) -> None:
        self.clock = self.settled = 0
        self._made_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._unindexed: _ById = WeakValueDictionary()
        self._parents: WeakKeyDictionary[nn.Module, _ById] = WeakKeyDictionary()
        self._module_of: _ById = WeakValueDictionary()  # By the id of a weight, as is the next.
        self._optimizer_of: _ById = WeakValueDictionary()
        self._by_shapes: defaultdict[int, list[ref[nn.Module]]] = defaultdict(list)
        self._accelerate: WeakKeyDictionary[Optimizer, Any] = WeakKeyDictionary()
        self._started, self._spent, self._has_searched = time.monotonic(), 0.0, False

    def listen(self, undo: list[Undo]) -> None:
        for kind in (nn.Module, Optimizer):
            for name in ("__init__", "__setstate__"):
                hooks.intercept(undo, kind, name, self._made)

    @torch_compat.skip_frame_in_compile
    def _made(self, call: Callable[..., None], made: Any, /, *args: Any, **kwargs: Any) -> None:
        call(made, *args, **kwargs)
        self._add(made)

    @torch_compat.never_compiled
    def _add(self, value: Any, is_new: bool = True) -> None:
        if type(value).__hash__ is object.__hash__ and value not in self._made_at:
            self.clock += is_new
            self.settled = self.clock - 1 if is_new and isinstance(value, Optimizer) else self.settled
            self._made_at[value], self._unindexed[id(value)] = self.clock if is_new else 0, value

    def made_at(self, value: nn.Module | Optimizer) -> int:
        """Return the clock at which `value` was made, or 0 if the hooks did not see `value` being made."""
        return self._made_at.get(value, 0)

    def meet(self, value: nn.Module | Optimizer) -> None:
        """Bring the index up to date, for questions about this object."""
        parts = list(value.modules()) if isinstance(value, nn.Module) else [value]
        if any(type(part).__hash__ is object.__hash__ and part not in self._made_at for part in parts):
            self._search_heap()
        for part in parts:  # After `gc.freeze()` the collector lists none of the older objects.
            self._add(part, is_new=False)
            self._unindexed[id(part)] = part
        self._index()

    def meet_weights(self, weights: Iterable[Tensor]) -> None:
        """Bring the index up to date for these weights. An unknown weight causes a heap search only if none has run."""
        self._index()
        if not self._has_searched and any(id(weight) not in self._module_of for weight in weights):
            self._search_heap()
            self._index()

    def _search_heap(self) -> None:
        start, self._has_searched = time.monotonic(), True
        if self._spent > _SEARCH_SECONDS + _SEARCH_SHARE * (start - self._started):
            return
        alive: list[Any] = gc.get_objects()
        kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, nn.Module | Optimizer)}
        for value in (value for value in alive if type(value) in kinds):
            self._add(value, is_new=False)
            if "gradient_state" in vars(value) and (inner := hookable(value)) is not None:
                self._accelerate[inner] = vars(value)["gradient_state"]
        self._spent += time.monotonic() - start

    def _index(self) -> None:
        for value in sorted(self._unindexed.values(), key=self.made_at):
            if self.made_at(value) <= self.settled:  # A newer one may still be in its constructor.
                del self._unindexed[id(value)]
            if isinstance(value, Optimizer):
                if "param_groups" in vars(value) and hookable(value) is value:
                    self._optimizer_of.update(dict.fromkeys(map(id, parameters_of(value)), value))
            elif (shapes := _shapes_if_built(value)) is not None:
                for child in (child for child in value.children() if type(child).__hash__ is object.__hash__):
                    self._parents.setdefault(child, WeakValueDictionary())[id(value)] = value
                self._module_of.update(dict.fromkeys(map(id, value.parameters(recurse=False)), value))
                newest = self._by_shapes[hash(shapes)]
                newest[:] = [*(known for known in newest if known() not in (None, value)), ref(value)][-_NEWEST:]

    def outermost(self, module: nn.Module) -> list[nn.Module]:
        """Return the outermost modules that contain `module`, or `[module]` if no module contains it."""
        parents = [p for p in self._parents.get(module, {}).values() if any(c is module for c in p.children())]
        return list(dict.fromkeys(top for parent in parents for top in self.outermost(parent))) or [module]

    def module_of(self, weight: Tensor) -> nn.Module | None:
        module = self._module_of.get(id(weight))
        return module if module is not None and any(own is weight for own in module.parameters(False)) else None

    def optimizers_of(self, weights: Iterable[Tensor]) -> list[Optimizer]:
        """For each weight, the newest optimizer that has it."""
        return list(dict.fromkeys(found for w in weights if (found := self._optimizer_of.get(id(w))) is not None))

    def untrained_modules(self, shapes: Shapes) -> Iterator[nn.Module]:
        """The newest modules whose weights have these shapes, if no optimizer has them."""
        self._index()
        modules = [module for known in self._by_shapes.get(hash(shapes), ()) if (module := known()) is not None]
        inner = {id(child) for module in modules for child in module.children()}
        for module in modules:
            if id(module) not in inner and not self.optimizers_of(islice(module.parameters(), 4)):
                yield module

    def accelerate_state(self, optimizer: Optimizer) -> Any:
        return self._accelerate.get(optimizer)


def _shapes_if_built(module: nn.Module) -> Shapes | None:
    try:
        return shapes_of(module)
    except Exception:  # Its constructor is still running, or it only poses as a module.
        return None
