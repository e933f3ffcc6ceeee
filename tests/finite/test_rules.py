"""The detectors' rules, on written signals. These include the long runs that are too slow to train."""

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_nanguard.finite.detectors import Collapse, Detectors, Signals, Spike, Stall


def feed(steps, change=lambda step: {}, detectors=None):
    """A run whose loss falls from 1 to 0.1, with the fields that `change` gives for a step."""
    detectors, found = detectors or Detectors(), []
    for step in range(1, steps + 1):
        fields = {"loss": 0.1 + 0.9 * 0.95**step, "gradient": 1.0, "update": 0.01, "lr": 0.1, **change(step)}
        gradients = {"Adam": fields.pop("gradient")}
        found += detectors.observe(Signals(step, **{"gradients": gradients, **fields}))
    return found


def at(steps, **fields):
    return lambda step: fields if step in steps else {}


def after(first, **fields):
    return at(range(first, 10**9), **fields)


def test_a_spike_is_caught_from_step_30_and_says_what_moved():
    assert feed(60, at([29], gradient=1e4)) == []
    (spike,) = feed(60, at([30], gradient=1e4))
    assert spike == Spike(30, "gradient", "Adam", 1.0, 1e4, sure=True)
    assert str(spike) == "the gradient norm jumped from a size of at most 1 to 1e+04"


def test_no_spike_hides_a_later_one():
    assert [spike.step for spike in feed(200, at([5, 100, 150], gradient=1e6))] == [100, 150]


def test_a_negative_loss_can_spike_and_is_no_level_to_collapse_from():
    (spike,) = feed(300, at([100], loss=-1e7))
    assert (spike.quantity, spike.value, spike.sure) == ("loss", -1e7, True)


def test_a_level_that_stays_is_not_sure():
    assert {spike.sure for spike in feed(400, after(100, gradient=1e4, loss=1e4))} == {False}


def test_a_first_hard_batch_after_thousands_of_easy_ones_is_not_sure():
    (spike,) = feed(5000, lambda step: {"gradient": 30.0 if step == 4500 else 1e-7})
    assert not spike.sure


def test_the_envelope_follows_a_gradient_that_has_shrunk():
    found = feed(3100, lambda step: {"gradient": 50.0 if step < 100 or step in (900, 3050) else 1.0})
    assert [spike.step for spike in found] == [3050]


def test_asking_before_the_update_changes_nothing():
    detectors = Detectors()
    feed(50, detectors=detectors)
    before = detectors.state_dict()
    assert detectors.spikes.suspect(Signals(51, gradients={"Adam": 1e4})).sure
    assert detectors.spikes.suspect(Signals(51, gradients={"Adam": 14.0, "a new optimizer": 1e9})) is None
    assert detectors.state_dict() == before


def test_a_frozen_variance_may_jump_when_it_thaws_but_not_later():
    def change(step):
        return {"variances": {"norm.running_var": 1.0 if step < 100 else 1e9 if step == 200 else 1e4 + step % 7}}

    assert feed(300, change) == [Spike(200, "variance", "norm.running_var", 1e4 + 6, 1e9, sure=True)]


def ruin(step):
    return {"update": 0.1, "lr": 5.0} if 195 <= step < 200 else {"loss": 0.9} if step >= 200 else {}


def test_a_rise_after_large_updates_is_one_collapse():
    detectors = Detectors()
    (collapse,) = feed(600, ruin, detectors)
    assert isinstance(collapse, Collapse)
    assert (collapse.calm_step, collapse.since, collapse.step, collapse.lr) == (180, 200, 230, 5.0)
    assert str(collapse).startswith("the loss rose from 0.1 to 0.9 at step 200")
    assert detectors.collapses.safe_lr(5.0) == 0.05
    assert detectors.collapses.safe_lr(0.04) == 0.02


def test_a_loss_that_falls_through_0_collapses_alike():
    (collapse,) = feed(600, lambda step: {**ruin(step), "loss": ruin(step).get("loss", 0.1 + 0.9 * 0.95**step) - 1})
    assert collapse.since == 200


def test_large_updates_that_only_follow_a_rise_make_no_collapse():
    assert feed(600, after(200, loss=0.9, update=0.1)) == []


def test_a_rise_that_comes_back_is_no_collapse_but_is_not_calm_while_it_lasts():
    assert feed(600, lambda step: ruin(step) if step < 220 else {}) == []
    for steps, calm in ((190, True), (215, False)):
        feed(steps, ruin, detectors := Detectors())
        assert detectors.calm == calm


def test_competing_networks_do_not_collapse():
    assert feed(600, lambda step: {**ruin(step), "gradients": {"generator": 1.0, "critic": 1.0}}) == []


def test_optimizers_that_share_a_loss_collapse():
    both = {"gradients": {"encoder": 1.0, "head": 1.0}, "sharing": ("head",)}
    assert [type(one) for one in feed(600, lambda step: {**ruin(step), **both})] == [Collapse]


def test_dead_layers_are_a_stall_though_a_unit_fires_now_and_then_and_the_loss_has_halved():
    dead = {"tensors": 10, "zero_tensors": 9, "empty_target": False}
    (stall,) = feed(400, lambda step: dead if step >= 100 and step % 25 else {})
    assert stall.reason == "dead_layers" and stall.step < 150


