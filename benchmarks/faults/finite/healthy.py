"""Healthy runs that look alarming. `HEALTHY[name](seed, steps)` gives one."""

import math
from functools import partial

import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch import nn
from torch.nn.functional import mse_loss, softplus

from benchmarks.faults.finite.run import (
    Run,
    adam,
    cross_entropy,
    dice_and_cross_entropy,
    dice_loss,
    make_cases,
    make_network,
    sgd,
)

HEALTHY = {}


def healthy(function):
    for optimizer in (sgd, adam):
        HEALTHY[f"{function.__name__}-{optimizer.__name__}"] = partial(build, function, optimizer)
    return function


def build(function, optimizer, seed=0, steps=600):
    return function(partial(Run, seed=seed, optimizer=optimizer, steps=steps))


def scheduled(run, factor):
    """`factor` takes the share of the run that is done. The mark is the one that torch's schedulers leave."""
    run.optimizer.param_groups[0]["initial_lr"] = run.rate
    run.schedule = lambda step: factor((step - 1) / run.steps)
    return run


@healthy
def dice_at_batch_size_1(new):
    return new(size=1, loss=dice_loss, lesions=0.7)


@healthy
def rare_lesions(new):
    return new(size=1, loss=cross_entropy, lesions=0.01)


@healthy
def rare_lesions_with_dice(new):
    return new(size=2, lesions=0.01)


@healthy
def rare_lesions_without_smoothing(new):
    """An empty label gives a loss of 1 and a gradient of exactly 0, for hundreds of steps."""
    return new(size=1, loss=partial(dice_loss, above=0), lesions=0.01)


@healthy
def diffusion(new):
    """Predicts the clean image, so the loss varies a hundredfold with the level of the noise."""
    run = new(size=1, noise=0.0, network=partial(make_network, partial(nn.GroupNorm, 2), inputs=2))

    def objective(batch):
        clean = batch["image"]
        level = torch.rand(len(clean), 1, 1, 1, device=clean.device)
        noisy = (1 - level).sqrt() * clean + level.sqrt() * torch.randn_like(clean)
        return mse_loss(run.network(torch.cat([noisy, level.expand_as(clean)], 1)), clean)

    run.objective = objective
    run.predict = lambda image: run.network(torch.cat([image, torch.full_like(image, 0.1)], 1)) > 0.5
    return run


@healthy
def negative_loss(new):
    """As nnU-Net trains: a loss that falls through 0, Nesterov momentum, clipping and a decay to 0."""
    run = new(size=2, loss=lambda logits, label: dice_and_cross_entropy(logits, label) - 1, lesions=0.7)
    if "nesterov" in run.optimizer.defaults:
        run.optimizer.param_groups[0].update(momentum=0.99, nesterov=True)
        run.rate = 0.01
    run.clip = 12
    return scheduled(run, lambda done: (1 - done) ** 0.9)


def with_critic(run):
    critic = nn.Sequential(nn.Conv2d(1, 8, 4, 2), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 4, 2))
    critic_optimizer = torch.optim.Adam(critic.parameters(), 0.002, betas=(0.5, 0.999))
    run.networks.append(critic)
    run.optimizers.append(critic_optimizer)
    return critic, critic_optimizer


@healthy
def gan(new):
    critic, critic_optimizer = with_critic(run := new())

    def step(batch):
        fake = run.network(batch["image"]).sigmoid()
        critic_optimizer.zero_grad()
        (softplus(-critic(batch["label"])).mean() + softplus(critic(fake.detach())).mean()).backward()
        critic_optimizer.step()
        run.optimizer.zero_grad()
        loss = softplus(-critic(fake)).mean()
        loss.backward()
        run.optimizer.step()
        return loss.detach()

    run.step = step
    return run


@healthy
def gan_with_one_backward_pass(new):
    critic, _ = with_critic(run := new())

    def objective(batch):
        fake = run.network(batch["image"]).sigmoid()
        loss = softplus(-critic.requires_grad_(False)(fake)).mean()
        critic.requires_grad_(True)
        return loss + softplus(-critic(batch["label"])).mean() + softplus(critic(fake.detach())).mean()

    run.objective = objective
    return run


@healthy
def two_optimizers(new):
    return new(size=2, lesions=0.5).split(adam)


@healthy
def small_first_weights(new):
    """The warm-up ends in one jump, and the next updates are about as large as the weights."""
    run = new(network=partial(make_network, partial(nn.BatchNorm2d, affine=False)))
    for weight in run.network.parameters():
        weight.data *= 0.03 if "betas" in run.optimizer.defaults else 0.3
    return scheduled(run, lambda done: 1e-3 if done * run.steps < 40 else 1)


@healthy
def warm_restarts(new):
    return scheduled(new(), lambda done: 1 + math.cos(math.pi * (4 * done % 1)))


