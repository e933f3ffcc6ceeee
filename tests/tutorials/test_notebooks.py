"""The notebooks assert their own claims, so to execute one is to test it."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = Path(__file__).parents[2] / "tutorials"
NOTEBOOKS = sorted(TUTORIALS.glob("*.ipynb"))
# What the text of each one tells its reader to look at.
SHOWN = {
    "replay_in_a_debugger": ["SqrtBackward0", "case_15_b", "the step is finite"],
    "detector_raises": ["Cause: blank_input", "computed the network RetinaNet again in float32"],
    "gan_batch_norm": ["BatchNorm is training on batches of one sample", "bad steps had blank inputs"],
    "inf_gradients": ["ConvolutionBackward0", "Scale it first", "routine scaler overflows"],
    "lightning_amp": [
        "Scale it first",
        "From now on, the guard computes",
        "Cause: bad_input",
        "the loss jumped",
        "capped at",
    ],
    "sweep_dies": ["The sweep died at lr=0.08: The histogram is empty", "rolled back"],
}


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_it_runs_and_leaves_no_files(file, tmp_path):
    notebook = nbformat.read(file, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs: they hold your paths."
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": str(tmp_path)}}).execute()

    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert [text for text in SHOWN[file.stem] if text not in printed] == []
    assert not list(tmp_path.iterdir())


def test_the_index_lists_them_all():
    index = (TUTORIALS / "README.md").read_text()
    assert [file.stem for file in NOTEBOOKS if f"({file.name})" in index] == sorted(SHOWN)
