import gc
import weakref
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from monai_nanguard import StepGuard, TrainingStopped
from monai_nanguard.guard import snapshots
from tests.support import (
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    make_step,
    state_of,
    warnings_in,
)

SCHEDULERS = {
    "none": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0),
    "overwriting": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1.0),
    "compounding": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.99999),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.01, total_iters=60),
}


def live_snapshots():
    gc.collect()
    return sum(type(value) is snapshots.Snapshot for value in gc.get_objects())


def ruin(net):
    net[0].weight.data[0, 0] = NAN


@pytest.mark.parametrize("snapshot_every", [3, 100])
@pytest.mark.parametrize("lr", [1.08, 1.9])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_diverging_run_goes_back_to_before_the_blow_up_and_converges(scheduler, lr, snapshot_every):
    """Gradient descent on this bowl diverges above a learning rate of 1."""

    def run(wrap):
        net = nn.Linear(1, 1, bias=False)
        net.weight.data.fill_(1.0)
        optimizer = SGD(net.parameters(), lr)
        schedule, step = SCHEDULERS[scheduler](optimizer), wrap(make_step(net, optimizer))
        losses = []
        for _ in range(500):
            losses.append(step((torch.ones(2, 1), torch.zeros(2, 1) + 0.5)))
            schedule.step()
        return losses, optimizer.param_groups[0]["lr"]

    losses, expected_lr = run(lambda step: step)
    if not is_finite(losses):
        guard = StepGuard(snapshot_every=snapshot_every)
        losses, final_lr = run(guard)
        (rollback,) = (incident for incident in guard.incidents if incident.action == "rolled_back")
        assert rollback.cause in ("divergence", "spike")
        assert losses[rollback.iteration] <= 16 * losses[0]
        assert losses[-1] < 1e-3
        assert (guard.lr_factor, final_lr) == (0.5, expected_lr)
    else:  # The warm-up solves the problem exactly before the rate gets too high.
        assert scheduler == "warm-up"


def test_ruined_weights_bring_back_the_last_snapshot_with_everything_named(device):
    net = make_net(device=device)
    optimizer = Adam(net.parameters(), 0.01)
    ema, center = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5)), torch.zeros(1, device=device)
    inner = make_step(net, optimizer)
    guard = StepGuard(snapshot_every=3, also_restore=[ema, center])

    @guard
    def step(batch):
        loss = inner(batch)
        ema.update_parameters(net)
        center.add_(loss)
        return loss

    batches, states = make_batches(8, device=device), []
    for batch in batches[:7]:
        step(batch)
        states.append([state_of(net, optimizer, ema), center.clone()])
    for _ in range(2):  # The second time shows that training did not go on inside the snapshot.
        ruin(net)
        assert step(batches[7]) is None
        assert_identical([state_of(net, optimizer, ema), center], states[5])
        step(batches[0])
    assert actions(guard) == [(8, "rolled_back"), (10, "rolled_back")]
    assert guard.incidents[0].cause == "corrupt_state"
    assert "0.weight" in str(guard.incidents[0]) and "after iteration 6" in str(guard.incidents[0])


def test_the_factor_scales_the_update_and_never_shows_in_the_optimizer():
    net = nn.Sequential(nn.Linear(1, 1, bias=False))
    net[0].weight.data.zero_()
    optimizer = SGD(net.parameters(), 1.0)
    step = StepGuard(lr_backoff=0.25)(make_step(net, optimizer, lambda pred, label: pred.sum()))
    batch = torch.ones(1, 1), None
    step(batch)
    ruin(net)
    step(batch)
    step(batch)
    assert (net[0].weight.item(), optimizer.param_groups[0]["lr"]) == (-0.25, 1.0)


def test_after_max_rollbacks_it_stops_on_the_snapshot():
    net = make_net()
    start = state_of(net)
    guard = StepGuard(max_rollbacks=2, max_consecutive=2)
    step = guard(make_step(net, SGD(net.parameters(), 0.1), lambda pred, label: pred.sum() * (NAN if broken else 1)))
    batches, broken = make_batches(9), False
    step(batches[0])
    broken = True
    with pytest.raises(TrainingStopped, match="max_rollbacks=2 is used up"):
        for batch in batches:
            step(batch)
    assert [action for _, action in actions(guard)] == ["skipped", "rolled_back"] * 2 + ["skipped", "stopped"]
    assert_identical(state_of(net), start)
    assert guard.lr_factor == 0.25


@pytest.mark.parametrize(("good_steps", "action"), [(9, "stopped"), (10, "rolled_back")])
def test_ten_healthy_snapshots_refill_the_budget(good_steps, action):
    net = make_net()
    guard = StepGuard(max_rollbacks=1, snapshot_every=1)
    step, (batch,) = guard(make_step(net, SGD(net.parameters(), 0.01))), make_batches(1)
    try:
        for _ in range(2):
            for _ in range(good_steps):
                step(batch)
            ruin(net)
            step(batch)
    except TrainingStopped:
        pass
    assert [incident.action for incident in guard.incidents] == ["rolled_back", action]


