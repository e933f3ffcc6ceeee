"""What a GPU would feel of a healthy step: reads that make the host wait, and operations. Counted, not timed."""

from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import trainers
from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from benchmarks.trainers import NO_GUARD, OURS, TOOLS, Trainer

aten = torch.ops.aten
# The host needs their result, or its size, before it can go on.
READS = {aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.nonzero, aten.masked_select}
SNAPSHOT = "`NanGuard()`, on the 1 step in 100 that takes a snapshot"


class Traffic(TorchDispatchMode):
    """At the dispatcher, since backward hooks and anomaly mode read where no Python-level mode sees them."""

    reads = operations = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        to_host = op.overloadpacket is aten._to_copy and kwargs.get("device") == torch.device("cpu")
        self.reads += op.overloadpacket in READS or (to_host and kwargs.get("dtype") in (None, args[0].dtype))
        self.operations += 1
        return op(*args, **kwargs)

    def counting(self, name):
        """On the CPU, `tolist` and `numpy` reach the memory with no operation. Elsewhere they copy to the host."""
        method = getattr(torch.Tensor, name)

        def counted(tensor, *args, **kwargs):
            reads = self.reads
            result = method(tensor, *args, **kwargs)
            self.reads = reads + 1
            return result

        return patch.object(torch.Tensor, name, counted)


def count(trainer):
    trainer()  # The first step also makes the optimizer's state and the first snapshot.
    traffic = Traffic()
    with traffic.counting("tolist"), traffic.counting("numpy"), traffic:
        trainer()
    trainer.close()
    return traffic.reads, traffic.operations


def added_by_tools(workload, log_dir):
    """The number of parameter tensors, and each tool's reads and operations beyond those of an unguarded step."""
    unguarded = Trainer(workload, NO_GUARD)
    reads, operations = count(unguarded)
    counts = {tool: count(Trainer(workload, tool, log_dir)) for tool in TOOLS}
    counts[SNAPSHOT] = count(Trainer(workload, OURS, snapshot_every=1))
    return unguarded.tensors(), {tool: (one - reads, other - operations) for tool, (one, other) in counts.items()}


def run(quick):
    # The two transformers differ in nothing but the number of tensors.
    workloads = (
        ("UNet", trainers.unet(quick)),
        ("ViT", trainers.transformer(quick, 1)),
        ("ViT", trainers.transformer(quick)),
    )
    header, columns = ["Tool"], []
    with TemporaryDirectory() as log_dir, quietly():
        for name, workload in workloads:
            tensors, column = added_by_tools(workload, log_dir)
            header.append(f"{name}, {tensors} tensors")
            columns.append(column)
    reads, operations = zip(*(column[OURS] for column in columns), strict=True)
    note = (
        f"Target of one read per optimizer step and one more: {verdict(max(reads) <= 2)}. "
        f"Target of no more operations for more tensors: {verdict(operations[2] <= operations[1])}."
    )
    rows = [(tool, *("{:,} / {:,}".format(*column[tool]) for column in columns)) for tool in columns[0]]
    yield table("Device-to-host reads / dispatched operations added to one step", header, rows, note)
