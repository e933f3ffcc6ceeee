"""The scan beside a plain script, and how it grows with their number."""

import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import psutil

from benchmarks.tables import figure, table, verdict
from benchmarks.timing import in_turn, milliseconds, ratio
from monai_nanguard import scan_dataset
from monai_nanguard.scan.workers import FORKS, usable_cores

TARGET = 1.0
READING, SCAN = "only reading, with nibabel", "`scan_dataset`"
SCRIPT = "`get_fdata` and `np.isfinite`, on as many workers"
LINEAR, FLAT = 1.1, 1.1  # How much the time per file and the peak memory may grow with ten times the files.


def write_volumes(folder, count, shape, dtype):
    """A noisy body in constant air, which compresses about as a CT does. In `uint8`, it is a label of nested shells."""
    folder.mkdir()
    depth = 1 - sum(axis**2 for axis in np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), sparse=True))
    image = np.where(depth > 0, np.random.default_rng(0).normal(40, 30, shape), -1000)
    voxels = (depth.clip(0) * 5 if dtype == "uint8" else image).astype(dtype)
    first = folder / "case_0.nii.gz"
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), first)
    for number in range(1, count):
        shutil.copyfile(first, folder / f"case_{number}.nii.gz")
    return folder


def read(path):
    return np.asanyarray(nibabel.load(path).dataobj).size


def read_and_check(path):
    return np.isfinite(nibabel.load(path).get_fdata()).all()


def in_pool(job, folder, workers):
    with multiprocessing.get_context("fork" if FORKS else "spawn").Pool(workers) as pool:
        return pool.map(job, sorted(folder.iterdir()), chunksize=1)


def scan(folder, workers):
    result = scan_dataset(folder, workers=workers)
    if result.findings or result.files != len(os.listdir(folder)):
        raise RuntimeError(f"The scan should have found every file, and nothing wrong with it: {result}")


def compare(folder, workers, rounds):
    jobs = {
        READING: partial(in_pool, read, folder, workers),
        SCAN: partial(scan, folder, workers),
        SCRIPT: partial(in_pool, read_and_check, folder, workers),
    }
    jobs[SCAN]()
    return in_turn(jobs, rounds)


def fresh_process():
    """One without torch, as that of `nanguard scan` is. Forking a large process takes longer."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def seconds_and_memory(folder, workers, rounds):
    """A scan's seconds in each round, and the peak resident memory of its process and workers together."""
    with fresh_process() as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        task, peak = pool.submit(in_turn, {SCAN: partial(scan, folder, workers)}, rounds), 0
        while not task.done():
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children())))
            time.sleep(0.05)
        return task.result()[SCAN], peak


def run(quick):
    count, shape, small, rounds = (4, (8, 8, 8), (8, 8, 8), 1) if quick else (200, (128, 128, 64), (64, 64, 48), 7)
    workers = min(usable_cores(), 2 if quick else 8)
    rows = []
    for dtype in ("float32", "int16", "uint8"):
        with TemporaryDirectory() as root, fresh_process() as pool:
            folder = write_volumes(Path(root, "labels" if dtype == "uint8" else "images"), count, shape, dtype)
            times = pool.submit(compare, folder, workers, rounds).result()
        for name in times:
            against = ratio(times[name], times[SCRIPT])
            goal = f"{TARGET}×: {verdict(against.median <= TARGET)}" if name == SCAN else ""
            rows.append(
                (
                    dtype + " labels" * (dtype == "uint8"),
                    name,
                    milliseconds(times[name]),
                    "" if name == SCRIPT else against,
                    goal,
                )
            )
    title = f"Scan of {count} `.nii.gz` volumes of {'×'.join(map(str, shape))} on {workers} workers"
    yield table(title, ("Voxels", "Work", "ms", "Against the script", "Target"), rows)
    yield growth(count, small, workers, min(rounds, 3))


def growth(count, shape, workers, rounds):
    measured = []
    with TemporaryDirectory() as root:
        for files in (count, 10 * count):
            times, peak = seconds_and_memory(
                write_volumes(Path(root, str(files)), files, shape, "float32"), workers, rounds
            )
            measured.append((files, 1000 * min(times) / files, peak / 2**20))
    (_, few_ms, few_peak), (_, many_ms, many_peak) = measured
    slower, larger = many_ms / few_ms, many_peak / few_peak
    note = (
        f"Ten times the files take {figure(slower)}× the time per file (linear, at most {LINEAR}×: "
        f"{verdict(slower <= LINEAR)}) and {figure(larger)}× the memory (flat, at most {FLAT}×: "
        f"{verdict(larger <= FLAT)})."
    )
    rows = [(f"{files:,}", figure(ms), figure(peak)) for files, ms, peak in measured]
    title = f"Growth of the scan, on volumes of {'×'.join(map(str, shape))}"
    return table(title, ("Files", "ms per file", "Peak MiB, with the workers"), rows, note)
