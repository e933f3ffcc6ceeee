"""Carries out a stop: the run's last incident, its exception, and the checkpoints that the user can go on from."""

from __future__ import annotations

import itertools
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from monai_nanguard import torch_compat
from monai_nanguard.errors import TrainingStopped
from monai_nanguard.explain.explainer import with_action
from monai_nanguard.guard import messages
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.snapshots import Snapshots
from monai_nanguard.incidents.recorder import Recorder, now
from monai_nanguard.incidents.records import Incident
from monai_nanguard.logs import logger, printable
from monai_nanguard.ranks.votes import own_rank
from monai_nanguard.state.checkpoint import checkpoint_of
from monai_nanguard.state.snapshot import Snapshot
from monai_nanguard.state.training_state import TrainingState
from monai_nanguard.step.checks import is_usable
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.exceptions import in_short
from monai_nanguard.tensors.values import fits_half

_MOST_BEFORE_FILES = 3
_TOO_LARGE = "The saved weights have diverged, and there is no snapshot: resume from an earlier checkpoint of your own."
_numbers = itertools.count()
_identities: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def identity_of(model: TrainingState) -> int:
    """A number that stays with a network through all its runs, and that no later network gets."""
    owner = _owner(model)
    return -1 if owner is None else _identities.setdefault(owner, next(_numbers))


def forget_identity(model: TrainingState) -> None:
    """Drop the network's identity number, because the program has begun another model in the same network."""
    if (owner := _owner(model)) is not None:
        _identities.pop(owner, None)


def _owner(model: TrainingState) -> Any:
    return next((one for one in (*model.trained, *model.parts.optimizers) if type(one).__hash__ is not None), None)


def fingerprint_of(model: TrainingState) -> object:
    """Return a value that changes when the program loads weights, sets a learning rate or makes a new optimizer."""
    optimizers = list(map(id, model.parts.optimizers))
    return identity_of(model), optimizers, torch_compat.versions_of(model.weights), model.learning_rates()


