"""The transforms beside one read of the volume, and beside what users would otherwise write."""

import tracemalloc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import nibabel
import numpy as np
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.machine import threads
from benchmarks.peers import quietly
from benchmarks.tables import figure, table, verdict
from benchmarks.timing import in_turn, milliseconds, ratio, seconds
from monai_nanguard import CheckVolumed, FillNonFinited, FlagZeroInputd, trace_transforms

CHECK, FILL, FLAG = CheckVolumed("image"), FillNonFinited("image"), FlagZeroInputd("image")
ALL_THREE = "the three together"
# A transform gets a MetaTensor, as in a pipeline. A torch call gets the plain tensor, on which it is faster.
JOBS = {
    "`CheckVolumed`": lambda volume, plain: CHECK({"image": volume}),
    "`FillNonFinited`": lambda volume, plain: FILL({"image": volume}),
    "`FlagZeroInputd`": lambda volume, plain: FLAG({"image": volume}),
    ALL_THREE: lambda volume, plain: FLAG(FILL(CHECK({"image": volume}))),
    "`sum()`": lambda volume, plain: plain.sum(),
    "`isfinite().all()`": lambda volume, plain: plain.isfinite().all(),
    "`count_nonzero`": lambda volume, plain: plain.count_nonzero(),
    "`DataStatsd`": lambda volume, plain: mt.DataStatsd("image", name="benchmarks.silent")({"image": volume}),
    "`SignalFillEmptyd`": lambda volume, plain: mt.SignalFillEmptyd("image")({"image": volume}),
}


class Comparison(NamedTuple):
    job: str
    baseline: str
    target: float | None = None


def checking(target=None):
    return Comparison("`CheckVolumed`", "`sum()`", target)


def filling(target=None):
    return Comparison("`FillNonFinited`", "`SignalFillEmptyd`", target)


def flagging(target=None):
    return Comparison("`FlagZeroInputd`", "`sum()`", target)


PEERS = [Comparison(job, "`sum()`") for job in ("`isfinite().all()`", "`DataStatsd`", "`count_nonzero`")]


def noise(shape, order="F", dtype=torch.float32, spoiled_with=None):
    """A channel-first volume. nibabel loads in Fortran order, and MONAI keeps that."""
    values = 100 * torch.randn(shape[::-1] if order == "F" else shape, generator=torch.Generator().manual_seed(0))
    if spoiled_with is not None:
        values.view(-1)[::1009] = spoiled_with  # All over, so that no part of the volume can be passed by.
    return MetaTensor((values.permute(2, 1, 0) if order == "F" else values).to(dtype)[None])


def cases(quick):
    """Each volume's name, the volume, and what is compared on it."""
    side, small, ct = (16, 8, (16, 16, 10)) if quick else (256, 96, (512, 512, 300))
    cube = (side,) * 3
    for order, words in (("C", "C order"), ("F", "nibabel's order")):
        yield f"{side}³ float32, {words}", noise(cube, order), [checking(1.3), flagging(0.2), filling(0.2), *PEERS]
    yield f"{side}³ float32, 0.1% NaN", noise(cube, spoiled_with=torch.nan), [filling(1.5)]
    yield f"{side}³ float32, 0.1% Inf", noise(cube, spoiled_with=torch.inf), [filling(1.5)]
    yield f"{small}³ float32 patch", noise((small,) * 3, "C"), [Comparison(ALL_THREE, "`isfinite().all()`", 0.5)]
    for name in ("float16", "bfloat16", "int16"):
        yield f"{side}³ {name}", noise(cube, dtype=getattr(torch, name)), [checking()]
    yield f"{'×'.join(map(str, ct))} float32", noise(ct), [checking(), flagging(), filling()]


def timed(job, baseline, quick):
    """The job's time and its ratio to the baseline's, over as many rounds as fit into about a second."""
    warm_up = seconds(job) + seconds(baseline)
    rounds = 2 if quick else min(max(round(1 / warm_up), 6), 40)
    times = in_turn({"job": job, "baseline": baseline}, rounds, least=0.0 if quick else 0.005)
    return milliseconds(times["job"]), ratio(times["job"], times["baseline"])


def run(quick):
    counts = sorted({1, torch.get_num_threads()})  # A DataLoader worker has one.
    rows = []
    for name, volume, comparisons in cases(quick):
        for job, baseline, target in comparisons:
            pair = [partial(JOBS[one], volume, volume.as_tensor()) for one in (job, baseline)]
            timings = []
            for count in counts:
                with threads(count), quietly():
                    timings.append(timed(*pair, quick))
            times, ratios = zip(*timings, strict=True)
            goal = f"{target}×: {verdict(all(one.median <= target for one in ratios))}" if target else ""
            rows.append((name, job, times[0], baseline, *ratios, goal))
    columns = [f"{count} thread{'s' * (count > 1)}" for count in counts]
    header = ("Volume", "Work", "ms, 1 thread", "Against", *columns, "Target")
    yield table("Transforms", header, rows, allocation_note(quick))
    yield tracing(quick)


def allocated(job):
    """The bytes that NumPy and Python held at the most, and all that torch asked for."""
    job()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def allocation_note(quick):
    volume = noise((16 if quick else 256,) * 3)
    ours, usual = (
        allocated(partial(JOBS[job], volume, volume.as_tensor())) for job in ("`CheckVolumed`", "`isfinite().all()`")
    )
    return (
        f"On a volume of {figure(volume.nbytes / 2**20)} MiB, `CheckVolumed` allocates {figure(ours / 2**10)} KiB and "
        f"`isfinite().all()` {figure(usual / 2**20)} MiB. "
        f"Target of no volume-sized allocation: {verdict(ours < volume.nbytes / 100)}."
    )


def tracing(quick):
    shape, crop = ((16, 16, 12), 8) if quick else ((192, 192, 128), 96)
    keys = ("image", "label")
    fixed = [
        mt.LoadImaged(keys),
        mt.EnsureChannelFirstd(keys),
        mt.Spacingd(keys, (1.2, 1.2, 1.2), mode=("bilinear", "nearest")),
        mt.NormalizeIntensityd("image"),
    ]

    def augmentation():
        return [
            mt.RandSpatialCropd(keys, (crop,) * 3),
            mt.RandFlipd(keys, 1.0, 0),
            mt.RandScaleIntensityd("image", 0.1, 1.0),
            mt.RandShiftIntensityd("image", 0.1, prob=1.0),
        ]

    rows = []
    with TemporaryDirectory() as folder, threads(1):
        image = noise(shape).numpy()[0]
        files = {key: str(Path(folder, f"{key}.nii.gz")) for key in keys}
        for key, array in zip(keys, (image.astype(np.int16), (image > 200).astype(np.uint8)), strict=True):
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), files[key])
        for name, first, sample in (
            ("load, resample, normalize, crop, flip, scale, shift", fixed, files),
            ("only crop, flip, scale and shift, as after a cache", [], mt.Compose(fixed)(files)),
        ):
            plain, traced = mt.Compose(first + augmentation()), trace_transforms(mt.Compose(first + augmentation()))
            rows.append((name, *timed(partial(traced, sample), partial(plain, sample), quick)))
    title = f"`trace_transforms` on an image and a label of {'×'.join(map(str, shape))}, cropped to {crop}³"
    return table(title, ("Pipeline", "ms, 1 thread", "Against the untraced pipeline"), rows)