def test_a_run_that_never_learned_gets_half_its_rate_and_not_that_of_its_first_steps():
    feed(100, lambda step: {"loss": 1.0, "lr": 1e-6 * step}, detectors := Detectors())
    assert detectors.collapses.safe_lr(1.0) == 0.5


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"gradient": 0.0, "loss": 1.0}, "every gradient has been exactly 0"),
        ({"gradient": 1e-12, "loss": 1.0}, "the gradient norm, once 1, has been as small as 1e-12"),
        ({"tensors": 40, "zero_tensors": 39, "loss": 1.0}, "only 1 of 40 trained tensors"),
        ({"lr": 0.0, "update": 0.0}, "the learning rate has been 0"),
        ({"update": 0.0}, "the optimizer has not changed the weights"),
        ({"overflow": True, "loss_scale": 1e-6}, "every update has overflowed"),
    ],
)
def test_each_stall_is_given_once_with_its_reason(fields, words):
    found = feed(700, at([*range(100, 300), *range(500, 700)], empty_target=False, **fields))
    stalls = [one for one in found if isinstance(one, Stall)]
    assert [(stall.since, stall.step) for stall in stalls] == [(100, 134), (500, 534)]
    assert str(stalls[0]).startswith(f"since step 100 {words}")


def test_no_gradient_counts_as_far_as_the_target_is_known_to_hold_something():
    for empty, steps in ((True, []), (None, [pytest.approx(1000, abs=1)]), (False, [35])):
        found = feed(2000, after(1, gradient=0.0, loss=1.0, empty_target=empty), detectors := Detectors())
        assert [stall.step for stall in found] == steps
        assert detectors.stalls.needs_target == (empty is True)


def schedule(rate, **fields):
    return lambda step: {"lr": rate(step), "update": rate(step) / 10, "scheduled": True, **fields}


LONG_RUNS = {
    "a polynomial decay to 0": schedule(lambda step: 0.01 * (1 - step // 250 / 39) ** 0.9 if step < 10000 else 0.0),
    "a cosine to 0": schedule(lambda step: 0.05 * (1 + math.cos(math.pi * min(step / 9800, 1)))),
    "a first epoch at 0": schedule(lambda step: 0.02 * min((step - 1) // 3000, 2), epoch_length=3000),
    "restarts": schedule(lambda step: 0.05 * (1 + math.cos(math.pi * (step % 2500) / 2500))),
    "updates that are lost in rounding": after(5000, lr=1e-9, update=0.0),
    "convergence": after(500, gradient=0.0, loss=0.0, update=0.0, empty_target=False),
    "convergence to a loss above 0": after(500, gradient=1e-9, update=0.0, empty_target=False),
    "convergence with an unknown loss": lambda step: {"loss": None, "gradient": float(step < 500)},
    "calibration": lambda step: {"overflow": step < 45 or step % 2000 == 0, "loss_scale": 2.0 ** max(60 - step, 15)},
    "accumulation": lambda step: {} if step % 64 == 0 else {"gradients": {}, "update": None},
}


@pytest.mark.parametrize("name", LONG_RUNS)
def test_a_long_healthy_run_is_left_alone(name):
    assert feed(10000, LONG_RUNS[name]) == []


def test_a_schedule_that_ends_far_too_early_is_a_stall():
    (stall,) = feed(1000, schedule(lambda step: 0.1 * max(1 - step / 100, 0)))
    assert (stall.reason, stall.since, stall.step) == ("zero_lr", 100, 134)


def test_the_state_does_not_grow():
    sizes, draw = [], random.Random(0).random
    for steps in (500, 20000):
        feed(steps, lambda step: {"loss": draw(), "gradient": draw()}, detectors := Detectors())
        sizes.append(len(json.dumps(detectors.state_dict())))
    assert sizes[1] < 1.1 * sizes[0] < 10000


SIZES = st.floats(min_value=0, width=32) | st.just(math.nan)


@given(st.lists(st.tuples(st.none() | st.floats(width=32), SIZES, st.none() | SIZES, st.integers(1, 45)), max_size=12))
def test_any_numbers_leave_a_state_that_json_can_hold(stretches):
    steps = [
        {"loss": loss, "gradient": size, "update": update, "variances": {"norm": size}}
        for loss, size, update, length in stretches
        for _ in range(length)
    ]
    found = feed(len(steps), lambda step: steps[step - 1], detectors := Detectors())
    assert all("nan" not in str(one) for one in found)
    assert json.loads(json.dumps(detectors.state_dict(), allow_nan=False)) == detectors.state_dict()


@pytest.mark.parametrize(("lr", "count"), [(5.0, 1), (0.2, 0)])
def test_a_small_rise_is_a_collapse_only_at_a_far_higher_rate(lr, count):
    found = feed(400, lambda step: {"lr": lr, "update": 0.1, "loss": 0.1 if step < 210 else 0.2} if step > 200 else {})
    assert [type(one) for one in found] == [Collapse] * count
