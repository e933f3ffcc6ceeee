"""The options and attributes that all four guards share."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard.guard.finite.memory import Memory
from monai_nanguard.guard.options import EXCLUDE_BY_DEFAULT, MAX_CONSECUTIVE, Options, several
from monai_nanguard.guard.policy import Counters
from monai_nanguard.incidents.files import FORMAT, OutputFolder, check_format
from monai_nanguard.incidents.recorder import IncidentLog
from monai_nanguard.incidents.records import Incident

_Class = TypeVar("_Class")


@dataclasses.dataclass
class GuardState:
    """The state behind a guard's public attributes. It outlives runs.

    Attributes:
        resumed: Whether the counters come from `load_state_dict`, so that the next run keeps them.
        finite: What the latest run remembers for noticing finite faults.
        loaded_finite: What `load_state_dict` gave for that, until a step takes it.
        states_saved: How many `before_<iteration>.pt` have been written.
        is_unedited: Whether the program does not know of the guard.
        trained_models: The identities of up to two models that have had a good update.
        last_stop: What a plain loop's model was like when the guard last gave up on it.
    """

    options: Options
    log: IncidentLog
    counters: Counters = Counters()
    last_step_ok: bool = True
    stopped: bool = False
    resumed: bool = False
    finite: Memory | None = None
    loaded_finite: Memory | None = None
    states_saved: int = 0
    is_unedited: bool = False
    trained_models: set[int] = dataclasses.field(default_factory=set)
    last_stop: object = None

    def state_dict(self) -> dict[str, Any]:
        counts = {"incident_count": self.log.incident_count, "actions": dict(self.log.counts)}
        counters = {name: value for name, value in vars(self.counters).items() if value is not None}
        finite = self.loaded_finite or self.finite
        return {"format": FORMAT, **counts, **counters, **({"finite_faults": finite.state_dict()} if finite else {})}


def with_options(kind: _Class) -> _Class:
    """Put the guards' options into the docstring of a class or function, before its example."""
    text, example, rest = (inspect.getdoc(kind) or "").partition("Example:")
    kind.__doc__ = f"{text}{inspect.getdoc(Guard.__init__)}\n\n{example}{rest}"
    return kind


class Guard:
    """Base class of all guards."""

    def __init__(
        self,
        *,
        network: nn.Module | Iterable[nn.Module] | None = None,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        scaler: GradScaler | Iterable[GradScaler] | None = None,
        policy: str = "rollback",
        max_consecutive: int = MAX_CONSECUTIVE,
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
        raise_on_stop: bool | None = None,
        name_key: Hashable = None,
        on_incident: Callable[[Incident], object] | None = None,
        finite_faults: str = "act",
        bad_cases: str = EXCLUDE_BY_DEFAULT,
        save_state: bool = False,
    ) -> None:
        """
        Args:
            network: One or several. If left out, they are found when the run starts, as are the next two.
            optimizer: One or several.
            scaler: One or several `GradScaler`s.
            policy: `"stop"` undoes a bad step and stops. `"skip"` undoes it and goes on. `"rollback"` skips, and goes
                back to a healthy snapshot with a lower learning rate when skipping does not help.
            max_consecutive: So many bad steps in a row that their batches do not explain end the skipping.
            max_rollbacks: After so many, the next trouble stops the run on the last healthy snapshot. Ten healthy
                snapshots in a row refill this budget.
            snapshot_every: Good steps between snapshots.
            lr_backoff: What each rollback multiplies `lr_factor` by.
            also_restore: Tensors, or objects with `state_dict` and `load_state_dict`, to roll back too: an EMA copy.
                After a skip, their values that have become non-finite are put back.
            max_grad_norm: Clips each optimizer's unscaled gradients to this norm.
            repair_gradients: Under a finite loss, zeroes non-finite gradient elements and takes the step.
            explain: Replays a bad step to find its cause. The step function then runs again, up to the optimizer
                step that failed.
            output_dir: Where incidents, the curves for `nanguard report` and, at a stop, `last_good.pt` are written.
                Without it, nothing is.
            save_batch: Keeps the first three bad batches in `output_dir`. They are patient data.
            output_transform: Picks what to check from the step's output.
            raise_on_stop: Whether an engine or a trainer raises `TrainingStopped`, after its last handlers, if the
                guard gave up or an inference lacks a case. By default it does, except under the policy `"stop"`.
            name_key: The batch's key that names its samples, where the usual ones, such as `name` or the file's path
                in the metadata, do not.
            on_incident: Called with each incident and alert. An error in it never ends the run.
            finite_faults: For a spike, a collapse or a stall with finite numbers. `"act"` undoes harm that was shown,
                `"warn"` gives an alert instead, and `"ignore"` does not look.
            bad_cases: `"exclude"` leaves a damaged case out of a validation. `"void"` gives that validation no score.
                The policy `"stop"` stops at such a case, unless you pass `"exclude"` yourself.
            save_state: Saves what `replay_incident` needs in `output_dir`, for the first three distinct incidents.
                It copies the weights and the optimizers' state before each step, and the files are patient data.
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
            name_key=name_key,
            on_incident=on_incident,
            finite_faults=finite_faults,
            bad_cases="void" if policy == "stop" and bad_cases is EXCLUDE_BY_DEFAULT else str(bad_cases),
            save_state=save_state,
        )
        folder = None if output_dir is None else OutputFolder(output_dir)
        self._state = GuardState(options, IncidentLog(folder, on_incident))

    @property
    def incidents(self) -> list[Incident]:
        """The first 1,000 incidents."""
        return self._state.log.incidents

    @property
    def incident_count(self) -> int:
        """The number of all incidents."""
        return self._state.log.incident_count

    @property
    def alerts(self) -> list[Incident]:
        """The first 1,000 things that were noticed and not acted on. Their action is `"warned"`."""
        return self._state.log.alerts

    @property
    def metrics(self) -> dict[str, float]:
        """Plain numbers for any tracker: `skipped`, `rolled_back`, `alerts`, `lr_factor` and, once set, `lr_cap`."""
        counts, cap = self._state.log.counts, self._state.counters.lr_cap
        return {
            "skipped": counts.get("skipped", 0) + counts.get("partly_undone", 0),
            "rolled_back": counts.get("rolled_back", 0),
            "alerts": counts.get("warned", 0),
            "lr_factor": self.lr_factor,
            **({} if cap is None else {"lr_cap": cap}),
        }

    @property
    def last_step_ok(self) -> bool:
        """False if the latest step was undone."""
        return self._state.last_step_ok

    @property
    def lr_factor(self) -> float:
        """What rollbacks have multiplied the learning rate by. It applies only while an optimizer steps."""
        return self._state.counters.lr_factor

    @property
    def stopped(self) -> bool:
        """Whether the guard stopped the latest run."""
        return self._state.stopped

    def state_dict(self) -> dict[str, Any]:
        """The counters, `lr_factor` and what is usual in this run, as plain values. It names no patient's file."""
        return self._state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next run, or the one that is starting, carry on from `state_dict`."""
        check_format(state_dict, "This guard's state")
        state, finite = self._state, state_dict.get("finite_faults")
        state.finite, state.loaded_finite = None, Memory.from_state_dict(finite) if finite else None
        names = (field.name for field in dataclasses.fields(Counters))
        state.counters = Counters(**{name: state_dict[name] for name in names if name in state_dict})
        state.log.incident_count, state.log.counts = state_dict["incident_count"], dict(state_dict.get("actions", {}))
        state.resumed = True
