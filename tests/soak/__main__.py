"""Runs the campaigns, and exits with 1 if one of them finds something."""

import argparse
import os
import sys

from tests.soak import faults, healthy
from tests.soak.workers import run_mapper

# A campaign is a module with `add_arguments(parser)`, and `main(options, map_runs)`, which returns whether it is clean.
CAMPAIGNS = {"faults": faults, "healthy": healthy}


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
