"""Adds tracing to a bundle's preprocessing, and leaves the bundle's own Compose as it was."""

from __future__ import annotations

from typing import Any

from monai.data import Dataset, PersistentDataset
from monai.transforms import Compose

from monai_nanguard.bundle.section import Section
from monai_nanguard.transforms.trace_steps import is_stock_container
from monai_nanguard.transforms.tracing import TracedCompose


class Pipelines:
    """Prepares each pipeline of one run.

    Attributes:
        prepared: How many it has seen.
        has_file_to_fill: Whether one of them loads a file that the option `fill` concerns.
    """

    def __init__(self, section: Section) -> None:
        self._section = section
        self.prepared, self.has_file_to_fill = 0, False

    def for_dataset(self, kind: type, transform: Any) -> Any:
        """The `transform` for a dataset of this class."""
        self._look_for_loaders(transform)
        if not isinstance(transform, Compose):
            if not (self._section.trace and issubclass(kind, Dataset)):
                return transform  # A new Compose would reseed it. MONAI's Dataset makes one anyway.
            transform = Compose(transform)
        # Other datasets may pass a subclass more than the sample, as ImageDataset passes the metadata.
        can_trace = issubclass(kind, Dataset) or is_stock_container(transform)
        return self.prepare(transform, can_trace, in_cache=not issubclass(kind, PersistentDataset))

    def prepare(self, compose: Compose, can_trace: bool = True, in_cache: bool = False) -> Compose:
        """Without `in_cache`, a cache gets nothing from the trace, so that it serves an unguarded run too."""
        self.prepared += 1
        self._look_for_loaders(compose)
        is_traced = isinstance(compose, TracedCompose)  # By the bundle, whose choice of action stands.
        wanted = self._section.trace and can_trace and not is_traced
        return TracedCompose(compose, None, "flag", in_cache) if wanted else compose

    def _look_for_loaders(self, transform: Any) -> None:
        if self._section.fill:
            self.has_file_to_fill |= self._section.fill.adopt(transform)
