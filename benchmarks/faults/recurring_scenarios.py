"""Faults that are in nearly every batch, so that a tool that skips them learns nothing."""

import torch
from torch.nn.functional import mse_loss

from benchmarks.faults.job import Layer
from benchmarks.faults.scenario import Scenarios

SCENARIOS = Scenarios()


@SCENARIOS.add("Recurring: attention scores overflow float16", r"\bmiddle\b|\bbmm\b|matmul|scores")
def attention_scores(job):
    def attend(features):
        tokens = features.flatten(2).mT * 150
        scores = tokens @ tokens.mT
        return features + 0.1 * (scores.softmax(2) @ tokens / 150).mT.reshape(features.shape)

    job.network.middle = Layer(attend)
    job.use_amp()


@SCENARIOS.add("Recurring: the squares in a hand-written norm overflow float16", r"\bmiddle\b|squares")
def squares_in_a_norm(job):
    def normalize(features):
        squares = (features * 300) * (features * 300)
        return features * squares.mean() / (squares.mean() + 1)

    job.network.middle = Layer(normalize)
    job.use_amp()


@SCENARIOS.add("Recurring: the sums of an overlap loss overflow float16", r"\bbmm\b|\bdot\b|overlap|volumes")
def sums_of_an_overlap(job):
    def dice(pred, label):
        pred, label = pred.flatten() * 30, label.to(pred.dtype).flatten() * 30
        overlap, volumes = pred @ label, pred @ pred + label @ label
        return 1 - 2 * overlap / volumes

    job.loss = dice
    job.use_amp()


@SCENARIOS.add("Recurring: an error in Hounsfield units overflows float16", r"\bmul\b|squares")
def error_in_hounsfield_units(job):
    def root_mean_square(pred, label):
        error = (pred - label.to(pred.dtype)) * 3000
        squares = error * error
        return squares.mean().sqrt() / 3000

    job.loss = root_mean_square
    job.use_amp()


def annotated(label):
    """A mask that leaves some voxels of every batch out."""
    return (label - 0.5).abs() > 0.02


@SCENARIOS.add("Recurring: an edge loss takes the root of 0 on masked voxels", r"(?i)sqrt")
def edge_loss(job):
    def edges(pred, label):
        error = (pred - label) * annotated(label)
        return (error.square() + error.diff(dim=-1, append=error[..., -1:]).square() * annotated(label)).sqrt().mean()

    job.loss = edges


@SCENARIOS.add("Recurring: a focal weight with gamma 0.5 meets 0", r"(?i)pow|\*\*")
def focal_weight(job):
    def focal(pred, label):
        miss = (pred - label).abs() * annotated(label)
        return (miss**0.5 * miss).mean()

    job.loss = focal


@SCENARIOS.add("Recurring: an angle loss takes acos of 1", r"(?i)acos")
def angle_loss(job):
    def angle(pred, label):
        cosine = (1 + ((pred - label) * annotated(label)).square()).rsqrt()
        return cosine.acos().mean()

    job.loss = angle


@SCENARIOS.add("Recurring: a loss on eigenvectors meets equal eigenvalues", r"(?i)eigh")
def equal_eigenvalues(job):
    def with_directions(pred, label):
        slopes = torch.stack([pred.diff(dim=axis, append=pred.narrow(axis, -1, 1)) for axis in (2, 3, 4)], -1)
        tensors = slopes[..., None] * slopes[..., None, :] * annotated(label)[..., None, None]
        values, vectors = torch.linalg.eigh(tensors + torch.eye(3, device=pred.device))
        return mse_loss(pred, label) + 1e-3 * (vectors @ values.log().diag_embed() @ vectors.mT).square().mean()

    job.loss = with_directions
