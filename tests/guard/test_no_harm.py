"""Ordinary code that a guard could harm by guessing. tests/soak draws many more set-ups of these kinds."""

import pickle
import sys
import weakref
from contextlib import suppress
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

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
    warnings_in,
)

mse = nn.functional.mse_loss


def wrapped(error):
    try:
        raise RuntimeError("applying transform") from error
    except RuntimeError as outer:
        return outer


@pytest.mark.parametrize(
    "error",
    [
        KeyError("nan"),
        AttributeError("the loss is NaN"),
        NameError("lossx"),
        TypeError("NoneType"),
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000000 bytes"),
        wrapped(KeyError("label")),
    ],
    ids=repr,
)
def test_a_mistake_or_a_lack_of_memory_passes_through_even_on_a_nan_batch(error):
    net = make_net()
    inner = make_step(net, Adam(net.parameters()))

    @StepGuard()
    def step(batch):
        inner(batch)
        raise error

    with pytest.raises(type(error)) as raised:
        step(make_batches(1, {1})[0])
    assert raised.value is error and is_finite(state_of(net))


def test_the_lines_after_a_vetoed_update_can_read_the_gradients():
    net, guard = make_net(), StepGuard()
    inner = make_step(net, Adam(net.parameters()))
    assert guard(lambda batch: (inner(batch), net[0].weight.grad.norm()))(make_batches(1, {1})[0]) is None
    assert actions(guard) == [(1, "skipped")]


