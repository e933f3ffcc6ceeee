"""The hardware and the versions that the figures belong to."""

import platform
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from benchmarks.tables import table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
PACKAGES = (
    "torch",
    "monai",
    "pytorch-ignite",
    "numpy",
    "nibabel",
    "stabilityguard",
    "sherlorch",
    "arc-training",
    "zclip",
    "lightning",
)


def wait_for_device():
    if ON_GPU:
        torch.cuda.synchronize()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def processor():
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe():
    memory = psutil.virtual_memory().total / 2**30
    host = f"{processor()}, {psutil.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}"
    versions = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in PACKAGES)]
    rows = [
        ("Host", host),
        ("Training device", torch.cuda.get_device_name() if ON_GPU else "CPU"),
        ("Threads of torch", torch.get_num_threads()),
        ("Load average at the start", f"{psutil.getloadavg()[0]:.1f}"),
        ("Versions", ", ".join(versions)),
    ]
    return table("Machine", ("Part", "Value"), rows)
