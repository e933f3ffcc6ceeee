"""Gradient accumulation: a window that loses a micro-batch is dropped, and no other."""

from contextlib import nullcontext

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from monai.engines import SupervisedTrainer
from torch import nn
from torch.optim import SGD

from monai_nanguard import NanGuard, StepGuard
from tests.support import actions, assert_identical, is_finite, make_batches, make_net, nan_gradient, state_of, without

mse = nn.functional.mse_loss


def with_ignite(net, optimizer, batches, guard, loss_function=mse):
    trainer = create_supervised_trainer(net, optimizer, loss_function, gradient_accumulation_steps=3)
    guard and guard.attach(trainer)
    trainer.run(batches)


def with_monai(net, optimizer, batches, guard, loss_function=mse):
    data = [{"image": x, "label": y} for x, y in batches]
    handlers = [guard] if guard else None
    SupervisedTrainer(
        "cpu", 1, data, net, optimizer, loss_function, train_handlers=handlers, accumulation_steps=3
    ).run()


def zeroing_afterwards(net, optimizer, batches, guard, loss_function=mse):
    def step(engine, batch):
        loss = loss_function(net(batch[0]), batch[1])
        loss.backward()
        if engine.state.iteration % 3 == 0:
            optimizer.step()
            net.zero_grad()
        return loss

    trainer = Engine(step)
    guard and guard.attach(trainer)
    trainer.run(batches)


def final_state(run, batches, guard=None, **options):
    net = make_net()
    optimizer = SGD(net.parameters(), 0.05, momentum=0.9)
    run(net, optimizer, batches, guard, **options)
    return state_of(net, optimizer)


@pytest.mark.parametrize("bad", [{1}, {4}, {5}, {6}, {4, 6}, {4, 5}])
@pytest.mark.parametrize("run", [with_ignite, with_monai, zeroing_afterwards])
def test_the_poisoned_window_might_never_have_been_there(run, bad):
    batches, guard = make_batches(9, bad), NanGuard()
    window = {1, 2, 3} if bad == {1} else {4, 5, 6}
    assert_identical(final_state(run, batches, guard), final_state(run, without(batches, window)))
    assert actions(guard) == [(iteration, "skipped") for iteration in sorted(bad)]


@pytest.mark.parametrize("run", [with_ignite, with_monai, zeroing_afterwards])
def test_bad_gradients_are_blamed_on_their_own_micro_batch(run):
    def loss_function(pred, label):
        return mse(pred, label) + (0 if label.any() else nan_gradient(pred))

    batches, guard = make_batches(9), NanGuard()
    batches[3][1].zero_()
    state = final_state(run, batches, guard, loss_function=loss_function)
    assert_identical(state, final_state(run, without(batches, {4, 5, 6})))
    assert actions(guard) == [(4, "skipped")]
    assert guard.incidents[0].cause == "unstable_op"


@pytest.mark.parametrize("bad", [4, 5, 6])
@pytest.mark.parametrize("run", [with_ignite, with_monai, zeroing_afterwards])
def test_a_raise_costs_its_window_and_not_the_next(run, bad):
    def loss_function(pred, label):
        if pred.isnan().any():
            raise ValueError("pred is NaN")
        return mse(pred, label)

    batches = make_batches(12, {bad})
    state = final_state(run, batches, NanGuard(), loss_function=loss_function)
    assert_identical(state, final_state(run, without(batches, {4, 5, 6})))


@pytest.mark.parametrize("zero_first", [True, False])
def test_a_step_that_returns_early_by_its_own_check_costs_no_other_step(zero_first):
    def run(net, optimizer, batches, guard):
        def step(batch):
            loss = mse(net(batch[0]), batch[1])
            if loss.isfinite():
                zero_first and optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                zero_first or optimizer.zero_grad()
            return loss

        step = guard(step) if guard else step
        for batch in batches:
            step(batch)

    batches = make_batches(5, {3})
    assert_identical(final_state(run, batches, StepGuard()), final_state(run, without(batches, {3})))


def refusing(pred, label):
    if pred.isnan().any():
        raise ValueError("pred is NaN")
    return mse(pred, label)


@pytest.mark.parametrize("bad", [1, 2])
@pytest.mark.parametrize("run", [with_ignite, with_monai, zeroing_afterwards])
def test_a_raise_in_the_first_window_costs_that_window(run, bad):
    batches = make_batches(9, {bad})
    state = final_state(run, batches, NanGuard(), loss_function=refusing)
    assert_identical(state, final_state(run, without(batches, {1, 2, 3})))


