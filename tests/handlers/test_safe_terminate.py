"""`SafeTerminateOnNan` in place of ignite's handler."""

import logging

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import FastaiLRFinder, ModelCheckpoint, TerminateOnNan
from ignite.handlers.tensorboard_logger import GradsHistHandler, TensorboardLogger, WeightsHistHandler
from ignite.metrics import Loss
from monai.data import DataLoader, MetaTensor
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointSaver, LogfileHandler, from_engine
from torch import nn
from torch.optim import SGD, Adam

from monai_nanguard import NanGuard, NanGuardError, NanGuardEvents, SafeTerminateOnNan, TrainingStopped
from tests.support import (
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    make_trainer,
    nan_gradient,
    state_of,
    warnings_in,
)

mse = nn.functional.mse_loss
ROUTES = {
    "attach": lambda guard, engine: guard.attach(engine),
    "add_event_handler": lambda guard, engine: engine.add_event_handler(Events.ITERATION_COMPLETED, guard),
    "filtered": lambda guard, engine: engine.add_event_handler(Events.ITERATION_COMPLETED(every=10), guard),
    "on": lambda guard, engine: engine.on(Events.ITERATION_COMPLETED)(guard),
}


def record_events(engine, check):
    seen = []
    for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.TERMINATE, Events.COMPLETED):
        engine.add_event_handler(event, lambda engine, name: seen.append((name, check(engine))), event.name)
    return seen


def monai_trainer(net, optimizer, batches, handlers, **options):
    data = [{"image": x, "label": y} for x, y in batches]
    return SupervisedTrainer("cpu", 2, data, net, optimizer, mse, train_handlers=handlers, **options)


@pytest.mark.parametrize("bad", [1, 3])
@pytest.mark.parametrize("route", ROUTES)
def test_no_route_lets_a_bad_step_reach_the_state_or_an_earlier_handler(route, bad, device):
    net = make_net(device=device)
    optimizer = Adam(net.parameters())
    trainer, guard = create_supervised_trainer(net, optimizer, mse), SafeTerminateOnNan()
    seen = record_events(
        trainer, lambda e: is_finite([e.state.output, state_of(net), [p.grad for p in net.parameters()]])
    )
    before = []
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: before.append(state_of(net, optimizer)))
    ROUTES[route](guard, trainer)

    assert trainer.run(make_batches(5, {bad}, device), max_epochs=2).iteration == bad
    assert seen == [("ITERATION_COMPLETED", True)] * (bad - 1) + [("TERMINATE", True), ("COMPLETED", True)]
    assert_identical(state_of(net, optimizer), before[-1])
    assert guard.stopped and actions(guard) == [(bad, "stopped")]
    assert isinstance(guard, TerminateOnNan)


@pytest.mark.parametrize("bad", [1, 3])
def test_called_from_another_handler_it_misses_only_the_first_step(bad):
    net = make_net()
    trainer, guard = make_trainer(net, Adam(net.parameters())), SafeTerminateOnNan()
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: guard(engine))
    seen = record_events(trainer, lambda engine: is_finite(state_of(net)))

    assert trainer.run(make_batches(5, {bad})).iteration == bad
    assert is_finite(state_of(net)) == (bad > 1)
    assert seen == ([("ITERATION_COMPLETED", True)] * 2 + [("TERMINATE", True), ("COMPLETED", True)]) * (bad > 1)

    net.load_state_dict(make_net().state_dict())
    trainer.state.max_epochs = None
    assert trainer.run(make_batches(5)).iteration == (5 if bad > 1 else 1)  # Adam's moments were ruined too.


def test_bad_gradients_alone_stop_it_too():
    net = make_net()
    before = state_of(net)
    trainer = make_trainer(net, Adam(net.parameters()), lambda pred, label: mse(pred, label) + nan_gradient(pred))
    SafeTerminateOnNan().attach(trainer)
    assert trainer.run(make_batches(3)).iteration == 1
    assert_identical(state_of(net), before)


