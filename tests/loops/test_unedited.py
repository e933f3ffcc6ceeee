"""`guard_training()` and `with guard.step(batch):` on loops that have no step function."""

import gc
import io
import linecache
import pickle
import weakref
from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from ignite.engine import Engine, create_supervised_trainer
from monai.data import MetaTensor, ThreadDataLoader
from monai.optimizers import LearningRateFinder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from monai_nanguard import BadVolumeError, NanGuard, NanGuardError, StepGuard, TrainingStopped, guard_training
from tests.support import (
    INF,
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    make_step,
    state_of,
    warnings_in,
    without,
)

mse = nn.functional.mse_loss


def named(batches):
    return [
        {"image": x, "label": y, "name": [f"case_{i}_{j}" for j in range(len(x))]}
        for i, (x, y) in enumerate(batches, 1)
    ]


def loader(batches):
    return DataLoader(named(batches), batch_size=None)


def train(batches, net, optimizer, loss_function=mse):
    for batch in batches:
        optimizer.zero_grad()
        loss_function(net(batch["image"]), batch["label"]).backward()
        optimizer.step()


def line_of(incident):
    file, _, number = incident.origin.source.rpartition(":")
    return linecache.getline(file, int(number))


class Rmse(nn.Module):
    def forward(self, pred, label):
        return (pred * label).square().mean().sqrt()


def with_empty_labels(count, *empty):
    return [(x, y * (i not in empty)) for i, (x, y) in enumerate(make_batches(count), 1)]


@pytest.mark.parametrize(
    "source", [loader, named, lambda batches: ThreadDataLoader(named(batches), batch_size=None, collate_fn=dict)]
)
@pytest.mark.parametrize("bad", [{1}, {3, 4}])
def test_a_skipped_batch_might_never_have_been_there(bad, source, device):
    def run(batches, guard):
        net = make_net(device=device)
        optimizer = Adam(net.parameters(), 0.01)
        with guard:
            train(source(batches), net, optimizer)
        return state_of(net, optimizer)

    batches = make_batches(6, bad, device)
    expected = run(without(batches, bad), nullcontext())
    assert_identical(run(batches, guard := guard_training()), expected)
    assert actions(guard) == [(iteration, "skipped") for iteration in sorted(bad)]
    assert guard.metrics == {"skipped": len(bad), "rolled_back": 0, "alerts": 0, "lr_factor": 1.0}
    (sample,) = guard.incidents[0].samples
    assert (sample.index, sample.name) == (1, None if source is named else f"case_{min(bad)}_1")


@pytest.mark.parametrize("source", [loader, named])
@pytest.mark.parametrize("amp", [False, True])
def test_a_gan_whose_critic_fails_loses_the_whole_iteration(source, amp):
    def run(batches, guard):
        generator, critic = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), make_net()
        generator.load_state_dict(start)
        optimizers = [Adam(net.parameters()) for net in (generator, critic)]
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, enabled=amp)
        with guard:
            for batch in source(batches):
                fake = generator(batch["label"].expand(-1, 4))
                optimizers[1].zero_grad()
                scaler.scale((critic(batch["image"]) - critic(fake.detach())).square().mean()).backward()
                scaler.step(optimizers[1])
                optimizers[0].zero_grad()
                scaler.scale(critic(fake).square().mean()).backward()
                scaler.step(optimizers[0])
                scaler.update()
        return state_of(generator, critic, *optimizers, scaler)

    start, batches = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).state_dict(), make_batches(5, {1, 4})
    expected = run(without(batches, {1, 4}), nullcontext())
    assert_identical(run(batches, guard := guard_training()), expected)
    assert actions(guard) == [(1, "skipped"), (4, "skipped")]


def test_a_second_optimizer_that_always_fails_stops_the_run():
    nets = [make_net(0), make_net(1)]
    optimizers = [SGD(net.parameters(), 0.01) for net in nets]
    with (
        pytest.raises(TrainingStopped, match="3 steps in a row"),
        guard_training(policy="skip", max_consecutive=3) as guard,
    ):
        for batch in loader(make_batches(9)):
            for optimizer, factor in zip(optimizers, (1, NAN), strict=True):
                optimizer.zero_grad()
                (sum(net(batch["image"]).mean() for net in nets) * factor).backward()
                optimizer.step()
    assert [incident.iteration for incident in guard.incidents] == [1, 2, 3] and guard.incidents[0].update_applied


