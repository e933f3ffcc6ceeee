import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from monai_nanguard import scan_dataset
from monai_nanguard.scan import runner, workers
from tests.scan.samples import found, nifti, noise, spoiled


def items(count):
    return [{"image": (spoiled() if number == 1 else noise())[None], "number": number} for number in range(count)]


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("die", "words"),
    [(kill_this_process, "was killed"), (lambda: os._exit(3), "status 3"), (lambda: np.empty(2**58), "out of memory")],
)
def test_a_case_that_kills_its_worker_is_named_and_the_rest_are_scanned(die, words):
    result = scan_dataset(items(6), transform=lambda item: die() if item["number"] in (0, 3) else item, workers=2)
    assert [name for name, _, _ in found(result)] == ["item 1", "item 0", "item 3"]
    assert words in result.findings[1].message and result.scanned == 6
    assert not multiprocessing.active_children()


def test_a_worker_killed_by_bad_luck_blames_no_file(tmp_path):
    def die_once(item):
        if item["number"] == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            kill_this_process()
        return item

    result = scan_dataset(items(4), transform=die_once, workers=2)
    assert (tmp_path / "died").exists() and found(result) == [("item 1", "nan", "error")] and result.scanned == 4


def test_ctrl_c_keeps_the_findings_and_ends_the_workers(tmp_path):
    def interrupt(item):
        if item["number"] == 4:
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGINT)
            signal.pause()
        return item

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        result = scan_dataset(items(8), transform=interrupt, workers=1)
    finally:
        signal.signal(signal.SIGINT, before)
    assert result.interrupted and found(result) == [("item 1", "nan", "error")]
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_all_cores_are_used_by_default(tmp_path):
    cores = workers.usable_cores()
    scan_dataset(items(cores + 1), transform=lambda item: (tmp_path / str(os.getpid())).touch() or item, draws=1)
    assert len(list(tmp_path.iterdir())) == cores


def test_windows_gets_no_more_workers_than_it_can_wait_for(tmp_path, monkeypatch):
    code = "import sys, multiprocessing.connection, monai_nanguard.scan.cases; sys.platform = 'win32'; "
    code += "from monai_nanguard.scan.workers import MOST_WORKERS; print(MOST_WORKERS)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "30\n"
    monkeypatch.setattr(workers, "MOST_WORKERS", 2)
    scan_dataset(items(6), transform=lambda item: (tmp_path / str(os.getpid())).touch() or item, draws=1, workers=5)
    assert len(list(tmp_path.iterdir())) == 2


def test_spawned_workers_give_the_same_result(tmp_path, monkeypatch):
    nifti(tmp_path / "a.nii", spoiled())
    nifti(tmp_path / "b.nii")
    here = scan_dataset(tmp_path, workers=0)
    monkeypatch.setattr(workers, "FORKS", False)
    monkeypatch.setattr(runner, "FORKS", False)
    assert scan_dataset(tmp_path, workers=2) == here and len(here.errors) == 1
    assert found(scan_dataset(items(2), transform=lambda item: item)) == [("item 1", "nan", "error")]
