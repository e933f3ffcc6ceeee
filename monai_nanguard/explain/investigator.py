"""Decides which bad steps are worth a replay, so that a repeated fault does not slow the run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from monai_nanguard.explain.case import Case, Diagnosis
from monai_nanguard.explain.cause import by_replay, samples_at, unreplayed, without_replay

_BURST = 10.0
_STEPS_PER_REPLAY = 200  # An explanation costs up to ten steps, so this bounds its share of a run at 5%.
_MOST_KNOWN = 64


@dataclass(frozen=True)
class _Known:
    diagnosis: Diagnosis
    iteration: int
    step: int
    confirmed: bool


class Investigator:
    """Diagnoses the bad steps of one run.

    Once two replays of the same symptoms agree, further such steps take over their result and say so. They are
    replayed again after `_STEPS_PER_REPLAY` steps, since the same symptoms may come to have another cause.
    """

    def __init__(self) -> None:
        self._known: dict[object, _Known] = {}
        self._budget = _BURST
        self._step = 0

    def diagnose(self, case: Case, iteration: int, step: int) -> Diagnosis:
        """The diagnosis of a bad step, which is the `step`th of the run."""
        diagnosis = without_replay(case)
        if diagnosis:
            return diagnosis
        if isinstance(case.rerun, str):
            return unreplayed(case, case.rerun)
        self._budget = min(_BURST, self._budget + (step - self._step) / _STEPS_PER_REPLAY)
        self._step = step
        known = self._known.get(case.signature)
        if known and known.confirmed and (step - known.step < _STEPS_PER_REPLAY or self._budget < 1):
            return _repeat(case, known)
        if self._budget < 1:
            return unreplayed(case, "too many steps were replayed lately")
        self._budget -= 1
        diagnosis = by_replay(case, case.rerun)
        same = known and (known.diagnosis.cause, known.diagnosis.origin) == (diagnosis.cause, diagnosis.origin)
        if len(self._known) >= _MOST_KNOWN:
            del self._known[next(iter(self._known))]
        self._known[case.signature] = _Known(diagnosis, iteration, step, bool(same))
        return diagnosis


def _repeat(case: Case, known: _Known) -> Diagnosis:
    diagnosis, batch = known.diagnosis, case.traits.batch
    alone = (0,) if batch.size == 1 and diagnosis.samples else ()
    return replace(
        diagnosis,
        finding=f"Same symptoms as iteration {known.iteration}, so not replayed. Then: {diagnosis.finding}",
        samples=samples_at(batch, case.traits.blank if diagnosis.cause == "blank_input" else alone),
        experiments={"replay": f"not made: a repeat of iteration {known.iteration}"},
    )
