"""A skipped step leaves no trace, and a healthy run is the same with a guard."""

from functools import partial

import pytest
import torch
from monai.optimizers import Novograd
from torch import nn
from torch.optim import LBFGS, SGD, Adagrad, Adam, AdamW, NAdam, RAdam, RMSprop, SparseAdam

from monai_nanguard import StepGuard, TrainingStopped
from tests.support import (
    INF,
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    make_step,
    nan_gradient,
    state_of,
    without,
)


class Subclassed(SGD):
    def step(self, closure=None):
        return super().step(closure)


OPTIMIZERS = {
    **{
        f"{kind.func.__name__}-{variant}": partial(
            kind, **{variant: True} if variant != "plain" else {"foreach": False}
        )
        for kind in (partial(SGD, lr=0.05, momentum=0.9, weight_decay=0.01), partial(AdamW, lr=0.01))
        for variant in ("plain", "foreach", "fused")
    },
    **{kind.__name__: partial(kind, lr=0.01) for kind in (Adam, Novograd, RMSprop, Adagrad, NAdam, RAdam, Subclassed)},
}


def train(step, batches):
    return [step(batch) for batch in batches]


@pytest.mark.parametrize("bad", [{1}, {3, 4, 8}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skipped_batch_might_never_have_been_there(name, bad, device):
    def run(batches, wrap):
        net = make_net(device=device)
        optimizer = OPTIMIZERS[name](net.parameters())
        losses = train(wrap(make_step(net, optimizer)), batches)
        return state_of(net, optimizer), losses

    batches, guard = make_batches(8, bad, device), StepGuard()
    state, losses = run(batches, guard)
    expected_state, expected_losses = run(without(batches, bad), lambda step: step)

    assert_identical(state, expected_state)
    assert without(losses, bad) == expected_losses
    assert [losses[iteration - 1] for iteration in bad] == [None] * len(bad)
    assert actions(guard) == [(iteration, "skipped") for iteration in sorted(bad)]
    assert not any(incident.update_applied for incident in guard.incidents)


@pytest.mark.parametrize("kind", [partial(LBFGS, lr=0.1, max_iter=3), partial(AdamW, lr=0.01)])
@pytest.mark.parametrize("by_keyword", [True, False])
def test_a_closure_is_judged_once_it_has_made_the_gradients(kind, by_keyword):
    def run(batches, wrap):
        net = make_net()
        optimizer = kind(net.parameters())

        def step(batch):
            def closure():
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(net(batch[0]), batch[1])
                loss.backward()
                return loss

            return optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)

        train(wrap(step), batches)
        return state_of(net, optimizer)

    batches = make_batches(5, {1, 3})
    assert_identical(run(batches, StepGuard()), run(without(batches, {1, 3}), lambda step: step))


def test_lbfgs_is_put_back_when_a_later_call_of_its_closure_fails():
    net = make_net()
    optimizer = LBFGS(net.parameters(), lr=0.1, max_iter=4)
    calls = []

    @StepGuard(explain=False)
    def step(batch):
        def closure():
            calls.append(1)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(net(batch[0]), batch[1]) * (NAN if len(calls) == 7 else 1)
            loss.backward()
            return loss

        return optimizer.step(closure)

    first, second = make_batches(2)
    step(first)
    before = state_of(net, optimizer)
    assert step(second) is None
    assert_identical(state_of(net, optimizer), before)


@pytest.mark.parametrize("factor", [NAN, INF, 1e25])
def test_bad_gradients_under_a_finite_loss_never_reach_the_optimizer(factor, device):
    net = make_net(device=device)
    optimizer = Adam(net.parameters())
    guard = StepGuard()
    step = guard(make_step(net, optimizer))
    first, second = make_batches(2, device=device)
    step(first)
    before = state_of(net, optimizer)

    net[0].weight.register_hook(lambda gradient: gradient * factor)
    assert step(second) is None
    assert_identical(state_of(net, optimizer), before)
    assert all(parameter.grad is None for parameter in net.parameters())
    assert not guard.last_step_ok


def test_a_nan_loss_with_finite_gradients_keeps_its_update_and_says_so():
    net = make_net()
    guard = StepGuard()
    step = guard(make_step(net, SGD(net.parameters(), 0.1), lambda p, y: (p - y).square().mean() + NAN))
    before = net[0].weight.clone()
    assert step(make_batches(1)[0]) is None
    assert guard.incidents[0].update_applied
    assert not torch.equal(net[0].weight, before)


@pytest.mark.parametrize("kind", [SparseAdam, partial(SGD, lr=0.1)])
def test_sparse_gradients(kind):
    def run(scales, wrap):
        torch.manual_seed(0)
        table = nn.Embedding(10, 3, sparse=True)
        optimizer = kind(list(table.parameters()))
        step = wrap(make_step(table, optimizer, lambda rows, scale: (rows * scale).sum()))
        train(step, [(torch.tensor([1, 1, 4]), torch.tensor(scale)) for scale in scales])
        return state_of(table, optimizer)

    assert_identical(run([1.0, NAN, 2.0], StepGuard()), run([1.0, 2.0], lambda step: step))


@pytest.mark.parametrize("bad", [{1}, {2}])
def test_lazy_modules_and_frozen_parameters(bad):
    def run(batches, wrap):
        torch.manual_seed(0)
        net = nn.Sequential(
            nn.Linear(4, 4).requires_grad_(False), nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1)
        )
        optimizer = Adam(net.parameters())
        train(wrap(make_step(net, optimizer)), batches)
        return state_of(net, optimizer)

    batches = make_batches(4, bad)
    assert_identical(run(batches, StepGuard()), run(without(batches, bad), lambda step: step))


