"""The demo's fault with no NaN: one mask holds 255 where the others hold 1."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from monai.data import CacheDataset, DataLoader
from monai.metrics import compute_dice
from monai.transforms import CenterSpatialCropd, Lambdad

from monai_nanguard.demo.cases import BLANK, TRUNCATED, WITH_NAN, Cases
from monai_nanguard.demo.training import new_network, one_thread, preprocessing
from monai_nanguard.incidents.records import Incident
from monai_nanguard.loops.unedited import guard_training

STEPS, BAD_STEP = 80, 70


@dataclass(frozen=True)
class Reaction:
    """What the guard said, and the held-out Dice at the end."""

    records: list[Incident]
    dice: float


@one_thread()
def train_on_a_wrong_mask(cases: Cases, on_step: Callable[[], Any]) -> dict[bool, Reaction]:
    """Learn white matter from the undamaged cases, without the guard and with it."""
    kept = (index for index in range(len(cases.training)) if index not in (*WITH_NAN, *BLANK))
    sound = [cases.training[index + (index in TRUNCATED)] for index in kept]
    steps: list[Any] = [*preprocessing(), Lambdad("label", lambda label: (label == 2).float())]
    dataset = CacheDataset(sound, [*steps, CenterSpatialCropd(("image", "label"), 16)], progress=False)
    held_out = next(iter(DataLoader(CacheDataset(cases.held_out, steps, progress=False), batch_size=len(sound))))
    order = torch.randint(len(sound), (2 * STEPS,), generator=torch.Generator().manual_seed(0)).tolist()
    samples = [dataset[index] for index in order]
    wrong = samples[2 * BAD_STEP - 1]
    samples[2 * BAD_STEP - 1] = {**wrong, "label": wrong["label"] * 255}
    reactions = {}
    for is_guarded in (False, True):
        torch.manual_seed(0)
        network = new_network(classes=1)
        optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
        with guard_training() if is_guarded else nullcontext() as guard:
            for batch in DataLoader(samples, batch_size=2):  # type: ignore[arg-type]
                optimizer.zero_grad()
                torch.nn.BCEWithLogitsLoss()(network(batch["image"]), batch["label"]).backward()
                optimizer.step()
                on_step()
        with torch.no_grad():
            dice = compute_dice(network.eval()(held_out["image"]) > 0, held_out["label"]).mean()
        reactions[is_guarded] = Reaction(guard.incidents if guard else [], float(dice))
    return reactions