def test_a_loss_that_settles_on_a_higher_level_is_snapshotted_again():
    net = make_net()
    guard = StepGuard(snapshot_every=50)
    step = guard(
        make_step(net, SGD(net.parameters(), 1e-5), lambda pred, label: (pred - label).square().mean() + offset)
    )
    (batch,) = make_batches(1)
    for iteration in range(1, 501):
        offset = 100 * (iteration > 60)
        step(batch)
    ruin(net)
    step(batch)
    assert int(guard.incidents[0].evidence["outcome"].split("iteration ")[1].split(";")[0]) > 400


@pytest.mark.parametrize(("last_losses", "restored"), [([3, 3], 40), ([1e3, 1e6], 30)])
def test_a_snapshot_from_the_start_of_a_blow_up_is_passed_over(last_losses, restored):
    net = make_net()
    optimizer, guard = SGD(net.parameters(), 0.0), StepGuard(snapshot_every=10, finite_faults="ignore")
    step = guard(make_step(net, optimizer, lambda pred, loss: pred.sum() * 0 + loss))
    image = make_batches(1)[0][0]
    for loss in [1] * 35 + [3] * 5 + last_losses:
        step((image, loss))
    ruin(net)
    step((image, 1))
    assert f"after iteration {restored};" in str(guard.incidents[0])


def test_weights_that_have_just_leapt_are_no_snapshot():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer, guard = SGD(net.parameters(), 0.01), StepGuard(snapshot_every=5, max_consecutive=2, finite_faults="warn")
    step = guard(make_step(net, optimizer))
    for iteration, batch in enumerate(make_batches(14), 1):
        optimizer.param_groups[0]["lr"] = 1e18 if iteration == 10 else 0.01
        step(batch)
    assert actions(guard) == [(11, "skipped"), (12, "rolled_back")]


@pytest.mark.parametrize(("policy", "kept"), [("rollback", 2), ("skip", 0), ("stop", 0)])
def test_at_most_two_snapshots_and_none_of_a_frozen_network(policy, kept):
    before = live_snapshots()
    net, teacher = make_net(), make_net(1).eval()
    inner = make_step(net, SGD(net.parameters(), 0.01))
    step = StepGuard(policy=policy, snapshot_every=1)(lambda batch: inner((batch[0], teacher(batch[0]).detach())))
    for batch in make_batches(6):
        step(batch)
    assert live_snapshots() - before == kept

    if kept:
        teacher[0].weight.data.fill_(7.0)
        ruin(net)
        step(batch)
        assert is_finite(state_of(net)) and bool((teacher[0].weight == 7).all())


def test_snapshots_that_do_not_fit_turn_rollback_into_skip(monkeypatch, caplog):
    monkeypatch.setattr(snapshots, "host_memory", lambda: 4000)
    net = make_net()
    step = StepGuard()(make_step(net, Adam(net.parameters())))
    good, bad = make_batches(2, {2})
    step(good)
    assert "the policy is 'skip'" in warnings_in(caplog)[0]
    assert step(bad) is None
    ruin(net)
    with pytest.raises(TrainingStopped, match="no snapshot"):
        step(good)


@pytest.mark.parametrize("name", ["0.weight", "1.running_var"])
def test_a_poisoned_checkpoint_stops_the_run_at_once(name):
    net = make_net()
    net.state_dict()[name].fill_(NAN)
    guard = StepGuard()
    with pytest.raises(TrainingStopped, match=f"corrupt_state. Non-finite before this step: {name}"):
        guard(make_step(net, Adam(net.parameters())))(make_batches(1)[0])


def test_a_lazy_network_can_be_rolled_back():
    net = nn.Sequential(nn.LazyLinear(1))
    step = StepGuard()(make_step(net, Adam(net.parameters())))
    (batch,) = make_batches(1)
    step(batch)
    first = deepcopy(net.state_dict())
    step(batch)
    ruin(net)
    step(batch)
    assert_identical(dict(net.state_dict()), dict(first))


def test_a_guard_does_not_keep_a_network_alive():
    net = make_net()
    StepGuard()(make_step(net, Adam(net.parameters())))(make_batches(1)[0])
    alive = weakref.ref(net)
    del net
    gc.collect()
    assert alive() is None


def test_a_sparse_buffer_is_no_obstacle():
    net = make_net()
    net.register_buffer("adjacency", torch.eye(3).to_sparse())
    before, step = state_of(net), StepGuard()(make_step(net, Adam(net.parameters())))
    step(make_batches(1)[0])
    ruin(net)
    step(make_batches(1)[0])
    assert_identical(state_of(net), before)


def test_a_scheduler_that_is_named_is_rewound_exactly():
    net = make_net()
    optimizer = SGD(net.parameters(), 0.1)
    schedule = lr_scheduler.MultiStepLR(optimizer, [1, 5])
    before, step = (
        state_of(optimizer, schedule),
        StepGuard(also_restore=[optimizer, schedule])(make_step(net, optimizer)),
    )
    step(make_batches(1)[0])
    schedule.step()
    ruin(net)
    step(make_batches(1)[0])
    assert_identical(state_of(optimizer, schedule), before)