def test_a_buffer_that_the_forward_pass_replaces_is_put_back():
    class Centered(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.register_buffer("center", torch.zeros(4))

        def forward(self, x):
            self.center = 0.9 * self.center + 0.1 * x.mean(0)
            return super().forward(x - self.center)

    net = Centered()
    step = StepGuard()(make_step(net, SGD(net.parameters(), 0.1)))
    good, bad = make_batches(2, {2})
    step(good)
    before = state_of(net)
    step(bad)
    assert_identical(state_of(net), before)


def test_parameters_added_in_mid_run_are_guarded():
    net = make_net()
    optimizer = SGD(net[4].parameters(), 0.1)
    step = StepGuard()(make_step(net, optimizer))
    first, second = make_batches(2)
    step(first)
    optimizer.add_param_group({"params": net[0].parameters()})
    net[0].bias.register_hook(lambda gradient: gradient * NAN)
    assert step(second) is None
    assert is_finite(state_of(net))


@pytest.mark.parametrize("policy", ["stop", "skip", "rollback"])
def test_a_healthy_run_with_dropout_is_bit_identical(policy, device):
    def run(wrap):
        net = make_net(dropout=0.3, device=device)
        optimizer = AdamW(net.parameters())
        losses = train(wrap(make_step(net, optimizer)), make_batches(30, device=device))
        return state_of(net, optimizer), losses, torch.get_rng_state(), [p.grad for p in net.parameters()]

    guard = StepGuard(policy=policy, snapshot_every=4)
    assert_identical(run(guard), run(lambda step: step))
    assert guard.incident_count == 0


def test_the_random_state_is_not_rewound_for_the_next_step():
    net, draws = make_net(), []
    inner = make_step(net, SGD(net.parameters(), 0.1), lambda p, y: nan_gradient(p))

    @StepGuard(explain=False)
    def step(batch):
        draws.append(torch.rand(()).item())
        return inner(batch)

    train(step, make_batches(3))
    assert len(set(draws)) == 3


def test_skip_stops_after_a_row_and_can_run_again():
    net = make_net()
    guard = StepGuard(policy="skip", max_consecutive=3)
    batches, optimizer = make_batches(8), SGD(net.parameters(), 0.1)
    broken = [batches[iteration - 1][1] for iteration in (2, 3, 5, 6, 7)]
    step = guard(make_step(net, optimizer, lambda pred, y: pred.mean() * (NAN if any(y is b for b in broken) else 1)))
    with pytest.raises(TrainingStopped, match="3 steps in a row were bad"):
        train(step, batches)
    assert actions(guard) == [(2, "skipped"), (3, "skipped"), (5, "skipped"), (6, "skipped"), (7, "stopped")]
    assert guard.stopped

    assert step(batches[-1]) is not None
    assert not guard.stopped


def test_positional_and_keyword_data_are_explained():
    net = make_net()
    optimizer = SGD(net.parameters(), 0.1)
    guard = StepGuard()

    @guard
    def step(model, number, *, image, label):
        """The step's own docstring."""
        loss = model(image).mul(label).abs().sum().sqrt()
        loss.backward()
        optimizer.step()
        return loss

    image, label = make_batches(1)[0]
    step(net, 1, image=image, label=label * 0)
    step(net, 2, image=image * NAN, label=label)
    assert [incident.cause for incident in guard.incidents] == ["unstable_op", "bad_input"]
    assert "'image'" in guard.incidents[1].evidence["finding"]
    assert step.__doc__ == "The step's own docstring."
