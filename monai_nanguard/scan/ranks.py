"""Shares a scan out over the ranks of `torchrun`.

It talks through the launcher's key-value store and makes no process group, so the training's own group is untouched.
A share goes to the first rank that claims it, so a scan that only rank 0 runs ends where a collective would hang.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from monai_nanguard.scan.result import Harvest

_CHUNK = 4 << 20  # The store refuses values over 8 MiB.
_PATIENCE_AFTER_INTERRUPT = 10.0  # Seconds. torchrun kills its ranks 30 seconds after Ctrl-C.
_calls: Counter[str] = Counter()


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def rank() -> int:
    """This process's rank under `torchrun`, or else 0."""
    return int(os.environ["RANK"]) if _launched() else 0


def ranks_on_this_host() -> int:
    """How many ranks share this host's cores."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if _launched() else 1


class Team:
    """The ranks that scan the same thing. Outside `torchrun` it is this process alone, with one share.

    Args:
        work: What is scanned. Ranks that differ in it work apart. `None` is for work that has no name.
    """

    def __init__(self, work: object) -> None:
        self.size = 1
        self._store: Any = None
        self._mine: set[int] = set()
        if work is None or not _launched() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return
        from torch.distributed import PrefixStore, TCPStore

        name = hashlib.sha256(ascii(work).encode()).hexdigest()
        _calls[name] += 1
        prefix = f"nanguard/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}/{_calls[name]}"
        self._store = PrefixStore(prefix, TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        self.size = int(os.environ["WORLD_SIZE"])

    def claim(self) -> Iterator[int]:
        """This rank's own share, and after it those of ranks that have not turned up."""
        for offset in range(self.size):
            share = (rank() + offset) % self.size
            if self._store is None or self._store.add(f"claimed/{share}", 1) == 1:
                self._mine.add(share)
                yield share

    def publish(self, share: int, harvest: Harvest) -> None:
        """Hand the other ranks a share's findings."""
        if self._store is not None:
            content = pickle.dumps(harvest)
            starts = range(0, len(content), _CHUNK)
            for part, start in enumerate(starts):
                self._store.set(f"part/{share}/{part}", content[start : start + _CHUNK])
            self._store.set(f"done/{share}", str(len(starts)))

    def collect(self, harvest: Harvest, interrupted: bool) -> None:
        """Add the other ranks' shares as they finish. torchrun ends the wait if one of them dies."""
        awaited = set(range(self.size)) - self._mine if self._store is not None else set()
        deadline = time.monotonic() + _PATIENCE_AFTER_INTERRUPT if interrupted else float("inf")
        while awaited and time.monotonic() < deadline:
            try:
                for share in [share for share in awaited if self._store.check([f"done/{share}"])]:
                    parts = range(int(self._store.get(f"done/{share}")))
                    other = pickle.loads(b"".join(self._store.get(f"part/{share}/{part}") for part in parts))
                    awaited.remove(share)
                    harvest.add(other)
                time.sleep(0.05 if awaited else 0)
            except KeyboardInterrupt:
                deadline = min(deadline, time.monotonic() + _PATIENCE_AFTER_INTERRUPT)
