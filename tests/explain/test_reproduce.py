"""A state that `save_state` saved gives the same incident again, from fresh weights."""

import dataclasses
import linecache
import random
import subprocess
import sys
import traceback
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.data import MetaTensor, list_data_collate
from monai.engines import IterationEvents, SupervisedEvaluator, SupervisedTrainer
from torch import nn
from torch.optim import SGD, Adam

from monai_nanguard import NanGuard, NanGuardError, StepGuard, replay_incident
from tests.explain.faults import FAULTS, Root
from tests.explain.test_cause import first_incident, step_of
from tests.support import NAN, assert_identical, make_batches, make_net, make_step, make_trainer, state_of

mse = nn.functional.mse_loss


def same(replayed, incident):
    assert (replayed.cause, replayed.origin, replayed.samples) == (incident.cause, incident.origin, incident.samples)
    assert (replayed.iteration, replayed.action) == (incident.iteration, "replayed")


def file_of(incident):
    return Path(incident.evidence["output_dir"], incident.evidence["state_file"])


def last_line(error):
    return traceback.extract_tb(error.__traceback__)[-1]


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.cause != "transient"])
def test_every_kind_of_fault_comes_again(name, tmp_path):
    fault = FAULTS[name]
    incident = first_incident(fault, output_dir=tmp_path, save_state=True)
    torch.manual_seed(99)
    net = fault.network()
    step = step_of(fault, net, fault.optimizer(net.parameters()))
    same(replay_incident(file_of(incident), step, network=net), incident)

    if incident.origin and incident.origin.source:
        with pytest.raises(NanGuardError, match=incident.cause) as caught:
            replay_incident(file_of(incident), step, network=net, raise_at_origin=True)
        stopped = last_line(caught.value)
        assert f"{stopped.filename}:{stopped.lineno}" == incident.origin.source


def drawn_fault(seed, device="cpu", amp=False):
    """Whether a step fails depends on its dropout mask, its weights, and Python's and NumPy's random numbers."""
    net = make_net(seed, dropout=0.5, device=device)
    optimizer = Adam(net.parameters(), 0.01)
    scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=64.0, growth_interval=3, enabled=amp)

    def step(image, label):
        optimizer.zero_grad()
        with torch.autocast(torch.device(device).type, torch.float16, enabled=amp):
            pred = net(image).float()
        digits = (pred.detach().sum() * 100 + 7 * random.random() + 7 * np.random.rand()).floor() % 7
        loss = mse(pred, label) + digits.log()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step, net, optimizer, scaler


def run_drawn_fault(folder, device="cpu", amp=False):
    random.seed(0)
    np.random.seed(0)
    step, net, optimizer, scaler = drawn_fault(0, device, amp)
    guard, states = StepGuard(output_dir=folder, save_state=True, finite_faults="warn"), []
    for batch in make_batches(60, device=device):
        states.append(state_of(net, optimizer, scaler))
        guard(step)(*batch)
    return guard.incidents[0], states[guard.incidents[0].iteration - 1]


@pytest.mark.parametrize("amp", [False, True])
def test_random_numbers_and_all_state_are_those_before_the_step(amp, device, tmp_path):
    incident, before = run_drawn_fault(tmp_path, device, amp)
    assert incident.iteration > 1 and incident.origin.op == "log"
    for seed in range(1, 4):
        step, net, optimizer, scaler = drawn_fault(seed, device, amp)
        net.eval()
        draws = torch.get_rng_state(), random.getstate()
        same(replay_incident(file_of(incident), step, network=net), incident)
        assert_identical(state_of(net, optimizer, scaler), before)
        assert_identical((torch.get_rng_state(), random.getstate()), draws)


def test_the_printed_line_works_in_a_fresh_process(tmp_path):
    incident, _ = run_drawn_fault(tmp_path, amp=True)
    line = str(incident).partition("Replay: ")[2].partition("\n")[0]
    script = f"import monai_nanguard, {__name__} as m\nstep, network, *_ = m.drawn_fault(5, amp=True)\n{line}"
    script = script.replace(__name__, "tests.explain.test_reproduce")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 1 and f"Origin: {incident.origin}" in done.stderr
    assert "digits.log()" in done.stderr.rpartition('  File "')[2]


def test_a_file_from_one_device_is_replayed_on_another(device, tmp_path):
    def build(where, seed):
        net = nn.Sequential(make_net(seed), Root()).to(where)
        return make_step(net, Adam(net.parameters())), net

    for there, here in ((device, "cpu"), ("cpu", device)):
        guard = StepGuard(output_dir=tmp_path, save_state=True)
        guard(build(there, 0)[0])(make_batches(1, device=there)[0])
        step, net = build(here, 1)
        same(replay_incident(file_of(guard.incidents[0]), step, network=net), guard.incidents[0])


