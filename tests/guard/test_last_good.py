"""What a stop leaves behind, and what every guard tells its user."""

import numpy as np
import pytest
import torch
from torch.optim import Adam

from monai_nanguard import NanGuard, StepGuard, TrainingStopped, guard_training
from tests.support import NAN, assert_identical, is_finite, make_batches, make_net, make_step, state_of, warnings_in


def stopped(folder, device="cpu", ruin_at=(), bad=(), **options):
    net, guard = make_net(device=device), StepGuard(output_dir=folder, **options)
    optimizer, scaler = Adam(net.parameters(), np.float64(0.01)), torch.amp.GradScaler(torch.device(device).type, 4.0)

    @guard
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale((net(x) - y).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(TrainingStopped) as raised:
        for iteration, batch in enumerate(make_batches(9, bad, device), 1):
            if iteration in ruin_at:
                net[0].bias.data.fill_(NAN)
            step(*batch)
    return guard, (net, optimizer, scaler), str(raised.value)


def test_a_run_resumes_from_last_good_with_its_factor(tmp_path, device):
    guard, parts, message = stopped(tmp_path, device, ruin_at={3, 7}, max_rollbacks=1, snapshot_every=2)
    saved = torch.load(tmp_path / "last_good.pt", weights_only=True)
    assert (saved["format"], saved["iteration"]) == (1, 5) and f"Saved: {tmp_path / 'last_good.pt'}" in message

    net, resumed = make_net(1, device=device), NanGuard()
    fresh = net, Adam(net.parameters()), torch.amp.GradScaler(device.type)
    for part, key in zip(fresh, ("networks", "optimizers", "scalers"), strict=True):
        part.load_state_dict(saved[key][0])
    resumed.load_state_dict(saved["guard"])
    assert_identical(state_of(*fresh), state_of(*parts))
    assert resumed.metrics == guard.metrics == {"skipped": 0, "rolled_back": 1, "alerts": 0, "lr_factor": 0.5}


def test_it_never_replaces_another_runs(tmp_path):
    names = [stopped(tmp_path, bad={n}, policy="stop")[0].incidents[0].evidence["last_good_file"] for n in (2, 3, 4)]
    assert names == ["last_good.pt", "last_good_2.pt", "last_good_3.pt"]
    assert [torch.load(tmp_path / name)["iteration"] for name in names] == [1, 2, 3]
    assert is_finite(torch.load(tmp_path / names[0])) and not list(tmp_path.glob("*.partial"))


def test_it_is_never_written_from_a_non_finite_state(tmp_path):
    *_, message = stopped(tmp_path, ruin_at={2}, policy="skip")
    assert "no finite state or snapshot" in message and not list(tmp_path.glob("*.pt"))


@pytest.mark.parametrize(
    ("key", "batch", "name"),
    [
        ("patient", lambda x, y: {"image": x, "label": y, "patient": torch.arange(100, 106), "name": ["a"] * 6}, "101"),
        (2, lambda x, y: (x, y, torch.arange(6) * 7), "7"),
        (None, lambda x, y: {"data": x, "target": y, "keys": np.array([f"la_{i}" for i in range(6)])}, "la_1"),
    ],
)
def test_name_key_names_the_samples(key, batch, name):
    guard = StepGuard(name_key=key)
    guard(lambda batch: NAN)(batch(*make_batches(1, {1})[0]))
    assert [sample.name for sample in guard.incidents[0].samples] == [name]


def test_on_incident_hears_of_each_and_cannot_end_the_run(caplog):
    net, heard = make_net(), []
    guard = StepGuard(
        on_incident=lambda incident: heard.append((incident.iteration, guard.metrics["skipped"])) or 1 / 0
    )
    step = guard(make_step(net, Adam(net.parameters())))
    assert [step(batch) is None for batch in make_batches(3, {1, 2})] == [True, True, False]
    assert heard == [(1, 1), (2, 2)]
    assert sum("on_incident raised" in message for message in warnings_in(caplog)) == 1


@pytest.mark.parametrize("policy", ["rollback", "skip"])
def test_weights_that_have_diverged_are_not_handed_over_as_good(policy, tmp_path):
    net = make_net()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with pytest.raises(KeyError), guard_training(output_dir=tmp_path, policy=policy, finite_faults="ignore"):
        for batch in make_batches(3):
            make_step(net, optimizer)(batch)
        net[0].weight.data.mul_(1e9)
        raise KeyError("the script's own")
    largest = torch.load(tmp_path / "last_good.pt")["networks"][0]["0.weight"].abs().max()
    assert (largest < 10) == (policy == "rollback")
