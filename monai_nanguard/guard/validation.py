"""A guarded evaluator. It never skips a batch, which would flatter the score: a bad one voids the validation."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.explain.trend import Trend
from monai_nanguard.guard import policy
from monai_nanguard.guard.discovery import Found
from monai_nanguard.guard.inquiry import Account, Inquiry, concluded, guiltiest
from monai_nanguard.guard.journal import Journal, Ledger
from monai_nanguard.guard.messages import described
from monai_nanguard.guard.parts import Parts
from monai_nanguard.guard.ranks import Ranks, RollCall, own_rank, world_size
from monai_nanguard.guard.scene import Scene
from monai_nanguard.guard.step import Step
from monai_nanguard.guard.training import Outcome, Training
from monai_nanguard.guard.transaction import Transaction
from monai_nanguard.incidents.records import Incident
from monai_nanguard.logs import logger

# Seconds that a rank which has finished its first validation waits for the others to start theirs.
_WAIT_IF_LIKELY, _WAIT_OTHERWISE = 60.0, 3.0


class Validations:
    """The runs of one evaluator.

    Attributes:
        transaction: That of the step now running.
        is_void: Whether the current run has met a bad batch.
        stop: Why it stops the training, if it does.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._own_journal = Journal(ledger.folder)
        self._inquiry = Inquiry(ledger)
        self._steps = 0
        self._voids: tuple[Journal | None, int] = None, 0  # The training run, and its void validations in a row.
        self._was_alone = False
        self._scene: Scene | None = None
        self.transaction: Transaction | None = None
        self.is_void = False
        self.stop: TrainingStopped | None = None

    def begin(self, found: Found, training: Training | None, name: str, looks_sharded: bool) -> None:
        """Start a validation, inside a guarded `training` if there is one. `name` is the same on every rank."""
        parts = Parts(self._ledger.options, found, training=False)
        if not self._steps and described(parts) and own_rank() == 0:
            logger.info(f"Guarding the validation of {described(parts)}.")
        self._scene = Scene(self._ledger.options, parts, Ranks())
        independent = world_size() == 1 or (training is not None and training.is_alone)
        self._roll_call = None if independent else RollCall(name)
        self._wait = 0.0 if self._was_alone else _WAIT_IF_LIKELY if looks_sharded else _WAIT_OTHERWISE
        self._training = training
        self._journal = training.journal if training else self._own_journal
        self._account: Account | None = None
        self._first = True
        self.is_void, self.stop = False, None
        if training is None or training.ledger is not self._ledger:
            self._ledger.stopped = False

    @property
    def must_go_on(self) -> bool:
        """Whether other ranks may wait for this one in a later step."""
        return self._roll_call is not None and not self._was_alone

    def step(self, step: Step) -> Outcome:
        assert self._scene is not None
        self._steps += 1
        self._scene.begin_step()
        transaction = self.transaction = Transaction(self._scene, step)
        try:
            transaction.run(1.0)
        finally:
            self.transaction = None
        # Nothing changes the weights during a validation.
        transaction.conclude(check_weights=self._first, measure_batch=False)
        verdict, self._first = transaction.verdict, False
        self._ledger.last_step_ok = not verdict.bad
        if verdict.bad:
            self._scene.undo_step(raised=False)
            if not self.is_void:
                self._account = self._inquiry.account(self._scene, step, verdict, Trend(), self._journal, self._steps)
            self.is_void = True
        return Outcome(action="voided") if self.is_void else Outcome(verdict.output)

    def conclude(self, where: Any = None) -> Incident | None:
        """Agree with the other ranks, once. `where` is the state of the trainer, with its iteration and epoch."""
        assert self._scene is not None
        sharded = self._roll_call is not None and self._roll_call.all_present(self._wait)
        ranks = Ranks(dist.group.WORLD if sharded else None, self._scene.parts.devices)
        training, self._training, self._scene, self._was_alone = self._training, None, None, not sharded
        (self.is_void,) = ranks.any(self.is_void)
        self._journal.tally.validations += 1
        run, row = self._voids
        row = (row if run is self._journal else 0) + 1 if self.is_void else 0
        self._voids = self._journal, row
        if not self.is_void:
            return None
        gathered = ranks.gather((self._account, self._journal.id))
        incident, self._journal.id = guiltiest([account for account, _ in gathered if account]), gathered[0][1]
        options = self._ledger.options
        most = min(options.max_consecutive, training.ledger.options.max_consecutive) if training else row + 1
        reason = policy.after_void_validation(options.policy, row, most)
        outcome = f"Training stopped because {reason}." if reason and training else None
        incident = concluded(incident, "voided", self._journal.id, outcome)
        self._journal.tally.voided += 1
        self._journal.record(incident, self._ledger)
        if reason:
            self._ledger.stopped = True
            self.stop = TrainingStopped(str(incident))
            if training:
                training.request_stop(reason, incident, where.iteration, where.epoch, all_ranks_know=ranks.size > 1)
        return incident
