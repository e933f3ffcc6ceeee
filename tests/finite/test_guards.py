"""Finite faults under real guards."""

import json
from functools import cache

import pytest
import torch
from torch import nn

from benchmarks.faults.finite.faulty import FAULTY, reschedule, spoil, without_norm
from benchmarks.faults.finite.healthy import HEALTHY
from benchmarks.faults.finite.run import Run, adam, cross_entropy, dice_loss, sgd
from monai_nanguard import SafeTerminateOnNan, StepGuard, TrainingStopped
from monai_nanguard.finite.movement import Movement
from monai_nanguard.incidents.files import read_incidents
from monai_nanguard.tensors.fused import Probe
from tests.finite.guards import GUARDS, block, decorator, ignite, unedited
from tests.soak import healthy
from tests.support import assert_identical, make_step, warnings_in

RISKY = ("gan_with_one_backward_pass-adam", "two_optimizers-sgd", "small_first_weights-adam")
every_guard = pytest.mark.parametrize("train", GUARDS)


def said(incidents):
    return [(incident.iteration, incident.action, incident.cause) for incident in incidents]


def with_mask(*at, steps=70, **options):
    run = Run(0, sgd, steps=steps, size=2, **options)
    for step in at:
        spoil(run, True, step, "label", lambda label: label.mul_(255))
    return run


def squared_error(logits, label):
    return (logits - 2 * label + 1).square().mean()


def too_fast():
    run = Run(0, sgd, steps=260, loss=dice_loss, network=without_norm)
    return reschedule(run, True, 200, lambda step: 1 if step < 200 else 100)


def bad_start(schedule, optimizer=sgd, loss=squared_error, steps=110):
    run = Run(1, optimizer, steps=steps, loss=loss, network=without_norm)
    return reschedule(run, True, 1, schedule)


def slowly_ruined():
    """From step 150 it climbs the loss in small steps, which looks just like harder data."""
    run = Run(0, adam, steps=220, loss=cross_entropy, network=without_norm)
    run.changes[150] = lambda: run.optimizer.param_groups[0].update(maximize=True, lr=1e-3)
    run.calls, objective = 0, run.objective

    def counted(batch):
        run.calls += 1
        return objective(batch)

    run.objective = counted
    return run


@cache
def dice_of_twin(name):
    return FAULTY[name].make(faulty=False).train().dice()


@every_guard
def test_under_warn_a_spike_is_named_and_nothing_changes(train, tmp_path):
    run = with_mask(60)
    guard = train(run, output_dir=tmp_path, finite_faults="warn")
    assert said(guard.alerts) == [(60, "warned", "spike")] and guard.incident_count == 0
    (alert,) = guard.alerts
    assert f"The 'label' of {run.spoiled[0]} reaches 255; the usual values stay within 0 to 1." in str(alert)
    assert [sample.index for sample in alert.samples] == [0] and "jumped from" in alert.evidence["symptom"]
    assert read_incidents(tmp_path / "alerts.jsonl") == [alert] and guard.metrics["alerts"] == 1
    assert_identical(run.network.state_dict(), with_mask(60).train().network.state_dict())


@every_guard
def test_acting_leaves_the_run_as_if_it_had_not_seen_the_batch(train):
    run, without = with_mask(60), with_mask()
    guard = train(run)
    assert said(guard.incidents) == [(60, "skipped", "spike")] and not guard.alerts
    assert guard.incidents[0].evidence["skipped_files"] == [run.spoiled[0]]
    for number in set(range(1, 71)) - {60}:
        without.step(without.batch(number))
    assert_identical(run.network.state_dict(), without.network.state_dict())


@every_guard
def test_a_collapse_is_rolled_back_and_the_rate_is_capped(train):
    run = too_fast()
    guard = train(run)
    assert said(guard.incidents) == [(230, "rolled_back", "collapse")] and run.dice() > 0.9
    assert guard.metrics["lr_cap"] == guard.state_dict()["lr_cap"] == 0.025
    assert "capped at 0.025" in str(guard.incidents[0])
    assert run.optimizer.param_groups[0]["lr"] == 5


