from pathlib import Path

import pytest

from tests.cli.harness import Server


@pytest.fixture
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def tool_flags(tmp_path, monkeypatch):
    """The flags for the tools of sample_tools.py, which work in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return "--tools", Path(__file__).with_name("sample_tools.py")
