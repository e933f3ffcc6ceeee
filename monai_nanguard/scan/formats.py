"""Tells image files from other files, and which reader each needs."""

from __future__ import annotations

import os

_SUFFIXES = {
    "nibabel": ".nii .nii.gz .nii.bz2 .nii.zst .hdr .hdr.gz .img .img.gz .mgh .mgz .mnc .mnc.gz .par .head",
    "nrrd": ".nrrd .nhdr",
    "dicom": ".dcm .dicom .ima",
    "numpy": ".npy .npz",
    "blosc2": ".b2nd",
    "picture": ".png .jpg .jpeg .bmp .tif .tiff",
    "itk": ".mha .mhd",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_NEVER_DICOM = (".json", ".txt", ".csv", ".tsv", ".xml", ".md", ".py", ".yaml", ".yml", ".pkl", ".pt", ".gz", ".zip")


def split_suffix(path: str) -> tuple[str, str]:
    """A file's name without its image suffix, and that suffix in lower case, or `""` if it has none."""
    # A list from Windows has backslashes between its folders. Elsewhere one may be a part of a name.
    names = os.path.basename(path.replace("\\", "/")), os.path.basename(path)
    for parts in (name.split(".") for name in names):
        for count in (2, 1):
            stem, suffix = ".".join(parts[:-count]), "." + ".".join(parts[-count:]).lower()
            if stem and suffix in _FORMATS:
                return stem, suffix
    return names[0], ""


def format_by_name(path: str) -> str | None:
    """The format that a path's suffix names, in any letter case."""
    return _FORMATS.get(split_suffix(path)[1])


def is_hidden(name: str) -> bool:
    """Whether a name is one that systems and tools leave behind, such as macOS's `._` copies."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")


def is_dicom(path: str) -> bool:
    """Whether a file is DICOM by its suffix or, since scanners often write none, by its first bytes."""
    if known := format_by_name(path):
        return known == "dicom"
    if path.lower().endswith(_NEVER_DICOM) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def holds_dicom(path: str) -> bool:
    """Whether a path is a DICOM file, or a folder with one directly in it."""
    try:
        if not os.path.isdir(path):
            return is_dicom(path)
        with os.scandir(path) as entries:
            return any(is_dicom(entry.path) for entry in entries if not is_hidden(entry.name))
    except OSError:
        return False
