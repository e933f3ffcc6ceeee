"""The healthy states that a rollback goes back to, in host memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor
from torch.nn.parameter import is_lazy

from monai_nanguard.finite.detectors import Trend
from monai_nanguard.logs import logger
from monai_nanguard.options import Options
from monai_nanguard.ranks.votes import ranks_sharing_host
from monai_nanguard.state.copies import NetworkCopies
from monai_nanguard.state.snapshot import Snapshot, content_of, load, loaded, rebuilt_with, to_host
from monai_nanguard.state.training_state import TrainingState, state_of
from monai_nanguard.step.checks import is_usable
from monai_nanguard.tensors.fused import non_finite, non_finite_kinds
from monai_nanguard.tensors.host_copy import HostCopy
from monai_nanguard.tensors.nests import leaves
from monai_nanguard.torch_compat import parameters_of

_KEPT = 2
_EARLIEST = 25
_OLDEST = 1000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Snapshots:
    """Keeps two snapshots under the policy `"rollback"`. Under other policies, keeps only a copy of `also_restore`.

    Attributes:
        note: Returns the monitor's state, which is stored with each snapshot.
        on_restore: Is called with a snapshot's note when the snapshot is restored.
    """

    def __init__(self, options: Options, model: TrainingState, copies: NetworkCopies) -> None:
        self._copies = copies
        self._model, self._extras, self._every = model, options.also_restore, options.snapshot_every
        self._keeps_model = options.policy == "rollback"
        self._kept: list[Snapshot] = []
        self._extras_alone: list[Any] = []
        self._extras_memory = HostCopy()
        self._weights: object = None
        self._since = self._good_steps = 0
        self.note: Callable[[], dict[str, Any]] = dict
        self.on_restore: Callable[[dict[str, Any]], None] = lambda note: None

    @property
    def newest(self) -> Snapshot | None:
        self._kept = [snapshot for snapshot in self._kept if snapshot.is_whole()]
        return self._kept[-1] if self._kept else None

    @property
    def is_due(self) -> bool:
        """Whether the next good step should end with a snapshot. This is the same on every rank."""
        early = max(self._good_steps - self._since, _EARLIEST)  # After 25 and 50 too: a run learns fast at first.
        return self._since + 1 >= min(self._every, early)

    def count_good_step(self) -> None:
        self._since += 1
        self._good_steps += 1

    def before(self, iteration: int) -> Snapshot | None:
        """Return the newest snapshot that is no newer than `iteration`, or else the oldest snapshot, if any."""
        kept = [snapshot for snapshot in self._kept if snapshot.is_whole()]
        return next(
            (snapshot for snapshot in reversed(kept) if snapshot.iteration <= iteration), kept[0] if kept else None
        )

    def needs_older(self, calm: int | None, iteration: int) -> bool:
        """Whether only the older snapshot is known to be unharmed, and is still recent enough for a rollback."""
        if calm is None or len(self._kept) < _KEPT:
            return False
        return self._kept[-1].iteration > calm and iteration - self._kept[0].iteration < _OLDEST

    def forget(self) -> None:
        """Drop all snapshots, so that no rollback undoes the program's loading of other weights."""
        self._kept, self._weights = [], None

    def close(self) -> None:
        """Drop the two callbacks, whose reference cycle would keep the networks on their device."""
        self.note, self.on_restore = dict, lambda note: None

    def take_first(self, iteration: int, trend: Trend) -> None:
        """Take the first snapshot, and a new first one once lazy or unfrozen weights have joined the training."""
        model = self._model
        if self._weights is model.all_weights:
            return
        self._weights = model.all_weights
        if self.newest:
            return
        if self._keeps_model and (size := self._too_large()):
            logger.warning(f"{size}, which is over a quarter, so the policy is 'skip' instead of 'rollback'.")
            self._keeps_model = False
        if not self._keeps_model or is_usable(model):
            self._take(iteration, trend)

    def take(self, iteration: int, trend: Trend, keep_older: bool = False) -> bool:
        """Take the snapshot that is due, of a state that has been checked. Returns whether a rollback can use it."""
        self._since = 0
        if keep_older:
            self._kept.reverse()  # The first snapshot in the list is replaced.
        return self._take(iteration, trend)

    def _take(self, iteration: int, trend: Trend) -> bool:
        if not (self._keeps_model and (self._model.trained or self._model.parts.optimizers or self._extras)):
            self._extras_alone = to_host(self._extras_memory, list(map(content_of, self._extras)))
            return False
        memory = self._kept.pop(0).memory if len(self._kept) >= _KEPT else HostCopy()
        self._kept.append(Snapshot(self._model, [*self._extras, *self._copies.following], iteration, trend, memory))
        self._kept[-1].note = self.note()
        return True

    def newest_is_suspect(self, trend: Trend) -> bool:
        """Whether the run is diverging, and had begun to by the newest snapshot."""
        if len(self._kept) < _KEPT or trend.is_calm():
            return False
        older, newer = (snapshot.trend.losses.level() for snapshot in self._kept)
        return newer > 1.5 * abs(older)

    def restore(self, skip_newest: bool = False) -> Snapshot:
        if skip_newest and len(self._kept) > 1:
            self._kept.pop()
        self._kept[-1].restore()
        self._copies.reset(self._kept[-1].objects)
        self.on_restore(self._kept[-1].note)
        self._since = 0
        return self._kept[-1]

    def repair(self) -> Snapshot:
        """Restore the newest snapshot after a bad batch ruined the weights, and take snapshots more often."""
        self._every = max(min(self._every, self._since) // 2, 1)
        return self.restore()

    def restore_only(self, snapshot: Snapshot) -> None:
        """Restore `snapshot` and drop the other snapshot, which is harmed or needlessly old."""
        self._kept = [snapshot]
        self.restore()

    def restore_non_finite_extras(self) -> list[str]:
        """Repair NaN and Inf in network copies and `also_restore`. Returns the class names repaired in the latter."""
        copies = [snapshot.extras for snapshot in reversed(self._kept)] + [self._extras_alone]
        owners = []
        self._copies.repair()
        for index, extra in enumerate(self._extras):
            content = content_of(extra)
            values = [leaf for _, leaf in leaves(content)]
            tensors = non_finite(value for value in values if isinstance(value, Tensor) and not is_lazy(value))
            bad = {*map(id, tensors), *(id(v) for v in values if isinstance(v, float) and not math.isfinite(v))}
            count = len(bad)

            def put_back(leaf: Any, saved: Any, bad: set[int] = bad) -> Any:
                if id(leaf) not in bad or saved is None or non_finite_kinds(getattr(saved, "values", saved)):
                    return leaf
                bad.remove(id(leaf))
                return loaded(saved, leaf)

            for saved in (saved for saved in copies if saved and bad):
                content = rebuilt_with(content, put_back, saved[index])
            if len(bad) < count:
                load(extra, content)
                owners.append(type(extra).__name__)
        return list(dict.fromkeys(owners))

    def _too_large(self) -> str | None:
        """Return a warning text if the snapshots of this host's ranks would take over a quarter of its memory."""
        model = self._model
        size = _bytes([*model.all_weights, *model.parts.buffers()])
        size += _bytes(leaf for extra in self._extras for _, leaf in leaves(content_of(extra)))
        for optimizer in model.parts.optimizers:
            # Before its first step an optimizer has no moments, and most will have two for each weight.
            moments = _bytes(leaf for _, leaf in leaves(list(state_of(optimizer).values())))
            size += moments or 2 * _bytes(parameters_of(optimizer))
        needed, memory = size * _KEPT * ranks_sharing_host(), host_memory()
        if needed <= memory / 4:
            return None
        return f"Snapshots would take {needed / 2**30:.3g} GiB of this host's {memory / 2**30:.3g} GiB of memory"


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if isinstance(t, Tensor) and not is_lazy(t))


def host_memory() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
