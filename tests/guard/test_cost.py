"""What a GPU would feel of a healthy step, counted on any device."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from monai_nanguard import StepGuard
from tests.support import make_batches, make_step

T = torch.Tensor


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func in (
            T.item,
            T.tolist,
            T.numpy,
            T.cpu,
            T.__bool__,
            T.__float__,
            T.__int__,
            T.equal,
            torch.equal,
        )
        return func(*args, **(kwargs or {}))


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def added(counter, layers, optimizers=1, **options):
    def count(wrap):
        net = nn.Sequential(
            *(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(layers)), nn.Linear(4, 1)
        )
        steps = [make_step(net, torch.optim.SGD(net.parameters(), 0.01)) for _ in range(optimizers)]
        step, (batch,) = wrap(lambda batch: [inner(batch) for inner in steps]), make_batches(1)
        step(batch)
        with counter() as mode:
            step(batch)
        return mode.count

    return count(StepGuard(**options)) - count(lambda step: step)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e-3, "repair_gradients": True}])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_one_read_per_optimizer_step_and_one_more(optimizers, options):
    assert added(Reads, 3, optimizers, **options) == optimizers + 1


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e-3}])
def test_the_operations_do_not_grow_with_the_parameter_tensors(options):
    assert 0 < added(Operations, 2, **options) == added(Operations, 100, **options) < 40
