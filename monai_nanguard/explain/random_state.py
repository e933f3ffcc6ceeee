"""Noting and rewinding the random number generators that a step can draw from."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


class RandomState:
    """The state of Python's, NumPy's and torch's global generators on `devices`, and of further `generators`."""

    def __init__(self, devices: Sequence[torch.device], generators: Sequence[Any]) -> None:
        self._devices = [
            (device, torch.get_device_module(device).get_rng_state(device))
            for device in devices
            if device.type not in ("cpu", "meta")
        ]
        sources: tuple[Any, ...] = (random, np.random, torch.default_generator, *generators)
        self._states = [(source, _get(source)) for source in sources]

    def restore(self) -> None:
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)
        for source, state in self._states:
            if isinstance(source, np.random.Generator):
                source.bit_generator.state = state
            elif state is not None:
                (source.setstate if hasattr(source, "setstate") else source.set_state)(state)


def _get(source: Any) -> Any:
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    if isinstance(source, random.SystemRandom):
        return None
    return source.getstate() if hasattr(source, "getstate") else source.get_state()
