"""What `nanguard scan` does with its options: check them, scan, print, write, and choose the exit status."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_nanguard.errors import ArgumentError, NanGuardError
from monai_nanguard.logs import logger, printable
from monai_nanguard.report.scan import print_scan, write_scan_page
from monai_nanguard.scan.api import scan_bundle, scan_dataset
from monai_nanguard.scan.formats import format_by_name
from monai_nanguard.scan.ranks import rank
from monai_nanguard.scan.result import ScanResult

FOUND_ERRORS = 1
INTERRUPTED = 130


def run_scan(
    paths: Sequence[str],
    configs: Sequence[str],
    settings: Sequence[str],
    dataset_id: str | None,
    json_file: Path | None,
    html_file: Path | None,
    **options: Any,
) -> int:
    """Scan and report. Returns the exit status. `options` are those of `scan_dataset`."""
    if not configs and (settings or dataset_id):
        raise ArgumentError("--set and --dataset are about a bundle. Name its config with --bundle.")
    if not configs and not paths:
        raise ArgumentError("Name a file, a folder or a list to scan, or a bundle's config with --bundle.")
    if json_file and html_file and os.path.abspath(json_file) == os.path.abspath(html_file):
        raise ArgumentError(f"--json and --html both name {json_file}. Give each a file of its own.")
    for option, file in (("--json", json_file), ("--html", html_file)):
        if file:
            _check_target(option, file.expanduser())
    if configs:
        result = scan_bundle(configs, dict(map(_setting, settings)), dataset_id=dataset_id, paths=paths, **options)
    else:
        result = scan_dataset(list(paths), **options)
    if rank():
        return 0  # torchrun kills all ranks when one fails, so only the one that writes may.
    try:
        if json_file:
            logger.info(printable(f"Wrote {result.save(json_file)}"))
        if html_file:
            logger.info(printable(f"Wrote {write_scan_page(result, html_file)}"))
    finally:
        print_scan(result)  # Last, since `| head` closes the pipe; and always, since the disk may be full.
    return INTERRUPTED if result.interrupted else FOUND_ERRORS if result.errors else 0


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ArgumentError(f"--set takes KEY=VALUE, such as dataset_dir=data/spleen, got {text!r}.")
    if os.path.isdir(os.path.expanduser(value)) and not value.isdigit():
        return key, os.path.expanduser(value)  # Shells leave a `~` after `=` alone.
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def _check_target(option: str, file: Path) -> None:
    """Find out before a scan of hours, not after it, that its result has nowhere to go."""
    if os.path.isdir(file):
        raise ArgumentError(f"{option} takes a file's name, and {file} is a folder.")
    # `nanguard scan --json dataset.json` reads like a way to name the datalist.
    if os.path.isfile(file) and os.path.getsize(file) and not _is_report(file):
        raise ArgumentError(f"{option} names the file to write, and {file} is no earlier report. Choose another name.")
    folder = next(parent for parent in file.absolute().parents if os.path.lexists(parent))
    is_stream = os.path.exists(file) and not os.path.isfile(file)
    if not is_stream and not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise ArgumentError(f"Cannot write {file}: {folder} is not a writable folder. Choose another place.")


def _is_report(file: Path) -> bool:
    if file.suffix.lower() in (".html", ".htm"):
        return True
    try:
        return not format_by_name(file.name) and isinstance(ScanResult.load(file), ScanResult)
    except NanGuardError:
        return False