def test_a_raise_at_the_end_of_a_short_window_does_not_cost_the_next():
    def run(net, optimizer, batches, guard):
        def step(batch, is_last):
            refusing(net(batch[0]), batch[1]).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

        step = guard(step) if guard else step
        for number, batch in batches:
            step(batch, number in (3, 5, 8))

    batches = list(enumerate(make_batches(8, {5}), 1))
    assert_identical(final_state(run, batches, StepGuard()), final_state(run, without(batches, {4, 5})))


def in_windows(windows, batches, guard, as_block=False):
    """Trains on windows of the given lengths, and clears the gradients at the start of each."""
    net = make_net()
    optimizer = SGD(net.parameters(), 0.05, momentum=0.9)
    guard = guard and guard(network=net, optimizer=optimizer)

    def step(batch, place, length):
        if place == 1:
            optimizer.zero_grad()
        loss = mse(net(batch[0]), batch[1])
        if as_block and loss.isnan():
            raise ValueError("the loss is NaN")
        loss.backward()
        if place == length:
            optimizer.step()

    places = [(place, length) for length in windows for place in range(1, length + 1)]
    for batch, where in zip(batches, places, strict=True):
        with guard.step(batch) if guard and as_block else nullcontext():
            (guard(step) if guard and not as_block else step)(batch, *where)
    return state_of(net, optimizer)


def test_a_short_window_is_not_taken_for_the_usual_one_because_all_others_were_bad():
    batches = make_batches(11, {1, 6})
    expected = in_windows([2, 3], without(batches, {1, 2, 3, 6, 7, 8}), None)
    assert_identical(in_windows([3, 2, 3, 3], batches, StepGuard), expected)


def test_a_raise_in_the_first_block_costs_its_window():
    batches = make_batches(4, {1})
    assert_identical(in_windows([2, 2], batches, StepGuard, as_block=True), in_windows([2], batches[2:], None))


def test_a_loop_that_clears_by_hand_loses_no_healthy_update_after_a_bad_first_step():
    def run(net, optimizer, batches, guard):
        def step(batch):
            for parameter in net.parameters():
                parameter.grad = None
            (loss := mse(net(batch[0]), batch[1])).backward()
            if loss.isfinite():
                optimizer.step()

        for batch in batches:
            (guard(step) if guard else step)(batch)

    batches = make_batches(4, {1})
    assert_identical(final_state(run, batches, StepGuard()), final_state(run, without(batches, {1})))


def test_gradients_that_are_used_unseen_are_no_window_of_a_hundred_steps():
    net = make_net()
    step = StepGuard(optimizer=SGD(net.parameters(), 0.1))(lambda x, y: mse(net(x), y).backward())
    for batch in make_batches(100, {100}):
        for gradient in (parameter.grad for parameter in net.parameters() if parameter.grad is not None):
            gradient.data.zero_()
        step(*batch)
    assert net[1].num_batches_tracked == 99


def test_nothing_is_planted_in_the_gradients():
    net, seen = make_net(), []
    trainer = create_supervised_trainer(net, SGD(net.parameters(), 0.1), mse, gradient_accumulation_steps=3)
    NanGuard().attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: seen.extend(p.grad for p in net.parameters()))
    trainer.run(make_batches(3, {2}))
    assert seen == [None] * 6


def test_an_overflow_in_mid_window_reaches_the_scaler_and_no_handler():
    def run(guard):
        net = make_net()
        optimizer, scaler = SGD(net.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=2.0**18)

        def step(engine, batch):
            if engine.state.iteration % 3 == 1:
                optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = mse(net(batch[0]).float(), batch[1]) * (1 if engine.state.iteration % 3 == 1 else 1e-4)
            scaler.scale(loss).backward()
            if engine.state.iteration % 3 == 0:
                scaler.step(optimizer)
                scaler.update()
            return loss.item()

        trainer, seen = Engine(step), []
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: seen.append(is_finite([p.grad for p in net.parameters()]))
        )
        guard and guard.attach(trainer)
        trainer.run(make_batches(30))
        return state_of(net, optimizer, scaler), seen

    guard = NanGuard()
    (state, seen), (expected, unguarded_seen) = run(guard), run(None)
    assert_identical(state, expected)
    assert all(seen) and not all(unguarded_seen)
    assert guard.incident_count == 0