def test_the_state_is_finite_right_after_the_optimizer_and_the_gradients_can_be_read():
    net, seen = make_net(), []
    optimizer = Adam(net.parameters())
    with guard_training() as guard:
        for batch in loader(make_batches(3, {2})):
            train([batch], net, optimizer)
            seen.append((guard.last_step_ok, is_finite([state_of(net), net[0].weight.grad.norm()])))
    assert seen == [(True, True), (False, True), (True, True)]


@pytest.mark.parametrize("how", ["unedited", "block"])
def test_a_fault_in_a_loss_module_is_explained_without_running_the_loop_again(how):
    net, calls = make_net(dropout=0.5), []
    optimizer, loss_function = Adam(net.parameters()), Rmse()
    guard = guard_training() if how == "unedited" else StepGuard()
    with guard if how == "unedited" else nullcontext():
        for batch in loader(with_empty_labels(3, 2)):
            with guard.step(batch) if how == "block" else nullcontext():
                calls.append(1)
                train([batch], net, optimizer, loss_function)
    (incident,) = guard.incidents
    assert (incident.cause, incident.origin.op, incident.origin.module) == ("unstable_op", "SqrtBackward0", "Rmse")
    assert ".sqrt()" in line_of(incident) and "case_2_0" in str(incident) and len(calls) == 3


def test_half_precision_in_the_network_is_explained_behind_the_loops_own_loss():
    net, batches = make_net(), make_batches(3)
    optimizer = Adam(net.parameters())
    batches[1][0].mul_(1e5)
    with guard_training() as guard:
        for batch in loader(batches):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                pred = net(batch["image"])
            nn.MSELoss()(pred.float(), batch["label"]).backward()
            optimizer.step()
    assert [(incident.cause, incident.origin.module) for incident in guard.incidents] == [("precision", "0")]


@pytest.mark.parametrize("source", [loader, named])
def test_the_loops_own_arithmetic_is_traced_at_the_next_occurrence(source):
    def run(batches, guard):
        net = make_net()
        optimizer = Adam(net.parameters())
        with guard:
            for batch in source(batches):
                optimizer.zero_grad()
                error = net(batch["image"]) * batch["label"]
                loss = error.square().mean().sqrt()  # The origin.
                loss.backward()
                optimizer.step()
        return state_of(net, optimizer)

    batches = with_empty_labels(7, 2, 5)
    expected = run(without(batches, {2, 5}), nullcontext())
    assert_identical(run(batches, guard := guard_training()), expected)
    first, second = guard.incidents
    assert (first.cause, first.origin) == ("unknown", None) and "next occurrence" in first.advice
    assert second.cause == "unstable_op" and line_of(second).endswith("# The origin.\n")
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_a_loop_that_fetches_ahead_names_the_right_file():
    net = make_net()
    optimizer, batches = Adam(net.parameters()), iter(loader(with_empty_labels(4, 2)))
    with guard_training() as guard:
        batch = next(batches)
        for upcoming in batches:
            train([batch], net, optimizer, Rmse())
            batch = upcoming
    assert guard.incidents[0].evidence["files"][0] == "case_2_0"


def test_a_loop_that_passes_over_a_nan_loss_by_itself_keeps_its_statistics():
    net = make_net()
    optimizer = Adam(net.parameters())
    with guard_training() as guard:
        for batch in loader(make_batches(4, {2})):
            loss = mse(net(batch["image"]), batch["label"])
            if loss.isnan():
                continue
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert actions(guard) == [(2, "skipped")] and net[1].num_batches_tracked == 3 and is_finite(state_of(net))


