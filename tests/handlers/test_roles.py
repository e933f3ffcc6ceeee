"""Whether an engine trains, validates or predicts."""

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Average
from torch import nn
from torch.optim import SGD

from monai_nanguard import NanGuard
from tests.support import actions, assert_identical, make_batches, make_net, make_step, make_trainer, state_of, without


def trained(batches):
    net = make_net()
    make_trainer(net, SGD(net.parameters(), 0.01)).run(batches)
    return state_of(net)


@pytest.mark.parametrize(
    ("role", "action", "iterations"),
    [("trainer", "skipped", 3), ("evaluator", "voided", 2), ("inference", "skipped", 3)],
)
def test_a_given_role_is_taken(role, action, iterations):
    net = make_net().eval()
    engine = Engine(lambda engine, batch: net(batch[0]))
    guard = NanGuard(bad_cases="void", raise_on_stop=False).attach(engine, role=role)
    assert engine.run(make_batches(3, {2})).iteration == iterations and actions(guard) == [(2, action)]
    assert guard.incidents[0].evidence.get("phase") == {"evaluator": "validation", "inference": "inference"}.get(role)


def test_an_unknown_role_is_refused():
    with pytest.raises(ValueError, match="'trainer', 'evaluator', 'inference'.*got 'validator'"):
        NanGuard().attach(Engine(lambda engine, batch: None), role="validator")


@pytest.mark.parametrize("shares_the_optimizer", [False, True])
def test_a_nested_trainer_with_a_metric_trains(shares_the_optimizer):
    net, other, batches = make_net(), make_net(1), make_batches(5, {3})
    optimizer = SGD(net.parameters(), 0.01)
    inner = make_trainer(net, optimizer)
    outer = (
        Engine(lambda engine, batch: 0.0) if shares_the_optimizer else make_trainer(other, SGD(other.parameters(), 1))
    )
    Average().attach(inner, "loss")
    NanGuard(optimizer=optimizer if shares_the_optimizer else None).attach(outer, role="trainer")
    guard = NanGuard().attach(inner)
    outer.add_event_handler(Events.EPOCH_COMPLETED, lambda: inner.run(batches))
    outer.run(make_batches(1))
    assert actions(guard) == [(3, "skipped")]
    assert_identical(state_of(net), trained(without(batches, {3})))


def test_a_saliency_evaluator_calls_backward_and_is_no_trainer():
    net = make_net()

    def saliency(engine, batch):
        net.eval()
        image = batch[0].clone().requires_grad_()
        net(image).sum().backward()
        return image.grad

    engine = Engine(saliency)
    guard = NanGuard().attach(engine)
    assert engine.run(make_batches(4, {2})).iteration == 4 and actions(guard) == [(2, "excluded")]


@pytest.mark.parametrize("bad_cases", ["void", "exclude"])
@pytest.mark.parametrize("bad", [1, 3])
def test_an_engine_that_looks_like_an_evaluator_trains_once_it_reaches_an_optimizer(bad, bad_cases):
    net, batches = make_net(), make_batches(4, {bad})
    optimizer = SGD(net.parameters(), 0.01)
    hidden = iter(lambda: make_step(net, optimizer), None)

    def step(engine, batch):
        with torch.no_grad():
            net[0].weight.norm()
        return hidden.__next__()(batch)

    engine = Engine(step)
    guard = NanGuard(bad_cases=bad_cases).attach(engine)
    engine.run(batches)
    assert actions(guard) == [(bad, "skipped")]
    assert_identical(state_of(net), trained(without(batches, {bad})))


def test_an_engine_without_metrics_or_writers_is_no_inference():
    net = nn.Linear(4, 1)
    engine = Engine(torch.no_grad()(lambda engine, batch: net(batch[0])))
    guard = NanGuard().attach(engine)
    engine.run(make_batches(3, {1}))
    assert actions(guard) == [(1, "excluded")]
