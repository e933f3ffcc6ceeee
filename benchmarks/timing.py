"""Timing several jobs in turn, so that whatever else the machine does falls on all of them alike."""

import math
import random
import statistics
import time
from typing import NamedTuple

from benchmarks.tables import figure


class Estimate(NamedTuple):
    """A median and its 95% confidence interval."""

    median: float
    low: float
    high: float

    def __str__(self):
        return f"{figure(self.median)}× ({figure(self.low)} to {figure(self.high)})"

    def as_overhead(self):
        median, low, high = (100 * (value - 1) for value in self)
        return f"{median:+.1f}% ({low:+.1f} to {high:+.1f})"


def seconds(job, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


def in_turn(jobs, rounds, least=0.0):
    """For each named job, its seconds in each round. The order is shuffled, since a job inherits the caches.

    Args:
        jobs: Functions without arguments, by name. They should have been warmed up.
        rounds: How often each is timed.
        least: A shorter job is repeated until one timing takes about this many seconds.
    """
    calls = {name: math.ceil(least / seconds(job)) if least else 1 for name, job in jobs.items()}
    times = {name: [] for name in jobs}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(jobs), len(jobs)):
            times[name].append(seconds(jobs[name], calls[name]))
    return times


def ratio(times, baseline):
    """The median of the ratios within each round. Its interval is the sign test's, which assumes no distribution."""
    ratios = sorted(one / other for one, other in zip(times, baseline, strict=True))
    outside = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2), 1) - 1
    return Estimate(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def milliseconds(times):
    return figure(1000 * statistics.median(times))
