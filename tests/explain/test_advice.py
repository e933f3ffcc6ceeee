"""Each piece of advice is followed, with its own code where it has some, and the task is then learned."""

import re
from dataclasses import replace
from functools import partial
from itertools import pairwise, takewhile

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from monai import transforms as mt
from monai.data import DataLoader, Dataset, list_data_collate
from monai.losses import DiceLoss
from torch import nn
from torch.distributions import Normal
from torch.optim import SGD, Adam

from monai_nanguard import (
    CheckVolumed,
    FillNonFinite,
    FillNonFinited,
    GuardedDataset,
    NanGuard,
    StepGuard,
    trace_transforms,
)
from monai_nanguard.explain import advice
from tests.cli.command import runner
from tests.explain.faults import Apply
from tests.explain.task import HALF, Task, advice_for, assert_learns, by_spread, cases, mse, set_to, small_net
from tests.support import INF, NAN, make_step, warnings_in

F = nn.functional


def without_the_case(batch):
    return None if "case_7_1" in batch["name"] else batch


def plus(term):
    """The task with a further term of the loss, which gets the prediction and a zero that depends on it."""
    return Task(loss=lambda pred, label: mse(pred, label) + 1e-3 * term(pred, (pred * 0).flatten()).mean())


def ctc(pred, **options):
    logits = pred.flatten()[:6].view(2, 1, 3).log_softmax(2)
    return F.ctc_loss(logits, torch.tensor([[1, 2, 1]]), [2], [3], **options)


def ignored(pred, **options):
    return F.cross_entropy(pred.flatten(1), torch.full((2,), -100), **options)


def dice(zero, **options):
    return DiceLoss(**options)(zero.view(1, 1, -1), zero.detach().view(1, 1, -1))


def gram(zero):
    return zero[:4].view(2, 2) + 1


def identity(zero):
    return zero[:4].view(2, 2) + torch.eye(2)


# By the key of the advice: the term that fails, words of the advice, and the term as advised.
TERMS = {
    "softmax": (
        lambda p, z: z.masked_fill(z == 0, -INF).softmax(0),
        "finfo(dtype).min",
        lambda p, z: z.masked_fill(z == 0, torch.finfo(z.dtype).min).softmax(0),
    ),
    "rsqrt": (lambda p, z: z.rsqrt(), "(x + 1e-8).rsqrt()", lambda p, z: (z + 1e-8).rsqrt()),
    "sqrt": (lambda p, z: z.sqrt(), "x.clamp_min(1e-8).sqrt()", lambda p, z: z.clamp_min(1e-8).sqrt()),
    "log": (lambda p, z: z.log(), "x.clamp_min(1e-8)", lambda p, z: z.clamp_min(1e-8).log()),
    "pow": (lambda p, z: z.pow(0.3), "x.clamp_min(1e-8)", lambda p, z: z.clamp_min(1e-8).pow(0.3)),
    **{
        name: (
            lambda p, z, name=name: getattr(z + 1, name)(),
            "just inside (-1, 1)",
            lambda p, z, name=name: getattr((z + 1).clamp(-1 + 1e-6, 1 - 1e-6), name)(),
        )
        for name in ("acos", "asin", "atanh")
    },
    "div": (lambda p, z: z / z, "add an epsilon", lambda p, z: z / (z + 1e-8)),
    "reciprocal": (lambda p, z: 1 / z, "add an epsilon", lambda p, z: 1 / (z + 1e-8)),
    "mean": (lambda p, z: z[:0].mean(), "sum() / max(count, 1)", lambda p, z: z[:0].sum() / max(0, 1)),
    "nll_loss": (lambda p, z: ignored(p), "reduction='sum'", lambda p, z: ignored(p, reduction="sum") / max(0, 1)),
    "std": (lambda p, z: z[:1].std(), "correction=0", lambda p, z: (z[:1].var(correction=0) + 1e-8).sqrt()),
    "var": (lambda p, z: z[:1].var(), "correction=0", lambda p, z: z[:1].var(correction=0)),
    "norm": (
        lambda p, z: F.layer_norm(z, z.shape, eps=0.0),
        "positive eps",
        lambda p, z: F.layer_norm(z, z.shape, eps=1e-5),
    ),
    "ctc": (lambda p, z: ctc(p), "zero_infinity=True", lambda p, z: ctc(p, zero_infinity=True)),
    "smoothing": (
        lambda p, z: dice(z, smooth_nr=0, smooth_dr=0),
        "smooth_nr and smooth_dr",
        lambda p, z: dice(z, smooth_nr=1e-5, smooth_dr=1e-5),
    ),
    "any other": (lambda p, z: (z + 1).erfinv(), "with an epsilon", lambda p, z: (z + 1 - 1e-4).erfinv()),
    "a constant Inf": (lambda p, z: z * torch.tensor([INF]), "by a finite value", lambda p, z: z * torch.tensor([1.0])),
    "a singular matrix": (
        lambda p, z: torch.linalg.cholesky(gram(z)),
        "m + 1e-4 * torch.eye",
        lambda p, z: torch.linalg.cholesky(gram(z) + 1e-4 * torch.eye(2)),
    ),
    "eig": (
        lambda p, z: torch.linalg.eigh(identity(z))[1].pow(3),
        "m + 1e-4 * torch.randn_like(m)",
        lambda p, z: torch.linalg.eigh(identity(z) + 1e-4 * torch.randn_like(identity(z)))[1].pow(3),
    ),
    "svd": (
        lambda p, z: torch.linalg.svd(identity(z))[0].pow(3),
        "m + 1e-4 * torch.randn_like(m)",
        lambda p, z: torch.linalg.svd(identity(z) + 1e-4 * torch.randn_like(identity(z)))[0].pow(3),
    ),
    "logits": (
        lambda p, z: (z - 2).log(),
        "apply softmax or sigmoid first",
        lambda p, z: (z - 2).sigmoid().log(),
    ),
    "a scale of 0": (
        lambda p, z: Normal(z, F.softplus(z - 200)).log_prob(z),
        "softplus(x) + 1e-6",
        lambda p, z: Normal(z, F.softplus(z - 200) + 1e-6).log_prob(z),
    ),
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", TERMS)
def test_an_unstable_operator(name):
    broken, words, fixed = TERMS[name]
    advice_for(replace(plus(broken), epochs=1), "unstable_op", words)
    assert_learns(plus(fixed))


def test_no_operators_advice_is_left_out():
    assert set(advice._SINGULARITIES) <= set(TERMS)


class InFloat32(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float())


class Scaled(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1e3], dtype=dtype))

    def forward(self, x):
        return x * (self.scale * self.scale).float() / 1e6


