"""The optional SDKs are optional."""

import configparser
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from loopl_actors.extras import REQUIREMENTS, MissingExtraError
from loopl_actors.models.remote.anthropic import AnthropicModel
from loopl_actors.models.remote.ollama import OllamaModel
from loopl_actors.models.remote.openai import OpenAIModel
from loopl_actors.storage import open_store
from loopl_actors.tools.mcp.tools import MCPTools
from loopl_actors.tracing import trace

USES = {
    "anthropic": lambda: AnthropicModel("m"),
    "mcp": lambda: MCPTools({"mcpServers": {"s": {"command": "true"}}}),
    "ollama": lambda: OllamaModel("m"),
    "openai": lambda: OpenAIModel("m"),
    "opentelemetry.trace": lambda: trace(None),
    "psycopg": lambda: open_store("postgresql://127.0.0.1:1/none"),
}


@pytest.mark.parametrize("module", REQUIREMENTS)
def test_a_missing_sdk_gives_the_command_that_installs_it(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError) as raised:
        USES[module]()
    command = shlex.split(str(raised.value).partition("install it with: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", REQUIREMENTS[module]]
    (setup := configparser.ConfigParser()).read(Path(__file__).parents[1] / "setup.cfg")
    assert command[-1] in " ".join(setup["options.extras_require"].values()).split()


def test_no_sdk_is_imported_before_it_is_used():
    program = (
        "import sys, loopl_actors.api, loopl_actors.tracing, loopl_actors.tools.mcp.tools\n"
        "import loopl_actors.models.remote.openai, loopl_actors.models.remote.anthropic\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {*REQUIREMENTS, "httpx", "httpx2", "pydantic"}.intersection(loaded)
