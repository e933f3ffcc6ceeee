"""Scenarios for two ranks. tests/guard/test_ranks.py starts this file, and reads what each rank saved."""

import os
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import ignite.distributed as idist
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam

from monai_nanguard import NanGuard, NanGuardError, SafeTerminateOnNan, StepGuard
from monai_nanguard.ranks import votes as distributed
from tests import support
from tests.support import INF, NAN, make_step, make_trainer, nan_gradient, without

mse = nn.functional.mse_loss
SCENARIOS = {}
DEVICE = os.environ.get("RANKS_DEVICE", "cpu")
make_net, make_batches = partial(support.make_net, device=DEVICE), partial(support.make_batches, device=DEVICE)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def shard(count, bad=(), on=1):
    rank = dist.get_rank()
    return [(x + rank, y) for x, y in make_batches(count, bad if rank == on else ())]


def setup(kind=Adam):
    net = DistributedDataParallel(make_net())
    return net, kind(net.parameters(), 0.01)


def result(guard, net, optimizer, **more):
    incidents = [
        (item.iteration, item.action, item.cause, item.rank, item.origin and item.origin.op) for item in guard.incidents
    ]
    state = [[parameter.detach() for parameter in net.parameters()], optimizer.state_dict()]
    return {"incidents": incidents, "state": state, "buffers": list(net.buffers()), "stopped": guard.stopped, **more}


def train(guard, batches, loss_function=mse, prepare=lambda trainer, net: None, epochs=1):
    net, optimizer = setup()
    trainer = make_trainer(net, optimizer, loss_function)
    guard.attach(trainer)
    prepare(trainer, net)
    return result(guard, net, optimizer, iterations=trainer.run(batches, max_epochs=epochs).iteration)


def on_empty_label(fault):
    batches = shard(5)
    if dist.get_rank() == 1:
        batches[2][1].zero_()
    return batches, lambda pred, label: mse(pred, label) + (0 if label.any() else fault(pred))


@scenario
def bad_input(folder):
    return train(NanGuard(output_dir=folder / "out"), shard(5, {3}))


@scenario
def clean(folder):
    return train(NanGuard(), without(shard(5), {3}))


@scenario
def bad_gradient(folder):
    return train(NanGuard(), *on_empty_label(nan_gradient))


@scenario
def bad_loss_alone(folder):
    return train(NanGuard(), *on_empty_label(lambda pred: pred.detach().mul(0).log().sum()))


@scenario
def repair(folder):
    return train(NanGuard(repair_gradients=True), *on_empty_label(nan_gradient))


@scenario
def talks_to_other_ranks(folder):
    batches, loss_function = on_empty_label(nan_gradient)
    return train(
        NanGuard(),
        batches,
        lambda pred, label: dist.all_reduce(torch.ones(1, device=DEVICE)) or loss_function(pred, label),
    )


@scenario
def stop(folder):
    return train(SafeTerminateOnNan(), shard(5, {3}, on=0))


@scenario
def rollback(folder):
    def ruin(trainer, net):
        if dist.get_rank() == 1:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=4), lambda: net.module[0].bias.data.fill_(NAN))

    return train(NanGuard(snapshot_every=2), shard(6), prepare=ruin)


