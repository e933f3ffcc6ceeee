"""The campaign of faults: each seed is one set-up and one plan, judged by the oracle."""

import itertools
import sys
import textwrap
import time
from collections import Counter, defaultdict
from functools import partial

from tests.soak.oracle import judge
from tests.soak.plans import draw_plan, faults_of
from tests.soak.setups import draw_setup, made_consistent

SHOWN_PER_KIND = 3


def add_arguments(parser):
    parser.add_argument("--faults", type=int, default=100_000, help="inject at least so many (default: 100,000)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the faults' runs train")


def try_setup(setup, seed):
    return judge(setup, draw_plan(setup, seed), seed)


def try_seed(seed, device):
    try:
        return try_setup(draw_setup(seed, device=device), seed)
    except Exception as error:
        raise RuntimeError(f"The run with no guard failed at seed {seed}: {draw_setup(seed)}") from error


def simplest(setup, seed, kind):
    """Drop options one at a time, while the mismatch keeps its kind."""
    for name in setup.changes():
        simpler = made_consistent(setup.without(name))
        if simpler != setup and (mismatch := try_setup(simpler, seed)) and mismatch.kind == kind:
            setup = simpler
    return setup


def report(seed, mismatch, device):
    setup = draw_setup(seed, device=device)
    lines = [
        mismatch.detail,
        f"set-up: {setup}",
        f"also fails as: {simplest(setup, seed, mismatch.kind)}",
        f"python -m tests.soak --only faults --seed {seed} --faults 1 --workers 1 --device {device}",
    ]
    return f"Seed {seed}: {mismatch.kind}\n" + textwrap.indent("\n".join(lines), "  ")


def print_table(title, runs, faults, failed):
    print(f"\n{title:<20}{'faults':>9}{'runs':>7}{'mismatched':>12}")
    for name in sorted(faults):
        print(f"{name:<20}{faults[name]:>9,}{runs[name]:>7,}{failed[name]:>12,}")


def main(options, map_runs):
    started, adapters, kinds, total = time.monotonic(), {}, {}, 0
    for seed in itertools.count(options.seed):
        setup = draw_setup(seed)
        kinds[seed] = Counter(step.fault for step in faults_of(draw_plan(setup, seed)))
        adapters[seed] = Counter({setup.adapter: kinds[seed].total()})
        total += kinds[seed].total()
        if total >= options.faults:
            break

    mismatches = {}
    results = map_runs(partial(try_seed, device=options.device), kinds)
    for done, (seed, mismatch) in enumerate(zip(kinds, results, strict=True), 1):
        if mismatch:
            mismatches[seed] = mismatch
            print(f"Seed {seed}: {mismatch.kind}", file=sys.stderr)
        if done % 250 == 0:
            print(f"{done:,} of {len(kinds):,} runs, {len(mismatches):,} mismatched", file=sys.stderr)
    seconds = time.monotonic() - started

    seeds_by_kind = defaultdict(list)
    for seed, mismatch in mismatches.items():
        seeds_by_kind[mismatch.kind].append(seed)
    for kind, seeds in seeds_by_kind.items():
        for seed in seeds[:SHOWN_PER_KIND]:
            print(f"\n{report(seed, mismatches[seed], options.device)}")
        if others := seeds[SHOWN_PER_KIND:]:
            print(f"\n{len(others):,} more with {kind}, from seed {', '.join(map(str, others[:20]))}")
    for title, counts in (("adapter", adapters), ("fault", kinds)):
        runs = Counter(name for count in counts.values() for name in count)
        failed = Counter(name for seed in mismatches for name in counts[seed])
        print_table(title, runs, sum(counts.values(), Counter()), failed)
    print(f"\n{total:,} faults in {len(kinds):,} runs, {seconds:.0f} s: {len(mismatches):,} mismatched")
    return not mismatches
