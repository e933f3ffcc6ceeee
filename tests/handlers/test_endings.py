"""What is left when a guarded engine is stopped or interrupted."""

import gc
import sys
import weakref

import pytest
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointSaver
from torch import nn
from torch.optim import Adam

from monai_nanguard import NanGuard, SafeTerminateOnNan
from tests.support import NAN, assert_identical, is_finite, make_batches, make_net, make_trainer, warnings_in


def two_losses(engine, index):
    return {"loss": 1.0, "d_loss": NAN if index in (2, 3) else 1.0}


def test_safe_terminate_stops_on_a_second_loss():
    engine, guard = Engine(two_losses), SafeTerminateOnNan()
    engine.add_event_handler(Events.ITERATION_COMPLETED, guard)
    assert engine.run(range(5)).iteration == 3 and "NaN in d_loss" in str(guard.incidents[0])


def test_nan_guard_warns_once_of_a_second_loss(caplog):
    engine = Engine(two_losses)
    guard = NanGuard().attach(engine)
    assert engine.run(range(5)).iteration == 5 and guard.incident_count == 0
    assert sum("d_loss is not finite" in warning for warning in warnings_in(caplog)) == 1


def test_after_a_stop_at_the_first_iteration_completed_has_no_output(caplog):
    net, calls = make_net(), []
    trainer = make_trainer(net, Adam(net.parameters()))
    trainer.add_event_handler(Events.COMPLETED, lambda: calls.append(f"{trainer.state.output:.2f}"))
    trainer.add_event_handler(Events.COMPLETED, lambda: calls.append("saved"))
    SafeTerminateOnNan().attach(trainer)
    trainer.run(make_batches(3, {1}))
    assert calls == ["saved"] and any("COMPLETED was passed over" in warning for warning in warnings_in(caplog))


def test_the_same_error_in_a_healthy_run_passes():
    net = make_net()
    trainer = make_trainer(net, Adam(net.parameters()))
    trainer.add_event_handler(Events.COMPLETED, lambda: None + 1)
    SafeTerminateOnNan().attach(trainer)
    with pytest.raises(TypeError, match="NoneType"):
        trainer.run(make_batches(2))


def saved_after_ctrl_c(at_call, folder):
    """What CheckpointSaver wrote, or `None` if the bad step was over before that call of the guard's code."""
    calls = 0

    def interrupt(frame, event, _):
        nonlocal calls
        if event == "call" and "monai_nanguard" in frame.f_code.co_filename:
            calls += 1
            if calls == at_call:
                raise KeyboardInterrupt

    net = make_net()
    optimizer, data = Adam(net.parameters()), [{"image": x, "label": y} for x, y in make_batches(3, {2})]
    saver = CheckpointSaver(folder, {"net": net, "optimizer": optimizer}, save_final=True, final_filename="final.pt")
    trainer = SupervisedTrainer("cpu", 1, data, net, optimizer, nn.MSELoss(), train_handlers=[NanGuard(), saver])
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: sys.setprofile(interrupt))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: sys.setprofile(None))
    try:
        trainer.run()
    except KeyboardInterrupt:
        return torch.load(folder / "final.pt", weights_only=True)
    finally:
        sys.setprofile(None)
    return None if calls < at_call else {}  # Python ignores an exception in a finalizer.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_of_a_bad_step_saves_a_finite_state(tmp_path):
    backward, at_call = torch.autograd.backward, 1
    while (saved := saved_after_ctrl_c(at_call, tmp_path)) is not None:
        assert is_finite(saved), at_call
        at_call += 11
    gc.collect()
    assert at_call > 300 and torch.autograd.backward is backward


def test_only_the_small_device_tensors_of_the_last_good_output_are_kept(standin, device):
    net, predictions, seen = nn.Linear(4, 1000).to(device), [], []
    optimizer = Adam(net.parameters())

    def step(engine, batch):
        assert not any(earlier() is not None for earlier in predictions)
        optimizer.zero_grad()
        pred = net(batch[0].to(device))
        loss = pred.square().mean()
        loss.backward()
        optimizer.step()
        output = {"loss": loss.detach(), "pred": pred.detach()}
        predictions.append(weakref.ref(output["pred"]))
        return output

    trainer = Engine(step)
    NanGuard(explain=False).attach(trainer)
    for event in (Events.ITERATION_COMPLETED(once=2), Events.EPOCH_COMPLETED):
        trainer.add_event_handler(event, lambda: seen.append(trainer.state.output["loss"].item()))
    assert trainer.run(make_batches(3, {3})).output["pred"] is None and seen[0] == seen[1]


@pytest.mark.parametrize("kind", [NanGuard, SafeTerminateOnNan])
def test_a_stop_names_its_case_calls_back_and_saves_the_last_good_state(kind, tmp_path):
    net, heard = make_net(), []
    optimizer = Adam(net.parameters())
    trainer = make_trainer(net, optimizer)
    options = {"policy": "stop"} if kind is NanGuard else {}
    guard = kind(output_dir=tmp_path, name_key="who", on_incident=heard.append, **options).attach(trainer)
    trainer.run([{0: x, 1: y, "who": list("abcdef")} for x, y in make_batches(5, {3, 4})])

    assert heard == guard.incidents and heard[-1].action == "stopped" and heard[-1].samples[0].name == "b"
    assert guard.metrics == {"skipped": len(heard) - 1, "rolled_back": 0, "alerts": 0, "lr_factor": 1}
    saved = torch.load(tmp_path / heard[-1].evidence["last_good_file"], weights_only=True)
    assert_identical([*saved["networks"], *saved["optimizers"]], [net.state_dict(), optimizer.state_dict()])


def test_an_error_in_on_incident_ends_nothing():
    net = make_net()
    trainer = make_trainer(net, Adam(net.parameters()))
    NanGuard(on_incident=lambda incident: 1 / 0).attach(trainer)
    assert trainer.run(make_batches(4, {1, 2})).iteration == 4
