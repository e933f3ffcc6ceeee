"""Optimizers as research code writes them, and weights that no optimizer moves."""

from collections import OrderedDict

import pytest
import torch
from monai.networks.nets import VQVAE
from torch.optim import Adam, Optimizer

from tests.device.test_training import make_batches, make_net, run_steps
from tests.support import NAN, actions, assert_identical, state_of, warnings_in, without


class Careless(Optimizer):
    """Takes every gradient for granted, and counts its steps outside `state`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "k": 0})
        self.steps = 0

    def direction(self, parameter):
        return parameter.grad.sign()

    def step(self, closure=None):
        loss = closure and closure()
        self.steps += 1
        assert self.param_groups[0]["params"][0].requires_grad
        for group in self.param_groups:
            group["k"] += 1
            for parameter in group["params"]:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                momentum.lerp_(self.direction(parameter), 0.5)
                parameter.data -= group["lr"] * momentum / (group["k"] + self.steps)
        return loss


class Filling(Careless):
    def direction(self, parameter):
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


class Wrapper(Optimizer):
    """Never runs the constructor of `Optimizer`."""

    def __init__(self, parameters):
        self.fast = Adam(parameters)
        self.param_groups, self.state = self.fast.param_groups, self.fast.state

    def step(self, closure=None):
        return self.fast.step(closure)


class WrapperWithTables(Wrapper):
    def __init__(self, parameters):
        super().__init__(parameters)
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = OrderedDict(), OrderedDict()


def train(how, net, optimizer, loss_of, batches, with_closure=False, **options):
    def step(batch):
        def closure():
            net.zero_grad()
            loss_of(batch).backward()

        optimizer.step(closure) if with_closure else (closure(), optimizer.step())

    return run_steps(how, step, batches, **options), state_of(net)


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("how", ["function", "block", "unedited"])
@pytest.mark.parametrize("kind", [Careless, Filling, Wrapper, WrapperWithTables])
def test_a_skip_leaves_no_trace(kind, how, with_closure):
    def run(how, batches):
        net = make_net("cpu")
        optimizer = kind(net.parameters())
        return train(how, net, optimizer, lambda batch: net(batch["image"]).square().mean(), batches, with_closure)

    batches = make_batches(6, image=(4, NAN))
    guard, state = run(how, batches)
    assert actions(guard) == [(4, "skipped")] and guard.incidents[0].cause == "bad_input"
    assert_identical(state, run(None, without(batches, {4}))[1])


def vq_vae():
    torch.manual_seed(0)
    net = VQVAE(2, 1, 1, (4,), 1, (4,), ((2, 4, 1, 1),), ((2, 4, 1, 1, 0),), 8, 4)

    def loss_of(batch):
        image, commitment = net(batch["image"])
        return (image - batch["image"]).abs().mean() + commitment

    return net, Adam(net.parameters()), loss_of


@pytest.mark.parametrize("at", [1, 4])
@pytest.mark.parametrize("how", ["function", "block", "unedited"])
def test_a_codebook_that_the_forward_pass_updates_is_put_back(how, at):
    batches = make_batches(6, image=(at, NAN))
    guard, state = train(how, *vq_vae(), batches, policy="skip")
    assert actions(guard) == [(at, "skipped")]
    assert_identical(state, train(None, *vq_vae(), without(batches, {at}))[1])


def test_a_codebook_that_starts_with_nan_is_named(caplog):
    net, *rest = vq_vae()
    net.quantizer.quantizer.embedding.weight[0, 0] = NAN
    train("function", net, *rest, make_batches(1), policy="skip")
    assert "quantizer.quantizer.embedding.weight holds NaN" in warnings_in(caplog)[0]
