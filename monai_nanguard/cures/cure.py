"""What a cure is, and the record that tells the user of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from monai_nanguard.incidents.records import Incident

PRECISION, GRADIENT = "precision", "gradient"


@dataclass(frozen=True)
class Cure:
    """A cure as plain values, so that it can go to other ranks and into a `state_dict`.

    Attributes:
        kind: `PRECISION` or `GRADIENT`.
        where: The place of the fault, as a message names it.
        edit: The change to the program that makes the cure needless.
        modules: The name and the class of each module that is computed in float32.
        with_loss: Whether all that lies outside the networks is computed in float32.
        operators: The autograd nodes whose non-finite gradients are zeroed.
        uncompiled: Whether the place is inside compiled or fused code, which no hook reaches unless it runs uncompiled.
    """

    kind: str
    where: str
    edit: str
    modules: tuple[tuple[str, str], ...] = ()
    with_loss: bool = False
    operators: tuple[str, ...] = ()
    uncompiled: bool = False

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "modules": list(map(list, self.modules)), "operators": list(self.operators)}

    @classmethod
    def from_state_dict(cls, values: Mapping[str, Any]) -> Cure:
        modules, operators = tuple(map(tuple, values["modules"])), tuple(values["operators"])
        return cls(**{**values, "modules": modules, "operators": operators})

    @property
    def effect(self) -> str:
        """What happens from now on, as a sentence."""
        text = f"From now on, the guard computes {self.where} in float32."
        if self.kind == GRADIENT:
            text = f"From now on, the guard zeroes the non-finite gradients of {self.where}, before they spread."
        return f"{text} That place is inside compiled code, so steps run uncompiled." if self.uncompiled else text

    def as_fix(self, incident: Incident, symptom: str, outcome: str | None = None) -> Incident:
        """The record of this cure, made from an incident of the fault. It names no file, since no file is at fault."""
        kept = {key: incident.evidence[key] for key in _KEPT if key in incident.evidence}
        told = {"fix": self.kind, "where": self.where, "symptom": symptom, "outcome": outcome or self.effect}
        return replace(incident, action="fixed", samples=(), evidence={**kept, **told}, advice=self.edit)

    def as_loaded_fix(self) -> Incident:
        cause = "precision" if self.kind == PRECISION else "unstable_op"
        return self.as_fix(Incident(0, 0, 0, "", False, cause), "a cure came with the state that was loaded")


_KEPT = ("run", "time", "world_size", "finding", "environment")
