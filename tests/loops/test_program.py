"""What an unedited program is left with: its own sums, its checkpoint at a signal, and its other models."""

import math
import os
import signal
import threading
from contextlib import nullcontext, suppress

import pytest
import torch
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader

from monai_nanguard import StepGuard, TrainingStopped, guard_training
from tests.support import NAN, assert_identical, is_finite, make_batches, make_net, make_step, state_of


def loader(count, bad=()):
    return DataLoader(make_batches(count, bad), batch_size=None)


READS = {"item": lambda loss: loss.item(), "float": lambda loss: float(loss.detach()), "sum": lambda loss: 0 + loss}


@pytest.mark.parametrize("how", ["unedited", "block"])
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("loss_function", [mse_loss, nn.MSELoss()], ids=["function", "module"])
@pytest.mark.parametrize(("divisor", "amp"), [(None, False), (None, True), (4, False), (4, True)])
def test_after_a_skipped_update_the_loop_reads_the_last_good_loss(divisor, amp, loss_function, read, how):
    net, scaler, before, after = make_net(), torch.amp.GradScaler("cpu", 4.0, enabled=amp), [], []
    optimizer, guard = Adam(net.parameters()), guard_training() if how == "unedited" else StepGuard()
    with guard if how == "unedited" else nullcontext():
        for x, y in loader(4, {3}):
            with guard.step() if how == "block" else nullcontext():
                optimizer.zero_grad()
                loss = loss_function(net(x), y)
                scaler.scale(loss / divisor if divisor else loss).backward()
                before.append(loss.item())
                scaler.step(optimizer)
                scaler.update()
                after.append(READS[read](loss))
    assert math.isnan(before[2]) and [float(torch.as_tensor(loss).detach()) for loss in after] == [
        before[i] for i in (0, 1, 1, 3)
    ]
    assert guard.incidents[0].cause == "bad_input"


def test_each_loss_of_a_gan_reads_as_its_own_last_good_one():
    nets, seen = [make_net(0), make_net(1)], []
    optimizers = [SGD(net.parameters(), 0.01) for net in nets]
    with guard_training():
        for x, y in loader(3, {3}):
            losses = []
            for net, optimizer in zip(nets, optimizers, strict=True):
                optimizer.zero_grad()
                losses.append(mse_loss(net(x), y))
                losses[-1].backward()
                optimizer.step()
            seen.append([loss.item() for loss in losses])
    assert seen[2] == seen[1] and seen[2][0] != seen[2][1]


@pytest.mark.parametrize(("bad", "is_a_loss"), [({1}, True), (range(9), False)])
def test_a_sum_survives_a_bad_first_step_but_a_model_that_never_trained_gets_no_loss(bad, is_a_loss):
    with guard_training():
        for trial in ((), bad):
            net = make_net()
            total = sum(map(make_step(net, Adam(net.parameters())), loader(4, trial)))
    assert (total > 0) == is_a_loss and math.isnan(total) != is_a_loss


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("how", ["unedited", "decorator"])
@pytest.mark.parametrize("when", ["forward", "backward", "ruinous update", "replay"])
def test_a_checkpoint_that_a_signal_handler_saves_in_a_bad_step_is_finite(when, how, on_sigterm):
    net, saved, calls = make_net(), [], []
    optimizer = SGD(net.parameters(), 0.01)
    on_sigterm(handler := lambda *_: saved.append(state_of(net, optimizer)))

    def send(moment):
        calls.append(moment)
        if (moment, calls.count(moment)) == ((when, 3) if when != "replay" else ("forward", 4)):
            os.kill(os.getpid(), signal.SIGTERM)

    def ruin(*_):
        if when == "ruinous update" and calls.count("backward") == 3:
            net[0].bias.data.fill_(NAN)
        send("ruinous update")

    net[1].register_forward_hook(lambda *_: send("forward"))
    optimizer.register_step_post_hook(ruin)

    def step(batch):
        optimizer.zero_grad()
        loss = mse_loss(net(batch[0]), batch[1])
        loss.backward()
        send("backward")
        optimizer.step()

    batches = make_batches(3, {3} if when in ("forward", "backward") else ())
    batches[2][0].mul_(1e25 if when == "replay" else 1)
    with guard_training() if how == "unedited" else nullcontext():
        list(map(step if how == "unedited" else StepGuard()(step), DataLoader(batches, batch_size=None)))
    assert len(saved) == 1 and is_finite(saved) and signal.getsignal(signal.SIGTERM) is handler


def test_a_signal_in_a_healthy_step_changes_nothing(on_sigterm):
    def run(guard):
        net, heard = make_net(), []
        on_sigterm(lambda *_: heard.append(net[1].num_batches_tracked.item()))
        net.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        with guard:
            list(map(make_step(net, Adam(net.parameters())), loader(3)))
        return heard, state_of(net)

    assert_identical(run(guard_training()), run(nullcontext()))


