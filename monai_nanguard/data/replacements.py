"""What happened to each case, in memory that a DataLoader's workers share with their parent."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_CASE = np.dtype([("redrawn", "i4"), ("replaced", "i4"), ("substitute", "i4"), ("is_bad", "i4")])
_REASON = np.dtype([("owner", "i8"), ("text", "S1016")])
_MOST_REASONS = 2048  # Containers often have only 64 MB of shared memory, and the batches need it.


@dataclass(frozen=True)
class Replacement:
    """The failures of one case.

    Attributes:
        index: The case's index in the dataset.
        file: Its image's path, or "case 17" if the dataset has no list of paths.
        reason: Why its latest failed draw failed. It names the file at fault, which may be the label.
        redrawn: How often another draw of the same case took the place of a failed one.
        replaced: How often all its draws failed, so that another case was needed.
        substitute: The index of the case that last took its place, or None.
    """

    index: int
    file: str
    reason: str
    redrawn: int
    replaced: int
    substitute: int | None


class SharedCounts:
    """Counters and reasons for each case. It takes no lock: two workers on one case at once can only lose a count."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._slots = min(length, _MOST_REASONS)
        size = length * _CASE.itemsize + self._slots * _REASON.itemsize
        self._memory = torch.zeros(size, dtype=torch.uint8, device="cpu")  # Whatever the default device is.
        self._share()

    def _share(self) -> None:
        with suppress(RuntimeError):  # Without shared memory there can be no workers to share it with.
            self._memory.share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets the parent's memory. A plain copy gets its own, and may start workers too."""
        self.__dict__.update(state)
        self._share()

    @property
    def _cases(self) -> np.ndarray:
        return self._memory.numpy()[: self.length * _CASE.itemsize].view(_CASE)

    @property
    def _reasons(self) -> np.ndarray:
        return self._memory.numpy()[self.length * _CASE.itemsize :].view(_REASON)

    def mark(self, index: int, is_bad: bool) -> None:
        """Keep the latest verdict only, or bad luck with crops would add up to the limit over a long run."""
        self._cases["is_bad"][index] = is_bad

    def bad_cases(self) -> list[int]:
        """The cases whose draws all failed the last time that they were tried."""
        return np.flatnonzero(self._cases["is_bad"]).tolist()

    def note_redraw(self, index: int) -> int:
        """Count a redraw that helped, and return the case's count."""
        self._cases["redrawn"][index] += 1
        return int(self._cases["redrawn"][index])

    def note_replacement(self, index: int, substitute: int | None) -> None:
        """Count that the case could not be served, and note which one was, if any."""
        self._cases["replaced"][index] += 1
        self._cases["substitute"][index] = 0 if substitute is None else substitute + 1

    def note_reason(self, index: int, reason: str) -> None:
        """Keep the reason in the case's own slot or the next free one, if there is one."""
        owners = self._reasons["owner"]
        usable = np.flatnonzero(owners == index + 1)
        usable = usable if usable.size else np.flatnonzero(owners == 0)
        if usable.size:
            # Cases start their search in different places, so that two workers do not take the same slot.
            slot = usable[np.searchsorted(usable, index % self._slots) % usable.size]
            self._reasons[slot] = (index + 1, reason.encode(errors="backslashreplace"))

    def reason(self, index: int) -> str:
        """Why the case last failed."""
        for text in self._reasons["text"][self._reasons["owner"] == index + 1]:
            return text.decode(errors="ignore")
        return f"See the log: reasons are kept for {_MOST_REASONS:,} cases."

    def failed_cases(self) -> list[int]:
        """The cases that were ever redrawn or replaced."""
        return np.flatnonzero(self._cases["redrawn"] | self._cases["replaced"]).tolist()

    def record(self, index: int, file: str) -> Replacement:
        """All that is known of one case."""
        redrawn, replaced, substitute, _ = self._cases[index].tolist()
        return Replacement(index, file, self.reason(index), redrawn, replaced, substitute - 1 if substitute else None)
