"""A guarded training run: each step is judged, and a bad one is undone, explained and answered by the policy."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.explain.patterns import count_traits, share
from monai_nanguard.explain.trend import Trend
from monai_nanguard.guard import messages, policy
from monai_nanguard.guard.discovery import Found
from monai_nanguard.guard.inquiry import Account, Inquiry, concluded, guiltiest
from monai_nanguard.guard.journal import Journal, Ledger, now
from monai_nanguard.guard.parts import Parts
from monai_nanguard.guard.ranks import Ranks, own_rank, wrappers_of
from monai_nanguard.guard.rollback import Rollback
from monai_nanguard.guard.scene import Scene
from monai_nanguard.guard.step import Step, Verdict
from monai_nanguard.guard.transaction import Transaction
from monai_nanguard.incidents.records import Incident

_ALL_MEASURED = 256
_PATIENCE = 500


@dataclass(frozen=True)
class Outcome:
    """A step's `output` if it was good, else the `action` that was taken."""

    output: Any = None
    action: str | None = None


class Training:
    """One run of a trainer. It is made when the run starts, and meets the networks at the first step.

    Args:
        search: Finds what the step works with.
        shields_handlers: Whether other code may look at the gradients between steps.

    Attributes:
        transaction: That of the step now running.
        stop: Why the run stopped, if it did.
        is_finite: False if it stopped with no finite state left.
    """

    def __init__(self, ledger: Ledger, search: Callable[[], Found], shields_handlers: bool) -> None:
        self.ledger, self._search = ledger, search
        if not ledger.resumed:
            ledger.counters = policy.Counters()
        ledger.stopped, ledger.last_step_ok = False, True
        self.journal = Journal(ledger.folder)
        self.transaction: Transaction | None = None
        self.stop: TrainingStopped | None = None
        self.is_finite = True
        self._shields_handlers = shields_handlers
        self._inquiry = Inquiry(ledger)
        self._trend = Trend()
        self._stop_request: tuple[str, Incident] | None = None
        self._scene: Scene
        self._is_prepared = False
        self._announced: str | None = None

    def look_again(self) -> None:
        """Search afresh before the next step, which works with other objects."""
        if self._is_prepared:
            self._scene.is_outdated = True

    def _prepare(self) -> None:
        options = self.ledger.options
        parts = Parts(options, self._search(), training=True)
        wrappers = wrappers_of(parts.networks)
        ranks = Ranks(wrappers[0].process_group if wrappers else None, parts.devices)
        if self._is_prepared:
            self._scene.windows.release()
            self._trend = Trend()
        self._scene, self._rollback = Scene(options, parts, ranks, self._search), Rollback(options, parts)
        words = messages.described(parts)
        if words != self._announced and (ranks.size == 1 or own_rank() == 0):
            messages.announce(parts, options.policy, ranks.size)
        self._is_prepared, self._announced = True, words

    @property
    def is_alone(self) -> bool:
        """Whether it is known that no other rank trains the same networks."""
        return self._is_prepared and self._scene.ranks.size == 1

    def step(self, step: Step) -> Outcome:
        if not self._is_prepared or self._scene.is_outdated:  # No sooner, since a run may start by loading weights.
            self._prepare()
        scene, tally, self.ledger.resumed = self._scene, self.journal.tally, False
        scene.begin_step()
        self._rollback.catch_up(step.iteration - 1, self._trend)
        transaction = self.transaction = Transaction(scene, step, abort=self._stop_request is not None)
        try:
            transaction.run(self.ledger.counters.lr_factor)
        except BaseException:
            scene.tidy_up()
            raise
        finally:
            self.transaction = None
        tally.steps += 1
        verdict = transaction.verdict
        # The rate of blank inputs among good steps needs only a sample of them. 16 would fall in step with epochs.
        transaction.conclude(True, measure_batch=tally.steps <= _ALL_MEASURED or hash((tally.steps, 0)) % 17 == 0)
        if verdict.error and scene.ranks.size > 1:
            self._give_up(step, verdict)
        trend = self._trend
        needs_old_scale = verdict.bad and not verdict.shows_overflow
        flags = verdict.bad, verdict.repaired, transaction.open_overflow, needs_old_scale
        agreed = scene.ranks.any(*flags, *self._rollback.doubts(trend, verdict))
        verdict.bad, verdict.repaired, open_overflow, needs_old_scale, *doubts = agreed
        verdict.shows_overflow = verdict.bad and not needs_old_scale
        self._rollback.agree(*doubts)
        self.ledger.last_step_ok = not verdict.bad
        scale = None if verdict.bad else verdict.loss_scale  # A bad step's is about to be undone.
        self.journal.add_point(step.iteration, verdict.loss, verdict.grad_norm, scale)
        if verdict.reached and scene.windows.position:
            tally.windows += 1
            tally.dropped_windows += verdict.dropped or verdict.bad
        if verdict.bad:
            return Outcome(action=self._after_bad_step(step, transaction))
        self._after_good_step(step, transaction, open_overflow)
        return Outcome(verdict.output)

    def _after_good_step(self, step: Step, transaction: Transaction, open_overflow: bool) -> None:
        scene, verdict, tally = self._scene, transaction.verdict, self.journal.tally
        if verdict.repaired:
            tally.repaired += 1
            incident = self._agreed(self._account(step, verdict))[0]
            self.journal.record(concluded(incident, "repaired", self.journal.id), self.ledger)
        elif verdict.traits:
            count_traits(tally, "overflow" if verdict.overflow else "good", verdict.traits.names())
            if not verdict.overflow and not open_overflow:
                scene.note_good_batch(verdict.traits)
        if verdict.dropped and not verdict.updated:
            scene.undo_window()
        tally.overflows += verdict.overflow
        if verdict.overflow or (open_overflow and self._shields_handlers):
            scene.clear_overflow(transaction.unreached(), hide=self._shields_handlers)
        if not verdict.overflow:
            self.ledger.counters = policy.after_good_step(self.ledger.counters)
        self._trend.add(verdict.loss, verdict.grad_norm, verdict.weight_norm)
        scene.windows.end_step(bool(verdict.reached), bad=False)
        self._rollback.catch_up(step.iteration, self._trend)
        if self._rollback.after_good_step(step.iteration, self._trend, bool(verdict.reached)):
            self.ledger.counters = policy.after_snapshot(self.ledger.counters)
        if tally.steps == _PATIENCE == scene.windows.position and scene.parts.optimizers:
            messages.warn_of_idle_optimizers(_PATIENCE)

    def _after_bad_step(self, step: Step, transaction: Transaction) -> str:
        scene, verdict, ledger = self._scene, transaction.verdict, self.ledger
        with_gradients = transaction.open_gradients is not None and transaction.open_gradients.norm() != 0
        open_windows = scene.windows.left_open(transaction.unreached(), with_gradients, verdict.error is not None)
        scene.undo_step(raised=verdict.error is not None, keep_scale=verdict.shows_overflow)
        self.journal.tally.bad_steps += 1
        incident, accounts, request = self._agreed(self._account(step, verdict))
        if request:
            self.journal.tally.bad_steps -= 1
            self._stop_for(*request, step.iteration, step.epoch)
            return "stopped"
        # Where most batches hold a blank crop, one more says nothing about why the step failed.
        rare_blank = incident.evidence["blank_input"] and share(self.journal.tally, "good", "blank_input") < 0.5
        data = any(account.bad_data for account in accounts) or (rare_blank and scene.ranks.size == 1)
        fault = policy.Fault(any(account.ruined for account in accounts), data)
        decision = policy.after_bad_step(ledger.options, ledger.counters, fault, self._rollback.is_possible)
        ledger.counters = decision.counters
        restored = None
        if decision.restore:
            snapshot = self._rollback.restore()
            self._trend, restored = deepcopy(snapshot.trend), snapshot.iteration
            self.journal.tally.rollbacks += 1
        elif not open_windows and not verdict.updated and not fault.ruined:
            scene.undo_window()
        if decision.action == "stopped":
            self.is_finite = decision.restore or not fault.ruined
            self._stop(incident, decision.reason, restored)
        else:
            scene.windows.poison(open_windows)
            outcome = None if restored is None else messages.of_rollback(restored, decision.counters.lr_factor)
            self.journal.record(concluded(incident, decision.action, self.journal.id, outcome), ledger)
        scene.windows.end_step(bool(verdict.reached), bad=True)
        return decision.action

    def _account(self, step: Step, verdict: Verdict) -> Account:
        return self._inquiry.account(self._scene, step, verdict, self._trend, self.journal, self.journal.tally.steps)

    def _agreed(self, account: Account) -> tuple[Incident, list[Account], tuple[str, Incident] | None]:
        """The incident of the guilty rank, every rank's account, and any rank's request to stop."""
        gathered = self._scene.ranks.gather((account, self.journal.id, self._stop_request))
        accounts, ids, requests = (list(column) for column in zip(*gathered, strict=True))
        self.journal.id = ids[0]
        incident, request = guiltiest(accounts), next(filter(None, requests), None)
        if request is None:
            traits = [trait for trait in ("blank_input", "empty_target") if incident.evidence[trait]]
            count_traits(self.journal.tally, "bad", traits)
        return incident, accounts, request

    def _give_up(self, step: Step, verdict: Verdict) -> None:
        """The other ranks are waiting inside DDP's backward pass, and only the end of this process frees them."""
        self._scene.undo_step(raised=True)
        self.journal.tally.bad_steps += 1
        incident = self._account(replace(step, again="the other ranks are waiting"), verdict).incident
        self._stop(incident, "one rank raised, and the others cannot be told")
        self.stop = None
        if verdict.error:
            raise verdict.error

    def request_stop(self, reason: str, incident: Incident, iteration: int, epoch: int, all_ranks_know: bool) -> None:
        """Stop because of a validation: now, or at the next step if the other ranks have yet to hear of it."""
        if all_ranks_know or not self._is_prepared or self.is_alone:
            self._stop_for(reason, incident, iteration, epoch)
        else:
            self._stop_request = reason, incident

    def _stop_for(self, reason: str, incident: Incident, iteration: int, epoch: int) -> None:
        """Stop for a void validation, whose incident has been recorded."""
        self.journal.tally.stop_reason, self.ledger.stopped = reason, True
        self.stop = TrainingStopped(f"Training stopped at iteration {iteration}: {reason}.\n{incident}")
        if not any(known is incident for known in self.ledger.incidents[-1:]):
            evidence = {**incident.evidence, "time": now(), "symptom": f"in validation, {incident.evidence['symptom']}"}
            own = replace(incident, iteration=iteration, epoch=epoch, evidence=evidence)
            self.journal.record(
                concluded(own, "stopped", self.journal.id, messages.of_stop(reason)), self.ledger, log=False
            )

    def _stop(self, incident: Incident, reason: str, restored: int | None = None) -> None:
        incident = concluded(incident, "stopped", self.journal.id, messages.of_stop(reason, restored, self.is_finite))
        self.journal.tally.stop_reason, self.ledger.stopped = reason, True
        self.stop = TrainingStopped(str(incident))
        self.journal.record(incident, self.ledger)

    def close(self) -> None:
        if self._is_prepared:
            self._scene.windows.release()
        self.journal.close()
