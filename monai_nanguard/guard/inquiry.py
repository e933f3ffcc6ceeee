"""From a bad step's verdict to its incident, with every rank's account."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from monai_nanguard.explain import advice
from monai_nanguard.explain.case import Case, Diagnosis, RuinousUpdate
from monai_nanguard.explain.cause import unreplayed
from monai_nanguard.explain.environment import environment
from monai_nanguard.explain.experiments import last_line
from monai_nanguard.explain.investigator import Investigator
from monai_nanguard.explain.saved_batch import batch_record
from monai_nanguard.explain.traits import Traits, measure
from monai_nanguard.explain.trend import Trend
from monai_nanguard.guard.journal import Journal, Ledger, now
from monai_nanguard.guard.parts import parameters_of
from monai_nanguard.guard.ranks import own_rank, world_size
from monai_nanguard.guard.rerun import Rerun
from monai_nanguard.guard.scene import Scene
from monai_nanguard.guard.step import Step, Verdict
from monai_nanguard.incidents.files import strict
from monai_nanguard.incidents.records import Incident
from monai_nanguard.logs import logger
from monai_nanguard.tensors.fused import HALF

_BATCHES_SAVED = 3
_FILES_NAMED = 32
_WEAK_CAUSES = ("unknown", "transient")


@dataclass(frozen=True)
class Account:
    """What one rank has to say about a bad step.

    Attributes:
        incident: Its incident, still without an action.
        strength: How surely the fault was this rank's. NaN gradients reach every rank, so they prove nothing.
        ruined: Whether its state is non-finite even with the step undone.
        bad_data: Whether its batch holds NaN or Inf, or is blank throughout.
    """

    incident: Incident
    strength: int
    ruined: bool
    bad_data: bool


def guiltiest(accounts: list[Account]) -> Incident:
    """This rank's incident if no other has a better claim, else that of the rank which has."""
    return max(accounts, key=lambda account: (account.strength, account.incident.rank == own_rank())).incident


