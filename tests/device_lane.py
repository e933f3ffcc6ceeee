"""The pytest option `--device`, which runs only the tests that take the `device` fixture, on that device."""

import gc
import platform
from importlib.metadata import version

import pytest
import torch

from tests import standin as accelerator


class CudaCounters:
    """Those of the stand-in's `Counters` that a real GPU can give."""

    used = property(lambda self: torch.cuda.memory_allocated())
    peak = property(lambda self: torch.cuda.max_memory_allocated())
    dead = property(lambda self: torch.cuda.synchronize() or 0)  # After an assert this raises.

    def reset(self):
        torch.cuda.reset_peak_memory_stats()


def pytest_addoption(parser):
    parser.addoption("--device", choices=[accelerator.NAME, "cuda"], help="Run only the device tests, on this device.")
    parser.addoption("--require-device", action="store_true", help="Fail if the stand-in cannot be built, do not skip.")


def pytest_configure(config):
    lane = config.getoption("--device")
    if lane == "cuda" and not torch.cuda.is_available():
        why = "finds no GPU: check `nvidia-smi`" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise pytest.UsageError(f"torch {torch.__version__} {why}. Without a GPU, run `make test-device`.")
    if lane == "cuda":
        torch.backends.cudnn.deterministic = True  # The tests compare runs bit by bit.
    if lane == accelerator.NAME:
        if not (obstacle := accelerator.build.obstacle()):
            accelerator.load()  # Now, since autograd counts the devices at the first backward pass of a process.
        elif config.getoption("--require-device"):
            raise pytest.UsageError(obstacle)


def pytest_report_header(config):
    lane = config.getoption("--device")
    if lane is None:
        return []
    if lane == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        device = (
            f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}, "
            f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        )
    else:
        device = accelerator.build.obstacle() or "the stand-in accelerator, which is no real GPU"
    packages = ("monai-nanguard", "torch", "monai", "pytorch-ignite", "lightning", "numpy")
    return [f"device: {device}", ", ".join([*(f"{name} {version(name)}" for name in packages), platform.platform()])]


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        lane = metafunc.config.getoption("--device")
        devices = [lane] if lane else ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        metafunc.parametrize("device", devices, indirect=True)


def pytest_collection_modifyitems(config, items):
    lane = config.getoption("--device")

    def belongs(item):
        if "standin" in item.fixturenames:
            return lane == accelerator.NAME
        if "cuda" in item.fixturenames:
            return lane == "cuda"
        if "counters" in item.fixturenames:
            return lane is not None
        if "ranks_device" in item.fixturenames:
            return lane != accelerator.NAME
        return lane is None or "device" in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)
    if lane == accelerator.NAME and (obstacle := accelerator.build.obstacle()):
        for item in items:
            item.add_marker(pytest.mark.skip(reason=obstacle))


@pytest.fixture
def device(request):
    """The CPU, and CUDA where there is one. With `--device`, only that device."""
    yield torch.device(request.param)
    if request.param == accelerator.NAME:
        accelerator.load().reset()


@pytest.fixture
def counters(device):
    """The device's `used`, `peak` and `dead`, freshly reset. A test that takes this runs only with `--device`."""
    gc.collect()
    counters = CudaCounters() if device.type == "cuda" else accelerator.load()
    counters.reset()
    return counters


@pytest.fixture
def standin(counters):
    """All of the stand-in's `Counters`. A test that takes this runs only with `--device=standin`."""
    return counters


@pytest.fixture
def cuda(device):
    """A test that takes this runs only with `--device=cuda`."""
    return device


@pytest.fixture(scope="session")
def ranks_device(request):
    """Where the ranks of a distributed test train. The stand-in has no collectives."""
    return request.config.getoption("--device") or "cpu"
