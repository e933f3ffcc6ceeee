"""Real float16 autocast and GradScaler, clipping and repair."""

import pytest
import torch
from monai.losses import DiceLoss
from monai.networks.nets import BasicUNet
from torch import nn
from torch.optim import SGD, AdamW

from monai_nanguard import StepGuard, TrainingStopped
from tests.support import (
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

fused_or_not = pytest.mark.parametrize("fused", [False, True])


def amp_setup(device, fused, init_scale=2.0**16, loss_function=nn.functional.mse_loss, dtype=torch.float16, kind=AdamW):
    net = make_net(dropout=0.0, device=device)
    optimizer = kind(net.parameters(), lr=0.01, fused=fused)
    scaler = torch.amp.GradScaler(device.type, init_scale=init_scale, growth_interval=5, enabled=dtype == torch.float16)

    def step(batch):
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast(device.type, dtype):
            loss = loss_function(net(batch[0]).float(), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return net, optimizer, scaler, step


@fused_or_not
def test_calibration_is_no_incident_and_changes_nothing(fused, device):
    def run(wrap):
        net, optimizer, scaler, step = amp_setup(device, fused, init_scale=2.0**22)
        step, scales, finite = wrap(step), [], []
        for batch in make_batches(40, device=device):
            assert step(batch) is not None
            scales.append(scaler.get_scale())
            finite.append(is_finite([parameter.grad for parameter in net.parameters()]))
        return state_of(net, optimizer, scaler), scales, finite

    guard = StepGuard(policy="stop")
    state, scales, finite = run(guard)
    expected_state, expected_scales, unguarded_finite = run(lambda step: step)

    assert min(scales) < 2.0**18
    assert_identical([state, scales], [expected_state, expected_scales])
    assert all(finite) and not all(unguarded_finite)
    assert guard.incident_count == 0


@fused_or_not
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bad_batch_leaves_no_trace_in_the_scaler_either(fused, dtype, device):
    def run(batches, wrap):
        net, optimizer, scaler, step = amp_setup(device, fused, init_scale=256.0, dtype=dtype)
        step = wrap(step)
        for batch in batches:
            step(batch)
        return state_of(net, optimizer, scaler)

    batches, guard = make_batches(12, {1, 4, 5}, device), StepGuard()
    assert_identical(run(batches, guard), run(without(batches, {1, 4, 5}), lambda step: step))
    assert guard.incident_count == 3


@fused_or_not
def test_the_scale_cannot_collapse(fused, device):
    def always_nan(pred, label):
        return nan_gradient(pred)

    *_, scaler, step = amp_setup(device, fused, loss_function=always_nan)
    for batch in make_batches(170, device=device):
        step(batch)
    assert scaler.get_scale() == 0

    net, _, scaler, step = amp_setup(device, fused, loss_function=always_nan)
    guard = StepGuard(policy="skip", max_consecutive=3)
    step = guard(step)
    with pytest.raises(TrainingStopped, match="lowest loss scale"):
        for batch in make_batches(170, device=device):
            step(batch)
    assert actions(guard) == [(17, "skipped"), (18, "skipped"), (19, "stopped")]
    assert guard.incidents[0].origin.op == "SqrtBackward0"
    assert scaler.get_scale() == 1
    assert is_finite(state_of(net))


def test_a_raise_between_unscale_and_update_leaves_the_scaler_usable():
    net = make_net()
    optimizer, scaler = SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=4.0)

    @StepGuard()
    def step(batch):
        optimizer.zero_grad()
        scaler.scale(nn.functional.mse_loss(net(batch[0]), batch[1])).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
        return True

    assert [step(batch) for batch in make_batches(3, {2})] == [True, None, True]


@fused_or_not
def test_clipping_applies_to_unscaled_gradients(fused, device):
    net, _, _, step = amp_setup(device, fused, init_scale=128.0, kind=SGD)
    before = nn.utils.parameters_to_vector(net.parameters())
    StepGuard(max_grad_norm=0.25)(step)(make_batches(1, device=device)[0])
    moved = nn.utils.parameters_to_vector(net.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01 * 0.25, rel=1e-3)


@pytest.mark.parametrize("most", [0.1, 1e6])
def test_clipping_matches_torch(most):
    def run(wrap, clip):
        net = make_net()
        optimizer = SGD(net.parameters(), 0.1)
        optimizer.register_step_pre_hook(lambda *_: clip(net) and None)
        step = wrap(make_step(net, optimizer))
        for batch in make_batches(5):
            step(batch)
        return net.state_dict()

    ours = run(StepGuard(max_grad_norm=most), lambda net: None)
    torch.testing.assert_close(
        ours, run(lambda step: step, lambda net: nn.utils.clip_grad_norm_(net.parameters(), most))
    )


def test_repair_zeroes_only_the_bad_elements_and_takes_the_step(device):
    net = nn.Linear(4, 1, bias=False, device=device)
    net.weight.data = torch.tensor([[0.0, 4.0, 1.0, 0.25]], device=device)
    guard = StepGuard(repair_gradients=True)
    step = guard(make_step(net, SGD(net.parameters(), 0.1), lambda pred, label: net.weight.sqrt().sum()))

    assert step(make_batches(1, device=device)[0]) == 3.5
    assert net.weight.flatten().tolist() == pytest.approx([0.0, 3.975, 0.95, 0.15])
    (incident,) = guard.incidents
    assert (incident.action, incident.update_applied, incident.cause) == ("repaired", True, "unstable_op")
    assert guard.last_step_ok


def test_repair_does_not_apply_under_a_nan_loss():
    net = nn.Linear(4, 1)
    optimizer = SGD(net.parameters(), 0.1, momentum=0.9)
    guard = StepGuard(repair_gradients=True)
    step = guard(make_step(net, optimizer))
    good, bad = make_batches(2, {2})
    step(good)
    before = state_of(net, optimizer)
    step(bad)
    assert_identical(state_of(net, optimizer), before)
    assert actions(guard) == [(2, "skipped")]


@fused_or_not
def test_an_overflow_stays_the_scalers_to_skip_even_with_repair(fused, device):
    net, _, scaler, step = amp_setup(device, fused, init_scale=2.0**30)
    before = net[0].weight.clone()
    guard = StepGuard(repair_gradients=True)
    guard(step)(make_batches(1, device=device)[0])
    assert torch.equal(net[0].weight, before)
    assert (scaler.get_scale(), guard.incident_count) == (2.0**29, 0)


def test_a_plain_amp_loop_with_infinite_gradients_under_a_finite_loss():
    def run(wrap):
        torch.manual_seed(0)
        net = BasicUNet(spatial_dims=2, out_channels=1, features=(4, 4, 4, 4, 4, 4))
        optimizer, losses = AdamW(net.parameters(), 0.02), []

        def step(image):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                pred = net(image).float()
            # A boundary term: the root of the squared gradient has no slope where the prediction is flat.
            edges = pred.mul(image > -3).diff().square().sqrt().mean()
            loss = DiceLoss(sigmoid=True)(pred, (image > 0).float()) + 0.01 * edges
            loss.backward()
            optimizer.step()
            return loss.item()

        step = wrap(step)
        for _ in range(6):
            image = torch.randn(2, 1, 32, 32)
            image[..., :2] = -5
            losses.append(step(image))
        return is_finite(state_of(net)), losses

    finite, losses = run(lambda step: step)
    assert not finite and losses[0] > 0 and losses[1] != losses[1]

    guard = StepGuard(repair_gradients=True, max_grad_norm=1.0)
    finite, losses = run(guard)
    assert finite and is_finite(losses) and None not in losses
    assert {incident.action for incident in guard.incidents} == {"repaired"}
    assert guard.incidents[0].origin.op == "SqrtBackward0"


def test_a_nan_batch_is_no_routine_overflow_even_if_the_step_returns_nothing():
    net = nn.Linear(4, 1)
    optimizer, scaler = SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=8.0)
    guard = StepGuard()

    @guard
    def step(x):
        scaler.scale(net(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    step(torch.full((2, 4), NAN))
    assert (guard.incidents[0].cause, scaler.get_scale()) == ("bad_input", 8.0)


def test_calibration_goes_on_beside_labels_that_use_nan_for_ignore():
    def loss_function(pred, label):
        return nn.functional.mse_loss(pred[1:], label[1:])

    *_, scaler, step = amp_setup(torch.device("cpu"), False, 2.0**28, loss_function)
    guard = StepGuard()
    step = guard(step)
    for x, y in make_batches(20):
        y[0] = NAN
        step((x, y))
    assert guard.incident_count == 0 and scaler.get_scale() < 2.0**20


def test_an_output_that_reports_the_overflow_does_not_hold_the_scale_up():
    net, _, _, inner = amp_setup(torch.device("cpu"), False, 2.0**18)
    guard = StepGuard()
    step = guard(lambda batch: (inner(batch), net[4].weight.grad.norm()))
    outputs = [step(batch) for batch in make_batches(10)]
    assert outputs[0] is None and outputs[-1] is not None
    assert "output_transform" in str(guard.incidents[0])


def test_a_huge_scale_in_bfloat16_is_no_huge_gradient():
    net = make_net()
    optimizer, scaler = AdamW(net.parameters(), fused=True), torch.amp.GradScaler("cpu", init_scale=2.0**80)

    @StepGuard()
    def step(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.mse_loss(net(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return True

    assert step(*make_batches(1)[0])
