import gc
import logging
from importlib.metadata import version

import pytest
import torch
from hypothesis import settings

from monai_nanguard import hooks

pytest_plugins = ["tests.device_lane"]

MONAI_VERSION = version("monai")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# The tests' tensors are small, and pytest runs one worker per core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_program():
    """Hide what other tests have left, so that their order does not matter.

    An old optimizer marks a training program. An old StepGuard follows loaders, and logs when it is collected.
    """
    gc.collect()  # This is quick, since all that is older than the last test is frozen.
    gc.freeze()
    with hooks.earlier_handlers_muted():
        yield


@pytest.fixture(autouse=True)
def distributions_validate():
    """`torch.compile` switches this off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def lists_as_loaders(monkeypatch):
    """The tests give MONAI's engines lists of batches, whose length it works out itself from 1.5 on."""
    if not MONAI_VERSION.startswith("1.4."):
        return
    from monai.engines import Workflow

    def with_length(self, *args, data_loader, epoch_length=None, **kwargs):
        if epoch_length is None and isinstance(data_loader, list):
            epoch_length = len(data_loader)
        stock(self, *args, data_loader=data_loader, epoch_length=epoch_length, **kwargs)

    stock = Workflow.__init__
    monkeypatch.setattr(Workflow, "__init__", with_length)


def pytest_sessionfinish():
    logging.getLogger("monai_nanguard").disabled = True
