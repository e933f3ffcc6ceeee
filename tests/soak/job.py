"""The user's training code for a set-up. It knows nothing of guards, and a fault reaches it only through its batch."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

NAN, INF = float("nan"), float("inf")
SHAPE = (3, 2, 4)  # Of images, hidden values and labels.
TARGET, MASK, ROOT, ALARM = range(4)  # What the label holds along its last axis.
BEFORE_BACKWARD, AFTER_BACKWARD = 1, 2  # The values of an alarm.

# Each fault is a list of (key, index, value) to write into a batch.
_NAN_INPUT = "image", (1, 0, 2), NAN
FAULTS = {
    "nan_input": [_NAN_INPUT],
    "inf_input": [("image", (0, 1, 3), INF)],
    "nan_label": [("label", (2, 1, TARGET), NAN)],
    "inf_label": [("label", (0, 0, TARGET), -INF)],
    "zero_by_zero": [("label", (..., MASK), 0)],
    "nan_gradient": [("label", (..., ROOT), 0)],
    "raise_before": [("label", (..., ALARM), BEFORE_BACKWARD)],
    "raise_after": [("label", (..., ALARM), AFTER_BACKWARD)],
    "nan_raise_before": [_NAN_INPUT, ("label", (..., ALARM), BEFORE_BACKWARD)],
    "nan_raise_after": [_NAN_INPUT, ("label", (..., ALARM), AFTER_BACKWARD)],
}
BAD_LOSS = ("nan_input", "inf_input", "nan_label", "inf_label", "zero_by_zero")
RAISING = ("raise_before", "raise_after", "nan_raise_before", "nan_raise_after")

NORMS = {
    "none": nn.Identity,
    "batch": partial(nn.BatchNorm1d, 2),
    "cumulative_batch": partial(nn.BatchNorm1d, 2, momentum=None),
    "instance": partial(nn.InstanceNorm1d, 2, affine=True, track_running_stats=True),
    "group": partial(nn.GroupNorm, 1, 2),
    "layer": partial(nn.LayerNorm, 4),
    "spectral": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, weight_decay=0.01),
    "nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "adam": optim.Adam,
    "adamw": partial(optim.AdamW, amsgrad=True),
    "adagrad": optim.Adagrad,
    "rmsprop": partial(optim.RMSprop, momentum=0.5, foreach=True),
    "nadam": optim.NAdam,
}
FUSED = ("sgd", "nesterov", "adam", "adamw", "adagrad")
SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=3, gamma=0.9),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=80),
    "warm_up": partial(lr_scheduler.LambdaLR, lr_lambda=lambda count: min(1, (count + 1) / 20)),
}


def make_batches(seed, steps):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(len(steps), *SHAPE, generator=generator)
    labels = torch.ones_like(images)
    labels[..., TARGET], labels[..., ALARM] = images.mean(-1), 0
    batches = [{"image": image.clone(), "label": label.clone()} for image, label in zip(images, labels, strict=True)]
    for step, batch in zip(steps, batches, strict=True):
        for key, index, value in FAULTS.get(step.fault, ()):
            batch[key][index] = value
    return batches


def check(label, moment):
    if label[0, 0, ALARM] == moment:
        raise ValueError("the loss is NaN") if moment == BEFORE_BACKWARD else RuntimeError("found NaN in the gradients")


def loss_function(pred, label):
    check(label, BEFORE_BACKWARD)
    target, mask, root, _ = label.unbind(-1)
    errors = (pred.float() - target).square()
    return (errors * mask).sum() / mask.sum() + (errors * root).mean().sqrt()


def dropout_mask(device):
    return torch.rand(SHAPE, device=device) > 0.1


class Network(nn.Module):
    def __init__(self, setup):
        super().__init__()
        self.dropout, self.checkpointing = setup.dropout, setup.checkpointing
        self.stem, self.norm, self.head = nn.Linear(4, 4), NORMS[setup.norm](), nn.Linear(4, 1)
        self.table = nn.Embedding(4, 2, sparse=True) if setup.second_optimizer == "sparse" else None

    def body(self, hidden):
        hidden = nn.functional.silu(self.norm(hidden))  # Unlike ReLU and tanh, it makes no Inf finite.
        return hidden * dropout_mask(hidden.device) if self.dropout else hidden

    def forward(self, image):
        hidden = self.stem(image)
        if self.checkpointing == "none":
            hidden = self.body(hidden)
        else:
            hidden = checkpoint(self.body, hidden, use_reentrant=self.checkpointing == "reentrant")
        pred = self.head(hidden).squeeze(-1)
        return pred if self.table is None else pred + 0.1 * self.table(torch.arange(len(image), device=image.device))


def make_optimizers(setup, network):
    make = partial(OPTIMIZERS[setup.optimizer], lr=0.01, **({"fused": True} if setup.fused else {}))
    body, head = [*network.stem.parameters(), *network.norm.parameters()], list(network.head.parameters())
    if setup.second_optimizer == "head":
        return [make(body), make(head)]
    sparse = [optim.SparseAdam(list(network.table.parameters()))] if network.table else []
    return [make(body + head), *sparse]


def make_scaler(setup):
    """Its scale grows so fast that float16 overflows every few updates."""
    # Fused SGD leaves its momentum uninitialized if its very first step overflows, so no two such runs agree.
    first_scale = 2.0**10 if setup.fused and setup.optimizer == "nesterov" else 2.0**16
    return torch.amp.GradScaler(setup.device, first_scale, growth_interval=2)


class Job:
    """One model with all that trains it, and the hand-written step.

    Attributes:
        work, opens_window, closes_window, batch: The loop's variables, which the data loader keeps up to date.
    """

    def __init__(self, setup, seed):
        torch.manual_seed(seed)
        self.setup = setup
        self.module = self.network = Network(setup).to(setup.device)
        if setup.compile != "none":
            self.network = torch.compile(self.module, backend=setup.compile)
        self.optimizers = make_optimizers(setup, self.module)
        self.scaler = make_scaler(setup) if setup.scaler else None
        self.scheduler = SCHEDULERS[setup.scheduler](self.optimizers[0]) if setup.scheduler != "none" else None
        state = self.module.state_dict() if setup.ema else {}
        self.ema = {name: value.clone() for name, value in state.items() if value.is_floating_point()}
        self.accelerator = None
        if setup.accelerate:
            from accelerate import Accelerator

            self.accelerator = Accelerator(cpu=True, device_placement=False, gradient_accumulation_steps=setup.window)
            self.network, *self.optimizers = self.accelerator.prepare(self.network, *self.optimizers)
        self.work, self.opens_window, self.closes_window, self.batch = "train", True, True, None

    def step(self, batch):
        image, label = batch["image"], batch["label"]
        setup = self.setup
        if self.work == "nothing":
            return 0.0
        with self.accelerator.accumulate(self.network) if self.accelerator else nullcontext():
            if self.opens_window and not setup.zero_after:
                self.zero_grad()
            loss = self.forward(image, label)
            if self.work == "forward" or (setup.early_return and not loss.isfinite()):
                return loss.item()
            self.backward(loss)
            closes_window = self.accelerator.sync_gradients if self.accelerator else self.closes_window
            if closes_window and setup.clip:
                self.clip()
            check(label, AFTER_BACKWARD)
            if closes_window or self.accelerator:  # Accelerate's optimizers know when to do nothing.
                self.update()
                if setup.zero_after:
                    self.zero_grad()
            if closes_window and not setup.schedule_outside:
                self.schedule()
        return loss.item()

    def after_good_step(self):
        if self.setup.schedule_outside and self.closes_window and self.work == "train":
            self.schedule()

    def forward(self, image, label):
        device = self.setup.device
        with torch.autocast(device, torch.float16) if self.scaler else nullcontext():
            return loss_function(self.network(image.to(device)), label.to(device))

    def backward(self, loss):
        if self.accelerator:
            self.accelerator.backward(loss)
        else:
            loss = loss / self.setup.window
            (self.scaler.scale(loss) if self.scaler else loss).backward()

    def clip(self):
        if self.scaler:
            self.scaler.unscale_(self.optimizers[0])
        nn.utils.clip_grad_norm_(self.optimizers[0].param_groups[0]["params"], 0.5)

    def update(self):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
        if self.scaler:
            self.scaler.update()

    def zero_grad(self):
        for owner in [self.network] if self.setup.zero_network else self.optimizers:
            owner.zero_grad(set_to_none=not self.setup.keep_zeros)

    def schedule(self):
        self.step_scheduler()
        self.update_ema()

    def step_scheduler(self):
        if self.scheduler:
            self.scheduler.step()

    def update_ema(self):
        state = self.module.state_dict() if self.ema else {}
        for name, average in self.ema.items():
            average.lerp_(state[name], 0.1)
