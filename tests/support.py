"""Small models, batches and comparisons that many tests share."""

from copy import deepcopy

import torch
from ignite.engine import Engine
from torch import nn

NAN, INF = float("nan"), float("inf")


def make_net(seed=0, dropout=0.0, device="cpu"):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 1)).to(device)


def make_batches(count, bad=(), device="cpu", size=6):
    """Regression batches. Those at the iterations in `bad`, counted from 1, hold one NaN."""
    generator = torch.Generator().manual_seed(1)
    batches = []
    for iteration in range(1, count + 1):
        x = torch.randn(size, 4, generator=generator)
        y = x.sum(1, keepdim=True)
        if iteration in bad:
            x[1, 2] = NAN
        batches.append((x.to(device), y.to(device)))
    return batches


def without(batches, iterations):
    return [batch for iteration, batch in enumerate(batches, 1) if iteration not in iterations]


def make_step(net, optimizer, loss_function=nn.functional.mse_loss):
    def step(batch):
        net.train()
        optimizer.zero_grad()
        loss = loss_function(net(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def make_trainer(net, optimizer, loss_function=nn.functional.mse_loss):
    step = make_step(net, optimizer, loss_function)
    return Engine(lambda engine, batch: step(batch))


def nan_gradient(value):
    """Zero, with a NaN gradient."""
    return (value * 0).abs().sum().sqrt()


def state_of(*objects):
    return deepcopy([item.state_dict() for item in objects])


def tensors_of(nest):
    if isinstance(nest, torch.Tensor):
        yield nest
    elif isinstance(nest, float):
        yield torch.tensor(nest, dtype=torch.float64)
    elif isinstance(nest, dict | list | tuple):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from tensors_of(item)


def is_finite(nest):
    return all(bool((tensor.to_dense()).isfinite().all()) for tensor in tensors_of(nest))


def assert_identical(left, right):
    if isinstance(left, dict):
        assert left.keys() == right.keys()
        for key in left:
            assert_identical(left[key], right[key])
    elif isinstance(left, list | tuple):
        assert len(left) == len(right)
        for pair in zip(left, right, strict=True):
            assert_identical(*pair)
    elif isinstance(left, torch.Tensor):
        assert torch.equal(left.to_dense(), right.to_dense())
    else:
        assert left == right


def actions(guard):
    return [(incident.iteration, incident.action) for incident in guard.incidents]


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "monai_nanguard" and r.levelname == "WARNING"]
