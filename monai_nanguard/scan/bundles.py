"""Loads a MONAI bundle's configs, and finds its trainer, data and preprocessing in the layouts that bundles use."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from monai.bundle import ConfigParser
from monai.data import CacheDataset, LMDBDataset, PersistentDataset

from monai_nanguard.errors import ArgumentError, NanGuardError, causes
from monai_nanguard.scan.output import spell_error

TRAINER_IDS = ("train#trainer", "trainer")
LOADER_IDS = ("train#dataloader", "train_dataloader", "train_loader", "dataloader", "data_loader")
DATASET_IDS = ("train#dataset", "train_dataset", "train_ds", "dataset")
_EVALUATOR_IDS = ("validate#evaluator", "evaluator", "validator", "val_evaluator")
_VALIDATION_LOADER_IDS = ("validate#dataloader", "val_dataloader", "val_loader", "valid_dataloader", "valid_loader")
_VALIDATION_DATASET_IDS = ("validate#dataset", "val_dataset", "val_ds", "valid_dataset", "valid_ds")
PREPROCESSING_IDS = ("train#preprocessing", "train_transforms", "train_preprocessing", "preprocessing")


def config_files(names: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The config files, in order. A name may list several with commas, or be a bundle's folder."""
    files = []
    for name in map(os.fsdecode, names):
        for part in [name] if os.path.exists(name) else name.split(","):
            path = Path(part.strip()).expanduser()
            if path.is_dir():
                tried = [path / sub / f"train.{end}" for sub in ("configs", "") for end in ("json", "yaml", "yml")]
                path = next((file for file in tried if file.is_file()), tried[0])
            if not path.is_file():
                raise ArgumentError(f"The bundle's config {path} does not exist. Name its training config.")
            files.append(path)
    return files


def bundle_folder(files: Sequence[Path]) -> Path:
    """The folder that holds `configs/` and `scripts/`."""
    folder = files[0].parent
    return Path(os.path.normpath(folder / os.pardir)) if folder.absolute().name == "configs" else folder


@contextmanager
def scripts_importable(files: Sequence[Path]) -> Iterator[None]:
    """Let configs import the bundle's `scripts`, and modules of the current folder as under `python -m`."""
    added = [str(bundle_folder(files).absolute()), os.getcwd()]
    sys.path[:0] = added
    try:
        yield
    finally:
        for folder in added:
            if folder in sys.path:
                sys.path.remove(folder)


def load_configs(files: Sequence[Path], overrides: Mapping[str, Any]) -> ConfigParser:
    """The merged configs with the overrides. Nothing is built yet.

    Bundles say `"bundle_root": "."` and expect to be run from their folder, so that becomes the folder.
    """
    parser = ConfigParser()
    try:
        parser.read_config([str(file) for file in files])
        if (metadata := files[0].with_name("metadata.json")).is_file():
            parser.read_meta(str(metadata))
    except Exception as error:
        raise ArgumentError(f"Cannot read the config {', '.join(map(str, files))}: {root_cause(error)}") from error
    if parser.get("bundle_root") in (".", "./"):
        parser["bundle_root"] = str(bundle_folder(files))
    for key, value in overrides.items():
        try:
            parser[key] = value
        except (KeyError, IndexError, ValueError, TypeError) as error:
            raise ArgumentError(f"Cannot set {key!r}: the config has no such place.") from error
    return parser


def first_id(parser: ConfigParser, candidates: Sequence[str]) -> str | None:
    """The first of the ids that the config has."""
    return next((name for name in candidates if _has(parser, name)), None)


def _has(parser: ConfigParser, name: str) -> bool:
    try:
        return parser[name] is not None
    except (KeyError, IndexError, ValueError, TypeError):
        return False


def follow(parser: ConfigParser, name: str | None, argument: str) -> str | None:
    """The id of what a component gets as an argument, through any `@` references."""
    name, seen = f"{name}#{argument}" if name else None, set()
    while name and name not in seen and _has(parser, name):
        seen.add(name)
        value = parser[name]
        if not (isinstance(value, str) and value.startswith("@")):
            return name
        name = ConfigParser.resolve_relative_ids(name.replace("#", "::"), value)[1:].replace("::", "#")
    return None


def training_dataset_id(parser: ConfigParser) -> str | None:
    """The dataset that feeds the trainer, or else one with a usual id."""
    loader = follow(parser, first_id(parser, TRAINER_IDS), "train_data_loader") or first_id(parser, LOADER_IDS)
    return follow(parser, loader, "dataset") or first_id(parser, DATASET_IDS)


def validation_dataset_id(parser: ConfigParser) -> str | None:
    """The dataset that feeds the evaluator, or else one with a usual id."""
    evaluator = first_id(parser, _EVALUATOR_IDS)
    loader = follow(parser, evaluator, "val_data_loader") or first_id(parser, _VALIDATION_LOADER_IDS)
    return follow(parser, loader, "dataset") or first_id(parser, _VALIDATION_DATASET_IDS)


def build_dataset(parser: ConfigParser, name: str | None = None) -> Any:
    """Build the training dataset, or the one with this id, and only what it needs. It gets no cache and no download."""
    found = first_id(parser, [name]) if name else training_dataset_id(parser)
    if found is None:
        tried = repr(name) if name else f"the trainer's train_data_loader, {', '.join(DATASET_IDS)}"
        raise ArgumentError(f"Found no training dataset in the config. Tried {tried}. Name its id with --dataset ID.")
    _forbid_downloads(parser.get())
    try:
        with _without_caches():
            return parser.get_parsed_content(found)
    except Exception as error:
        cause = root_cause(error)
        if cause.startswith(("OptionalImportError", "ModuleNotFoundError")):
            fix = "Install what the bundle needs, which its metadata.json lists."
        else:
            fix = "Leave out the multi-GPU config." if "process group" in cause else describe_folders(parser)
        raise NanGuardError(f"Cannot build the bundle's {found!r}: {cause} {fix}") from error


def describe_folders(parser: ConfigParser) -> str:
    """Where the config looks for its data, and how to change that."""
    folder = parser.get("dataset_dir")
    with suppress(Exception):  # The expression may be what failed.
        folder = folder and parser.get_parsed_content("dataset_dir")
    return f"Its dataset_dir is {folder!r}. " * bool(folder) + "Change config values with --set KEY=VALUE."


def root_cause(error: BaseException) -> str:
    """The innermost exception, as a sentence. MONAI wraps it in several that name only the step."""
    return f"{spell_error(causes(error)[-1])}."


def _forbid_downloads(config: Any) -> None:
    if isinstance(config, dict) and "_target_" in config and "download" in config:
        config["download"] = False
    for child in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        _forbid_downloads(child)


@contextmanager
def _without_caches() -> Iterator[None]:
    """Acts on the classes, not the config, since bundles also build subclasses, and datasets in `$` expressions."""

    def forced(kind: type, **values: Any) -> Any:
        original = kind.__init__  # type: ignore[misc]

        def construct(*arguments: Any, **keywords: Any) -> None:
            bound = inspect.signature(original).bind(*arguments, **keywords)
            bound.arguments.update(values)
            original(*bound.args, **bound.kwargs)

        return construct

    def without_database(self: Any, data: Any, transform: Any, *_: Any, **__: Any) -> None:
        PersistentDataset.__init__(self, data, transform, cache_dir=None)

    with (
        patch.object(CacheDataset, "__init__", forced(CacheDataset, cache_rate=0.0, progress=False)),
        patch.object(PersistentDataset, "__init__", forced(PersistentDataset, cache_dir=None)),
        patch.object(LMDBDataset, "__init__", without_database),
    ):
        yield
