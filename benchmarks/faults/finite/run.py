"""A seeded 2D segmentation run of a few milliseconds a step, written as a user would write it."""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

SIDE, CASES = 16, 400


def make_cases(count, generator, noise=0.35, lesions=1.0):
    """Noisy images and their masks. A share `lesions` of them holds one bright disc."""
    y, x, size, luck = torch.rand(4, count, 1, 1, 1, generator=generator)
    axis = torch.arange(SIDE)
    distance = (axis[:, None] - 4 - 8 * y).square() + (axis - 4 - 8 * x).square()
    label = ((distance < (2 + 2.5 * size).square()) & (luck < lesions)).float()
    return label + noise * torch.randn(label.shape, generator=generator), label


def make_network(norm=nn.BatchNorm2d, inputs=1):
    def block(channels):
        return nn.Conv2d(channels, 8, 3, padding=1), norm(8), nn.ReLU()

    return nn.Sequential(*block(inputs), *block(8), nn.Conv2d(8, 1, 1))


def dice_loss(logits, label, above=1e-5, below=1e-5):
    chance, axes = logits.float().sigmoid(), (1, 2, 3)
    return 1 - ((2 * (chance * label).sum(axes) + above) / (chance.sum(axes) + label.sum(axes) + below)).mean()


def dice_and_cross_entropy(logits, label):
    return dice_loss(logits, label) + cross_entropy(logits.float(), label)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9)


def adam(parameters):
    return torch.optim.Adam(parameters, 0.005)


class Run:
    """For each step from 1 to `steps`, call `prepare(step)` and then `step(batch(step))`. `train()` does just that.

    `prepare` is what a script does between steps, such as setting the rate. `step` can be run again, and wrapped by any
    guard. Batches are drawn by the step's number, so they do not depend on what a guard did before.

    Attributes:
        schedule: From the step's number to the factor on `rate`, which gives the rate of every optimizer.
        changes: By step, a function that is called before it.
        spoilers: By step, a function that changes that step's batch in place.
        fault: For a faulty run, the step at which its fault begins.
        spoiled: The name of the sample and the key that a spoiler makes bad.
    """

    fault = spoiled = autocast = clip = None
    accumulate = 1

    def __init__(
        self, seed, optimizer, *, steps=400, size=4, loss=dice_and_cross_entropy, network=make_network, **data
    ):
        torch.manual_seed(seed)
        self.seed, self.steps, self.size, self.loss = seed, steps, size, loss
        self.generator = torch.Generator().manual_seed(seed)
        self.images, self.labels = make_cases(CASES, self.generator, **data)
        self.held_out = make_cases(64, self.generator)
        self.order = torch.randint(CASES, (steps, size), generator=self.generator)
        self.network = network()
        self.optimizer = optimizer(self.network.parameters())
        self.networks, self.optimizers = [self.network], [self.optimizer]
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        self.rate, self.schedule = self.optimizer.defaults["lr"], None
        self.changes, self.spoilers, self.position = {}, {}, 0

    def use_amp(self, scale=2.0**16):
        self.autocast, self.scaler = torch.float16, torch.amp.GradScaler("cpu", scale)

    def split(self, optimizer):
        """Give the first layers to an optimizer of their own, which updates on the same loss."""
        self.optimizer.param_groups[0]["params"] = list(self.network[3:].parameters())
        self.optimizers.insert(0, optimizer(self.network[:3].parameters()))
        return self

    def batch(self, step):
        cases = self.order[step - 1]
        names = [f"case_{case}" for case in cases.tolist()]
        batch = {
            "image": self.images[cases],
            "label": self.labels[cases],
            "image_meta_dict": {"filename_or_obj": names},
        }
        if step in self.spoilers:
            self.spoilers[step](batch)
        return batch

    def prepare(self, step):
        self.position = (step - 1) % self.accumulate
        if self.schedule:
            for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
                group["lr"] = self.rate * self.schedule(step)
        if step in self.changes:
            self.changes[step]()

    def objective(self, batch):
        return self.loss(self.network(batch["image"]), batch["label"])

    def step(self, batch):
        if self.position == 0:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            loss = self.objective(batch)
        self.scaler.scale(loss / self.accumulate).backward()
        if self.position == self.accumulate - 1:
            if self.clip:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.network.parameters(), self.clip)
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()
        return loss.detach()

    def train(self, step=None):
        """Do all the steps, with `step` in place of the run's own if it is given, as in `guard(run.step)`."""
        for number in range(1, self.steps + 1):
            self.prepare(number)
            (step or self.step)(self.batch(number))
        return self

    def predict(self, image):
        return self.network(image) > 0

    @torch.no_grad()
    def dice(self):
        """The Dice score on clean cases that were not trained on, in evaluation mode."""
        image, label = self.held_out
        self.network.eval()
        mask = self.predict(image)
        self.network.train()
        return float(2 * (mask * label).sum() / (mask.sum() + label.sum()))
