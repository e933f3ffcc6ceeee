"""Loops of many shapes: a healthy one stays as it is, and a skipped batch might never have been there."""

import gc
import io
import sys
import threading
import types
from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam

from monai_nanguard import StepGuard, TrainingStopped, guard_training
from tests.loops.test_unedited import loader, mse, named, train
from tests.support import (
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    state_of,
    warnings_in,
    without,
)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Plain:
    def __init__(self):
        self.net = make_net()
        self.optimizer = Adam(self.net.parameters(), 0.01)
        self.others = []

    def step(self, x, y):
        update(self.optimizer, mse(self.net(x), y))


class PseudoLabels(Plain):
    def step(self, x, y):
        with torch.no_grad():
            guess = self.net(x + 1)
        super().step(x, y + guess)


class LabelsFromEvalMode(Plain):
    def step(self, x, y):
        with torch.no_grad():
            guess = self.net.eval()(x + 1)
        self.net.train()
        super().step(x, y + guess)


class AccuracyAfterTheUpdate(Plain):
    def step(self, x, y):
        super().step(x, y)
        with torch.no_grad():
            self.net(x)


class AccuracyInEvalMode(Plain):
    def step(self, x, y):
        super().step(x, y)
        with torch.inference_mode():
            self.net.eval()(x)
        self.net.train()


class FrozenStatistics(Plain):
    def step(self, x, y):
        self.net.eval()
        super().step(x, y)


class AdversarialInput(Plain):
    def step(self, x, y):
        noisy = x.clone().requires_grad_()
        mse(self.net(noisy), y).backward()
        super().step(x + 0.1 * noisy.grad.sign(), y)


class Closure(Plain):
    def __init__(self):
        super().__init__()
        self.optimizer = LBFGS(self.net.parameters(), 0.1, max_iter=3)

    def step(self, x, y):
        def closure():
            self.optimizer.zero_grad()
            (loss := mse(self.net(x), y)).backward()
            return loss

        self.optimizer.step(closure)


class SavesInMidStep(Plain):
    def step(self, x, y):
        self.optimizer.zero_grad()
        mse(self.net(x), y).backward()
        torch.save([self.net, self.optimizer, self.optimizer.state_dict()], file := io.BytesIO())
        assert b"nanguard" not in file.getvalue()
        self.optimizer.step()


class MeanTeacher(Plain):
    def __init__(self):
        super().__init__()
        self.others = [deepcopy(self.net).requires_grad_(False)]

    def step(self, x, y):
        super().step(x, y + self.others[0](x))


class GradientPenalty(Plain):
    def __init__(self):
        super().__init__()
        generator = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4))
        self.others = [generator, SGD(generator.parameters(), 0.01, 0.9)]

    def step(self, x, y):
        generator, optimizer = self.others
        mixed = (x + generator(y).detach()).requires_grad_()
        (slope,) = torch.autograd.grad(self.net(mixed).sum(), mixed, create_graph=True)
        update(self.optimizer, self.net(x).mean() + (slope.norm(dim=1) - 1).square().mean())
        update(optimizer, self.net(generator(y)).mean())


class TwoOptimizersOneLoss(GradientPenalty):
    def step(self, x, y):
        generator, optimizer = self.others
        optimizer.zero_grad()
        update(self.optimizer, mse(self.net(x + generator(y)), y))
        optimizer.step()


class SeparateCritic(GradientPenalty):
    """No pass joins the two networks before the first update."""

    def step(self, x, y):
        generator, optimizer = self.others
        update(self.optimizer, mse(self.net(x), y))
        update(optimizer, self.net(generator(y)).mean())


@pytest.mark.parametrize(("how", "bad"), [("loader", set()), ("loader", {1, 4}), ("list", {1, 4}), ("block", {1, 4})])
@pytest.mark.parametrize("shape", [Plain, *Plain.__subclasses__(), *GradientPenalty.__subclasses__()])
def test_a_loop_is_as_without_its_bad_batches(shape, how, bad, caplog):
    def run(batches, guard):
        job = shape()
        with guard if guard and how != "block" else nullcontext():
            for batch in (loader if how == "loader" else named)(batches):
                with guard.step(batch) if guard and how == "block" else nullcontext():
                    job.step(batch["image"], batch["label"])
        return state_of(job.net, job.optimizer, *job.others)

    batches = make_batches(6, bad)
    expected = run(without(batches, bad), None)
    guard = StepGuard() if how == "block" else guard_training()
    state = run(batches, guard)
    if how == "list" and shape in (AccuracyAfterTheUpdate, AdversarialInput, TwoOptimizersOneLoss, SeparateCritic):
        # Only a loader shows where these iterations begin, and what their batch is.
        assert is_finite(state) and guard.metrics["skipped"] >= 2 and not guard.alerts
        return
    assert actions(guard) == [(iteration, "skipped") for iteration in sorted(bad)]
    assert_identical(state, expected)
    assert guard.alerts == [] and {incident.cause for incident in guard.incidents} <= {"bad_input"}
    assert bad or warnings_in(caplog) == []


@pytest.mark.parametrize("source", [loader, named])
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_rollback_keeps_what_was_loaded_after_a_trial_call(source, has_optimizer):
    net, trained = make_net(), make_net(1).double()
    with guard_training() as guard:
        optimizer = Adam(net.parameters()) if has_optimizer else None
        net(torch.rand(2, 4))
        net.double().load_state_dict(trained.state_dict())
        optimizer = optimizer or Adam(net.parameters())
        batches = [(x.double(), y.double()) for x, y in make_batches(2)]
        train(source(batches), net, optimizer)
        net[0].bias.data.fill_(NAN)
        train(source(batches[:1]), net, optimizer)
    assert actions(guard) == [(3, "rolled_back")]
    assert_identical(state_of(net), state_of(trained))


