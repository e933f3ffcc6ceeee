"""Label values that are not declared, not whole, 255 in place of 1, or found in no other case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from statistics import median

from monai_nanguard.incidents.records import some
from monai_nanguard.scan.cases import Case, Task
from monai_nanguard.scan.result import Finding
from monai_nanguard.scan.summaries import Summary, VolumeGroup

_UNDECLARED = "Map these values to declared classes, with MapLabelValued for example: one-hot encoding raises on them."
_FRACTIONS = 'Export or resample the label with mode="nearest": a cast turns fractions into wrong classes.'
_255 = "Map 255 to 1, with AsDiscreted(threshold=1): one-hot encoding raises on it, and cross-entropy falls for ever."
_UNIQUE = "Check that this case numbers its classes as the others do."
_FEWEST_LABELS = 4
_MOST_SPELLED = 8
_MOST_SHARED = 128  # A target with more values is a picture, as in image translation.


def check_dataset(cases: Sequence[Case], groups: Sequence[VolumeGroup]) -> Iterator[Finding]:
    """At most one finding for each label, from the first rule that applies."""
    for group in groups:
        labels = [summary for summary in group.summaries if summary.values]
        peers = _Peers([_classes(label) for label in labels if _is_whole(label)], len(labels))
        for label in labels:
            if finding := _check(label, cases[label.case].task, peers):
                yield finding


def _classes(label: Summary) -> frozenset[int]:
    """The classes other than the background. nnU-Net's preprocessing marks what lies outside the body with -1."""
    classes = frozenset((label.values and label.values.classes) or ())
    return classes - ({0, -1} if label.member.layout else {0})


def _is_whole(label: Summary) -> bool:
    return bool(label.values and label.values.classes is not None and label.values.fraction is None)


class _Peers:
    """What the labels of one kind have in common. It is made from the classes of those that are whole."""

    def __init__(self, classes: Sequence[frozenset[int]], total: int) -> None:
        filled = [own for own in classes if own]  # A blank probability map is whole, too.
        self.whole = len(filled)
        self.mostly_whole = bool(filled) and len(filled) >= total - len(classes)
        self.cases_with = Counter(value for own in filled for value in own)
        self.ignores_255 = sum(255 in own and len(own) > 1 for own in filled) > 1
        # Where each nucleus or lesion has a number of its own, the fullest case always has some to itself.
        numbers_instances = len(set(map(len, filled))) > 3 and all(max(own) == len(own) for own in filled)
        odd = sum(any(self.cases_with[value] == 1 for value in own) for own in filled)
        are_classes = len(filled) >= _FEWEST_LABELS and median(map(len, filled)) <= _MOST_SHARED
        self.share_classes = are_classes and odd <= len(filled) / 4 and not numbers_instances


def _check(label: Summary, task: Task | None, peers: _Peers) -> Finding | None:
    assert label.values is not None
    own, declared = _classes(label), task.classes if task else None
    if task and declared and (undeclared := own - declared):
        message = f"It holds {_spell(undeclared)}, but {task.file} declares only {_spell(declared)}."
        return _finding(
            label, "error", message, _255 if own == {255} and max(declared) == 1 else _UNDECLARED, undeclared
        )
    if label.values.fraction is not None:
        if not declared and not peers.mostly_whole:
            return None
        others = f"{task.file} declares whole classes" if task and declared else "most labels hold whole numbers"
        return _finding(
            label, "warning", f"It holds fractions such as {label.values.fraction:.7g}, but {others}.", _FRACTIONS
        )
    if task and declared and label.values.classes is None:
        message = f"It holds thousands of values, as an image does, but {task.file} declares only {_spell(declared)}."
        return _finding(label, "error", message, "Check that the list does not name an image as the label.")
    if declared and label.final_values and (blend := label.final_values.fraction) is not None:
        message = f"The preprocessing turns its whole classes into fractions such as {blend:.7g}."
        return Finding(label.file, "label_values", "warning", message, _FRACTIONS, label.member.key)
    if own == {255} and not declared and not peers.ignores_255:
        return _finding(label, "warning", "It is a mask of 0 and 255, where losses expect 0 and 1.", _255, own)
    unique = {value for value in own if peers.cases_with[value] == 1}
    # A declared class may well be rare. But a case that shares no class at all probably counts them differently.
    if unique and peers.share_classes and (not declared or unique == own):
        usual = [value for value, count in peers.cases_with.items() if count > 1]
        message = f"It holds {_spell(unique)}, which none of the other {peers.whole - 1:,} labels has."
        return _finding(label, "warning", f"{message} They hold {_spell({0, *usual})}.", _UNIQUE, unique)
    return None


def _finding(label: Summary, severity: str, message: str, advice: str, odd: Collection[int] = ()) -> Finding:
    """The finding on the `odd` classes, or on fractions. It is a note if the preprocessing does away with them."""
    finding = Finding(label.file, "label_values", severity, message, advice, label.member.key)
    final = label.final_values
    if final and final.classes is not None and (set(odd).isdisjoint(final.classes) if odd else final.fraction is None):
        return replace(finding, severity="note", message=f"{message} The preprocessing changes them.", advice="")
    return finding


def _spell(values: Collection[int]) -> str:
    return some([str(value) for value in sorted(values)], _MOST_SPELLED)
