"""Advice that says where to look. Following it leads to the fault, and with that fixed the task is learned."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest
import torch
from torch import nn
from torch.optim import Adam, Optimizer

from monai_nanguard import NanGuardError, guard_training, replay_incident
from tests.explain.faults import Apply
from tests.explain.task import Task, advice_for, assert_learns, by_spread, cases, mse, set_to, small_net
from tests.support import make_step


def first_incident(task):
    return replace(task, epochs=1).train()[0].incidents[0]


def after(first):
    return lambda: nn.Sequential(first(), small_net())


class Ramp(nn.Module):
    """Divides by the steps that are left of a warm-up."""

    def __init__(self, rewound, fewest=0):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.rewound, self.fewest, self.counter = rewound, fewest, count(1)

    def forward(self, x):
        calls = self.calls.add_(1) if self.rewound else torch.tensor(next(self.counter))
        return x + 0 * x / (8 - calls).abs().clamp_min(self.fewest)


class Jitter(nn.Module):
    """Divides by a random whole number."""

    def __init__(self, generator, least=0):
        super().__init__()
        self.least, self.draw = least, generator.randint
        generator.seed(1)

    def forward(self, x):
        return x + 0 * x / self.draw(self.least, 7)


@pytest.mark.parametrize(
    ("words", "hidden", "rewound", "fixed"),
    [
        ("buffer", lambda: Ramp(False), lambda: Ramp(True), lambda: Ramp(True, 1)),
        ("global", lambda: Jitter(random.Random()), lambda: Jitter(random), lambda: Jitter(random, 1)),
    ],
    ids=["a counter", "a generator"],
)
def test_a_transient_fault_gets_an_origin_once_its_state_is_rewound(words, hidden, rewound, fixed):
    advice_for(Task(network=after(hidden)), "transient", words)
    incident = first_incident(Task(network=after(rewound)))
    assert (incident.cause, incident.origin.op, incident.origin.module) == ("unstable_op", "div", "0")
    assert_learns(Task(network=after(fixed)))


def test_a_fault_of_the_compiled_code_ends_without_the_compiler():
    def backend(graph, inputs):
        calls = count(1)
        return lambda *args: [out / (next(calls) != 8) for out in graph(*args)]

    task = Task(network=lambda: torch.compile(small_net(), backend=backend))
    advice_for(task, "transient", "try without torch.compile")
    assert_learns(replace(task, network=small_net))


class Normalized(Optimizer):
    def __init__(self, parameters, eps):
        super().__init__(parameters, {"lr": 0.02, "floor": eps})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= group["lr"] * weight.grad / (weight.grad.abs() + group["floor"])


def test_a_custom_optimizer_is_named_and_its_arithmetic_is_fixed():
    task = Task(
        network=lambda: small_net(Apply(lambda x: x * (torch.arange(4) > 0).view(4, 1, 1))),
        optimizer=lambda parameters: Normalized(parameters, 0.0),
    )
    advice_for(task, "unknown", "the optimizer's own arithmetic")
    assert first_incident(task).origin.op == "Normalized"
    assert_learns(replace(task, optimizer=lambda parameters: Normalized(parameters, 0.1)))


def test_a_step_that_works_on_a_copy_of_its_batch_shows_its_own_fault():
    def normalizing(copy, eps=0.0):
        def normalize(x):
            return copy(x).div_(x.std((2, 3), keepdim=True) + eps)

        return Task(network=after(lambda: Apply(normalize)), spoil=set_to("image", 0.0, 1))

    advice_for(normalizing(lambda x: x), "bad_input", "work on a copy of the batch")
    advice_for(normalizing(torch.clone), "blank_input", "add an epsilon")
    assert_learns(normalizing(torch.clone, 1e-8))


def test_work_on_the_steps_own_thread_gets_an_origin():
    def on_a_thread(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: x + 0 * (x * 0).log()).result()

    advice_for(Task(network=after(lambda: Apply(on_a_thread))), "unknown", "on the step's own thread")
    advice_for(Task(network=after(lambda: Apply(lambda x: x + 0 * (x * 0).log()))), "unstable_op", "x.clamp_min(1e-8)")
    assert_learns(Task(network=after(lambda: Apply(lambda x: x + 0 * (x * 0).clamp_min(1e-8).log()))))


def inline_loop(criterion, epochs):
    """The eighth batch of each epoch has a label of zeros."""
    torch.manual_seed(0)
    net, batches = small_net(), cases()
    optimizer = Adam(net.parameters(), 0.02)
    batches[7]["label"][1] = 0
    with guard_training(finite_faults="ignore") as guard:
        for batch in batches * epochs:
            optimizer.zero_grad()
            criterion(net(batch["image"]), batch["label"]).backward()
            optimizer.step()
    return guard.incidents, mse(net(batches[0]["image"]), batches[0]["label"]).item()


def mean_over_labelled(pred, label, eps=0.0):
    known = label > 0
    return (((pred - label).square() * known).sum((2, 3)) / (known.sum((2, 3)) + eps)).mean()


class MeanOverLabelled(nn.Module):
    def forward(self, pred, label):
        return mean_over_labelled(pred, label)


def test_arithmetic_in_a_loop_is_named_at_its_next_occurrence_or_as_a_module():
    first, second = inline_loop(mean_over_labelled, 2)[0]
    assert first.cause == "unknown" and "arithmetic in the loop" in first.advice
    (as_module,) = inline_loop(MeanOverLabelled(), 1)[0]
    for incident in (second, as_module):
        assert incident.origin.op == "div" and "add an epsilon" in incident.advice
    incidents, error = inline_loop(lambda pred, label: mean_over_labelled(pred, label, 1e-8), 8)
    assert not incidents and error < 0.03


class MeanLog(nn.Module):
    """Keeps a statistic that its output does not depend on."""

    def __init__(self, least):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))
        self.least = least

    def forward(self, x):
        self.level.lerp_(x.abs().clamp_min(self.least).log().mean(), 0.1)
        return x


def test_the_module_that_spoils_its_buffer_is_fixed():
    task = Task(network=after(lambda: MeanLog(0.0)), spoil=set_to("image", 0.0), options={"explain": False})
    advice_for(task, "corrupt_state", "the module that updates this buffer")
    assert "0.level" in first_incident(task).evidence["finding"]
    assert_learns(replace(task, network=after(lambda: MeanLog(1e-8))))


def test_a_saved_state_leads_from_an_unknown_cause_to_the_line(tmp_path):
    network = after(lambda: Apply(by_spread))
    task = Task(network=network, spoil=set_to("image", 0.0, 1), options={"explain": False})
    advice_for(task, "unknown", "Set output_dir and save_state=True")
    incident = first_incident(replace(task, options={"explain": False, "output_dir": tmp_path, "save_state": True}))
    assert "Run the saved step again with replay_incident" in incident.advice
    net = network()
    step = make_step(net, Adam(net.parameters()))
    file = tmp_path / incident.evidence["state_file"]
    with pytest.raises(NanGuardError, match="div"):
        replay_incident(file, lambda batch: step((batch["image"], batch["label"])), network=net, raise_at_origin=True)
    assert_learns(replace(task, network=after(lambda: Apply(lambda x: by_spread(x, 1e-8)))))
