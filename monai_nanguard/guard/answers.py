"""What all ranks together do about a finite fault: an alert, a skip, or a rollback with a cap on the learning rate."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from monai_nanguard.explain.environment import environment
from monai_nanguard.explain.explainer import with_action
from monai_nanguard.explain.hidden_overflow import hidden_overflow
from monai_nanguard.explain.replay import NoReplay, ReplayableStep, if_allowed
from monai_nanguard.finite import wording
from monai_nanguard.finite.detectors import LARGE_UPDATE, Trend
from monai_nanguard.finite.monitor import FiniteFault, FiniteFaultMonitor, Memory, Meter, StepFacts
from monai_nanguard.finite.outliers import Outlier
from monai_nanguard.guard import messages, policy
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.snapshots import Snapshots
from monai_nanguard.guard.stopping import Stopping
from monai_nanguard.incidents.files import strict
from monai_nanguard.incidents.recorder import Recorder, now
from monai_nanguard.incidents.records import Incident
from monai_nanguard.ranks.votes import Votes, own_rank, world_size
from monai_nanguard.state.checkpoint import checkpoint_of
from monai_nanguard.state.snapshot import Snapshot
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.result import Outcome, StepResult

_FILES_SAVED = 3
_FILES_LISTED = 100
_RISEN = 1.01
_JUMPED = 10


@dataclass(frozen=True)
class RollbackTarget:
    """One rank's say in a rollback: the last `calm` iteration, a `lr_cap`, and the samples that did the harm."""

    calm: int
    lr_cap: float | None
    outlier: Outlier | None = None


@dataclass(frozen=True)
class _Told:
    """A trouble as a rank tells it to the others."""

    trouble: FiniteFault
    incident: Incident
    way_back: RollbackTarget


