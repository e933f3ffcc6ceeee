"""A rollback restores one consistent state: with the copies that follow the network, and never behind a load."""

from copy import deepcopy

import lightning.pytorch as pl
import pytest
import torch
from ignite.engine import Events
from ignite.handlers import EMAHandler
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from monai_nanguard import NanGuard, StepGuard, TrainingStopped, guard_training
from monai_nanguard.lightning import NanGuardCallback
from tests.support import NAN, assert_identical, is_finite, make_batches, make_net, make_step, make_trainer, state_of


def plain_net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


@torch.no_grad()
def error_of(net):
    x, y = make_batches(1, size=64)[0]
    return mse_loss(net.eval()(x), y).item()


def set_rate(optimizer, iteration, leap):
    optimizer.param_groups[0]["lr"] = 0.03 * (1.3 ** (iteration - leap) if leap <= iteration < leap + 25 else 1)


def follow(average, net):
    for slow, fast in zip(average.state_dict().values(), net.state_dict().values(), strict=True):
        slow.data.copy_(0.9 * slow + 0.1 * fast)


def in_a_loop(wrap, leap):
    net = plain_net()
    optimizer, average = SGD(net.parameters(), 0.03), AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    step = wrap(make_step(net, optimizer))
    for iteration, batch in enumerate(DataLoader(make_batches(120), batch_size=None), 1):
        set_rate(optimizer, iteration, leap)
        step(batch)
        average.update_parameters(net)
    return net, average


def unedited(leap):
    with guard_training():
        return in_a_loop(lambda step: step, leap)


def by_decorator(leap):
    return in_a_loop(StepGuard(), leap)


def by_engine(leap):
    net = plain_net()
    trainer = make_trainer(net, optimizer := SGD(net.parameters(), 0.03))
    average = EMAHandler(net, momentum=0.1)
    average.attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: set_rate(optimizer, trainer.state.iteration, leap))
    NanGuard().attach(trainer)
    trainer.run(make_batches(120))
    return net, average.ema_model


def by_lightning(leap):
    class Model(pl.LightningModule):
        def training_step(self, batch, index):
            return mse_loss(self.net(batch[0]), batch[1])

        def on_train_batch_start(self, batch, index):
            set_rate(self.trainer.optimizers[0], index + 1, leap)

        def configure_optimizers(self):
            return SGD(self.parameters(), 0.03)

    class Average(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            follow(self.net, module.net)

    model, average = Model(), Average()
    model.net, average.net = plain_net(), plain_net()
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True, callbacks=[average, NanGuardCallback()])
    trainer.fit(model, DataLoader(make_batches(120), batch_size=None))
    return model.net, average.net


@pytest.mark.parametrize("train", [unedited, by_decorator, by_engine, by_lightning])
@pytest.mark.parametrize("leap", [5, 70])
def test_a_moving_average_goes_back_with_its_network(train, leap, monkeypatch):
    """The rate rises for some steps, so the average has taken in the harm before the guard can see it."""
    seen = []
    monkeypatch.setattr("monai_nanguard.incidents.recorder.IncidentLog.notify", lambda _, one: seen.append(one.action))
    net, average = train(leap)
    assert "rolled_back" in seen and error_of(net) < error_of(plain_net()) / 2
    assert error_of(average) < 1.5 * error_of(net)


def test_right_after_a_rollback_a_teacher_is_as_it_was_at_the_snapshot():
    net, states = plain_net(), []
    teacher, optimizer = deepcopy(net[:2]).requires_grad_(False), SGD(net.parameters(), 0.03)

    @StepGuard(snapshot_every=5)
    def step(batch):
        optimizer.zero_grad()
        mse_loss(net(batch[0]), batch[1] + teacher(batch[0]).mean()).backward()
        optimizer.step()
        follow(teacher, net[:2])
        return 0.0

    for batch in make_batches(13):
        step(batch)
        states.append(state_of(net, teacher))
    net[0].bias.data.fill_(NAN)
    step(batch)
    assert_identical(state_of(net, teacher), states[9])


def test_a_copy_of_the_best_model_and_another_network_that_trains_are_left_alone():
    net, other = plain_net(), plain_net(1)
    optimizers = [SGD(one.parameters(), 0.03) for one in (net, other)]
    with guard_training() as guard:
        best = deepcopy(net)
        for iteration, batch in enumerate(make_batches(40), 1):
            if iteration == 40:
                expected = state_of(best, other)
                net[0].bias.data.fill_(NAN)
            for one, optimizer in list(zip((net, other), optimizers, strict=True))[: 1 if iteration == 40 else 2]:
                mse_loss(one(batch[0]), batch[1]).backward()
                optimizer.step()
                optimizer.zero_grad()
            if iteration % 3 == 0:
                best.load_state_dict(net.state_dict())
    assert guard.incidents[0].action == "rolled_back"
    assert_identical(state_of(best, other), expected)


