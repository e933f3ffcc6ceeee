"""Networks that raise, compiled networks and GANs."""

import pytest
import torch
from ignite.engine import Engine, Events
from monai.apps.detection.networks.retinanet_network import RetinaNet
from monai.data import DataLoader
from monai.engines import AdversarialTrainer, GanTrainer, SupervisedTrainer
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.optim import SGD, Adam
from torch.utils.tensorboard import SummaryWriter

from monai_nanguard import NanGuard, StepGuard
from tests.support import (
    NAN,
    actions,
    assert_identical,
    is_finite,
    make_batches,
    make_net,
    make_trainer,
    nan_gradient,
    state_of,
    warnings_in,
)


class Features(nn.Module):
    """Scales each image by its own spread, which an image with no lesion and no anatomy does not have."""

    def __init__(self):
        super().__init__()
        self.out_channels = 8
        self.conv = nn.Conv2d(1, 8, 3, padding=1)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"0": self.conv(images / images.std())}


@pytest.mark.parametrize("scripted", [False, True])
def test_a_retinanet_that_raises_on_samples_with_no_boxes(scripted, caplog):
    def run(guard):
        torch.manual_seed(0)
        net = RetinaNet(2, num_classes=1, num_anchors=1, feature_extractor=Features())
        net = torch.jit.script(net) if scripted else net
        optimizer = SGD(net.parameters(), 0.01)

        def step(engine, samples):
            optimizer.zero_grad()
            heads = net(torch.stack([sample["image"] for sample in samples]))
            loss = heads["classification"][0].square().mean() + heads["box_regression"][0].abs().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        data = [
            [{"image": torch.rand(1, 8, 8) * (index % 6 != 5), "box": torch.rand(int(index % 3 != 2), 4)}]
            for index in range(36)
        ]
        trainer = Engine(step)
        guard and guard.attach(trainer)
        return trainer.run(data), net

    with pytest.raises(torch.jit.Error if scripted else ValueError, match="cls_logits is NaN or Inf"):
        run(None)

    guard = NanGuard(max_grad_norm=1.0)
    state, net = run(guard)
    assert state.iteration == 36 and is_finite(state_of(net))
    assert actions(guard) == [(iteration, "skipped") for iteration in range(6, 37, 6)]
    assert {(incident.cause, incident.origin.op) for incident in guard.incidents} == {("blank_input", "div")}
    assert "all 6 bad steps had empty targets; 33% of all steps do (p = 0.001)" in caplog.text


def test_a_real_bug_in_scripted_code_passes_though_the_listing_mentions_nan():
    @torch.jit.script
    def checked(x: torch.Tensor):
        if x.isnan().any():
            raise ValueError("x is NaN")
        return x @ x

    trainer = Engine(lambda engine, batch: checked(batch))
    NanGuard().attach(trainer)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        trainer.run([torch.ones(2, 3)])


def test_a_compiled_model_is_explained_and_compiled_once():
    torch.compiler.reset()
    runs, counter = [], CompileCounter()

    def backend(graph, inputs):
        compiled = counter(graph, inputs)
        return lambda *args: runs.append(1) or compiled(*args)

    net = torch.compile(make_net(), backend=backend)
    trainer = make_trainer(net, Adam(net.parameters()), lambda pred, label: (pred * label).abs().sum().sqrt())
    guard = NanGuard(snapshot_every=2).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=6), lambda: net._orig_mod[0].bias.data.fill_(NAN))
    batches = make_batches(8, {2})
    batches[3][1].zero_()
    trainer.run(batches)

    assert [incident.cause for incident in guard.incidents] == ["bad_input", "unstable_op", "corrupt_state"]
    assert (counter.frame_count, len(runs)) == (1, 8)


def test_monais_own_compile_option():
    torch.compiler.reset()
    net, guard = make_net(), NanGuard()
    data = [{"image": x, "label": y} for x, y in make_batches(4, {2})]
    options = {"compile": True, "compile_kwargs": {"backend": "aot_eager"}, "train_handlers": [guard]}
    SupervisedTrainer("cpu", 1, data, net, Adam(net.parameters()), nn.MSELoss(), **options).run()
    assert actions(guard) == [(2, "skipped")] and is_finite(state_of(net))


def make_gan():
    torch.manual_seed(0)
    generator = nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.Conv1d(2, 1, 1), nn.Flatten()
    )
    critic = nn.Sequential(
        nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(8, 1)
    )
    return generator, Adam(generator.parameters(), 0.01), critic, Adam(critic.parameters(), 0.01)