def test_saving_changes_no_run_and_keeps_three_distinct_incidents(tmp_path, device):
    def run(**options):
        net = make_net(dropout=0.3, device=device)
        optimizer, guard = Adam(net.parameters()), StepGuard(**options)
        terms = {2: torch.log, 3: torch.log2, 4: torch.log, 5: torch.log10, 7: torch.reciprocal}
        for number, batch in enumerate(make_batches(10, device=device), 1):
            term = terms.get(number, torch.abs)
            guard(make_step(net, optimizer, lambda p, y, term=term: mse(p, y) + term(p.detach() * 0).sum()))(batch)
        return guard, state_of(net, optimizer)

    guard, state = run(output_dir=tmp_path, save_state=True)
    assert_identical(state, run()[1])
    assert [incident.iteration for incident in guard.incidents if "state_file" in incident.evidence] == [2, 3, 5]
    assert {file.stat().st_mode & 0o077 for file in (tmp_path / "states").iterdir()} == {0}
    assert len(list((tmp_path / "states").iterdir())) == 3


def test_the_weights_are_those_before_an_update_that_was_made(tmp_path):
    def build(seed):
        net = make_net(seed)
        return make_step(net, SGD(net.parameters(), 0.1), lambda p, y: mse(p, y) + (p.detach() * 0).log().sum()), net

    step, net = build(0)
    before, guard = state_of(net), StepGuard(output_dir=tmp_path, save_state=True)
    guard(lambda batch: step(batch))(make_batches(1)[0])
    assert_identical(torch.load(file_of(guard.incidents[0]), weights_only=True)["networks"][0], dict(before[0]))


Pair = namedtuple("Pair", "image label")


@dataclasses.dataclass
class Case:
    image: torch.Tensor
    spacing: tuple


def volumes():
    affine = torch.diag(torch.tensor([2.0, 3.0, 4.0, 1.0]))
    cases = [{"image": MetaTensor(torch.rand(1, 2, 2, 2), affine, {"filename_or_obj": name})} for name in "ab"]
    cases[1]["image"][0, 0, 0, 0] = NAN
    return list_data_collate(cases)


@pytest.mark.parametrize(
    ("batch", "image_of"),
    [
        (volumes(), lambda batch: batch["image"] * batch["image"][1].affine[2, 2].item()),
        (Pair(torch.full((2, 2), NAN), None), lambda batch: batch.image),
        (Case(torch.full((2, 2), NAN), (1, 2)), lambda batch: batch.image * {(1, 2): 1}[batch.spacing]),
        (
            {"data": np.full((2, 2), NAN, "float32"), "target": [torch.ones(2, 2)], "keys": np.array(["a", "b"])},
            lambda batch: torch.from_numpy(batch["data"]) * batch["keys"].size,
        ),
    ],
    ids=["MetaTensor", "named tuple", "dataclass", "NumPy"],
)
def test_the_batch_keeps_its_types_names_and_affines(batch, image_of, tmp_path):
    net, seen, guard = nn.Linear(2, 1), [], StepGuard(output_dir=tmp_path, save_state=True)
    step = guard(lambda batch: seen.append(image_of(batch)) or net(seen[-1]).sum())
    step(batch)
    same(replay_incident(file_of(guard.incidents[0]), step, network=net), guard.incidents[0])
    torch.testing.assert_close(seen[-1], seen[0], equal_nan=True)
    assert type(seen[-1]) is type(seen[0]) and guard.incident_count == 1


def log_loss(pred, label):
    return mse(pred, label) + label.abs().sum().log()


def monai_engine(kind, net, data):
    if kind is SupervisedEvaluator:
        return kind("cpu", data, nn.Sequential(net, Logarithm()))
    return kind("cpu", 1, data, net, Adam(net.parameters()), log_loss)


class Logarithm(nn.Module):
    def forward(self, x):
        return (x * 0).log() * 0


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("kind", ["ignite", SupervisedTrainer, SupervisedEvaluator])
def test_an_engine_is_replayed_without_its_handlers(kind, guarded, tmp_path):
    batches = [(x, y * (number != 3)) for number, (x, y) in enumerate(make_batches(4), 1)]

    def build(seed):
        net = make_net(seed)
        if kind == "ignite":
            return make_trainer(net, Adam(net.parameters()), log_loss), net
        engine = monai_engine(kind, net, [{"image": x, "label": y} for x, y in batches])
        return engine, engine.network

    engine, _ = build(0)
    guard = NanGuard(output_dir=tmp_path, save_state=True).attach(engine)
    engine.run(batches) if kind == "ignite" else engine.run()
    (engine, net), calls = build(1), []
    other = NanGuard().attach(engine) if guarded else NanGuard()
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: calls.append(1))
    if kind != "ignite":
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, lambda: calls.append(1))
    same(replay_incident(file_of(guard.incidents[0]), engine, network=net), guard.incidents[0])
    assert guard.incidents[0].origin.op == "log"
    assert (calls, other.incidents, engine.state.iteration) == ([], [], 0)


