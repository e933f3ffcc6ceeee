"""Finds what a step function works with: among given objects, and in its closure and globals."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from monai_nanguard import torch_compat
from monai_nanguard.hooks import hookable
from monai_nanguard.state.step_start import GENERATOR_TYPES
from monai_nanguard.torch_compat import parameters_of
from monai_nanguard.unsupported import framework_of

_DEEPEST = 8
_LONGEST = 64
_LIBRARIES = {"torch", "numpy", "monai_nanguard", *sys.stdlib_module_names}
_DATA_ITERATORS = (torch_compat.loader_iterator(), GeneratorType, itertools.cycle)


@dataclass
class DiscoveredObjects:
    """What a step function uses.

    Attributes:
        generators: The step function's own random number generators.
        counters: Objects that count steps in their attributes: Accelerate's, and wrappers of optimizers.
        unsupported: Objects of frameworks that cannot be guarded.
        names: The attribute and global names in its code, and in the code that it calls.
        draws_data: Whether it takes batches from an iterator itself.
        nearby: Gives further modules of the program, which may hold a copy of a network with the given shapes.
    """

    networks: list[nn.Module] = field(default_factory=list)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    scalers: list[Any] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    counters: list[Any] = field(default_factory=list)
    unsupported: list[Any] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    draws_data: bool = False
    nearby: Callable[[Any], Iterable[nn.Module]] = lambda shapes: ()

    @classmethod
    def merged(cls, several: Iterable[DiscoveredObjects]) -> DiscoveredObjects:
        whole = cls()
        for found in several:
            whole.names |= found.names
            whole.draws_data |= found.draws_data
            for name, items in vars(found).items():
                for item in items if isinstance(items, list) else ():
                    _add(getattr(whole, name), item)
        return whole

    def look_beside(self, other: DiscoveredObjects) -> DiscoveredObjects:
        """Set `nearby` to the networks in `other` that no optimizer of `other` trains, and return this object."""
        trained = {id(weight) for optimizer in other.optimizers for weight in parameters_of(optimizer)}
        idle = [weakref.ref(network) for network in other.networks if trained.isdisjoint(map(id, network.parameters()))]
        self.nearby = lambda shapes: [module for known in idle if (module := known()) is not None]
        return self

    def ends_window(self) -> bool | None:
        """Whether the latest step ended an accumulation window, if Accelerate knows."""
        for counter in self.counters:
            if type(counter).__name__ == "Accelerator" and counter.gradient_accumulation_steps > 1:
                return bool(counter.sync_gradients)
        return None


def discover(function: Any, among: Iterable[Any] = (), opaque: tuple[type, ...] = ()) -> DiscoveredObjects:
    """Search `among` some objects and from one or more functions, without entering objects of the `opaque` types.

    Only globals and attributes that the code names are followed. A notebook's other models, or the optimizer beside
    an evaluation method, are none of this step's business.
    """
    search = _Search(opaque)
    for value in among:
        search.visit(value, frozenset(), 1)
    search.visit(function, frozenset(), 0)
    return search.found


def discover_in_frame(frame: FrameType, opaque: tuple[type, ...] = ()) -> DiscoveredObjects:
    """What the code of a running function or script works with."""
    names, search = _names_in(frame.f_code), _Search(opaque)
    for value in variables_of(frame):
        with suppress(Exception):  # Any object of the program may be among them, such as a proxy that raises.
            search.visit(value, names, _DEEPEST - 3)
    return search.found


def variables_of(frame: FrameType) -> list[Any]:
    """The values of a frame's local variables, and of the global ones that its code names."""
    code = frame.f_code
    names = _globals_in(code)
    values = [frame.f_globals[name] for name in sorted(names) if name in frame.f_globals]
    # Before Python 3.13 this fills the dictionary that `locals()` returns, which would keep the tensors alive.
    if code.co_flags & inspect.CO_OPTIMIZED and "locals" not in names:
        table = frame.f_locals
        values += table.values()
        if type(table) is dict:
            table.clear()
    return values