class Answers:
    """Serves one context. Every rank calls the same method after the same step."""

    def __init__(
        self, guard: GuardState, recorder: Recorder, stopping: Stopping, context: StepContext, snapshots: Snapshots
    ) -> None:
        self._guard, self._recorder, self._stopping = guard, recorder, stopping
        self._monitor, self._snapshots, self._context = (
            FiniteFaultMonitor(context.options, context.model, lambda: bool(snapshots.newest)),
            snapshots,
            context,
        )
        snapshots.note, snapshots.on_restore = self._monitor.note, self._monitor.go_back
        self._skipped_files: dict[str, None] = {}

    def begin_step(self, iteration: int, batch: Any) -> Meter:
        guard, monitor = self._guard, self._monitor
        if guard.loaded_finite:
            monitor.resume(guard.loaded_finite)
        guard.finite, guard.loaded_finite = monitor.memory, None
        return monitor.begin_step(iteration, batch)

    @property
    def memory(self) -> Memory:
        return self._monitor.memory

    def resume(self, memory: Memory) -> None:
        self._monitor.resume(memory)

    def start_afresh(self) -> None:
        self._monitor.start_afresh()

    def votes_on_snapshot(self, iteration: int) -> Votes:
        monitor = self._monitor
        needs_older = self._snapshots.needs_older(monitor.calm_iteration, iteration)
        return Votes(loss_is_rising=not monitor.is_calm, needs_older_snapshot=needs_older)

    def skip(self, meter: Meter, result: StepResult, trend: Trend, pass_length: float | None) -> str:
        """Record a step that has been undone as a spike. Returns the action."""
        own, monitor = [], self._monitor
        if meter.skips and meter.suspicion:
            words = wording.of_spike(meter.suspicion.spike, meter.suspicion.outlier, meter.signals.lr)
            own.append(FiniteFault(words, monitor.place_of(self._facts(result, None)), result.iteration - 1))
        incident = self._gather(own, trend)[0].incident
        monitor.count_skip()
        self._recorder.tally.bad_steps += 1
        for name in [sample.name for sample in incident.samples] or incident.evidence["files"]:
            if name and len(self._skipped_files) < _FILES_LISTED:
                self._skipped_files[name] = None
        guard, tally = self._guard, self._recorder.tally
        incident = with_action(incident, "skipped", self._recorder.id, skipped_files=list(self._skipped_files))
        progress = policy.Progress(tally.steps - tally.bad_steps, tally.bad_steps, pass_length)
        fault = policy.BadStep(explained_by_batch=True)
        decision = policy.after_bad_step(guard.options, guard.counters, fault, False, progress)
        guard.counters = decision.counters
        if decision.action == "stopped" and not self._stopping.is_repeat:
            self._stopping.for_bad_step(incident, decision.reason)
            return "stopped"
        if result.update_applied:
            guard.log.counts["partly_undone"] = guard.log.counts.get("partly_undone", 0) + 1
            incident = with_action(incident, "repaired", self._recorder.id, outcome=messages.UPDATE_STAYS)
        self._recorder.record(incident, guard.log)
        return "skipped"

    def follow(
        self, meter: Meter, result: StepResult, again: ReplayableStep | NoReplay | None, trend: Trend, may_settle: bool
    ) -> tuple[str, Snapshot] | None:
        """Add a step that was not undone. Returns the action and the snapshot, if the run then went back to one."""
        monitor, context = self._monitor, self._context
        monitor.observe(meter, self._facts(result, again))
        # The other ranks hear of a trouble in the next step's vote, which saves a collective in every step.
        has_pending_fault = monitor.has_pending_fault if context.ranks.size == 1 else result.has_pending_fault
        return self._settle(trend) if has_pending_fault and may_settle else None

    def _facts(self, result: StepResult, again: ReplayableStep | NoReplay | None) -> StepFacts:
        def find_overflow() -> Any:
            replay = again and if_allowed(again, self._context)
            can_replay = self._monitor.acts and isinstance(replay, ReplayableStep) and replay.is_whole
            return hidden_overflow(result, replay) if can_replay and isinstance(replay, ReplayableStep) else None

        applied = result.update_applied
        overflow = result.has(Outcome.OVERFLOW) and not applied
        return StepFacts(
            result.iteration,
            result.epoch,
            result.batch,
            applied,
            result.traits,
            overflow,
            result.measures.loss_scale,
            find_overflow,
        )

    def _settle(self, trend: Trend) -> tuple[str, Snapshot] | None:
        own, self._monitor.pending = self._monitor.pending, []
        told = self._gather(own, trend)
        harmful = [one for one in told if one.trouble.must_go_back]
        snapshot = self._agreed_snapshot([one.way_back for one in harmful]) if harmful else None
        causes = {harmful[0].incident.cause} if snapshot else set()
        for one in told:
            if one.incident.cause not in causes:  # Gradients are shared, so most troubles show on every rank.
                causes.add(one.incident.cause)
                self._monitor.heard(one.incident.cause)
                self._alert(one)
        return (self._roll_back(harmful, snapshot), snapshot) if snapshot else None

    @property
    def follows_large_update(self) -> bool:
        """Whether bad steps are a divergence, though it was too sudden to show as growth. All ranks agree on this."""
        return self._monitor.memory.detectors.updates.latest > LARGE_UPDATE

    def way_from_divergence(self, iteration: int) -> RollbackTarget:
        monitor = self._monitor
        if outlier := monitor.outlier_before(iteration, 2 * self._guard.options.max_consecutive):
            return RollbackTarget(monitor.calm_iteration or iteration, None, outlier)
        return self._way_back(monitor.calm_iteration or iteration, monitor.memory.lr)

    def _way_back(self, calm: int, lr: float | None) -> RollbackTarget:
        """After harm at the rate `lr`."""
        snapshot = self._snapshots.before(calm)
        return RollbackTarget(calm, self._cap(lr, snapshot.note) if lr and snapshot else None)

    def _cap(self, lr: float, note: dict[str, Any]) -> float | None:
        """For a rate that has risen since the snapshot with this note, or was never right. Any other is only halved."""
        memory = self._monitor.memory
        gentle = memory.detectors.updates.gentle_lr if note["is_early"] else None
        # A rate that leaps in one step may be a slip, and a low cap early in a warm-up would stop the learning.
        if memory.lr and lr > _JUMPED * memory.lr and not self._guard.counters.rollbacks:
            return gentle and min(max(gentle, memory.lr), lr / 2)
        if gentle and gentle < lr / 2:
            return gentle
        return memory.detectors.collapses.safe_lr(lr) if lr > _RISEN * (note["lr"] or 0.0) else None

    def go_back(self, ways: Sequence[RollbackTarget], before: policy.Counters) -> Snapshot | None:
        """Restore the state before the harm on any rank, and cap the learning rate."""
        if snapshot := self._snapshots.before(min(way.calm for way in ways)):
            self._restore(snapshot, ways, before)
        return snapshot

    def _restore(self, snapshot: Snapshot, ways: Sequence[RollbackTarget], before: policy.Counters) -> None:
        """Where a sample did the harm, the rate stays as it was `before`."""
        self._snapshots.restore_only(snapshot)
        guard, outliers = self._guard, [way.outlier for way in ways if way.outlier]
        for outlier in outliers:
            self._monitor.note_damaged(outlier)
        if outliers:
            guard.counters = replace(guard.counters, lr_factor=before.lr_factor, lr_cap=before.lr_cap)
        else:
            guard.counters = policy.with_cap(guard.counters, [way.lr_cap for way in ways])

    def _agreed_snapshot(self, ways: Sequence[RollbackTarget]) -> Snapshot | None:
        snapshot = self._snapshots.before(min(way.calm for way in ways))
        return snapshot if all(self._context.ranks.gather(snapshot is not None)) else None

    def _roll_back(self, harmful: list[_Told], snapshot: Snapshot) -> str:
        guard, tally, incident = self._guard, self._recorder.tally, harmful[0].incident
        decision = policy.after_harm(guard.options, guard.counters, "the weights were harmed")
        before, guard.counters, guard.last_step_ok = guard.counters, decision.counters, False
        self._restore(snapshot, [one.way_back for one in harmful], before)
        tally.bad_steps += 1
        if decision.action == "stopped":
            self._stopping.for_bad_step(incident, decision.reason, snapshot)
        else:
            tally.rollbacks += 1
            outcome = messages.of_rollback(snapshot.iteration, guard.counters, before)
            self._recorder.record(with_action(incident, "rolled_back", self._recorder.id, outcome=outcome), guard.log)
        return decision.action

    def _alert(self, told: _Told) -> None:
        more: dict[str, Any] = {"before_file": self._save_before(told)}
        if told.trouble.must_go_back:
            more["outcome"] = "There is no snapshot to go back to, so training goes on."
        self._recorder.record(with_action(told.incident, "warned", self._recorder.id, **more), self._guard.log)

    def _save_before(self, told: _Told) -> str | None:
        guard, folder = self._guard, self._guard.log.folder
        snapshot = self._snapshots.before(told.trouble.calm)
        if not (folder and snapshot) or snapshot.iteration > told.trouble.calm:
            return None
        is_writer = own_rank() == 0 or self._context.ranks.size == 1
        if snapshot.saved_as is None and is_writer and guard.states_saved < _FILES_SAVED:
            guard.states_saved += 1
            state = guard.state_dict()
            state["finite_faults"] |= {**snapshot.note, "step": snapshot.iteration}
            with suppress(Exception):  # An alert must not end a run. The folder warns of a disk that fails.
                content = {"iteration": snapshot.iteration, "guard": state}
                name = f"before_{told.incident.iteration}.pt"
                snapshot.saved_as = folder.save(name, {**content, **checkpoint_of(self._context.model, snapshot)})
        return snapshot.saved_as

    def _gather(self, troubles: list[FiniteFault], trend: Trend) -> list[_Told]:
        """Every rank's troubles. Those that name a sample come first."""
        own = [
            _Told(one, self._incident(one, trend), replace(self._way_back(one.calm, one.lr), outlier=one.outlier))
            for one in troubles
        ]
        ranks = self._context.ranks.gather((self._recorder.id, own))
        self._recorder.id = ranks[0][0]
        return sorted((one for _, told in ranks for one in told), key=lambda one: not one.incident.samples)

    def _incident(self, trouble: FiniteFault, trend: Trend) -> Incident:
        words, place = trouble.words, trouble.place
        evidence = {
            "time": now(),
            "world_size": world_size(),
            "symptom": words.symptom,
            "finding": words.finding,
            "files": place.files,
            "recent_losses": list(trend.losses.recent),
            "recent_grad_norms": list(trend.grad_norms.recent),
            "learning_rates": self._context.model.learning_rates(),
            "lr_factor": self._guard.counters.lr_factor,
            "environment": environment(self._context.model.parts.devices, None),
        }
        incident = Incident(place.iteration, place.epoch, own_rank(), "", place.update_applied, words.cause)
        return replace(
            incident, origin=words.origin, samples=words.samples, evidence=strict(evidence), advice=words.advice
        )
