"""Options, discovery and set-ups that are refused."""

import functools
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine
from torch import nn
from torch.optim import SGD

from monai_nanguard import NanGuard, NanGuardError, StepGuard
from monai_nanguard.state.discovery import discover
from tests.support import NAN, is_finite, make_batches, make_net, make_step, state_of, warnings_in

NET, OTHER_NET = make_net(), make_net()
OPTIMIZER, OTHER_OPTIMIZER = SGD(NET.parameters(), 0.1), SGD(OTHER_NET.parameters(), 0.1)
CONTEXT = {"net": NET, "optimizer": OPTIMIZER, "other": OTHER_OPTIMIZER}
CONFIG = SimpleNamespace(net=NET, optimizer=OPTIMIZER, other=OTHER_OPTIMIZER)


def from_globals(batch):
    NET(batch)
    OPTIMIZER.step()


class Experiment:
    def __init__(self):
        self.net, self.optimizer, self.other = NET, OPTIMIZER, OTHER_OPTIMIZER

    def __call__(self, batch):
        self.net(batch)
        self.update()

    def update(self):
        self.optimizer.step()


@pytest.mark.parametrize(
    "function",
    [
        from_globals,
        lambda batch: from_globals(batch),
        torch.enable_grad()(from_globals),
        make_step(NET, OPTIMIZER),
        functools.partial(lambda net, batch, optimizer: None, NET, optimizer=OPTIMIZER),
        lambda batch, net=NET, optimizers=(OPTIMIZER,): None,
        lambda batch: (CONTEXT["net"], CONTEXT["optimizer"]),
        lambda batch: (CONFIG.net, CONFIG.optimizer),
        Experiment(),
        Experiment().__call__,
    ],
)
def test_discovery_finds_what_the_step_uses_and_nothing_else(function):
    found = discover(function)
    assert (found.networks, found.optimizers) == ([NET], [OPTIMIZER])


def test_one_line_says_what_is_guarded(caplog):
    net, teacher = make_net(), nn.Linear(4, 1)
    inner = make_step(net, SGD(net.parameters(), 0.1))
    step = StepGuard()(lambda batch: inner((batch[0], teacher(batch[0]).detach())))
    for batch in make_batches(3):
        step(batch)
    assert caplog.messages == ["Guarding Sequential (65 parameters), Linear (frozen), SGD, with policy 'rollback'."]


def test_with_nothing_found_it_warns_and_checks_outputs(caplog):
    assert StepGuard()(lambda value: value)(NAN) is None
    assert "only outputs are checked" in warnings_in(caplog)[0]


def test_an_optimizer_inside_a_wrapper_is_guarded():
    class Lookahead:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def zero_grad(self):
            self.optimizer.zero_grad()

        def step(self):
            self.optimizer.step()

    net = make_net()
    StepGuard()(make_step(net, Lookahead(SGD(net.parameters(), 0.1))))(make_batches(1, {1})[0])
    assert is_finite(state_of(net))


def test_it_warns_if_the_optimizer_steps_outside(caplog):
    step = StepGuard(network=NET, optimizer=OPTIMIZER)(lambda: None)
    for _ in range(600):
        step()
    (warning,) = warnings_in(caplog)
    assert "Move optimizer.step() into it" in warning


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"policy": "retry"}, ValueError, "'stop', 'skip', 'rollback'.*'retry'"),
        ({"max_consecutive": 0}, ValueError, "max_consecutive.*at least 1"),
        ({"max_rollbacks": -1}, ValueError, "max_rollbacks"),
        ({"snapshot_every": 2.5}, ValueError, "snapshot_every"),
        ({"lr_backoff": 2}, ValueError, "lr_backoff"),
        ({"max_grad_norm": NAN}, ValueError, "max_grad_norm"),
        ({"save_batch": True}, ValueError, "needs an output_dir"),
        ({"explain": "no"}, TypeError, "explain"),
        ({"network": "@network"}, TypeError, "torch.nn.Module.*str"),
        ({"optimizer": NET}, TypeError, "Optimizer.*Sequential"),
        ({"scaler": True}, TypeError, "GradScaler"),
        ({"also_restore": [object()]}, TypeError, "state_dict"),
        ({"output_transform": "loss"}, TypeError, "callable"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, error, words):
    with pytest.raises(error, match=words) as raised:
        NanGuard(**options)
    assert isinstance(raised.value, NanGuardError)


def test_the_wrong_adapter_names_the_right_one():
    with pytest.raises(TypeError, match="StepGuard for a plain loop"):
        NanGuard().attach(from_globals)


@pytest.mark.parametrize(
    ("module", "base", "name"),
    [
        ("deepspeed.runtime.engine", nn.Module, "DeepSpeed"),
        ("deepspeed.runtime.zero.stage3", object, "DeepSpeed"),
        ("apex.parallel.distributed", nn.Module, "Apex"),
        ("torch.distributed.fsdp._fully_shard._fully_shard", nn.Module, "FSDP"),
    ],
)
def test_frameworks_that_update_in_their_own_way_are_refused_by_name(module, base, name):
    """Apex and DeepSpeed need CUDA to install, so these stand-ins only come from modules of the same names."""
    wrapper, steps = type("Wrapper", (base,), {"__module__": module})(), []
    with pytest.raises(NanGuardError, match=f"{name} cannot be guarded"):
        NanGuard(network=wrapper)
    trainer = Engine(lambda engine, batch: steps.append(wrapper))
    NanGuard().attach(trainer)
    with pytest.raises(NanGuardError, match=f"{name} cannot be guarded"):
        trainer.run([1])
    assert steps == []


def test_an_attribute_is_not_taken_for_a_global_of_the_same_name(caplog):
    net, other = make_net(), nn.Linear(3, 3)
    scope = {"net": net, "other": other, "optimizer": torch.optim.SGD(net.parameters(), 0.1)}
    exec("def step(): return other\ndef train(x): net(x).sum().backward(); optimizer.step()", scope)
    StepGuard()(scope["train"])(torch.rand(3, 4))
    assert caplog.messages == ["Guarding Sequential (65 parameters), SGD, with policy 'rollback'."]
