"""A few runs of the campaign of faults, and proof that its oracle can fail."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from monai_nanguard import StepGuard
from tests.soak import faults
from tests.soak.adapters import ADAPTERS, Adapter, decorator
from tests.soak.job import FAULTS, NAN
from tests.soak.oracle import judge
from tests.soak.plans import draw_plan, faults_of
from tests.soak.setups import Setup, draw_setup

pytestmark = pytest.mark.filterwarnings("ignore")

RUNS = [(name, seed) for name, adapter in ADAPTERS.items() for seed in range(2 + adapter.weight // 4)]


@pytest.mark.parametrize(("adapter", "seed"), RUNS)
def test_a_guarded_run_equals_one_that_never_saw_the_bad_windows(adapter, seed):
    seed += 100 * list(ADAPTERS).index(adapter)
    setup = draw_setup(seed, adapter=adapter, compile="none")  # Compiling alone would take half of the time.
    mismatch = faults.try_setup(setup, seed)
    assert mismatch is None, f"{setup}\n{mismatch.detail}"


def test_the_command_runs_on_several_workers():
    command = [sys.executable, "-m", "tests.soak", "--only", "faults", "--faults", "1", "--workers", "2"]
    job = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert job.returncode == 0 and job.stdout.endswith(": 0 mismatched\n"), job.stderr


def test_every_option_and_fault_is_drawn():
    setups = [draw_setup(seed) for seed in range(2000)]
    for item in fields(Setup):
        wanted = set(item.metadata["weights"])
        assert {getattr(setup, item.name) for setup in setups} == wanted
    setup = Setup(window=3)
    steps = [step for seed in range(20) for step in faults_of(draw_plan(setup, seed))]
    assert {(step.fault, step.iteration % 3) for step in steps} == {(f, place) for f in FAULTS for place in range(3)}
    assert any(step.iteration == 1 for step in steps)


@pytest.mark.parametrize(
    ("harm", "kind"),
    [
        (lambda job, guard: job.module.head.bias.data.mul_(1 + 2**-22), "wrong weights"),
        (lambda job, guard: job.module.norm.num_batches_tracked.add_(1), "wrong buffers"),
        (lambda job, guard: job.optimizers[0].state[job.module.head.bias]["step"].add_(1), "wrong optimizer state"),
        (lambda job, guard: job.scaler.update(job.scaler.get_scale() / 2), "wrong scaler"),
        (lambda job, guard: job.step_scheduler(), "wrong scheduler"),
        (lambda job, guard: job.ema["norm.running_var"].fill_(NAN), "wrong EMA"),
        (lambda job, guard: guard(lambda: NAN)(), "wrong incidents"),
        (lambda job, guard: 1 / 0, "raised ZeroDivisionError"),
        (lambda job, guard: None, None),
    ],
)
def test_the_oracle_notices_the_least_harm(monkeypatch, harm, kind):
    def harmful(job, loader, epochs, guarded):
        guard = guarded(StepGuard)
        decorator(job, loader, epochs, lambda make: guard)
        if guard:
            harm(job, guard)

    monkeypatch.setitem(ADAPTERS, "harmful", Adapter(harmful, 0))
    setup = Setup("harmful", norm="batch", optimizer="adam", scaler=True, scheduler="step", ema=True, explain=False)
    mismatch = judge(setup, draw_plan(setup, 0, rate=0)[:1], 0)
    assert (mismatch and mismatch.kind) == kind
