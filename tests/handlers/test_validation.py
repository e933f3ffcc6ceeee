"""A bad batch voids a validation."""

from contextlib import nullcontext

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator
from ignite.handlers import ModelCheckpoint
from ignite.metrics import Loss
from monai.engines import EnsembleEvaluator, SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, MeanSquaredError, ValidationHandler, from_engine
from monai.transforms import AsDiscreted
from torch import nn
from torch.optim import Adam

from monai_nanguard import NanGuard, SafeTerminateOnNan, TrainingStopped
from tests.support import (
    INF,
    NAN,
    actions,
    assert_identical,
    make_batches,
    make_net,
    make_trainer,
    state_of,
    warnings_in,
)

mse = nn.functional.mse_loss


def nested(trainer_guard, evaluator_guard, void_epochs, epochs=4):
    net = make_net()
    trainer, evaluator = (
        make_trainer(net, Adam(net.parameters())),
        create_supervised_evaluator(net, {"loss": Loss(mse)}),
    )
    log = []

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        try:
            evaluator.run(make_batches(3, {2} if trainer.state.epoch in void_epochs else ()))
        except Exception:
            log.append("swallowed")
        log.append(("validated", trainer.state.epoch, evaluator.state.iteration))

    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: log.append(("read", evaluator.state.metrics["loss"] > 0)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: log.append(("other", trainer.state.epoch)))
    trainer.add_event_handler(Events.COMPLETED, lambda: log.append("completed"))
    evaluator.add_event_handler(Events.COMPLETED, lambda: log.append("scored"))
    trainer_guard.attach(trainer)
    evaluator_guard.attach(evaluator)
    trainer.run(make_batches(2), max_epochs=epochs)
    return net, trainer, log


def good_epoch(epoch):
    return ["scored", ("validated", epoch, 3), ("read", True), ("other", epoch)]


@pytest.mark.parametrize("shared", [True, False])
def test_training_goes_on_and_nobody_reads_stale_metrics(shared):
    guard = NanGuard(bad_cases="void")
    net, _, log = nested(guard if shared else NanGuard(), guard, {2}, epochs=3)
    assert log == [*good_epoch(1), ("other", 2), *good_epoch(3), "completed"]
    assert actions(guard) == [(2, "voided")] and not guard.stopped
    assert_identical(state_of(net), state_of(nested(NanGuard(), NanGuard(), (), epochs=3)[0]))


@pytest.mark.parametrize("shared", [True, False])
def test_under_stop_the_trainer_stops_too(shared):
    guard = SafeTerminateOnNan()
    trainer_guard = guard if shared else SafeTerminateOnNan()
    _, trainer, log = nested(trainer_guard, guard, {2})
    assert log == [*good_epoch(1), "completed"]
    assert trainer.state.epoch == 2 and trainer_guard.stopped and guard.stopped


def test_raise_on_stop_waits_for_the_end_of_the_trainer():
    with pytest.raises(TrainingStopped, match="a validation batch was bad"):
        nested(NanGuard(), SafeTerminateOnNan(raise_on_stop=True), {2})


def test_void_validations_never_end_the_training_early():
    guard = NanGuard(bad_cases="void", max_consecutive=2)
    _, trainer, log = nested(guard, guard, range(1, 12), epochs=12)
    assert (trainer.state.epoch, guard.stopped, log[-5:]) == (12, False, [*good_epoch(12), "completed"])


def test_a_run_in_which_no_validation_counted_trains_to_its_end_saves_its_model_and_fails(tmp_path, caplog):
    guard = NanGuard(bad_cases="void", output_dir=tmp_path)
    with pytest.raises(TrainingStopped, match="iteration 8: no validation counted. Saved: .*last_good.pt"):
        nested(guard, guard, {1, 2, 3, 4})
    assert "4 of 4 validations were void" in warnings_in(caplog)[-1]
    trained = nested(NanGuard(), NanGuard(), ())[0]
    assert_identical(torch.load(tmp_path / "last_good.pt")["networks"], [dict(trained.state_dict())])


@pytest.mark.parametrize(("scores", "fails"), [([NAN, -INF, NAN], True), ([NAN, 0.5, NAN], False)])
def test_so_does_a_run_whose_score_was_never_finite(scores, fails, tmp_path):
    net = make_net()
    trainer, evaluator = make_trainer(net, Adam(net.parameters())), create_supervised_evaluator(net)
    saver = ModelCheckpoint(tmp_path / "best", score_function=lambda engine: scores[trainer.state.epoch - 1])
    evaluator.add_event_handler(Events.COMPLETED, saver, {"net": net})
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(make_batches(1)))
    NanGuard(output_dir=tmp_path).attach(trainer).attach(evaluator)
    with pytest.raises(TrainingStopped, match="no validation gave a finite score") if fails else nullcontext():
        trainer.run(make_batches(2), max_epochs=3)
    assert trainer.state.iteration == 6
    assert ((tmp_path / "last_good.pt").exists(), bool(saver.last_checkpoint)) == (fails, not fails)


def test_by_default_a_damaged_case_costs_only_itself():
    guard = NanGuard()
    _, _, log = nested(guard, guard, {1, 2}, epochs=2)
    assert log == [*good_epoch(1), *good_epoch(2), "completed"] and actions(guard) == [(2, "excluded")]


