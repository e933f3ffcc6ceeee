"""Takes a plan through its cases, on all workers and ranks, and adds up the result."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import pickle
from collections import defaultdict
from collections.abc import Iterator

from monai_nanguard.logs import logger
from monai_nanguard.scan.cases import Case, case_name
from monai_nanguard.scan.checks import checks_of, run_checks
from monai_nanguard.scan.formats import format_by_name
from monai_nanguard.scan.plans import ScanPlan
from monai_nanguard.scan.progress import progress
from monai_nanguard.scan.ranks import Team, ranks_on_this_host
from monai_nanguard.scan.result import Finding, Harvest, ScanResult, worst_first
from monai_nanguard.scan.sources.roles import key_is_image
from monai_nanguard.scan.summarizing import group_summaries
from monai_nanguard.scan.workers import FORKS, Died, run_all, usable_cores
from monai_nanguard.tensors.keys import is_target

_ALL_BLANK = "Check the dataset's code and the range of its intensity scaling against the values in the files."
_FEWEST_BLANK_SAMPLES = 8
_DIED = "Open the case on its own. Either a file is damaged, or it needs more memory than this machine has."


def run_plan(plan: ScanPlan, workers: int | None) -> ScanResult:
    """Check every case. Ctrl-C ends it with the findings so far."""
    workers = _prepare_workers(plan, workers)
    paths = [[member.path for member in case.members] for case in plan.cases]
    # Arrays in memory have no names, so nothing shows that two ranks hold the same ones.
    team = Team((paths, plan.draws) if all(paths) else None)
    whole = Harvest()
    interrupted = False
    for share in team.claim():
        harvest = Harvest()
        try:
            _run_share(plan, range(share, len(plan.cases), team.size), workers, harvest)
        except KeyboardInterrupt:
            interrupted = True
        team.publish(share, harvest)
        whole.add(harvest)
        if interrupted:
            break
    team.collect(whole, interrupted)
    groups = group_summaries(plan.cases, whole.summaries)
    whole.note(run_checks("check_dataset", plan.cases, groups))
    whole.note(_blank_throughout(whole, plan.draws))
    findings = tuple(sorted(whole.findings, key=worst_first))
    return ScanResult(findings, len(whole.files), len(plan.cases), whole.scanned, plan.draws, whole.slices, groups)


def _blank_throughout(whole: Harvest, draws: int) -> Iterator[Finding]:
    """A blank crop is only a note on its case. If nearly every case has nothing else, the network sees no image."""
    blank: dict[str | None, list[str]] = defaultdict(list)
    for finding in whole.findings:
        if (finding.kind, finding.severity, finding.share) == ("blank", "note", 1) and not is_target(finding.key or ""):
            blank[finding.key].append(finding.file)
    for key, files in blank.items():
        if len(files) >= 0.95 * whole.scanned and len(files) * draws >= _FEWEST_BLANK_SAMPLES:
            message = f"Every sample is blank, in {len(files):,} of {whole.scanned:,} cases."
            severity = "error" if key is None or key_is_image(key) else "warning"
            yield Finding(min(files), "blank", severity, message, _ALL_BLANK, key)


def _prepare_workers(plan: ScanPlan, workers: int | None) -> int:
    """How many workers there can be."""
    if workers == 0 or multiprocessing.current_process().daemon:  # Python allows a daemon no children.
        return 0
    if not FORKS:
        try:
            pickle.dumps(plan.job)
        except Exception as error:
            logger.warning(f"The scan runs in this process alone, since its transforms cannot be pickled: {error}")
            return 0
    elif any(
        format_by_name(item.path) not in ("nibabel", "numpy", "blosc2") for case in plan.cases for item in case.members
    ):
        importlib.import_module("monai.data")  # Once, and not in each worker.
    checks_of("check_volume")  # Imported once, too.
    return workers or max(usable_cores() // ranks_on_this_host(), 1)


def _run_share(plan: ScanPlan, numbers: range, workers: int, harvest: Harvest) -> None:
    errors = 0
    with progress(len(numbers)) as show, contextlib.closing(run_all(plan.job, numbers, workers)) as outcomes:
        for number, outcome in outcomes:
            found = _after_death(plan.cases[number], number, outcome) if isinstance(outcome, Died) else outcome
            errors += sum(finding.severity == "error" for finding in found.findings - harvest.findings)
            harvest.add(found)
            show(harvest.scanned, errors)


def _after_death(case: Case, number: int, death: Died) -> Harvest:
    name = case_name(case, number)
    others = [member.path for member in case.members if member.path != name]
    beside = f" The cause may also be {', '.join(others)}." if others else ""
    finding = Finding(name, "unreadable", "error", f"The process that read it {death.how}.{beside}", _DIED)
    return Harvest(1, {member.path for member in case.members}, {finding})