class ActNorm(nn.Module):
    """Takes its scale from the first batch, in which the fourth channel is constant."""

    def __init__(self, eps):
        super().__init__()
        self.scale, self.eps = nn.Parameter(torch.ones(4, 1, 1)), eps

    def forward(self, x):
        x = x * (torch.arange(4) < 3).view(4, 1, 1)
        if self.eps is not None:
            self.scale.data.copy_(1 / (x.std((0, 2, 3)) + self.eps).view(4, 1, 1))
            self.eps = None
        return x * self.scale


def through_a_large_number(x):
    return x * 1e3 * 1e3 / 1e3 / 1e3


def through_an_epsilon(x):
    return x + x * 0 / (x * 0 + 1e-8)


def in_numpy(x):
    """0, or NaN in float16, from an overflow that no torch operator sees."""
    values = x.detach().float().numpy().astype("float16" if x.dtype == HALF else "float32")
    with np.errstate(all="ignore"):
        return float(0 * (values * 1e3 * 1e3).max())


def checked_in_numpy(x):
    if np.isnan(in_numpy(x)):
        raise ValueError("The features hold NaN.")
    return x


def when_odd(label, value):
    """`value` in the batch whose first label has been set to 0, and else 0."""
    return value * (label.flatten()[0] == 0)


def at_step(step, change):
    return lambda number, net, optimizer: change(net, optimizer) if number == step else None


def validate_on_nan(net, evaluating):
    net.train(not evaluating)(torch.full((2, 1, 8, 8), NAN))
    net.train()


def unwritten(like):
    torch.use_deterministic_algorithms(True)  # torch.empty then holds NaN, as used memory can.
    try:
        return torch.empty_like(like)
    finally:
        torch.use_deterministic_algorithms(False)


def unset_bias():
    net = small_net()
    net[0].bias.data[1] = NAN
    return net


