import contextlib

import pytest

from tests.reach.mock_api import MockAPI


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """No key, address or proxy of the developer's takes part in a test."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for vendor in ("OPENAI", "ANTHROPIC"):
        for setting in ("API_KEY", "BASE_URL"):
            monkeypatch.delenv(f"{vendor}_{setting}", raising=False)


@pytest.fixture
def api():
    with contextlib.closing(MockAPI()) as api:
        yield api
