"""The runs of `finite` as scenarios. They are long enough for every tool to have learned what is normal."""

from functools import cache, partial

from benchmarks.faults.finite import faulty, healthy
from benchmarks.faults.scenario import GROWTH, IMAGE, LABEL, Scenario
from benchmarks.machine import DEVICE

MOST_DICE_LOST = 0.03
NO_GRADIENT = r"(?i)vanish|dead|(zero|no) gradient|gradient.{0,30}\b(0|zero)\b(?!\.\d)"
FAULTS = {
    "mask_of_255": ("one mask of 255", LABEL),
    "image_in_other_units": ("one image in other units", IMAGE),
    "hot_voxel": ("a hot voxel in BatchNorm's statistics", rf"{IMAGE}|running_(var|mean)"),
    "one_step_at_a_huge_rate": ("one step at a huge rate", GROWTH),
    "warm_up_too_high": ("a warm-up that goes 300 times too high", GROWTH),
    "rate_too_high_for_dice": ("a rate too high for Dice loss", GROWTH),
    "divergence_to_nan": ("a warm-up that ends in NaN", GROWTH),
    "half_dice_overflows": ("a float16 Dice whose denominator is Inf", rf"{NO_GRADIENT}|chance\.sum"),
    "dead_units": ("dead ReLUs", NO_GRADIENT),
    "only_overflows": ("nothing but overflows", r"(?i)sqrt"),
    "rate_of_zero": ("a learning rate of 0", r"(?i)learning.rate|\blr\b"),
}
HEALTHY_RUNS = {
    "dice_at_batch_size_1-sgd": "Dice loss at batch size 1",
    "rare_lesions_with_dice-adam": "Lesions in 1% of the samples",
    "diffusion-adam": "Diffusion",
    "negative_loss-adam": "A negative loss",
    "warm_restarts-sgd": "Warm restarts",
    "unfreezing-adam": "Unfreezing",
    "new_loss_term-sgd": "A new loss term",
    "harder_data-adam": "Harder data",
    "resumed-sgd": "A resumed run",
}


class Batches:
    """Made when they are asked for, since a run may change its data on the way."""

    def __init__(self, run):
        self.run = run

    def __len__(self):
        return self.run.steps

    def __iter__(self):
        return map(self.run.batch, range(1, len(self) + 1))


def adopt(job, run):
    run.held_out = [part.to(DEVICE) for part in run.held_out]
    job.network, job.batches = run.network.to(DEVICE), Batches(run)
    job.objective = lambda image, label: run.objective({"image": image, "label": label})
    job.optimizer, job.clip = lambda parameters: run.optimizer, run.clip
    job.loss_scale = run.scaler.get_scale() if run.scaler.is_enabled() else None
    job.between_steps.append(lambda iteration, optimizer: run.prepare(iteration))
    job.held_out = {key: run.batch(2)[key].to(DEVICE) for key in ("image", "label")}


@cache
def dice_of_twin(name):
    return faulty.FAULTY[name].make(faulty=False).train().dice()


def with_fault(name, job):
    least = dice_of_twin(name) - MOST_DICE_LOST
    adopt(job, run := faulty.FAULTY[name].make())
    job.has_learned = lambda: run.dice() >= least


def without_fault(name, job):
    adopt(job, healthy.HEALTHY[name](steps=300))


def scenario(name):
    kind, optimizer = name.split("-")
    words, origin = FAULTS[kind]
    return Scenario(
        f"Finite: {words}, under {'SGD' if optimizer == 'sgd' else 'Adam'}", origin, partial(with_fault, name)
    )


# A stall is the same under every optimizer.
SCENARIOS = [scenario(name) for name, fault in faulty.FAULTY.items() if fault.cause != "stall" or "adam" in name]
HEALTHY = [Scenario(words, None, partial(without_fault, name)) for name, words in HEALTHY_RUNS.items()]