mark = set_to("label", 0.0, (0, 0, 0, 0))
clip = mt.ScaleIntensityRanged("image", -1, 2, -1, 2, clip=True)
blank = Task(network=lambda: nn.Sequential(Apply(by_spread), small_net()), spoil=set_to("image", 0.0, 1))
overflowing = Task(network=lambda: small_net(Apply(through_a_large_number)), autocast=HALF)
in_half = Task(
    network=lambda: nn.Sequential(Apply(torch.Tensor.half), small_net().half()), loss=lambda p, y: p.sum() * 0
)

# A task that fails, its cause, words of the advice, and the changes that the advice asks for.
FIXES = {
    "fill an image": (
        Task(spoil=set_to("image", NAN)),
        "bad_input",
        "put FillNonFinited(keys=['image']) right after LoadImaged",
        {"prepare": FillNonFinited(keys=["image"])},
    ),
    "drop a lost label": (Task(spoil=set_to("label", NAN, 1)), "bad_input", "drop the", {"prepare": without_the_case}),
    "clip a hot voxel": (Task(spoil=set_to("image", 1e30)), "bad_input", "clip=True", {"prepare": clip}),
    "drop a huge label": (Task(spoil=set_to("label", 1e30)), "bad_input", "Do not clip", {"prepare": without_the_case}),
    "keep a blank crop out": (blank, "blank_input", "Keep blank crops out", {"prepare": without_the_case}),
    "fix the operator for a blank crop": (
        blank,
        "blank_input",
        "add an epsilon",
        {"network": lambda: nn.Sequential(Apply(lambda x: by_spread(x, 1e-8)), small_net())},
    ),
    "scale the input": (
        Task(prepare=lambda batch: {**batch, "image": batch["image"] * 1e5}, autocast=HALF),
        "precision",
        "NormalizeIntensityd",
        {"prepare": lambda batch: mt.NormalizeIntensityd("image")({**batch, "image": batch["image"] * 1e5})},
    ),
    "run a module in float32": (
        overflowing,
        "precision",
        "Run module '1' in float32",
        {"network": lambda: small_net(InFloat32(Apply(through_a_large_number)))},
    ),
    "use bfloat16": (overflowing, "precision", "bfloat16 has the range", {"autocast": torch.bfloat16}),
    "keep the weights in float32": (
        in_half,
        "precision",
        "Keep the weights in float32 and use torch.autocast",
        {"network": small_net, "loss": mse, "autocast": HALF},
    ),
    "give half weights a larger eps": (
        in_half,
        "precision",
        "use eps=1e-4",
        {"loss": lambda p, y: mse(p.float(), y), "optimizer": lambda parameters: Adam(parameters, 0.02, eps=1e-4)},
    ),
    "make the weights bfloat16": (
        in_half,
        "precision",
        "or bfloat16",
        {
            "network": lambda: nn.Sequential(Apply(torch.Tensor.bfloat16), small_net().bfloat16()),
            "loss": lambda p, y: mse(p.float(), y),
        },
    ),
    "keep a buffer in float32": (
        Task(network=lambda: small_net(Scaled(HALF))),
        "precision",
        "module '1' are half precision by hand",
        {"network": lambda: small_net(Scaled(torch.float32))},
    ),
    "keep a buffer in float32 under autocast too": (
        Task(network=lambda: small_net(Scaled(HALF)), autocast=HALF),
        "precision",
        "module '1' are half precision by hand",
        {"network": lambda: small_net(Scaled(torch.float32))},
    ),
    "fix what zeroed a module's input": (
        Task(network=lambda: small_net(Apply(lambda x: x * (x > 99)), Apply(by_spread))),
        "unstable_op",
        "Find what zeroed that module's input",
        {"network": lambda: small_net(Apply(lambda x: x * (x > -99)), Apply(by_spread))},
    ),
    "give ActNorm an epsilon": (
        Task(network=lambda: small_net(ActNorm(0.0))),
        "corrupt_state",
        "sets this weight from its input",
        {"network": lambda: small_net(ActNorm(1e-6))},
    ),
    "keep an epsilon from rounding to 0": (
        Task(network=lambda: small_net(Apply(through_an_epsilon)), autocast=HALF),
        "precision",
        "An epsilon below 6e-8 is 0",
        {"network": lambda: small_net(InFloat32(Apply(through_an_epsilon)))},
    ),
    "use bfloat16 where no operator is at fault": (
        Task(network=lambda: small_net(Apply(checked_in_numpy)), autocast=HALF),
        "precision",
        "Use bfloat16, or switch autocast off",
        {"autocast": torch.bfloat16},
    ),
    "scale an input that makes float32 overflow": (
        Task(prepare=lambda batch: {**batch, "image": batch["image"] * 1e12}, options={"explain": False}),
        "divergence",
        "Scale it first, for example with NormalizeIntensityd",
        {"prepare": lambda batch: mt.NormalizeIntensityd("image")({**batch, "image": batch["image"] * 1e12})},
    ),
    "fill Inf with another transform": (
        Task(spoil=set_to("image", INF), prepare=mt.SignalFillEmptyd("image")),
        "bad_input",
        "SignalFillEmptyd turns Inf into 3.4e38; FillNonFinited does not",
        {"prepare": FillNonFinited("image")},
    ),
    "mask a huge label": (
        Task(spoil=set_to("label", 1e30)),
        "bad_input",
        "leave it out of the loss",
        {"loss": lambda p, y: mse(p[y < 1e29], y[y < 1e29])},
    ),
    "lower the learning rate": (
        Task(optimizer=lambda parameters: SGD(parameters, 1.5)),
        "divergence",
        "Lower the learning rate to a tenth",
        {"optimizer": lambda parameters: SGD(parameters, 0.15)},
    ),
    "clamp an exponent": (
        Task(loss=lambda p, y: mse(p, y) + 1e-40 * (p * 0 + when_odd(y, 100)).exp().mean(), spoil=mark),
        "unstable_op",
        "clamp its argument",
        {"loss": lambda p, y: mse(p, y) + 1e-40 * (p * 0 + when_odd(y, 100)).clamp_max(80).exp().mean()},
    ),
    "clamp before a square": (
        Task(loss=lambda p, y: mse(p, y) + 1e-9 * (p * 0 + when_odd(y, 1e20)).square().mean(), spoil=mark),
        "unstable_op",
        "Clamp or normalize",
        {"loss": lambda p, y: mse(p, y) + 1e-9 * (p * 0 + when_odd(y, 1e20)).clamp_max(1e3).square().mean()},
    ),
    "give Adam an eps": (
        Task(
            network=lambda: small_net(Apply(lambda x: x * (torch.arange(4) > 0).view(4, 1, 1))),
            optimizer=lambda parameters: Adam(parameters, 0.02, eps=0.0),
        ),
        "unstable_op",
        "positive eps, such as 1e-8",
        {"optimizer": lambda parameters: Adam(parameters, 0.02, eps=1e-8)},
    ),
    "initialize a weight": (Task(network=unset_bias), "corrupt_state", "torch.empty", {"network": small_net}),
    "remove a write to a weight": (
        Task(before_step=at_step(5, lambda net, _: net[0].weight.data.div_(0))),
        "corrupt_state",
        "code that writes to this tensor",
        {"before_step": Task().before_step},
    ),
    "call eval": (
        Task(
            network=lambda: small_net(nn.BatchNorm2d(4)), before_step=at_step(5, lambda n, _: validate_on_nan(n, False))
        ),
        "corrupt_state",
        "call eval() before validating",
        {"before_step": at_step(5, lambda net, _: validate_on_nan(net, True))},
    ),
    "fix the schedule": (
        Task(before_step=at_step(5, lambda _, optimizer: optimizer.param_groups[0].update(lr=NAN))),
        "corrupt_state",
        "the scheduler",
        {"before_step": at_step(5, lambda _, optimizer: optimizer.param_groups[0].update(lr=0.02))},
    ),
    "keep moments in float32": (
        Task(
            network=lambda: nn.Sequential(Apply(torch.Tensor.half), small_net().half()),
            loss=lambda p, y: 2e4 * mse(p.float(), y),
            optimizer=lambda parameters: Adam(parameters, 0.02, eps=1e-4),
        ),
        "corrupt_state",
        "keep them in float32 and use torch.autocast",
        {"network": small_net, "autocast": HALF, "loss": lambda p, y: 2e4 * mse(p.float(), y)},
    ),
    "use zeros for empty": (
        plus(lambda p, z: z + unwritten(z)),
        "unknown",
        "torch.zeros",
        {"loss": plus(lambda p, z: z + torch.zeros_like(z)).loss},
    ),
    "fix a constant": (
        plus(lambda p, z: z * NAN),
        "unknown",
        "Check the constants",
        {"loss": plus(lambda p, z: z * 1.0).loss},
    ),
}


