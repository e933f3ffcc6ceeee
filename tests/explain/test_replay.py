"""A replay leaves no trace, and is made seldom."""

import random

import numpy as np
import pytest
import torch
from monai.engines import IterationEvents, SupervisedTrainer
from monai.transforms import Compose, RandGaussianNoise
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import AveragedModel

from monai_nanguard import NanGuard, StepGuard
from tests.support import NAN, assert_identical, make_batches, make_net, make_step, nan_gradient, state_of

mse = nn.functional.mse_loss
FAULTS = {
    "gradients": lambda pred: nan_gradient(pred),
    "loss": lambda pred: pred.mul(0).log().sum(),
    "loss alone": lambda pred: pred.detach().mul(0).log().sum(),
}


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_everything_is_the_same_with_and_without_explanations(fault, amp, repair, device):
    def run(explain):
        random.seed(0)
        np.random.seed(0)
        net = make_net(dropout=0.3, device=device)
        net.calls, net.outputs = 0, []
        optimizer, ema = Adam(net.parameters()), AveragedModel(net)
        schedule, total = CosineAnnealingLR(optimizer, 20), torch.zeros((), device=device)
        scaler = torch.amp.GradScaler(device.type, init_scale=1.0, growth_interval=100, enabled=amp)
        own, augment = torch.Generator().manual_seed(0), Compose([RandGaussianNoise(0.9)]).set_random_state(0)
        guard = StepGuard(explain=explain, repair_gradients=repair)

        @guard
        def step(batch):
            x, y = batch.pop("image"), batch["label"]
            x += random.random() + np.random.rand() + torch.rand((), generator=own).item()
            optimizer.zero_grad()
            net.calls += 1
            with torch.autocast(device.type, torch.float16, enabled=amp):
                pred = net(augment(x)).float()
            net.outputs.append(pred.sum().item())
            loss = mse(pred, y) + (0 if y.any() else FAULTS[fault](pred))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            ema.update_parameters(net)
            total.add_(1)
            return loss.item()

        batches = make_batches(8, device=device)
        losses = [step({"image": x, "label": y * (index % 3 != 1)}) for index, (x, y) in enumerate(batches)]
        draws = [random.random(), np.random.rand(), torch.rand(2, device=device), torch.rand(2, generator=own)]
        return guard, [
            state_of(net, optimizer, schedule, scaler, ema),
            total,
            net.calls,
            net.outputs,
            losses,
            draws,
            batches,
        ]

    (explained, state), (silent, expected) = run(True), run(False)
    assert_identical(state, expected)
    assert [incident.cause for incident in explained.incidents] == ["unstable_op"] * 3
    assert [incident.cause for incident in silent.incidents] == ["unknown"] * 3


def test_handlers_inside_the_step_see_no_replay():
    net, guard, seen = make_net(), NanGuard(raise_on_stop=False), []
    data = [{"image": x, "label": y} for x, y in make_batches(2)]
    trainer = SupervisedTrainer(
        "cpu", 1, data, net, Adam(net.parameters()), lambda p, y: nan_gradient(p), train_handlers=[guard]
    )
    for event in (IterationEvents.FORWARD_COMPLETED, IterationEvents.BACKWARD_COMPLETED):
        trainer.add_event_handler(event, lambda engine: seen.append(engine.state.iteration))
    trainer.run()
    assert seen == [1, 1, 2, 2]
    assert guard.incidents[0].cause == "unstable_op"


@pytest.mark.parametrize("draw", [lambda: torch.rand(()).item(), random.random, np.random.rand])
def test_a_fault_that_the_step_draws_is_drawn_again(draw):
    net = make_net()
    random.seed(0)
    np.random.seed(0)
    guard = StepGuard(policy="skip")
    step = guard(
        make_step(net, SGD(net.parameters(), 0.01), lambda p, y: mse(p, y) + (p.abs() * (draw() > 0.3)).log().mean())
    )
    for batch in make_batches(20):
        step(batch)
    assert guard.incident_count > 1
    assert {incident.cause for incident in guard.incidents} == {"unstable_op"}


