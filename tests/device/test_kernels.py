"""NaN that reaches a kernel that asserts by other ways than the batch's own way into the loss."""

import pytest
import torch
from monai.engines import SupervisedEvaluator
from monai.handlers import IgniteMetricHandler, MeanDice, from_engine
from monai.networks import one_hot
from monai.networks.layers import DropPath
from monai.transforms import AsDiscreted
from torch import nn
from torch.nn.functional import binary_cross_entropy
from torch.optim import Adam
from torch.utils.checkpoint import checkpoint

from monai_nanguard import NanGuard, StepGuard
from monai_nanguard.incidents.files import OutputFolder, read_runs
from tests.device.test_training import LOSSES, Compilable, make_batches, make_net, run_steps, train
from tests.explain.faults import Apply
from tests.support import NAN, assert_identical, state_of, without

HOW = ["function", "block", "unedited"]
KERNELS = {
    "function": lambda p, label: binary_cross_entropy(p, label),
    "module": nn.BCELoss(),
    "multinomial": lambda p, label: p.mean() + 0 * torch.multinomial(p.flatten(1), 1).sum(),
    "bernoulli": lambda p, label: p.mean() + 0 * torch.bernoulli(p).sum(),
}


def said(guard):
    return [(incident.iteration, incident.action, incident.cause) for incident in guard.incidents]


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_nan_that_the_network_makes_costs_one_step(counters, device, kernel, how):
    def run(how, batches):
        net = make_net(device).append(Apply(lambda x: (x[:, :1] / x[:, :1].std((2, 3), keepdim=True) * 0).sigmoid()))
        net[1] = nn.Identity()
        return train(how, net, batches, KERNELS[kernel])

    batches = make_batches(6)
    batches[3]["image"][1] = 0
    guard, state = run(how, batches)
    assert said(guard) == [(4, "skipped", "blank_input")] and not counters.dead
    assert_identical(state, run(None, without(batches, {4}))[1])


def test_a_nan_rate_does_not_reach_poisson(counters, device):
    def loss(pred, label):
        return (pred - torch.poisson(pred.detach().exp())).square().mean()

    guard, _ = train("function", make_net(device), make_batches(3, image=(2, NAN)), loss)
    assert "poisson" in guard.incidents[0].evidence["symptom"]


@pytest.mark.parametrize(("how", "bad"), [("block", 1), ("block", 3), ("unedited", 3)])
def test_a_label_that_is_made_one_hot_before_the_network_runs(counters, device, how, bad):
    def run(how, batches):
        net = make_net(device)
        optimizer = Adam(net.parameters())

        def step(batch):
            target = one_hot(batch["label"].to(device), 2)
            optimizer.zero_grad()
            (net(batch["image"].to(device)) - target).square().mean().backward()
            optimizer.step()

        return run_steps(how, step, batches), state_of(net, optimizer)

    batches = make_batches(5, label=(bad, NAN))
    guard, state = run(how, batches)
    assert said(guard) == [(bad, "skipped", "bad_input")] and not counters.dead
    assert_identical(state, run(None, without(batches, {bad}))[1])


def test_fresh_memory_that_bernoulli_fills_is_no_fault(device):
    torch.use_deterministic_algorithms(True)  # Fresh memory then holds NaN.
    try:
        net = make_net(device).insert(1, DropPath(0.5))
        guard, _ = train("function", net, make_batches(2, device=device), LOSSES["one-hot"])
    finally:
        torch.use_deterministic_algorithms(False)
    assert not guard.incidents