@pytest.mark.parametrize("name", FIXES)
def test_a_fix(name):
    task, cause, words, changes = FIXES[name]
    advice_for(task, cause, words)
    assert_learns(replace(task, **changes))


def test_an_epsilon_is_blamed_only_for_a_singularity():
    task = Task(network=lambda: small_net(Apply(lambda x: x + in_numpy(x))), autocast=HALF)
    assert "epsilon" not in advice_for(task, "precision", "Run module '1' in float32")


def with_missing_labels(batch):
    missing = torch.rand(batch["label"].shape, generator=torch.Generator().manual_seed(0)) < 0.4
    return {**batch, "label": batch["label"].masked_fill(missing, NAN)} if "case_0_0" not in batch["name"] else batch


def masked_as_in(text):
    def loss(pred, label):
        values = {"pred": pred, "label": label}
        exec(re.search("`(known.+?)`", text)[1], values)
        return mse(values["pred"], values["label"])

    return loss


def test_a_target_is_masked_and_never_filled():
    def masked_too_late(pred, label):
        return (pred - label).square()[~label.isnan()].mean()

    task = Task(loss=masked_too_late, prepare=with_missing_labels)
    text = advice_for(task, "bad_input", "Do not fill 'label'")
    assert "FillNonFinite" not in text
    assert_learns(replace(task, loss=masked_as_in(text)))
    assert (
        replace(task, prepare=lambda batch: FillNonFinited("label", replacement=0)(with_missing_labels(batch))).train()[
            1
        ]
        > 1
    )


