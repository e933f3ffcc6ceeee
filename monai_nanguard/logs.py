"""The package's logger, `monai_nanguard`. It is heard even in a program that never set logging up."""

import logging
import sys


class _StderrUnlessConfigured(logging.Handler):
    """Prints to standard error for as long as no other handler would get the record."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.getLogger().handlers):
            try:
                sys.stderr.write(f"nanguard: {self.format(record)}\n")
            except Exception:
                self.handleError(record)


logger = logging.getLogger("monai_nanguard")
logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def printable(text: str) -> str:
    """Escape control characters, so that a file name cannot drive the terminal or forge a log line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
