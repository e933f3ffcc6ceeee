"""The demo's trainings with an engine. They share their data, seed and network, and differ only in their guard."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from ignite.handlers import TerminateOnNan
from monai.data import CacheDataset, DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, MeanDice, ValidationHandler, from_engine
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.transforms import AsDiscreted, Compose, LoadImaged, RandSpatialCropd, ScaleIntensityRanged

from monai_nanguard.data.guarded_dataset import GuardedDataset
from monai_nanguard.demo.cases import Cases
from monai_nanguard.handlers.nan_guard import NanGuard, SafeTerminateOnNan
from monai_nanguard.incidents.records import Incident
from monai_nanguard.logs import logger
from monai_nanguard.tensors.values import all_finite
from monai_nanguard.transforms.check_volume import CheckVolumed
from monai_nanguard.transforms.fill_non_finite import FillNonFinited

_KEYS = ("image", "label")
_CLASSES = 3
_EPOCHS = 8
_BATCH_SIZE = 2
_PATCH = 24
_SEED = 0


@dataclass(frozen=True)
class Way:
    """One way to guard the training. `handler` is made from the folder in which to keep records."""

    title: str
    checkpoint: str
    handler: Callable[[Path], TerminateOnNan]
    with_transforms: bool = False


@dataclass(frozen=True)
class Result:
    """What a training left behind. `is_finite` and `dice` are measured on its checkpoint, as read back from disk."""

    steps: int
    planned: int
    is_finite: bool
    dice: float
    incidents: list[Incident]


def _stock(_: Path) -> TerminateOnNan:
    handler = TerminateOnNan(lambda output: output["loss"])
    handler.logger = logger  # Its own would print across the progress bar.
    return handler


WAYS = (
    Way("ignite's TerminateOnNan", "terminate_on_nan.pt", _stock),
    Way("SafeTerminateOnNan", "safe_terminate_on_nan.pt", lambda _: SafeTerminateOnNan()),
    Way("SafeTerminateOnNan + transforms", "with_transforms.pt", lambda _: SafeTerminateOnNan(), with_transforms=True),
    Way("NanGuard alone", "nan_guard.pt", lambda records: NanGuard(output_dir=records, save_batch=True)),
)


def epochs() -> int:
    return _EPOCHS


def planned_steps(cases: Cases) -> int:
    return _EPOCHS * len(cases.training) // _BATCH_SIZE


@contextmanager
def one_thread() -> Iterator[None]:
    """More threads gain little on so small a network, and spend most of their time waiting on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def train(way: Way, cases: Cases, folder: Path, records: Path, on_step: Callable[[], Any]) -> Result:
    """Train, save the final checkpoint in `folder`, and score it."""
    torch.manual_seed(_SEED)
    network, handler, done = new_network(), way.handler(records), []
    saver = CheckpointSaver(str(folder), {"model": network}, save_final=True, final_filename=way.checkpoint)
    evaluator = SupervisedEvaluator(
        device=torch.device("cpu"),
        val_data_loader=DataLoader(Dataset(cases.validation, preprocessing())),
        network=network,
        postprocessing=AsDiscreted(("pred", "label"), argmax=(True, False), to_onehot=_CLASSES),
        key_val_metric={"dice": MeanDice(include_background=False, output_transform=from_engine(["pred", "label"]))},
    )
    if type(handler) is NanGuard:
        handler.attach(evaluator)
    trainer = SupervisedTrainer(
        device=torch.device("cpu"),
        max_epochs=_EPOCHS,
        train_data_loader=_loader(cases, way.with_transforms),
        network=network,
        optimizer=torch.optim.Adam(network.parameters(), 0.01),
        loss_function=DiceCELoss(to_onehot_y=True, softmax=True),
        train_handlers=[ValidationHandler(max(_EPOCHS // 2, 1), evaluator), saver],
        decollate=False,
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED, handler)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: done.append(trainer.state.iteration))
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: on_step())
    trainer.run()
    return scored(folder / way.checkpoint, cases, len(done), handler.incidents if isinstance(handler, NanGuard) else [])


@one_thread()
def scored(checkpoint: Path, cases: Cases, steps: int, incidents: list[Incident]) -> Result:
    weights = torch.load(checkpoint, weights_only=True)
    is_finite = all(map(all_finite, weights.values()))
    return Result(steps, planned_steps(cases), is_finite, _dice(weights, cases), incidents)


def new_network(classes: int = _CLASSES) -> UNet:
    return UNet(3, 1, classes, channels=(8, 16), strides=(2,), num_res_units=1, norm="batch")


def preprocessing() -> list[Callable[..., Any]]:
    """A fixed range leaves each NaN where it is, so the report's slices show the brain and the damage around it."""
    return [LoadImaged(_KEYS, ensure_channel_first=True), ScaleIntensityRanged("image", 0.4, 1.0, -1.0, 1.0, clip=True)]


def _loader(cases: Cases, with_transforms: bool) -> DataLoader:
    load, normalize = preprocessing()
    crop = RandSpatialCropd(_KEYS, _PATCH)
    steps: list[Callable[..., Any]] = [load, normalize, crop]
    if with_transforms:
        # The check follows the random crop, so that GuardedDataset draws a blank crop again.
        steps = [load, FillNonFinited("image"), normalize, crop, CheckVolumed(_KEYS)]
    # The cache is filled as the files are used, since a handler cannot guard what is read before its engine runs.
    dataset: Any = CacheDataset(cases.training, Compose(steps).set_random_state(_SEED), runtime_cache=True)
    order = torch.Generator().manual_seed(_SEED)
    dataset = GuardedDataset(dataset) if with_transforms else dataset
    return DataLoader(dataset, batch_size=_BATCH_SIZE, shuffle=True, generator=order)


@torch.no_grad()
def _dice(weights: dict[str, torch.Tensor], cases: Cases) -> float:
    """The mean over the held-out cases, and over grey and white matter."""
    network = new_network().eval()
    network.load_state_dict(weights)
    dataset = Dataset(cases.held_out, preprocessing())
    batch = next(iter(DataLoader(dataset, batch_size=len(dataset))))
    found = one_hot(network(batch["image"]).argmax(1, keepdim=True), _CLASSES)
    return float(compute_dice(found, one_hot(batch["label"], _CLASSES), include_background=False).mean())
