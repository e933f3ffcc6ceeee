"""What the other handlers of a guarded trainer see."""

import gc
import pickle
import random
import tracemalloc
from copy import deepcopy

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, EMAHandler, HandlersTimeProfiler
from ignite.metrics import RunningAverage
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointLoader, MeanDice, StatsHandler, from_engine
from monai.transforms import AsDiscreted
from torch import nn
from torch.optim import SGD, Adam

from monai_nanguard import NanGuard, NanGuardEvents, TrainingStopped
from tests.support import (
    INF,
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    make_trainer,
    state_of,
    warnings_in,
)

mse = nn.functional.mse_loss


def echo(engine, batch):
    return batch


def iterations_of(engine, event):
    seen = []
    engine.add_event_handler(event, lambda engine: seen.append(engine.state.iteration))
    return seen


def test_a_skipped_step_has_its_own_event_and_leaves_the_last_good_output():
    trainer = Engine(echo)
    RunningAverage(output_transform=float, alpha=0.5).attach(trainer, "loss")
    completed = iterations_of(trainer, Events.ITERATION_COMPLETED)
    NanGuard().attach(trainer)
    skipped = []
    trainer.add_event_handler(NanGuardEvents.STEP_SKIPPED, lambda e: skipped.append((e.state.batch, e.state.output)))

    state = trainer.run([1.0, INF, 3.0, -INF])
    assert completed == [1, 3]
    assert skipped == [(INF, 1.0), (-INF, 3.0)]
    assert (state.output, state.batch, state.metrics["loss"]) == (3.0, 3.0, 2.0)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (Events.ITERATION_COMPLETED(every=3), [5, 6, 9]),
        (Events.ITERATION_COMPLETED(every=2), [2, 5, 6, 8]),
        (Events.ITERATION_COMPLETED(every=1), [1, 2, 5, 6, 7, 8]),
        (Events.ITERATION_COMPLETED(once=4), [5]),
        (Events.ITERATION_COMPLETED(before=5), [1, 2]),
        (Events.ITERATION_COMPLETED(event_filter=lambda engine, i: i in (3, 5)), [5]),
    ],
)
def test_a_periodic_handler_is_made_up_for_once(event, expected):
    trainer = Engine(echo)
    seen = iterations_of(trainer, event)
    NanGuard().attach(trainer)
    trainer.run([1.0, 1.0, NAN, NAN, 1.0, 1.0, 1.0, 1.0, NAN])
    assert seen == expected


def test_an_epoch_with_no_good_step_does_not_complete():
    trainer = Engine(echo)
    epochs = iterations_of(trainer, Events.EPOCH_COMPLETED)
    NanGuard().attach(trainer)
    trainer.run(iter([1.0, NAN, NAN, NAN, NAN, 1.0]), max_epochs=3, epoch_length=2)
    assert epochs == [2, 6]


def test_monais_predictions_are_checked_before_postprocessing_hides_them():
    class Spoiled(nn.Conv1d):
        def forward(self, x):
            return torch.where(x > 5, NAN, super().forward(x))

    net = Spoiled(1, 1, 1)
    data = [
        {"image": torch.rand(2, 1, 4, 4).flatten(2) + offset, "label": torch.ones(2, 1, 16)} for offset in (0, 9, 0)
    ]
    guard = NanGuard()
    trainer = SupervisedTrainer(
        "cpu",
        1,
        data,
        net,
        SGD(net.parameters(), 0.1),
        lambda pred, label: pred.nan_to_num().mean(),
        postprocessing=AsDiscreted("pred", threshold=0.5),
        key_train_metric={"dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
        train_handlers=[StatsHandler(name="stats"), guard],
    )
    trainer.run()
    assert actions(guard) == [(2, "skipped")]
    assert guard.incidents[0].evidence["symptom"] == "NaN in pred"
    assert not guard.incidents[0].update_applied


def test_rollback_restores_ignites_ema_and_fires_its_event():
    net = make_net()
    trainer = make_trainer(net, Adam(net.parameters(), 0.01))
    ema = EMAHandler(net, momentum=0.5)
    ema.attach(trainer)
    start = state_of(net, ema.ema_model)
    NanGuard(also_restore=ema.ema_model).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: net[0].bias.data.fill_(NAN))
    rollbacks = iterations_of(trainer, NanGuardEvents.ROLLED_BACK)
    trainer.run(make_batches(3))
    assert rollbacks == [3]
    assert_identical(state_of(net, ema.ema_model), start)