def test_a_teacher_that_is_called_first_keeps_its_statistics():
    teacher, net = make_net(1).requires_grad_(False), make_net()
    optimizer = Adam(net.parameters())
    with guard_training() as guard:
        for batch in loader(make_batches(3, {1, 3})):
            with torch.no_grad():
                target = teacher(batch["image"])
            train([{**batch, "label": target}], net, optimizer)
    assert is_finite(state_of(teacher, net)) and (guard.incident_count, guard.alerts) == (2, [])


def test_a_network_that_is_called_in_parts_is_guarded_whole(tmp_path):
    net = make_net()
    optimizer = Adam(net.parameters())
    with pytest.raises(TrainingStopped), guard_training(policy="stop", output_dir=tmp_path):
        train(loader(make_batches(3, {3})), net.forward, optimizer)
    assert_identical(torch.load(tmp_path / "last_good.pt")["networks"], [dict(net.state_dict())])
    assert is_finite(state_of(net))


def test_folds_are_separate_runs_and_a_finished_one_is_let_go(tmp_path):
    factors, alive = [], []
    with guard_training(output_dir=tmp_path, max_rollbacks=1) as guard:
        for fold in range(3):
            net = make_net(fold)
            optimizer = Adam(net.parameters())
            train(loader(make_batches(2)), net, optimizer)
            factors.append(guard.lr_factor)
            net[0].bias.data.fill_(NAN)
            train(loader(make_batches(2)), net, optimizer)
            factors.append(guard.lr_factor)
            alive.append(weakref.ref(net))
        assert [reference() is not None for reference in alive] == [False, False, True]
    assert factors == [1.0, 0.5] * 3 and actions(guard) == [(3, "rolled_back")] * 3
    assert len({incident.evidence["run"] for incident in guard.incidents}) == 3


def test_a_bad_prediction_that_no_loader_explains_is_an_alert_in_a_program_that_trains(tmp_path):
    net = make_net()
    with guard_training(output_dir=tmp_path) as guard:
        train(loader(make_batches(2)), net, Adam(net.parameters()))
        with torch.no_grad():
            image = MetaTensor(torch.full((1, 4), NAN), meta={"filename_or_obj": "a.nii"})
            assert net.eval()(image).isnan().all()
    (alert,) = guard.alerts
    assert (alert.action, alert.cause, alert.samples[0].name) == ("warned", "bad_input", "a.nii")
    assert "score or mask is wrong" in str(alert) and guard.incident_count == 0
    assert "a.nii" in (tmp_path / "alerts.jsonl").read_text()


def test_masked_logits_are_no_alert_and_metadata_names_a_file_without_a_loader():
    net = nn.Sequential(nn.Linear(4, 4), nn.Threshold(0.0, -INF)).eval()
    with guard_training() as guard, torch.no_grad():
        assert net(torch.randn(9, 4)).isinf().any()
        with pytest.raises(BadVolumeError, match="a.nii"):
            net[:1].eval()(MetaTensor(torch.full((1, 4), NAN), meta={"filename_or_obj": "a.nii"}))
    assert [incident.evidence["files"] for incident in (*guard.incidents, *guard.alerts)] == [["a.nii"]]


def test_a_model_pickles_and_copies_as_before_in_the_middle_of_a_step():
    net, scaler = make_net(), torch.amp.GradScaler("cpu")
    optimizer = Adam(net.parameters())
    with guard_training():
        for batch in loader(make_batches(2)):
            scaler.scale(mse(net(batch["image"]), batch["label"])).backward()
            stored = pickle.dumps((net, optimizer, scaler))
            copy = deepcopy(net)
            scaler.step(optimizer)
            scaler.update()
    assert b"nanguard" not in stored and vars(copy).keys() == vars(make_net()).keys()


