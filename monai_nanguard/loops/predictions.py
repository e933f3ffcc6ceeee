"""The predictions of an unedited program: a bad one ends an inference, and is an alert in a program that trains."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monai_nanguard.batches.traits import measure
from monai_nanguard.data.loading import Delivery, delivery_of
from monai_nanguard.explain.environment import environment
from monai_nanguard.guard import damaged_samples
from monai_nanguard.guard.base import GuardState
from monai_nanguard.incidents.recorder import now
from monai_nanguard.incidents.records import INFERENCE, VALIDATION, AffectedFile, Incident, Sample, some
from monai_nanguard.ranks.votes import own_rank, world_size
from monai_nanguard.step.fault import Fault
from monai_nanguard.tensors.fused import Numbers, Probe, peak_of
from monai_nanguard.tensors.memory import bare, can_be_non_finite
from monai_nanguard.tensors.nests import leaves
from monai_nanguard.tensors.values import all_finite
from monai_nanguard.torch_compat import under_float16

_MOST_WAITING = 256
_MOST_OUTPUTS = 16
_NO_PREDICTION = "The program does not get this prediction, so no wrong mask or score comes from it."


class _Output(NamedTuple):
    network: str
    peak: Numbers
    batch: Any
    is_half: bool
    is_from_loop: bool


class Predictions:
    """Queues the highest value of each output. A validation's are read when the loop moves on, an inference's at once.

    Attributes:
        failed: The incident of a prediction that the program must not get, until the listener has raised for it.
    """

    def __init__(self, guard: GuardState) -> None:
        self._guard, self._loaders = guard, guard.loaders
        self._probe = Probe()
        self.waiting: list[_Output] = []
        self.failed: Incident | None = None

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= _MOST_WAITING

    def add(self, network: Any, output: Any, batch: Any, args: Any, is_frozen: bool) -> None:
        """`batch` is the loader's, if there is one. Else the network's `args` on the host are used."""
        loaders, delivery, name = self._loaders, delivery_of(batch), type(network).__name__
        use = self._use(delivery, getattr(network, "training", False), is_frozen)
        if is_from_loop := batch is None:
            batch = tuple(arg if getattr(arg, "is_cpu", False) else _metadata_of(arg) for arg in args)
        if delivery and use == INFERENCE and (damage := delivery.lost or next(iter(delivery.replaced), None)):
            self.failed = self._of_damage(name, damage)
            return
        tensors = [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor) and can_be_non_finite(leaf)]
        peaks = (peak for one in tensors[:_MOST_OUTPUTS] if (peak := peak_of(one, is_strict=False)) is not None)
        own = [_Output(name, self._probe.copy(peak), batch, under_float16(), is_from_loop) for peak in peaks]
        self.waiting += own
        # Before any training, it is not yet known whether the program will train.
        if not (use == INFERENCE or (use == VALIDATION and delivery and (delivery.blank or not loaders.steps))):
            return
        self._probe.read()
        if not (bad := next((one for one in own if not one.peak.values[0] < math.inf), None)):
            return
        incident = self._incident(bad)
        if not loaders.trains() or (use == INFERENCE and delivery and incident.samples):
            self.failed, self.waiting = self._as_failure(incident), []
        elif use == VALIDATION and incident.cause == "blank_input":
            # Later passes get a substitute. One NaN in this pass's score would stay the best one for ever.
            loaders.blank_spoils = True
            for tensor in tensors:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.nan_to_num_(0.0, 0.0, 0.0)

    def _use(self, delivery: Delivery | None, is_training: bool, is_frozen: bool) -> str | None:
        """What the prediction is for, or `None` if the call may well be a part of the training or a dry run."""
        loaders = self._loaders
        if delivery is None:
            return None if loaders.steps or is_training else INFERENCE
        if delivery.history.fits_each_case:  # The guard holds that case's model, and the other cases go on.
            return None
        if delivery.has_grad and not loaders.steps and (is_frozen or delivery.history.shuffles):
            return None if loaders.trains() else INFERENCE
        return loaders.use_of(delivery, is_predicted=True)

    def reason_against_writing(self) -> str | None:
        """Say so if the latest prediction is bad, came from a NaN input, and no loader has shown what it is for."""
        if not self.waiting or delivery_of(self.waiting[-1].batch):
            return None
        self._probe.read()
        if self.waiting[-1].peak.values[0] < math.inf:
            return None
        incident = self._incident(self.waiting[-1])
        files = some(incident.files) or "The input"
        return f"{files}: {incident.evidence['symptom']}" if incident.cause == "bad_input" else None

    def discard(self) -> None:
        self._probe, self.waiting = Probe(), []

    def alerts(self) -> list[Incident]:
        """An alert for each batch whose outputs hold NaN or +Inf, or nothing but -Inf, as in `PredictionCheck`."""
        probe, waiting = self._probe, self.waiting
        self.discard()
        with suppress(RuntimeError):  # The device is lost, which the loop is about to find out.
            probe.read()
        has_numbers = {(one.network, id(one.batch)) for one in waiting if one.peak.values[0] != -math.inf}
        bad = {
            id(one.batch): one
            for one in waiting
            if not one.peak.values[0] < math.inf or (one.network, id(one.batch)) not in has_numbers
        }
        alerts = map(self._incident, bad.values())
        return list({tuple(alert.evidence["files"]): alert for alert in alerts}.values())  # A volume has many windows.

    def _incident(self, output: _Output) -> Incident:
        traits = measure(output.batch, self._guard.options.name_key)
        fields = [field for field in traits.non_finite if field.role != "target"]
        rows = {i for field in fields for i, values in enumerate(field.tensor, field.first) if not all_finite(values)}
        cause, finding = "unknown", "No replay is made outside a training step."
        advice = "Check the weights with `nanguard checkpoint`."
        if output.is_half and self._guard.options.policy != "rollback":  # The default has tried float32.
            advice = "Wrap the inferer in GuardedInferer, which computes such a result again in float32."
        if fields and (delivery := delivery_of(output.batch)):
            delivery.history.is_finite = False  # The next passes are searched again.
        if fields:
            cause, finding = "bad_input", f"The batch holds NaN or Inf in {some([repr(f.key) for f in fields], 3)}."
            advice = ""
        elif traits.blank and (delivery := delivery_of(output.batch)) and delivery.blank:
            cause, finding, rows = "blank_input", "The input is blank.", set(traits.blank)
            advice = "Export this case again, or drop it from the list."
        names = traits.batch.names(next(iter(fields), None))
        samples = tuple(Sample(row, names[row]) for row in sorted(rows) if row < len(names))
        files = list(dict.fromkeys(filter(None, names)))
        incident = _new(
            f"outside training, {output.network} returned NaN or Inf", cause, finding, samples, files, advice
        )
        incident = damaged_samples.with_files(incident, output.batch, fields)
        if fields and output.is_from_loop and damaged_samples.has_sound_files(incident, fields):
            return damaged_samples.as_made_by_loop(incident)
        fault, delivery = Fault((), traits, tuple(fields), trains=False), delivery_of(output.batch)
        return damaged_samples.with_advice(self._guard, incident, fault, delivery) if fields else incident

    def _of_damage(self, network: str, damage: AffectedFile) -> Incident:
        name = damage.name or f"case {damage.index}"
        symptom, advice = f"{network} was given a damaged case", "Repair the file, or drop the case from the list."
        incident = _new(symptom, "bad_input", damage.reason, (Sample(0, name, damage.index),), [name], advice)
        return self._as_failure(replace(incident, evidence={**incident.evidence, "fault": damage.fault}))

    def _as_failure(self, incident: Incident) -> Incident:
        evidence = {**incident.evidence, "phase": INFERENCE, "outcome": _NO_PREDICTION}
        return replace(incident, action="skipped", evidence=evidence)


def _new(
    symptom: str, cause: str, finding: str, samples: tuple[Sample, ...], files: list[str], advice: str
) -> Incident:
    evidence = {
        "time": now(),
        "world_size": world_size(),
        "phase": "prediction",
        "symptom": symptom,
        "outcome": "The loop went on with this output, so its score or mask is wrong.",
        "finding": finding,
        "files": files,
        "environment": environment([], None),
    }
    return Incident(0, 0, own_rank(), "warned", False, cause, None, samples, evidence, advice)


def _metadata_of(argument: Any) -> Any:
    """Of a tensor on the device only the metadata is kept, which names its file."""
    meta = getattr(argument, "meta", None)
    if not isinstance(argument, Tensor) or not isinstance(meta, dict) or not bare(argument).ndim:
        return None
    return {"image": torch.zeros(len(argument), 1, device="cpu"), "image_meta_dict": meta}
