"""`GuardedWorkflow`: MONAI's `ConfigWorkflow` with a guard on every engine."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow
from monai.utils import ensure_tuple

from monai_nanguard.bundle import section
from monai_nanguard.bundle.guarding import Guarding
from monai_nanguard.bundle.resolver import SharedResolver
from monai_nanguard.errors import ArgumentError, NanGuardError, TrainingStopped
from monai_nanguard.handlers.nan_guard import NanGuard
from monai_nanguard.scan.bundles import first_id, scripts_importable

_RUN_IDS = ("run", "training", "evaluating")


class GuardedWorkflow(ConfigWorkflow):
    """Runs an unedited bundle with a `NanGuard` on its trainer and evaluators, and its preprocessing traced.

    It runs training, evaluation and inference configs. Incidents go to the bundle's `output_dir`. A `nanguard` section
    of the config takes the arguments of `NanGuard`, and `fill`, `trace` and `trainer`. The arguments are
    `ConfigWorkflow`'s, but for the default of `run_id`.

    Args:
        run_id: The expressions to run. By default `"run"`, else `"training"` or `"evaluating"`.

    Example:
        .. code-block:: bash

            python -m monai.bundle run_workflow monai_nanguard.GuardedWorkflow --config_file configs/train.json
    """

    def __init__(
        self,
        config_file: str | Sequence[str],
        meta_file: str | Sequence[str] | None = None,
        logging_file: str | bool | None = None,
        init_id: str = "initialize",
        run_id: str | None = None,
        final_id: str = "finalize",
        tracking: str | dict[str, Any] | None = None,
        workflow_type: str | None = "train",
        properties_path: str | os.PathLike[str] | None = None,
        **override: Any,
    ) -> None:
        own = {name: override.pop(name) for name in list(override) if section.is_within(name)}
        super().__init__(  # By name, since the order differs between versions of MONAI.
            config_file=config_file,
            meta_file=meta_file,
            logging_file=logging_file,
            init_id=init_id,
            run_id=run_id or _RUN_IDS[0],
            final_id=final_id,
            tracking=tracking,
            workflow_type=workflow_type,
            properties_path=properties_path,
            **override,
        )
        for name, value in own.items():
            section.override(self.parser, name, value)
        self.run_id = run_id or first_id(self.parser, _RUN_IDS) or self.run_id
        self._files = [Path(file) for file in ensure_tuple(config_file)]
        self._guarding: Guarding | None = None

    @property
    def guard(self) -> NanGuard | None:
        """The workflow's guard, once an engine has started under it."""
        return self._guarding.guard if self._guarding else None

    def initialize(self) -> Any:
        """Check the `nanguard` section, find the trainer, and run the bundle's `initialize`."""
        with scripts_importable(self._files), _unwrapped():
            self._guarding = Guarding(self.parser)
            self.parser.ref_resolver = SharedResolver(self._guarding)
            with self._guarding.loading():
                return super().initialize()

    def run(self) -> Any:
        """Run the bundle.

        Raises:
            TrainingStopped: If a guard stopped the run, a case got no prediction or an evaluation was void, so that a
                command line exits non-zero. By then the engine's last handlers have run on all ranks.
        """
        if self.run_id not in self.parser:
            raise ArgumentError(f"The config has no {self.run_id!r} to run. Name its expressions with --run_id ID.")
        if self._guarding is None:
            raise NanGuardError("Call initialize() before run().")
        try:
            with self._guarding.recorded(), _unwrapped(), self._guarding.loading():
                result = super().run()
            self._guarding.conclude()
        except TrainingStopped:
            self._guarding.wait_for_all_ranks()
            raise
        return result


@contextmanager
def _unwrapped() -> Iterator[None]:
    """MONAI wraps what an expression raises, and a traceback would end in the expression and not in the reason."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, NanGuardError):
            raise error.__cause__ from error.__cause__.__cause__
        raise
