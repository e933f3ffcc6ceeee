"""A training loop that knows of no guard. For each line that it reads, it does a step and prints its time."""

import itertools
import sys
import time

import torch
from torch.utils.data import DataLoader, IterableDataset

from benchmarks import trainers
from benchmarks.machine import DEVICE, wait_for_device


class Repeated(IterableDataset):
    def __init__(self, batch):
        self.batch = batch

    def __iter__(self):
        return itertools.repeat(self.batch)


def main(name, quick):
    workload = getattr(trainers, name)(quick)
    torch.manual_seed(0)
    network = workload.network().to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    batches = iter(DataLoader(Repeated(workload.batch), batch_size=None))
    for _ in sys.stdin:
        start = time.perf_counter()
        image, label = trainers.on_device(next(batches))
        optimizer.zero_grad()
        loss = workload.loss(network(image), label)
        loss.backward()
        optimizer.step()
        loss.item()
        wait_for_device()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], "--quick" in sys.argv)
