"""What the stand-in does not model: real asserts, waits, streams, fused kernels, CUDA graphs and the compiler."""

import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.inferers import SlidingWindowInferer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Adam
from torch.utils.data import DataLoader

from monai_nanguard import GuardedInferer, NanGuard, StepGuard, guard_training
from monai_nanguard.incidents.files import read_runs
from tests.device.test_explaining import only_incident
from tests.device.test_training import LOSSES, Compilable, make_batches, make_net, train
from tests.explain.faults import Apply
from tests.support import NAN, actions, assert_identical, is_finite, nan_gradient, state_of, without

HOW = ["function", "block", "unedited"]
mse = nn.functional.mse_loss


def squares(pred, label):
    return (pred.float() - label).square().mean()


def findings(guard):
    return [(i.iteration, i.action, i.cause, [sample.name for sample in i.samples]) for i in guard.incidents]


@pytest.mark.parametrize("how", HOW)
def test_a_real_assert_leaves_an_incident_and_the_newest_snapshot(cuda, how, tmp_path):
    code = (
        "from tests.device.test_training import *\n"
        "torch.backends.cudnn.deterministic = True\n"
        f"train({how!r}, make_net('cuda'), make_batches(8, label=(6, 5.0)), LOSSES['gather'],"
        f" output_dir={str(tmp_path)!r}, snapshot_every=2)"
    )
    job = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert job.returncode == 1 and "device-side assert" in job.stderr, job.stderr
    ((incident,),) = (run.incidents for run in read_runs(tmp_path))
    assert (incident.iteration, incident.action, incident.evidence["files"]) == (6, "stopped", ["6a", "6b"])
    weights, _ = train(None, make_net(cuda), make_batches(4), LOSSES["gather"])[1]
    assert_identical(torch.load(tmp_path / "last_good.pt", cuda, weights_only=True)["networks"][0], weights)


@pytest.mark.parametrize("how", HOW)
def test_a_healthy_step_waits_for_the_device_twice(cuda, how):
    def waits(how, steps):
        net = make_net(cuda, 40)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train(how, net, make_batches(steps), squares)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert waits(how, 15) - waits(how, 5) == waits(None, 15) - waits(None, 5) + 2 * 10


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("key", ["image", "label"])
def test_monais_own_amp_with_pinned_batches(cuda, key, fused):
    def run(batches, handlers):
        net = make_net(cuda).to(memory_format=torch.channels_last)
        optimizer, loader = Adam(net.parameters(), fused=fused), DataLoader(batches, None, pin_memory=True)
        options = {"amp": True, "non_blocking": True, "train_handlers": handlers}
        trainer = SupervisedTrainer(cuda, 1, loader, net, optimizer, LOSSES["one-hot"], **options)
        trainer.run()
        return state_of(net, optimizer, trainer.scaler)

    batches, guard = make_batches(12, **{key: (8, NAN)}), NanGuard()
    assert_identical(run(batches, [guard]), run(without(batches, {8}), None))
    assert findings(guard) == [(8, "skipped", "bad_input", ["8b"])]


def overflowing(device):
    net = nn.Sequential(nn.Conv2d(1, 1, 1), Apply(lambda x: (x.abs() + 1) * 1e3 * 1e3 / 1e6))
    return net.to(device)


def test_an_overflow_under_monais_amp_is_told_from_other_faults(cuda):
    net, guard = overflowing(cuda), NanGuard()
    SupervisedTrainer(
        cuda, 1, make_batches(1), net, Adam(net.parameters()), mse, amp=True, train_handlers=[guard]
    ).run()
    evaluator_guard = NanGuard(policy="skip")  # The default would compute the case again in float32.
    SupervisedEvaluator(cuda, make_batches(1), net, amp=True, val_handlers=[evaluator_guard]).run()
    for incident in (*guard.incidents, evaluator_guard.incidents[0]):
        assert (incident.cause, incident.origin.op) == ("precision", "mul")
    assert actions(guard) == [(1, "skipped")]


@torch.no_grad()
def test_an_inferer_retries_in_float32(cuda):
    net, image, inferer = overflowing(cuda), make_batches(1, 16)[0]["image"], SlidingWindowInferer(8, sw_device=cuda)
    with torch.autocast("cuda"):
        assert not inferer(image, net).isfinite().any()
        result = GuardedInferer(inferer)(image, net)
    assert torch.equal(result, inferer(image, net))


