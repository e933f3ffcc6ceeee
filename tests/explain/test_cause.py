from types import SimpleNamespace

import pytest
import torch

from monai_nanguard import StepGuard
from tests.explain.faults import FAULTS, FlakyKernel


def step_of(fault, net, optimizer):
    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", fault.autocast, enabled=fault.autocast is not None):
            loss = fault.loss(net(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def first_incident(fault, **options):
    torch.manual_seed(0)
    FlakyKernel.calls = 0
    net = fault.network()
    optimizer, guard = fault.optimizer(net.parameters()), StepGuard(network=net, finite_faults="warn", **options)
    step = guard(step_of(fault, net, optimizer))
    for iteration in range(1, fault.steps + 1):
        image = torch.randn(2, 1, 32, 32)
        batch = {"image": image, "label": (image > 0).float()}
        if iteration == 3:
            fault.spoil(SimpleNamespace(batch=batch, net=net, optimizer=optimizer))
        step(batch)
        if guard.incidents:
            return guard.incidents[0]
    raise AssertionError("The fault did not happen.")


@pytest.mark.parametrize("name", FAULTS)
def test_cause_and_origin(name):
    fault = FAULTS[name]
    incident = first_incident(fault)
    told = str(incident)

    assert incident.cause == fault.cause, told
    if fault.origin:
        origin = incident.origin
        for expected, found in zip(fault.origin, (origin.phase, origin.op, origin.module, origin.source), strict=True):
            assert found is None if expected is None else expected in found, told
    elif fault.cause != "divergence":
        assert incident.origin is None, told
    if fault.samples:
        assert tuple(sample.index for sample in incident.samples) == fault.samples, told
    assert fault.advice in incident.advice, told


def test_the_table_covers_every_cause():
    assert len(FAULTS) >= 20
    assert len({fault.cause for fault in FAULTS.values()}) == 8


def test_the_source_is_the_very_line():
    source = first_incident(FAULTS["the slope of a root in a layer"]).origin.source
    file, line = source.rsplit(":", 1)
    with open(file) as text:
        assert ".sqrt()" in text.readlines()[int(line) - 1]
