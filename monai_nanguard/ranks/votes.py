"""Agreement among the ranks of a DistributedDataParallel job."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from monai_nanguard import torch_compat
from monai_nanguard.errors import NanGuardError
from monai_nanguard.logs import logger

SIGN_IN_TIMEOUT = timedelta(seconds=30)


def own_rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def ranks_sharing_host() -> int:
    """How many ranks this host runs. Lightning's launcher and `mp.spawn` do not say, and start one for each GPU."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    # SLURM may show each of its tasks only one GPU.
    tasks = re.match(r"\d+", os.environ.get("SLURM_TASKS_PER_NODE", "1"))
    devices = torch.accelerator.device_count() if torch.accelerator.is_available() else world_size()
    return min(world_size(), max(devices, int(tasks[0]) if tasks else 1))


def shared_job(own: str) -> str | None:
    """The job's id on the rank that asked first. Ranks may have been started one by one. No rank waits for another."""
    if world_size() == 1:
        return None
    with suppress(RuntimeError):  # The store may be gone with rank 0.
        return str(_store().compare_set("monai_nanguard/job", "", own).decode())
    return None


@dataclass(frozen=True)
class Votes:
    """The one message that ranks exchange. Its length is fixed, since NCCL does not check that sizes match.

    In the result of `Ranks.agree`, each flag says whether any rank has set the flag.

    Attributes:
        at_optimizer: The rank is about to call an optimizer. If it is not, it has finished the step.
        bad: The step is bad.
        raised: The step ended with an exception, so the other ranks must leave the step too.
        overflow: The scaler skips this update.
        lost_micro_batch: This update's accumulation window has had a bad step.
        repaired: Non-finite gradient elements were zeroed.
        bad_moments: An optimizer's state is not finite.
        open_overflow: Gradients that the scaler has yet to see have overflowed.
        needs_old_scale: The step is bad for more than an output that reports an overflow.
        non_finite: The step is bad for more than a spike.
        has_pending_fault: The run has yet to act on a `FiniteFault`.
        loss_is_rising: The run shows signs of a fault, so no snapshot is taken now.
        needs_older_snapshot: The newest snapshot is not yet known to be unharmed.
    """

    at_optimizer: bool = False
    bad: bool = False
    raised: bool = False
    overflow: bool = False
    lost_micro_batch: bool = False
    repaired: bool = False
    bad_moments: bool = False
    open_overflow: bool = False
    needs_old_scale: bool = False
    non_finite: bool = False
    has_pending_fault: bool = False
    loss_is_rising: bool = False
    needs_older_snapshot: bool = False


class Ranks:
    """The processes that must act together. With no `group`, this process is alone."""

    def __init__(self, group: dist.ProcessGroup | None = None, devices: Sequence[torch.device] = ()) -> None:
        self._group = group
        self._own_device = next((device for device in devices if device.type != "cpu"), None)
        self.size = dist.get_world_size(group) if group else 1
        self._all_signed_in = group is None
        if group:
            _store().set(_key(own_rank()), "")

    def agree(self, votes: Votes) -> Votes:
        if self._group is None:
            return votes
        self._check_signed_in(after_backward=votes.at_optimizer)
        with torch.inference_mode(False):  # Integers, since a reduction can lose a NaN.
            counts = torch.tensor(list(vars(votes).values()), dtype=torch.int32, device=self._device())
            dist.all_reduce(counts, group=self._group)
        return Votes(*(count > 0 for count in counts.tolist()))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the order of the ranks."""
        if self._group is None:
            return [value]
        values = [None] * self.size
        device = self._device()
        with torch.inference_mode(False), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            dist.all_gather_object(values, value, group=self._group)
        return values

    def _device(self) -> torch.device:
        accelerator = torch_compat.accelerator_in_use()
        is_on_host = self._own_device is None and "nccl" not in dist.get_backend(self._group)
        if accelerator is None or is_on_host or any(name in dist.get_backend(self._group) for name in ("gloo", "mpi")):
            return torch.device("cpu")
        return self._own_device or torch.device(accelerator.type, torch.accelerator.current_device_index())

    def _check_signed_in(self, after_backward: bool) -> None:
        """Check once that every rank has a guard, since a rank without a guard would leave the others waiting."""
        if self._all_signed_in or self._group is None:
            return
        self._all_signed_in = True
        keys = {rank: _key(rank) for rank in dist.get_process_group_ranks(self._group)}
        try:
            _store().wait(list(keys.values()), SIGN_IN_TIMEOUT)
        except RuntimeError:
            missing = [rank for rank, key in keys.items() if not _store().check([key])]
            message = (
                f"No guard is running on rank {', '.join(map(str, missing))}. Attach it on every rank: multi-GPU "
                "bundle configs often cut the last handlers off the list on ranks above 0."
            )
            # A backward pass under DDP needs every rank, so by then all have started. Before, one may just be slow.
            if missing and after_backward:
                raise NanGuardError(message) from None
            if missing:
                logger.warning(f"{message} Waiting for it.")


class RollCall:
    """Finds out whether every rank is running a validation, without ever waiting for one that is not.

    Validating on rank 0 alone is as common as sharding, and a collective would then hang a healthy run.

    Args:
        name: The same on all ranks for the same validation.
    """

    _calls: ClassVar[Counter[str]] = Counter()

    def __init__(self, name: str) -> None:
        self._calls[name] += 1
        self._prefix = f"monai_nanguard/{name}/{self._calls[name]}"
        _store().set(f"{self._prefix}/{own_rank()}", "")

    def all_present(self, seconds: float) -> bool:
        """Whether all ranks arrive within `seconds`. The first rank to finish waiting decides for all ranks."""
        keys, deadline = [f"{self._prefix}/{rank}" for rank in range(world_size())], time.monotonic() + seconds
        while not (present := _store().check(keys)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return _store().compare_set(f"{self._prefix}/present", "", str(present)) == b"True"


def _store() -> Any:
    return torch_compat.default_store()


def _key(rank: int) -> str:
    return f"monai_nanguard/{rank}"
