"""Runs the benchmarks, prints the tables behind docs/performance.md, and writes them and the long ones to a file."""

import argparse
import sys
import time
from importlib import import_module
from pathlib import Path

from benchmarks.tables import Long

NAMES = (
    "transforms",
    "loading",
    "steps",
    "launch_bound",
    "scripts",
    "inference",
    "explanation",
    "cures",
    "device_traffic",
    "device_memory",
    "scan",
    "status",
    "faults",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that everything runs")
    parser.add_argument("--output", type=Path, default="build/benchmarks.md", help="that file (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from {', '.join(NAMES)}")

    from benchmarks import machine  # Here, so that --help does not wait for torch.

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with arguments.output.open("w", encoding="utf-8") as file:

        def show(text):
            for stream in [file] if isinstance(text, Long) else [file, sys.stdout]:
                print(text, end="\n\n", file=stream, flush=True)

        show(machine.describe())
        if arguments.quick:
            show("These are the sizes of `--quick`. The targets do not apply to them.")
        for name in arguments.names or NAMES:
            start = time.perf_counter()
            for table in import_module(f"benchmarks.{name}").run(arguments.quick):
                show(table)
            print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    print(f"All tables, with the long ones, are in {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    main()
