"""What `nanguard run` adds to an unedited script: to its steps, and to the start of each Python process."""

import os
import random
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import monai_nanguard
from benchmarks.machine import ON_GPU
from benchmarks.tables import table, verdict
from benchmarks.timing import in_turn, milliseconds, ratio

ROOT = Path(__file__).parents[1]
TARGETS = {"unet": ("UNet", 0.02), "transformer": ("ViT", 0.04)}
TARGETS |= {"large_unet": ("DynUNet", 0.02)} if ON_GPU else {}
PLAIN, GUARDED, CONTROL = "plain", "guarded", "control"


def run(quick):
    rows = [steps(name, quick) for name in TARGETS]
    header = ("Network", "Unguarded step, ms", "Under `nanguard run`", "A second unguarded process", "Target")
    yield table("Healthy steps of an unedited script", header, rows, start_up(quick))


def steps(name, quick):
    """Three processes take turns, and each times its own steps."""
    script = ["-m", "benchmarks.script", name, *(["--quick"] if quick else [])]
    times, order = {PLAIN: [], GUARDED: [], CONTROL: []}, random.Random(0)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        guard = ["-m", "monai_nanguard", "run", "--output-dir", folder, "--", sys.executable]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        commands = {key: [sys.executable, *(guard if key == GUARDED else []), *script] for key in times}
        jobs = {key: stack.enter_context(subprocess.Popen(c, cwd=ROOT, **pipes)) for key, c in commands.items()}
        for _ in range(5 if quick else 153):
            for key in order.sample(list(jobs), len(jobs)):
                print(file=jobs[key].stdin, flush=True)
                times[key].append(float(jobs[key].stdout.readline()))
        jobs[GUARDED].communicate()
        if not (Path(folder) / "history.jsonl").exists():
            raise RuntimeError("The script was not guarded.")
    plain, guarded, control = (seconds[3:] for seconds in times.values())
    paired, (title, target) = ratio(guarded, plain), TARGETS[name]
    goal = f"at most {target:.0%}: {verdict(paired.median <= 1 + target)}"
    return title, milliseconds(plain), paired.as_overhead(), ratio(control, plain).as_overhead(), goal


def start_up(quick):
    hook = Path(monai_nanguard.__file__).parent / "loops" / "startup"
    paths = {PLAIN: [ROOT], GUARDED: [hook, ROOT]}

    def start(key):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths[key]))}
        subprocess.run([sys.executable, "-c", "pass"], env=environment, check=True)

    times = in_turn({key: lambda key=key: start(key) for key in paths}, 3 if quick else 30)
    added = 1000 * statistics.median(one - other for one, other in zip(times[GUARDED], times[PLAIN], strict=True))
    return f"The start-up hook adds {added:.1f} ms to a Python process. Target of under 20 ms: {verdict(added < 20)}."
