"""Compiles the stand-in, once for each version of its sources and of torch."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent
TORCH = Path(torch.__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "monai-nanguard-tests")


def compiler():
    return shlex.split(os.environ.get("CXX") or "c++")


def obstacle():
    """Why the stand-in cannot be built here, or None."""
    if sys.platform != "linux":
        return "The stand-in accelerator is built only on Linux."
    if not shutil.which(compiler()[0]):
        return f"The stand-in accelerator needs a C++20 compiler, such as g++, and {compiler()[0]} (CXX) is missing."
    return None


def library():
    """The path of the compiled stand-in. Of several processes that ask at once, one builds and the others wait."""
    flags = ["-std=c++20", "-shared", "-fPIC", "-isystem", f"{TORCH}/include", f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    sources = [file.read_text(encoding="utf-8") for file in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])]
    digest = hashlib.sha256(repr([torch.__version__, flags, sources]).encode()).hexdigest()
    target = CACHE / f"standin-{digest[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            partial = target.with_suffix(".partial")  # An interrupted build must not pass for a finished one.
            subprocess.run([*compiler(), SOURCES / "kernels.cpp", *flags, "-o", partial], check=True)
            partial.replace(target)
    return target
