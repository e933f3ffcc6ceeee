"""`SafeWriter`: a TensorBoard writer that no value can make raise."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from monai_nanguard.errors import ArgumentTypeError
from monai_nanguard.tensors.memory import bare, is_array, size, to_numpy
from monai_nanguard.tensors.values import all_finite

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class SafeWriter:
    """Wraps a torch or tensorboardX `SummaryWriter`, and leaves out what would crash it or spoil a chart.

    Histograms get only the finite values, and non-finite scalars are dropped. How many were left out at a step is
    written to `nanguard/non_finite/<tag>`, and an empty tensor writes a 1 to `nanguard/empty/<tag>`. Finite values are
    logged as they would be without it, and all other methods are the writer's own.

    Args:
        writer: The writer to wrap.

    Example:
        >>> tb_logger = TensorboardLogger(log_dir="runs")
        >>> tb_logger.writer = SafeWriter(tb_logger.writer)
        >>> TensorBoardStatsHandler(summary_writer=SafeWriter(SummaryWriter("runs")))
    """

    def __init__(self, writer: Any) -> None:
        if isinstance(writer, type) or not (hasattr(writer, "add_scalar") and hasattr(writer, "add_histogram")):
            raise ArgumentTypeError(f"SafeWriter wraps a SummaryWriter, as in SummaryWriter('runs'), got {writer!r}.")
        if hasattr(writer, "attach_output_handler"):  # ignite's logger has the writer's methods too.
            raise ArgumentTypeError("SafeWriter wraps the logger's writer: logger.writer = SafeWriter(logger.writer).")
        self.writer: Any = writer.writer if type(writer) is SafeWriter else writer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """MONAI picks torch's or tensorboardX's protobuf classes by `isinstance`, and the wrong ones raise."""
        return type(self.writer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.writer,)

    def __getattr__(self, name: str) -> Any:
        if name == "writer" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.writer, name)

    def __enter__(self) -> SafeWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.writer.close()

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, walltime: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Log a number, unless it is non-finite, or would be in the float32 of an event file."""
        value = _number(scalar_value)
        if self._accepts(tag, value, global_step, walltime, kwargs.get("double_precision", False)):
            self.writer.add_scalar(tag, value, global_step, walltime, *args, **kwargs)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Any = None, walltime: Any = None
    ) -> None:
        """Log those of the numbers that `add_scalar` would."""
        numbers = {tag: _number(value) for tag, value in tag_scalar_dict.items()}
        kept = {tag: n for tag, n in numbers.items() if self._accepts(f"{main_tag}/{tag}", n, global_step, walltime)}
        self.writer.add_scalars(main_tag, kept, global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: Any = None,
        max_bins: int | None = None,
    ) -> None:
        """Log the finite values, of any dtype and size. Of complex numbers, log the magnitudes."""
        array = to_numpy(bare(values))
        if array.dtype == object:  # NumPy has no other type for an integer beyond 64 bits.
            array = np.array([_number(value) for value in array.flat], np.float64)
        with np.errstate(all="ignore"):  # The sum of squares of huge values overflows, which does no harm.
            array = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64, copy=False).reshape(-1)
            if not array.size:
                self._count("empty", tag, 1, global_step, walltime)
            elif not all_finite(array):
                total, array = array.size, array[np.isfinite(array)]
                self._count("non_finite", tag, total - array.size, global_step, walltime)
            if not array.size:
                return
            if not (isinstance(bins, str) and bins == "tensorflow"):
                try:
                    self.writer.add_histogram(tag, array, global_step, bins, walltime, max_bins)
                    return
                except (ValueError, IndexError, OverflowError, MemoryError):
                    # The values lie outside these bins, or cannot be cut so. Bins that fit no values still raise.
                    np.histogram_bin_edges([0.0, 1.0], bins)
            self.writer.add_histogram(tag, array, global_step, self._bins_around(array), walltime, max_bins)

    def _bins_around(self, array: np.ndarray) -> Any:
        """The writer's default bins end at 1e20. It drops what lies beyond, and raises if that is everything."""
        edges = getattr(self.writer, "default_bins", None)
        low, high = float(array.min()), float(array.max())
        if edges is None or edges[0] <= low <= high <= edges[-1]:
            return "tensorflow"
        return [*([low] if low < edges[0] else []), *edges, *([high] if high > edges[-1] else [])]

    def _accepts(self, tag: str, value: Any, step: Any, walltime: Any, is_double: bool = False) -> bool:
        if is_array(value) and not size(value):
            self._count("empty", tag, 1, step, walltime)
        elif isinstance(value, float) and not (all_finite(value) if is_double else abs(value) <= _FLOAT32_MAX):
            self._count("non_finite", tag, 1, step, walltime)
        else:
            return True
        return False

    def _count(self, kind: str, tag: str, count: int, step: Any, walltime: Any) -> None:
        self.writer.add_scalar(f"nanguard/{kind}/{tag}", count, step, walltime)


def _number(value: Any) -> Any:
    """A tensor or array of one element as a Python number. The writers fail on bfloat16, and on a huge integer."""
    if is_array(value) and size(value) == 1:
        return value.item()
    if isinstance(value, int) and value.bit_length() > 63:
        return float(value) if abs(value) <= sys.float_info.max else math.inf
    return value
