"""A NaN in a file makes a loss or a network raise. An unedited script trains on, as if it had not had that batch."""

import pytest
import torch
from monai.losses import DiceCELoss
from torch import nn
from torch.distributions import Normal
from torch.nn.functional import binary_cross_entropy, cross_entropy, mse_loss, one_hot
from torch.utils.data import DataLoader

from monai_nanguard import guard_training
from tests.cures.test_retry import Features, RetinaNet
from tests.guard.test_ranks import launch
from tests.support import NAN, assert_identical, state_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def plain():
    return nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))


def detector():
    return RetinaNet(2, num_classes=1, num_anchors=1, feature_extractor=Features())


def of_detector(net, image, label):
    return mse_loss(net(image)["classification"][0], label)


def one_hot_first(net, image, label):
    target = one_hot(label[:, 0].long(), 2).movedim(-1, 1).float()
    return mse_loss(net(image), target)


SCRIPTS = {
    "BCELoss": (plain, lambda net, x, y: nn.BCELoss()(net(x)[:, :1].sigmoid(), y)),
    "binary_cross_entropy": (plain, lambda net, x, y: binary_cross_entropy(net(x)[:, :1].sigmoid(), y)),
    "DiceCELoss": (plain, lambda net, x, y: DiceCELoss(to_onehot_y=True, softmax=True)(net(x), y)),
    "cross_entropy": (plain, lambda net, x, y: cross_entropy(net(x), y[:, 0].long())),
    "one_hot first": (plain, one_hot_first),
    "Normal": (plain, lambda net, x, y: -Normal(net(x)[:, :1], 1.0).log_prob(y).mean()),
    "svdvals": (plain, lambda net, x, y: torch.linalg.svdvals(net(x)[:, :1] - y).mean()),
    "RetinaNet": (detector, of_detector),
    "scripted RetinaNet": (lambda: torch.jit.script(detector()), of_detector),
}
CASES = [(script, "label") for script in SCRIPTS if "RetinaNet" not in script]
CASES += [(script, "image") for script in SCRIPTS if script not in ("DiceCELoss", "cross_entropy", "one_hot first")]
# Before a network's first call, nothing shows that the program trains.
CASES = [(*case, bad) for case in CASES for bad in ((5,) if case[0] == "one_hot first" else (1, 5))]


def cases(key=None, bad=0):
    images = torch.randn(8, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    made = [{"image": image, "label": (image > 0).float(), "name": f"case_{i}"} for i, image in enumerate(images)]
    if key:
        made[bad][key][0, 2, 2] = NAN
    return made


def train(script, data, wrap=lambda net: net):
    torch.manual_seed(0)
    make, loss = SCRIPTS[script]
    net = wrap(make())
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    for batch in DataLoader(data, 2):
        optimizer.zero_grad()
        loss(net, batch["image"], batch["label"]).backward()
        optimizer.step()
    return state_of(net, optimizer)


@pytest.mark.parametrize(("script", "key", "bad"), CASES)
def test_the_batch_costs_its_step_and_the_file_is_named(script, key, bad):
    data = cases(key, bad)
    with pytest.raises((RuntimeError, ValueError, IndexError, torch.jit.Error)):
        train(script, data)
    with guard_training() as guard:
        state = train(script, data)
    (incident,) = guard.incidents
    cause = "unknown" if (script, key) == ("Normal", "label") else "bad_input"  # No module gets that label.
    assert (incident.action, incident.cause, incident.files) == ("skipped", cause, [f"case_{bad}"])
    assert_identical(state, train(script, data[: bad - 1] + data[bad + 1 :]))
    with pytest.raises(ValueError, match="loc"):
        Normal(torch.tensor(NAN), 1.0)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_healthy_run_is_bit_identical(script):
    with guard_training() as guard:
        state = train(script, cases())
    assert not guard.incidents
    assert_identical(state, train(script, cases()))


def test_a_nan_that_the_network_makes_does_not_end_the_script_in_binary_cross_entropy(monkeypatch):
    def loss(net, image, label):
        return binary_cross_entropy((net(image)[:, :1] * (image / image)).sigmoid(), label)

    monkeypatch.setitem(SCRIPTS, "0/0", (plain, loss))
    data = cases()
    data[5]["image"][0, 2, 2] = 0
    with guard_training() as guard:
        state = train("0/0", data)
    assert [(incident.iteration, incident.action) for incident in guard.incidents] == [(3, "skipped")]
    assert_identical(state, train("0/0", data[:4] + data[6:]))


def test_an_error_that_the_nan_did_not_cause_reaches_the_script(monkeypatch):
    monkeypatch.setitem(SCRIPTS, "bug", (plain, lambda net, x, y: binary_cross_entropy(net(x).sigmoid(), y)))
    with pytest.raises(ValueError, match="target size"), guard_training():
        train("bug", cases("label", 1))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_no_score_is_computed_from_values_that_the_guard_made_up(with_gradients):
    net = plain()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with pytest.raises(IndexError, match="out of bounds"), guard_training(bad_cases="void"):
        for batch in DataLoader(cases(), 2):
            SCRIPTS["cross_entropy"][1](net, batch["image"], batch["label"]).backward()
            optimizer.step()
        net.eval()
        for batch in DataLoader(cases("label", 5), 2):
            with torch.set_grad_enabled(with_gradients):
                SCRIPTS["cross_entropy"][1](net, batch["image"], batch["label"])


def test_two_ranks_skip_the_batch_that_one_cannot_take(tmp_path):
    code, output = launch("all", tmp_path, module="tests.loops.two_ranks")
    assert code == 0, output
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert len(first) == 3
    for script, (skipped, weights, wanted) in first.items():
        assert skipped == second[script][0] == 1
        assert_identical(weights, wanted)
        assert_identical(weights, second[script][1])
