"""What `nanguard checkpoint` prints, and its exit status."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from monai_nanguard.checkpoints.checking import Checkpoint, DamagedCheckpoint, TensorFinding, check, newest
from monai_nanguard.checkpoints.formats import UnknownFormat
from monai_nanguard.checkpoints.repairing import beyond_repair, write_repaired
from monai_nanguard.errors import ArgumentError, NanGuardError
from monai_nanguard.logs import printable
from monai_nanguard.scan.output import counted

FOUND_FAULTS, COULD_NOT_RUN = 1, 2
_LISTED_OF_SEVERAL = 10  # Findings for each file, if there are several. A ruined network has hundreds.


def run_checkpoint(files: Sequence[Path], repaired: Path | None) -> int:
    """Check the files, and write a repaired copy if asked to. Returns the exit status."""
    files = list(dict.fromkeys(file.expanduser() for file in files))
    repaired = repaired and repaired.expanduser()
    _check_arguments(files, repaired)
    status, checkpoints = 0, []
    for file in files:
        try:
            checkpoint = check(file)
        except DamagedCheckpoint as error:
            _say(f"{file}: cut off or damaged ({error}). Use another checkpoint.")
            status = max(status, FOUND_FAULTS)
        except (UnknownFormat, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            print(printable(f"nanguard: Cannot check {file}: {why}."), file=sys.stderr)
            status = COULD_NOT_RUN
        else:
            checkpoints.append(checkpoint)
            _describe(checkpoint, _LISTED_OF_SEVERAL if len(files) > 1 else None)
            if repaired:
                return _repair(checkpoint, repaired)
            if checkpoint.faults:
                _say(f"  {_refusal(checkpoint) or 'Its weights are finite. --repair OUT writes a usable copy.'}")
                status = max(status, FOUND_FAULTS)
    if checkpoints:
        _name_newest([checkpoint for checkpoint in checkpoints if not checkpoint.faults])
    return status


def _check_arguments(files: Sequence[Path], repaired: Path | None) -> None:
    for file in files:
        if file.is_dir():
            raise ArgumentError(f"{file} is a folder. Name the checkpoints in it, as in {file / '*.pt'}.")
        if not file.exists():
            raise ArgumentError(f"{file} does not exist. Name files that were written by torch.save.")
    if repaired is None:
        return
    if len(files) > 1:
        raise ArgumentError(f"--repair takes one checkpoint, got {len(files)}.")
    if repaired.exists() and repaired.samefile(files[0]):
        raise ArgumentError(f"--repair never overwrites its input, and {repaired} is that file. Choose another name.")
    # `--repair a.pt b.pt` reads like a way to name the input.
    if repaired.exists() and (not repaired.is_file() or repaired.stat().st_size):
        raise ArgumentError(f"--repair names the file to write, and {repaired} exists. Choose another name.")


def _say(line: str) -> None:
    print(printable(line), flush=True)


def _describe(checkpoint: Checkpoint, limit: int | None) -> None:
    faults, total = len(checkpoint.faults), counted(len(checkpoint.tensors), "tensor")
    verdict = f"{faults:,} of {total} {'is' if faults == 1 else 'are'} bad" if faults else f"sound, {total}"
    _say(f"{checkpoint.path}: {verdict}.")
    findings = sorted(checkpoint.findings, key=lambda finding: (not finding.is_fault, finding.kind != "weight"))
    for finding in findings[:limit]:
        _say(f"  {_line(finding)}")
    if limit and len(findings) > limit:
        _say(f"  ... and {len(findings) - limit:,} more. Check this file alone to list them all.")


def _line(finding: TensorFinding) -> str:
    counts = {"NaN": finding.nan, "Inf": finding.inf, "negative": finding.negative, "beyond 65,504": finding.huge}
    found = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    kind = finding.kind if finding.is_fault else f"no fault, taken for a {finding.kind}"
    return f"{finding.tensor.name}: {found} of {finding.tensor.size:,} ({kind})"


def _refusal(checkpoint: Checkpoint) -> str:
    """Why the checkpoint cannot be repaired, or ""."""
    kinds = {fault.kind for fault in beyond_repair(checkpoint)}
    if "weight" in kinds:
        return "Bad weights cannot be repaired: what they had learned is lost. Use an earlier checkpoint."
    if "running statistic" in kinds:
        return (
            "It has no optimizer state, so a copy would be used for inference, and would predict wrongly with reset "
            "running statistics. Use an earlier checkpoint, or repair one that you can resume training from."
        )
    if kinds:
        return "The state of this kind of optimizer cannot be repaired. Load only the weights, with a new optimizer."
    return ""


def _repair(checkpoint: Checkpoint, target: Path) -> int:
    if refusal := _refusal(checkpoint):
        _say(f"Wrote nothing. {refusal}")
        return FOUND_FAULTS
    try:
        write_repaired(checkpoint, target)
    except OSError as error:
        raise NanGuardError(f"Cannot write {target}: {error.strerror or error}. Choose another place.") from error
    layers, parameters = (
        len({fault.tensor.parent for fault in checkpoint.faults if fault.kind == kind})
        for kind in ("running statistic", "optimizer state")
    )
    _say(f"Wrote {target}." if checkpoint.faults else f"Wrote {target}, an exact copy: there was nothing to repair.")
    if layers:
        _say(f"  Reset the bad channels in the running statistics of {counted(layers, 'layer')}.")
    if parameters:
        _say(f"  Reset all moments of {counted(parameters, 'parameter')}.")
    if layers:
        _say("  The copy must train before inference: until its statistics are learned again, it predicts wrongly.")
    elif parameters:
        _say("  The copy need not train before inference: its network is unchanged.")
    return 0


def _name_newest(sound: Sequence[Checkpoint]) -> None:
    if not sound:
        _say("No checkpoint is sound.")
        return
    latest, counter = newest(sound)
    written = f"written {datetime.fromtimestamp(latest.modified):%Y-%m-%d %H:%M:%S}"
    written = ", ".join([written, *(f"{name} {count}" for name, count in list(latest.counters.items())[:1])])
    _say(f"Newest sound checkpoint: {latest.path} ({f'{counter} {latest.counters[counter]}' if counter else written})")
