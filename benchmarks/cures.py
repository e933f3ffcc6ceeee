"""The time of a step with a cure, beside that of a healthy guarded step of the same network."""

import torch
from torch import nn

from benchmarks import trainers
from benchmarks.machine import DEVICE, ON_GPU, wait_for_device
from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from benchmarks.timing import in_turn, milliseconds, ratio
from monai_nanguard import StepGuard

TARGET = 1.3


class Gate(nn.Module):
    """Nearly the identity. In float16 its product overflows if `size` is large."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        energy = ((x.abs() + 1) * self.size) * self.size
        return x * (energy / (energy + 1))


class Float32OnCpu(nn.Sequential):
    """Most CPUs emulate a float16 convolution so slowly that it would hide the cost of any cure."""

    def forward(self, image):
        if ON_GPU or not torch.is_autocast_enabled("cpu"):
            return super().forward(image)
        with torch.autocast("cpu", enabled=False):
            return super().forward(image).half()


def overflow_in_module(is_broken):
    return {"gate": 300 if is_broken else 3, "is_half": True}


def overflow_in_loss(is_broken):
    gate = Gate(300 if is_broken else 3)
    return {"term": lambda pred: gate.forward(pred).square().mean(), "is_half": True}


def root_at_zero(is_broken):
    return {"term": lambda pred: (pred.square() * (pred > 0) + (0 if is_broken else 1e-8)).sqrt().mean()}


FAULTS = {
    "A module after the UNet overflows float16": overflow_in_module,
    "The loss overflows float16": overflow_in_loss,
    "The loss takes a root of 0": root_at_zero,
}


def guarded_step(workload, gate=None, term=lambda pred: 0, is_half=False):
    torch.manual_seed(0)
    network = nn.Sequential(Float32OnCpu(workload.network()), Gate(gate) if gate else nn.Identity()).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    guard = StepGuard(network=network, optimizer=optimizer)

    @guard
    def step(batch):
        optimizer.zero_grad()
        image, label = trainers.on_device(batch)
        with torch.autocast(DEVICE.type, torch.float16, enabled=is_half):
            pred = network(image)
            loss = workload.loss(pred.float(), label) + 1e-3 * term(pred)
        loss.backward()
        optimizer.step()
        wait_for_device()
        return loss.detach()

    return guard, lambda: step(workload.batch)


def compare(workload, fault, rounds):
    (guard, cured), (other, healthy) = (guarded_step(workload, **fault(is_broken)) for is_broken in (True, False))
    for _ in range(11):
        cured()
    healthy()
    lost = guard.incident_count
    times = in_turn({"cured": cured, "healthy": healthy}, rounds)
    if len(guard.fixes) != 1 or guard.incident_count > lost or other.incident_count:
        raise RuntimeError(f"The timed steps are meant to be good ones: {[*guard.incidents, *other.incidents][-1]}")
    cost = ratio(times["cured"], times["healthy"])
    return milliseconds(times["healthy"]), cost, f"at most {TARGET}×: {verdict(cost.median <= TARGET)}"


def run(quick):
    workload = trainers.unet(quick)
    with quietly():
        rows = [(name, *compare(workload, fault, 2 if quick else 15)) for name, fault in FAULTS.items()]
    yield table(f"A cured step: {workload.name}", ("Fault", "Healthy step, ms", "Cured step", "Target"), rows)