def _names_in(code: CodeType) -> frozenset[str]:
    nested = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset((*code.co_names, *(const for const in code.co_consts if isinstance(const, str)))).union(*nested)


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> frozenset[str]:
    """The global variables that the code reads. `co_names` also has attributes, such as `step` in `optimizer.step`."""
    nested = (_globals_in(const) for const in code.co_consts if isinstance(const, CodeType))
    read = (one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return frozenset(read).union(*nested)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _add(items: list[Any], value: Any) -> None:
    if not any(item is value for item in items):
        items.append(value)


class _Search:
    def __init__(self, opaque: tuple[type, ...]) -> None:
        self.found = DiscoveredObjects()
        self._opaque = opaque
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}

    def visit(self, value: Any, names: frozenset[str], depth: int) -> None:
        if depth > _DEEPEST or (id(value), names) in self._seen or isinstance(value, (str, torch.Tensor, type)):
            return
        self._seen[id(value), names] = value
        if framework_of(value):
            _add(self.found.unsupported, value)
        elif not self._take(value, names):
            for child, child_names in self._children(value, names):
                self.visit(child, child_names, depth + 1)

    def _take(self, value: Any, names: frozenset[str]) -> bool:
        """Note the value if it is of a wanted kind. Returns whether there is nothing more to find inside it."""
        found = self.found
        if isinstance(value, nn.Module):
            _add(found.networks, value)
            for module in value.modules():
                for attribute in vars(module).values():
                    self._take_generators(attribute, 1)
            return False
        if str(type(value).__module__).startswith("accelerate."):
            attributes = getattr(value, "__dict__", {})
            for counter in (value, attributes.get("gradient_state"), attributes.get("scheduler")):
                if hasattr(counter, "__dict__"):
                    _add(found.counters, counter)
        if hasattr(type(value), "step") and (optimizer := hookable(value)) and _is_optimizer(value):
            _add(found.optimizers, optimizer)
            if optimizer is not value:
                _add(found.counters, value)
        elif isinstance(value, torch.amp.GradScaler):
            _add(found.scalers, value)
        elif isinstance(value, _DATA_ITERATORS):
            found.draws_data |= "next" in names
        elif isinstance(value, torch.no_grad | torch.inference_mode):
            found.names.add("no_grad")
        else:
            return self._take_generators(value, 0) or isinstance(value, self._opaque)
        return True

    def _take_generators(self, value: Any, depth: int) -> bool:
        if isinstance(value, GENERATOR_TYPES):
            _add(self.found.generators, value)
            return True
        # MONAI's random transforms keep theirs as `R`, and hold further transforms.
        own = inspect.getattr_static(value, "R", None) if hasattr(type(value), "set_random_state") else None
        if own is None or depth > _DEEPEST:
            return False
        for inner in (own, *vars(value).values()):
            for item in inner if isinstance(inner, list | tuple) else [inner]:
                self._take_generators(item, depth + 1)
        return True

    def _children(self, value: Any, names: frozenset[str]) -> Iterable[tuple[Any, frozenset[str]]]:
        if isinstance(value, FunctionType):
            return self._used_by(value)
        if isinstance(value, MethodType):
            code = getattr(inspect.unwrap(value.__func__), "__code__", None)
            return [(value.__func__, names), (value.__self__, _names_in(code) if code else names)]
        if isinstance(value, functools.partial):
            code = getattr(inspect.unwrap(value.func), "__code__", None)
            given = (*value.args, *value.keywords.values())
            return [(value.func, names), *((item, _names_in(code) if code else names) for item in given)]
        if isinstance(value, dict):
            named = [value[key] for key in sorted(names) if key in value]
            return [(item, names) for item in named or (list(value.values()) if len(value) <= _LONGEST else [])]
        if isinstance(value, list | tuple):
            return [(item, names) for item in (value if len(value) <= _LONGEST else ())]
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            return []
        return [(item, names) for item in _named_attributes(value, names)]

    def _used_by(self, function: FunctionType) -> Iterable[tuple[Any, frozenset[str]]]:
        library = _is_library(function.__globals__.get("__name__"))
        names = frozenset() if library else _names_in(function.__code__)
        self.found.names |= names
        return [(item, names) for item in values_used_by(function, with_globals=not library)]


def values_used_by(function: FunctionType, with_globals: bool = True) -> list[Any]:
    """A function's default arguments, the values in its closure, and the globals that its code loads."""
    used = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            used.append(cell.cell_contents)
    names = sorted(_globals_in(function.__code__)) if with_globals else []
    return used + [function.__globals__[name] for name in names if name in function.__globals__]


def _is_optimizer(value: Any) -> bool:
    """Whether `value` is an optimizer or an optimizer's wrapper. A scheduler has `step` too, but no `zero_grad`."""
    return isinstance(value, torch.optim.Optimizer) or hasattr(type(value), "zero_grad")


def _named_attributes(value: Any, names: frozenset[str]) -> list[Any]:
    """The attributes and methods with these names. Properties are left alone, since they run code."""
    attributes = getattr(value, "__dict__", None)
    own = attributes if isinstance(attributes, Mapping) else {}
    items = [own[name] for name in sorted(names) if name in own]
    if not _is_library(type(value).__module__):
        for name in sorted({*names, "__call__"} - set(own)):
            method = inspect.getattr_static(type(value), name, None)
            if isinstance(method, FunctionType) and not _is_library(method.__module__):
                items.append(MethodType(method, value))
    return items
