"""Validations and inferences on two ranks. test_sharded.py launches this, and judges what each rank saves."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from monai_nanguard import NanGuard, TrainingStopped
from tests.handlers.volumes import blamed, make_evaluator, make_loader, make_predictor, make_segmenter
from tests.support import actions, make_batches, make_net


def shard(cases, **options):
    return make_loader(cases, sampler=DistributedSampler(cases, shuffle=False), **options)


def validation(cases, **options):
    guard = NanGuard(bad_cases="exclude")
    evaluator = make_evaluator(shard(cases, **options), DistributedDataParallel(make_segmenter()), val_handlers=[guard])
    evaluator.run()
    return dict(evaluator.state.metrics), blamed(guard)


def inference(cases, folder):
    guard = NanGuard(raise_on_stop=True, output_dir=folder / "records")
    try:
        make_predictor(shard(cases), folder / "masks", val_handlers=[guard]).run()
    except TrainingStopped as error:
        return str(error)


def step_with_a_collective():
    net = make_net().eval()
    engine = Engine(torch.no_grad()(lambda engine, batch: dist.all_reduce(net(batch[0]))))
    guard = NanGuard(bad_cases="exclude").attach(engine)
    engine.run(make_batches(4, {1, 3} if dist.get_rank() else ()))
    return actions(guard)


def lightning(nan, size=24):
    from monai_nanguard.lightning import NanGuardCallback
    from tests.lightning.test_evaluation import Model, loader_of, trainer_with

    class Synced(Model):
        def log_dict(self, values):
            super().log_dict(values, sync_dist=True)

    guard = NanGuardCallback(raise_on_stop=False)
    trainer = trainer_with(guard, strategy="ddp", devices=2, max_epochs=2)
    trainer.fit(Synced(), loader_of(), loader_of(nan=nan, size=size))
    scores = {name: float(value) for name, value in trainer.callback_metrics.items() if name in ("count", "mae")}
    return scores, [incident.action for incident in guard.incidents]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    cases = torch.load(folder / "cases.pt")
    dist.init_process_group("gloo")
    results = {
        "single cases": validation(cases),
        "batches": validation(cases, batch_size=4),
        "an empty rank": validation(cases[:2]),
        "inference": inference(cases, folder),
        "a collective": step_with_a_collective(),
        "lightning": lightning([1]),
        "lightning with an empty rank": lightning([1], size=2),
    }
    torch.save(results, folder / f"rank{dist.get_rank()}.pt")
