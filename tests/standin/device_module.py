"""What torch finds as `torch.standin`, in the image of `torch.cuda`."""

from contextlib import nullcontext

import torch

device = nullcontext
generator = torch.Generator()


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 1


def current_device():
    return 0


def synchronize(device=None):
    """Every kernel has finished by the time it returns."""


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_rng_state(device=None):
    return generator.get_state()


def set_rng_state(state, device=None):
    generator.set_state(state)


def manual_seed_all(seed):
    generator.manual_seed(seed)


def _is_in_bad_fork():
    return False
