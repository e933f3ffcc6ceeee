"""Which module and which line of source are running an operator."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cache
from types import FrameType

import torch
from torch import nn

Place = tuple[str | None, str | None]

_MODULE_CALL = nn.Module._call_impl.__code__
_PLUMBING = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


@cache
def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) or file.endswith((os.path.join("data", "meta_tensor.py"), "contextlib.py"))


class Places:
    """Reads the call stack rather than hooking modules: scripted modules refuse hooks, and hooks leave traces."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        self._names: dict[int, str] = {}
        for network in networks:
            if next(network.parameters(), None) is not None:
                for name, module in network.named_modules():
                    self._names.setdefault(id(module), name)

    def current(self) -> Place:
        """The innermost module of a network (else the class of the outermost other module), and `file:line`."""
        name = outsider = source = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (name is None or source is None):
            code = frame.f_code
            if code is _MODULE_CALL and name is None:
                module = frame.f_locals["self"]
                name, outsider = self._names.get(id(module)), type(module).__name__
            elif source is None and not _is_plumbing(code.co_filename):
                source = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return (outsider if name is None else name), source
