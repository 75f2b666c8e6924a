import contextlib
import os

import pytest
from hypothesis import settings

from loopl_actors import Agent
from loopl_actors.protocol.paths import cache_dir
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Hang, Inbox, obey, python
from tests.support import postgres
from tests.support.mock_api import MockAPI

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pull(name):
    from model_worker.weights import resolve

    return resolve(name, lambda progress: None)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests use the developer's models, but save their prefixes elsewhere."""
    models, cache = cache_dir() / "models", tmp_path_factory.mktemp("cache")
    models.mkdir(parents=True, exist_ok=True)
    (cache / "models").symlink_to(models)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPL_CACHE", str(cache))
        yield


@pytest.fixture(scope="session")
def tiny_gguf():
    return pull("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smol_gguf():
    return pull("HuggingFaceTB/SmolLM2-1.7B-Instruct")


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
            process = stack.enter_context(
                python("tests.support.hosts", name, *arguments, **options)
            )
            stack.callback(process.kill)
            return process

        yield host


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """No key, address or proxy of the developer's takes part in a test."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for vendor in ("OPENAI", "ANTHROPIC", "OLLAMA"):
        for setting in ("API_KEY", "BASE_URL", "HOST"):
            monkeypatch.delenv(f"{vendor}_{setting}", raising=False)


@pytest.fixture
def api():
    with contextlib.closing(MockAPI()) as api:
        yield api


@pytest.fixture(scope="session")
def postgres_server():
    if not (postgres.binaries() or os.environ.get("LOOPL_REQUIRE_POSTGRES")):
        pytest.skip(postgres.MISSING)
    with postgres.Server() as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """An empty database. A test may stop `postgres_server`, which is then started again."""
    yield (url := postgres_server.new_database())
    postgres_server.start()
    postgres_server.drop_database(url)
