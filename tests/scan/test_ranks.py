import json
import socket
import subprocess
import sys

from monai_nanguard import ScanResult, scan_dataset
from tests.scan.samples import nifti, spoiled

SCRIPT = """
import json, os, sys
from pathlib import Path
import torch.distributed
from monai_nanguard import scan_dataset
from monai_nanguard.cli import main

rank = os.environ["RANK"]
opened = set()
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".nii") and opened.add(args[0]))
torch.distributed.init_process_group("gloo")
if rank == "0":
    scan_dataset(["data/0.nii", "data/1.nii"], workers=0).save("alone.json")
opened.clear()
torch.distributed.barrier()
scan_dataset("data", workers=0).save(f"rank{rank}.json")
Path(f"opened{rank}.json").write_text(json.dumps(sorted(opened)))
torch.distributed.barrier()
sys.argv = ["nanguard", "scan", "data", "--json", "command.json", "--html", "command.html"]
main()
"""


def test_ranks_share_the_files_and_rank_0_reports_as_one_process_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for number in range(40):
        nifti(f"data/{number}.nii", spoiled() if number % 3 else None)
    (tmp_path / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run([sys.executable, *launch, "script.py"], capture_output=True, text=True, timeout=250)

    expected = scan_dataset("data")
    assert done.returncode == 1 and done.stdout.count(str(expected)) == 1, done.stderr
    assert all(ScanResult.load(f"{name}.json") == expected for name in ("rank0", "rank1", "command"))
    assert (tmp_path / "command.html").read_text().count("<img") == 3 * len(expected.slices)
    opened = [set(json.loads((tmp_path / f"opened{rank}.json").read_text())) for rank in (0, 1)]
    assert len(opened[0] | opened[1]) == 40 and not opened[0] & opened[1]
    assert ScanResult.load("alone.json").scanned == 2
