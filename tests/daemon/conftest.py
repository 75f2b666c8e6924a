import contextlib

import pytest

from loopl_actors import Agent
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Hang, Inbox, obey, python


@pytest.fixture
def store(tmp_path):
    return tmp_path / "agent.db"


@pytest.fixture
def inbox():
    return Inbox()


@pytest.fixture
def hang():
    with Hang() as hang:
        yield hang


@pytest.fixture
def stuck(hang):
    def stuck() -> str:
        """Block until released."""
        hang()
        return "released"

    return stuck


@pytest.fixture
def start():
    """Starts agents, by default on a model that obeys, and shuts them down after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda model=None, **parts: stack.enter_context(
            Agent(model or ScriptedModel(obey), **parts)
        )


@pytest.fixture
def host():
    """Starts a function of hosts.py as a process, and kills it after the test."""
    with contextlib.ExitStack() as stack:

        def host(name, *arguments, **options):
            process = stack.enter_context(python("tests.daemon.hosts", name, *arguments, **options))
            stack.callback(process.kill)
            return process

        yield host