def test_removing_the_handler_removes_the_guard():
    net = make_net()
    trainer, guard = make_trainer(net, Adam(net.parameters())), SafeTerminateOnNan()
    with trainer.add_event_handler(Events.ITERATION_COMPLETED, guard):
        assert trainer.run(make_batches(3, {2})).iteration == 2
    assert trainer.run(make_batches(3, {2})).iteration == 3
    assert not is_finite(state_of(net))


def test_attaching_twice_is_harmless_and_a_second_guard_is_refused():
    trainer, guard = Engine(lambda engine, batch: batch), NanGuard()
    assert guard.attach(trainer).attach(trainer) is guard
    trainer.add_event_handler(Events.ITERATION_COMPLETED, guard)
    trainer.run([1.0, NAN, 2.0])
    assert guard.incident_count == 1
    with pytest.raises(NanGuardError, match="already has a guard"):
        trainer.add_event_handler(Events.ITERATION_COMPLETED, SafeTerminateOnNan())


def test_the_message_is_short_and_names_the_file(caplog):
    cases = [
        {
            "image": MetaTensor(x[0].repeat(1000, 1), meta={"filename_or_obj": f"imagesTr/case_{index}.nii.gz"}),
            "label": y[0],
        }
        for index, (x, y) in enumerate(make_batches(6))
    ]
    cases[3]["image"][:2] = NAN
    net = nn.Sequential(nn.Flatten(), nn.Linear(4000, 1))
    loader = DataLoader(cases, batch_size=2)
    SupervisedTrainer("cpu", 1, loader, net, Adam(net.parameters()), mse, train_handlers=[SafeTerminateOnNan()]).run()

    (message,) = warnings_in(caplog)
    assert message.startswith("Iteration 2 (epoch 1) stopped: NaN in pred, loss")
    assert "imagesTr/case_3.nii.gz (sample 1)" in message and "8 NaN among 4,000 values of 'image'" in message
    assert len(message) < 600 and "tensor(" not in message


def test_the_engine_runs_again_after_a_stop():
    net = make_net()
    trainer = make_trainer(net, Adam(net.parameters()))
    guard = SafeTerminateOnNan(raise_on_stop=True).attach(trainer)
    with pytest.raises(TrainingStopped, match="Iteration 2"):
        trainer.run(make_batches(4, {2}))
    assert trainer.run(make_batches(4)).iteration == 4
    assert not guard.stopped and guard.incident_count == 1


