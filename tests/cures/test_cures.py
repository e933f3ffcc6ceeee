"""A fault that keeps coming back is cured with no option set, and the run ends as well as with the fix by hand."""

import gc
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from monai_nanguard import StepGuard, TrainingStopped
from monai_nanguard.incidents.job import read_job
from monai_nanguard.incidents.verdict import judge
from tests.cures.faults import FAULTS, Gate, Length, Program, Training, data, error, network, score_by_hand
from tests.support import assert_identical, state_of, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
ENTRIES = ("unedited", "block", "function", "engine", "lightning")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_cured(fault, entry, where=None, most_lost=11, **setting):
    training = Training(fault.broken, **setting)
    guard = getattr(training, entry)()
    (fix,) = guard.fixes
    assert (fix.action, fix.evidence["fix"]) == ("fixed", fault.kind)
    assert (where or fault.where) in fix.evidence["where"].replace("'net.", "'").replace("'_orig_mod.", "'")
    assert len(guard.incidents) <= most_lost and {one.action for one in guard.incidents} == {"skipped"}
    assert training.score() > score_by_hand(fault, **{**setting, "wrap": lambda net: net}) - 0.02
    assert {weight.dtype for weight in training.net.state_dict().values()} == {torch.float32}
    return guard


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_ruins_an_unguarded_run(name):
    training = Training(FAULTS[name].broken)
    with suppress(torch.linalg.LinAlgError):
        training.plain()
    assert not training.score() > 0.5


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", FAULTS)
def test_in_each_entry_point(name, entry):
    assert_cured(FAULTS[name], entry)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", ["module overflows", "loss overflows", "root"])
def test_with_accumulation(name, entry):
    assert_cured(FAULTS[name], entry, accumulate=3)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", ["module overflows", "loss overflows", "root", "root in a module"])
def test_under_a_scaler(name, entry):
    fault = FAULTS[name]
    fault = replace(fault, broken=replace(fault.broken, is_half=True), by_hand=replace(fault.by_hand, is_half=True))
    if name == "root in a module":
        fault = replace(fault, by_hand=replace(fault.by_hand, network=lambda: network(lambda: Length(1e-4))))
    assert_cured(fault, entry, scale=2.0**10)


@pytest.mark.parametrize("entry", ["unedited", "engine"])
@pytest.mark.parametrize(("name", "where"), [("module overflows", "network"), ("root in a module", "sqrt")])
def test_a_scripted_network(name, where, entry):
    assert_cured(FAULTS[name], entry, where, wrap=torch.jit.script)


@pytest.mark.parametrize("entry", ["unedited", "engine"])
@pytest.mark.parametrize("name", ["module overflows", "root in a module", "root"])
def test_a_compiled_network(name, entry):
    torch.compiler.reset()
    guard = assert_cured(FAULTS[name], entry, wrap=lambda net: torch.compile(net, backend="aot_eager"))
    assert ("uncompiled" in guard.fixes[0].evidence["outcome"]) == (name != "root")


