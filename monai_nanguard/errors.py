"""The package's exceptions. Each holds only its message, since only text survives a DataLoader worker."""

import re

# TorchScript lists its source code, marks the failing line, and ends with what was raised there.
_SCRIPTED = re.compile(r"TorchScript.*<--- HERE\n.*?^(?:\w+\.)*(\w+): (.*)", re.DOTALL | re.MULTILINE)


class NanGuardError(Exception):
    """Base class of the errors that this package raises."""


class BadVolumeError(NanGuardError):
    """A volume failed a check. The message names the file, the key, the fault and what to do."""

    # For the guard, where the error has not left its process: the check that failed, the volume's key and its file.
    kind = ""
    key: str | None = None
    file: str | None = None


class TrainingStopped(NanGuardError):
    """A guard stopped the run. The message says why, and describes the last incident."""


class ArgumentError(NanGuardError, ValueError):
    """An argument has a value that cannot work. Users catch it as `ValueError` or `NanGuardError`."""


class ArgumentTypeError(NanGuardError, TypeError):
    """An argument is the wrong kind of object. Users catch it as `TypeError` or `NanGuardError`."""


def causes(error: BaseException | None) -> list[BaseException]:
    """The exception, then the one that it was raised `from`, and so on."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__
    return chain


def class_and_message(error: BaseException) -> tuple[str, str]:
    """The name of an exception's class, and its message. For TorchScript's, those that the scripted code raised."""
    name, message = found.groups() if (found := _SCRIPTED.search(str(error))) else (type(error).__name__, str(error))
    if found and message.startswith("AssertionError: "):
        name, message = message.split(": ", 1)
    return name, message.strip()
