"""Doing something once a module has been imported, without importing it. Every guarded process loads this first."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

TYPE_CHECKING = False  # Not from `typing`, which takes milliseconds to import.
if TYPE_CHECKING:
    from typing import Any


class _Finder:
    """Finds no module itself. It has the callback called when the real loader has finished."""

    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name, self._callback = name, callback
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and not isinstance(loader, type):
            load = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                load(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.remove()
                    self._callback(module)

            loader.exec_module = exec_module
        return spec

    def remove(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # Another thread may be reading it.


def when_imported(undo: list[Callable[[], object]], name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback(module)` now if the module is there, and else after its import, unless `undo` has been run."""
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
    else:
        finder = _Finder(name, callback)
        undo.append(finder.remove)
        sys.meta_path = [finder, *sys.meta_path]