def fit(how, factor):
    """With a factor of NaN, the loss is NaN from the fourth step on."""
    net, steps = make_net(), iter(range(99))
    optimizer = SGD(net.parameters(), 0.01)

    def loss_function(pred, label):
        return mse_loss(pred, label) * (factor if next(steps) >= 3 else 1)

    if how == "engine":
        create_supervised_trainer(net, optimizer, loss_function).run(loader(30))
    else:
        list(map(make_step(net, optimizer, loss_function), loader(30)))
    return state_of(net)


@pytest.mark.parametrize("how", ["loop", "engine"])
def test_a_trial_that_is_given_up_is_held_and_the_sweep_goes_on(how, tmp_path):
    with guard_training(output_dir=tmp_path, max_consecutive=2, explain=False) as guard:
        first, held, last = (fit(how, factor) for factor in (1, NAN, 1))
    assert_identical([first, held, last], [fit(how, 1), state_of(make_net()), fit(how, 1)])
    (stop,) = (incident for incident in guard.incidents if incident.action == "stopped")
    assert "The program goes on" in str(stop) and stop is guard.incidents[-1]


@pytest.mark.parametrize("how", ["loop", "engine"])
def test_the_only_model_of_a_program_raises(how):
    with pytest.raises(TrainingStopped), guard_training(max_consecutive=2, explain=False):
        fit(how, NAN)


@pytest.mark.parametrize("fault", ["data", "weights"])
def test_a_script_that_catches_every_exception_is_given_up_on_once(fault, tmp_path):
    net, raised = make_net(), []
    step = make_step(net, SGD(net.parameters(), 0.01))
    with guard_training(output_dir=tmp_path):
        for _ in range(8):
            for batch in loader(5, range(9) if fault == "data" else ()):
                if fault == "weights" and len(raised) < 3 and net[1].num_batches_tracked:
                    net[0].bias.data.fill_(NAN)
                try:
                    step(batch)
                except Exception as error:
                    raised.append(error)
        if fault == "data":
            assert all(map(math.isfinite, map(step, loader(3)))) and net[1].num_batches_tracked == 3
    assert len(raised) == 1 and [file.name for file in tmp_path.glob("*.pt")] == ["last_good.pt"]


def test_a_script_that_tries_again_with_another_rate_is_stopped_again():
    net = make_net()
    optimizer = SGD(net.parameters(), 0.01)
    with guard_training():
        for optimizer.param_groups[0]["lr"] in (0.01, 0.001):
            with pytest.raises(TrainingStopped):
                list(map(make_step(net, optimizer), loader(5, range(9))))


@pytest.mark.parametrize("bad", [(), {2}])
@pytest.mark.parametrize("is_kept", [False, True])
def test_weights_that_another_thread_has_trained_into_nan_fail_the_program(is_kept, bad):
    kept = []

    def work():
        net = make_net()
        optimizer = Adam(net.parameters())
        kept.append(is_kept and optimizer)
        list(map(make_step(net, optimizer), make_batches(3, bad)))

    failure = pytest.raises(TrainingStopped, match="Adam on the thread 'trial' trained without a guard")
    with failure if bad else nullcontext(), guard_training():
        (thread := threading.Thread(target=work, name="trial")).start()
        thread.join()


def test_an_ordinary_exception_leaves_what_was_learned_in_last_good(tmp_path):
    net = make_net()
    with suppress(OSError), guard_training(output_dir=tmp_path):
        list(map(make_step(net, Adam(net.parameters())), loader(3)))
        raise OSError("The drive is gone.")
    saved = torch.load(tmp_path / "last_good.pt")
    assert_identical([saved["iteration"], saved["networks"]], [3, [dict(net.state_dict())]])


@pytest.mark.parametrize("part", [0, 1], ids=["image", "label"])
@pytest.mark.parametrize("spoiled", range(3))
def test_the_nan_file_of_one_among_three_loaders_is_named_and_no_other(spoiled, part):
    net, sites = make_net(), []
    for site in range(3):
        batches = [(x + site, y + site) for x, y in make_batches(4)]
        batches[2][part][1] *= NAN if site == spoiled else 1
        names = [[f"site_{site}_{index}_{row}" for row in range(6)] for index in range(4)]
        sites.append([{"image": x, "label": y, "name": name} for (x, y), name in zip(batches, names, strict=True)])
    optimizer = Adam(net.parameters())
    with guard_training() as guard:
        for batches in zip(*(DataLoader(site, batch_size=None) for site in sites), strict=True):
            optimizer.zero_grad()
            sum(mse_loss(net(batch["image"]), batch["label"]) for batch in batches).backward()
            optimizer.step()
    assert [incident.files for incident in guard.incidents] == [[f"site_{spoiled}_2_1"]]


@pytest.mark.parametrize(("value", "is_bad"), [(-math.inf, True), (3e38, False)])
def test_a_prediction_outside_training_is_judged_by_the_rule_of_a_validation(value, is_bad):
    network = torch.nn.Linear(1, 4).eval()
    torch.nn.init.constant_(network.bias, value)
    with guard_training() as guard, torch.no_grad():
        network(torch.zeros(2, 1))
    assert len(guard.alerts) == is_bad
