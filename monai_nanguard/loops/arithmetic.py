"""After an incident that the modules' calls did not explain, records the loop's own arithmetic too."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from monai_nanguard import torch_compat
from monai_nanguard.loops.models import Model
from monai_nanguard.loops.recording import Recording

_STEPS_TRACED = 5000
_VIEWS = ("T", "mT", "H", "mH", "real", "imag")
_DRAWS = re.compile(r"rand|dropout|normal_?$|uniform|bernoulli|multinomial|poisson|gumbel|exponential")


class Arithmetic:
    """Traces the loop's own torch calls, one step at a time, for a limited number of steps."""

    def __init__(self) -> None:
        self._steps_left = _STEPS_TRACED
        self._mode: _RecordingMode | None = None

    def count_step(self) -> bool:
        """Returns whether further steps should be traced."""
        self._steps_left -= 1
        return self._steps_left > 0

    def start(self, model: Model | None, recording: Callable[[], Recording | None]) -> None:
        """Trace the coming step, unless all its forward pass is compiled, and would be compiled again."""
        if not self._mode and model and not model.hides_forward:
            self._mode = _RecordingMode(recording).__enter__()

    @torch_compat.never_compiled
    def pause(self) -> Callable[[], object]:
        """Keep the trace out of a module's call, which may be compiled. Returns the function that resumes it."""
        if mode := self._mode:
            torch_compat.remove_function_mode(mode)
        return lambda: mode and mode is self._mode and mode.__enter__()

    def stop(self) -> None:
        mode, self._mode = self._mode, None
        if mode:
            torch_compat.remove_function_mode(mode)


class _RecordingMode(TorchFunctionMode):
    """Adds to a recording the torch functions that the loop itself calls. It changes no result.

    Args:
        recording: Returns the recording, or `None` while a module, a loader or the guard is at work.
    """

    def __init__(self, recording: Callable[[], Recording | None]) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        recording = None if torch.compiler.is_compiling() else self._recording()
        if recording is None or name in ("__set__", "backward", "grad") or name.startswith("_foreach"):
            return func(*args, **kwargs)
        if name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS:
            return func(*args, **kwargs)
        call = recording.note_call(func, args, kwargs, draws=bool(_DRAWS.search(name)))
        result = func(*args, **kwargs)
        recording.note_result(call, result)
        recording.forget_if_useless(call)
        return result
