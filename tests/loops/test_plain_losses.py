"""A fault in code that is no module of the trained network: a plain loss function, or a frozen encoder."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from monai_nanguard import guard_training


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        return SimpleNamespace(first=self.first(x), second=self.second(x))


class Difference(torch.autograd.Function):
    @staticmethod
    def forward(context, first, second):
        return first - second

    @staticmethod
    def backward(context, gradient):
        return gradient, -gradient


def train(loss_of, network, count=40):
    """The batch's `keep` is 0 in every eighth step."""
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    batches = [{"image": torch.randn(3, 4), "keep": float(number % 8 != 7)} for number in range(count)]
    with guard_training() as guard:
        for batch in DataLoader(batches, batch_size=None):
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
    return guard


@pytest.mark.parametrize(("failing", "origin"), [(torch.sqrt, "SqrtBackward0"), (torch.log, "log")])
@pytest.mark.parametrize(
    "combine",
    [torch.sub, Difference.apply, lambda a, b: (a @ b.T).T, lambda a, b: torch.complex(a, b).real],
    ids=["difference", "custom function", "transposed", "complex"],
)
def test_each_fault_after_the_first_has_its_operator(combine, failing, origin):
    def loss_of(batch):
        heads = network(batch["image"])
        return failing(combine(heads.first, heads.second).square().mean() * batch["keep"])

    torch.manual_seed(0)
    network = TwoHeads()
    later = train(loss_of, network).incidents[1:]
    assert [(one.cause, one.origin and one.origin.op) for one in later] == [("unstable_op", origin)] * 4


def test_a_frozen_half_encoder_that_runs_before_the_step_is_named():
    def with_encoder(dtype):
        torch.manual_seed(0)
        encoder = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.LayerNorm(8)).requires_grad_(False).eval()
        encoder[1].weight *= 300
        encoder, network = encoder.to(dtype), nn.Linear(8, 8)

        def loss_of(batch):
            latents = encoder((batch["image"] * (1 if batch["keep"] else 900)).to(dtype)).float()
            return (network(latents + 0.1) - latents).square().mean()

        return train(loss_of, network, count=8).incidents

    (incident,) = with_encoder(torch.float16)
    assert (incident.cause, incident.origin.module) == ("precision", "1") and "autocast" not in incident.advice
    assert not with_encoder(torch.float32)


@pytest.mark.parametrize("steps", [[5], [3, 6, 9, 12], [45]])
def test_a_loss_far_below_the_others_is_skipped(steps):
    def with_epsilon(epsilon):
        numbers, network = iter(range(1, 99)), nn.Linear(4, 1)

        def loss_of(batch):
            spread = 1e-10 if next(numbers) in steps else 1.0
            return -(-network(batch["image"]).square().mean()).exp() / (spread + epsilon)

        return train(loss_of, network, count=50).incidents

    incidents = with_epsilon(0.0)
    assert [(one.iteration, one.cause, one.action) for one in incidents] == [(n, "spike", "skipped") for n in steps]
    assert "raise its epsilon" in incidents[0].advice and not with_epsilon(1.0)
