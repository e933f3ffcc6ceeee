"""Faults that come in with the data, in training and in validation."""

import torch
from torch.utils.tensorboard.summary import histogram

from benchmarks.faults.job import FAULT, Layer, make_batch
from benchmarks.faults.scenario import IMAGE, LABEL, Scenarios

SCENARIOS = Scenarios()


def set_voxel(batch, value=torch.nan, key="image"):
    batch[key][-1, 0, 2, 2, 2] = value
    return batch


@SCENARIOS.add("Data: one NaN voxel", IMAGE)
def nan_voxel(job):
    set_voxel(job.bad)


@SCENARIOS.add("Data: one Inf voxel in the very first batch", IMAGE)
def inf_voxel(job):
    set_voxel(job.batches[0], torch.inf)


@SCENARIOS.add("Data: NaN in a label", LABEL)
def nan_label(job):
    set_voxel(job.bad, key="label")


@SCENARIOS.add("Data: NaN in every fourth batch", IMAGE)
def frequent_nan(job):
    for batch in job.batches[FAULT - 1 :: 4]:
        set_voxel(batch)


@SCENARIOS.add("Data: NaN in 12 batches in a row", IMAGE)
def row_of_nan(job):
    for batch in job.batches[FAULT - 1 : FAULT + 11]:
        set_voxel(batch)


@SCENARIOS.add("Data: a blank crop, z-scored in the network", r"(?i)div\b|DivBackward|\.std\(")
def blank_crop(job):
    def z_score(network, inputs):
        (image,), axes = inputs, (2, 3, 4)
        return (image - image.mean(axes, keepdim=True)) / image.std(axes, keepdim=True)

    job.network.register_forward_pre_hook(z_score)
    job.bad["image"][1] = 0


@SCENARIOS.add("Data: 3.4e38 left by `nan_to_num`", IMAGE)
def sentinel_voxel(job):
    set_voxel(job.bad, torch.finfo(torch.float32).max)


@SCENARIOS.add("Data: a label in the wrong unit, and nothing is ever NaN", LABEL)
def wrong_unit(job):
    job.optimizer = lambda parameters: torch.optim.SGD(parameters, 0.05)
    job.batches[-3]["label"] *= 1000


@SCENARIOS.add("Data: a NaN voxel that the network hides with `nan_to_num`", IMAGE)
def hidden_nan(job):
    job.network.middle = Layer(torch.nan_to_num)
    set_voxel(job.bad)


@SCENARIOS.add("Accumulation: NaN in one micro-batch of three", IMAGE)
def micro_batch(job):
    job.accumulate = 3
    set_voxel(job.bad)


@SCENARIOS.add("GAN: NaN in a real image, with two optimizers", LABEL)
def gan_real_image(job):
    job.use_gan()
    set_voxel(job.bad, key="label")


@SCENARIOS.add("Loggers: a NaN voxel, with a TensorBoard histogram of gradients", IMAGE)
def histogram_logger(job):
    def log_histogram():
        if (gradient := job.network.head.weight.grad) is not None:
            histogram("head", gradient, bins="auto")

    job.loggers.append(log_histogram)
    set_voxel(job.bad)


@SCENARIOS.add("Validation: NaN in the first one, and the best checkpoint is kept", IMAGE)
def first_validation(job):
    clean, bad = make_batch(), set_voxel(make_batch())
    job.optimizer = lambda parameters: torch.optim.Adam(parameters, 0.01)
    job.validation = lambda epoch: [clean, bad if epoch == 1 else clean]


@SCENARIOS.add("Validation: one case always holds NaN", IMAGE)
def every_validation(job):
    batches = [make_batch(), set_voxel(make_batch())]
    job.validation = lambda epoch: batches
