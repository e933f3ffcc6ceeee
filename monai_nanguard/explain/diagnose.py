"""From a step's result and something to run again, a diagnosis. A repeated fault is not replayed each time."""

from __future__ import annotations

from dataclasses import dataclass, replace

from monai_nanguard.explain import bad_data
from monai_nanguard.explain.cause import by_replay, unreplayed, without_replay
from monai_nanguard.explain.facts import Diagnosis, Facts, History, samples_at
from monai_nanguard.explain.replay import NoReplay, Replay, ReplayableStep
from monai_nanguard.step.exceptions import in_short
from monai_nanguard.step.result import StepResult

_BURST = 10.0
_STEPS_PER_REPLAY = 200  # An explanation costs up to ten steps, so this bounds its share of a run at 5%.
_MOST_KNOWN = 64


@dataclass(frozen=True)
class _Known:
    diagnosis: Diagnosis
    iteration: int
    step: int
    confirmed: bool


class Diagnoser:
    """Diagnoses the bad steps of one run.

    Once two replays of the same symptoms agree, further such steps take over their result and say so. They are
    replayed again after `_STEPS_PER_REPLAY` steps, since the same symptoms may come to have another cause.
    """

    def __init__(self) -> None:
        self._known: dict[object, _Known] = {}
        self._budget = _BURST
        self._step = 0

    def diagnose(self, result: StepResult, again: ReplayableStep | NoReplay, history: History, step: int) -> Diagnosis:
        """The diagnosis of a bad step, which is the `step`th of the run and has been undone."""
        assert result.fault is not None
        facts = Facts(result, result.fault, history)
        if result.fault.reports_overflow and isinstance(again, ReplayableStep):
            again = NoReplay.REPORTS_OVERFLOW
        try:
            return without_replay(facts) or self._by_replay(facts, again, step)
        except Exception as error:  # No explanation is worth the run.
            return unreplayed(facts, f"the diagnosis raised {in_short(error)}")

    def _by_replay(self, facts: Facts, again: ReplayableStep | NoReplay, step: int) -> Diagnosis:
        if isinstance(again, NoReplay):
            return unreplayed(facts, again.value)
        self._budget = min(_BURST, self._budget + (step - self._step) / _STEPS_PER_REPLAY)
        self._step = step
        symptoms = (replace(symptom, value=None) for symptom in facts.fault.symptoms)
        traits = (*facts.fault.traits.names(), *sorted({field.key for field in facts.fault.traits.non_finite}))
        course = bool(facts.history.growth), bool(bad_data.outliers(facts.fault))
        signature = (hash(tuple(symptoms)), facts.result.failed_update, traits, course, again.is_whole)
        known = self._known.get(signature)
        if known and known.confirmed and (step - known.step < _STEPS_PER_REPLAY or self._budget < 1):
            return _repeat(facts, known)
        if self._budget < 1:
            return unreplayed(facts, NoReplay.TOO_MANY.value)
        self._budget -= 1
        diagnosis = by_replay(facts, Replay(facts.result, again))
        same = known and (known.diagnosis.cause, known.diagnosis.origin) == (diagnosis.cause, diagnosis.origin)
        if len(self._known) >= _MOST_KNOWN:
            del self._known[next(iter(self._known))]
        self._known[signature] = _Known(diagnosis, facts.result.iteration, step, bool(same))
        return diagnosis


def _repeat(facts: Facts, known: _Known) -> Diagnosis:
    diagnosis, traits = known.diagnosis, facts.fault.traits
    alone = (0,) if traits.batch.size == 1 and diagnosis.samples else ()
    experiments = {"replay": f"not made: a repeat of iteration {known.iteration}"}
    if diagnosis.cause == "bad_input":  # Its samples and its advice are this batch's own.
        found = bad_data.outliers(facts.fault)
        own = (
            bad_data.huge_values(traits.batch, found)
            if found and (diagnosis.origin or not traits.non_finite)
            else bad_data.non_finite_values(facts.fault, facts.fault.bad_fields or traits.non_finite)
        )
        return replace(own, origin=diagnosis.origin, experiments=experiments)
    return replace(
        diagnosis,
        finding=f"Same symptoms as iteration {known.iteration}, so not replayed. As there: {diagnosis.finding}",
        samples=samples_at(traits.batch, traits.blank if diagnosis.cause == "blank_input" else alone),
        experiments=experiments,
        reproduced=False,
    )
