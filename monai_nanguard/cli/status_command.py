"""`nanguard status`: the verdict on the latest job in some folders."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from monai_nanguard.errors import ArgumentError
from monai_nanguard.incidents.files import clear_errors
from monai_nanguard.incidents.job import folders_under, read_job
from monai_nanguard.incidents.verdict import judge

_MOST_LINES = 200


def run_status(folders: Sequence[Path], as_json: bool) -> int:
    """Print the verdict. Returns 0 if the job can be trusted, and 1 if not."""
    jobs = {}
    for top in folders:
        found = {folder.resolve(): job for folder in folders_under(top) if (job := read_job(folder)).runs}
        if not found:
            raise ArgumentError(f"{top} has no records of a run. A guard writes them only if it is given output_dir.")
        jobs.update(found)
    with clear_errors(folders[0]):
        verdict = judge(list(jobs.values()))
        text = json.dumps(verdict.as_json()) if as_json else verdict.text(_MOST_LINES)
    print(text)
    if not as_json and len(verdict.files) > _MOST_LINES:
        print("With --json, all files are listed.")
    return 0 if verdict.trusted else 1