@pytest.mark.parametrize("how", ["unedited", "block"])
@pytest.mark.parametrize("compiled", ["network", "step"])
def test_compiled_code_keeps_its_graphs(compiled, how):
    class Broken(nn.Module):  # No Sequential: a compiled module that has no length refuses `bool`.
        def __init__(self, *layers):
            super().__init__()
            self.first, self.norm, *_, self.last = layers

        def forward(self, x):
            x = self.norm(self.first(x))
            torch._dynamo.graph_break()
            return self.last(x)

    def run(batches, guarded):
        torch.compiler.reset()
        graphs, net = [], Broken(*make_net())
        optimizer = SGD(net.parameters(), 0.1)

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph.forward

        loss_of = lambda x, y: mse(net(x), y)  # noqa: E731
        if compiled == "step":
            loss_of = torch.compile(loss_of, backend=backend)
        else:
            net = torch.compile(net, backend=backend)
        guard = guarded and (guard_training() if how == "unedited" else StepGuard())
        with guard if guarded and how == "unedited" else nullcontext():
            for batch in loader(batches):
                with guard.step(batch) if guarded and how == "block" else nullcontext():
                    optimizer.zero_grad()
                    loss_of(batch["image"], batch["label"]).backward()
                    optimizer.step()
        return graphs, state_of(net)

    batches = make_batches(5, {1, 3})
    assert_identical(run(batches, True), run(without(batches, {1, 3}), False))


def test_torchscript_and_function_transforms_work():
    with guard_training() as guard:
        net = torch.jit.script(make_net())
        optimizer = Adam(net.parameters())
        train(loader(make_batches(3, {2})), net, optimizer)
        plain, image = make_net().eval(), torch.rand(3, 4)
        traced = torch.jit.trace(plain, image)
        torch.jit.save(traced, io.BytesIO())
        assert torch.allclose(torch.vmap(plain)(image[:, None])[:, 0], traced(image))
    assert actions(guard) == [(2, "skipped")] and is_finite(state_of(net)) and "sum" not in str(traced.inlined_graph)


def test_engines_get_their_proper_guard_and_nothing_is_guarded_twice():
    nets = [make_net() for _ in range(3)]
    plain, guarded = (create_supervised_trainer(net, Adam(net.parameters()), mse) for net in nets[:2])
    engines_own, steps_own = NanGuard().attach(guarded), StepGuard()
    step = steps_own(make_step(nets[2], Adam(nets[2].parameters())))
    with guard_training() as guard:
        plain.run(make_batches(3, {2}))
        guarded.run(make_batches(3, {3}))
        for batch in DataLoader(make_batches(3, {1}), batch_size=None):
            step(batch)
    assert [actions(one) for one in (steps_own, guard, engines_own)] == [[(i, "skipped")] for i in (1, 2, 3)]
    assert is_finite(state_of(*nets)) and vars(plain).keys() == vars(Engine(lambda e, b: b)).keys()


def test_lightning_gets_its_callback():
    import lightning.pytorch as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net()

        def training_step(self, batch):
            return mse(self.net(batch["image"]), batch["label"])

        def configure_optimizers(self):
            return Adam(self.parameters())

    model, trainer = Model(), pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    with guard_training() as guard:
        trainer.fit(model, loader(make_batches(3, {2})))
    assert actions(guard) == [(2, "skipped")] and is_finite(state_of(model)) and trainer.callbacks == []


def test_tensorboard_writers_become_safe(tmp_path):
    class Doubling(SummaryWriter):
        def add_scalar(self, tag, value, step=None):
            super().add_scalar(tag, 2 * value, step)

    with guard_training(), Doubling(tmp_path) as writer:
        writer.add_histogram("weights", torch.full((3,), NAN), 0)
        for step, value in enumerate((1.0, NAN, 3.0)):
            writer.add_scalar("loss", value, step)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [event.value for event in events.Scalars("loss")] == [2.0, 6.0]
    assert events.Scalars("nanguard/non_finite/weights")[0].value == 3


def test_closing_leaves_torch_as_it_was_and_a_second_call_replaces_the_first():
    before = nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.update, Engine.run
    net = make_net()
    optimizer, first, second = Adam(net.parameters()), guard_training(), guard_training()
    train(loader(make_batches(2, {2})), net, optimizer)
    second.close()
    second.close()
    assert (first.incident_count, second.incident_count) == (0, 1)
    assert (nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.update, Engine.run) == before
    train(loader(make_batches(2, {2})), net, optimizer)
    assert not is_finite(state_of(net))


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match="no option 'polcy'.*policy"):
        guard_training(polcy="skip")


