import gc
import logging

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# The tests' tensors are small, and pytest runs one worker per core.
torch.set_num_threads(1)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def caplog(caplog):
    """A StepGuard logs its summary when it is collected, which must not be in the middle of another test."""
    gc.collect()
    caplog.clear()
    return caplog


def pytest_sessionfinish():
    logging.getLogger("monai_nanguard").disabled = True
