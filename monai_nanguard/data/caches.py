"""Lets MONAI's caches pass over an unreadable file. The loader then meets that file, and decides what becomes of it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from monai_nanguard import hooks
from monai_nanguard.data import unreadable
from monai_nanguard.data.reporting import FileReporter
from monai_nanguard.data.substitutes import Majority, others
from monai_nanguard.incidents.records import TRAINING
from monai_nanguard.logs import logger
from monai_nanguard.patching import Undo, patched


def leave_unreadable_files_uncached(undo: list[Undo], reporter: Callable[[], FileReporter], only_names: bool) -> None:
    """Until `undo` is run, this holds for each `CacheDataset` that this thread fills.

    Args:
        reporter: Returns what records the file, if its error does end the program.
        only_names: Let the error through, with the file's name.
    """

    def fill(call: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        load = _TolerantLoad(dataset, reporter, only_names)
        if hasattr(dataset, "_replace_cache_thread") and not only_names:
            dataset._replace_cache_thread = partial(_replace, dataset)
        with patched(dataset, "_load_cache_item", load):
            return call(dataset, *args, **kwargs)

    hooks.intercept_when_imported(undo, "monai.data.dataset", "CacheDataset", "_fill_cache", fill)


class _TolerantLoad:
    """Gives `None` for an unreadable file, which MONAI takes for an entry that it has yet to load."""

    def __init__(self, dataset: Any, reporter: Callable[[], FileReporter], only_names: bool) -> None:
        self._dataset, self._load = dataset, dataset._load_cache_item
        self._reporter, self._only_names = reporter, only_names
        self._unreadable = Majority()
        self._error: BaseException | None = None

    def __call__(self, index: int) -> Any:
        if self._error:  # The pool's other threads go on for a moment.
            raise self._error
        try:
            return self._load(index)
        except Exception as error:
            if unreadable.is_fault_of_machine(error):
                raise
            self._unreadable.add(index, is_damaged=True)
            if self._only_names or not self._can_load_another(index):
                damage = unreadable.describe(error, self._dataset, index)
                if self._only_names:
                    self._reporter().add(damage, TRAINING, "none")
                self._error = unreadable.add_name(error, damage)
                raise
            return None

    def _can_load_another(self, index: int) -> bool:
        total, is_readable = len(self._dataset.data), False
        for other in others(index, range(total)):
            try:
                is_readable = self._load(other) is not None
            except Exception:
                is_readable = False
            self._unreadable.add(other, not is_readable, is_drawn=True)
            if is_readable or self._unreadable.is_damaged(total):
                break
        return not self._unreadable.is_damaged(total)


def _replace(dataset: Any, place: int) -> None:
    """A `SmartCacheDataset` would wait for ever for the thread that such an error ends."""
    try:
        type(dataset)._replace_cache_thread(dataset, place)
    except Exception as error:
        damage = unreadable.describe(error, dataset.data, dataset._replace_data_idx[place])
        dataset._replacements[place] = None  # MONAI then loads the case of that place.
        logger.warning(f"{damage.reason}. It is left out of the cache.")
