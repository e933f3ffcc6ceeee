"""The options and attributes that all four guards share."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard.guard.journal import Ledger
from monai_nanguard.guard.options import Options, several
from monai_nanguard.guard.policy import Counters
from monai_nanguard.incidents.files import FORMAT, OutputFolder, check_format
from monai_nanguard.incidents.records import Incident


class Guard:
    """Base class of `NanGuard`, `SafeTerminateOnNan`, `StepGuard` and `NanGuardCallback`."""

    def __init__(
        self,
        *,
        network: nn.Module | Iterable[nn.Module] | None = None,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        scaler: GradScaler | Iterable[GradScaler] | None = None,
        policy: str = "rollback",
        max_consecutive: int = 10,
        max_rollbacks: int = 3,
        snapshot_every: int = 100,
        lr_backoff: float = 0.5,
        also_restore: Any = (),
        max_grad_norm: float | None = None,
        repair_gradients: bool = False,
        explain: bool = True,
        output_dir: str | os.PathLike[str] | None = None,
        save_batch: bool = False,
        output_transform: Callable[[Any], Any] | None = None,
        raise_on_stop: bool = False,
    ) -> None:
        """
        Args:
            network: One or several. If left out, they are found when the run starts, as are the next two.
            optimizer: One or several.
            scaler: One or several `GradScaler`s.
            policy: `"stop"` undoes a bad step and stops. `"skip"` undoes it and goes on. `"rollback"` skips, and goes
                back to a healthy snapshot with a lower learning rate when skipping does not help.
            max_consecutive: The length of a row of bad steps, or of void validations, that ends the skipping.
            max_rollbacks: After so many, the next trouble stops the run on the last healthy snapshot. Ten healthy
                snapshots in a row refill this budget.
            snapshot_every: Good steps between snapshots.
            lr_backoff: What each rollback multiplies `lr_factor` by.
            also_restore: Tensors, or objects with `state_dict` and `load_state_dict`, to roll back too: an EMA copy.
            max_grad_norm: Clips each optimizer's unscaled gradients to this norm.
            repair_gradients: Under a finite loss, zeroes non-finite gradient elements and takes the step.
            explain: Replays a bad step to find its cause. The step function then runs again, up to the optimizer
                step that failed.
            output_dir: Where incidents and the curves for `nanguard report` are written. Without it, nothing is.
            save_batch: Keeps the first three bad batches in `output_dir`. They are patient data.
            output_transform: Picks what to check from the step's output.
            raise_on_stop: Raises `TrainingStopped` once a stopped run has ended. `StepGuard` always does.
        """
        options = Options(
            networks=several(network),
            optimizers=several(optimizer),
            scalers=several(scaler),
            policy=policy,
            max_consecutive=max_consecutive,
            max_rollbacks=max_rollbacks,
            snapshot_every=snapshot_every,
            lr_backoff=lr_backoff,
            also_restore=several(also_restore),
            max_grad_norm=max_grad_norm,
            repair_gradients=repair_gradients,
            explain=explain,
            output_dir=output_dir,
            save_batch=save_batch,
            output_transform=output_transform,
            raise_on_stop=raise_on_stop,
        )
        self._ledger = Ledger(options, None if output_dir is None else OutputFolder(output_dir))

    @property
    def incidents(self) -> list[Incident]:
        """The first 1,000 incidents."""
        return self._ledger.incidents

    @property
    def incident_count(self) -> int:
        """The number of all incidents."""
        return self._ledger.incident_count

    @property
    def last_step_ok(self) -> bool:
        """False if the latest step was undone."""
        return self._ledger.last_step_ok

    @property
    def lr_factor(self) -> float:
        """What rollbacks have multiplied the learning rate by. It applies only while an optimizer steps."""
        return self._ledger.counters.lr_factor

    @property
    def stopped(self) -> bool:
        """Whether the guard stopped the latest run."""
        return self._ledger.stopped

    def state_dict(self) -> dict[str, Any]:
        """The counters and `lr_factor`, as plain numbers. Incidents name patients' files, so they are left out."""
        return {"format": FORMAT, "incident_count": self.incident_count, **dataclasses.asdict(self._ledger.counters)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next run, or the one that is starting, carry on from `state_dict`."""
        check_format(state_dict, "This guard's state")
        ledger = self._ledger
        ledger.counters = Counters(**{field.name: state_dict[field.name] for field in dataclasses.fields(Counters)})
        ledger.incident_count, ledger.resumed = state_dict["incident_count"], True
