"""A call that overflows float16 is made again in float32, where skipping it would end a script or lose a case."""

import pytest
import torch
from ignite.engine import Engine
from ignite.metrics import MeanSquaredError
from monai.apps.detection.networks.retinanet_network import RetinaNet
from torch import nn
from torch.utils.data import DataLoader

from monai_nanguard import NanGuard, guard_training
from tests.cures.faults import Gate, GateInFloat32, data, network

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Features(nn.Module):
    """Was trained in float32, where its large inner values did no harm. They pass 65,504 on a bright image."""

    def __init__(self):
        super().__init__()
        self.out_channels = 8
        self.stem, self.norm = nn.Conv2d(1, 8, 1), nn.BatchNorm2d(8)
        self.stem.weight.data *= 2e4

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"0": self.norm(self.stem(images))}


def train_detector(scripted, is_half=True):
    """Returns the network, and the share of cells in which it is right about a nodule."""
    torch.manual_seed(0)
    net = RetinaNet(2, num_classes=1, num_anchors=1, feature_extractor=Features())
    net = torch.jit.script(net) if scripted else net
    optimizer, scaler = torch.optim.Adam(net.parameters(), 0.02), torch.amp.GradScaler("cpu", 256.0)
    nodules = (torch.rand(60, 2, 1, 8, 8) > 0.7).float()
    batches = [{"image": one * (9 if index % 2 else 1), "label": one} for index, one in enumerate(nodules)]
    for batch in DataLoader(batches, batch_size=None):
        with torch.autocast("cpu", torch.float16, enabled=is_half):
            logits = net(batch["image"])["classification"][0]
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch["label"])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return net, ((logits > 0) == batch["label"]).float().mean().item()


@pytest.mark.parametrize("scripted", [False, True])
def test_monais_retinanet_survives_an_overflow_in_an_unedited_loop(scripted):
    with pytest.raises((ValueError, torch.jit.Error), match="cls_logits is NaN or Inf"):
        train_detector(scripted)
    wide, wanted = train_detector(scripted, is_half=False)
    with guard_training() as guard:
        net, score = train_detector(scripted)
    assert wanted > 0.95 and score > wanted - 0.02 and not guard.incidents
    (fix,) = guard.fixes
    assert fix.evidence["fix"] == "precision" and "RetinaNet" in fix.evidence["where"]
    ours, theirs = net.feature_extractor.norm, wide.feature_extractor.norm
    assert ours.num_batches_tracked == 60 and torch.allclose(ours.running_var, theirs.running_var, rtol=0.01)


def test_a_raise_that_float32_does_not_cure_reaches_the_script():
    class Raising(nn.Linear):
        def forward(self, x):
            if not (logits := super().forward(x).log()).isfinite().all():
                raise ValueError("The logits hold NaN.")
            return logits

    net = Raising(8, 3)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with pytest.raises(ValueError, match="The logits hold NaN"), guard_training() as guard:
        for x, _ in DataLoader(data(3), batch_size=None):
            with torch.autocast("cpu", torch.float16):
                net(x).sum().backward()
            optimizer.step()
    assert not guard.fixes and guard.incidents[0].origin.op == "log"


def overflowing_and_sound():
    nets = network(Gate).eval(), network(GateInFloat32).eval()
    nets[1].load_state_dict(nets[0].state_dict())
    return nets


@torch.no_grad()
def predict(net, x):
    with torch.autocast("cpu", torch.float16):
        return net(x).float()


def test_an_unedited_inference_gets_every_prediction():
    (net, sound), images = overflowing_and_sound(), [x for x, _ in data(4)]
    assert predict(net, images[0]).isnan().any()
    with guard_training() as guard:
        predictions = [predict(net, x) for x in DataLoader(images, batch_size=None)]
    torch.testing.assert_close(predictions, [predict(sound, x) for x in images], atol=0.01, rtol=0.01)
    (fix,) = guard.fixes
    assert not guard.incidents and "module 'middle'" in fix.advice and "loss" not in str(fix)


def test_an_evaluator_scores_every_case():
    def score(net, guard=None):
        evaluator = Engine(lambda engine, batch: (predict(net, batch[0]), batch[1][:, :3]))
        MeanSquaredError().attach(evaluator, "error")
        guard and guard.attach(evaluator)
        return evaluator.run(data(4)).metrics["error"]

    (net, sound), guard = overflowing_and_sound(), NanGuard()
    assert score(net, guard) == pytest.approx(score(sound), rel=0.01)
    assert not guard.incidents and [fix.evidence["fix"] for fix in guard.fixes] == ["precision"]


def test_an_overflow_after_the_network_gets_no_advice_on_a_loss_in_an_inference():
    net, guard = network().eval(), NanGuard(policy="skip")

    @torch.no_grad()
    def step(engine, batch):
        with torch.autocast("cpu", torch.float16):
            return (net(batch[0]) * 1e3).square() / 1e6, batch[1][:, :3]

    evaluator = Engine(step)
    MeanSquaredError().attach(evaluator, "error")
    guard.attach(evaluator)
    evaluator.run(data(1))
    (incident,) = guard.incidents
    assert incident.cause == "precision" and incident.advice.startswith("Run this line in float32")