def gan_data():
    images = torch.rand(6, 4, generator=torch.Generator().manual_seed(0))
    images[2, 1] = NAN
    return DataLoader([{"image": image, "label": image} for image in images], batch_size=1)


def with_gan_trainer(generator, g_optimizer, critic, d_optimizer, g_extra=lambda fake: 0):
    return GanTrainer(
        "cpu",
        1,
        gan_data(),
        generator,
        g_optimizer,
        lambda fake: (critic(fake) - 1).square().mean() + g_extra(fake),
        critic,
        d_optimizer,
        lambda fake, real: critic(fake.detach()).square().mean() + (critic(real) - 1).square().mean(),
        latent_shape=4,
        d_train_steps=2,
        d_prepare_batch=lambda batch, *args: batch["image"],
    )


def with_adversarial_trainer(generator, g_optimizer, critic, d_optimizer, g_extra=None):
    return AdversarialTrainer(
        "cpu",
        1,
        gan_data(),
        generator,
        g_optimizer,
        lambda logits: (logits - 1).square(),
        nn.MSELoss(),
        critic,
        d_optimizer,
        lambda real, fake: fake.square() + (real - 1).square(),
    )


def by_hand(generator, g_optimizer, critic, d_optimizer, g_extra=lambda fake: 0):
    def step(engine, batch):
        fake = generator(torch.randn(1, 4))
        d_loss = critic(fake.detach()).square().mean() + (critic(batch["image"]) - 1).square().mean()
        d_optimizer.zero_grad()
        d_loss.backward()
        d_optimizer.step()
        g_loss = (critic(fake) - 1).square().mean() + g_extra(fake)
        g_optimizer.zero_grad()
        g_loss.backward()
        g_optimizer.step()
        return d_loss.item(), g_loss.item()

    return Engine(step)


def start(trainer):
    trainer.run() if hasattr(trainer, "data_loader") else trainer.run(gan_data())


@pytest.mark.parametrize("build", [with_gan_trainer, with_adversarial_trainer, by_hand])
def test_a_gan_with_batch_norm_at_batch_size_one(build, tmp_path, caplog):
    def run(guard):
        parts, states = make_gan(), []
        trainer = build(*parts)
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: states.append(state_of(*parts)))
        guard and guard.attach(trainer)
        with SummaryWriter(tmp_path) as writer:
            trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: writer.add_histogram("w", parts[2][1].weight))
            start(trainer)
        return parts, states

    with pytest.raises(ValueError, match="histogram is empty"):
        run(None)

    guard = NanGuard()
    parts, states = run(guard)
    assert len(states) == 6 and is_finite(state_of(*parts))
    assert_identical(states[3], states[2])
    assert actions(guard) == [(3, "skipped")]
    assert sum("BatchNorm is training on batches of one" in message for message in warnings_in(caplog)) == 1


@pytest.mark.parametrize("build", [with_gan_trainer, by_hand])
def test_a_gans_second_network_is_explained_without_a_trace(build, caplog):
    def run(explain):
        parts = make_gan()
        trainer = build(*parts, g_extra=nan_gradient)
        guard = NanGuard(explain=explain, raise_on_stop=False).attach(trainer)
        start(trainer)
        return guard, [state_of(*parts), torch.get_rng_state()]

    guard, state = run(True)
    assert sum("BatchNorm is training" in message for message in warnings_in(caplog)) == 1
    assert_identical(state, run(False)[1])
    incident = guard.incidents[0]
    assert (incident.cause, incident.origin.op, incident.update_applied) == ("unstable_op", "SqrtBackward0", True)
    assert "batch size 1" in incident.advice and incident.action == "repaired"


@pytest.mark.parametrize("compiled", ["step", "optimizer", "guarded step"])
def test_compiling_more_than_the_model(compiled):
    torch.compiler.reset()
    net, guard, counter = make_net(), StepGuard(), CompileCounter()
    optimizer = SGD(net.parameters(), 0.01)

    def maybe(part, function):
        return torch.compile(function, backend=counter) if compiled == part else function

    update = maybe("optimizer", lambda: optimizer.step())

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net(x), y)
        loss.backward()
        update()
        return loss.detach()

    step, counts = maybe("guarded step", guard(maybe("step", step))), []
    for batch in make_batches(6, {5}):
        step(*batch)
        counts.append(counter.frame_count)
    assert actions(guard) == [(5, "skipped")] and is_finite(state_of(net))
    assert counts[1] == counts[3]