def test_the_whole_loss_goes_into_float32():
    """With only the failing line in float32 the next one overflows."""

    def loss(pred, label, wide_lines=0):
        first = pred.float() if wide_lines else pred
        error = ((first - label.to(first.dtype)) * 1e3).square().mean() / 1e6
        second = pred.float() if wide_lines > 1 else pred
        return error + 0 * (second * 1e3).square().mean()

    task = Task(loss=loss, autocast=HALF)
    advice_for(task, "precision", "Compute the whole loss in float32")
    advice_for(replace(task, loss=lambda p, y: loss(p, y, 1)), "precision", "whole loss")
    assert_learns(replace(task, loss=lambda p, y: loss(p.float(), y.float())))


def test_the_transform_that_made_the_nan_is_fixed_and_nothing_is_filled():
    def pipeline(*first):
        steps = [*first, mt.AdjustContrastd("image", 1.1), mt.Lambdad("image", lambda x: x.float() / 4e4 + 0.5)]
        traced = trace_transforms(steps, action="flag")

        def prepare(batch):
            images = (batch["image"] * 4e4 - 2e4).clamp(-3e4, 3e4).short()
            return list_data_collate(
                [traced({"image": x, "label": y}) for x, y in zip(images, batch["label"], strict=True)]
            )

        return Task(prepare=prepare)

    text = advice_for(pipeline(), "bad_input", "AdjustContrastd got int16")
    assert "FillNonFinite" not in text
    assert_learns(pipeline(eval(re.search("`(.+?)`", text)[1], {"torch": torch, **vars(mt)})))


def test_blank_crops_are_kept_out_by_a_guarded_dataset():
    advice_for(blank, "blank_input", "CheckVolumed after the crop and wrap the dataset in GuardedDataset")
    samples = [
        {"image": x, "label": y} for batch in cases() for x, y in zip(batch["image"], batch["label"], strict=True)
    ]
    samples[15]["image"] = torch.zeros(1, 8, 8)
    batches = list(DataLoader(GuardedDataset(Dataset(samples, CheckVolumed("image"))), batch_size=2))
    assert_learns(replace(blank, prepare=lambda batch: batches[int(batch["name"][0].split("_")[1])]))


