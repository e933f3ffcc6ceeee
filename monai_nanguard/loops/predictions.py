"""Alerts for the non-finite outputs of an unedited loop's validation or prediction."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from monai_nanguard.batches.traits import measure
from monai_nanguard.evaluation.predictions import peak_of
from monai_nanguard.explain.data_advice import Damage, for_non_finite
from monai_nanguard.explain.environment import environment
from monai_nanguard.incidents.recorder import now
from monai_nanguard.incidents.records import Incident, Sample, some
from monai_nanguard.ranks.votes import own_rank, world_size
from monai_nanguard.tensors.fused import Numbers, Probe
from monai_nanguard.tensors.memory import bare, can_be_non_finite
from monai_nanguard.tensors.nests import leaves
from monai_nanguard.tensors.values import all_finite
from monai_nanguard.torch_compat import open_autocasts

_MOST_WAITING = 256
_MOST_OUTPUTS = 16


class Predictions:
    """Queues the highest value of each output, and reads them all when the loop moves on to another batch."""

    def __init__(self, name_key: Any) -> None:
        self._name_key = name_key
        self._probe = Probe()
        self.waiting: list[tuple[str, Numbers, Any, bool]] = []

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= _MOST_WAITING

    def add(self, network: torch.nn.Module, output: Any, batch: Any, args: Any) -> None:
        """`batch` is the loader's, if there is one. Else the network's `args` on the host are used."""
        if batch is None:
            batch = tuple(arg if getattr(arg, "is_cpu", False) else _metadata_of(arg) for arg in args)
        tensors = [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor) and can_be_non_finite(leaf)]
        is_half = bool(open_autocasts())
        for tensor in tensors[:_MOST_OUTPUTS]:
            if (peak := peak_of(tensor, is_strict=False)) is not None:
                self.waiting.append((type(network).__name__, self._probe.copy(peak), batch, is_half))

    def discard(self) -> None:
        self._probe, self.waiting = Probe(), []

    def alerts(self, iteration: int, run: str) -> list[Incident]:
        """An alert for each batch whose outputs hold NaN or +Inf, or nothing but -Inf, as in `PredictionCheck`."""
        probe, waiting = self._probe, self.waiting
        self.discard()
        with suppress(RuntimeError):  # The device is lost, which the loop is about to find out.
            probe.read()
        has_numbers = {(name, id(batch)) for name, peak, batch, _ in waiting if peak.values[0] != -math.inf}
        bad = {
            id(batch): (name, batch, is_half)
            for name, peak, batch, is_half in waiting
            if not peak.values[0] < math.inf or (name, id(batch)) not in has_numbers
        }
        alerts = [self._alert(*entry, iteration, run) for entry in bad.values()]
        return list({tuple(alert.evidence["files"]): alert for alert in alerts}.values())  # A volume has many windows.

    def _alert(self, network: str, batch: Any, is_half: bool, iteration: int, run: str) -> Incident:
        traits = measure(batch, self._name_key)
        names = traits.batch.names()
        fields = [field for field in traits.non_finite if field.role != "target"]
        rows = {i for field in fields for i, values in enumerate(field.tensor, field.first) if not all_finite(values)}
        cause, finding = "unknown", "No replay is made outside a training step."
        advice = "Check the weights with `nanguard checkpoint`."
        if is_half:
            advice = f"Wrap the inferer in GuardedInferer, which computes such a result again in float32. {advice}"
        if fields:
            cause, finding = "bad_input", f"The batch holds NaN or Inf in {some([repr(f.key) for f in fields], 3)}."
            advice = "Repair or remove this file, and compute the score again. `nanguard scan` lists the bad files."
            if traits.batch.is_from_nnunet:
                advice = for_non_finite(traits.batch, [Damage(field, 0, 0, 0) for field in fields])
        evidence = {
            "run": run,
            "time": now(),
            "world_size": world_size(),
            "phase": "prediction",
            "symptom": f"outside training, {network} returned NaN or Inf",
            "outcome": "The loop went on with this output, so its score or mask is wrong.",
            "finding": finding,
            "files": list(dict.fromkeys(filter(None, names))),
            "environment": environment([], None),
        }
        samples = tuple(Sample(row, names[row]) for row in sorted(rows) if row < len(names))
        return Incident(iteration, 0, own_rank(), "warned", False, cause, None, samples, evidence, advice)


def _metadata_of(argument: Any) -> Any:
    """Of a tensor on the device only the metadata is kept, which names its file."""
    meta = getattr(argument, "meta", None)
    if not isinstance(argument, Tensor) or not isinstance(meta, dict) or not bare(argument).ndim:
        return None
    return {"image": torch.zeros(len(argument), 1, device="cpu"), "image_meta_dict": meta}
