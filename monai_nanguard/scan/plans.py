"""Decides what a scan will do with its source: which cases there are, and whether transforms run on them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from monai_nanguard.errors import ArgumentError
from monai_nanguard.scan.cases import Case
from monai_nanguard.scan.file_job import check_files
from monai_nanguard.scan.result import Harvest
from monai_nanguard.scan.sources.paths import find_cases
from monai_nanguard.scan.sources.records import cases_of_rows
from monai_nanguard.scan.sources.tasks import with_tasks
from monai_nanguard.scan.workers import Job
from monai_nanguard.tensors.memory import is_array


@dataclass(frozen=True)
class ScanPlan:
    """A job and its cases. `draws` is 0 if no transform runs."""

    job: Job
    cases: Sequence[Case]
    draws: int = 0


def joined(first: ScanPlan, second: ScanPlan) -> ScanPlan:
    """One plan for the cases of both, each with its own job."""
    job = partial(_run_either, first.job, second.job, len(first.cases))
    return ScanPlan(job, [*first.cases, *second.cases], max(first.draws, second.draws))


def _run_either(first: Job, second: Job, count: int, number: int) -> Harvest:
    if number < count:
        return first(number)
    harvest = second(number - count)
    harvest.summaries = [summary._replace(case=number) for summary in harvest.summaries]
    return harvest


def not_covered(cases: Sequence[Case], known: Sequence[Case]) -> list[Case]:
    """Those of `cases` that have a file which none of the `known` ones has."""
    paths = {os.path.abspath(member.path) for case in known for member in case.members}
    return [case for case in cases if any(os.path.abspath(member.path) not in paths for member in case.members)]


def make_plan(
    source: Any, transform: Any, draws: int, max_voxels: int, data_root: str | None, also: Sequence[Case] = ()
) -> ScanPlan:
    """The plan for any source of `scan_dataset`. Of the cases in `also`, only the files are checked."""
    sources = [source] if isinstance(source, str | os.PathLike) else source
    transforms = [] if transform is None else [transform]
    if isinstance(sources, list | tuple) and all(isinstance(path, str | os.PathLike) for path in sources):
        cases = find_cases(sources, data_root)
        if not transforms:
            return ScanPlan(partial(check_files, cases, max_voxels=max_voxels), cases)
        cases, items = _items_for(cases, transform)
    else:
        items = list(source) if isinstance(source, list | tuple) else source
        if not isinstance(items, list):
            from monai_nanguard.scan.sources.datasets import take_apart  # Here, since scanning files needs no torch.

            items, own = take_apart(source)
            transforms = own + [extra for extra in transforms if not any(extra is step for step in own)]
        cases = _cases_for(items, transforms, data_root)
        if data_root and isinstance(items, list):
            items = [
                _item(case) if case.members and case.row else item for case, item in zip(cases, items, strict=True)
            ]
    cases = with_tasks(cases)
    cases = [*cases, *(case._replace(files_only=True) for case in not_covered(also, cases))]
    if not transforms and isinstance(items, list) and not any(map(_has_arrays, items)):
        return ScanPlan(partial(check_files, cases, max_voxels=max_voxels), cases)
    from monai_nanguard.scan.preprocessing.pipeline import PipelineJob
    from monai_nanguard.scan.sources.datasets import is_guarded

    drawn = bool(transforms) or not isinstance(items, list)
    return ScanPlan(PipelineJob(cases, items, transforms, draws, max_voxels, is_guarded(source)), cases, draws * drawn)


def _has_arrays(item: Any) -> bool:
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else [item]
    return any(is_array(part) or (isinstance(part, Mapping) and _has_arrays(part)) for part in parts)


def _cases_for(items: Any, transforms: list[Any], data_root: str | None) -> list[Case]:
    """The files that each item names."""
    if not len(items):
        raise ArgumentError("The dataset is empty, so there are no images to scan.")
    if not isinstance(items, list):
        return [Case(())] * len(items)
    cases = cases_of_rows([item if isinstance(item, Mapping) else {0: item} for item in items], data_root or "")
    if not transforms and not any(case.members for case in cases) and not any(map(_has_arrays, items)):
        raise ArgumentError(f"Found no images or image paths in the items. The first is {str(items[0])[:200]}.")
    return [
        case if isinstance(item, Mapping) else case._replace(row=None) for case, item in zip(cases, items, strict=True)
    ]


def _items_for(cases: list[Case], transform: Any) -> tuple[list[Case], list[Any]]:
    """What to give the transform for each case of a folder or list."""
    from monai.transforms import LoadImage

    first = transform
    while steps := (first if isinstance(first, list | tuple) else getattr(first, "transforms", None)):
        first = steps[0]
    keyed = not isinstance(first, LoadImage)
    wanted = {str(key) for key in getattr(first, "keys", ())}
    has_labels = any(member.label for case in cases for member in case.members)
    planned, items = [], []
    for case in cases:
        members = [item._replace(key=_key(item.key, item.label, wanted)) for item in case.members]
        case = case._replace(members=tuple(members))
        roles = {member.label for member in members}
        # A test case has no label, and a training pipeline would raise on it.
        unfit = False not in roles or (keyed and has_labels and True not in roles and wanted != {"image"})
        items.append(_item(case) if keyed else _item(case).get("image"))
        if not keyed:  # The trace of a bare array has no key, and findings are matched with it by theirs.
            members = [item._replace(key=None) if item.key == "image" else item for item in members]
        planned.append(case._replace(members=tuple(members), files_only=unfit))
    return planned, items


def _key(key: str | None, label: bool, wanted: set[str]) -> str:
    """A column's name if the loader knows it, or else `image` or `label`, as the files of a folder get."""
    plain = "label" if label else "image"
    if key and key not in wanted and key.lower() in wanted:
        return key.lower()
    return key if key and (key in wanted or plain not in wanted or plain not in key.lower()) else plain


def _item(case: Case) -> dict[Any, Any]:
    paths: dict[str | None, list[str]] = defaultdict(list)
    for member in case.members:
        paths[member.key].append(member.path)
    return {**(case.row or {}), **{key: group[0] if len(group) == 1 else group for key, group in paths.items()}}