@pytest.mark.parametrize("name", [name for name, fault in FAULTY.items() if fault.cause != "stall"])
def test_acting_ends_within_three_points_of_dice(name):
    run = FAULTY[name].make()
    guard = decorator(run)
    assert guard.incidents or FAULTY[name].make().train().dice() == run.dice()
    assert run.dice() >= dice_of_twin(name) - 0.03


def test_a_leap_to_nan_goes_back_and_is_capped():
    run = Run(0, sgd, steps=300, loss=lambda logits, label: (logits - label).pow(4).mean(), network=without_norm)
    reschedule(run, True, 150, lambda step: 1 if step < 150 else 1e38)
    guard = decorator(run)
    assert not guard.stopped and guard.metrics["lr_cap"] <= 0.025 and guard.incidents[-1].iteration < 200


@every_guard
def test_a_rate_that_is_far_too_high_from_the_start_is_brought_down_in_one_rollback(train):
    guard = train(run := bad_start(lambda step: 3000))
    assert said(guard.incidents) == [(2, "rolled_back", "spike")] and run.dice() > 0.94
    assert 0.01 < guard.metrics["lr_cap"] < 0.1


@pytest.mark.parametrize(("optimizer", "loss"), [(sgd, squared_error), (adam, squared_error), (adam, dice_loss)])
@pytest.mark.parametrize(
    "schedule",
    [lambda step: 1000, lambda step: 100 * min(step, 10), lambda step: 1 if step < 15 else 1000],
    ids=["constant", "warm-up", "leap"],
)
def test_an_early_divergence_ends_within_three_points_of_dice(schedule, optimizer, loss):
    run, twin = (bad_start(one, optimizer, loss, steps=200) for one in (schedule, lambda step: 1))
    assert len(decorator(run).incidents) == 1
    assert run.dice() >= twin.train().dice() - 0.03


def test_a_first_update_that_makes_float16_overflow_is_a_divergence():
    run = bad_start(lambda step: 3000)
    run.use_amp(128.0)
    guard = decorator(run)
    assert guard.metrics["rolled_back"] == 1 and run.dice() > 0.94


def test_under_warn_an_early_divergence_is_only_an_alert():
    run, unguarded = (bad_start(lambda step: 1000, adam, steps=50) for _ in range(2))
    guard = decorator(run, finite_faults="warn")
    assert said(guard.alerts)[0] == (2, "warned", "spike") and not guard.incidents
    assert_identical(run.network.state_dict(), unguarded.train().network.state_dict())


def test_a_stall_after_large_updates_blames_the_rate():
    (alert,) = decorator(bad_start(lambda step: 1000, adam, dice_loss, steps=50), finite_faults="warn").alerts
    assert alert.cause == "stall" and "of the weights came before it. The learning rate was 5." in str(alert)


@pytest.mark.parametrize("train", [decorator, block, unedited, ignite])
def test_two_optimizers_over_one_loss_can_collapse(train):
    guard = train(run := too_fast().split(sgd))
    assert said(guard.incidents) == [(230, "rolled_back", "collapse")] and run.dice() > 0.9


def test_ignoring_says_nothing():
    guard = decorator(with_mask(60), finite_faults="ignore")
    assert not guard.alerts and not guard.incidents and "finite_faults" not in guard.state_dict()


def test_safe_terminate_does_not_stop():
    guard = ignite(with_mask(60), SafeTerminateOnNan)
    assert said(guard.alerts) == [(60, "warned", "spike")] and not guard.stopped


def test_the_state_before_the_harm_is_saved_three_times_at_most(tmp_path):
    run = Run(0, adam, steps=130)
    for step in (45, 65, 85, 105):
        spoil(run, True, step, "image", lambda image, step=step: image[0, 8, 8].fill_(10 ** (step / 10)))
    guard = decorator(run, output_dir=tmp_path, snapshot_every=20, finite_faults="warn")
    names = [alert.evidence.get("before_file") for alert in guard.alerts]
    assert names == ["before_45.pt", "before_65.pt", "before_85.pt", None]
    saved = torch.load(tmp_path / "before_45.pt", weights_only=True)
    twin = Run(0, adam, steps=130)
    twin.steps = saved["iteration"]
    assert twin.steps == 40
    assert_identical(saved["networks"][0], dict(twin.train().network.state_dict()))
    StepGuard().load_state_dict(saved["guard"])


