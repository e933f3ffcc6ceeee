"""Makes room for the demo in a folder that may hold an earlier demo, the user's own files, or both."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from monai_nanguard.errors import ArgumentError
from monai_nanguard.incidents.files import read_runs

_MARKER = ".nanguard_demo"


def claim(folder: Path, files: Sequence[Path], records: Path) -> None:
    """Remove what an earlier demo wrote, and nothing else.

    Args:
        folder: The demo's folder, which is made if need be.
        files: What the demo is about to write in it.
        records: The guard's `output_dir`. Only the incidents in it know the names of the saved batches.

    Raises:
        ArgumentError: If one of `files` exists though no demo has run here.
    """
    marker = folder / _MARKER
    if not marker.is_file():
        if taken := next((file for file in files if file.exists() or file.is_symlink()), None):
            raise ArgumentError(
                f"The demo would overwrite {taken}, which it did not write. Choose another --output-dir."
            )
        folder.mkdir(parents=True, exist_ok=True)
        marker.write_text("`nanguard demo` ran here, and may replace the files that it wrote.\n")
        return
    incidents = [incident for run in read_runs(records) for incident in run.incidents]
    batches = [records / "batches" / Path(name).name for i in incidents if (name := i.evidence.get("batch_file"))]
    for file in (*batches, *files):
        file.unlink(missing_ok=True)