def test_the_replay_ends_at_the_optimizer_that_failed():
    net, log = make_net(), []
    inner = make_step(net, SGD(net.parameters(), 0.01), lambda p, y: log.append("before") or nan_gradient(p))

    @StepGuard()
    def step(batch):
        try:
            return inner(batch)
        except Exception:
            log.append("swallowed")
        finally:
            log.append("finally")

    StepGuard()(lambda batch: (step.__wrapped__(batch), log.append("after")))(make_batches(1)[0])
    assert log == ["before", "finally", "after", "before", "finally"]


def test_a_replay_that_runs_out_of_memory_costs_only_the_explanation():
    net, calls = make_net(), []

    def loss_function(pred, label):
        calls.append(1)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("out of memory")
        return mse(pred, label) + (nan_gradient(pred) if len(calls) == 1 else 0)

    before, guard = state_of(net), StepGuard()
    step = guard(make_step(net, SGD(net.parameters(), 0.01), loss_function))
    first, second = make_batches(2)
    step(first)
    assert_identical(state_of(net), before)
    assert guard.incidents[0].cause == "unknown" and "OutOfMemoryError" in str(guard.incidents[0])
    assert step(second) is not None


def test_a_step_that_fetches_its_own_batches_is_not_replayed():
    net = make_net()
    inner = make_step(net, SGD(net.parameters(), 0.01), lambda p, y: nan_gradient(p))
    batches, guard = (batch for batch in make_batches(3)), StepGuard()
    guard(lambda: inner(next(batches)))()
    assert len(list(batches)) == 2
    assert guard.incidents[0].cause == "unknown" and "iterator" in str(guard.incidents[0])


def test_a_repeated_fault_is_replayed_seldom():
    net, calls = make_net(), []
    guard = StepGuard(policy="skip", max_consecutive=1000)
    step = guard(make_step(net, SGD(net.parameters(), 0.01), lambda p, y: calls.append(1) or nan_gradient(p)))
    for batch in make_batches(250):
        step(batch)
    assert len(calls) - 250 == 3
    assert {(incident.cause, incident.origin.op) for incident in guard.incidents} == {("unstable_op", "SqrtBackward0")}
    assert "Same symptoms as iteration 2" in guard.incidents[2].evidence["finding"]


def test_faults_that_never_agree_use_up_a_budget():
    calls, guard = [], StepGuard(policy="skip", max_consecutive=1000)
    step = guard(lambda x, op: calls.append(1) or op(x).sum())
    for op in [torch.log, torch.reciprocal] * 30:
        step(torch.tensor([0.0, 1.0]), op)
    assert len(calls) - 60 == 10
    assert guard.incidents[-1].cause == "unknown"


def test_the_evidence():
    net = make_net()
    optimizer, scaler, guard = SGD(net.parameters(), 0.01), torch.amp.GradScaler("cpu", init_scale=4.0), StepGuard()

    @guard
    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse(net(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item(), nn.utils.get_total_norm([p.grad for p in net.parameters()]).item()

    losses, norms = zip(*(step(*batch) for batch in make_batches(3)), strict=True)
    x, y = make_batches(1)[0]
    step(x * 1e5, y)
    step(x * NAN, y)

    for incident in guard.incidents:
        evidence = incident.evidence
        assert evidence["recent_losses"] == list(losses) and evidence["recent_grad_norms"] == pytest.approx(norms)
        assert (evidence["learning_rates"], evidence["loss_scale"]) == ([0.01], 4.0)
        assert evidence["environment"]["versions"]["torch"] == torch.__version__
        assert (evidence["environment"]["device"], evidence["environment"]["autocast"]) == ("cpu", "cpu float16")
        assert evidence["environment"]["tf32"]["matmul"] == torch.backends.cuda.matmul.allow_tf32
    assert guard.incidents[0].evidence["experiments"] == {"replay": "fails", "float32": "finite"}


def test_a_momentum_encoder_moves_once():
    net, key = make_net(), nn.Linear(1, 1)
    key.bias.data.fill_(8.0)
    inner = make_step(net, SGD(net.parameters(), 0.01), lambda p, y: nan_gradient(p))

    @StepGuard()
    def step(batch):
        key.bias.data = key.bias.data * 0.5
        return inner(batch)

    step(make_batches(1)[0])
    assert key.bias.item() == 4
