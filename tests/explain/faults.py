"""Real faults, made with MONAI's networks, losses and transforms, each with the cause and origin that is right."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from monai import losses, transforms
from monai.networks.blocks import SABlock
from monai.networks.nets import BasicUNet, SegResNet, UNet, VarAutoEncoder
from torch import nn
from torch.optim import SGD, Adam

from tests.support import INF, NAN


def unet(**options):
    return UNet(2, 1, 2, (4, 8), (2,), **options)


def with_head(head):
    return lambda: nn.Sequential(unet(), head)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Root(nn.Module):
    def forward(self, x):
        return x.relu().mul(0.0).sqrt() + x


class MaskedAttention(nn.Module):
    """Attends along each row of pixels, and never to the first `hidden` of them."""

    def __init__(self, hidden):
        super().__init__()
        self.register_buffer("mask", torch.zeros(32).masked_fill(torch.arange(32) < hidden, -INF))

    def forward(self, x):
        return (x + self.mask).softmax(-1) + x


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = SABlock(32, 2)

    def forward(self, x):
        return self.attention(x[:, 0] * 300).unsqueeze(1).expand(-1, 2, -1, -1)


class FlakyKernel(nn.Module):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return x * (NAN if type(self).calls == 3 else 1.0)


class SlopeFromNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * NAN)


dice = losses.DiceLoss(to_onehot_y=True, softmax=True)


@dataclass(frozen=True)
class Fault:
    """`spoil` changes the third batch, or the state before it. `origin` has parts of phase, op, module and source."""

    cause: str
    origin: tuple | None = None
    network: Callable = unet
    loss: Callable = dice
    optimizer: Callable = partial(Adam, lr=1e-3)
    spoil: Callable = lambda run: None
    autocast: torch.dtype | None = None
    samples: tuple | None = None
    advice: str = ""
    steps: int = 3


def change(key, transform, sample=1):
    def spoil(run):
        run.batch[key][sample] = transform(run.batch[key][sample])

    return spoil


def one_voxel(value):
    return lambda image: image.index_put((torch.tensor(0),) * 3, torch.tensor(value))


def first_moment(run):
    return next(iter(run.optimizer.state.values()))["exp_avg"]


def kl_with_runaway_variance(output, label):
    reconstruction, mean, log_variance, _ = output
    return reconstruction.square().mean() + ((log_variance + 100).exp() + mean.square()).mean()


empty_label = change("label", torch.zeros_like)
blank_image = change("image", torch.zeros_like)
HERE = "faults.py"

FAULTS = {
    "a NaN voxel spread by NormalizeIntensity": Fault(
        "bad_input",
        spoil=change("image", lambda image: transforms.NormalizeIntensity()(one_voxel(NAN)(image))),
        samples=(1,),
        advice="put FillNonFinited(keys=['image']) right after LoadImaged",
    ),
    "an Inf voxel": Fault("bad_input", spoil=change("image", one_voxel(INF), 0), samples=(0,)),
    "NaN in a regression target": Fault(
        "bad_input",
        loss=losses.SSIMLoss(2),
        network=lambda: UNet(2, 1, 1, (4, 8), (2,)),
        spoil=change("label", one_voxel(NAN)),
        advice="mask them before the loss",
    ),
    "a NaN weight": Fault("corrupt_state", spoil=lambda run: next(run.net.parameters()).data.fill_(NAN)),
    "a NaN running mean": Fault(
        "corrupt_state",
        network=partial(unet, norm="batch"),
        spoil=lambda run: next(run.net.buffers()).fill_(NAN),
        advice="eval()",
    ),
    "a NaN moment in Adam": Fault("corrupt_state", spoil=lambda run: first_moment(run).fill_(NAN)),
    "a NaN learning rate": Fault("corrupt_state", spoil=lambda run: run.optimizer.param_groups[0].update(lr=NAN)),
    "a learning rate that is too high": Fault(
        "divergence",
        network=partial(unet, norm=None),
        loss=lambda pred, label: (pred - label).square().mean(),
        optimizer=partial(SGD, lr=3.0),
        steps=40,
        advice="Lower the learning rate",
    ),
    "a learning rate that is too high for float16": Fault(
        "divergence",
        loss=lambda pred, label: (pred.float() - label).square().mean(),
        optimizer=partial(SGD, lr=10.0),
        autocast=torch.float16,
        steps=40,
        advice="Lower the learning rate",
    ),
    "an update that overflows": Fault(
        "divergence",
        ("optimizer", "SGD", "", None),
        loss=lambda pred, label: 1e4 * dice(pred, label),
        optimizer=partial(SGD, lr=1e-8),
        spoil=lambda run: run.optimizer.param_groups[0].update(lr=3e38),
    ),
    "Inf filled by SignalFillEmpty": Fault(
        "bad_input",
        ("forward", "", "model.0", "monai"),
        spoil=change("image", lambda image: transforms.SignalFillEmpty()(image * INF)),
        advice="SignalFillEmptyd",
    ),
    "a VAE's exploding variance": Fault(
        "divergence",
        ("forward", "exp", None, HERE),
        network=lambda: VarAutoEncoder(2, (1, 32, 32), 1, 2, (4,), (2,)),
        loss=kl_with_runaway_variance,
        advice="above 88",
    ),
    "a blank crop divided by its spread": Fault(
        "blank_input",
        ("forward", "div", "0", HERE),
        network=lambda: nn.Sequential(Apply(lambda x: x / x.std((2, 3), keepdim=True)), unet()),
        spoil=blank_image,
        samples=(1,),
        advice="RandCropByPosNegLabeld",
    ),
    "a blank crop through BasicUNet in float16": Fault(
        "blank_input",
        ("backward", "Backward", "", "monai"),
        network=lambda: BasicUNet(2, features=(4, 4, 4, 4, 4, 4), bias=False),
        loss=lambda pred, label: 1e3 * dice(pred.float(), label),
        optimizer=partial(SGD, lr=0.0),
        spoil=blank_image,
        autocast=torch.float16,
        samples=(1,),
    ),
    "raw intensities under float16": Fault(
        "precision",
        ("forward", "_to_copy", "model.0.conv", "monai"),
        spoil=change("image", lambda image: image * 1e5),
        autocast=torch.float16,
        samples=(1,),
        advice="NormalizeIntensityd",
    ),
    "attention scores beyond float16": Fault(
        "precision",
        ("forward", "bmm", "attention", "selfattention.py"),
        network=Tokens,
        autocast=torch.float16,
        spoil=change("image", lambda image: image * 30),
        advice="Run module 'attention' in float32",
    ),
    "an epsilon that is 0 in a cast to half": Fault(
        "precision",
        ("forward", "log", None, HERE),
        loss=lambda pred, label: -(pred.sigmoid().half() * label.half() + 1e-8).log().mean(),
        advice="6e-8",
    ),
    "a network in half that overflows": Fault(
        "precision",
        ("forward", "pow", None, HERE),
        network=lambda: nn.Sequential(Apply(torch.Tensor.half), unet().half()),
        loss=lambda pred, label: (pred + 300).square().mean(),
        optimizer=partial(SGD, lr=1e-6),
    ),
    "Adam on float16 weights": Fault(
        "precision",
        ("optimizer", "Adam", "1.model", None),
        network=lambda: nn.Sequential(Apply(torch.Tensor.half), unet().half()),
        loss=lambda pred, label: dice(pred.float(), label),
        advice="Keep the weights in float32",
    ),
    "Dice without smoothing on an empty label": Fault(
        "unstable_op",
        ("forward", "div", "DiceLoss", "dice.py"),
        loss=losses.DiceLoss(
            include_background=False, to_onehot_y=True, other_act=lambda x: (x - 50).relu(), smooth_nr=0, smooth_dr=0
        ),
        spoil=empty_label,
        samples=(1,),
        advice="Give DiceLoss a positive smooth_nr and smooth_dr",
    ),
    "cross-entropy with every voxel ignored": Fault(
        "unstable_op",
        ("forward", "nll_loss", None, HERE),
        loss=lambda pred, label: nn.functional.cross_entropy(pred, label[:, 0].long(), ignore_index=0),
        spoil=lambda run: run.batch["label"].zero_(),
        advice="ignore_index",
    ),
    "the mean over no foreground": Fault(
        "unstable_op",
        ("forward", "mean", None, HERE),
        loss=lambda pred, label: pred[:, :1][label > 0].mean(),
        spoil=lambda run: run.batch["label"].zero_(),
        advice="empty target",
    ),
    "log of a saturated softmax": Fault(
        "unstable_op",
        ("forward", "log", None, HERE),
        network=lambda: SegResNet(2, 8, 1, 2, blocks_down=(1,), blocks_up=()),
        loss=lambda pred, label: -((pred * 1e3).softmax(1).log() * label).mean(),
        advice="log_softmax",
    ),
    "the slope of a root in a layer": Fault(
        "unstable_op", ("backward", "SqrtBackward", "1", HERE), network=with_head(Root())
    ),
    "the slope of a root in a scripted layer": Fault(
        "unstable_op",
        ("backward", "SqrtBackward", "1", ""),
        # A new class, since TorchScript fuses the graph of one that has run before, and the origin is then that graph.
        network=lambda: nn.Sequential(unet(), torch.jit.script(type("Root", (Root,), {})())),
    ),
    "the slope of a root in a compiled network": Fault(
        "unstable_op",
        ("backward", "SqrtBackward", "1", HERE),
        network=lambda: torch.compile(nn.Sequential(unet(), Root()), backend="aot_eager"),
    ),
    "the slope of a root under checkpointing": Fault(
        "unstable_op",
        ("backward", "SqrtBackward", "1", HERE),
        network=with_head(Apply(lambda x: torch.utils.checkpoint.checkpoint(Root(), x, use_reentrant=False))),
    ),
    "a focal power below one": Fault(
        "unstable_op",
        ("backward", "PowBackward", None, HERE),
        loss=lambda pred, label: (dice(pred, label) * label.amax((1, 2, 3))).pow(0.75).sum(),
        spoil=empty_label,
    ),
    "a root behind GeneralizedDiceLoss's harmless Inf": Fault(
        "unstable_op",
        ("backward", "SqrtBackward", None, HERE),
        loss=lambda pred, label: (
            losses.GeneralizedDiceLoss(to_onehot_y=True, softmax=True)(pred, label)
            + (pred * label).square().sum((1, 2, 3)).sqrt().sum()
        ),
        spoil=empty_label,
        advice="clamp_min(1e-8).sqrt()",
    ),
    "a log behind a deliberate mask": Fault(
        "unstable_op",
        ("forward", "log", None, HERE),
        network=with_head(MaskedAttention(4)),
        loss=lambda pred, label: (pred.abs() * label.amax((1, 2, 3), keepdim=True)).log().mean(),
        spoil=empty_label,
        samples=(1,),
    ),
    "a root beside a mask in the same tensor": Fault(
        "unstable_op",
        ("forward", "sqrt", "1", HERE),
        network=with_head(Apply(lambda x: (-x.abs()).masked_fill(x > 0, INF).sqrt().clamp_max(1))),
    ),
    "attention with nothing left unmasked": Fault(
        "unstable_op", ("forward", "softmax", "1", HERE), network=with_head(MaskedAttention(32)), advice="unmasked"
    ),
    "a 0/0 that binary cross-entropy refuses": Fault(
        "unstable_op",
        ("forward", "div", None, HERE),
        loss=lambda pred, label: nn.BCELoss()(pred[:, :1].sigmoid() * label.sum() / label.sum(), label),
        spoil=lambda run: run.batch["label"].zero_(),
    ),
    "a root beside a harmless Inf in the same tensor": Fault(
        "unstable_op",
        ("forward", "sqrt", "1", HERE),
        network=with_head(Apply(lambda x: (1 / x.relu() - 1e9).sqrt().clamp_max(1))),
    ),
    "a log beside a root whose NaN `where` drops": Fault(
        "unstable_op",
        ("forward", "log", "1", HERE),
        network=with_head(Apply(lambda x: torch.where(x > 0, x.sqrt(), x.log()))),
    ),
    "an in-place log": Fault(
        "unstable_op", ("forward", "log", "1", HERE), network=with_head(Apply(lambda x: (x * 1).log_()))
    ),
    "Adam with eps=0": Fault(
        "unstable_op",
        ("optimizer", "Adam", "", None),
        loss=lambda pred, label: pred[:, 0].mean(),
        optimizer=partial(Adam, eps=0.0),
    ),
    "a kernel that fails once": Fault("transient", network=with_head(FlakyKernel())),
    "a NaN from NumPy in a custom backward": Fault(
        "unknown", ("backward", "", "", ""), network=with_head(Apply(SlopeFromNumpy.apply))
    ),
}
