"""Runs whose networks and optimizers change on the way."""

import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.optim import SGD, Adam

from monai_nanguard import NanGuard, StepGuard
from tests.support import (
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    make_step,
    state_of,
    without,
)


def test_the_next_fold_is_guarded_and_the_last_one_left_alone():
    step = StepGuard(max_rollbacks=9)(lambda net, optimizer, batch: make_step(net, optimizer)(batch))
    folds = []
    for seed in range(3):
        net = make_net(seed)
        optimizer = Adam(net.parameters())
        net[0].bias.data.fill_(0.0)
        losses = [step(net, optimizer, batch) for batch in make_batches(3, {1})]
        net[0].bias.data.fill_(NAN)
        step(net, optimizer, make_batches(1)[0])
        losses.append(step(net, optimizer, make_batches(1)[0]))
        assert [loss is None for loss in losses] == [True, False, False, False]
        folds.append((net, state_of(net)))
    for net, state in folds:
        assert_identical(state_of(net), state)


def test_one_guard_on_two_functions():
    guard, nets = StepGuard(), [make_net(0), make_net(1)]
    steps = [guard(make_step(net, Adam(net.parameters()))) for net in nets]
    for batch in make_batches(3, {2}):
        for step in steps:
            step(batch)
    assert guard.incident_count == 2 and is_finite(state_of(*nets))


@pytest.mark.parametrize("bad", [3, 4])
@pytest.mark.parametrize("given", [False, True])
def test_an_optimizer_that_takes_over_in_mid_run_is_guarded(given, bad):
    def run(batches, guarded):
        net = make_net()
        optimizers = [SGD(net[4].parameters(), 0.1)]
        trainer = Engine(lambda engine, batch: make_step(net, optimizers[0])(batch))
        trainer.add_event_handler(
            Events.ITERATION_STARTED(once=3), lambda: optimizers.__setitem__(0, Adam(net.parameters()))
        )
        guarded and NanGuard(policy="skip", optimizer=optimizers[0] if given else None).attach(trainer)
        trainer.run(batches)
        return state_of(net, *optimizers)

    batches = make_batches(6, {bad})
    assert_identical(run(batches, True), run(without(batches, {bad}), False))


def test_a_network_that_takes_over_in_mid_run_is_guarded():
    def step(engine, batch):
        return make_step(net, optimizer)(batch)

    def replace():
        nonlocal net, optimizer
        net = make_net(1)
        optimizer = Adam(net.parameters())

    net = make_net()
    optimizer, trainer = Adam(net.parameters()), Engine(step)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), replace)
    guard = NanGuard().attach(trainer)
    trainer.run(make_batches(6, {4}))
    assert actions(guard) == [(4, "skipped")] and is_finite(state_of(net, optimizer))


def test_a_steps_own_inner_optimizer_is_left_alone():
    net = make_net()
    inner = make_step(net, SGD(net.parameters(), 0.1))

    def step(batch):
        noise = torch.zeros(4, requires_grad=True)
        noise.mul(100).sum().backward()
        SGD([noise], 1.0).step()
        inner(batch)
        return noise.sum().item()

    step = StepGuard(max_grad_norm=0.1)(step)
    assert [step(batch) for batch in make_batches(5)] == [-400.0] * 5


def test_a_network_that_is_unfrozen_joins_the_snapshots():
    encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer, guard = SGD(head.parameters(), 0.1), StepGuard()

    @guard
    def step(x, y):
        head(encoder(x)).sum().backward()
        optimizer.step()

    batch = make_batches(1)[0]
    step(*batch)
    optimizer.add_param_group({"params": encoder.parameters()})
    before = state_of(encoder, head)
    step(*batch)
    encoder.bias.data.fill_(NAN)
    step(*batch)
    assert_identical(state_of(encoder, head), before)
    assert actions(guard) == [(3, "rolled_back")]