@pytest.mark.parametrize("bad", [1, 7])
def test_a_skipped_step_leaves_no_nan_in_the_statistics_of_an_average(bad):
    net = make_net()
    optimizer = SGD(net.parameters(), 0.03)
    with guard_training():
        average = deepcopy(net)
        for x, y in DataLoader(make_batches(8, {bad}), batch_size=None):
            optimizer.zero_grad()
            mse_loss(net(x), y).backward()
            follow(average, net)
            optimizer.step()
            assert is_finite(state_of(average))


@pytest.mark.parametrize("follows", [True, False])
def test_compiled_copies_beside_the_network_do_not_disturb_a_skip(follows):
    """A compiled module raises when it is asked for its truth value, unless what it wraps has a length."""

    def train(batches):
        net = make_net()
        optimizer = SGD(net.parameters(), 0.03)
        with guard_training() as guard:
            copies = [torch.compile(Holder(deepcopy(net)), backend="eager") for _ in range(2)]
            for x, y in DataLoader(batches, batch_size=None):
                optimizer.zero_grad()
                mse_loss(net(x), y).backward()
                optimizer.step()
                for copy in copies * follows:
                    follow(copy, net)
        assert is_finite(state_of(*copies))
        return state_of(net), [incident.action for incident in guard.incidents]

    class Holder(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

    batches = make_batches(12, {4, 9})
    state, actions = train(batches)
    assert actions == ["skipped", "skipped"]
    assert_identical(state, train([batch for batch in batches if batch[0].isfinite().all()])[0])


def load(net, weights):
    net.load_state_dict(weights)


def load_through_data(net, weights):
    for name, weight in net.named_parameters():
        weight.data.copy_(weights[name])


def load_the_last_layer(net, weights):
    net[2].load_state_dict({name[2:]: value for name, value in weights.items() if name.startswith("2.")})


@pytest.mark.parametrize("how", [load, load_through_data, load_the_last_layer])
@pytest.mark.parametrize("before", [3, 60])
def test_no_rollback_goes_back_behind_loaded_weights(how, before):
    net = plain_net()
    optimizer, guard = SGD(net.parameters(), 0.001), StepGuard()
    step = guard(make_step(net, optimizer))
    list(map(step, make_batches(before)))
    how(net, plain_net(1).state_dict())
    optimizer.param_groups[0]["lr"], loaded = 0.0, state_of(net)
    list(map(step, make_batches(3)))
    net[0].bias.data.fill_(NAN)
    step(make_batches(1)[0])
    assert guard.metrics["rolled_back"] == 1
    assert_identical(state_of(net), loaded)


def test_a_fold_that_loads_the_first_weights_again_gets_its_own_rate_and_rollbacks():
    net = plain_net()
    optimizer, guard, first = SGD(net.parameters(), 1e-4), StepGuard(max_rollbacks=1), deepcopy(net.state_dict())
    step = guard(make_step(net, optimizer))
    for _ in range(3):
        net.load_state_dict(first)
        list(map(step, make_batches(5)))
        assert guard.lr_factor == 1
        net[0].bias.data.fill_(NAN)
        step(make_batches(1)[0])
        assert_identical(state_of(net), [first])
        list(map(step, make_batches(30)))


def test_a_fold_that_loads_a_poisoned_checkpoint_does_not_get_the_last_folds_weights():
    net, weights = plain_net(), plain_net(1).state_dict()
    step = StepGuard()(make_step(net, SGD(net.parameters(), 0.01)))
    list(map(step, make_batches(30)))
    weights["0.bias"][0] = NAN
    net.load_state_dict(weights)
    with pytest.raises(TrainingStopped, match="no snapshot"):
        step(make_batches(1)[0])


@pytest.mark.parametrize("write", ["clamp", "swap"])
def test_a_constraint_or_a_swap_for_a_validation_is_no_load(write):
    net, states = plain_net(), []
    step = StepGuard()(make_step(net, SGD(net.parameters(), 0.01)))
    for iteration, batch in enumerate(make_batches(40), 1):
        step(batch)
        states.append(state_of(net))
        if write == "clamp":
            with torch.no_grad():
                net[0].weight.clamp_(-0.45, 0.45)
        elif iteration == 30:
            net.load_state_dict(plain_net(1).state_dict())
            net.load_state_dict(states[-1][0])
    net[0].bias.data.fill_(NAN)
    step(batch)
    assert_identical(state_of(net), states[24])
