"""What the scan and the reports share for their output: wording numbers, and writing a file whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from monai_nanguard.errors import NanGuardError
from monai_nanguard.incidents.files import write_atomically


def counted(number: int, noun: str) -> str:
    """`1 file`, `1,200 files`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sentence(clause: str) -> str:
    """A clause as a sentence."""
    return f"{clause[0].upper()}{clause[1:]}."


def spell_error(error: BaseException) -> str:
    """`ValueError: its message`, on one line, of a bounded length and with no full stop."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"


def spell_number(value: float) -> str:
    """`0.781`, `3,071`, `1.2e+09`."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value + 0.0:.3g}"


def spell_range(ends: Iterable[float]) -> str:
    """`-1,024 to 3,071`."""
    return " to ".join(map(spell_number, ends))


def spell_spacing(spacing: Iterable[float]) -> str:
    """`0.8 x 0.8 x 3`."""
    return " x ".join(map(spell_number, spacing))


def write_whole(path: str | os.PathLike[str], text: str, *, private: bool = False, fix: str = "") -> Path:
    """Write the text, so that a full disk leaves an earlier file as it was.

    Args:
        path: The file. Missing folders are made.
        text: Its content.
        private: Let only its owner read it, as befits pictures of patients.
        fix: What to do if it cannot be written.
    """
    path = Path(path).expanduser()
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_text(text, encoding="utf-8")
        else:
            write_atomically(path, lambda file: file.write(text.encode()), private=private)
    except OSError as error:
        raise NanGuardError(
            f"Cannot write {path}: {error.strerror or error}. {fix or 'Choose another place.'}"
        ) from error
    return path
