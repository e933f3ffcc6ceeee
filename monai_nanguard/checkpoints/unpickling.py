"""Reading a pickle as a description of objects. Nothing that it names is imported or called.

`torch.load(weights_only=True)` would be as safe, but refuses the whole file for one NumPy number or `Namespace`, and
nnU-Net and Lightning save those.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any


class Pickled:
    """What a pickle says of one object. A subclass with a `name` stands for each class or function that it names.

    Attributes:
        name: The class or function that would have made the object, such as "collections.OrderedDict".
        args: What it would have been called with.
        entries: What would then have been stored in the object by key.
        elements: What would have been appended to it.
        state: Its attributes, or whatever its `__getstate__` gave.
    """

    name = ""
    args: tuple[Any, ...]
    entries: dict[Any, Any]
    elements: list[Any]
    state: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Pickled:
        self = super().__new__(cls)  # Not in `__init__`, which pickle leaves out for most objects.
        self.args, self.entries, self.elements, self.state = args, {}, [], None
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Pickled:
        return Pickled(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], resolve: Callable[[Any], Any]) -> None:
        super().__init__(stream, encoding="latin1")  # Any string of Python 2 can be read as that.
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> type[Pickled]:
        return type("Pickled", (Pickled,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


def unpickle(stream: IO[bytes], resolve: Callable[[Any], Any] = Pickled) -> Any:
    """The next pickle in the stream, as numbers, strings, lists, tuples, sets, dictionaries and `Pickled`.

    Args:
        stream: An open file.
        resolve: Gives what stands for a reference to something outside the pickle, such as a tensor's storage.
    """
    return _Unpickler(stream, resolve).load()
