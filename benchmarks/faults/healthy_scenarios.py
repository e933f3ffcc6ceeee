"""Runs with nothing wrong, some of which look as if there were."""

import torch
from torch.nn.functional import mse_loss

from benchmarks.faults.job import Layer
from benchmarks.faults.scenario import Scenarios

HEALTHY = Scenarios()


@HEALTHY.add("An ordinary run")
def ordinary(job):
    job.clip = 1.0


@HEALTHY.add("A -Inf mask before a softmax")
def attention_mask(job):
    def attend(features):
        hidden = torch.arange(features.shape[1], device=features.device).view(-1, 1, 1, 1) >= 6
        return features + features.masked_fill(hidden, -torch.inf).softmax(1)

    job.network.middle = Layer(attend)


@HEALTHY.add("NaN in the label means 'ignore'")
def ignored_voxels(job):
    for batch in job.batches:
        batch["label"][..., 0] = torch.nan
    job.loss = lambda pred, label: mse_loss(pred[~label.isnan()], label[~label.isnan()])


@HEALTHY.add("AMP, with the scaler's routine overflows")
def routine_overflow(job):
    job.use_amp(2.0**20)


@HEALTHY.add("A rare structure gives one large, valid gradient")
def rare_structure(job):
    job.bad["label"][0, :, :3] = 30.0


@HEALTHY.add("A GAN")
def gan(job):
    job.use_gan()
