"""A stand-in accelerator, for testing without a GPU. docs/contributing.md says what it models and what it does not.

Loading it changes `torch.accelerator` for the whole process and cannot be undone, so it has a test run of its own:
`pytest --device=standin`. A script calls `load()` before its first backward pass, and then uses the device `NAME`.
"""

import ctypes
from functools import cache

import torch

from tests.standin import autocast, build, device_module
from tests.standin.counters import Counters

NAME = "standin"

_registrations = []


@cache
def load():
    """Build the device if need be, make it known to torch, and return its `Counters`."""
    library = ctypes.CDLL(str(build.library()))
    ctypes.c_void_p.in_dll(library, "standin_generator").value = device_module.generator._cdata
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, device_module)
    _registrations.extend(autocast.register(NAME))
    return Counters.in_dll(library, "standin_counters")
