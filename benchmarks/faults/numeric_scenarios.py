"""Faults that the network or the loss makes from finite data."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy, cross_entropy

from benchmarks.faults.job import FAULT
from benchmarks.faults.scenario import IMAGE, Scenarios

SCENARIOS = Scenarios()
DIV = r"\bdiv\b|truediv|DivBackward|label\.sum\(\)"
LOG = r"\blog\b|LogBackward"
SQRT = r"(?i)sqrt"


def empty_label(job):
    job.bad["label"].zero_()


def recall(pred, label):
    return (pred.sigmoid() * label).sum() / label.sum()


@SCENARIOS.add("Loss: an overlap without smoothing, on an empty label", DIV)
def unsmoothed_overlap(job):
    job.add_to_loss(recall)
    empty_label(job)


@SCENARIOS.add("Loss: log of a volume of 0", LOG)
def log_of_zero(job):
    def log_volume(pred, label):
        volume = (pred.sigmoid() * label).mean()
        return -volume.log()

    job.add_to_loss(log_volume)
    empty_label(job)


@SCENARIOS.add("Loss: every voxel is ignored, so it is NaN under finite gradients", r"(?i)cross_entropy|nll_?loss")
def all_ignored(job):
    def foreground_entropy(pred, label):
        classes = torch.where(label[:, 0] > 0.5, 1, -100)
        return cross_entropy(torch.cat([-pred, pred], 1), classes)

    job.add_to_loss(foreground_entropy)
    empty_label(job)


@SCENARIOS.add("Loss: a softmax whose row is all masked", r"(?i)softmax")
def all_masked(job):
    def pooled(pred, label):
        scores = pred.masked_fill(label < 0.5, -torch.inf).flatten(1)
        weights = scores.softmax(1)
        return weights.square().sum()

    job.add_to_loss(pooled)
    job.bad["label"][2] = 0


@SCENARIOS.add("Loss: exp overflows on a bright voxel", r"\bexp\b|ExpBackward")
def exp_overflow(job):
    job.add_to_loss(lambda pred, label: (label - pred).exp().mean())
    job.bad["label"][0, 0, 0, 0, 0] = 255


@SCENARIOS.add("Loss: a weight map made in NumPy is 0/0", r"np\.|from_numpy")
def numpy_weights(job):
    def weighted(pred, label):
        array = label.cpu().numpy()
        weights = torch.from_numpy(array / np.max(array)).to(pred.device)
        return (weights * pred.sigmoid()).mean()

    job.add_to_loss(weighted)
    empty_label(job)


@SCENARIOS.add("Loss: log 0 on a draw from a private random generator", LOG)
def private_generator(job):
    # The draws of a generator that no tool can see, such as a diffusion model's time steps.
    levels = np.random.default_rng(0).integers(1, 1000, 10 * len(job.batches))
    levels[FAULT - 1] = 0
    draws = iter(levels.tolist())

    def weighted(pred, label):
        power = next(draws) / 1000 * pred.square().mean()
        return power.log()

    job.add_to_loss(weighted)


@SCENARIOS.add("Gradients: the slope of sqrt at 0, under a finite loss", SQRT)
def sqrt_at_zero(job):
    def spread(pred, label):
        energy = (pred * label).square().mean()
        return energy.sqrt()

    job.add_to_loss(spread)
    empty_label(job)


@SCENARIOS.add("Gradients: 0/0 in the branch that `where` drops, then `clip_grad_norm_`", DIV)
def dropped_branch(job):
    job.add_to_loss(lambda pred, label: torch.where(label.any(), recall(pred, label), 0))
    job.clip = 1.0
    empty_label(job)


class RootOfMagnitude(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return values.abs() ** 0.5

    @staticmethod
    def backward(context, gradient):
        (values,) = context.saved_tensors
        return gradient * 0.5 * values / values.abs() ** 1.5


@SCENARIOS.add("Gradients: 0/0 in a custom backward", "RootOfMagnitude")
def custom_backward(job):
    job.add_to_loss(lambda pred, label: RootOfMagnitude.apply((pred * label).sum()))
    empty_label(job)


@SCENARIOS.add("Gradients: a finite 1e25, whose square ruins Adam", DIV)
def huge_gradient(job):
    job.add_to_loss(lambda pred, label: pred.sigmoid().sum() / (label.sum() + 1e-26))
    job.batches[0]["label"].zero_()  # Early, since the harm is that the weights never move again.


@SCENARIOS.add("AMP: an unscaled volume overflows float16", rf"\bstem\b|conv3d|(?i:convolution)|_to_copy|{IMAGE}")
def half_overflow(job):
    job.use_amp()
    job.bad["image"][0] *= 1e5


@SCENARIOS.add("AMP: an epsilon of 1e-8 is 0 in float16", r"\bdiv\b|truediv|DivBackward|1e-8")
def half_epsilon(job):
    def overlap(pred, label):
        label = label.to(pred.dtype)
        return (pred.sigmoid() * label).max() / (label.max() + 1e-8)

    job.use_amp()
    job.add_to_loss(overlap)
    empty_label(job)


@SCENARIOS.add(
    "AMP: no scaler, and a blank crop's gradient overflows in InstanceNorm",
    rf"middle|{IMAGE}|(?i:instance_?norm)|NormBackward",
)
def blank_crop_in_half(job):
    stages = [(nn.Conv3d(8, 8, 1, bias=False), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU()) for _ in range(4)]
    job.network.middle = nn.Sequential(*(layer for stage in stages for layer in stage)).to(job.bad["image"].device)
    job.autocast = torch.float16
    job.bad["image"][1] = 0


@SCENARIOS.add("GAN: a saturated critic, and log(sigmoid)", LOG)
def saturated_critic(job):
    def log_likelihood(logits):
        probabilities = logits.sigmoid()
        return -probabilities.log().mean()

    job.use_gan()
    job.critic.norm = nn.Identity()
    job.adversarial_loss = log_likelihood
    job.bad["label"][0, 0, 0, 0, :2] = torch.tensor([-1e4, 1e4])


def checked_logits(logits: torch.Tensor) -> torch.Tensor:
    if not bool(torch.isfinite(logits).all()):
        raise ValueError("cls_logits is NaN or Inf.")
    return logits


def per_foreground(pred, label):
    return pred * label / label.sum()


@SCENARIOS.add("Raising: TorchScript code refuses its own NaN, as RetinaNet does", DIV)
def scripted_check(job):
    check = torch.jit.script(checked_logits)
    job.add_to_loss(lambda pred, label: check(per_foreground(pred, label)).sum())
    empty_label(job)


@SCENARIOS.add("Raising: `torch.distributions` refuses a NaN mean", DIV)
def distribution_check(job):
    job.add_to_loss(lambda pred, label: torch.distributions.Normal(per_foreground(pred, label), 1).entropy().mean())
    empty_label(job)


@SCENARIOS.add("Raising: `binary_cross_entropy` refuses a NaN as out of range", DIV)
def range_check(job):
    job.add_to_loss(lambda pred, label: binary_cross_entropy(per_foreground(pred, label).sigmoid(), label))
    empty_label(job)
