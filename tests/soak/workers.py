"""The processes of a campaign. A spawned one cannot import its initializer from a package's `__main__`."""

import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import torch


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