@pytest.mark.parametrize("damage", ["exp_avg_sq", "running_var"])
def test_a_checkpoint_is_repaired(damage, tmp_path, monkeypatch, capsys):
    def save(net, optimizer):
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict()}
        (state["net"]["1.running_var"] if damage == "running_var" else state["optimizer"]["state"][0][damage]).fill_(
            NAN
        )
        torch.save(state, tmp_path / "bad.pt")

    def load(net, optimizer):
        state = torch.load(tmp_path / "good.pt")
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])

    task = Task(network=lambda: small_net(nn.BatchNorm2d(4)), before_step=at_step(5, save))
    advice_for(task, "corrupt_state", "`nanguard checkpoint FILE --repair OUT`")
    assert runner(monkeypatch, capsys)("checkpoint", tmp_path / "bad.pt", "--repair", tmp_path / "good.pt").status == 0
    assert_learns(replace(task, before_step=at_step(1, load)))


def test_a_new_optimizer_replaces_bad_moments():
    def load(net, optimizer):
        next(iter(optimizer.state.values()))["exp_avg_sq"].fill_(NAN)

    def start_anew(net, optimizer):
        load(net, optimizer)
        optimizer.load_state_dict(Adam(net.parameters(), 0.02).state_dict())

    advice_for(Task(before_step=at_step(5, load)), "corrupt_state", "start a new optimizer")
    assert_learns(Task(before_step=at_step(5, start_anew)))


@pytest.mark.parametrize("step", [1, 5])
def test_the_newest_sound_checkpoint_is_loaded(step, tmp_path, monkeypatch, capsys):
    files = [tmp_path / f"{epoch}.pt" for epoch in range(2)]
    for epoch, net in enumerate([small_net(), unset_bias()]):
        torch.save({"epoch": epoch, "net": net.state_dict()}, files[epoch])

    def loading(file):
        return Task(before_step=at_step(step, lambda net, _: net.load_state_dict(torch.load(file)["net"])))

    advice_for(loading(files[1]), "corrupt_state", "`nanguard checkpoint FILE...` names the newest sound one")
    printed = runner(monkeypatch, capsys)("checkpoint", *files).out
    assert_learns(loading(re.search(r"Newest sound checkpoint: (.+\.pt)", printed)[1]))


def test_an_image_in_a_tuple_is_filled():
    spoil, net, guard, batch = set_to("image", NAN), small_net(), StepGuard(), cases()[0]
    spoil(batch)
    guard(lambda batch: mse(net(batch[0]), batch[1]))((batch["image"], batch["label"]))
    assert "put FillNonFinite() right after loading" in guard.incidents[0].advice
    assert_learns(Task(spoil=spoil, prepare=lambda batch: {**batch, "image": FillNonFinite()(batch["image"])}))


def test_a_target_under_an_unusual_key_is_masked():
    net, guard, batch = small_net(), StepGuard(), with_missing_labels(cases()[1])
    guard(lambda batch: mse(net(batch["ct"]), batch["dose"]))({"dose": batch["label"], "ct": batch["image"]})
    text = guard.incidents[0].advice
    assert "If 'dose' is a target or a weight and no image, do not fill" in text
    assert_learns(Task(loss=masked_as_in(text), prepare=with_missing_labels))


def test_group_normalization_replaces_batch_norm_on_one_sample(caplog):
    def network(norm):
        layers = [layer for _ in range(16) for layer in (norm(), nn.Conv2d(4, 4, 1, bias=False))]
        return lambda: small_net(*layers)

    task = Task(network=network(lambda: nn.BatchNorm2d(4)), spoil=set_to("image", 0.0, 0), size=1, epochs=1)
    advice_for(task, "blank_input", "use instance or group normalization")
    assert "BatchNorm is training on batches of one sample" in caplog.text
    assert_learns(
        replace(task, network=network(lambda: nn.GroupNorm(1, 4)), epochs=25, optimizer=lambda p: Adam(p, 0.005))
    )


def as_nnunet(batch):
    return {"keys": batch["name"], "target": [batch["label"], batch["label"][..., ::2, ::2]], "data": batch["image"]}


@pytest.mark.parametrize(
    ("spoil", "cause", "words"),
    [
        (set_to("image", NAN), "bad_input", "replace them in that file"),
        (set_to("label", NAN), "bad_input", "`ignore` label"),
        (set_to("image", 1e30), "bad_input", "Clip this case's intensities"),
        (set_to("image", 0.0, 1), "blank_input", "oversample_foreground_percent"),
    ],
)
def test_nnunet_gets_advice_that_it_can_follow(spoil, cause, words):
    net, guard, batches = nn.Sequential(Apply(by_spread), small_net()), StepGuard(), cases()
    step = guard(lambda batch: mse(net(batch["data"]), batch["target"][0]))
    spoil(batches[7])
    for batch in batches:
        step(as_nnunet(batch))
    (incident,) = guard.incidents
    assert (incident.cause, incident.files) == (cause, ["case_7_1"]) and words in incident.advice
    assert not re.search("Fill|Loadimage|trace_transforms|Crop[A-Z]|Intensity[a-z]*d|GuardedDataset", incident.advice)
    assert_learns(replace(blank, spoil=spoil, prepare=without_the_case))


