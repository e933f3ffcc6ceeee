"""The stand-in does what docs/contributing.md says, so that a test which passes on it means something."""

import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import NAN, assert_identical


def test_training_gives_the_values_of_the_cpu(standin, device):
    def train(device):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.PReLU(), nn.ConvTranspose2d(3, 2, 3)).to(device)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        for image in torch.rand(3, 2, 1, 8, 8).to(device):
            optimizer.zero_grad()
            F.cross_entropy(net(image), image[:, 0].round().long()).backward()
            optimizer.step()
        return net.cpu().state_dict()

    torch.testing.assert_close(train(device), train("cpu"))


def test_it_is_the_accelerator_and_runs_backward_on_another_thread(standin, device):
    threads, weight = [], torch.ones(2, device=device, requires_grad=True)
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    weight.sum().backward()
    assert torch.accelerator.current_accelerator().type == device.type
    assert len(threads) == 1 and threads[0] != threading.get_ident()


def test_only_numbers_and_indices_may_stay_on_the_host(standin, device):
    values = torch.arange(3.0, device=device)
    assert (values * torch.tensor(2.0))[torch.tensor([2])].tolist() == [4]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)


def test_memory_is_counted_and_capped(standin, device):
    before = standin.used
    standin.limit = before + 6000
    first = torch.empty(1000, device=device)
    assert first.view(10, 100).t()[1:].data_ptr() == first.data_ptr() + 4 and standin.used == before + 4000
    with pytest.raises(torch.OutOfMemoryError):
        first + 1
    del first
    assert (standin.used, standin.peak) == (before, before + 4000)


def test_reads_are_counted_and_kernels_are_not(standin, device):
    values = torch.ones(100).to(device).exp().cumsum(0)
    assert standin.reads == 0
    values.cpu(), values[0].item()
    assert (standin.reads, standin.read_bytes) == (2, 404)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda nan: F.binary_cross_entropy(nan, torch.ones_like(nan)),
        lambda nan: F.one_hot(nan.long(), 2),
        lambda nan: F.nll_loss(nan.new_zeros(2, 2), nan.long()),
        lambda nan: F.embedding(nan.long(), nan.new_zeros(2, 2)),
        lambda nan: torch.multinomial(nan, 1),
    ],
    ids=["bce", "one_hot", "nll_loss", "embedding", "multinomial"],
)
def test_a_failed_check_in_a_kernel_kills_the_device(standin, device, kernel):
    healthy = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="device-side assert"):
        kernel(healthy * NAN)
    assert standin.dead
    with pytest.raises(RuntimeError, match="device-side assert"):
        healthy.cpu()


def test_a_wrong_shape_does_not(standin, device):
    with pytest.raises(RuntimeError, match="dimensions"):
        torch.ones(2, 2, device=device).gather(0, torch.zeros(2, dtype=torch.long, device=device))
    assert not standin.dead


def test_autocast_overflows_in_layers_and_not_in_sums(standin, device):
    large = torch.full((4, 4), 200.0, device=device)
    with torch.autocast(device.type, torch.float16):
        assert F.linear(large, large).isinf().all()
        assert (large.half() * 100).sum().item() == 320_000


def test_it_has_a_random_generator_of_its_own(standin, device):
    def draw():
        return F.dropout(torch.rand(20, device=device)).tolist()

    module = torch.get_device_module(device)
    on_host, on_device, first = torch.get_rng_state(), module.get_rng_state(), draw()
    assert torch.equal(torch.get_rng_state(), on_host) and draw() != first
    module.set_rng_state(on_device)
    assert draw() == first


def test_tensors_can_be_copied_and_saved(standin, device):
    state, file = nn.Linear(2, 3).to(device).state_dict(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    assert_identical([copy.deepcopy(state), torch.load(file)], [state, state])
