import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn, optim

from tests.checkpoints.layouts import LAYOUTS, by_torch, trained
from tests.support import INF, NAN, assert_identical, make_batches, make_net, make_step

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("nanguard")]


def spoiled(kind=optim.Adam, key="exp_avg_sq", **options):
    net, optimizer = trained(kind, **options)
    net[1].running_mean[2] = NAN
    optimizer.state[net[0].weight][key][0] = INF
    return net, optimizer


def resumed(path, kind=optim.Adam, **options):
    net, saved = make_net(1), torch.load(path)
    optimizer = kind(net.parameters(), lr=0.01, **options)
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return net, optimizer


@pytest.mark.parametrize("save", LAYOUTS)
def test_the_copy_is_sound_and_loads_and_the_input_is_untouched(nanguard, save):
    path = save(*spoiled())
    before = path.read_bytes()
    assert "--repair OUT" in nanguard("checkpoint", path).out
    status, out, _ = nanguard("checkpoint", path, "--repair", "out/copy.pt")
    assert status == 0 and "must train before inference" in out
    assert "running statistics of 1 layer." in out and "all moments of 1 parameter." in out
    assert path.read_bytes() == before and os.listdir("out") == ["copy.pt"]
    assert nanguard("checkpoint", "out/copy.pt").status == 0
    assert torch.load("out/copy.pt", weights_only=False).keys() == torch.load(path, weights_only=False).keys()
    if before.startswith(b"PK"):
        with zipfile.ZipFile("out/copy.pt") as archive:
            assert archive.testzip() is None


@pytest.mark.parametrize(
    ("kind", "key", "options"),
    [
        (optim.Adam, "exp_avg_sq", {"amsgrad": True}),
        (optim.AdamW, "exp_avg", {"fused": True}),
        (optim.NAdam, "exp_avg_sq", {}),
        (optim.RAdam, "exp_avg_sq", {}),
        (optim.Adamax, "exp_inf", {}),
        (optim.Adadelta, "acc_delta", {}),
        (optim.Adagrad, "sum", {}),
        (optim.Adafactor, "row_var", {}),
        (optim.RMSprop, "square_avg", {"centered": True, "momentum": 0.9}),
        (optim.SGD, "momentum_buffer", {"momentum": 0.99, "nesterov": True}),
    ],
)
def test_what_was_bad_starts_afresh_and_all_else_goes_on(nanguard, kind, key, options):
    assert nanguard("checkpoint", by_torch(*spoiled(kind, key, **options)), "--repair", "copy.pt").status == 0
    net, optimizer = trained(kind, **options)
    net[1].running_mean[2], net[1].running_var[2] = 0.0, 1.0
    optimizer.state[net[0].weight] = kind(net.parameters(), lr=0.01, **options).state[net[0].weight]
    repaired = resumed("copy.pt", kind, **options)
    for batch in make_batches(3):
        make_step(net, optimizer)(batch)
        make_step(*repaired)(batch)
    assert_identical(repaired[0].state_dict(), net.state_dict())


def test_the_copy_predicts_well_once_it_has_trained(nanguard):
    def error(net):
        x, y = make_batches(1, size=200)[0]
        return nn.functional.mse_loss(net.eval()(x), y).item()

    net, optimizer = trained(steps=200)
    healthy = error(net)
    net[1].running_var.neg_()
    assert nanguard("checkpoint", by_torch(net, optimizer), "--repair", "copy.pt").status == 0
    net, optimizer = resumed("copy.pt")
    at_first = error(net)
    for batch in make_batches(200)[-60:]:
        make_step(net, optimizer)(batch)
    assert error(net) < min(1.5 * healthy, at_first)


def test_a_view_is_reset_without_its_neighbours(nanguard):
    flat = torch.tensor([NAN, 2, 3, 4, 5, 6])
    net = {"running_mean": flat[::3], "running_var": flat[1::3], "weight": flat[2::3]}
    torch.save({"net": net, "state": {0: {"exp_avg": torch.zeros(2)}}, "param_groups": []}, "flat.pt")
    assert nanguard("checkpoint", "flat.pt", "--repair", "copy.pt").status == 0
    assert [tensor.tolist() for tensor in torch.load("copy.pt")["net"].values()] == [[0, 4], [1, 5], [3, 6]]


def test_bad_weights_are_refused(nanguard):
    net, optimizer = spoiled()
    net[4].bias.data[0] = NAN
    status, out, _ = nanguard("checkpoint", by_torch(net, optimizer), "--repair", "copy.pt")
    assert status == 1 and "Wrote nothing. Bad weights cannot be repaired" in out and os.listdir() == ["model.pt"]


def test_state_that_does_not_start_at_zero_is_refused(nanguard):
    status, out, _ = nanguard("checkpoint", by_torch(*spoiled(optim.Rprop, "prev")), "--repair", "copy.pt")
    assert status == 1 and "with a new optimizer" in out and os.listdir() == ["model.pt"]


def test_a_sound_file_is_copied_as_it_is_and_as_private(nanguard):
    path = by_torch(*trained())
    path.chmod(0o600)
    status, out, _ = nanguard("checkpoint", path, "--repair", "copy.pt")
    assert status == 0 and "nothing to repair" in out
    assert (Path("copy.pt").read_bytes(), Path("copy.pt").stat().st_mode) == (path.read_bytes(), path.stat().st_mode)


def test_no_file_is_ever_overwritten(nanguard):
    path = by_torch(*spoiled())
    os.symlink(path, "soft.pt")
    os.link(path, "hard.pt")
    shutil.copy(path, "other.pt")
    before = path.read_bytes()
    for target in (path, path.absolute(), "soft.pt", "hard.pt", "other.pt", ".", "other.pt/copy.pt"):
        status, _, err = nanguard("checkpoint", path, "--repair", target)
        assert status == 2 and "Choose another" in err
    assert "takes one checkpoint" in nanguard("checkpoint", path, "other.pt", "--repair", "copy.pt").err
    assert [file.read_bytes() for file in Path().iterdir()] == [before] * 4


def test_only_the_bad_channels_of_running_statistics_are_reset(nanguard):
    net, optimizer = trained(optim.Adam)
    wanted = {key: value.clone() for key, value in net.state_dict().items()}
    net[1].running_mean[2], net[1].running_var[5] = NAN, -1.0
    wanted["1.running_mean"][[2, 5]], wanted["1.running_var"][[2, 5]] = 0.0, 1.0
    assert nanguard("checkpoint", by_torch(net, optimizer), "--repair", "copy.pt").status == 0
    assert_identical(resumed("copy.pt")[0].state_dict(), wanted)


def test_running_statistics_are_not_repaired_in_a_file_that_is_for_inference(nanguard):
    torch.save(spoiled()[0].state_dict(), "model.pt")
    assert "--repair" not in nanguard("checkpoint", "model.pt").out
    status, out, _ = nanguard("checkpoint", "model.pt", "--repair", "copy.pt")
    assert status == 1 and "no optimizer state" in out and not os.path.exists("copy.pt")
