"""One guarded training run: a step's result goes in, and an action comes out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial

from monai_nanguard.batches.traits import Traits
from monai_nanguard.data.loading import Delivery
from monai_nanguard.errors import TrainingStopped
from monai_nanguard.explain.explainer import Explainer, RankReport, RunFacts, rank_at_fault, with_action
from monai_nanguard.explain.hidden_overflow import hidden_overflow
from monai_nanguard.explain.replay import NoReplay, ReplayableStep, if_allowed
from monai_nanguard.finite.detectors import LARGE_UPDATE, Trend
from monai_nanguard.finite.monitor import FiniteFault, FiniteFaultMonitor, Memory, StepFacts
from monai_nanguard.guard import damaged_samples, messages, policy, rollback
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.curing import Curing
from monai_nanguard.guard.reports import FiniteReport, RankMessage, bad_step_of, incident_of, is_explained_by_batch
from monai_nanguard.guard.signal_handlers import SignalHandlers
from monai_nanguard.guard.snapshots import Snapshots
from monai_nanguard.guard.stopping import Stopping, fingerprint_of, identity_of
from monai_nanguard.incidents.process import job_id
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.incidents.records import TRAINING, Incident, Origin
from monai_nanguard.incidents.verdict import is_mostly_blank
from monai_nanguard.logs import logger
from monai_nanguard.ranks.votes import Votes, own_rank, shared_job, world_size
from monai_nanguard.state.discovery import DiscoveredObjects
from monai_nanguard.state.snapshot import Snapshot
from monai_nanguard.state.training_state import LoadedWeights
from monai_nanguard.step.checks import is_usable
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.exceptions import in_short
from monai_nanguard.step.result import Outcome, StepResult, Update
from monai_nanguard.step.step import Step, StepInfo, StepRequests
from monai_nanguard.tensors.fused import device_is_lost

_ALL_MEASURED = 256
_PATIENCE = 500
_SEARCH_EVERY = 10
SHORTEST_FOLD = 20  # Meta-learning reloads its weights and makes a new optimizer every few steps.
_FILES_LISTED = 100


class TrainingRun:
    """One run of a trainer: begins each `Step`, and chooses a skip, rollback or stop from the step's result.

    Args:
        search: Finds the networks, optimizers and scalers that the step uses.
        is_plain_loop: Whether only an exception can end the loop.

    Attributes:
        watch: The `Step` that is open inside `step()`, if any.
        action: What was done about the latest step, or `None` if it was good.
        void_validation: The incident of the latest void validation.
        must_skip_bad_batch: Whether a step that its batch has spoiled is skipped even under the policy "stop".
        finds_rate: Whether this is a learning-rate finder's run, whose loss must be left to grow.
    """

    def __init__(self, guard: GuardState, search: Callable[[], DiscoveredObjects], is_plain_loop: bool = False) -> None:
        self.guard, self._search = guard, search
        if not guard.resumed:
            guard.counters = policy.Counters()
        guard.stopped, guard.last_step_ok = False, True
        self.recorder = Recorder(guard.log.folder, own_rank())
        self.context: StepContext | None = None
        self.watch: Step | None = None
        self.action: str | None = None
        self._stopping = Stopping(guard, self.recorder, is_plain_loop)
        self._signals = SignalHandlers()
        self._curing = Curing(guard, self.recorder)
        self._explainer = Explainer(guard.log, guard.options.save_batch, guard.options.save_state)
        self._snapshots: Snapshots
        self._loaded: LoadedWeights
        self._history_began = 0
        self._monitor: FiniteFaultMonitor | None = None
        self._memory: Memory | None = None
        self._skipped_files: dict[str, None] = {}
        self.latest_incident: Incident | None = None
        self._earlier: tuple[policy.Counters, tuple[Update, ...]] = guard.counters, ()
        self._trend = Trend()
        self.void_validation: Incident | None = None
        self._pass_length: Callable[[], float | None] = lambda: None
        self._deliveries: list[Delivery] = []
        self._needs_cleaning = self.must_skip_bad_batch = self.finds_rate = False
        self._stall_can_end = self._has_blank_alert = False
        self._hides_updates = False  # The weights move and no optimizer is called, as in the replay of a CUDA graph.
        self._finite_scores = self._bad_scores = 0
        self._stop_request: tuple[str, Incident] | None = None
        self._announced: str | None = None
        self._announced_for: object = None
        self._has_updated = self._has_reached_optimizer = self._warned_of_second_loss = False

    @property
    def stop(self) -> TrainingStopped | None:
        """Why the run stopped, if it did."""
        return self._stopping.error

    @property
    def is_finite(self) -> bool:
        """False if the run stopped with no finite state left."""
        return self._stopping.is_finite

    @property
    def is_held(self) -> bool:
        """Whether the guard has given up on this model alone, and holds back all its updates."""
        return self._stopping.is_held

    @property
    def raises(self) -> bool:
        """Whether an engine or a trainer raises the stop, once its last handlers are done."""
        return self.guard.options.raises and not self._stopping.spares_program

    @property
    def is_alone(self) -> bool:
        """Whether it is known that no other rank trains the same networks."""
        return self.context is not None and self.context.ranks.size == 1

    @property
    def _is_graphed(self) -> bool:
        """Whether the model has an optimizer whose updates Python never sees."""
        has_optimizers = self.context is not None and bool(self.context.model.parts.optimizers)
        return has_optimizers and self._hides_updates and not self._has_reached_optimizer

    def prepare(self) -> StepContext:
        """Return the `StepContext`, which is built only at the first step, since a run may first load weights."""
        if self.context is None or self.context.is_outdated:
            if self.context:
                self.context.close()
                self._trend = Trend()
            self.context = StepContext(self.guard.options, self._search, is_training=True)
            self._snapshots = Snapshots(self.guard.options, self.context.model, self.context.copies)
            self._loaded, self._has_updated = LoadedWeights(self.context.model), False
            self._stopping.context, self._stopping.snapshots = self.context, self._snapshots
            if self.guard.options.finite_faults != "ignore":
                snapshots = self._snapshots
                monitor = FiniteFaultMonitor(self.guard.options, self.context.model, lambda: bool(snapshots.newest))
                monitor.resume(self._memory or Memory())
                self._monitor, snapshots.note, snapshots.on_restore = monitor, monitor.note, monitor.go_back
            self._memory = None
        return self.context

    def record_start(self) -> None:
        """Record that the run has begun, or that its name or its ranks have become known."""
        name = messages.name_of(self.context.model) if self.context else ""
        is_mirror = own_rank() > 0 and not self.is_alone
        self.recorder.start(name, TRAINING, is_mirror, shared_job(job_id()))

    def announce(self) -> None:
        context = self.prepare()
        if self._announced_for is context.model.all_weights:
            return
        self.record_start()
        words = messages.described(context.model)
        if words != self._announced and (context.ranks.size == 1 or own_rank() == 0):
            messages.announce(context.model, self.guard.options.policy, context.ranks.size)
        self._announced, self._announced_for = words, context.model.all_weights

    @contextmanager
    def step(self, step: StepInfo, again: ReplayableStep | NoReplay) -> Iterator[Step]:
        """Guard the code inside as one step. Afterwards `action` says what was done about the step."""
        self.announce()
        try:
            self.watch = watch = self.begin_step(step)
            with watch.watching():
                yield watch
            self.watch = None
            self.end_step(watch, again)
        except BaseException as error:
            self.watch = None
            self.recover(step, error)
            raise

    def begin_step(self, step: StepInfo) -> Step:
        """Take the first snapshot if needed, wrap the signal handlers, and return a `Step` that is yet to be run."""
        self.clean_up_after_bad_step()
        context = self.prepare()
        context.model.refresh()
        share = self._loaded.share_loaded()
        # Where the optimizer steps outside the guarded code, each of its updates would look like a load.
        if share and (self._has_reached_optimizer or not context.accumulation.accumulates):
            self._start_history(is_whole=share > 0.75)
        self._pass_length, self._needs_cleaning, self.guard.resumed = step.pass_length, False, False
        meter = None
        if (monitor := self._monitor) and not self.finds_rate:
            if self.guard.loaded_finite:
                monitor.resume(self.guard.loaded_finite)
            self.guard.finite, self.guard.loaded_finite = monitor.memory, None
            meter = monitor.begin_step(step.iteration, step.batch)
        self._snapshots.take_first(step.iteration - 1, self._trend)
        if not self.recorder.tally.steps:
            context.copies.search()
            self._stopping.is_repeat = self.guard.last_stop is not None and self.guard.last_stop == fingerprint_of(
                context.model
            )
        if self.guard.options.save_state:
            self._explainer.before_step(context.model.parts)
        number = self.recorder.tally.steps + 1
        extras = StepRequests(
            lr_factor=self.guard.counters.lr_factor,
            check_moments=self._snapshots.is_due or not self._has_reached_optimizer,
            # The rate of blank inputs among good steps needs only a sample. One in 16 would fall in step with epochs.
            measure_batch=number <= _ALL_MEASURED or hash((number, 0)) % 17 == 0 or bool(meter and meter.needs_target),
            lr_cap=self.guard.counters.lr_cap,
            meter=meter,
        )
        if self._curing.has_hooks or self.guard.cures or self.guard.has_loaded_cures:
            extras = replace(extras, apply_cures=partial(self._curing.begin_step, context.model.parts))
        watch = Step(context, step, extras)
        watch.must_veto = self._stop_request is not None or self.is_held
        self._signals.install(self._make_finite)
        return watch

    def _start_history(self, is_whole: bool) -> None:
        """Drop the snapshots and trends after a load of weights. `is_whole` may also reset the policy's counters."""
        steps = self.recorder.tally.steps
        if is_whole and steps >= self._history_began + SHORTEST_FOLD and not self.guard.resumed:
            self.guard.counters = policy.Counters()
        self._history_began, self._trend = steps, Trend()
        self._snapshots.forget()
        if self.is_held:
            self._stopping.error, self._stopping.is_held, self._stopping.is_repeat = None, False, False
            self.guard.counters, self.guard.stopped = policy.Counters(), False
        if self._monitor:
            self._monitor.start_afresh()

    def clean_up_after_bad_step(self) -> None:
        """Repair any NaN that the loop's lines after a bad step have put into a buffer or into `also_restore`."""
        if self._needs_cleaning and self.context:
            self.context.restore_bad_buffers()
            self._snapshots.restore_non_finite_extras()

    def _make_finite(self) -> None:
        """Make the state finite in the middle of a step, before the program's signal handler saves a checkpoint."""
        if context := self.context:
            context.rewind_if_buffers_are_bad()
            self._snapshots.restore_non_finite_extras()
            if self._snapshots.newest and not is_usable(context.model):
                self._snapshots.newest.restore()

    def cancel_step(self) -> None:
        """Restore the signal handlers after calls that turned out to be no training step."""
        self._signals.remove()

    def end_step(self, watch: Step, again: ReplayableStep | NoReplay) -> None:
        """Act on a finished step's result and set `action`. `again` replays the step, to find a fault's cause."""
        self._signals.waits = True  # A replay or a rollback leaves the state half changed for a moment.
        try:
            self._join_parts_and_act(watch, again)
        finally:
            self._signals.remove()

    def _join_parts_and_act(self, watch: Step, again: ReplayableStep | NoReplay) -> None:
        result = watch.result
        if watch.outputs.other_bad_losses and not result.is_bad and not self._warned_of_second_loss:
            self._warned_of_second_loss = True
            messages.warn_of_second_loss(watch.outputs.other_bad_losses[0], result.iteration)
        if watch.unrecoverable_error:
            # The other ranks wait in a collective, and only the end of this process frees them.
            self.stop_after(result, NoReplay.RANKS_WAIT, "one rank raised where the others cannot be told")
            raise watch.unrecoverable_error
        if not watch.info.continues:
            self._earlier = self.guard.counters, result.updates
        elif self.action:  # The earlier part of this iteration was bad, and the guard has acted on it.
            return
        else:
            self.recorder.count(steps=-1)  # The two parts count as one step.
            if result.is_bad:
                self.guard.counters = self._earlier[0]
                result = replace(result, updates=(*self._earlier[1], *result.updates))
        self.action = self.act(result, again, watch)

    def act(self, result: StepResult, again: ReplayableStep | NoReplay, watch: Step | None = None) -> str | None:
        """Count a step, and apply the policy to any fault. Returns the action, or `None` for a good step."""
        assert self.context is not None
        norms = result.measures.weight_norms
        if watch and watch.meter and watch.meter.weights_replaced and self._loaded.are_usable(norms or ()):
            self._start_history(is_whole=False)
        if result.is_bad or self.recorder.tally.steps % _SEARCH_EVERY == 0:
            self.context.copies.search()
        if not (result.is_bad or self._has_reached_optimizer or result.reached_optimizer):
            self._hides_updates |= self._loaded.have_moved(norms)
        action = self._action_for(result, again, watch)
        self._loaded.note(None if action else norms)
        return action

    def _action_for(self, result: StepResult, again: ReplayableStep | NoReplay, watch: Step | None) -> str | None:
        """Count a step, then send a bad step to `_respond`, or a good step to the monitor and the snapshots."""
        measures = result.measures
        if not self.recorder.is_open:
            self.record_start()
        self.recorder.count(steps=1)
        self.recorder.note_error(None)
        if result.traits:
            self._count_blank_inputs(result.traits)
        if self._stall_can_end and self._monitor and not self._monitor.memory.detectors.stalls.is_standing:
            self._stall_can_end = False
            self.recorder.note_standing(None)
        optimizer = result.updates[0].optimizer if result.updates else None
        is_good = not (result.is_bad or result.fault or result.has(Outcome.OVERFLOW))
        self._deliveries = self.guard.loaders.note_step(result.batch, optimizer, is_good)
        if is_good and result.traits:
            self.guard.loaders.harmless.update(field.key for field in result.traits.non_finite)
        self.guard.last_step_ok, self._needs_cleaning = not result.is_bad, result.is_bad
        self._has_reached_optimizer |= result.reached_optimizer
        scale = None if result.is_bad else measures.loss_scale  # A bad step's has been undone.
        self.recorder.add_point(result.iteration, measures.loss, measures.grad_norm, scale)
        if self.is_held:
            self.recorder.count(bad_steps=1)
            return "skipped"
        if result.ended_window:
            self.recorder.count(windows=1, dropped_windows=result.is_bad or result.has(Outcome.DROPPED))
        monitor, meter = self._monitor, watch.meter if watch else None
        if result.is_bad:
            spike = monitor.skip(meter, self._facts(result, again)) if monitor and meter and result.is_spike else []
            return self._respond(result, again, spike)
        self._after_good_step(result, again)
        if monitor and watch and meter:
            monitor.observe(meter, self._facts(result, again if watch.info.has_output else NoReplay.NOT_RECORDED))
            # The other ranks hear of a finite fault in the next step's vote, which saves a collective in every step.
            is_pending = monitor.has_pending_fault if self.is_alone else result.has_pending_fault
            # A rollback in the middle of an accumulation window would keep gradients of the harmed weights.
            if is_pending and (result.reached_optimizer or not self._has_reached_optimizer):
                faults, monitor.pending = monitor.pending, []
                if action := self._respond(result, again, faults):
                    return action
        self._keep_snapshots(result)
        return None

    def _count_blank_inputs(self, traits: Traits) -> None:
        images = [field for field in traits.batch.with_role("input") if field.tensor.ndim > 2]
        # Beside a real image, a blank input may be a prompt or a missing modality.
        if len({field.key for field in images}) == 1:
            self.recorder.count(inputs=traits.batch.size, blank_inputs=len(traits.blank))
        if self.recorder.tally.steps >= _ALL_MEASURED:  # A sorted dataset may begin with blank slices.
            self._alert_if_blank()

    def _alert_if_blank(self) -> None:
        if is_mostly_blank(self.recorder.tally) and not self._has_blank_alert:
            self._has_blank_alert = True
            alert = messages.alert_of_blank_inputs(self.recorder.tally, own_rank())
            self.recorder.record(with_action(alert, "warned", self.recorder.id), self.guard.log)

    def _facts(self, result: StepResult, again: ReplayableStep | NoReplay) -> StepFacts:
        def find_overflow() -> Origin | None:
            assert self.context is not None
            replay = self._curing.replaying(if_allowed(again, self.context), result)
            if self.guard.options.finite_faults == "act" and isinstance(replay, ReplayableStep) and replay.is_whole:
                return hidden_overflow(result, replay)
            return None

        applied, scale = result.update_applied, result.measures.loss_scale
        overflow = result.has(Outcome.OVERFLOW) and not applied
        return StepFacts(
            result.iteration, result.epoch, result.batch, applied, result.traits, overflow, scale, find_overflow
        )

    def _after_good_step(self, result: StepResult, again: ReplayableStep | NoReplay) -> None:
        guard, measures = self.guard, result.measures
        overflowed = result.has(Outcome.OVERFLOW)
        if result.fault:
            self.recorder.count(repaired=1)
            incident = self._blame_rank(self._gather(result, again, self._report(result, again), []))
            self.recorder.record(with_action(incident, "repaired", self.recorder.id), guard.log)
        elif result.traits:
            self.recorder.count_traits("overflow" if overflowed else "good", result.traits.names())
        if result.update_applied and not self._has_updated and self.context:
            self._has_updated = True
            if guard.is_unedited and len(guard.trained_models) < 2:
                guard.trained_models.add(identity_of(self.context.model))
        if overflowed:
            self.recorder.count(overflows=1)
            self._curing.note_overflow()
        if guard.counters.consecutive and not overflowed:
            guard.counters = policy.after_good_step(guard.counters)
        self._trend.add(measures.loss, measures.grad_norm, measures.weight_norm)

    def _keep_snapshots(self, result: StepResult) -> None:
        assert self.context is not None
        guard, tally = self.guard, self.recorder.tally
        self._snapshots.take_first(result.iteration, self._trend)
        has_optimizers = bool(self.context.model.parts.optimizers) and not self._is_graphed
        is_due = self._snapshots.is_due and (result.reached_optimizer or not has_optimizers)
        self._snapshots.count_good_step()
        if is_due:
            monitor = self._monitor
            own = Votes(
                loss_is_rising=not (self._trend.is_calm() and (monitor is None or monitor.is_calm)),
                needs_older_snapshot=self._snapshots.needs_older(
                    monitor.calm_iteration if monitor else None, result.iteration
                ),
            )
            votes = self.context.ranks.agree(own)
            if not votes.loss_is_rising and self._snapshots.take(
                result.iteration, self._trend, votes.needs_older_snapshot
            ):
                guard.counters = policy.after_snapshot(guard.counters)
        if tally.steps == _PATIENCE and has_optimizers and not self._has_reached_optimizer:
            messages.warn_of_idle_optimizers(_PATIENCE)

    def _respond(self, result: StepResult, again: ReplayableStep | NoReplay, faults: list[FiniteFault]) -> str | None:
        """Decide on a skip, a rollback or a stop, and carry out the decision. All ranks call this after the same step.

        Args:
            result: A step that `Step` has undone, for NaN or for a spike, or a good step that confirmed `faults`.
            again: Runs the step again, to find the cause.
            faults: This rank's spikes, collapses and stalls.

        Returns:
            The action, or `None` if the faults call only for alerts.
        """
        assert self.context is not None
        guard, tally = self.guard, self.recorder.tally
        put_back = self._snapshots.restore_non_finite_extras() if result.is_bad else []
        is_non_finite = result.is_bad and not result.is_spike
        ranks = self._gather(result, again, self._report(result, again) if is_non_finite else None, faults)
        if is_non_finite and (request := next((rank.stop_request for rank in ranks if rank.stop_request), None)):
            self._stopping.for_validation(*request, result.iteration, result.epoch)
            return "stopped"
        has_snapshot = all(rank.has_snapshot for rank in ranks)
        finite = sorted((one for rank in ranks for one in rank.finite), key=lambda one: not one.incident.samples)
        if is_non_finite:
            incident, fault, targets = self._blame_rank(ranks), bad_step_of(ranks), self._divergence_targets(ranks)
        elif result.is_spike:
            incident, fault, targets = (
                self._with_skipped_files(finite[0].incident),
                policy.BadStep(explained_by_batch=True),
                [],
            )
        else:
            harms = [one for one in finite if one.is_harm and has_snapshot]
            self._alert(finite, told={one.incident.cause for one in harms[:1]})
            if not harms:
                return None
            incident, fault, targets = harms[0].incident, policy.BadStep(harmed=True), [one.target for one in harms]

        self.recorder.count(bad_steps=1)
        fixes = self._take_cures(ranks) if is_non_finite else []
        progress = policy.Progress(tally.steps - tally.bad_steps, tally.bad_steps, ranks[0].pass_length)
        decision = policy.after_bad_step(guard.options, guard.counters, fault, has_snapshot, progress)
        # The guard gives up once, and good batches may yet come.
        goes_on = self._stopping.is_repeat or (self.must_skip_bad_batch and fault.damaged_batch)
        if decision.action == "stopped" and goes_on and not (decision.restore or fault.ruined):
            decision = replace(decision, action="skipped")
        before, guard.counters, guard.last_step_ok, snapshot = guard.counters, decision.counters, False, None
        if decision.restore:
            is_repair, skip_newest = decision.action == "repaired", any(rank.newest_is_suspect for rank in ranks)
            snapshot = self._snapshots.repair() if is_repair else self._roll_back(targets, before, skip_newest)
            self._trend = deepcopy(snapshot.trend)
            self.recorder.count(rollbacks=decision.action == "rolled_back")
            if targets:
                self.recorder.note_standing(None)

        incident = with_action(incident, "", self.recorder.id, left_non_finite=self.context.model.bad_frozen_weights())
        if decision.action == "stopped":
            self._stopping.is_finite = decision.restore or not fault.ruined
            self._stopping.for_bad_step(incident, decision.reason, snapshot)
            return "stopped"
        action = "rolled_back" if snapshot and self._is_graphed else decision.action  # There no update can be vetoed.
        outcome = messages.of_put_back(put_back)
        if snapshot:
            outcome = messages.of_rollback(snapshot.iteration, guard.counters, before)
        elif result.update_applied:
            guard.log.counts["partly_undone"] = guard.log.counts.get("partly_undone", 0) + 1
            action, outcome = "repaired", " ".join(filter(None, (messages.UPDATE_STAYS, outcome)))
        self.recorder.record(with_action(incident, action, self.recorder.id, outcome=outcome), guard.log)
        for fix in fixes:
            self.recorder.record_fix(fix, guard.log)
        return "rolled_back" if action == "rolled_back" else "skipped"

    def _take_cures(self, ranks: list[RankMessage]) -> list[Incident]:
        assert self.context is not None
        incidents = [rank.non_finite.incident for rank in ranks if rank.non_finite]
        fixes = self._curing.take(incidents, [rank.offer for rank in ranks if rank.offer], self.context.model.parts)
        if fixes:
            self._explainer.forget_diagnoses()
        return fixes

    def _roll_back(
        self, targets: Sequence[rollback.RollbackTarget], before: policy.Counters, skip_newest: bool
    ) -> Snapshot:
        """Restore a snapshot from before the earliest harm on any rank, or a recent snapshot without `targets`."""
        snapshot = self._snapshots.before(min(target.calm for target in targets)) if targets else None
        if not (snapshot and self._monitor):
            return self._snapshots.restore(skip_newest)
        self._snapshots.restore_only(snapshot)
        for target in targets:
            self._monitor.note_damaged(target.outlier)
        self.guard.counters = rollback.counters_after(targets, before, self.guard.counters)
        return snapshot

    @property
    def _follows_large_update(self) -> bool:
        """Whether the latest update was so large that bad steps count as a divergence. All ranks agree on this."""
        return self._monitor is not None and self._monitor.memory.detectors.updates.latest > LARGE_UPDATE

    def _divergence_targets(self, ranks: list[RankMessage]) -> list[rollback.RollbackTarget]:
        """Return the ranks' rollback targets if the non-finite step is the end of a divergence, or else `[]`."""
        has_diverged = any(rank.non_finite and rank.non_finite.incident.cause == "divergence" for rank in ranks)
        return [rank.target for rank in ranks if rank.target and (has_diverged or self._follows_large_update)]

    def _with_skipped_files(self, incident: Incident) -> Incident:
        """A spike's incident, with the files of all the spikes that have been skipped."""
        for name in [sample.name for sample in incident.samples] or incident.evidence["files"]:
            if name and len(self._skipped_files) < _FILES_LISTED:
                self._skipped_files[name] = None
        return with_action(incident, "", self.recorder.id, skipped_files=list(self._skipped_files))

    def _alert(self, reports: list[FiniteReport], told: set[str]) -> None:
        """Record one alert for each cause that is not in `told`. Gradients are shared, so most show on every rank."""
        assert self._monitor is not None
        for report in reports:
            incident = report.incident
            if incident.cause not in told:
                told.add(incident.cause)
                self._monitor.heard(incident.cause)
                if incident.cause in ("collapse", "stall"):
                    self.recorder.note_standing(incident.cause)
                    self._stall_can_end = (
                        incident.cause == "stall" and self._monitor.memory.detectors.stalls.is_standing
                    )
                file = self._stopping.save_before(report.target.calm, incident.iteration)
                outcome = "There is no snapshot to go back to, so training goes on." if report.is_harm else None
                alert = with_action(incident, "warned", self.recorder.id, before_file=file, outcome=outcome)
                self.recorder.record(alert, self.guard.log)

    def run_facts(self, step: int, trend: Trend) -> RunFacts:
        return RunFacts(self.recorder.id, step, trend, own_rank(), world_size(), self.guard.counters.lr_factor)

    def _report(self, result: StepResult, again: ReplayableStep | NoReplay) -> RankReport:
        assert self.context is not None
        again = self._curing.replaying(if_allowed(again, self.context), result)
        report = self._explainer.explain(result, again, self.run_facts(self.recorder.tally.steps, self._trend))
        incident = damaged_samples.after_bad_step(self.guard, report.incident, result, self._deliveries)
        return replace(report, incident=incident)

    def _gather(
        self, result: StepResult, again: ReplayableStep | NoReplay, report: RankReport | None, faults: list[FiniteFault]
    ) -> list[RankMessage]:
        """Exchange with the other ranks what each rank has seen in this step. Returns the messages of all ranks."""
        assert self.context is not None
        snapshots, tally, finite, target = self._snapshots, self.recorder.tally, [], None
        if monitor := self._monitor:
            propose = partial(rollback.propose, monitor, snapshots, self.guard.counters)
            outlier = monitor.outlier_before(result.iteration, 2 * self.guard.options.max_consecutive)
            target = propose(monitor.calm_iteration or result.iteration, monitor.memory.lr, outlier)
            for one in faults:
                incident = incident_of(one, self.context.model, self.run_facts(tally.steps, self._trend))
                if incident.iteration == result.iteration:
                    incident = damaged_samples.with_files(incident, result.batch, (), self._deliveries)
                finite.append(FiniteReport(incident, propose(one.calm, one.lr, one.outlier), one.must_go_back))
        fault, is_sudden, offer = result.fault, self._follows_large_update, None
        if report and result.is_bad and not report.ruined:
            progress = policy.Progress(tally.steps - tally.bad_steps - 1, tally.bad_steps + 1, self._pass_length())
            is_last_chance = policy.would_give_up(self.guard.options, self.guard.counters, progress)
            offer = self._curing.offer(result, if_allowed(again, self.context), report.incident, is_last_chance)
        own = RankMessage(
            run_id=self.recorder.id,
            non_finite=report,
            explained_by_batch=bool(fault and report and is_explained_by_batch(fault, report, tally, is_sudden)),
            offer=offer,
            target=target,
            finite=finite,
            stop_request=self._stop_request,
            has_snapshot=snapshots.newest is not None,
            newest_is_suspect=snapshots.newest_is_suspect(self._trend),
            pass_length=self._pass_length(),
        )
        ranks = self.context.ranks.gather(own)
        self.recorder.id = ranks[0].run_id
        return ranks

    def _blame_rank(self, ranks: list[RankMessage]) -> Incident:
        """The incident of a step that was not finite, as the rank with the best evidence explains it."""
        reports = [rank.non_finite for rank in ranks if rank.non_finite]
        self.latest_incident = incident = rank_at_fault(reports, own_rank())
        traits = [trait for trait in ("blank_input", "empty_target") if incident.evidence[trait]]
        self.recorder.count_traits("bad", traits)
        return incident

    def recover(self, step: StepInfo, error: BaseException) -> None:
        """Restore a finite state after an exception has ended the step, since a handler may save a checkpoint."""
        self._signals.remove()
        if self.context is None or self.stop:
            return
        self.recorder.note_death(error)
        if device_is_lost(self.context.model.parts.devices):
            self._after_lost_device(step, error)
            return
        with suppress(RuntimeError):  # The first exception is the one to report.
            self.context.restore_after_error()
            self._snapshots.restore_non_finite_extras()
            if self._snapshots.newest and not is_usable(self.context.model):
                self._snapshots.restore()

    def _after_lost_device(self, step: StepInfo, error: BaseException) -> None:
        assert self.context is not None
        result = self.context.result_without_device(step.batch, step.iteration, step.epoch, in_short(error))
        self.stop_after(result, NoReplay.DEVICE_LOST, "the device takes no more work", is_lost=True)

    def stop_after(
        self, result: StepResult, again: ReplayableStep | NoReplay, reason: str, is_lost: bool = False, advice: str = ""
    ) -> None:
        """Stop on a bad step whose exception goes on to end the program. No other rank is asked."""
        self.record_start()
        self.recorder.count(steps=1, bad_steps=1)
        self.guard.last_step_ok = False
        report = self._report(result, again)
        self._stopping.is_finite, self._stopping.stops_alone = not (is_lost or report.ruined), True
        incident = replace(report.incident, advice=f"{report.incident.advice} {advice}".strip())
        self._stopping.for_bad_step(incident, reason, is_lost=is_lost)

    def request_stop(self, reason: str, incident: Incident, iteration: int, epoch: int, all_ranks_know: bool) -> None:
        """Stop because of a validation: now, or at the next step if the other ranks have yet to hear of it."""
        if all_ranks_know or self.context is None or self.is_alone:
            self._stopping.for_validation(reason, incident, iteration, epoch)
        else:
            self._stop_request = reason, incident

    def save_after_error(self, iteration: int) -> None:
        """Write `last_good.pt` when an unrelated exception ends the program, if the run has had a good step."""
        tally = self.recorder.tally
        if tally.steps > tally.bad_steps and not self.stop:
            self._stopping.save_after_error(iteration)

    def count_score(self, is_finite: bool) -> None:
        """Note a validation score by which the program chooses its best model."""
        self._finite_scores += is_finite
        self._bad_scores += not is_finite

    def finish(self, iteration: int, epoch: int) -> None:
        """At the end of training, mark the run as stopped if its validations cannot have chosen a best model."""
        tally = self.recorder.tally
        reason = policy.at_end_of_training(tally.validations, tally.voided, self._finite_scores, self._bad_scores)
        if reason and not self.stop:
            incident = self.void_validation or messages.incident_of_bad_scores(iteration, epoch, own_rank())
            self._stopping.for_validation(reason, incident, iteration, epoch)
            logger.warning(str(self.stop))

    def release(self) -> None:
        """Free the networks and snapshots without the garbage collector. The next step finds the networks again."""
        if self.context:
            self.context.close()
            self._snapshots.close()
            del self._snapshots, self._loaded
        self._memory = self._monitor.memory if self._monitor else self._memory
        self.context = self._stopping.context = self._stopping.snapshots = self._monitor = self._announced_for = None
        self._earlier, self._pass_length = (self.guard.counters, ()), lambda: None

    def close(self) -> None:
        self._signals.remove()
        self._curing.close()
        if self.context:
            self.context.close()
        if not self.stop:
            self._alert_if_blank()
        self.recorder.close()