def sweep_run(handler_class, lr, folder):
    """One point of a learning-rate sweep: histograms, a nested evaluator and a checkpoint of the best model."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    optimizer = SGD(net.parameters(), lr)
    trainer = create_supervised_trainer(net, optimizer, mse)
    evaluator = create_supervised_evaluator(net, {"loss": Loss(mse)})
    data = make_batches(2)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: evaluator.run(data).metrics["loss"])
    saver = ModelCheckpoint(folder, score_function=lambda engine: -engine.state.metrics["loss"], require_empty=False)
    evaluator.add_event_handler(Events.COMPLETED, saver, {"net": net})
    with TensorboardLogger(folder) as board:
        board.attach(trainer, WeightsHistHandler(net), Events.ITERATION_COMPLETED)
        board.attach(trainer, GradsHistHandler(net), Events.ITERATION_COMPLETED)
        for engine in (trainer, evaluator):
            engine.add_event_handler(Events.ITERATION_COMPLETED, handler_class())
        trainer.run(data, max_epochs=10)
    return trainer, torch.load(saver.last_checkpoint)


def test_the_stock_handler_crashes_a_sweep_and_ours_returns(tmp_path):
    with pytest.raises(ValueError, match="histogram is empty"):
        sweep_run(TerminateOnNan, 3.0, tmp_path / "stock")

    for lr, finishes in [(3.0, False), (0.01, True)]:
        trainer, checkpoint = sweep_run(SafeTerminateOnNan, lr, tmp_path / str(lr))
        assert (trainer.state.iteration == 20) == finishes
        assert is_finite(checkpoint)


@pytest.mark.filterwarnings("ignore:Run completed without loss diverging")
@pytest.mark.parametrize("ruins_weights", [False, True])
def test_the_real_run_follows_a_learning_rate_finder_that_was_stopped(ruins_weights):
    net = make_net()
    optimizer = SGD(net.parameters(), 1e-3)
    trainer, finder = create_supervised_trainer(net, optimizer, mse), FastaiLRFinder()
    guard = SafeTerminateOnNan().attach(trainer)
    with (
        finder.attach(trainer, {"net": net, "optimizer": optimizer}, num_iter=10, diverge_th=1e30),
        trainer.add_event_handler(
            Events.ITERATION_STARTED(once=4), lambda: ruins_weights and net[0].bias.data.fill_(NAN)
        ),
    ):
        trainer.run(make_batches(12, {4}))
    assert guard.stopped

    assert trainer.run(make_batches(12), max_epochs=10).iteration == 120
    assert is_finite(state_of(net)) and optimizer.param_groups[0]["lr"] == 1e-3


class Stock(TerminateOnNan):
    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)


@pytest.mark.parametrize(("handler_class", "finite"), [(Stock, False), (SafeTerminateOnNan, True)])
def test_monais_final_checkpoint(handler_class, finite, tmp_path):
    net = make_net()
    saver = CheckpointSaver(tmp_path, {"net": net}, save_final=True, final_filename="final.pt")
    handlers = [saver, handler_class(from_engine(["loss"], first=True))]
    monai_trainer(net, Adam(net.parameters()), make_batches(4, {3}), handlers).run()
    assert is_finite(torch.load(tmp_path / "final.pt")) == finite


@pytest.mark.parametrize("raises", [False, True])
def test_with_no_finite_state_left_only_the_clean_up_runs(raises, tmp_path):
    net = make_net()
    saver = CheckpointSaver(tmp_path, {"net": net}, save_final=True, save_interval=1, epoch_level=False)
    guard, logfile = SafeTerminateOnNan(raise_on_stop=raises), LogfileHandler(tmp_path)
    trainer = monai_trainer(net, Adam(net.parameters()), make_batches(4), [saver, logfile, guard])
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: net[0].bias.data.fill_(NAN))
    stops = []
    trainer.add_event_handler(NanGuardEvents.STOPPED, lambda engine: stops.append(engine.state.iteration))

    try:
        trainer.run()
    except TrainingStopped as error:
        assert raises and "No finite state is left" in str(error)
    else:
        assert not raises
    assert stops == [3]
    assert sorted(path.name for path in tmp_path.glob("*.pt")) == ["net_iteration=1.pt", "net_iteration=2.pt"]
    assert not any(isinstance(handler, logging.FileHandler) for handler in trainer.logger.handlers)


@pytest.mark.parametrize("kind", [NanGuard, SafeTerminateOnNan])
def test_a_learning_rate_finder_gets_its_curve_although_the_first_batch_is_bad(kind):
    net = make_net()
    optimizer = SGD(net.parameters(), 1e-4)
    trainer, finder = create_supervised_trainer(net, optimizer, mse), FastaiLRFinder()
    kind().attach(trainer)
    with finder.attach(trainer, {"net": net, "optimizer": optimizer}, num_iter=39, end_lr=1.0):
        trainer.run(make_batches(40, {1}))
    assert len(finder.get_results()["loss"]) > 20 and is_finite(finder.get_results()["loss"])


def test_the_learning_rate_finder_is_left_to_diverge():
    def losses(guard):
        torch.manual_seed(0)
        net = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(net.parameters(), 1e-4)
        trainer, finder = create_supervised_trainer(net, optimizer, mse), FastaiLRFinder()
        guard and guard.attach(trainer)
        with finder.attach(trainer, {"net": net, "optimizer": optimizer}, num_iter=39, end_lr=10.0):
            trainer.run([(x, x.sum(1, keepdim=True)) for x in torch.randn(40, 8, 4)])
        return finder.get_results()["loss"]

    guard = NanGuard()
    assert losses(guard) == losses(None) and not (guard.incidents or guard.alerts)