def test_a_label_that_is_no_class_is_skipped_however_often_it_comes():
    steps = [40, 50, *range(60, 75), 110]
    guard = decorator(with_mask(*steps, steps=110))
    assert said(guard.incidents) == [(step, "skipped", "spike") for step in steps] and not guard.alerts


def test_a_sample_that_has_forced_a_rollback_is_skipped_from_then_on_at_the_same_rate():
    def make(faulty):
        run = Run(0, sgd, steps=330, network=without_norm)
        run.order[run.order == 0] = 1
        run.order[[99, 199, 299], 0] = 0
        run.images[0] *= 400 if faulty else 1
        return run

    guard = decorator(run := make(True))
    assert [one.action for one in guard.incidents] == ["rolled_back", "skipped", "skipped"]
    assert {file for one in guard.incidents for file in one.files} == {"case_0"}
    assert guard.lr_factor == 1 and "lr_cap" not in guard.metrics and run.dice() > make(False).train().dice() - 0.03


@pytest.mark.parametrize("value", [1e3, 1e12])
@pytest.mark.parametrize("step", [60, 69])
def test_a_hot_voxel_is_taken_out_of_the_running_variance_in_its_own_step(step, value):
    run = spoil(Run(0, adam, steps=70), True, step, "image", lambda image: image[0, 8, 8].fill_(value))
    guard = decorator(run)
    assert said(guard.incidents) == [(step, "repaired", "spike")] and guard.incidents[0].files == [run.spoiled[0]]
    assert run.dice() > Run(0, adam, steps=70).train().dice() - 0.03


def test_a_variance_whose_norm_overflows_is_put_back_in_the_first_steps_too():
    run = spoil(Run(0, adam, steps=70), True, 3, "image", lambda image: image[0, 8, 8].fill_(1e12))
    assert said(decorator(run).incidents) == [(3, "repaired", "spike")] and run.dice() > 0.9


def test_a_spike_drops_its_accumulation_window():
    run = with_mask(62, steps=80)
    run.accumulate = 4
    guard = decorator(run)
    assert said(guard.incidents) == [(62, "skipped", "spike")] and not guard.alerts


def test_clipping_does_not_hide_a_spike():
    run = with_mask(60)
    run.clip = 0.1
    (incident,) = decorator(run).incidents
    assert incident.evidence["symptom"].startswith("the loss jumped") and not incident.update_applied


def test_the_policy_decides_what_acting_may_do():
    with pytest.raises(TrainingStopped, match="reaches 255"):
        decorator(with_mask(60), policy="stop")
    guard = decorator(too_fast(), policy="skip")
    assert not guard.incidents and "no snapshot to go back to" in str(guard.alerts[0])
    with pytest.raises(TrainingStopped, match="max_rollbacks=0 is used up"):
        decorator(run := too_fast(), max_rollbacks=0)
    assert run.dice() > 0.9


@every_guard
def test_a_rise_without_large_updates_is_neither_run_again_nor_rolled_back(train):
    run, forward = slowly_ruined(), []
    run.network.register_forward_hook(lambda *_: forward.append(1))
    assert not train(run).incidents
    assert run.calls == len(forward) == run.steps


def test_weights_that_the_script_resets_are_no_collapse():
    run = Run(0, adam, steps=220)
    run.changes[150] = lambda: [m.reset_parameters() for m in run.network if isinstance(m, nn.Conv2d)]
    run.schedule = lambda step: 1 if step < 150 else 0.01
    guard = decorator(run)
    assert not guard.alerts and not guard.incidents


@pytest.mark.parametrize("mode", healthy.MODES)
@pytest.mark.parametrize("name", ["harder_data-sgd", "new_loss_term-adam", "gan-adam", *RISKY, healthy.BRAIN])
def test_a_healthy_run_is_left_alone(name, mode):
    assert healthy.judge(name, 0, mode, 60 if name == healthy.BRAIN else 240) is None


