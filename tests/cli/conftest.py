import pytest

from tests.cli.command import runner


@pytest.fixture
def nanguard(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    return runner(monkeypatch, capsys)
