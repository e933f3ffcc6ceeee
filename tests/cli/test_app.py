import os
from pathlib import Path

import pytest

from monai_nanguard import __version__
from tests.cli.command import in_new_process
from tests.report.records import ADVICE, incident, write_run


def test_help_imports_nothing_heavy():
    status, out, imports = in_new_process("--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert status == 0 and all(command in out for command in ("scan", "report", "checkpoint", "demo"))
    assert "typer" in modules and not modules & {"torch", "monai", "matplotlib", "numpy"}


def test_version(nanguard):
    assert nanguard("--version")[:2] == (0, f"monai-nanguard {__version__}\n")


def test_report_prints_the_summary_and_writes_the_page(nanguard):
    write_run("out", [incident()])
    status, out, _ = nanguard("report", "out")
    assert status == 0 and ADVICE in out and out.endswith("Report: out/report.html\n")
    assert ADVICE in Path("out/report.html").read_text(encoding="utf-8")


def test_a_folder_that_refuses_the_page_still_gives_the_summary(nanguard):
    write_run("out", [incident()])
    Path("out/report.html").mkdir()  # Unlike a read-only folder, this stops root too.
    status, out, err = nanguard("report", "out")
    assert status == 2 and ADVICE in out and "--html" in err
    assert nanguard("report", "out", "--html", "page.html").status == 0 and Path("page.html").is_file()


@pytest.mark.parametrize("command", ["report", "scan", "checkpoint"])
def test_an_error_is_one_line_on_standard_error(nanguard, command):
    status, out, err = nanguard(command, "no\x1b[2Jwhere")
    assert (status, out) == (2, "") and err.startswith("nanguard: no\\x1b[2Jwhere does not exist.")
    assert err.count("\n") == 1
