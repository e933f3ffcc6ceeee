"""Runs the benchmarks, and prints the tables of docs/performance.md."""

import argparse
import sys
import time
from importlib import import_module

NAMES = ("transforms", "steps", "explanation", "device_traffic", "scan", "faults")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that everything runs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from {', '.join(NAMES)}")

    from benchmarks import machine  # Here, so that --help does not wait for torch.

    print(machine.describe(), end="\n\n")
    if arguments.quick:
        print("These are the sizes of `--quick`. The targets do not apply to them.", end="\n\n")
    for name in arguments.names or NAMES:
        start = time.perf_counter()
        for table in import_module(f"benchmarks.{name}").run(arguments.quick):
            print(table, end="\n\n", flush=True)
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