@pytest.mark.parametrize("is_cached_on_device", [False, True])
@pytest.mark.parametrize("where", ["postprocessing", "metric"])
def test_a_validation_leaves_out_a_nan_label_that_it_cannot_score(device, where, is_cached_on_device):
    def validate(batches, handlers):
        pair = from_engine(["pred", "label"])
        options = {"key_val_metric": {"score": IgniteMetricHandler(loss_fn=LOSSES["one-hot"], output_transform=pair)}}
        if where == "postprocessing":
            discrete = AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2)
            options = {"key_val_metric": {"score": MeanDice(output_transform=pair)}, "postprocessing": discrete}
        evaluator = SupervisedEvaluator(device, batches, make_net(device), val_handlers=handlers, **options)
        evaluator.run()
        return evaluator.state.metrics["score"]

    batches, guard = make_batches(6, device=device if is_cached_on_device else "cpu", label=(4, NAN)), NanGuard()
    rest = [{key: value[:1] for key, value in one.items()} if one is batches[3] else one for one in batches]
    assert validate(batches, [guard]) == pytest.approx(validate(rest, None))
    assert said(guard) == [(4, "excluded", "bad_input")] and guard.incidents[0].files == ["4b"]


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("loss", ["one-hot", "binary"])
def test_a_bad_batch_compiles_nothing(counters, device, loss, how):
    torch.compiler.reset()
    graphs, net = [], Compilable(*make_net(device))
    net.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    guard, _ = train(how, net, make_batches(5, image=(3, NAN)), LOSSES[loss])
    assert said(guard) == [(3, "skipped", "bad_input")] and len(graphs) == 1


@pytest.mark.parametrize("how", HOW)
def test_a_network_that_handles_its_nan_stays_compiled(device, how):
    torch.compiler.reset()

    class Filling(Compilable):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    calls, net = [], Filling(*make_net(device))
    net.compile(backend=lambda graph, _: lambda *inputs: calls.append(1) or graph.forward(*inputs))
    batches = make_batches(6)
    for batch in batches:
        batch["image"][0, 0, 0, 0] = NAN
    guard, _ = train(how, net, batches, LOSSES["one-hot"])
    # On a GPU the first step is screened, and so uncompiled, until it has shown that the NaN is harmless.
    assert not guard.incidents and len(calls) == (6 if device.type == "cpu" else 5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_inside_a_checkpoint_is_switched_off_in_a_replay(device, reentrant):
    def overflowing(x):
        with torch.autocast(device.type, torch.float16):
            return ((net[2](x).abs() + 1) * 1e3 * 1e3 / 1e6).float().square()

    net, guard = make_net(device), StepGuard()
    optimizer = Adam(net.parameters())

    @guard
    def step(batch):
        loss = checkpoint(overflowing, net[0](batch["image"].to(device)), use_reentrant=reentrant).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    step(make_batches(1)[0])
    assert said(guard) == [(1, "skipped", "precision")]


def test_updates_that_python_never_sees_get_snapshots(device):
    net, batches = make_net(device, layers=0), make_batches(9, image=(9, NAN))
    guard = StepGuard(network=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), snapshot_every=2)

    @guard
    def step(batch):
        loss = net(batch["image"].to(device)).square().mean()
        for weight, gradient in zip(net.parameters(), torch.autograd.grad(loss, net.parameters()), strict=True):
            weight.data -= 0.1 * gradient
        return loss.item()

    for batch in batches:
        (last_good,) = state_of(net)
        step(batch)
    assert said(guard) == [(9, "rolled_back", "bad_input")] and guard.lr_factor == 1
    assert_identical(net.state_dict(), last_good)


def test_a_lost_device_has_its_incident_before_the_checkpoint_is_written(standin, device, tmp_path, monkeypatch):
    save, seen = OutputFolder.save, []
    monkeypatch.setattr(OutputFolder, "save", lambda *args: seen.extend(read_runs(tmp_path)) or save(*args))
    with pytest.raises(RuntimeError, match="assert"):
        train("function", make_net(device), make_batches(4, label=(3, 5.0)), LOSSES["gather"], output_dir=tmp_path)
    ((incident,),) = (run.incidents for run in seen)
    assert incident.action == "stopped" and (tmp_path / incident.evidence["last_good_file"]).is_file()
