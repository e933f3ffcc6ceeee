"""The `nanguard` section of a bundle's config."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from monai.bundle import ConfigParser, ReferenceResolver

from monai_nanguard.data.filling import Filling
from monai_nanguard.errors import ArgumentError
from monai_nanguard.handlers.nan_guard import NanGuard
from monai_nanguard.scan.bundles import TRAINER_IDS, first_id

SECTION = "nanguard"
_EVALUATOR_IDS = ("evaluator", "validate#evaluator")
_OWN_OPTIONS = ("trainer", "trace", "fill")
_GUARD_OPTIONS = tuple(inspect.signature(NanGuard).parameters)
# MONAI's command line reads values as Python, and leaves JSON's words as text.
_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Section:
    """The workflow's own options.

    Attributes:
        trainer: The trainer's id, or the evaluator's in a config that has no trainer.
        trace: Whether to trace the preprocessing.
        fill: What fills the files as they are loaded, if anything does.
        gives_substitutes: Whether a damaged sample is more than named.
    """

    trainer: str
    trace: bool
    fill: Filling | None
    gives_substitutes: bool


def is_within(name: str) -> bool:
    """Whether an id is the section's, or that of something in it."""
    return ReferenceResolver.split_id(name)[0] == SECTION


def override(parser: ConfigParser, name: str, value: Any) -> None:
    """Set an id within the section, which the bundle need not have. A whole section is merged with the bundle's."""
    place, (*path, last) = parser.get(), ReferenceResolver.split_id(name)
    for key in path:
        if not isinstance(place.get(key), dict):
            place[key] = {}
        place = place[key]
    value = _from_words(value)
    mergeable = not path and isinstance(value, dict) and isinstance(place.get(last), dict)
    place[last] = {**place[last], **value} if mergeable else value


def _from_words(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _from_words(item) for key, item in value.items()}
    return _WORDS.get(value, value) if isinstance(value, str) else value


def read_section(parser: ConfigParser) -> Section:
    """Check all that can be checked without building anything: a typo must not wait for an hour of caching."""
    section = _raw(parser)
    _check_names(SECTION, section, (*_OWN_OPTIONS, *_GUARD_OPTIONS))
    plain = {key: value for key, value in section.items() if key in _GUARD_OPTIONS and _is_plain(value)}
    options = NanGuard(**{"output_dir": ".", **plain})._state.options
    own = {key: parser.get_parsed_content(f"{SECTION}#{key}") for key in ("trace", "fill") if key in section}
    trace, fill = own.get("trace", True), own.get("fill", False)
    if not isinstance(trace, bool):
        raise ArgumentError(f"{SECTION}#trace must be true or false, got {trace!r}.")
    filling = None if fill is False else Filling(fill, f"{SECTION}#fill", is_for_all=False)
    return Section(_trainer_id(parser, section.get("trainer")), trace, filling, options.gives_substitutes)


def make_guard(parser: ConfigParser) -> NanGuard:
    """The guard that the section asks for. Its options may refer to the bundle's objects, which this builds."""
    options = {key: parser.get_parsed_content(f"{SECTION}#{key}") for key in guard_options(parser)}
    options["output_dir"] = output_dir_of(parser)
    if options.get("policy") == "stop":  # A config cannot ask whether its run was stopped, and would go on to export.
        options.setdefault("raise_on_stop", True)
    guard = NanGuard(**options)
    guard._state.fill_option = f"--{SECTION}#fill true"
    return guard


def output_dir_of(parser: ConfigParser) -> Any:
    """The section's `output_dir`, or else the bundle's."""
    if "output_dir" in _raw(parser):
        return parser.get_parsed_content(f"{SECTION}#output_dir")
    own, root = (parser.get_parsed_content(key) if key in parser else None for key in ("output_dir", "bundle_root"))
    return own or f"{root or '.'}/eval"  # Where MONAI's experiment tracking writes too.


def guard_options(parser: ConfigParser) -> list[str]:
    """The names of the section's options that are arguments of `NanGuard`."""
    return [key for key in _raw(parser) if key in _GUARD_OPTIONS]


def _raw(parser: ConfigParser) -> dict[str, Any]:
    section = parser.get(SECTION)
    if section is not None and not isinstance(section, dict):
        raise ArgumentError(
            f'The config\'s {SECTION!r} must be a dictionary of options, such as {{"fill": true}}, got {section!r}.'
        )
    return section or {}


def _check_names(where: str, given: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
            raise ArgumentError(f"{where} has no option {name!r}. {hint}")


def _is_plain(value: Any) -> bool:
    return not isinstance(value, dict | list | tuple) and not (isinstance(value, str) and value.startswith(("@", "$")))


def _trainer_id(parser: ConfigParser, named: Any) -> str:
    tried = (*TRAINER_IDS, *_EVALUATOR_IDS) if named is None else (str(named).removeprefix("@"),)
    if found := first_id(parser, tried):
        return ReferenceResolver.normalize_id(found)
    ids = f"{' and '.join(map(repr, TRAINER_IDS))}, then {' and '.join(map(repr, _EVALUATOR_IDS))}"
    raise ArgumentError(
        f"Found no trainer or evaluator in the config. Tried {ids if named is None else repr(tried[0])}. Name its id "
        f"with the option 'trainer' of the {SECTION!r} section: --{SECTION}#trainer ID"
    )
