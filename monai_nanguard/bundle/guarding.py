"""What becomes of a bundle's pipelines and engines as they are built."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from typing import Any

import torch.distributed as dist
from ignite.engine import Engine
from monai.bundle import ConfigParser, ReferenceResolver
from monai.transforms import Compose

from monai_nanguard.bundle.pipelines import Pipelines
from monai_nanguard.bundle.section import SECTION, guard_options, make_guard, output_dir_of, read_section
from monai_nanguard.data.caches import leave_unreadable_files_uncached
from monai_nanguard.errors import ArgumentError, TrainingStopped
from monai_nanguard.handlers import engine_internals as internals
from monai_nanguard.handlers import roles
from monai_nanguard.handlers.nan_guard import NanGuard
from monai_nanguard.incidents.files import OutputFolder
from monai_nanguard.incidents.job import PROGRAM
from monai_nanguard.incidents.recorder import Recorder
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo, patched, run_all, undoing
from monai_nanguard.ranks.ddp import wrappers_of
from monai_nanguard.ranks.votes import own_rank, world_size
from monai_nanguard.scan.bundles import PREPROCESSING_IDS, first_id, follow, training_dataset_id

_VALIDATION_IDS = ("validate#preprocessing", "val_transforms", "val_preprocessing")


class Guarding:
    """Guards one build of a config. The handler lists are left alone, since multi-GPU configs slice them.

    Attributes:
        guard: The one guard of all engines that have none of their own. It is made when the first of them starts.
    """

    def __init__(self, parser: ConfigParser) -> None:
        self.guard: NanGuard | None = None
        self._parser = parser
        parser.ref_resolver = ReferenceResolver()
        parser.parse()
        self._section = read_section(parser)
        self._pipelines = Pipelines(self._section)
        self._engines: list[Engine] = []
        self._trainer: Engine | None = None
        self._has_started = False
        if self._section.fill:  # For as long as the bundle's datasets can be reached through its workflow.
            undo: list[Undo] = []
            self._section.fill.install(undo)
            weakref.finalize(self, run_all, undo)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Inside, an unreadable file does not end the caching."""
        with undoing() as undo:
            only_names = not self._section.gives_substitutes
            leave_unreadable_files_uncached(undo, lambda: self._own_guard()._state.loaders.reporter, only_names)
            yield

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Record the bundle's start and end. It may be killed or fail while it caches, before any engine runs."""
        folder = output_dir_of(self._parser)
        recorder = Recorder(None if folder is None else OutputFolder(folder), own_rank())
        recorder.start("", PROGRAM)
        try:
            yield
        except BaseException as error:
            recorder.note_death(error)
            raise
        finally:
            recorder.end()

    def _own_guard(self) -> NanGuard:
        self.guard = self.guard or make_guard(self._parser)
        return self.guard

    def dataset_transform(self, kind: type, arguments: dict[str, Any]) -> Any:
        """The `transform` for a dataset of this class, which the config is about to build with these arguments."""
        return self._pipelines.for_dataset(kind, arguments["transform"])

    def built(self, name: str, value: Any) -> Any:
        """What stands for the id `name`, whose component or expression gave `value`."""
        if name == self._section.trainer:
            self._trainer = _as_engine(name, value)
        if isinstance(value, Engine) and not any(value is engine for engine in self._engines):
            self._engines.append(value)
            self._guard_when_it_runs(value)
        if isinstance(value, Compose) and name in self._hidden_pipelines:
            return self._pipelines.prepare(value)
        return value

    @cached_property
    def _hidden_pipelines(self) -> set[str]:
        """The usual ids of the preprocessing, if the dataset comes from an expression and shows no `transform`."""
        parser = self._parser
        if follow(parser, training_dataset_id(parser), "transform"):
            return set()
        found = (first_id(parser, ids) for ids in (PREPROCESSING_IDS, _VALIDATION_IDS))
        return {ReferenceResolver.normalize_id(name) for name in found if name}

    def _guard_when_it_runs(self, engine: Engine) -> None:
        """Not sooner: until then the bundle may add a guard of its own, and an engine takes only one."""
        run, waiting = engine.run, ExitStack()

        @wraps(run)  # ignite reads a handler's signature, and `evaluator.run` may be one.
        def first_run(*args: Any, **kwargs: Any) -> Any:
            waiting.close()
            self._attach(engine)
            return run(*args, **kwargs)

        waiting.enter_context(patched(engine, "run", first_run))

    def _attach(self, engine: Engine) -> None:
        if not self._has_started:
            self._has_started = True
            self._check_pipelines()
        if internals.interceptor_of(engine) is None:
            self._own_guard().attach(engine)
        elif engine is self._trainer:
            unused = guard_options(self._parser)
            (logger.warning if unused else logger.info)(
                "The trainer keeps the guard that the bundle gave it."
                + f" These options of the {SECTION!r} section do not apply to it: {', '.join(unused)}." * bool(unused)
            )

    def _check_pipelines(self) -> None:
        if self._section.fill and not self._pipelines.has_file_to_fill:
            raise ArgumentError(
                f"{SECTION}#fill found no place for FillNonFinited: no dataset's transform has a LoadImaged that loads "
                f"{self._section.fill.keys or 'an image'!r}. Name a loaded key with --{SECTION}#fill#keys KEY, "
                "or add the transform to the config yourself."
            )
        if self._section.trace and not self._pipelines.prepared:
            logger.info("Found no dataset with a transform in the config, so incidents will not name a transform.")

    def conclude(self) -> None:
        """After the bundle's expressions: raise for what no guard has raised for, and must not exit with 0."""
        if not self._has_started:
            logger.warning(f"The bundle never ran its {self._section.trainer!r}, so nothing was guarded.")
        guarded = internals.interceptor_of(self._trainer) if self._trainer else None
        if guarded and guarded.has_trained and guarded.guard.stopped and self._fails_the_job(guarded):
            raise TrainingStopped(f"The bundle's guard stopped the training.\n{guarded.guard.log.incidents[-1]}")
        every = list(filter(None, map(internals.interceptor_of, self._engines)))
        for guarded in () if any(guarded.has_trained for guarded in every) else every:
            if guarded.failure and self._fails_the_job(guarded):
                guarded.wait_for_ranks()
                raise guarded.failure

    def _fails_the_job(self, guarded: Any) -> bool:
        """Only `raise_on_stop: false` in the config's own section lets a failed bundle exit with 0."""
        is_ours = self.guard is not None and guarded.guard.log.incidents is self.guard.incidents
        return not is_ours or guarded.guard.options.raise_on_stop is not False

    def wait_for_all_ranks(self) -> None:
        """torchrun kills all ranks as soon as one fails, and rank 0 may still be writing its last checkpoint."""
        guarded = internals.interceptor_of(self._trainer) if self._trainer else None
        if world_size() > 1 and self._trainer and guarded and guarded.has_trained and guarded.guard.stopped:
            networks = guarded.guard.options.networks or roles.search(self._trainer, lambda: None).networks
            for wrapper in wrappers_of(networks)[:1]:  # Only the ranks of a DDP job are sure to stop together.
                dist.barrier(wrapper.process_group)


def _as_engine(name: str, value: Any) -> Engine:
    if not isinstance(value, Engine):
        raise ArgumentError(
            f"The config's {name!r} is a {type(value).__name__}, and GuardedWorkflow guards ignite and MONAI engines. "
            f"Name the engine with --{SECTION}#trainer ID, or put StepGuard or NanGuardCallback in the bundle's code."
        )
    return value
