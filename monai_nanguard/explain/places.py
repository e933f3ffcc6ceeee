"""Which module and which line of source are running an operator."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from functools import cache
from types import FrameType

import numpy as np
import torch
from torch import Tensor, nn

from monai_nanguard import torch_compat

Place = tuple[str | None, str | None]

_MODULE_CALL = torch_compat.module_call_code()
_PLUMBING = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, np.__file__, torch_compat.__file__))


@cache
def is_plumbing(file: str) -> bool:
    """Whether a file is of no use as the place of a fault."""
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
        return self.of(traceback.walk_stack(sys._getframe(1)))

    def input_of_module(self) -> Tensor | None:
        """The first argument of the innermost running module, if that module is a part of a network."""
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame.f_code is _MODULE_CALL and self._names.get(id(frame.f_locals["self"])):
                return next((arg for arg in frame.f_locals["args"][:1] if isinstance(arg, Tensor)), None)
        return None

    def of(self, frames: Iterable[tuple[FrameType, int]]) -> Place:
        """The same for frames and their lines, the innermost first."""
        name = outsider = source = None
        for frame, line in frames:
            if frame.f_code is _MODULE_CALL and name is None:
                module = frame.f_locals["self"]
                name, outsider = self._names.get(id(module)), type(module).__name__
            elif source is None and not is_plumbing(frame.f_code.co_filename):
                source = f"{frame.f_code.co_filename}:{line}"
            if name is not None and source is not None:
                break
        return (outsider if name is None else name), source
