"""What only shows off the CPU: kernels that assert, a device that is lost, its memory and the transfers from it."""

import gc
from contextlib import nullcontext

import pytest
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer
from monai.losses import DiceCELoss
from torch import nn
from torch.optim import Adam
from torch.utils.data import DataLoader

from monai_nanguard import NanGuard, StepGuard, guard_training
from monai_nanguard.incidents.files import read_runs
from tests.support import NAN, actions, assert_identical, is_finite, state_of, without

LOSSES = {
    "one-hot": DiceCELoss(to_onehot_y=True, softmax=True),
    "cross-entropy": lambda pred, label: nn.functional.cross_entropy(pred, label[:, 0].long()),
    "gather": lambda pred, label: -pred.log_softmax(1).gather(1, label.long()).mean(),
    "binary": lambda pred, label: nn.functional.binary_cross_entropy(pred[:, :1].sigmoid(), label),
}


def make_net(device, layers=1, width=4):
    torch.manual_seed(0)
    middle = [layer for _ in range(layers) for layer in (nn.BatchNorm2d(width), nn.Conv2d(width, width, 1))]
    return nn.Sequential(nn.Conv2d(1, width, 1), *middle, nn.Conv2d(width, 2, 1)).to(device)


class Compilable(nn.Sequential):
    """The compiler starts on no `forward` of torch's own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def make_batches(count, side=8, device="cpu", **spoiled):
    generator, batches = torch.Generator().manual_seed(0), []
    for number in range(1, count + 1):
        image = torch.rand(2, 1, side, side, generator=generator)
        batch = {"image": image, "label": image.round()}
        for key in (key for key, (at, _) in spoiled.items() if at == number):
            batch[key][1, 0, 0, 0] = spoiled[key][1]
        batches.append({**{k: v.to(device) for k, v in batch.items()}, "name": [f"{number}a", f"{number}b"]})
    return batches


def run_steps(how, step, batches, **options):
    """Returns the guard, which is `None` if `how` is."""
    guard = guard_training(**options) if how == "unedited" else StepGuard(**options) if how else None
    step = guard(step) if how == "function" else step
    with guard if how == "unedited" else nullcontext():
        for batch in DataLoader(batches, batch_size=None):
            with guard.step(batch) if how == "block" else nullcontext():
                step(batch)
    return guard


def train(how, net, batches, loss_function, **options):
    """Returns the guard and the final state."""
    optimizer, device = Adam(net.parameters()), net[0].weight.device

    def step(batch):
        optimizer.zero_grad()
        loss = loss_function(net(batch["image"].to(device)), batch["label"].to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    guard = run_steps(how, step, batches, **options)
    return guard, state_of(net, optimizer)


@pytest.mark.parametrize("how", ["function", "block", "unedited"])
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("loss", "key"), [*((loss, "label") for loss in LOSSES), ("binary", "image")])
@pytest.mark.parametrize("bad", [1, 3])
def test_a_nan_of_the_batch_never_reaches_a_kernel_that_asserts(counters, device, bad, loss, key, on_device, how):
    batches = make_batches(4, device=device if on_device else "cpu", **{key: (bad, NAN)})
    guard, state = train(how, make_net(device), batches, LOSSES[loss])
    assert not counters.dead
    assert_identical(state, train(None, make_net(device), without(batches, {bad}), LOSSES[loss])[1])
    assert [(i.cause, i.samples[0].name) for i in guard.incidents] == [("bad_input", f"{bad}b")]


@pytest.mark.parametrize("how", ["function", "unedited"])
def test_labels_that_use_nan_for_ignore_train_as_without_a_guard(device, how):
    def loss_function(pred, label):
        return nn.functional.cross_entropy(pred, label[:, 0].long().masked_fill(label[:, 0].isnan(), -100))

    batches = make_batches(3, label=(2, NAN))
    guard, state = train(how, make_net(device), batches, loss_function)
    assert_identical(state, train(None, make_net(device), batches, loss_function)[1])
    assert guard.incident_count == 0


@pytest.mark.parametrize("how", ["function", "block", "unedited"])
def test_a_lost_device_leaves_an_incident_and_the_newest_snapshot(standin, device, how, tmp_path):
    batches = make_batches(6, label=(6, 5.0))
    (weights, moments) = train(None, make_net(device), batches[:4], LOSSES["gather"])[1]
    expected = [{key: value.cpu() for key, value in weights.items()}, moments["state"][0]["exp_avg"].cpu()]
    with pytest.raises(RuntimeError, match="device-side assert"):
        train(how, make_net(device), batches, LOSSES["gather"], output_dir=tmp_path, snapshot_every=2)
    ((incident,),) = (run.incidents for run in read_runs(tmp_path))
    assert (incident.iteration, incident.action, incident.evidence["files"]) == (6, "stopped", ["6a", "6b"])
    saved = torch.load(tmp_path / "last_good.pt", weights_only=True)
    assert_identical([saved["networks"][0], saved["optimizers"][0]["state"][0]["exp_avg"]], expected)
    assert saved["iteration"] == 4


def peak_of(counters, run):
    gc.collect()
    counters.reset()
    start = counters.used
    run()
    return counters.peak - start


@pytest.mark.parametrize("how", ["function", "block", "unedited"])
def test_healthy_steps_and_snapshots_need_no_more_memory(counters, device, how):
    def run(how):
        return train(how, make_net(device, 4, 32), make_batches(5, 32), LOSSES["one-hot"], snapshot_every=2) and None

    assert peak_of(counters, lambda: run(how)) <= 1.02 * peak_of(counters, lambda: run(None))


def test_an_engines_last_good_output_takes_no_memory_from_the_next_step(counters, device):
    def run(handlers):
        net = nn.Conv2d(1, 16, 1).to(device)
        loss = lambda pred, label: pred.square().mean()  # noqa: E731
        SupervisedTrainer(
            device, 1, make_batches(4, 64), net, Adam(net.parameters()), loss, train_handlers=handlers
        ).run()

    assert peak_of(counters, lambda: run([NanGuard()])) <= 1.02 * peak_of(counters, lambda: run(None))


def test_an_exception_that_is_survived_frees_its_activations_without_the_collector(counters, device):
    net, used = make_net(device, 4, 16), []
    optimizer = Adam(net.parameters())

    def step(engine, batch):
        optimizer.zero_grad()
        loss = net(batch["image"].to(device)).mean()
        if loss.isnan():
            raise ValueError("the loss is NaN")
        loss.backward()
        optimizer.step()

    trainer = Engine(step)
    guard = NanGuard().attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: used.append(counters.used))
    gc.disable()
    try:
        trainer.run(make_batches(5, 64, image=(3, NAN)))
    finally:
        gc.enable()
    assert actions(guard) == [(3, "skipped")] and max(used[3:]) <= used[2] + 1024


@pytest.mark.parametrize("on_device", [False, True])
def test_a_step_reads_twice_and_a_snapshot_at_most_eight_times_more(standin, device, on_device):
    net, reads = make_net(device, 40), []
    optimizer = Adam(net.parameters())

    @StepGuard(snapshot_every=4)
    def step(batch):
        optimizer.zero_grad()
        net(batch["image"].to(device)).square().mean().backward()
        optimizer.step()

    for batch in make_batches(8, device=device if on_device else "cpu"):
        standin.reset()
        step(batch)
        reads.append(standin.reads)
    assert reads[4:7] == [2, 2, 2] and 2 < reads[7] <= 10


@pytest.mark.parametrize("has_room", [True, False])
def test_a_rollback_restores_in_place_whatever_the_layout(standin, device, has_room):
    net = make_net(device, 2, 16)
    net[2].weight.data = net[2].weight.data.permute(1, 0, 2, 3)
    net.register_buffer("odd", torch.arange(3, dtype=torch.uint8, device=device))
    optimizer, guard = Adam(net.parameters()), StepGuard(snapshot_every=2)

    @guard
    def step(batch):
        optimizer.zero_grad(set_to_none=False)
        net(batch["image"].to(device)).square().mean().backward()
        optimizer.step()
        standin.limit = standin.used + 1000 if is_full else 0

    def addresses():
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        return [
            t.data_ptr() for t in (*net.parameters(), *net.buffers(), *moments, *(p.grad for p in net.parameters()))
        ]

    for number, batch in enumerate(make_batches(6), 1):
        is_full = number == 6 and not has_room
        step(batch)
    standin.limit, is_full = 0, False
    expected, before = state_of(net, optimizer), addresses()
    net[0].bias.data.fill_(NAN)
    step(batch)
    assert actions(guard) == [(7, "rolled_back")] and addresses() == before and is_finite(expected)
    assert_identical(state_of(net, optimizer), expected)
