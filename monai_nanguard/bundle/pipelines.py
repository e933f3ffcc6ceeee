"""Adds filling and tracing to a bundle's preprocessing, and leaves the bundle's own Compose as it was."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

from monai.data import Dataset
from monai.transforms import (
    Compose,
    EnsureChannelFirst,
    EnsureChannelFirstd,
    LoadImage,
    LoadImaged,
    OneOf,
    RandomOrder,
    SomeOf,
)

from monai_nanguard.bundle.section import SECTION, Section
from monai_nanguard.logs import logger, printable
from monai_nanguard.transforms.arguments import key_names
from monai_nanguard.transforms.fill_non_finite import FillNonFinite, FillNonFinited
from monai_nanguard.transforms.trace_steps import is_stock_container
from monai_nanguard.transforms.tracing import TracedCompose, trace_transforms
from monai_nanguard.transforms.volumes import role_of


class Pipelines:
    """Prepares each pipeline of one run.

    Attributes:
        prepared: How many it has seen.
        fillers: How many sanitizers it has inserted.
    """

    def __init__(self, section: Section) -> None:
        self._section = section
        self.prepared = self.fillers = 0

    def for_dataset(self, kind: type, arguments: Mapping[str, Any]) -> Any:
        """The `transform` for a dataset of this class and these arguments."""
        transform = arguments["transform"]
        if not self._section.trace and self._section.fill is None:
            return transform
        if not isinstance(transform, Compose):
            if not issubclass(kind, Dataset):
                return transform  # A new Compose would reseed it. MONAI's Dataset makes one anyway.
            transform = Compose(transform)
        self._mention_cache(arguments.get("cache_dir"))
        # Other datasets may pass a subclass more than the sample, as ImageDataset passes the metadata.
        return self.prepare(transform, can_trace=issubclass(kind, Dataset) or is_stock_container(transform))

    def prepare(self, compose: Compose, can_trace: bool = True) -> Compose:
        self.prepared += 1
        if self._section.fill is not None:
            compose = self._filled(compose, self._section.fill)
        is_traced = isinstance(compose, TracedCompose)  # By the bundle, whose choice of action stands.
        wanted = self._section.trace and can_trace and not is_traced
        return trace_transforms(compose, action="flag") if wanted else compose

    def _filled(self, compose: Compose, options: dict[str, Any]) -> Compose:
        if isinstance(compose, TracedCompose):
            return TracedCompose(self._filled(compose.original, options), compose.keys, compose.action)
        steps: list[Any] = []
        waiting = None
        # OneOf and its siblings would take the sanitizer for one more choice.
        is_sequence = not isinstance(compose, OneOf | RandomOrder | SomeOf)
        for step in compose.transforms:
            # Channel-wise filling needs the channels in front.
            if waiting and not isinstance(step, EnsureChannelFirst | EnsureChannelFirstd):
                steps.append(waiting)
                waiting = None
            steps.append(self._filled(step, options) if isinstance(step, Compose) else step)
            if is_sequence and not waiting:
                waiting = self._filler_after(step, options)
        steps += [waiting] if waiting else []
        if list(map(id, steps)) == list(map(id, compose.transforms)):
            return compose  # The inverse of OneOf and its siblings refuses the work of a copy.
        result = copy(compose)  # The constructor would seed the transforms anew.
        result.transforms = tuple(steps)
        return result

    def _filler_after(self, step: Any, options: dict[str, Any]) -> FillNonFinite | FillNonFinited | None:
        filler: FillNonFinite | FillNonFinited | None = None
        if isinstance(step, LoadImaged):
            # A label may use NaN for "ignore", and filling it would turn that into background.
            images = [key for key in step.keys if role_of(key) != "target"]
            wanted = key_names(options["keys"]) if "keys" in options else images
            if keys := [key for key in step.keys if key in wanted]:
                filler = FillNonFinited(**{"allow_missing_keys": step.allow_missing_keys, **options, "keys": keys})
        elif isinstance(step, LoadImage) and step.image_only:
            filler = FillNonFinited(**{**options, "keys": "image"}).fillers["image"]
        self.fillers += filler is not None
        return filler

    @staticmethod
    def _mention_cache(folder: Any) -> None:
        if folder and Path(folder).is_dir() and any(Path(folder).iterdir()):
            logger.info(
                f"The cache in {printable(str(folder))} is not empty. If a run with other settings of {SECTION}#trace "
                f"and {SECTION}#fill made it, or one without GuardedWorkflow, delete it: its samples are used as "
                "they are."
            )
