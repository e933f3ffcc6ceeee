"""A fault of the batch is skipped, however often it comes, and the guard gives up only on a whole bad pass."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader

from monai_nanguard import NanGuard, StepGuard, TrainingStopped, guard_training
from tests.support import NAN, actions, assert_identical, make_batches, make_net, make_step, make_trainer, state_of


def slices(count):
    images = torch.randn(count, 2, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    return [[image, (image > 0).float()] for image in images]


def balanced(logits, label):
    return ((logits - 1).square() * label).sum() / label.sum() + (logits.square() * (1 - label)).mean()


class Standardize(nn.Module):
    def forward(self, image):
        return image / image.std((1, 2, 3), keepdim=True)


def by_decorator(net, optimizer, batches, loss_function, **options):
    guard = StepGuard(**options)
    list(map(guard(make_step(net, optimizer, loss_function)), batches))
    return guard


def by_engine(net, optimizer, batches, loss_function, **options):
    trainer = make_trainer(net, optimizer, loss_function)
    guard = NanGuard(**options).attach(trainer)
    trainer.run(batches)
    return guard


def unedited(net, optimizer, batches, loss_function, **options):
    with guard_training(**options) as guard:
        list(map(make_step(net, optimizer, loss_function), DataLoader(batches, batch_size=None)))
    return guard


def unguarded(net, optimizer, batches, loss_function):
    list(map(make_step(net, optimizer, loss_function), batches))


@pytest.mark.parametrize("train", [by_decorator, by_engine, unedited])
@pytest.mark.parametrize("policy", ["rollback", "skip"])
@pytest.mark.parametrize(
    "spoil",
    [lambda batch: batch[0][1].fill_(NAN), lambda batch: batch[0][1].zero_(), lambda batch: batch[1].zero_()],
    ids=["nan", "one blank sample", "empty"],
)
def test_forty_bad_batches_in_a_row_cost_only_themselves(spoil, policy, train):
    def run(train, batches, **options):
        torch.manual_seed(0)
        net = nn.Sequential(Standardize(), nn.Conv2d(1, 1, 1))
        optimizer = Adam(net.parameters(), 0.02)
        return train(net, optimizer, batches, balanced, **options), state_of(net, optimizer)

    batches = slices(70)
    list(map(spoil, batches[20:60]))
    guard, state = run(train, batches, policy=policy)
    assert guard.metrics == {"skipped": 40, "rolled_back": 0, "alerts": 0, "lr_factor": 1}
    assert_identical(state, run(unguarded, batches[:20] + batches[60:])[1])


def test_empty_batches_do_not_hide_harmed_weights():
    net, batches = nn.Conv2d(1, 1, 1), slices(40)
    for batch in batches[::2]:
        batch[1].zero_()
    start = net.weight.detach().clone()
    guard = by_decorator(
        net,
        SGD(net.parameters(), 0.01),
        batches[1:22],
        lambda pred, label: balanced(pred, label) * (1 if torch.equal(net.weight, start) else NAN),
    )
    assert [entry for entry in actions(guard) if entry[1] != "skipped"] == [(21, "rolled_back")]


@pytest.mark.parametrize(("train", "batches", "last"), [(by_engine, 7, 7), (unedited, 7, 7), (by_decorator, 150, 100)])
def test_it_gives_up_after_a_pass_with_no_good_step(train, batches, last, tmp_path):
    net = make_net()
    with pytest.raises(TrainingStopped, match=f"(?s)Iteration {last} .*{last} steps in a row were bad"):
        train(net, Adam(net.parameters()), make_batches(batches, range(200)), mse_loss, output_dir=tmp_path)
    assert_identical(torch.load(tmp_path / "last_good.pt")["networks"], [dict(make_net().state_dict())])


@pytest.mark.parametrize(("good_in", "last"), [(range(1, 21), 40), (range(1, 41, 5), None)])
def test_a_bad_pass_ends_a_run_unless_most_of_its_batches_were_bad_before(good_in, last):
    net = make_net()
    trainer = make_trainer(net, Adam(net.parameters()))
    NanGuard().attach(trainer)
    batches = make_batches(60, set(range(1, 61)) - set(good_in))
    with pytest.raises(TrainingStopped) if last else nullcontext():
        trainer.run(iter(batches), max_epochs=3, epoch_length=20)
    assert trainer.state.iteration == (last or 60)


def test_one_volume_may_give_many_bad_updates():
    """The volume is finite, and every patch of it makes the loss NaN."""
    net = make_net()
    optimizer, volumes = Adam(net.parameters()), make_batches(4)
    step = make_step(net, optimizer, lambda pred, label: mse_loss(pred, label) * (NAN if index == 2 else 1))
    with guard_training() as guard:
        for index, volume in enumerate(DataLoader(volumes, batch_size=None)):  # noqa: B007
            for _ in range(30):
                step(volume)
    assert guard.metrics == {"skipped": 30, "rolled_back": 0, "alerts": 0, "lr_factor": 1}


@pytest.mark.parametrize("checks", ["loss", "gradients"])
def test_a_program_that_passes_over_its_own_bad_steps_trains_as_it_does_unguarded(checks):
    def run(guard):
        torch.manual_seed(0)
        net, criterion = nn.Linear(4, 1), nn.MSELoss()
        optimizer = SGD(net.parameters(), 0.02)
        with guard:
            for index, (x, y) in enumerate(DataLoader(make_batches(50), batch_size=None)):
                optimizer.zero_grad()
                loss = criterion(net(x) * (NAN if 20 <= index < 45 else 1), y)
                if checks == "loss" and loss.isnan():
                    continue
                loss.backward()
                if net.weight.grad.isfinite().all():
                    optimizer.step()
        return state_of(net)

    assert_identical(run(guard_training()), run(nullcontext()))


@pytest.mark.parametrize("gradients", ["backward", "grad"])
def test_an_update_that_is_written_by_hand_trains_through_a_file_that_is_bad_in_every_epoch(gradients):
    torch.manual_seed(0)
    net, guard = nn.Linear(4, 1), StepGuard()

    @guard
    def step(batch):
        loss, weights = mse_loss(net(batch[0]), batch[1]), list(net.parameters())
        if gradients == "backward":
            net.zero_grad()
            loss.backward()
        slopes = [w.grad for w in weights] if gradients == "backward" else torch.autograd.grad(loss, weights)
        for weight, slope in zip(weights, slopes, strict=True):
            weight.data -= 0.02 * slope
        return loss.item()

    losses = [step(batch) for _ in range(20) for batch in make_batches(12, {9})]
    assert losses[-1] < 0.01 and (guard.metrics["rolled_back"], guard.lr_factor) == (0, 1)
    assert {one.action for one in guard.incidents} == {"skipped" if gradients == "backward" else "repaired"}


def test_a_memory_bank_that_is_filled_after_the_update_is_repaired():
    net = make_net()
    net.register_buffer("bank", torch.zeros(4, 6, 1))
    optimizer = Adam(net.parameters())
    with guard_training() as guard:
        for index, (x, y) in enumerate(DataLoader(make_batches(8, {3, 8}), batch_size=None)):
            optimizer.zero_grad()
            output = net(x)
            mse_loss(output - net.bank.mean(), y).backward()
            optimizer.step()
            net.bank[index % 4] = output.detach()
        assert net.bank.isfinite().all()
    assert actions(guard) == [(3, "skipped"), (8, "skipped")] and guard.lr_factor == 1


@pytest.mark.parametrize("written", ["between the steps", "before a bad batch", "in each step"])
def test_a_nan_score_in_a_buffer_does_not_change_a_healthy_run(written):
    def run(guard, bad):
        net = make_net()
        net.register_buffer("score", torch.zeros(3))
        optimizer = Adam(net.parameters())

        def loss_function(pred, label):
            net.score.fill_(NAN if written == "in each step" else net.score[0])
            return mse_loss(pred, label)

        step = guard(make_step(net, optimizer, loss_function))
        for iteration, batch in enumerate(make_batches(20), 1):
            if iteration == 5 and written != "in each step":
                net.score.fill_(NAN)
            if iteration == 5 and bad:
                step(make_batches(1, {1})[0])
            step(batch)
        del net.score
        return state_of(net, optimizer)

    assert_identical(run(guard := StepGuard(), written == "before a bad batch"), run(lambda step: step, False))
    assert guard.incident_count == {"between the steps": 0, "before a bad batch": 1, "in each step": 20}[written]
