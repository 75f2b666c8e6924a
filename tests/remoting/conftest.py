import contextlib

import pytest

from loopl_actors import Agent
from tests.soak.kit import python


@pytest.fixture(params=["sqlite", "postgres"])
def shared(request):
    """The location of a store of each kind."""
    return request.getfixturevalue("store" if request.param == "sqlite" else "postgres_url")


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda store: stack.enter_context(Agent.connect(store))


@pytest.fixture
def notes(tmp_path):
    """The file to which a daemon's tools write."""
    (path := tmp_path / "notes").touch()
    return path


@pytest.fixture
def program():
    """Starts a function of programs.py as a process, and kills it after the test."""
    with contextlib.ExitStack() as stack:

        def program(name, *arguments):
            process = stack.enter_context(python("tests.remoting.programs", name, *arguments))
            stack.callback(process.kill)
            return process

        yield program


@pytest.fixture
def daemon(program, notes):
    def daemon(store):
        process = program("daemon", store, notes)
        assert process.stdout.readline() == "ready\n"
        return process

    return daemon
