"""The stand-in's build cache, with a slow script in place of the compiler."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.standin import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is built only on Linux.")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    script = 'echo run >> runs; for target; do :; done; echo start > "$target"; sleep 0.2; cat kernels.cpp >> "$target"'
    (tmp_path / "compiler").write_text(script)
    (tmp_path / "kernels.cpp").write_text("one")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "sh compiler")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "CACHE", tmp_path / "cache")
    return tmp_path


def test_two_workers_share_one_whole_build_until_a_source_changes(folder):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: build.library().read_text(), range(2))) == ["start\none"] * 2
    assert (folder / "runs").read_text() == "run\n"
    (folder / "kernels.cpp").write_text("two")
    assert build.library().read_text() == "start\ntwo"


def test_a_failed_build_is_not_kept(folder):
    (folder / "kernels.cpp").unlink()
    with pytest.raises(subprocess.CalledProcessError):
        build.library()
    assert not list(folder.glob("cache/*.so"))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler (CXX) is missing" in build.obstacle()