def saved_root(folder, wrap=lambda net: net):
    net, guard = wrap(nn.Sequential(make_net(), Root())), StepGuard(output_dir=folder, save_state=True)
    guard(make_step(net, Adam(net.parameters())))(make_batches(1)[0])
    return file_of(guard.incidents[0])


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda net: torch.compile(net, backend="eager")])
def test_a_file_from_a_wrapped_network_fits_the_plain_one(wrap, tmp_path):
    net = nn.Sequential(make_net(1), Root())
    incident = replay_incident(saved_root(tmp_path, wrap), make_step(net, Adam(net.parameters())), network=net)
    assert incident.origin.op == "SqrtBackward0"


def test_a_debugger_finds_the_values_at_the_failing_line(tmp_path):
    net = nn.Sequential(make_net(1), Root())
    with pytest.raises(NanGuardError) as caught:
        replay_incident(saved_root(tmp_path), make_step(net, Adam(net.parameters())), network=net, raise_at_origin=True)
    frame, line = list(traceback.walk_tb(caught.value.__traceback__))[-1]
    assert ".sqrt()" in linecache.getline(frame.f_code.co_filename, line) and frame.f_locals["x"].shape == (6, 1)


def test_a_fault_of_the_optimizer_stops_at_its_call(tmp_path):
    fault = FAULTS["Adam with eps=0"]
    incident, net = first_incident(fault, output_dir=tmp_path, save_state=True), fault.network()
    with pytest.raises(NanGuardError, match="eps=0") as caught:
        step = step_of(fault, net, fault.optimizer(net.parameters()))
        replay_incident(file_of(incident), step, network=net, raise_at_origin=True)
    assert last_line(caught.value).line == "optimizer.step()"


def test_a_step_that_has_been_fixed_is_finite(tmp_path):
    net = nn.Sequential(make_net(1), nn.Identity())
    step = make_step(net, Adam(net.parameters()))
    incident = replay_incident(saved_root(tmp_path), step, network=net, raise_at_origin=True)
    assert incident.cause == "transient" and "the step is finite" in str(incident)
    assert_identical(state_of(net[0]), state_of(make_net()))


def torn(path):
    path.write_bytes(path.read_bytes()[:-200])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path, parts: path.unlink(), "is no file"),
        (lambda path, parts: torn(path), "incomplete or damaged"),
        (lambda path, parts: torch.save({**torch.load(path), "format": 2}, path), "upgrade"),
        (lambda path, parts: torch.save(make_net().state_dict(), path), "save_state=True"),
        (lambda path, parts: parts["network"][0].__setitem__(4, nn.Linear(8, 2)), r"0.4.weight has shape \(2, 8\)"),
        (lambda path, parts: parts["network"].append(nn.Linear(1, 1)), "the file has no 2.weight"),
        (lambda path, parts: parts["network"][0].__setitem__(1, nn.Identity()), "the network has no 0.1.weight"),
        (lambda path, parts: parts.update(optimizer=SGD(parts["network"].parameters(), 0.1)), "does not fit this SGD"),
    ],
)
def test_a_file_that_cannot_be_used_changes_nothing(spoil, words, tmp_path):
    path, net = saved_root(tmp_path), nn.Sequential(make_net(1), Root())
    parts = {"network": net, "optimizer": Adam(net.parameters())}
    spoil(path, parts)
    before = state_of(*parts.values()), torch.get_rng_state()
    with pytest.raises(NanGuardError, match=words):
        replay_incident(path, make_step(*parts.values()), **parts)
    assert_identical((state_of(*parts.values()), torch.get_rng_state()), before)


def test_a_step_that_needs_other_arguments_is_told_how(tmp_path):
    net = nn.Sequential(make_net(1), Root())
    with pytest.raises(NanGuardError, match="functools.partial"):
        replay_incident(saved_root(tmp_path), lambda image, label, epoch: 0, network=net)


def test_the_state_of_an_inline_loop_is_replayed_with_its_lines_as_a_function(tmp_path):
    def build(seed):
        net = nn.Sequential(make_net(seed, dropout=0.3), Root())
        optimizer = Adam(net.parameters())

        def lines(batch):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                pred = net(batch[0])
            assert not torch.is_autocast_enabled("cpu")
            mse(pred.float(), batch[1]).backward()
            optimizer.step()

        return lines, net

    (lines, _), (batch,), guard = build(0), make_batches(1), StepGuard(output_dir=tmp_path, save_state=True)
    with guard.step(batch):
        lines(batch)
    lines, net = build(1)
    same(replay_incident(file_of(guard.incidents[0]), lines, network=net), guard.incidents[0])
