"""The `nanguard` command."""

from monai_nanguard.cli.app import main

__all__ = ["main"]