def ruined_at(*iterations):
    net = make_net()
    trainer = make_trainer(net, SGD(net.parameters(), 0.01))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=list(iterations)), lambda: net[0].bias.data.fill_(NAN))
    return net, trainer


def test_a_new_run_is_fresh_and_an_interrupted_one_is_not():
    _, trainer = ruined_at(2)
    guard = NanGuard(max_rollbacks=1).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), trainer.interrupt)
    for _ in range(2):
        assert trainer.run(make_batches(5)).iteration == 3
        assert trainer.run().iteration == 5
        assert (guard.lr_factor, guard.stopped) == (0.5, False)
    assert actions(guard) == [(2, "rolled_back")] * 2


@pytest.mark.parametrize("loaded_by", ["hand", "a handler of STARTED"])
def test_a_resumed_run_keeps_its_factor_and_budget(loaded_by, tmp_path):
    net, trainer = ruined_at(2)
    guard = NanGuard(max_rollbacks=1).attach(trainer)
    saver = Checkpoint({"net": net, "trainer": trainer, "guard": guard}, tmp_path)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, saver)
    trainer.run(make_batches(4))
    saved = state_of(net)

    net, trainer = ruined_at(6)
    guard = NanGuard(max_rollbacks=1).attach(trainer)
    Checkpoint.load_objects({"trainer": trainer}, saver.last_checkpoint)
    if loaded_by == "hand":
        Checkpoint.load_objects({"net": net, "guard": guard}, saver.last_checkpoint)
    else:
        CheckpointLoader(saver.last_checkpoint, {"net": net, "guard": guard}).attach(trainer)
    with pytest.raises(TrainingStopped, match="max_rollbacks=1 is used up"):
        trainer.run(make_batches(4), max_epochs=2)
    assert (guard.lr_factor, guard.incident_count, actions(guard)) == (0.5, 2, [(6, "stopped")])
    assert_identical(state_of(net), saved)


