"""Stopping a run: its last incident, its exception and `last_good.pt`."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from monai_nanguard.errors import TrainingStopped
from monai_nanguard.explain.exceptions import in_short
from monai_nanguard.explain.explainer import with_action
from monai_nanguard.guard import messages
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.checkpoint import checkpoint_of
from monai_nanguard.guard.detectors.state import is_usable
from monai_nanguard.guard.distributed import own_rank
from monai_nanguard.guard.snapshot import Snapshot
from monai_nanguard.guard.snapshots import Snapshots
from monai_nanguard.guard.watcher import Watcher
from monai_nanguard.incidents.recorder import Recorder, now
from monai_nanguard.incidents.records import Incident


class Stopping:
    """Stops one run.

    Attributes:
        error: Why the run stopped, if it did.
        is_finite: False if no finite state is left.
        is_alone: Whether no other rank hears of the stop, so that this one must write `last_good.pt`.
        watcher: That of the run, once it has met its networks.
        snapshots: Those of that watcher's networks.
    """

    def __init__(self, guard: GuardState, recorder: Recorder) -> None:
        self._guard, self._recorder = guard, recorder
        self.error: TrainingStopped | None = None
        self.is_finite, self.is_alone = True, False
        self.watcher: Watcher | None = None
        self.snapshots: Snapshots | None = None

    def for_validation(self, reason: str, incident: Incident, iteration: int, epoch: int) -> None:
        """The incident of the void validation has been recorded."""
        self._recorder.tally.stop_reason, self._guard.stopped = reason, True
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
        saved = self._save_last_good(restored.iteration if restored else incident.iteration - 1, is_lost)
        outcome = messages.of_stop(reason, restored.iteration if restored else None, self.is_finite, bool(saved))
        outcome = " ".join(filter(None, (outcome, saved.pop("outcome", None))))
        incident = with_action(
            self._recorder.for_stop(incident), "stopped", self._recorder.id, outcome=outcome, **saved
        )
        self._recorder.tally.stop_reason, self._guard.stopped = reason, True
        self.error = TrainingStopped(str(incident))
        self._recorder.record(incident, self._guard.log)

    def _save_last_good(self, iteration: int, is_lost: bool) -> dict[str, Any]:
        """Write `last_good.pt`. Returns the evidence on it."""
        folder, watcher, snapshots = self._guard.log.folder, self.watcher, self.snapshots
        if (
            folder is None
            or watcher is None
            or snapshots is None
            or not (own_rank() == 0 or self.is_alone or watcher.ranks.size == 1)
        ):
            return {}
        model = watcher.model
        is_good = not is_lost and is_usable(model)
        snapshot = None if is_good else snapshots.newest
        if not (model.parts.networks or model.parts.optimizers) or not (is_good or snapshot):
            return {"outcome": "There is no finite state or snapshot to write to last_good.pt."}
        content = {"iteration": snapshot.iteration if snapshot else iteration, "guard": self._guard.state_dict()}
        try:
            name = folder.save("last_good.pt", {**content, **checkpoint_of(model, snapshot, is_lost)})
        except Exception as error:  # The stop and its incident matter more.
            return {"outcome": f"last_good.pt could not be written ({in_short(error)})."}
        return {"last_good_file": name, "output_dir": str(folder.path)} if name else {}