def test_what_cannot_be_guarded_is_named_and_trains_on(caplog):
    net = type("Wrapper", (nn.Linear,), {"__module__": "deepspeed.runtime.engine"})(4, 1)
    before, optimizer = net.weight.clone(), Adam(net.parameters())
    with guard_training():
        train(loader(make_batches(2)), net, optimizer)
    (warning,) = warnings_in(caplog)
    assert "nothing is guarded" in warning and "DeepSpeed cannot be guarded" in warning
    assert not torch.equal(before, net.weight)


class Refusing(nn.Sequential):
    """It checks its statistics too, so a second call with a finite input raises as well."""

    def forward(self, x):
        if (pred := super().forward(x)).isnan().any() or self[1].running_mean.isnan().any():
            raise ValueError("cls_logits is NaN or Inf.")
        return pred


def test_an_exception_ends_the_script_with_an_incident_a_checkpoint_and_advice(tmp_path):
    net = Refusing(*make_net())
    optimizer = Adam(net.parameters())
    with pytest.raises(ValueError, match="cls_logits") as raised, guard_training(output_dir=tmp_path) as guard:
        train(loader(make_batches(4, {3})), net, optimizer)
    (incident,) = guard.incidents
    assert (incident.action, incident.samples[0].name) == ("stopped", "case_3_1")
    assert "with guard.step(batch):" in incident.advice and raised.traceback[-1].name == "forward"
    saved = torch.load(tmp_path / incident.evidence["last_good_file"], weights_only=True)
    assert is_finite(saved) and saved["iteration"] == saved["networks"][0]["1.num_batches_tracked"] == 2


def test_a_script_that_catches_the_exception_goes_on_with_sound_statistics():
    net = Refusing(*make_net())
    optimizer = Adam(net.parameters())
    with guard_training() as guard:
        for batch in loader(make_batches(4, {3})):
            try:
                train([batch], net, optimizer)
            except ValueError:
                continue
    assert actions(guard) == [(3, "skipped")] and is_finite(state_of(net))


def test_a_block_survives_an_exception_that_reports_nan_and_no_other():
    net, guard, kept = Refusing(*make_net()), StepGuard(), []
    optimizer = Adam(net.parameters())
    for batch in named(make_batches(3, {2})):
        with guard.step(batch):
            train([batch], net, optimizer)
        kept.append(guard.last_step_ok)
    assert kept == [True, False, True] and guard.incidents[0].samples[0].name == "case_2_1"
    with pytest.raises(KeyError, match="imgae"), guard.step(batch):
        net(batch["imgae"])
    with pytest.raises(NanGuardError, match="cannot be nested"), guard.step(), guard.step():
        pass
    reference = weakref.ref(batch["image"])
    del batch
    gc.collect()
    assert is_finite(state_of(net)) and reference() is None


def test_a_block_rolls_back_and_stops():
    net, guard = make_net(), StepGuard(max_rollbacks=1)
    optimizer, start = Adam(net.parameters()), state_of(net)
    with pytest.raises(TrainingStopped, match="max_rollbacks=1 is used up"):
        for number, batch in enumerate(named(make_batches(4)), 1):
            if number % 2 == 0:
                net[0].bias.data.fill_(NAN)
            with guard.step(batch):
                train([batch], net, optimizer)
    assert actions(guard) == [(2, "rolled_back"), (4, "stopped")]
    assert_identical(state_of(net), start)


def test_a_search_for_the_learning_rate_may_diverge():
    def run():
        net = make_net()
        optimizer = SGD(net.parameters(), 0.01)
        finder = LearningRateFinder(net, optimizer, mse, device="cpu", verbose=False)
        finder.range_test(loader(make_batches(4)), start_lr=1e-3, end_lr=1e9, num_iter=40, diverge_th=INF)
        train(loader(make_batches(4)), net, optimizer)
        return finder.history["loss"], state_of(net, optimizer)

    with guard_training() as guard:
        losses, state = run()
    assert not is_finite(losses) and (guard.incidents, guard.alerts, guard.lr_factor) == ([], [], 1)
    assert_identical(state, run()[1])
