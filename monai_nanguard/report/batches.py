"""Turns a saved bad batch into pictures."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents.files import check_format
from monai_nanguard.incidents.records import Incident
from monai_nanguard.report.pictures import Picture, paint
from monai_nanguard.scan.slices import cut
from monai_nanguard.tensors.values import all_finite, count_non_finite

_MOST_FIELDS = 4


@dataclass(frozen=True)
class FieldView:
    """One tensor of one sample: as pictures, or as `values` in text if it is no image."""

    key: str
    sample: int
    name: str | None
    facts: str
    pictures: list[Picture]
    values: str


@dataclass(frozen=True)
class BatchView:
    """An incident's saved batch, or the `problem` that keeps it from being shown."""

    incident: Incident
    fields: list[FieldView] = field(default_factory=list)
    left_out: int = 0
    problem: str = ""


def view_batch(folder: Path, incident: Incident) -> BatchView:
    """The batch that the incident names. A file that is lost or damaged costs only its pictures."""
    name = str(incident.evidence["batch_file"])
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            return BatchView(incident, problem=f"{name} lies outside the output folder and was not opened.")
        if not path.is_file():
            return BatchView(incident, problem=f"{name} is no longer there.")
        import torch  # Here, since most reports have no batch and need not wait for it.

        content = torch.load(path, map_location="cpu", weights_only=True)
        check_format(content, name)
        fields = sorted(content["fields"], key=lambda entry: all_finite(entry["tensor"]))
        spots: dict[object, np.ndarray] = {}
        views = [_view(entry, content.get("names") or [], spots) for entry in fields[:_MOST_FIELDS]]
    except NanGuardError as error:
        return BatchView(incident, problem=str(error))
    except Exception as error:  # torch.load has no fixed set of errors for a damaged file.
        return BatchView(incident, problem=f"{name} is damaged or is not a saved batch ({type(error).__name__}).")
    return BatchView(incident, views, len(fields) - len(views))


def _view(entry: dict[str, Any], names: list[str | None], spots: dict[object, np.ndarray]) -> FieldView:
    """`spots` collects each sample's bad voxels, so that its clean label is cut where its image was."""
    tensor, sample = entry["tensor"].detach().to_dense(), entry["sample"]
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16.
    array = (tensor.float() if narrow else tensor).numpy(force=True)
    facts = [f"shape {tuple(array.shape)}", str(tensor.dtype).removeprefix("torch.")]
    counts = zip(count_non_finite(array), ("NaN", "Inf"), strict=True)
    facts += [f"{count:,} {kind}" for count, kind in counts if count] or ["no NaN or Inf"]
    finite = array[np.isfinite(array)]
    if finite.size and not np.iscomplexobj(finite):
        low, high = float(finite.min()), float(finite.max())
        values = "values" if finite.size == array.size else "other values"
        facts.append(f"all {values} are {low:.4g}" if low == high else f"{values} from {low:.4g} to {high:.4g}")
    place = (sample, array.shape[1:])
    through = spots.get(place) if finite.size == array.size else None
    if array.ndim and finite.size < array.size:
        spots.setdefault(place, ~np.isfinite(array).all(axis=0))
    pictures = paint(cut(array, range(max(array.ndim - 3, 1), array.ndim), through=through))
    text = "" if pictures or not math.prod(array.shape) else np.array2string(array, threshold=40, precision=4)
    return FieldView(
        entry["key"], sample, names[sample] if sample < len(names) else None, ", ".join(facts), pictures, text
    )
