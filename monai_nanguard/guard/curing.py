"""Decides when a training run gets a cure, and gives it to all ranks."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from monai_nanguard.cures.applied import AppliedCures
from monai_nanguard.cures.cure import Cure
from monai_nanguard.cures.recurrence import TIMES, WINDOW, FaultKey, Recurrence, key_of
from monai_nanguard.cures.search import CureSearch
from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.guard.base import GuardState
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.incidents.records import Incident
from monai_nanguard.patching import Undo
from monai_nanguard.state.step_start import Parts, restore_scaler
from monai_nanguard.step.result import StepResult
from monai_nanguard.step.symptoms import Kind


@dataclass(frozen=True)
class Offer:
    """A cure that has made the step finite on one rank, for all ranks to take.

    Attributes:
        fix: Its record.
        used_up_scale: Whether the fault has driven the loss scale to its floor.
    """

    cure: Cure
    key: FaultKey
    fix: Incident
    used_up_scale: bool


class Curing:
    """The cures of one run.

    Attributes:
        has_hooks: Whether its steps need `begin_step`. Those of a healthy run do not.
    """

    def __init__(self, guard: GuardState, recorder: Recorder) -> None:
        self._guard, self._recorder = guard, recorder
        self._applied = AppliedCures(guard.options.repair_gradients)
        self._recurrence = Recurrence()
        self.has_hooks = guard.options.repair_gradients
        self.close = weakref.finalize(self, self._applied.close)
        if not guard.resumed:
            guard.cures = []

    def begin_step(self, parts: Parts, undo: list[Undo]) -> list[Tensor]:
        """See `AppliedCures.begin_step`. First takes over the cures of a state that has been loaded."""
        guard = self._guard
        if guard.has_loaded_cures:
            guard.has_loaded_cures, self.has_hooks = False, self.has_hooks or bool(guard.cures)
            self._applied.use(guard.cures, parts.networks)
            guard.log.fixes.clear()
            for cure in guard.cures:
                self._recorder.record_fix(cure.as_loaded_fix(), guard.log)
        guard.cures = self._applied.cures
        return self._applied.begin_step(undo, parts)

    def replaying(self, again: ReplayableStep | NoReplay, result: StepResult) -> ReplayableStep | NoReplay:
        """The replay with the run's cures. That of a repaired step must show what was repaired."""
        if isinstance(again, NoReplay):
            return again
        return self._applied.replaying(again, result.start.parts, cures_any=result.is_bad)

    def note_overflow(self) -> None:
        self._recurrence.add_overflow(self._recorder.tally.steps)

    def offer(
        self, result: StepResult, again: ReplayableStep | NoReplay, incident: Incident, is_last_chance: bool
    ) -> Offer | None:
        """Look for a cure if this rank's fault is due for one. `is_last_chance` says that the run would be given up."""
        options, step, key, fault = self._guard.options, self._recorder.tally.steps, key_of(incident), result.fault
        if key is None or fault is None or isinstance(again, NoReplay):
            return None
        used_up_scale = fault.symptom(Kind.LOWEST_SCALE) is not None
        times, is_overflow = self._recurrence.times(key, step, used_up_scale), incident.cause == "precision"
        is_due = options.policy == "rollback" and (times >= TIMES or (is_last_chance and times > 1))
        is_due |= options.repair_gradients and not is_overflow
        if not (is_due and self._recurrence.may_search(key, step)):
            return None
        cure = CureSearch(result, again, self._applied).find(is_overflow)
        if cure is None:
            self._recurrence.note_failed_search(key, step)
            return None
        symptom = f"one fault has spoiled {times} of the last {min(step, WINDOW)} steps"
        return Offer(cure, key, cure.as_fix(incident, symptom), used_up_scale)

    def take(self, incidents: Sequence[Incident], offers: Sequence[Offer], parts: Parts) -> list[Incident]:
        """Count a bad step with all ranks' `incidents`, and apply their `offers`. Returns the fixes to record."""
        self._recurrence.add_bad_step(self._recorder.tally.steps, incidents)
        new = {offer.cure: offer for offer in reversed(offers)}
        for offer in offers:
            self._recorder.count(cured_steps=self._recurrence.forget(offer.key))
        if new:
            self._applied.use([*self._applied.cures, *new], parts.networks)
            self._guard.cures, self.has_hooks = self._applied.cures, True
        # At its floor, a scale lets small gradients underflow, and it would need thousands of steps to rise again.
        for scaler in parts.scalers if any(offer.used_up_scale for offer in offers) else ():
            restore_scaler(scaler, [])
        return [offer.fix for offer in new.values()]
