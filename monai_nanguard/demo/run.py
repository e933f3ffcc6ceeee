"""Runs the demo and tells its story."""

from __future__ import annotations

import logging
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from monai_nanguard.demo.cases import BLANK, CREDIT, TRUNCATED, WITH_NAN, Cases, load_template
from monai_nanguard.demo.folder import claim
from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents import process
from monai_nanguard.incidents.files import HISTORY
from monai_nanguard.incidents.job import read_job
from monai_nanguard.incidents.verdict import judge
from monai_nanguard.logs import logger, printable
from monai_nanguard.patching import patched
from monai_nanguard.report.training import write_report

if TYPE_CHECKING:
    from monai_nanguard.demo.finite_fault import Reaction
    from monai_nanguard.demo.training import Result

_LOG = "training.log"
_RECORDS = "nan_guard"


def run_demo(output_dir: Path) -> None:
    """Train a small UNet on damaged cases in five ways, and print what each one left behind.

    Args:
        output_dir: Gets the cases, the checkpoints, the log and the report. An earlier demo's files are replaced.

    Raises:
        NanGuardError: If nilearn is missing, or the folder cannot be written or holds other files of those names.
    """
    folder = Path(output_dir).expanduser()
    cases = Cases.within(folder / "cases")
    try:
        results, reactions = _train_all(folder, cases)
    except OSError as error:
        raise NanGuardError(
            f"Cannot write {error.filename or folder}: {error.strerror or error}. Choose another --output-dir."
        ) from error
    page = write_report(folder / _RECORDS)
    _show(cases, results, reactions)
    print(f"\nReport:      {printable(str(page))}\nCheckpoints: {printable(str(folder / '*.pt'))}")
    print(f"Log:         {printable(str(folder / _LOG))}")
    print(f"\n$ nanguard status {printable(str(folder / _RECORDS))}\n{judge([read_job(folder / _RECORDS)]).text()}")
    process.leave_out_verdict()  # The rows that failed on purpose would spoil it.


def _train_all(folder: Path, cases: Cases) -> tuple[dict[str, Result], dict[bool, Reaction]]:
    print("Loading MONAI and the template ...", file=sys.stderr, flush=True)
    template = load_template()
    from monai_nanguard.demo import finite_fault, unedited  # Seconds, so after the line above.
    from monai_nanguard.demo.training import WAYS, planned_steps, train

    records = folder / _RECORDS
    files = [folder / _LOG, *(folder / way.checkpoint for way in WAYS), *cases.files()]
    files += [folder / unedited.CHECKPOINT, records / "report.html"]
    names = "incidents.jsonl", "runs.jsonl", "files.jsonl", "alerts.jsonl", HISTORY
    claim(folder, [*files, *(folder / own / name for own in (_RECORDS, unedited.RECORDS) for name in names)], records)
    cases.write(template)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    results = {}
    with (
        _logging_to(folder / _LOG),
        unedited.started(cases, folder) as finish_script,
        Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar,
    ):

        def shown(title: str, steps: int, work: Callable[[Callable[[], Any]], Any]) -> Any:
            logger.info(f"--- {title} ---")
            task = bar.add_task(title, total=steps)
            result = work(partial(bar.advance, task))
            bar.stop_task(task)
            return result

        for way in WAYS:
            results[way.title] = shown(way.title, planned_steps(cases), partial(train, way, cases, folder, records))
        results[unedited.TITLE] = shown(unedited.TITLE, planned_steps(cases), finish_script)
        steps = 2 * finite_fault.STEPS
        return results, shown("A mask of 255", steps, partial(finite_fault.train_on_a_wrong_mask, cases))


@contextmanager
def _logging_to(file: Path) -> Iterator[None]:
    """The runs' warnings would bury the table."""
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    try:
        with patched(logger, "handlers", [handler]), patched(logger, "propagate", False):
            yield
    finally:
        handler.close()


def _show(cases: Cases, results: dict[str, Result], reactions: dict[bool, Reaction]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    names = [" and ".join(Path(cases.training[i]["image"]).name for i in some) for some in (WITH_NAN, BLANK, TRUNCATED)]

    def say(text: str) -> None:
        print(f"\n{textwrap.fill(text, min(console.width, 100))}")

    say(
        f"A small UNet learned grey and white matter from {len(cases.training)} cases cut from the {CREDIT}. "
        f"The damage was injected: {names[0]} are NaN outside the brain mask, {names[1]} is blank, "
        f"{names[2]} is truncated, and the validation case {Path(cases.validation[-1]['image']).name} has a slice "
        "of NaN."
    )
    table = Table("Guard", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in ("Steps done", "Checkpoint", "Held-out Dice"):
        table.add_column(title, justify="right")
    for title, result in results.items():
        state = "finite" if result.is_finite else "NaN"
        steps = f"{result.steps} of {result.planned}"
        table.add_row(title, steps, state, f"{result.dice:.2f}", style=None if result.is_finite else "red")
    print()
    console.print(table)
    say(
        "The transforms are FillNonFinited and CheckVolumed, in a GuardedDataset. The held-out cases come from the "
        "other half of the same brain: one template shows the mechanics, not accuracy."
    )
    if incidents := results["NanGuard alone"].incidents:
        say("NanGuard skipped the first step that NaN spoiled. From then on, damaged files got substitutes.")
        print(f"\n{incidents[0]}")
    unguarded, guarded = reactions[False], reactions[True]
    say(
        "A fault needs no NaN. In a short run on white matter alone, one loaded mask was multiplied by 255. "
        f"Held-out Dice: {unguarded.dice:.2f} without the guard, and {guarded.dice:.2f} with it."
    )
    for incident in guarded.records[:1]:
        print(f"\n{incident}")
