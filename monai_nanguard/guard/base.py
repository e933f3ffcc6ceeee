"""The options and attributes that all four guards share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from monai_nanguard import torch_compat
from monai_nanguard.cures.cure import Cure
from monai_nanguard.data.loaders import Loaders
from monai_nanguard.data.reporting import FileReporter
from monai_nanguard.errors import ArgumentTypeError
from monai_nanguard.finite.monitor import Memory
from monai_nanguard.guard.policy import Counters
from monai_nanguard.incidents.files import FORMAT, OutputFolder, check_format
from monai_nanguard.incidents.recorder import IncidentLog
from monai_nanguard.incidents.records import Incident
from monai_nanguard.options import Options
from monai_nanguard.ranks.votes import own_rank

_Class = TypeVar("_Class")
_P = ParamSpec("_P")


@dataclasses.dataclass
class GuardState:
    """The state behind a guard's public attributes. It outlives runs.

    Attributes:
        loaders: Follows the data loaders, and decides what becomes of a damaged sample.
        resumed: Whether the counters come from `load_state_dict`, so that the next run keeps them.
        finite: What the latest run's `FiniteFaultMonitor` remembers.
        loaded_finite: The monitor's memory from `load_state_dict`, until the next step hands it to the monitor.
        states_saved: How many `before_<iteration>.pt` have been written.
        is_unedited: Whether the program does not know of the guard.
        trained_models: The identities of up to two models that have had a good update.
        last_stop: The fingerprint of a plain loop's model when the guard last stopped that model.
        fill_option: How the user of this entry point sets the option `fill`, if it has one.
        cures: Those of the latest run.
        has_loaded_cures: Whether `cures` come from `load_state_dict`, and have yet to be applied.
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
    fill_option: str = ""
    cures: list[Cure] = dataclasses.field(default_factory=list)
    has_loaded_cures: bool = False

    def __post_init__(self) -> None:
        self.loaders = Loaders(FileReporter(self.log.files, own_rank), self.options.gives_substitutes)

    def state_dict(self) -> dict[str, Any]:
        counts = {"incident_count": self.log.incident_count, "actions": dict(self.log.counts)}
        counters = {name: value for name, value in vars(self.counters).items() if value is not None}
        finite = self.loaded_finite or self.finite
        more = {"finite_faults": finite and finite.state_dict(), "cures": [cure.state_dict() for cure in self.cures]}
        return {"format": FORMAT, **counts, **counters, **{name: value for name, value in more.items() if value}}


def with_options(kind: _Class) -> _Class:
    """Put the guards' options into the docstring of a class or function, before its example."""
    text, example, rest = (inspect.getdoc(kind) or "").partition("Example:")
    _, heading, options = (inspect.getdoc(Options) or "").partition("Args:")
    kind.__doc__ = f"{text}{heading}{options}\n\n{example}{rest}"
    return kind


def _takes_arguments_of(kind: Callable[_P, Any]) -> Callable[[Any], Callable[Concatenate[Any, _P], None]]:
    """Give a constructor the signature of another, for `help()`, editors and type checkers."""
    return functools.wraps(vars(kind)["__init__"], assigned=("__annotations__",))


class Guard:
    """Base class of all guards."""

    @_takes_arguments_of(Options)
    def __init__(self, **given: Any) -> None:
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := [name for name in given if name not in known]:
            raise ArgumentTypeError(f"A guard has no option {unknown[0]!r}. It takes {', '.join(known)}.")
        torch_compat.check_torch()
        options = Options(**given)
        folder = None if options.output_dir is None else OutputFolder(options.output_dir)
        self._state: GuardState = GuardState(options, IncidentLog(folder, options.on_incident))
        self._begin()

    def _begin(self) -> None:
        """Is called once the guard has been made."""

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
    def fixes(self) -> list[Incident]:
        """The cures that the guard has applied. Their action is `"fixed"`, and `evidence["fix"]` has their kind."""
        return self._state.log.fixes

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
        """The counters, `lr_factor`, the cures and what is usual in this run, as plain values that name no patient."""
        return self._state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next run, or the one that is starting, carry on from `state_dict`."""
        check_format(state_dict, "This guard's state")
        state, finite = self._state, state_dict.get("finite_faults")
        state.finite, state.loaded_finite = None, Memory.from_state_dict(finite) if finite else None
        names = (field.name for field in dataclasses.fields(Counters))
        state.counters = Counters(**{name: state_dict[name] for name in names if name in state_dict})
        state.log.incident_count, state.log.counts = state_dict["incident_count"], dict(state_dict.get("actions", {}))
        state.cures = list(map(Cure.from_state_dict, state_dict.get("cures", ())))
        state.log.fixes[:] = (cure.as_loaded_fix() for cure in state.cures)
        state.resumed = state.has_loaded_cures = True