@healthy
def unfreezing(new):
    run = new()
    run.network[:-1].requires_grad_(False).eval()
    run.changes[run.steps // 2] = lambda: run.network.requires_grad_(True).train()
    return run


@healthy
def new_loss_term(new):
    """The term cannot be brought to 0, so the loss stays above where it began."""
    run = new()

    def loss(logits, label):
        return dice_and_cross_entropy(logits, label) + 5 * cross_entropy(logits, 0.8 * label + 0.1)

    run.changes[run.steps // 2] = lambda: setattr(run, "loss", loss)
    return run


@healthy
def harder_data(new):
    run = new()

    def change():
        run.images, run.labels = make_cases(len(run.images), run.generator, noise=2.0)

    run.changes[run.steps // 2] = change
    return run


@healthy
def resumed(new):
    """Begins with trained weights and a new optimizer, so a guard never sees the loss fall."""
    run = new()
    run.network.load_state_dict(new(steps=200).train().network.state_dict())
    return run


@healthy
def warm_up_and_cosine(new):
    """Set once in each of ten epochs, so the rate is 0 all through the first and the last."""

    def factor(done):
        epoch = int(10 * done)
        return epoch / 2 if epoch < 2 else (1 + math.cos(math.pi * (epoch - 2) / 7)) / 2

    return scheduled(new(), factor)


@healthy
def converged(new):
    """A hinge loss on clean images reaches 0, and so does its gradient."""
    return new(noise=0.0, loss=lambda logits, label: (1 - (2 * label - 1) * logits).relu().mean())


@healthy
def accumulation(new):
    run = new(size=1, lesions=0.5)
    run.accumulate = 4
    return run


@healthy
def scaler_calibration(new):
    """The first 20 or so updates overflow."""
    run = new(size=2)
    run.use_amp(2.0**36)
    return run


@healthy
def weighted_rare_lesions(new):
    """The first lesion costs many times what any step before it did."""
    run = new(size=1, loss=partial(cross_entropy, pos_weight=torch.tensor(50.0)), lesions=0.01)
    return scheduled(run, lambda done: 0.1)


@healthy
def one_cycle(new):
    return scheduled(new(), lambda done: 4 * min(done / 0.3, (1 - done) / 0.7) + 1e-3)


@healthy
def constant_warm_up(new):
    """The rate jumps a thousandfold in one step."""
    return scheduled(new(), lambda done: 1e-3 if done < 0.3 else 1)


@healthy
def ramped_loss_term_in_a_warm_up(new):
    run, weight = new(), [0.0]
    run.loss = lambda logits, label: dice_loss(logits, label) + weight[0] * cross_entropy(logits, 0.6 * label + 0.2)
    run.changes = {step: partial(weight.__setitem__, 0, 8 * step / run.steps) for step in range(1, run.steps, 10)}
    return scheduled(run, lambda done: 2 * done)


@healthy
def sorted_by_site(new):
    """Unshuffled data from a clean site and a noisy one, 50 steps of each in turn."""
    run, sites = new(), {}
    for start, noise in ((1, 0.1), (51, 1.2)):
        sites[start] = make_cases(len(run.images), run.generator, noise=noise)

    def change(site):
        run.images, run.labels = sites[site]

    run.changes = {step: partial(change, step % 100) for step in range(1, run.steps, 50)}
    return run


@healthy
def blank_patches(new):
    """Patches of a volume in raw units, of which most hold only background."""
    run = new(size=1, lesions=0.2)
    run.images = 300 * run.images * run.labels.any(3, keepdim=True).any(2, keepdim=True)
    return run


@healthy
def unet(new):
    network = partial(UNet, 2, 1, 1, (8, 16, 32), (2, 2), num_res_units=1)
    return new(size=2, network=network, loss=DiceCELoss(sigmoid=True), lesions=0.5)


@healthy
def rare_hot_lesions(new):
    """As in PET: one sample in 50 has a lesion, which is 20 to 40 times as bright as the background."""
    run = new(size=1, lesions=0.02, noise=0.1, network=partial(make_network, partial(nn.InstanceNorm2d, affine=True)))
    run.images = run.images + run.labels * (20 + 20 * torch.rand(len(run.images), 1, 1, 1, generator=run.generator))
    run.held_out = run.held_out[0] + 30 * run.held_out[1], run.held_out[1]
    return run


@healthy
def rare_hot_lesions_without_a_norm(new):
    run = rare_hot_lesions(lambda network, **options: new(network=partial(make_network, nn.Identity), **options))
    return scheduled(run, lambda done: 0.1)


@healthy
def outlying_regression_targets(new):
    """One target in a hundred is 30 times as large as the others, as a dose or a tumour's volume can be."""
    run = new(size=4, loss=mse_loss)
    size = 0.5 + torch.rand(len(run.labels), 1, 1, 1, generator=run.generator)
    size[::100] *= 30
    run.labels = run.labels * size
    return scheduled(run, lambda done: 0.1)


@healthy
def second_site_in_other_units(new):
    """One case in a hundred comes from a scanner whose values are 40 times as large."""
    run = new(size=4, network=partial(make_network, partial(nn.InstanceNorm2d, affine=True)))
    run.images[::100] *= 40
    return run


@healthy
def rare_second_task(new):
    """A few cases also have a depth map, which a second loss of a far larger scale learns."""
    run = new(size=2)
    depth = torch.zeros_like(run.labels)
    depth[::100] = 40 * run.labels[::100]
    run.labels = torch.cat([run.labels, depth + 0.01 * (depth > 0)], 1)

    def loss(logits, label):
        mask, depth = label.split(1, 1)
        return dice_and_cross_entropy(logits, mask) + ((logits - depth).square() * (depth > 0)).mean()

    run.loss = loss
    return scheduled(run, lambda done: 0.08)  # At 0.2, those cases can take SGD's Dice to 0.
