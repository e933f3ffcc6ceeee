"""Which exceptions are the sign of a bad step, and which are never the guard's to catch."""

from __future__ import annotations

import re
import traceback

import torch

from monai_nanguard.errors import BadVolumeError, NanGuardError, causes, class_and_message
from monai_nanguard.tensors.exceptions import is_numerical
from monai_nanguard.tensors.fused import non_finite_kinds

_REPORTS_NON_FINITE = re.compile(
    r"(?<![\w/\\.])(nans?|infs?|infinity|non-?finite|not finite|infinite (values?|loss|gradients?|tensors?))"
    r"(?![\w/\\]|\.\w)",  # Not as part of a name or a path.
    re.IGNORECASE,
)
_INTERVAL = re.compile(r"[\[(]\s*[-+\w.]+\s*,\s*[-+\w.]+\s*[\])]")
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED", re.IGNORECASE)
_NEVER_CAUGHT = (KeyError, AttributeError, NameError, TypeError, MemoryError, torch.OutOfMemoryError)
_NEVER_NUMERIC = (OSError, LookupError, ImportError)


def in_short(error: BaseException) -> str:
    """An exception's class and the first line of its message."""
    name, message = class_and_message(error)
    first_line = message.partition("\n")[0].strip()
    return f"{name}: {first_line[:200].rstrip('.')}"


def must_propagate(error: BaseException) -> bool:
    """Whether an exception shows a mistake in the code, a lack of memory or a guard's stop, and must not be caught."""
    return any(
        isinstance(link, _NEVER_CAUGHT)
        or (isinstance(link, NanGuardError) and not isinstance(link, BadVolumeError))
        or (isinstance(link, RuntimeError) and _OUT_OF_MEMORY.search(in_short(link)))
        for link in causes(error)
    )


def reports_non_finite(error: BaseException) -> bool:
    """Whether an exception, or one that it wraps, says that values were NaN or Inf."""
    if must_propagate(error):
        return False
    if is_numerical(error):
        return True
    for link in causes(error):
        if isinstance(link, _NEVER_NUMERIC):
            return False
        _, text = class_and_message(link)
        # An interval such as "[0, inf)" is no report.
        if _REPORTS_NON_FINITE.search(_INTERVAL.sub(lambda found: found[0] if "nan" in found[0].lower() else "", text)):
            return True
        if "between 0 and 1" in text and _cross_entropy_of_nan(link):
            return True
    return False


def _cross_entropy_of_nan(error: BaseException) -> bool:
    """Whether `binary_cross_entropy` raised on NaN or Inf. Its message is the same for a finite value out of range."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    calls = (frame.f_locals for frame in frames if frame.f_code is torch.nn.functional.binary_cross_entropy.__code__)
    return any(non_finite_kinds(call[name]) for call in calls for name in ("input", "target"))


def release_frames(error: BaseException) -> None:
    """Clear an exception's tracebacks, which hold the step's activations. A full GPU starts no garbage collection."""
    for link in causes(error):
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = link.__context__ = None