class Inquiry:
    """Looks into the bad steps of one run."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._investigator = Investigator()
        self._autocast: tuple[str, ...] | None = None
        self._warned_of_batch_norm = False

    def account(
        self, scene: Scene, step: Step, verdict: Verdict, trend: Trend, journal: Journal, count: int
    ) -> Account:
        """Diagnose a step, the `count`th of the run. A bad one must have been undone."""
        traits = verdict.traits or measure(step.batch)
        ruin = [*scene.parts.bad_buffers(), *scene.parts.bad_optimizer_state()]
        case = self._case(scene, step, verdict, traits, trend, ruin)
        try:
            diagnosis = self._investigator.diagnose(case, step.iteration, count)
        except Exception as error:  # No explanation is worth the run.
            diagnosis = unreplayed(case, f"the investigation raised {type(error).__name__}: {last_line(error)}")
        self._autocast = self._autocast if diagnosis.autocast is None else diagnosis.autocast
        hint = diagnosis.advice
        if scene.parts.training and advice.trains_batch_norm_alone(scene.parts.trained, traits.batch.size):
            if not self._warned_of_batch_norm:
                self._warned_of_batch_norm = True
                logger.warning(advice.BATCH_NORM)
            if diagnosis.cause not in ("bad_input", "corrupt_state"):
                hint += " BatchNorm at batch size 1 may be the deeper reason: use instance or group normalization."
        evidence = self._evidence(scene, verdict, traits, trend, diagnosis, journal)
        if file := self._save_batch(step, traits, diagnosis, journal, guilty=self._strength(verdict, diagnosis) > 0):
            evidence["batch_file"] = file
        incident = Incident(
            iteration=step.iteration,
            epoch=step.epoch,
            rank=own_rank(),
            action="",
            update_applied=bool(verdict.updated),
            cause=diagnosis.cause,
            origin=diagnosis.origin,
            samples=diagnosis.samples,
            evidence=evidence,
            advice=hint,
        )
        blank = len(traits.blank) == traits.batch.size > 0
        return Account(
            incident,
            self._strength(verdict, diagnosis),
            bool(ruin or verdict.bad_weights),
            bool(case.bad_fields) or blank,
        )

    @staticmethod
    def _strength(verdict: Verdict, diagnosis: Diagnosis) -> int:
        own_symptom = any(not symptom.startswith("the gradient") for symptom in verdict.symptoms)
        reproduced = diagnosis.experiments.get("replay") == "fails"
        established = diagnosis.cause not in _WEAK_CAUSES and bool(verdict.symptoms or verdict.bad_gradients)
        return 4 * own_symptom + 2 * reproduced + established or int(world_size() == 1)

    def _case(self, scene: Scene, step: Step, verdict: Verdict, traits: Traits, trend: Trend, ruin: list[str]) -> Case:
        parts, options = scene.parts, scene.options
        update = _ruinous_update(scene, verdict, ruin)
        corrupt = [] if update else [*map(parts.name_of, verdict.bad_weights), *ruin, *parts.spoiled]
        rerun: Any = step.again
        if not options.explain:
            rerun = "explain=False"
        elif verdict.shows_overflow:
            rerun = "the loss is finite, and the output may only report the scaler's overflow; see output_transform"
        elif parts.draws_data:
            rerun = "the step takes batches from an iterator, which a replay would use up"
        elif callable(step.again):
            rerun = Rerun(scene, step, step.again, verdict)
        gradients = tuple(map(id, verdict.bad_gradients))
        return Case(
            traits=traits,
            networks=parts.networks,
            bad_fields=scene.bad_fields(step.batch, traits),
            corrupt=corrupt,
            ruinous_update=update,
            growth=trend.growth(),
            huge_gradient=verdict.huge_gradient,
            update_applied=bool(verdict.updated),
            changed_batch=verdict.changed_batch,
            signature=(*verdict.symptoms, verdict.failed_gate, hash(gradients), *traits.names(), trend.growth()),
            rerun=rerun,
        )

    def _evidence(
        self, scene: Scene, verdict: Verdict, traits: Traits, trend: Trend, diagnosis: Diagnosis, journal: Journal
    ) -> dict[str, Any]:
        guilty = {sample.index for sample in diagnosis.samples}
        stories = [story for index, story in traits.batch.traces().items() if not guilty or index in guilty]
        repaired = "non-finite gradient elements under a finite loss were zeroed" if verdict.bad_gradients else None
        evidence = {
            "run": journal.id,
            "time": now(),
            "world_size": world_size(),
            "symptom": "; ".join(verdict.symptoms) or repaired or "another rank met a fault",
            "finding": diagnosis.finding,
            "experiments": diagnosis.experiments,
            "files": list(dict.fromkeys(name for name in traits.batch.names() if name))[:_FILES_NAMED],
            "traces": list(dict.fromkeys(stories))[:_FILES_NAMED],
            "blank_input": bool(traits.blank),
            "empty_target": bool(traits.empty),
            "recent_losses": list(trend.losses.recent),
            "recent_grad_norms": list(trend.grad_norms.recent),
            "learning_rates": scene.parts.learning_rates(),
            "lr_factor": self._ledger.counters.lr_factor,
            "loss_scale": min((scaler.get_scale() for scaler in scene.parts.scalers), default=None),
            "environment": environment(scene.parts.devices, self._autocast),
        }
        return dict(strict(evidence))

    def _save_batch(
        self, step: Step, traits: Traits, diagnosis: Diagnosis, journal: Journal, guilty: bool
    ) -> str | None:
        ledger = self._ledger
        if not (guilty and ledger.options.save_batch and ledger.folder and ledger.saved_batches < _BATCHES_SAVED):
            return None
        ledger.saved_batches += 1
        record = batch_record(traits.batch, [sample.index for sample in diagnosis.samples], step.iteration)
        name = f"{journal.id}-rank{own_rank()}-{ledger.saved_batches}-iteration{step.iteration}"
        return ledger.folder.add_batch(name, record)


def concluded(incident: Incident, action: str, run: str, outcome: str | None = None) -> Incident:
    """The incident with what was done about it."""
    evidence = {**incident.evidence, "run": run, **({"outcome": outcome} if outcome else {})}
    return replace(incident, action=action, evidence=evidence)


def _ruinous_update(scene: Scene, verdict: Verdict, ruin: list[str]) -> RuinousUpdate | None:
    """The update that can have ruined the weights in this step. `ruin` names the other non-finite state."""
    for optimizer in verdict.updated:
        own = {id(parameter) for parameter in parameters_of(optimizer)}
        weight = next((weight for weight in verdict.bad_weights if id(weight) in own), None)
        if weight is None:
            continue
        groups = optimizer.param_groups
        rate = max((abs(float(group["lr"])) for group in groups if group.get("lr") is not None), default=0.0)
        update = RuinousUpdate(
            optimizer=type(optimizer).__name__,
            weight=scene.parts.name_of(weight),
            half_dtype=str(weight.dtype).removeprefix("torch.") if weight.dtype in HALF else None,
            reach=rate * max(verdict.grad_norm or 0.0, 1.0),
            zero_eps=any(group.get("eps") == 0 for group in groups),
            from_torch=type(optimizer).__module__.startswith(torch.optim.__name__),
        )
        # Finite gradients keep float32 moments finite, so bad ones were bad before.
        return None if ruin and not (update.half_dtype or update.reach >= 1e30) else update
    return None
