"""How long `nanguard status` takes for a folder of many incidents, and how much memory."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from monai_nanguard import StepGuard

SECONDS, MEGABYTES = 3, 200
ONLY_PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
# A child's peak memory starts at its parent's, so a small process stands between this one and the command.
MEASURE = (
    "import resource, subprocess, sys, time; start = time.perf_counter(); "
    "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def run(quick):
    count = 500 if quick else 50_000
    with tempfile.TemporaryDirectory() as folder:
        incidents = write_folder(Path(folder), count)
        seconds, megabytes = measure("-m", "monai_nanguard", "status", folder)
        parsing, _ = measure("-c", ONLY_PARSE, str(incidents))
    rows = [
        (
            "Time",
            f"{seconds:.2f} s, {seconds / parsing:.1f}× only parsing the incidents",
            f"{SECONDS} s: {verdict(seconds <= SECONDS)}",
        ),
        ("Peak memory", f"{megabytes:.0f} MB", f"{MEGABYTES} MB: {verdict(megabytes <= MEGABYTES)}"),
    ]
    yield table(
        "`nanguard status`", ("What", "Measured", "Target"), rows, f"{count:,} incidents, each on another file."
    )


def write_folder(folder, count):
    """Repeats the records of a real bad step."""
    network = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    with quietly():
        step = StepGuard(output_dir=folder)(lambda batch: (network(batch["image"]).sum().backward(), optimizer.step()))
        for value in [1.0] * 30 + [torch.nan]:
            step({"image": torch.full((1, 4), value), "name": ["imagesTr/CASE.nii.gz"]})
    incidents, history = folder / "incidents.jsonl", folder / "history.jsonl"
    line, counts = incidents.read_text(), json.loads(history.read_text().splitlines()[-1])
    incidents.write_text("".join(line.replace("CASE", f"case_{index}") for index in range(count)))
    history.write_text((json.dumps({**counts, "points": counts["points"][:3]}) + "\n") * count)
    return incidents


def measure(*arguments):
    command = [sys.executable, "-c", MEASURE, sys.executable, *arguments]
    runs = [subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() for _ in range(3)]
    seconds, peak = sorted((float(seconds), int(peak)) for seconds, peak in runs)[1]
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3)
