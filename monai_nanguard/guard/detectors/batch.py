"""Finds NaN in a batch, and keeps it from the kernels that would end the process's use of a GPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from torch import Tensor

from monai_nanguard import torch_compat
from monai_nanguard.batches.batch import Field
from monai_nanguard.batches.traits import Traits, measure
from monai_nanguard.state.step_start import Parts
from monai_nanguard.step.screen import Screen
from monai_nanguard.tensors.fused import non_finite
from monai_nanguard.tensors.memory import can_be_non_finite
from monai_nanguard.tensors.nests import leaves
from monai_nanguard.tensors.values import all_finite

_MOST_LEAVES = 1024


class BatchCheck:
    """Knows what is usual in a run's batches.

    Attributes:
        harmless: The keys that held NaN or Inf in a good step, as labels that use it for "ignore" do.
        usual_peaks: For each key, the largest magnitude that it reached in a good step.
    """

    def __init__(self, parts: Parts, name_key: Any) -> None:
        self._parts, self._name_key = parts, name_key
        self.harmless: set[str] = set()
        self.usual_peaks: dict[str, float] = {}
        self._first_screen: Screen | None = None

    def measure(self, batch: Any) -> Traits:
        return measure(batch, self._name_key)

    def note_good_batch(self, traits: Traits) -> None:
        self.harmless.update(field.key for field in traits.non_finite)
        for key, peak in traits.peaks.items():
            self.usual_peaks[key] = max(peak, self.usual_peaks.get(key, 0.0))

    def bad_fields(self, traits: Traits) -> tuple[Field, ...]:
        """The batch's non-finite tensors, except targets and the like that hold NaN in good steps too."""
        return tuple(field for field in traits.non_finite if field.role == "input" or field.key not in self.harmless)

    def screen(
        self, batch: Any, instead_of_raising: Callable[[str], None] | None = None
    ) -> AbstractContextManager[Any]:
        """A context for the step, in which a NaN of this batch raises before it reaches a kernel that asserts.

        A batch on the host is checked there. One on the device costs a read, and is checked only if the run's first
        step called such a kernel.
        """
        if all(device.type == "cpu" for device in self._parts.devices):
            return nullcontext()
        arrays = [leaf for _, leaf in islice(leaves(batch), _MOST_LEAVES) if can_be_non_finite(leaf)]
        on_device = {id(leaf): leaf for leaf in arrays if isinstance(leaf, Tensor) and not leaf.is_cpu}
        is_suspect = not all(all_finite(leaf) for leaf in arrays if id(leaf) not in on_device)
        if on_device and self._first_screen is None and not self._is_compiled():
            self._first_screen = Screen(is_suspect or bool(non_finite(on_device.values())), instead_of_raising)
            return self._first_screen
        if on_device and (self._first_screen is None or self._first_screen.saw_kernel):
            is_suspect = is_suspect or bool(non_finite(on_device.values()))
        is_bad = is_suspect and self.bad_fields(self.measure(batch))
        return Screen(True, instead_of_raising) if is_bad else nullcontext()

    def _is_compiled(self) -> bool:
        """A mode would make compiled code compile twice."""
        return any(torch_compat.is_compiled(module) for network in self._parts.networks for module in network.modules())