def test_folds_that_reload_one_network_never_go_back_to_each_other():
    net, start = make_net(), make_net().state_dict()
    with guard_training(snapshot_every=21) as guard:
        for count in (22, 2):
            net.load_state_dict(start)
            train(loader(make_batches(count)), net, optimizer := Adam(net.parameters()))
        net[0].bias.data.fill_(NAN)
        train(loader(make_batches(1)), net, optimizer)
    assert guard.metrics["rolled_back"] == 1 and net[1].num_batches_tracked <= 2


@pytest.mark.parametrize("how", ["unedited", "block"])
def test_a_loaded_factor_applies_from_the_first_step(how):
    def run(guard, rate):
        net = make_net()
        optimizer = SGD(net.parameters(), rate)
        with guard if guard and how == "unedited" else nullcontext():
            make_net(1)(torch.rand(2, 4))
            if guard:
                guard.load_state_dict({**guard.state_dict(), "lr_factor": 0.5})
            for batch in loader(make_batches(3)):
                with guard.step(batch) if guard and how == "block" else nullcontext():
                    train([batch], net, optimizer)
        return state_of(net)

    expected = run(None, 0.25)
    assert_identical(run(guard_training() if how == "unedited" else StepGuard(), 0.5), expected)


def test_networks_that_the_collector_does_not_list_are_guarded(caplog):
    job = Plain()
    gc.freeze()
    with guard_training() as guard:
        train(loader(make_batches(3, {1, 3})), job.net, job.optimizer)
    assert guard.incident_count == 2 and job.net[1].num_batches_tracked == 1
    assert not any("Found no" in warning for warning in warnings_in(caplog))


def test_training_on_another_thread_is_said_and_can_have_its_own_guard(caplog):
    guards = []

    def work(is_guarded):
        job = Plain()
        with guard_training() if is_guarded else nullcontext() as guard:
            train(loader(make_batches(3, {2})), job.net, job.optimizer)
        guards.append(guard)

    with pytest.raises(TrainingStopped, match="thread 'trial' trained without"), guard_training() as main:
        for name, is_guarded in (("safe", True), ("trial", False), ("second", False)):
            (thread := threading.Thread(target=work, args=(is_guarded,), name=name)).start()
            thread.join()
        job = Plain()
        train(loader(make_batches(3, {3})), job.net, job.optimizer)
    (warning,) = (warning for warning in warnings_in(caplog) if "thread" in warning)
    assert "'trial', which is not guarded" in warning
    assert [actions(guard) for guard in (guards[0], main)] == [[(2, "skipped")], [(3, "skipped")]]


def test_a_script_that_detects_anomalies_survives_a_nan():
    job = Plain()
    with torch.autograd.set_detect_anomaly(True), guard_training() as guard:
        train(loader(make_batches(3, {2})), job.net, job.optimizer)
        assert torch.is_anomaly_check_nan_enabled()
    assert actions(guard) == [(2, "skipped")] and is_finite(state_of(job.net))


@pytest.mark.parametrize("has_folder", [False, True])
def test_the_advice_for_an_exception_fits_the_script(has_folder, tmp_path):
    job, guard = Plain(), guard_training(output_dir=tmp_path if has_folder else None)
    job.net.register_forward_hook(lambda _, given, output: torch.distributions.Normal(output, 1.0).mean)
    with pytest.raises(ValueError, match="nan"), guard:
        train(loader(make_batches(2, {2})), job.net, job.optimizer)
    advice = guard.incidents[0].advice
    assert (f"StepGuard(output_dir={str(tmp_path)!r})" if has_folder else "would have saved last_good.pt") in advice


def test_an_endless_loaders_names_do_not_reach_a_later_prediction(monkeypatch):
    class SingleThreadedAugmenter:
        def __next__(self):
            return {"data": torch.full((1, 4), NAN), "target": torch.ones(1, 1), "keys": np.array(["la_2"])}

    module = types.SimpleNamespace(SingleThreadedAugmenter=SingleThreadedAugmenter)
    monkeypatch.setitem(sys.modules, "batchgenerators.dataloading.single_threaded_augmenter", module)
    net = make_net().eval()
    with guard_training() as guard, torch.no_grad():
        Adam(net.parameters())
        net(next(SingleThreadedAugmenter())["data"])
        for _ in range(8):
            net(torch.full((1, 4), NAN))
    assert [alert.evidence["files"] for alert in guard.alerts] == [["la_2"], []]
    assert "nnUNetv2_plan_and_preprocess" in guard.alerts[0].advice


def test_an_experiment_reaches_the_samples_that_the_loop_stacks():
    class Standardizing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x / x.std((1, 2, 3), keepdim=True))

    net, guard = Standardizing(1, 1, 1), StepGuard()
    optimizer, samples = Adam(net.parameters()), [{"image": torch.rand(1, 9, 9) * factor} for factor in (1, 0)]
    with guard.step(samples):
        update(optimizer, net(torch.stack([sample["image"] for sample in samples])).mean())
    assert [(incident.cause, incident.samples[0].index) for incident in guard.incidents] == [("blank_input", 1)]
