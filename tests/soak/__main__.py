"""Runs the campaigns, and exits with 1 if one of them finds something."""

import argparse
import logging
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch

from tests.soak import faults, healthy

# A campaign is a module with `add_arguments(parser)`, and `main(options, map_runs)`, which returns whether it is clean.
CAMPAIGNS = {"faults": faults, "healthy": healthy}


def prepare_process():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logger = logging.getLogger("monai_nanguard")  # Its messages are still built, since that can fail too.
    logger.addHandler(logging.NullHandler())
    logger.propagate = False
    logging.disable(logging.INFO)


@contextmanager
def run_mapper(workers):
    """A `map` that uses this many processes."""
    prepare_process()
    if workers == 1:
        yield map
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), prepare_process)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--only", choices=CAMPAIGNS, help="run this campaign alone")
    parser.add_argument("--seed", type=int, default=0, help="seed of the first run; the others count up (default: 0)")
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1, help="processes (default: one per core)")
    for campaign in CAMPAIGNS.values():
        campaign.add_arguments(parser)
    options = parser.parse_args(arguments)
    if options.workers < 1:
        parser.error(f"--workers must be at least 1, got {options.workers}")
    with run_mapper(options.workers) as map_runs:
        clean = [CAMPAIGNS[name].main(options, map_runs) for name in ([options.only] if options.only else CAMPAIGNS)]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