def test_a_foreign_exception_passes_and_the_engine_runs_again():
    trainer = Engine(lambda engine, batch: 1 / batch)
    NanGuard().attach(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.run([1.0, 0.0])
    assert trainer.run([1.0, 2.0]).output == 0.5


@pytest.mark.parametrize("clone", [deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_guarded_engine_can_be_copied(clone):
    trainer = Engine(echo)
    guard = NanGuard().attach(trainer)
    trainer.run([1.0, NAN])
    other_trainer, other_guard = clone((trainer, guard))
    assert other_trainer.run([NAN, 2.0, NAN]).output == 2.0
    assert (guard.incident_count, other_guard.incident_count) == (1, 3)


def test_a_run_in_which_everything_is_bad_stops_soon_and_says_why(caplog):
    net = make_net()
    trainer = make_trainer(net, Adam(net.parameters()), lambda pred, label: pred.mul(0).log().sum())
    NanGuard().attach(trainer)
    with pytest.raises(TrainingStopped):
        trainer.run(make_batches(50), max_epochs=1000)
    assert trainer.state.iteration == 40 and len(warnings_in(caplog)) <= 10
    assert "10 steps in a row were bad, and max_rollbacks=3 is used up" in warnings_in(caplog)[-2]


@pytest.mark.parametrize(("bad", "warned"), [(2, False), (3, True)])
def test_the_summary_warns_above_a_tenth(bad, warned, caplog):
    trainer = Engine(echo)
    NanGuard().attach(trainer)
    trainer.run([NAN] * bad + [1.0] * (20 - bad))
    summary = caplog.records[-1]
    assert f"{bad} of 20 steps were bad" in summary.getMessage()
    assert (summary.levelname == "WARNING") == warned == ("15% of the steps were skipped" in summary.getMessage())


def test_memory_and_logs_stay_bounded_over_100000_incidents(caplog):
    trainer = Engine(lambda engine, batch: NAN)
    guard = NanGuard(policy="skip", max_consecutive=10**6, explain=False).attach(trainer)
    objects = []

    @trainer.on(NanGuardEvents.STEP_SKIPPED(once=[2000, 100_000]))
    def count_objects():
        gc.collect()
        objects.append(len(gc.get_objects()))

    trainer.add_event_handler(NanGuardEvents.STEP_SKIPPED(once=99_000), lambda: tracemalloc.start())
    trainer.add_event_handler(
        NanGuardEvents.STEP_SKIPPED(once=100_000), lambda: objects.append(tracemalloc.get_traced_memory()[0])
    )
    try:
        trainer.run(epoch_length=100_000)
    finally:
        tracemalloc.stop()
    assert (guard.incident_count, len(guard.incidents)) == (100_000, 1000)
    assert objects[1] - objects[0] < 1000 and objects[2] < 50_000
    assert len(warnings_in(caplog)) < 15


@pytest.mark.parametrize("seed", range(40))
def test_no_fault_under_any_policy_reaches_a_handler_or_a_checkpoint(seed, tmp_path, device):
    draw = random.Random(seed)
    net = make_net(dropout=0.2, device=device)
    optimizer = draw.choice([Adam(net.parameters(), 0.01), SGD(net.parameters(), 0.01, momentum=0.9)])
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=draw.random() < 0.3)
    window = draw.choice([1, 1, 3])
    kinds = ["input", "loss", "gradient", "weight", "buffer", "weight afterwards"]
    faults = {
        draw.randint(1, 24): (draw.choice(kinds), draw.choice([NAN, INF, -INF])) for _ in range(draw.randint(1, 8))
    }

    def step(engine, batch):
        kind, value = faults.get(engine.state.iteration, (None, None))
        if kind in ("weight", "buffer"):
            (net[4].weight.data if kind == "weight" else net[1].running_var).view(-1)[0] = value
        if (engine.state.iteration - 1) % window == 0:
            optimizer.zero_grad()
        loss = mse(net(batch[0] * value if kind == "input" else batch[0]), batch[1])
        loss = loss + value if kind == "loss" else loss
        scaler.scale(loss).backward()
        if kind == "gradient":
            net[0].bias.grad[0] = value
        if engine.state.iteration % window == 0:
            scaler.step(optimizer)
            scaler.update()
        if kind == "weight afterwards":
            net[0].weight.data[0] = value
        return {"loss": loss.item()}

    trainer, seen = Engine(step), []
    guard = NanGuard(
        policy=draw.choice(["stop", "skip", "rollback", "rollback"]),
        max_consecutive=draw.randint(1, 4),
        snapshot_every=draw.randint(1, 5),
        repair_gradients=draw.random() < 0.3,
        max_grad_norm=draw.choice([None, 1.0]),
        raise_on_stop=False,
    )
    attach_first = draw.random() < 0.5
    attach_first and guard.attach(trainer)
    late = Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.TERMINATE | Events.COMPLETED

    @trainer.on(late)
    def look(engine):
        seen.append(is_finite([engine.state.output, state_of(net, optimizer), [p.grad for p in net.parameters()]]))
        torch.save(state_of(net, optimizer), tmp_path / f"{len(seen)}.pt")

    guard.attach(trainer)
    trainer.run(make_batches(8, device=device), max_epochs=3)

    assert all(seen) and all(is_finite(torch.load(path)) for path in tmp_path.iterdir())
    met = [i for i, (kind, _) in sorted(faults.items()) if not (kind == "gradient" and scaler.is_enabled())]
    assert [incident.iteration for incident in guard.incidents] == [i for i in met if i <= trainer.state.iteration]
    assert guard.stopped or trainer.state.iteration == 24


def test_a_periodic_handler_is_made_up_for_under_ignites_profiler():
    trainer = Engine(echo)
    seen = iterations_of(trainer, Events.ITERATION_COMPLETED(every=2))
    HandlersTimeProfiler().attach(trainer)
    NanGuard().attach(trainer)
    trainer.run([1.0, NAN, 1.0, 1.0])
    assert seen == [3, 4]
