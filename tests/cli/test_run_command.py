"""`nanguard run`, on real scripts in real processes."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from monai_nanguard.incidents.files import read_runs
from tests.cli.command import COMMAND, in_new_process
from tests.guard.test_ranks import TORCHRUN
from tests.support import assert_identical, is_finite

ROOT = Path(__file__).parents[2]
SCRIPT = """
import logging, os, sys
import torch
import torch.distributed as dist
from torch import nn

def main(rank=None, store=None):
    logging.basicConfig(stream=sys.stdout, level=logging.INFO)
    if store:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    cases = [{"image": torch.rand(4), "label": torch.rand(1), "name": f"case_{i}"} for i in range(12)]
    if "nan" in sys.argv and rank == dist.is_initialized():
        cases[5]["image"][0] = float("nan")
    if "without" in sys.argv:
        del cases[4:8]
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    net = nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net
    optimizer = torch.optim.Adam(net.parameters())
    for batch in torch.utils.data.DataLoader(cases, 4, num_workers=int("workers" in sys.argv)):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net(batch["image"]), batch["label"])
        if "raise" in sys.argv and loss.isnan():
            raise ValueError("the loss is NaN")
        loss.backward()
        optimizer.step()
        print(loss.item())
    torch.save(net.state_dict(), f"{'without' if 'without' in sys.argv else 'state'}{rank}.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    else:
        torch.save(net, "model.pt")

if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(main, (os.path.abspath(f"store{os.getpid()}"),), nprocs=2)
    else:
        main()
    print(sys.argv, sys.path, __name__, __file__)
    sys.exit(3 if "exit" in sys.argv else 0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return tmp_path


def plain(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_a_healthy_script_prints_saves_and_exits_as_without_the_guard(folder):
    arguments = ("train.py", "workers", "exit", "--set", "--help")
    expected, model = plain(*arguments), (folder / "model.pt").read_bytes()
    status, out, err = in_new_process("run", *arguments)
    assert (status, out, (folder / "model.pt").read_bytes()) == (3, expected.stdout, model)
    assert err == "nanguard: Guarding Sequential (65 parameters), Adam, with policy 'rollback'.\n"


def test_a_bad_file_is_skipped_and_named(folder):
    plain("train.py", "without")
    status, _, err = in_new_process("run", "train.py", "nan", "workers")
    assert status == 0 and "case_5 (sample 1)" in err and "Summary: 1 of 3 steps were bad" in err
    assert_identical(torch.load("state0.pt"), torch.load("without0.pt"))
    assert len(read_runs(folder / "nanguard")[0].points) == 3


@pytest.mark.parametrize(
    ("arguments", "last_line"),
    [
        (("train.py", "nan", "raise"), "ValueError: the loss is NaN"),
        (("--set", "policy=stop", "train.py", "nan"), "TrainingStopped: Iteration 2 stopped"),
    ],
)
def test_a_script_that_ends_on_a_nan_leaves_its_last_good_state(folder, arguments, last_line):
    status, _, err = in_new_process("run", "--output-dir", "out", *arguments)
    assert status == 1 and last_line in err and 'train.py", line' in err
    ((incident,),) = (run.incidents for run in read_runs(folder / "out"))
    assert (incident.action, incident.samples[0].name) == ("stopped", "case_5")
    saved = torch.load("out/last_good.pt", weights_only=True)
    assert is_finite(saved) and saved["iteration"] == 1


@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_it_reaches_every_rank(folder, launcher):
    command = [*TORCHRUN, "train.py"] if launcher == "torchrun" else ["train.py", "spawn"]
    assert plain(*command, "without").returncode == 0
    status, _, err = in_new_process("run", "--", sys.executable, *command, "nan")
    assert status == 0 and "without having been guarded" not in err, err
    for rank in (0, 1):
        assert_identical(torch.load(f"state{rank}.pt"), torch.load(f"without{rank}.pt"))
    assert [(incident.rank, incident.samples[0].name) for incident in read_runs("nanguard")[0].incidents] == [
        (1, "case_5")
    ]


VALIDATES_ON_RANK_0 = """
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
torch.manual_seed(rank := dist.get_rank())
net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
optimizer = torch.optim.Adam(net.parameters())
cases = [{"image": torch.rand(4), "name": f"case_{i}"} for i in range(20)]
cases[9]["image"][0] = float("nan") if rank == 0 else 0
for source in (DataLoader(cases, 4), list(DataLoader(cases, 4))):
    for number, batch in enumerate(source, 1):
        net(batch["image"]).square().mean().backward()
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0:  # In the middle of a window too.
            with torch.no_grad():
                assert all(net.module.eval()(batch["image"]).isfinite().all() for batch in DataLoader(cases[:8], 4))
            net.train()
        dist.barrier()
dist.destroy_process_group()
"""


def test_one_rank_can_validate_while_the_others_wait_in_the_middle_of_a_window(folder):
    (folder / "train.py").write_text(VALIDATES_ON_RANK_0)
    status, _, err = in_new_process("run", "--", sys.executable, *TORCHRUN, "train.py")
    assert status == 0 and "nothing is guarded" not in err, err
    incidents = read_runs("nanguard")[0].incidents
    assert [(one.iteration, one.samples[0].name) for one in incidents] == [(3, "case_9"), (8, None)]


def test_a_script_that_imports_torch_through_this_package_and_has_its_own_guard(folder):
    start = "import monai_nanguard.torch_compat\nfrom monai_nanguard import guard_training\n"
    script = SCRIPT.replace("    for batch in", "    guard_training(name_key='label')\n    for batch in")
    (folder / "train.py").write_text(start + script)
    status, _, err = in_new_process("run", "--output-dir", "out", "train.py", "nan")
    assert status == 0 and err.count("Guarding") == 1 and "case_5" not in err, err
    assert [len(run.incidents) for run in read_runs("out")] == [1]


def test_it_reaches_a_console_script(folder, monkeypatch):
    (folder / "trainer").write_text(f"#!{sys.executable}\n{SCRIPT}")
    (folder / "trainer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    assert "case_5" in in_new_process("run", "--", "trainer", "nan").err


def test_a_child_that_never_trains_imports_no_torch_and_keeps_its_own_sitecustomize(folder, monkeypatch):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("MARK = 7")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{folder / 'site'}")
    code = "import sys, json, sitecustomize; print(json.dumps([sitecustomize.MARK, sorted(sys.modules)]))"
    status, out, err = in_new_process("run", "--", sys.executable, "-c", code)
    mark, modules = json.loads(out)
    assert (status, mark) == (0, 7) and not {"torch", "numpy", "logging"} & set(modules)
    assert "ended without having been guarded" in err


COUNTS_SIGNALS = """
import signal, sys, time
got = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(1)
print(*got)
sys.exit(7)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the command", "to the whole job"])
def test_a_signal_reaches_the_script_once(folder, send, number):
    (folder / "wait.py").write_text(COUNTS_SIGNALS)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    default = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A job in the background inherits it as ignored.
    with subprocess.Popen([*COMMAND, "run", "wait.py"], start_new_session=True, preexec_fn=default, **pipes) as job:
        assert job.stdout.readline() == "ready\n"
        send(job.pid, number)
        assert (job.stdout.read(), job.wait(30)) == (f"{int(number)}\n", 7)


@pytest.mark.parametrize("number", [signal.SIGTERM, *[signal.SIGKILL] * (sys.platform == "linux")])
def test_a_signal_that_ends_the_script_ends_the_command_and_the_job_is_not_trusted(folder, number):
    (folder / "wait.py").write_text("import time; print('ready', flush=True); time.sleep(60)")
    with subprocess.Popen([*COMMAND, "run", "wait.py"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        job.stdout.readline()
        job.send_signal(number)
        job.communicate(timeout=30)  # The pipe closes only once the script is gone too.
        assert job.returncode == -number
    assert in_new_process("status", "nanguard").status == 1


def test_a_job_that_exits_with_0_and_cannot_be_trusted_exits_with_3(folder):
    (folder / "train.py").write_text(
        SCRIPT.replace(
            "if __name__",
            "import contextlib\nwith contextlib.suppress(Exception):\n    main()\nsys.exit()\nif __name__",
        )
    )
    status, _, err = in_new_process("run", "--set", "policy=stop", "train.py", "nan")
    assert status == 3 and err.count("Verdict") == 1
    assert err.partition("nanguard: Verdict: ")[2].splitlines() == [
        "Do not use what this job produced.",
        "  Reasons:",
        "    Sequential: The guard stopped it, because a step was bad.",
        "  Runs:",
        "    Sequential: stopped; steps: 2; bad steps: 1.",
        "  Files to fix:",
        "    case_5 holds NaN: skipped in training (met once).",
    ]
    assert in_new_process("run", "train.py").status == in_new_process("status", "nanguard").status == 0


TWO_RANKS = """
import os, sys
import numpy as np, torch
import torch.distributed as dist

class Files(torch.utils.data.Dataset):
    def __init__(self):
        self.files = [f"case_{index}.npy" for index in range(40)]
    def __len__(self):
        return len(self.files)
    def __getitem__(self, index):
        return {"image": np.load(self.files[index])}

dist.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer, data = torch.optim.Adam(net.parameters()), Files()
loader = torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))
for epoch in range(3):
    for batch in loader:
        optimizer.zero_grad()
        net(batch["image"]).square().mean().backward()
        optimizer.step()
torch.save(net.state_dict(), f"state{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
"""


def write_files_for_two_ranks(folder):
    (folder / "train.py").write_text(TWO_RANKS)
    for index in range(40):
        np.save(f"case_{index}.npy", np.full(4, np.nan if index in (10, 23) else 1.0, "f4"))
    Path("case_17.npy").write_bytes(Path("case_17.npy").read_bytes()[:-4])


def test_the_files_of_all_ranks_are_listed_once(folder):
    write_files_for_two_ranks(folder)
    status, _, err = in_new_process("run", "--", sys.executable, *TORCHRUN, "train.py")
    assert status == 0 and err.count("Verdict: You can use") == 1, err
    assert_identical(torch.load("state0.pt"), torch.load("state1.pt"))
    verdict = json.loads(in_new_process("status", "nanguard", "--json").out)
    assert verdict["runs"] == [{"name": "Linear", "steps": 15, "bad_steps": 2, "ended": "finished"}]
    assert [tuple(file.values()) for file in verdict["files"]] == [
        (f"case_{index}.npy", index, "training", fault, "replaced", 3)
        for index, fault in ((10, "nan"), (17, "unreadable"), (23, "nan"))
    ]


def test_the_rank_that_ended_the_job_is_named_with_its_file(folder):
    write_files_for_two_ranks(folder)
    status, _, _ = in_new_process("run", "--set", "bad_cases=void", "--", sys.executable, *TORCHRUN, "train.py")
    (reason,) = json.loads(in_new_process("status", "nanguard", "--json").out)["reasons"]
    assert status == 1 and reason.startswith("Linear, on rank 1: It ended with an error in loading: case_17.npy cannot")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "Name a script or a command"),
        (("trian.py",), "There is no script 'trian.py'"),
        (("--", "no-such-launcher", "train.py"), "no script or command 'no-such-launcher'"),
        (("--set", "polcy=skip", "train.py"), "no option 'polcy'. Did you mean policy?"),
        (("--set", "policy=retry", "train.py"), "policy must be one of"),
        (("--set", "policy", "train.py"), "OPTION=VALUE"),
        (("--set", "network=unet", "train.py"), "guard_training(network=...)"),
        (("--output-dir", "train.py", "train.py"), "is a file"),
        (("--polcy", "train.py"), "No such option"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(nanguard, arguments, words):
    status, out, err = nanguard("run", *arguments)
    assert (status, out) == (2, "") and words in err
