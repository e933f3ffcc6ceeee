import sys

import pytest
from monai.utils import set_determinism


@pytest.fixture(autouse=True)
def bundle_folder(tmp_path, monkeypatch):
    """Each test is in a bundle's folder of its own, and leaves neither its seed nor its `scripts` to the next."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    set_determinism(None)
    for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
        del sys.modules[name]