@scenario
def sharded_moments(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    net = DistributedDataParallel(make_net())
    optimizer, guard = ZeroRedundancyOptimizer(net.parameters(), Adam, lr=0.01), StepGuard()
    step = guard(make_step(net, optimizer))
    for iteration, batch in enumerate(shard(5), 1):
        if iteration == 3 and dist.get_rank() == 1:
            next(iter(optimizer.optim.state.values()))["exp_avg"].fill_(NAN)
        step(batch)
    return result(guard, net, SGD(net.parameters()), iterations=5)


@scenario
def only_the_inner_network_is_given(folder):
    net, optimizer = setup()
    batches, loss_function = on_empty_label(lambda pred: NAN)
    guard = StepGuard(network=net.module, optimizer=optimizer)
    step = guard(make_step(net, optimizer, loss_function))
    return result(guard, net, optimizer, skipped=[step(batch) is None for batch in batches])


@scenario
def accumulation(folder):
    net, optimizer = setup()
    trainer = create_supervised_trainer(net, optimizer, mse, gradient_accumulation_steps=2)
    guard = NanGuard().attach(trainer)
    trainer.run(shard(6, {3}))
    return result(guard, net, optimizer, steps=int(optimizer.state_dict()["state"][0]["step"]))


@scenario
def amp(folder):
    net, optimizer = setup(SGD)
    scaler, guard = torch.amp.GradScaler(DEVICE, init_scale=2.0**17), StepGuard()

    @guard
    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = mse(net(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    for batch in shard(8, {2}):
        step(*batch)
    return result(guard, net, optimizer, scale=scaler.get_scale())


def with_validation(guard, sharded):
    scores, rank = [], dist.get_rank()

    def add(trainer, net):
        if sharded:
            evaluator = create_supervised_evaluator(net, {"loss": Loss(mse, device=DEVICE)})
        else:
            evaluator = Engine(torch.no_grad()(lambda engine, batch: net.module.eval()(batch[0])))
        guard.attach(evaluator)

        @trainer.on(Events.EPOCH_COMPLETED)
        def validate():
            if sharded or rank == 0:
                evaluator.run(shard(2 + 3 * rank, {1} if trainer.state.epoch == 2 else (), on=0))
                scores.append(trainer.state.epoch)

    return {**train(guard, shard(2), prepare=add, epochs=3), "validated": scores}


@scenario
def void_validation(folder):
    return with_validation(NanGuard(bad_cases="void"), sharded=True)


@scenario
def void_validation_stops(folder):
    return with_validation(SafeTerminateOnNan(), sharded=True)


@scenario
def validation_on_one_rank_stops(folder):
    return with_validation(SafeTerminateOnNan(), sharded=False)


@scenario
def collectives(folder):
    net, optimizer = setup()
    step, (batch,) = StepGuard()(make_step(net, optimizer)), shard(1)
    counts = []
    for function in (step, step, step, step.__wrapped__):
        before = dist.group.WORLD._get_sequence_number_for_group()
        function(batch)
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return {"added": counts[2] - counts[3]}


@scenario
def lightning_raises(folder):
    def refuse(pred):
        raise ValueError("cls_logits is NaN or Inf.")

    return lightning(folder, refuse)


@scenario
def lightning(folder, fault=nan_gradient):
    import lightning.pytorch as pl

    from monai_nanguard.lightning import NanGuardCallback

    batches, loss_function = on_empty_label(fault)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net()

        def training_step(self, batch, index):
            loss = loss_function(self.net(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=fault is nan_gradient, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return Adam(self.parameters(), 0.01)

    guard, model = NanGuardCallback(), Model()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    strategy = pl.strategies.DDPStrategy(parallel_devices=[next(model.parameters()).device] * 2)
    trainer = pl.Trainer(accelerator=DEVICE, strategy=strategy, max_epochs=1, callbacks=[guard], **quiet)
    trainer.fit(model, iter(batches))
    return result(guard, model, trainer.optimizers[0])


class Detector(nn.Module):
    """Refuses NaN as RetinaNet does, and has a branch that only some batches take."""

    def __init__(self, refuses):
        super().__init__()
        self.refuses, self.body, self.rare = refuses, make_net(), nn.Linear(1, 1)

    def forward(self, x, takes_branch):
        pred = self.body(x)
        if self.refuses and pred.isnan().any():
            raise ValueError("cls_logits is NaN or Inf.")
        return self.rare(pred) if takes_branch else pred


def beside_an_unguarded_run(fault, bad, window=1, unused=False, fused=False, two_networks=False, block=False, on=1):
    """The state after a NaN batch on one rank, and that of plain DDP which never sees the batch's window."""

    def run(guard):
        torch.manual_seed(0)
        net = DistributedDataParallel(Detector(fault == "inside forward").to(DEVICE), find_unused_parameters=unused)
        critic = DistributedDataParallel(nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4)).to(DEVICE))
        optimizer, critics = Adam(net.parameters(), 0.01, fused=fused), SGD(critic.parameters(), 0.01)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0, enabled=fused)

        def step(x, y, number):
            is_last = number % window == 0
            if fault == "before forward" and x.isnan().any():
                raise ValueError("the image holds NaN")
            with nullcontext() if is_last else net.no_sync():
                pred = net(x, not unused or (number + dist.get_rank()) % 3 == 0)
                loss = mse(pred, y)
                if fault == "after forward" and loss.isnan():
                    raise ValueError("the loss is NaN")
                if fault == "returns early" and loss.isnan():
                    return loss.item()
                scaler.scale(loss).backward()
            if is_last:
                if fault != "leaves out its update" or loss.isfinite():
                    scaler.step(optimizer)
                    scaler.update()
                optimizer.zero_grad()
            if two_networks:
                critics.zero_grad()
                critic(pred.detach()).square().mean().backward()
                critics.step()
            return loss.item()

        call = guard(step) if guard and not block else step
        for number, (x, y) in enumerate(shard(8, {bad}, on), 1):
            if guard or (number - 1) // window != (bad - 1) // window:
                with guard.step((x, y)) if guard and block else nullcontext():
                    call(x, y, number)
        return [[p.detach() for p in (*net.parameters(), *critic.parameters())], optimizer.state_dict()]

    guard = StepGuard()
    return {"state": run(guard), "expected": run(None), "incidents": [(i.iteration, i.rank) for i in guard.incidents]}


LIKE_NEVER_SEEN = {
    "raise inside forward": {"fault": "inside forward", "bad": 4},
    "raise inside the first forward": {"fault": "inside forward", "bad": 1, "on": 0},
    "raise after forward": {"fault": "after forward", "bad": 2},
    "raise before forward": {"fault": "before forward", "bad": 4},
    "raise in a block": {"fault": "inside forward", "bad": 4, "block": True},
    "raise with a fused optimizer": {"fault": "after forward", "bad": 4, "fused": True},
    "raise with unused parameters": {"fault": "after forward", "bad": 4, "unused": True},
    "raise under no_sync": {"fault": "inside forward", "bad": 5, "window": 2, "unused": True},
    "raise at the end of a window": {"fault": "inside forward", "bad": 6, "window": 2},
    "raise before a second network": {"fault": "after forward", "bad": 4, "two_networks": True},
    "early return": {"fault": "returns early", "bad": 4},
    "early return before a second network": {"fault": "returns early", "bad": 4, "two_networks": True},
    "no update on one rank": {"fault": "leaves out its update", "bad": 4},
    "fused optimizer": {"fault": None, "bad": 4, "fused": True},
    "dropped window with unused parameters": {"fault": None, "bad": 5, "window": 2, "unused": True, "on": 0},
}
for name, options in LIKE_NEVER_SEEN.items():
    SCENARIOS[name] = lambda folder, options=options: beside_an_unguarded_run(**options)


@scenario
def power_sgd(folder):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    torch.manual_seed(0)
    net = DistributedDataParallel(nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 1)).to(DEVICE))
    net.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    optimizer, guard = SGD(net.parameters(), 0.001), StepGuard()
    step = guard(make_step(net, optimizer))
    return result(guard, net, optimizer, skipped=[step(batch) is None for batch in shard(8, {5})])


