"""Inflates gzip with ISA-L, which is faster than zlib, on the processors for which `isal` is built."""

from __future__ import annotations

import gzip
import zlib
from typing import Any

GZIP_ERRORS: tuple[Any, ...] = (EOFError, OSError, zlib.error)
_open: Any = gzip.open
try:
    from isal import igzip, isal_zlib
except ImportError:
    pass
else:
    GZIP_ERRORS, _open = (*GZIP_ERRORS, isal_zlib.error), igzip.open


def open_gzip(file: Any) -> Any:
    """The inflated content of a path, or of an open file from where it stands."""
    return _open(file, "rb")
