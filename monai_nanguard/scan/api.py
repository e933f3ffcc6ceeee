"""`scan_dataset`, and its counterpart for bundles."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from monai_nanguard.errors import ArgumentError, ArgumentTypeError
from monai_nanguard.scan.cases import MAX_VOXELS
from monai_nanguard.scan.plans import joined, make_plan, not_covered
from monai_nanguard.scan.result import ScanResult
from monai_nanguard.scan.runner import run_plan
from monai_nanguard.scan.sources.paths import find_cases
from monai_nanguard.transforms.arguments import whole_number


def scan_dataset(
    source: Any,
    *,
    transform: Any = None,
    draws: int = 4,
    workers: int | None = None,
    max_voxels: int = MAX_VOXELS,
    data_root: str | os.PathLike[str] | None = None,
) -> ScanResult:
    """Find NaN, Inf, blank, empty and unreadable images, and labels that do not fit them. Nothing is written.

    One bad file never ends the scan, and Ctrl-C returns the findings so far. Under `torchrun` the ranks that call
    this share the work, and each gets the whole result.

    Args:
        source: An image file, a folder, a JSON datalist or a CSV or TSV table, or a list of such paths; a list of
            dictionaries of paths or arrays; or a dataset or `DataLoader`, whose transforms are then traced.
        transform: Preprocessing to run each case through, after any that the dataset has. The files of a folder
            come to it as `{"image": ..., "label": ...}`.
        draws: How often to draw the random transforms for each case.
        workers: The number of processes, by default one for each core. 0 scans in this process, where a file that
            crashes its reader ends the program.
        max_voxels: A file whose header claims more is reported and not read.
        data_root: The folder that a list's relative paths start from. By default it is found out.

    Raises:
        NanGuardError: If the scan cannot run, such as when the source holds no images.

    Example:
        >>> result = scan_dataset("Task09_Spleen")
        >>> bad_files = {finding.file for finding in result.errors}
    """
    _check_counts(draws, workers, max_voxels)
    steps = transform if isinstance(transform, list | tuple) else [transform]
    if transform is not None and not all(callable(step) and not isinstance(step, type) for step in steps):
        raise ArgumentTypeError(f"transform must be a Compose, a transform or a list of them, got {transform!r}.")
    return run_plan(make_plan(source, transform, draws, max_voxels, _folder(data_root)), workers)


def scan_bundle(
    configs: Sequence[str],
    overrides: Mapping[str, Any],
    *,
    dataset_id: str | None = None,
    paths: Sequence[str] = (),
    draws: int = 4,
    workers: int | None = None,
    max_voxels: int = MAX_VOXELS,
    data_root: str | os.PathLike[str] | None = None,
) -> ScanResult:
    """Scan a bundle's training and validation data through their preprocessing, and any other `paths` as files."""
    _check_counts(draws, workers, max_voxels)
    from monai_nanguard.scan import bundles  # Here, since scanning files needs no torch.
    from monai_nanguard.scan.sources.datasets import take_apart

    files = bundles.config_files(configs)
    also = find_cases(paths, _folder(data_root)) if paths else []
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # Not even scripts/__pycache__.
    try:
        with bundles.scripts_importable(files), redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "(?s).*deprecated|.*default value"
            )  # They are about the config, not the data.
            parser = bundles.load_configs(files, {})
            if unknown := [key for key in overrides if "#" not in key and "::" not in key and key not in parser]:
                raise ArgumentError(f"The config has no {unknown[0]!r} to set. It has {', '.join(parser.get())}.")
            parser = bundles.load_configs(files, overrides)
            dataset = bundles.build_dataset(parser, dataset_id)
            if not len(take_apart(dataset)[0]):
                raise ArgumentError(f"The bundle's dataset has no images. {bundles.describe_folders(parser)}")
            validation, name = None, None if dataset_id else bundles.validation_dataset_id(parser)
            if name and (other := bundles.build_dataset(parser, name)) is not dataset and len(take_apart(other)[0]):
                validation = make_plan(other, None, draws, max_voxels, None)
                also = not_covered(also, validation.cases)
            plan = make_plan(dataset, None, draws, max_voxels, None, also)
            listed = [member.path for case in plan.cases if not case.files_only for member in case.members]
            if listed and not any(map(os.path.lexists, listed)):
                hint = bundles.describe_folders(parser)
                raise ArgumentError(f"None of the bundle's files exists; the first is {listed[0]}. {hint}")
            return run_plan(joined(plan, validation) if validation else plan, workers)
    finally:
        sys.dont_write_bytecode = wrote_bytecode


def _check_counts(draws: int, workers: int | None, max_voxels: int) -> None:
    whole_number("draws", draws, 1)
    whole_number("workers", 0 if workers is None else workers, 0)
    whole_number("max_voxels", max_voxels, 1)


def _folder(data_root: str | os.PathLike[str] | None) -> str | None:
    if data_root is None:
        return None
    if not os.path.isdir(folder := os.path.expanduser(data_root)):
        raise ArgumentError(f"The data root {folder} is not a folder.")
    return folder
