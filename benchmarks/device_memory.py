"""The peak of device memory and the transfers of a snapshot, counted on the stand-in accelerator of the tests."""

import gc
import subprocess
import sys
from pathlib import Path

import torch
from ignite.engine import Engine
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

from benchmarks.peers import quietly
from benchmarks.tables import table, verdict
from monai_nanguard import NanGuard
from tests import standin


def run(quick):
    """In a process of its own, since the stand-in changes `torch.accelerator` for good."""
    command = [sys.executable, "-m", "benchmarks.device_memory", *(["--quick"] if quick else [])]
    yield subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


def measure(counters, side, task, guard, fault=None):
    """The peak of memory, and the reads from the device in the last of four steps."""
    gc.collect()
    torch.manual_seed(0)
    counters.reset()
    start, reads = counters.used, []
    network = UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=2, norm="batch").to(standin.NAME).train(task == "train")
    optimizer, loss_function = torch.optim.Adam(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True)

    def train(engine, batch):
        optimizer.zero_grad()
        with torch.autocast(standin.NAME, torch.float16, enabled=fault == "precision"):
            pred = network(batch["image"].to(standin.NAME))
        loss = loss_function(pred.float(), batch["label"].to(standin.NAME))
        if fault == "unstable_op":
            loss = loss + (loss * batch["label"].max().item()).sqrt()
        loss.backward()
        optimizer.step()
        return {"pred": pred.detach(), "loss": loss.detach()}

    @torch.no_grad()
    def validate(engine, batch):
        return {"pred": network(batch["image"].to(standin.NAME))}

    def batches():
        for number in range(4):
            image = torch.randn(2, 1, side, side, side)
            is_bad = guard is not None and number == 3
            reads.append(counters.reads)
            yield {
                "image": image * (1e5 if is_bad and fault == "precision" else 1),
                "label": (image > (9 if is_bad and fault == "unstable_op" else 0)).float(),
            }

    engine = Engine(train if task == "train" else validate)
    if guard:
        guard.attach(engine)
    engine.run(batches(), epoch_length=4)
    if guard and [incident.cause for incident in guard.incidents] != ([fault] if fault else []):
        raise RuntimeError(f"Expected {fault or 'no incident'}, got {guard.incidents}")
    return counters.peak - start, counters.reads - reads[-1]


def main(quick):
    title, header = "Device memory, on the stand-in accelerator", ("Work", "Peak, over the unguarded", "Target")
    if obstacle := standin.build.obstacle():
        return table(title, header, [("not measured", "", "")], obstacle)
    counters, side, rows = standin.load(), 8 if quick else 32, []
    for name, task, fault, most in (
        ("Healthy steps, with snapshots", "train", None, 1.02),
        ("A validation", "validate", None, 1.02),
        ("Explaining an `unstable_op`", "train", "unstable_op", 1.2),
        ("Explaining a `precision` fault, with its float32 replay", "train", "precision", 1.2),
    ):
        (plain, own_reads) = measure(counters, side, task, None, fault)
        (guarded, reads) = measure(counters, side, task, NanGuard(snapshot_every=2), fault)
        rows.append((name, f"{guarded / plain:.3f}×", f"at most {most}×: {verdict(guarded <= most * plain)}"))
        if len(rows) == 1:
            added = reads - own_reads
    return table(
        title, header, rows, f"A step with a snapshot reads from the device {added} times, its usual two included."
    )


if __name__ == "__main__":
    with quietly():
        text = main("--quick" in sys.argv)
    print(text)