class Stopping:
    """Stops one run.

    Attributes:
        error: Why the run stopped, if it did.
        is_finite: False if no finite state is left.
        is_repeat: Whether the program has caught a stop of this model, and gone on with nothing changed.
        is_held: Whether the program goes on while the model gets no more updates.
        stops_alone: Whether no other rank is told of the stop, so that this rank must write `last_good.pt`.
        context: The run's `StepContext`, once the run has found its networks.
        snapshots: The snapshots of these networks.
    """

    def __init__(self, guard: GuardState, recorder: Recorder, is_plain_loop: bool) -> None:
        self._guard, self._recorder, self._is_plain_loop = guard, recorder, is_plain_loop
        self.is_repeat = False
        self.error: TrainingStopped | None = None
        self.is_finite, self.stops_alone, self.is_held = True, False, False
        self.context: StepContext | None = None
        self.snapshots: Snapshots | None = None

    @property
    def spares_program(self) -> bool:
        """Whether a stop ends only this model's training and the program goes on, as for one trial of a sweep."""
        guard = self._guard
        if not (guard.is_unedited and self.context) or guard.options.policy == "stop" or guard.options.raise_on_stop:
            return False
        return bool(guard.trained_models - {identity_of(self.context.model)})

    def for_validation(self, reason: str, incident: Incident, iteration: int, epoch: int) -> None:
        """Stop the run because of its validations: save `last_good.pt`, set `error` and record the stop."""
        self._recorder.note_stop(reason)
        self._guard.stopped = True
        saved = self._save_last_good(iteration, False)
        where = f" {saved['outcome']}" if "outcome" in saved else ""
        if self._guard.log.folder is None:
            where = " The networks hold their latest weights. With an output_dir, these would be in last_good.pt."
        elif "last_good_file" in saved:
            where = f" Saved: {os.path.join(saved['output_dir'], saved['last_good_file'])}"
        self.error = TrainingStopped(f"Training stopped at iteration {iteration}: {reason}.{where}\n{incident}")
        if not any(known is incident for known in self._guard.log.incidents[-1:]):
            evidence = {**incident.evidence, "time": now(), "symptom": f"in validation, {incident.evidence['symptom']}"}
            own = replace(incident, iteration=iteration, epoch=epoch, evidence=evidence)
            own = with_action(own, "stopped", self._recorder.id, **{**saved, "outcome": messages.of_stop(reason)})
            self._recorder.record(own, self._guard.log, is_news=False)

    def for_bad_step(
        self, incident: Incident, reason: str, restored: Snapshot | None = None, is_lost: bool = False
    ) -> None:
        iteration = restored.iteration if restored else incident.iteration - 1
        saved = {} if self.is_repeat else self._save_last_good(iteration, is_lost, only_names=is_lost)
        goes_on = not (is_lost or self.stops_alone) and (self.is_repeat or self.spares_program)
        self.is_held = goes_on and self._is_plain_loop
        outcome = messages.of_stop(reason, restored.iteration if restored else None, self.is_finite, bool(saved))
        outcome = " ".join(filter(None, (outcome, saved.pop("outcome", None), messages.HELD * goes_on)))
        incident = with_action(
            self._recorder.for_stop(incident), "stopped", self._recorder.id, outcome=outcome, **saved
        )
        self._recorder.note_stop(reason)
        self._guard.stopped = True
        self.error = TrainingStopped(str(incident))
        if self._is_plain_loop and self.context and not is_lost and self._guard.options.policy != "stop":
            self._guard.last_stop = fingerprint_of(self.context.model)
        self._recorder.record(incident, self._guard.log)
        # After a CUDA error, NCCL's watchdog aborts the process at any moment. So the small record went first.
        if is_lost and "last_good_file" in saved and (failure := self._save_last_good(iteration, True).get("outcome")):
            logger.warning(failure)

    def save_after_error(self, iteration: int) -> None:
        if "last_good_file" in (saved := self._save_last_good(iteration, False)):
            file = os.path.join(saved["output_dir"], saved["last_good_file"])
            logger.warning(printable(f"The program is ending with an exception. Its model is saved in {file}"))
            if doubt := saved.get("outcome"):
                logger.warning(doubt)

    def save_before(self, calm: int, iteration: int) -> str | None:
        """For an alert at `iteration`, write the last snapshot up to iteration `calm`. Returns the file's name."""
        guard, folder, context = self._guard, self._guard.log.folder, self.context
        snapshot = self.snapshots.before(calm) if self.snapshots else None
        if not (folder and snapshot and context) or snapshot.iteration > calm:
            return None
        is_writer = own_rank() == 0 or context.ranks.size == 1
        if snapshot.saved_as is None and is_writer and guard.states_saved < _MOST_BEFORE_FILES:
            guard.states_saved += 1
            state = guard.state_dict()
            state["finite_faults"] |= {**snapshot.note, "step": snapshot.iteration}
            with suppress(Exception):  # An alert must not end a run. The folder warns of a disk that fails.
                content = {"iteration": snapshot.iteration, "guard": state, **checkpoint_of(context.model, snapshot)}
                snapshot.saved_as = folder.save(f"before_{iteration}.pt", content)
        return snapshot.saved_as

    def _save_last_good(self, iteration: int, is_lost: bool, only_names: bool = False) -> dict[str, Any]:
        """Write `last_good.pt`. Returns evidence for the incident: where the file is, or why there is no file."""
        folder, context, snapshots = self._guard.log.folder, self.context, self.snapshots
        if (
            folder is None
            or context is None
            or snapshots is None
            or not (own_rank() == 0 or self.stops_alone or context.ranks.size == 1)
        ):
            return {}
        model = context.model
        is_good = not is_lost and is_usable(model)
        has_diverged = is_good and not all(fits_half(weight) for weight in model.weights if weight.ndim > 1)
        snapshot = None if is_good and not has_diverged else snapshots.newest
        if not (model.parts.networks or model.parts.optimizers) or not (is_good or snapshot):
            return {"outcome": "There is no finite state or snapshot to write to last_good.pt."}
        if only_names:
            return {"last_good_file": folder.next_name("last_good.pt"), "output_dir": str(folder.path)}
        content = {"iteration": snapshot.iteration if snapshot else iteration, "guard": self._guard.state_dict()}
        try:
            name = folder.save("last_good.pt", {**content, **checkpoint_of(model, snapshot, is_lost)})
        except Exception as error:  # The stop and its incident matter more.
            return {"outcome": f"last_good.pt could not be written ({in_short(error)})."}
        doubt = {"outcome": _TOO_LARGE} if has_diverged and not snapshot else {}
        return {"last_good_file": name, "output_dir": str(folder.path), **doubt} if name else {}
