"""Counts how often each curable fault has spoiled a step lately. All ranks count the same steps."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable

from monai_nanguard.incidents.records import WEAK_CAUSES, Incident, Origin

TIMES, WINDOW = 10, 100
FaultKey = tuple[str, Origin | None]


def key_of(incident: Incident) -> FaultKey | None:
    """The cause and origin of an incident, if there may be a cure for such a fault."""
    in_backward = incident.origin is not None and incident.origin.phase == "backward"
    is_curable = incident.cause == "precision" or (in_backward and incident.cause in ("unstable_op", "blank_input"))
    return (incident.cause, incident.origin) if is_curable else None


class Recurrence:
    """The spoiled steps among the last `WINDOW`.

    A step without a known cause counts for any fault: a loop's first fault in a plain loss function cannot be
    replayed, and a scaler takes a singular gradient for a routine overflow until its scale is used up.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[int, frozenset[FaultKey], bool]] = deque(maxlen=WINDOW)
        self._bad_steps: Counter[FaultKey] = Counter()
        self._failures: Counter[FaultKey] = Counter()
        self._waits_until: dict[FaultKey, int] = {}

    def add_overflow(self, step: int) -> None:
        self._recent.append((step, frozenset(), False))

    def add_bad_step(self, step: int, incidents: Iterable[Incident]) -> None:
        """`incidents` has each rank's account of the step."""
        known = [incident for incident in incidents if incident.cause not in WEAK_CAUSES]
        keys = frozenset(filter(None, map(key_of, known)))
        if keys or not known:
            self._recent.append((step, keys, True))
            self._bad_steps.update(keys)

    def times(self, key: FaultKey, step: int, with_overflows: bool) -> int:
        """How many of the last steps the fault has spoiled, with `step`, which has yet to be added."""
        lately = ((keys, is_bad) for number, keys, is_bad in self._recent if number > step - WINDOW)
        return 1 + sum(key in keys if keys else is_bad or with_overflows for keys, is_bad in lately)

    def may_search(self, key: FaultKey, step: int) -> bool:
        return step >= self._waits_until.get(key, 0)

    def note_failed_search(self, key: FaultKey, step: int) -> None:
        """A search costs several steps, so each one that fails doubles the wait for the next."""
        self._waits_until[key] = step + TIMES * 2 ** self._failures[key]
        self._failures[key] += 1

    def forget(self, key: FaultKey) -> int:
        """Forget a fault that has been cured. Returns how many bad steps it has cost."""
        unexplained = sum(is_bad and not keys for _, keys, is_bad in self._recent)
        self._recent = deque((one for one in self._recent if one[1] and key not in one[1]), maxlen=WINDOW)
        return self._bad_steps.pop(key, 0) + unexplained