@pytest.mark.parametrize(("options", "epochs"), [({}, 2), ({"bad_cases": "exclude"}, 4)])
def test_the_policy_stop_excludes_a_case_only_if_asked_to(options, epochs):
    guard = NanGuard(policy="stop", **options)
    assert nested(guard, guard, {2})[1].state.epoch == epochs


def test_a_blank_case_that_the_network_cannot_take_is_left_out():
    class Standardize(nn.Module):
        def forward(self, x):
            return x / x.std(1, keepdim=True)

    batches = make_batches(3)
    batches[1][0][4] = 0
    evaluator = create_supervised_evaluator(nn.Sequential(Standardize(), make_net()), {"loss": Loss(mse)})
    guard = NanGuard().attach(evaluator)
    metrics = evaluator.run(batches).metrics
    assert metrics["nanguard_excluded"] == 1 and metrics["loss"] > 0
    assert [(one.cause, one.samples[0].index) for one in guard.incidents] == [("blank_input", 4)]


def test_alone_it_returns_without_metrics():
    evaluator = create_supervised_evaluator(make_net(), {"loss": Loss(mse)})
    guard = NanGuard(bad_cases="void").attach(evaluator)
    score = evaluator.run(make_batches(3)).metrics["loss"]

    assert evaluator.run(make_batches(3, {3})).metrics == {}
    with pytest.raises(KeyError, match="met a bad batch"):
        evaluator.state.metrics["loss"]
    assert evaluator.run(make_batches(3)).metrics == {"loss": score}
    assert guard.incident_count == 1


def test_nan_weights_void_it_even_behind_an_argmax():
    net = make_net().eval()
    net[4].weight.data.fill_(NAN)

    @torch.inference_mode()
    def predict(engine, batch):
        return net(batch[0]).argmax(1)

    evaluator = Engine(predict)
    guard = NanGuard().attach(evaluator)
    evaluator.run(make_batches(2))
    assert actions(guard) == [(1, "voided")] and guard.incidents[0].cause == "corrupt_state"


def test_an_evaluators_fault_is_explained_under_inference_mode():
    net = make_net().eval()
    evaluator = Engine(torch.inference_mode()(lambda engine, batch: net(batch[0]).mul(0).log()))
    guard = NanGuard().attach(evaluator)
    evaluator.run(make_batches(2))
    assert (guard.incidents[0].cause, guard.incidents[0].origin.op) == ("unstable_op", "log")


def as_dicts(batches):
    return [{"image": x, "label": y} for x, y in batches]


@pytest.mark.parametrize("guarded", [False, True])
def test_monai_never_scores_predictions_whose_nan_was_hidden(guarded, tmp_path):
    net, guard = make_net(), NanGuard(bad_cases="void", raise_on_stop=False)
    guards = [guard] * guarded
    evaluator = SupervisedEvaluator(
        "cpu",
        as_dicts(make_batches(3, {2})),
        net,
        postprocessing=AsDiscreted("pred", threshold=0.5),
        key_val_metric={"error": MeanSquaredError(output_transform=from_engine(["pred", "label"]))},
        val_handlers=[CheckpointSaver(tmp_path, {"net": net}, save_key_metric=True), *guards],
    )
    handlers = [ValidationHandler(1, evaluator, exec_at_start=True), *guards]
    trainer = SupervisedTrainer(
        "cpu", 2, as_dicts(make_batches(2)), net, Adam(net.parameters()), mse, train_handlers=handlers
    )
    trainer.run()

    assert trainer.state.iteration == 4
    assert bool(list(tmp_path.glob("*.pt"))) != guarded
    assert actions(guard) == [(2, "voided")] * 3 * guarded


def test_an_ensembles_predictions_are_checked_before_postprocessing():
    guard = NanGuard()
    hide = AsDiscreted(["a", "b"], threshold=0.5)
    data = as_dicts([(x, torch.ones_like(y)) for x, y in make_batches(1)])
    networks = [make_net(), nn.Sequential(make_net(), nn.Threshold(1e9, NAN))]
    EnsembleEvaluator("cpu", data, networks, ["a", "b"], postprocessing=hide, val_handlers=[guard]).run()
    assert actions(guard) == [(1, "voided")]


def test_an_ensembles_labels_may_hold_nan():
    guard, data = NanGuard(), as_dicts([(x, y * NAN) for x, y in make_batches(2)])
    EnsembleEvaluator("cpu", data, [make_net(), make_net(1)], val_handlers=[guard]).run()
    assert guard.incident_count == 0


def test_a_function_that_serves_both_engines_and_a_handler_that_is_cut_short():
    net = make_net()
    optimizer, guard, modes = Adam(net.parameters()), NanGuard(bad_cases="void", raise_on_stop=False), []

    def shared(engine, batch):
        pred = net(batch[0])
        if engine is trainer:
            modes.append(net.training)
            optimizer.zero_grad()
            mse(pred, batch[1]).backward()
            optimizer.step()
        return pred, batch[1]

    trainer, evaluator = Engine(shared), Engine(shared)
    Loss(mse).attach(evaluator, "loss")
    guard.attach(trainer).attach(evaluator)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: net[0].bias.data.fill_(NAN))
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: (net.eval(), evaluator.run(make_batches(3, {3})), net.train())
    )
    trainer.run(make_batches(2), max_epochs=2)
    assert actions(guard) == [(2, "rolled_back"), (3, "voided"), (3, "voided")]
    assert guard.lr_factor == 0.5 and all(modes)