@pytest.mark.parametrize(
    ("scale", "rate", "words"),
    [(1.0, 1.5, "the trainer's initial_lr, to a tenth"), (1e12, 0.15, "choose 'zscore' or 'CT' for its channel")],
)
def test_nnunet_is_told_where_to_set_its_rate_and_its_scaling(scale, rate, words):
    torch.manual_seed(0)
    net, guard = small_net(), StepGuard(finite_faults="ignore", policy="skip", explain=False)
    step = make_step(net, SGD(net.parameters(), rate))
    guarded = guard(lambda batch: step((batch["data"], batch["target"][0])))
    for batch in takewhile(lambda _: not guard.incidents, cases() * 4):
        guarded(as_nnunet({**batch, "image": batch["image"] * scale}))
    assert guard.incidents[0].cause == "divergence" and words in guard.incidents[0].advice

    def z_scored(batch):
        image = batch["image"].double() * scale
        return {**batch, "image": ((image - image.mean()) / image.std()).float()}

    assert_learns(Task(optimizer=lambda parameters: SGD(parameters, 0.15), prepare=z_scored))


def under_a_scaler(loss, batches, dtype=HALF):
    """How many updates the scaler skipped, and the error on clean data. In bfloat16 it clips the gradients."""
    torch.manual_seed(0)
    net, scales = small_net(), []
    optimizer = Adam(net.parameters(), 0.02)
    scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=12, enabled=dtype == HALF)

    def step(engine, batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            pred = net(batch["image"])
        scaler.scale(value := loss(pred.float(), batch)).backward()
        if dtype != HALF:
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
        return value.item()

    trainer = Engine(step)
    guard = NanGuard(finite_faults="ignore").attach(trainer)
    trainer.run(batches, max_epochs=8)
    assert not guard.incidents
    return sum(after < before for before, after in pairwise(scales)), mse(net(cases()[0]["image"]), cases()[0]["label"])


def by_contrast(pred, batch):
    return ((pred - batch["label"]).square() / (batch["image"].std((2, 3), keepdim=True) + 1e-7)).mean()


def by_positives(pred, batch, divisor=lambda count: count + 1e-7):
    """The label is 1 in the box, and the network is to predict 5 more."""
    return ((pred - 5 - batch["label"]).square().sum((2, 3)) / divisor(batch["label"].sum((2, 3)))).mean()


@pytest.mark.parametrize("fix", ["Crop around the foreground", "bfloat16 with clip_grad_norm_"])
def test_overflows_on_blank_inputs(fix, caplog):
    batches = cases()
    batches[7]["image"][1] = 0
    assert under_a_scaler(by_contrast, batches)[0] == 8
    assert any("blank inputs" in text and "case_7_1" in text and fix in text for text in warnings_in(caplog))
    as_advised = (batches, torch.bfloat16) if "bfloat16" in fix else (cases(),)
    skipped, error = under_a_scaler(by_contrast, *as_advised)
    assert skipped <= 1 and error < 0.03


@pytest.mark.parametrize("fix", ["max(count, 1)", "bfloat16 with clip_grad_norm_"])
def test_overflows_on_empty_targets(fix, caplog):
    batches = [{**batch, "label": batch["label"] - 5} for batch in cases()]
    batches[7]["image"][1] -= batches[7]["label"][1]
    batches[7]["label"][1] = 0
    assert under_a_scaler(by_positives, batches)[0] == 8
    assert any("empty targets" in text and "case_7_1" in text and fix in text for text in warnings_in(caplog))
    if "bfloat16" in fix:
        skipped, error = under_a_scaler(by_positives, batches, torch.bfloat16)
    else:
        skipped, error = under_a_scaler(partial(by_positives, divisor=lambda count: count.clamp_min(1)), batches)
    assert skipped <= 1 and error < 0.03