def test_the_guard_of_a_cured_fold_may_be_collected_while_the_next_network_is_compiled():
    torch.compiler.reset()
    guards = [Training(FAULTS["module overflows"].broken).function()]
    assert guards[0].fixes

    def backend(graph, inputs):
        guards.clear()
        gc.collect()
        return graph

    net, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2)
    assert torch.equal(torch.compile(net, backend=backend)(x), net(x)) and not guards


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["module overflows", "root in a module"])
def test_under_activation_checkpointing(name, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self.head(checkpoint(self.middle, self.stem(x), use_reentrant=reentrant))

    assert_cured(
        FAULTS[name],
        "engine",
        FAULTS[name].where.removesuffix(" at"),
        wrap=lambda net: Checkpointed(OrderedDict(net.named_children())),
    )


def test_on_the_device(device):
    for name in ("module overflows", "loss overflows", "root"):
        assert_cured(FAULTS[name], "engine", device=device)


def test_two_faults_get_a_cure_each():
    training = Training(replace(FAULTS["module overflows"].broken, loss=FAULTS["root"].broken.loss))
    guard = training.unedited()
    assert [fix.evidence["fix"] for fix in guard.fixes] == ["precision", "gradient"] and training.score() > 0.97


def test_a_rare_fault_is_only_skipped():
    batches = data()
    for number, (_, target) in enumerate(batches):
        target[:, 3] = 1
        target[0, 3] = number % 12 > 0
    guard = Training(FAULTS["root"].broken, batches=batches).engine()
    assert len(guard.incidents) == 13 and not guard.fixes


@pytest.mark.parametrize("policy", ["skip", "stop"])
def test_the_other_policies_cure_nothing(policy):
    training = Training(FAULTS["root"].broken)
    guard = StepGuard(network=training.net, optimizer=training.optimizer, policy=policy)
    with suppress(TrainingStopped):
        training.function(guard)
    assert guard.incidents and not guard.fixes and training.score() < 0.9


BUGS = {
    "a log of logits": lambda pred, y: -((1 - pred).square() * pred.log()).mean(),
    "0 by 0": lambda pred, y: (error(pred, y).square() / y[:, 3:]).mean(),
}


@pytest.mark.parametrize("options", [{}, {"repair_gradients": True}])
@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize("name", BUGS)
def test_a_bug_in_the_forward_pass_is_never_cured(name, is_half, options):
    training = Training(Program(loss=BUGS[name], is_half=is_half))
    guard = StepGuard(network=training.net, optimizer=training.optimizer, **options)
    with suppress(TrainingStopped):
        training.function(guard)
    first = guard.incidents[0]
    assert not guard.fixes and (first.action, first.cause, first.origin.phase) == ("skipped", "unstable_op", "forward")
    assert "repaired" not in {incident.action for incident in guard.incidents}


def test_a_cured_operator_still_fails_on_a_negative_value_and_on_a_nan_input():
    batches = data()
    batches[100][0][0, 0] = torch.nan
    batches[120][1][0, 3] = -1

    def loss(pred, target):
        return (error(pred, target).square().sum(1) * target[:, 3]).sqrt().mean()

    guard = Training(Program(loss=loss), batches=batches).engine()
    late = [(one.iteration, one.action, one.cause) for one in guard.incidents if one.iteration > 50]
    assert len(guard.fixes) == 1 and late == [(101, "skipped", "bad_input"), (121, "skipped", "unstable_op")]


def test_repair_gradients_loses_no_step():
    training = Training(FAULTS["power"].broken)
    guard = training.engine(repair_gradients=True)
    assert {one.action for one in guard.incidents} == {"repaired"}
    assert training.score() > score_by_hand(FAULTS["power"]) - 0.01


@pytest.mark.parametrize("entry", ["unedited", "engine"])
def test_a_healthy_run_in_float16_is_bit_identical(entry):
    plain, guarded = (Training(FAULTS["module overflows"].by_hand, scale=2.0**20) for _ in range(2))
    plain.plain()
    assert not getattr(guarded, entry)().fixes
    assert_identical(*(state_of(one.net, one.optimizer, one.scaler) for one in (plain, guarded)))


def test_no_hook_outlasts_the_run():
    call, training = nn.Module.__call__, Training(FAULTS["module overflows"].broken)
    assert training.unedited().fixes and nn.Module.__call__ is call
    assert training.loss_of(training.batches[0]).isnan() and type(training.net.middle) is Gate


@pytest.mark.parametrize("name", ["module overflows", "loss overflows", "root"])
def test_a_resumed_run_has_the_cure_from_its_first_step(name, tmp_path):
    torch.save(Training(FAULTS[name].broken).function().state_dict(), tmp_path / "guard.pt")
    training = Training(FAULTS[name].broken)
    guard = StepGuard(network=training.net, optimizer=training.optimizer)
    guard.load_state_dict(torch.load(tmp_path / "guard.pt"))
    training.function(guard)
    assert not guard.incidents and [fix.evidence["fix"] for fix in guard.fixes] == [FAULTS[name].kind]
    assert training.score() > 0.97


def test_a_cure_is_told_once_with_its_edit_and_does_not_spoil_the_verdict(caplog, tmp_path):
    Training(FAULTS["root"].broken, batches=data(60)).unedited(output_dir=tmp_path)
    (told,) = [text for text in warnings_in(caplog) if "From now on" in text]
    assert "faults.py" in told and "clamp_min(1e-8).sqrt()" in told
    verdict = judge([read_job(tmp_path)])
    assert not verdict.reasons and not verdict.files and [fix.kind for fix in verdict.fixes] == ["gradient"]