@scenario
def moments_overflow_on_one_rank(folder):
    (net, optimizer), guard = setup(), StepGuard(snapshot_every=2)
    step = guard(make_step(net, optimizer))
    for iteration, batch in enumerate(shard(6), 1):
        if iteration == 4 and dist.get_rank() == 1:
            optimizer.state[net.module[4].bias]["exp_avg_sq"].fill_(INF)
            optimizer.param_groups[0]["lr"] = 0.0
        elif iteration in (4, 5):
            optimizer.param_groups[0]["lr"] = 0.01 * (iteration == 5)
        step(batch)
    return result(guard, net, optimizer, iterations=6)


@scenario
def join(folder):
    net, optimizer = setup()
    try:
        with net.join():
            StepGuard()(make_step(net, optimizer))(shard(1)[0])
    except NanGuardError as error:
        return {"error": str(error)}


def raises_on_one_rank(folder):
    def loss_function(pred, label):
        if pred.isnan().any():
            raise ValueError("cls_logits is NaN or Inf.")
        dist.all_reduce(torch.ones(1, device=DEVICE))  # Nothing can stand in for a collective of the step's own.
        return mse(pred, label)

    train(NanGuard(output_dir=folder), shard(5, {3}), loss_function)


def guard_on_one_rank(folder):
    distributed.SIGN_IN_TIMEOUT = timedelta(seconds=1)
    trainer = make_trainer(*setup())
    if dist.get_rank() == 0:
        NanGuard().attach(trainer)
    trainer.run(shard(5))


def under_ignite(local_rank, folder):
    net = idist.auto_model(make_net())
    optimizer = idist.auto_optim(Adam(net.parameters(), 0.01))
    trainer = make_trainer(net, optimizer)
    guard = NanGuard().attach(trainer)
    trainer.run(shard(5, {3}))
    torch.save(result(guard, net, optimizer), folder / f"{local_rank}.pt")


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    if name == "under_ignite":
        with idist.Parallel("gloo", nproc_per_node=2, init_method=f"file://{folder}/store") as parallel:
            parallel.run(under_ignite, folder)
    else:
        # NCCL lets two ranks share a GPU only if it takes them for two hosts. They then talk over loopback.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
        if name == "all":
            torch.save({key: run(folder) for key, run in SCENARIOS.items()}, folder / f"{dist.get_rank()}.pt")
        else:
            globals()[name](folder)
        dist.barrier()
        dist.destroy_process_group()