def test_a_replay_that_is_cut_off_inside_the_scaler_leaves_nothing_on_the_optimizer():
    net = make_net()
    optimizer, scaler = Adam(net.parameters(), fused=True), torch.amp.GradScaler("cpu", init_scale=64.0)
    attributes, guard = set(vars(optimizer)), StepGuard()

    @guard
    def step(x, y):
        scaler.scale((net(x) * y).sum() / y.sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    x, y = make_batches(1)[0]
    step(x, y * 0)
    assert guard.incidents[0].evidence["experiments"] == {"replay": "fails"}
    assert set(vars(optimizer)) == attributes and not optimizer.state and scaler.get_scale() == 64


def test_a_replay_does_not_advance_a_wrappers_counter():
    class Lookahead:
        def __init__(self, optimizer):
            self.optimizer, self.steps = optimizer, 0

        def zero_grad(self):
            self.optimizer.zero_grad()

        def step(self):
            self.steps += 1
            self.optimizer.step()

    net = make_net()
    optimizer = Lookahead(SGD(net.parameters(), 0.1))
    StepGuard()(make_step(net, optimizer, lambda pred, label: nan_gradient(pred)))(make_batches(1)[0])
    assert optimizer.steps == 1


@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_an_average_that_took_in_a_nan_is_put_back_and_its_finite_part_is_kept(policy):
    net, steps = make_net(), torch.zeros(())
    average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    mean_loss, inner = torch.zeros(()), make_step(net, Adam(net.parameters()))
    guard = StepGuard(network=net, policy=policy, also_restore=[average, mean_loss, steps], snapshot_every=2)

    @guard
    def step(batch):
        mean_loss.lerp_(torch.tensor(loss := inner(batch)), 0.5)
        average.update_parameters(net)
        steps.add_(1)
        return loss

    means = [(step(batch), mean_loss.item())[1] for batch in make_batches(4, {4})]
    assert is_finite(state_of(average)) and means[3] == means[1] != means[2] and steps == 4
    assert "also_restore (AveragedModel, Tensor)" in str(guard.incidents[0])


def test_state_that_the_guard_cannot_put_back_is_named():
    net, teacher, guard = make_net(), nn.Linear(1, 1).requires_grad_(False), StepGuard()
    inner = make_step(net, Adam(net.parameters()))
    guard(lambda batch: teacher.bias.add_(inner(batch)).item())(make_batches(1, {1})[0])
    assert "Not restored, and not finite: Linear: bias" in str(guard.incidents[0])


@pytest.mark.parametrize(("kind", "key"), [(Adam, "exp_avg_sq"), (Adagrad, "sum")])
@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_an_infinite_moment_is_repaired_and_its_weight_learns_again(kind, key, policy):
    net = make_net()
    optimizer, guard = kind(net.parameters(), 0.01), StepGuard(policy=policy, snapshot_every=3)
    step, batches = guard(make_step(net, optimizer)), make_batches(4)
    step(batches[0])
    optimizer.state[net[4].bias][key].fill_(INF)
    step(batches[1]), step(batches[2])
    stuck = net[4].bias.item()
    step(batches[3])
    assert actions(guard) == [(3, "repaired")] and f"{key} of 4.bias" in str(guard.incidents[0])
    assert is_finite(state_of(optimizer)) and 0 < abs(net[4].bias.item() - stuck) < 0.011


def test_a_moment_that_overflows_float16_is_noticed_in_its_own_step():
    net = nn.Linear(4, 1).half()
    optimizer, guard = Adam(net.parameters(), eps=1e-3), StepGuard(policy="stop")
    step = guard(make_step(net, optimizer, lambda pred, size: pred.float().sum() * size))
    step((torch.ones(1, 4).half(), 1.0))
    with pytest.raises(TrainingStopped, match="optimizer's state is not finite"):
        step((torch.ones(1, 4).half(), 2e4))
    assert is_finite(state_of(net, optimizer))


def test_a_negative_running_variance_is_rolled_back():
    net, guard = make_net(), StepGuard()
    step, (batch,) = guard(make_step(net, Adam(net.parameters()))), make_batches(1)
    step(batch)
    net[1].running_var[3] = -50
    assert step(batch) is None
    assert actions(guard) == [(2, "rolled_back")] and "variance is negative (1.running_var)" in str(guard.incidents[0])
    assert net.eval()(batch[0]).isfinite().all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # It may hit a generator's clean-up.
@pytest.mark.parametrize("fault", ["batch", "replayed", "weights"])
def test_ctrl_c_anywhere_in_a_bad_step_leaves_a_finite_state_and_no_patch(fault):
    def interrupted_after(calls):
        net, left = make_net(), [calls]
        optimizer = Adam(net.parameters())
        step = StepGuard()(
            make_step(net, optimizer, lambda pred, y: mse(pred, y) + (0 if y.any() else nan_gradient(pred)))
        )
        good, (x, y) = make_batches(2, {2} if fault == "batch" else ())
        step(good)
        if fault == "weights":
            optimizer.register_step_post_hook(lambda *_: net[0].bias.data.fill_(NAN))

        def interrupt(frame, event, _):
            left[0] -= event == "call" and "monai_nanguard" in frame.f_code.co_filename
            if not left[0]:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                step((x, y * (fault != "replayed")))
            finally:
                sys.setprofile(None)
        assert is_finite(state_of(net, optimizer)), calls
        assert (torch.autograd.backward, torch.optim.lr_scheduler.LRScheduler.step) == before, calls
        return not left[0]

    before, calls = (torch.autograd.backward, torch.optim.lr_scheduler.LRScheduler.step), 1
    while interrupted_after(calls):
        calls += 11 + calls // 20
    assert calls > 200


def test_a_step_that_is_defined_anew_each_time_keeps_its_snapshots_and_frees_its_batch():
    net, guard, images = make_net(), StepGuard(), []
    optimizer, states = Adam(net.parameters()), []
    for number in range(1, 81):
        states.append(state_of(net))
        x, y = make_batches(1)[0]
        images.append(weakref.ref(x))
        if number == 80:
            net[0].bias.data.fill_(NAN)
        guard(lambda x=x, y=y: make_step(net, optimizer)((x, y)))()
    assert actions(guard) == [(80, "rolled_back")] and sum(image() is not None for image in images) == 1
    assert_identical(state_of(net), states[50])


def test_a_rollback_keeps_the_type_that_the_network_has_now():
    net, (x, y) = make_net(), make_batches(1)[0]
    step = StepGuard()(make_step(net, SGD(net.parameters(), 0.01)))
    step((x, y))
    net.double()[0].bias.data.fill_(NAN)
    assert [step((x.double(), y.double())) is None for _ in range(2)] == [True, False]


@pytest.mark.parametrize("clone", [deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_used_guard_can_be_copied(clone):
    net, guard = make_net(), StepGuard()
    guard(make_step(net, Adam(net.parameters())))(make_batches(1, {1})[0])
    with guard.step():
        pass
    assert clone(guard).incidents == guard.incidents != []


def test_a_second_loss_that_is_nan_is_warned_of_once_and_costs_no_step(caplog):
    step = StepGuard(network=make_net(), optimizer=SGD([torch.ones(1)], 0.1))(lambda: {"loss": 1.0, "pos_loss": NAN})
    assert all(step() for _ in range(3))
    assert ["pos_loss" in message for message in warnings_in(caplog)].count(True) == 1
