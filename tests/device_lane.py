"""The pytest option `--device`, which runs only the tests that take the `device` fixture, on that device."""

import gc
import platform
from importlib.metadata import version

import pytest
import torch

from tests import standin as accelerator


def pytest_addoption(parser):
    parser.addoption("--device", choices=[accelerator.NAME, "cuda"], help="Run only the device tests, on this device.")
    parser.addoption("--require-device", action="store_true", help="Fail if the stand-in cannot be built, do not skip.")


def pytest_configure(config):
    lane = config.getoption("--device")
    if lane == "cuda" and not torch.cuda.is_available():
        why = "finds no GPU: check `nvidia-smi`" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise pytest.UsageError(f"torch {torch.__version__} {why}. Without a GPU, run `make test-device`.")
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
def standin(device):
    """The stand-in's `Counters`, freshly reset. A test that takes this runs only with `--device=standin`."""
    gc.collect()
    counters = accelerator.load()
    counters.reset()
    return counters
