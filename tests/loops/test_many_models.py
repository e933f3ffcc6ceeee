"""Programs that train many models: each is its own run, and none costs more than the first."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import LBFGS, SGD, Adam
from torch.utils.data import DataLoader

from monai_nanguard import guard_training
from tests.support import NAN, actions, assert_identical, is_finite, make_batches, make_net, make_step, state_of


def loader(count, bad=()):
    return DataLoader(make_batches(count, bad), batch_size=None)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit_network(batches):
    net = make_net()
    list(map(make_step(net, Adam(net.parameters())), batches))
    return net[0].weight


def fit_by_hand(batches):
    net = nn.Linear(4, 1)
    for x, y in batches:
        net.zero_grad()
        mse_loss(net(x), y).backward()
        net.weight.data -= 0.01 * net.weight.grad
    return net.weight


def fit_tensor(batches):
    weight = torch.zeros(4, 1, requires_grad=True)
    optimizer = Adam([weight])
    for x, y in batches:
        update(optimizer, mse_loss(x @ weight, y))
    return weight


def fit_input_of_a_frozen_network(batches, frozen=nn.Linear(4, 1).eval()):  # noqa: B008
    shift = nn.Parameter(torch.zeros(4))
    optimizer = Adam([shift])
    for x, y in batches:
        update(optimizer, mse_loss(frozen(x + shift), y))
    return shift


def fit_with_a_closure(batches):
    weight = torch.zeros(4, 1, requires_grad=True)
    optimizer = LBFGS([weight], max_iter=2)
    for x, y in batches:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := mse_loss(x @ weight, y)).backward()
            return loss

        optimizer.step(closure)
    return weight


@pytest.mark.parametrize(
    "fit", [fit_network, fit_by_hand, fit_tensor, fit_input_of_a_frozen_network, fit_with_a_closure]
)
@pytest.mark.parametrize("source", ["loader", "list", "one fetched batch"])
def test_each_model_is_its_own_run_and_is_let_go_without_a_search_of_the_heap(fit, source, monkeypatch):
    searches, weights, list_objects = [], [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or list_objects())
    monkeypatch.setattr(gc, "collect", lambda: searches.append(1))
    gc.disable()
    try:
        with guard_training() as guard:
            if source == "one fetched batch":
                next(iter(loader(1)))
            for _ in range(24):
                weight = fit(loader(4, {3}) if source == "loader" else make_batches(4, {3}))
                assert is_finite(weight)
                weights.append(weakref.ref(weight))
            alive = sum(known() is not None for known in weights)
    finally:
        gc.enable()
    assert actions(guard) == [(3, "skipped")] * 24
    assert len({incident.evidence["run"] for incident in guard.incidents}) == 24
    assert len(searches) <= 1 and alive <= 3


def test_two_models_that_take_turns_keep_their_runs():
    with guard_training() as guard:
        nets = [make_net(0), make_net(1)]
        steps = [make_step(net, Adam(net.parameters())) for net in nets]
        for iteration, batch in enumerate(make_batches(6), 1):
            if iteration == 5:
                nets[0][0].bias.data.fill_(NAN)
            for step in steps:
                step(batch)
    assert actions(guard) == [(5, "rolled_back")] and is_finite(state_of(*nets))


@pytest.mark.parametrize("made", ["a frozen slice", "a slice with gradients", "a trained slice", "a loss"])
def test_modules_that_are_made_in_each_step_are_not_kept(made, caplog):
    def run(batches, guard):
        net, features, temporary = make_net(), nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 4)).eval(), []
        features.requires_grad_(made != "a frozen slice")
        optimizer = Adam(net.parameters())
        with guard:
            for x, y in DataLoader(batches, batch_size=None):
                if made == "a loss":
                    loss = (part := nn.BCEWithLogitsLoss(pos_weight=torch.ones(1)))(net(x), y.sigmoid())
                elif made == "a trained slice":
                    loss = mse_loss(net[2:]((part := net[:2])(x)), y)
                else:
                    loss = mse_loss((part := features[:2])(net(x)), features[:2](y))
                update(optimizer, loss)
                temporary.append(weakref.ref(part))
            assert sum(known() is not None for known in temporary) <= 2
        return state_of(net, optimizer)

    batches = make_batches(30, {9})
    assert_identical(run(batches, guard := guard_training()), run(batches[:8] + batches[9:], nullcontext()))
    assert actions(guard) == [(9, "skipped")] and sum("Guarding" in line for line in caplog.messages) <= 2


@pytest.mark.parametrize("bad", [1, 4])
@pytest.mark.parametrize("count", [1, 12])
def test_bare_tensors_with_optimizers_of_their_own_are_guarded_with_the_network(count, bad):
    def run(batches, guard):
        net, scales = make_net(), [torch.zeros((), requires_grad=True) for _ in range(count)]
        optimizers = [SGD(net.parameters(), 0.01), *(Adam([scale]) for scale in scales)]
        with guard:
            for x, y in DataLoader(batches, batch_size=None):
                for optimizer in optimizers:
                    optimizer.zero_grad()
                (mse_loss(net(x), y) * sum(scales).exp()).backward()
                for optimizer in optimizers:
                    optimizer.step()
        return state_of(net, *optimizers), scales

    batches = make_batches(6, {bad})
    assert_identical(run(batches, guard := guard_training()), run(batches[: bad - 1] + batches[bad:], nullcontext()))
    assert actions(guard) == [(bad, "skipped")]


def test_gradients_from_torch_func_are_checked():
    net = nn.Linear(4, 1)
    optimizer = SGD(net.parameters(), 0.05)
    with guard_training() as guard:
        for x, y in loader(6, {1, 4}):
            weights = {name: weight.detach() for name, weight in net.named_parameters()}
            gradients = torch.func.grad(lambda w, x=x, y=y: mse_loss(torch.func.functional_call(net, w, x), y))(weights)
            for name, weight in net.named_parameters():
                weight.grad = gradients[name]
            optimizer.step()
    assert actions(guard) == [(1, "skipped"), (4, "skipped")] and is_finite(state_of(net))