@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_is_no_origin(cuda, backend):
    if backend != "EFFICIENT_ATTENTION" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("This GPU lacks the kernel.")

    def attend(x):
        tokens = x.flatten(2).mT[:, None, :37].half().contiguous()  # Its logsumexp is padded to 64.
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).float()

    net = nn.Sequential(nn.Conv2d(1, 64, 1), Apply(attend))
    incident = only_incident(net, cuda, lambda pred, label: pred.square().mean() + nan_gradient(pred))
    assert (incident.cause, incident.origin.op) == ("unstable_op", "SqrtBackward0")


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_network_skips_and_does_not_recompile(cuda, mode, how):
    def run(how, batches):
        """The guard swallows an error inside a bad step, so the graphs are counted."""
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        net = Compilable(*make_net(cuda))
        net.compile(mode=mode, dynamic=False)
        return *train(how, net, batches, squares), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    batches = make_batches(7, image=(5, NAN))
    guard, state, graphs = run(how, batches)
    _, unguarded, unguarded_graphs = run(None, without(batches, {5}))
    assert_identical(state, unguarded)
    assert graphs == unguarded_graphs == 1
    assert findings(guard) == [(5, "skipped", "bad_input", ["5b"])]


@pytest.mark.parametrize("how", HOW)
def test_a_graphed_network_skips(cuda, how):
    def run(how, batches):
        net = torch.cuda.make_graphed_callables(make_net(cuda), (batches[0]["image"].to(cuda),))
        return train(how, net, batches, squares)

    batches = make_batches(6, image=(4, NAN))
    guard, state = run(how, batches)
    assert_identical(state, run(None, without(batches, {4}))[1])
    assert findings(guard) == [(4, "skipped", "bad_input", ["4b"])]


def test_a_whole_step_in_a_cuda_graph_is_rolled_back(cuda):
    def run(guard, batches):
        net = make_net(cuda)
        optimizer, graph = Adam(net.parameters(), capturable=True), torch.cuda.CUDAGraph()
        image, label = (batches[0][key].to(cuda) for key in ("image", "label"))

        def work():
            optimizer.zero_grad()
            loss = squares(net(image), label)
            loss.backward()
            optimizer.step()
            return loss.detach()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
        with torch.cuda.graph(graph):
            loss = work()

        def step(batch):
            image.copy_(batch["image"])
            label.copy_(batch["label"])
            graph.replay()
            return loss.item()

        guard = guard and guard(network=net, optimizer=optimizer, snapshot_every=1, lr_backoff=1)
        for batch in batches:
            (guard(step) if guard else step)(batch)
        return guard, state_of(net, optimizer)

    batches = make_batches(6, image=(4, NAN))
    guard, state = run(StepGuard, batches)
    assert findings(guard) == [(4, "rolled_back", "bad_input", ["4b"])]
    assert_identical(state, run(None, without(batches, {4}))[1])


@pytest.mark.parametrize("how", HOW)
def test_training_on_a_stream_of_its_own(cuda, how):
    batches, net = make_batches(6, label=(4, NAN)), make_net(cuda)
    net.append(Apply(lambda x: torch.cuda._sleep(20_000_000) or x))  # The host runs far ahead.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        guard, state = train(how, net, batches, LOSSES["one-hot"], snapshot_every=2)
    torch.cuda.synchronize()
    assert_identical(state, train(None, make_net(cuda), without(batches, {4}), LOSSES["one-hot"])[1])
    assert findings(guard) == [(4, "skipped", "bad_input", ["4b"])]


def test_a_rollback_keeps_cudnns_flat_weights(cuda):
    torch.manual_seed(0)
    net = nn.LSTM(8, 8, 2, dropout=0.5).to(cuda)
    optimizer, guard = Adam(net.parameters()), StepGuard(snapshot_every=1)

    @guard
    def step(batch):
        optimizer.zero_grad()
        net(batch["image"][:, 0].to(cuda))[0].square().mean().backward()
        optimizer.step()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        for number, batch in enumerate(make_batches(5), 1):
            if number == 3:
                net.bias_hh_l1.data.fill_(NAN)
            step(batch)
    assert actions(guard) == [(3, "rolled_back")] and is_finite(state_of(net, optimizer))


@pytest.mark.parametrize("is_unedited", [False, True])
def test_lack_of_memory_passes_through_and_the_run_goes_on(cuda, is_unedited):
    net = make_net(cuda)
    hungry = []
    net.append(Apply(lambda x: x + torch.empty(2**50, device=cuda)[0] if hungry else x))
    optimizer, guard, refused = Adam(net.parameters()), guard_training() if is_unedited else StepGuard(), []
    with guard if is_unedited else nullcontext():
        for number, batch in enumerate(DataLoader(make_batches(4), None), 1):
            hungry[:] = [True] * (number == 2)
            try:
                with nullcontext() if is_unedited else guard.step(batch):
                    optimizer.zero_grad()
                    squares(net(batch["image"].to(cuda)), batch["label"].to(cuda)).backward()
                    optimizer.step()
            except torch.OutOfMemoryError:
                refused.append(number)
    assert (refused, guard.incident_count, optimizer.state[net[0].bias]["step"]) == ([2], 0, 3)