def test_a_run_that_is_recovering_from_its_first_lesion_is_not_rolled_back():
    run = HEALTHY["weighted_rare_lesions-sgd"](0, 1500)
    run.steps = 200
    assert not decorator(run).incidents


def test_an_unedited_gan_is_left_alone():
    run = HEALTHY["gan-sgd"](steps=200)
    guard = unedited(run)
    assert not guard.alerts and not guard.incidents
    assert_identical(run.network.state_dict(), HEALTHY["gan-sgd"](steps=200).train().network.state_dict())


@pytest.mark.parametrize(
    ("name", "mode", "words"),
    [
        ("half_dice_overflows-adam", "warn", "every gradient has been exactly 0"),
        ("half_dice_overflows-adam", "act", "overflowed float16 to Inf"),
        ("dead_units-adam", "warn", "The gradient reaches only 6.bias."),
        ("rate_of_zero-sgd", "act", "the learning rate has been 0"),
    ],
)
def test_a_stall_names_its_reason_once(name, mode, words, caplog):
    guard = decorator(FAULTY[name].make(), finite_faults=mode)
    assert said(guard.alerts) == [(35, "warned", "stall")] and not guard.incidents
    assert words in warnings_in(caplog)[0]
    if "float16" in words:
        assert "faulty.py" in guard.alerts[0].origin.source


def test_masks_that_all_hold_255_are_named():
    run = Run(0, adam, steps=60, loss=cross_entropy)
    run.labels *= 255
    (alert,) = decorator(run).alerts
    assert "The 'label' holds only 0 and 255" in str(alert)


def test_a_resumed_guard_knows_what_is_usual_and_keeps_its_cap(tmp_path):
    run = too_fast()
    state = decorator(run).state_dict()
    assert "case_" not in json.dumps(state, allow_nan=False)
    torch.save(state, tmp_path / "guard.pt")
    guard = StepGuard(network=run.network, optimizer=run.optimizer)
    guard.load_state_dict(torch.load(tmp_path / "guard.pt", weights_only=True))
    assert guard.state_dict() == state
    run.schedule, run.steps, run.loss = lambda step: 100, 60, cross_entropy
    spoil(run, True, 2, "label", lambda label: label.mul_(255)).train(guard(run.step))
    assert said(guard.incidents) == [(2, "skipped", "spike")] and run.dice() > 0.9


def test_the_state_does_not_grow():
    sizes = [len(json.dumps(decorator(Run(0, sgd, steps=steps)).state_dict())) for steps in (100, 600)]
    assert sizes[1] < 1.1 * sizes[0]


def test_the_update_of_a_network_with_many_tensors_is_estimated_from_some_of_them():
    torch.manual_seed(0)
    weights = [torch.randn(size) for size in (4000, 300, 20) * 100]
    movement, probe = Movement(), Probe()
    movement.before_update(weights)
    for weight in weights:
        weight.add_(0.1 * torch.randn_like(weight))
    movement.after_update(weights, probe)
    probe.read()
    assert movement.result() == (pytest.approx(0.1, rel=0.1), False)


@pytest.mark.parametrize("mode", healthy.MODES)
@pytest.mark.parametrize(("kind", "lr"), [(torch.optim.RMSprop, 0.01), (torch.optim.Adagrad, 0.1)])
def test_an_optimizer_whose_first_update_overshoots_is_left_alone(kind, lr, mode):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Linear(300, 1))
    guard = StepGuard(finite_faults=mode)
    step = guard(make_step(net, kind(net.parameters(), lr)))
    losses = [float(step((x, x[:, :1]))) for x in torch.rand(80, 16, 8) + 0.5]
    assert losses[1] > 30 * losses[0] > 60 * min(losses[-10:])
    assert not guard.alerts and not guard.incidents


def test_tiny_first_weights_may_be_outgrown_in_one_step():
    assert healthy.judge("small_first_weights-adam", 1, "act", 60) is None
