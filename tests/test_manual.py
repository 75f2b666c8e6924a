"""Runs the Python of the README and the docs, parses their commands, and follows their links."""

import ast
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.core import TyperCommand

from loopl_actors.cli import main
from tests.support.mock_api import MockAPI

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
FENCE = re.compile(r"^ *(```+|~~~+) *(\S*).*\n((?s:.*?))^ *\1$", re.M)

DISK_FREE = """
    from loopl_actors import LocalModel, tool
    @tool
    def disk_free(path: str) -> int:
        "Free bytes."
        return 1
"""

# What a fragment takes for granted, by some words in it. Any other block has to stand alone.
GIVEN = {
    "deliver(": """
        from loopl_actors import Agent, LocalModel
        with Agent(LocalModel(), store="agent.db") as earlier:
            earlier("Hello")
        tools, deliver, delivered = [], print, lambda run_id: False
    """,
    "Image.open(": """
        from PIL import Image as pillow
        pillow.new("RGB", (8, 8)).save("parcel.jpg")
    """,
    "Agent.connect(": """
        from loopl_actors import Agent, LocalModel
        daemon = Agent(LocalModel(), store="agent.db")
    """,
    "DATABASE_URL": "import os; os.environ['DATABASE_URL'] = 'agent.db'",
    "logging.basicConfig": "import logging",
    "tracer.start": f"""{textwrap.dedent(DISK_FREE)}
from opentelemetry.trace import get_tracer
tracer = get_tracer("manual")
""",
    "OpenAIModel(name)": "name, key = 'model', 'key'",
    "RecordingAgent(": DISK_FREE,
    "def loopl_tools": """
        import pytest
        from loopl_actors import hook, hooks, tool
        database = pytest.fixture(lambda: {}, name="database")
        redact = hook(hooks.AfterToolCallEvent)(lambda event: None)
        class Orders(dict):
            @tool
            def look_up(self, order: str) -> str:
                "An order."
                return self[order]
    """,
    "def test_deploy": """
        from loopl_actors import hook, hooks, tool
        guard = hook(hooks.BeforeToolCallEvent)(lambda event: None)
        @tool(needs_approval=True)
        def deploy(to: str) -> None:
            "Deploy."
    """,
    "def test_bot": """
        import pathlib, pykka
        from loopl_actors import Prompt
        story = "loopl: 1\\nactors: true\\nmodel: Done.\\nexpect: [Finished: answered]"
        pathlib.Path("bot.yaml").write_text(story)
        class Bot(pykka.ThreadingActor):
            def __init__(self, supervisor):
                super().__init__()
                self.on_receive = lambda text: supervisor.tell(Prompt(text))
    """,
}


class Block(NamedTuple):
    place: str
    language: str
    text: str


def blocks_of(page):
    text = page.read_text()
    for fence in FENCE.finditer(text):
        line = text.count("\n", 0, fence.start()) + 1
        yield Block(f"{page.relative_to(ROOT)}:{line}", fence[2], textwrap.dedent(fence[3]))


BLOCKS = [block for page in PAGES for block in blocks_of(page)]


def every(*languages):
    chosen = [block for block in BLOCKS if block.language in languages]
    return pytest.mark.parametrize("block", chosen, ids=lambda block: block.place)


def test_no_block_escapes_by_its_language():
    known = {"python", "sh", "console", "json", "yaml", "mermaid", "text", ""}
    assert [block.place for block in BLOCKS if block.language not in known] == []


@every("")
def test_a_block_without_a_language_is_not_code(block):
    with pytest.raises(SyntaxError):
        ast.parse(block.text)
    assert not re.search(r"^(\$ )?loopl ", block.text, re.M)


@pytest.fixture
def folder(tmp_path):
    """Holds the files that blocks name."""
    server = [str(ROOT / "tests/tools/faulty_mcp_server.py"), str(tmp_path / "journal")]
    servers = {"tickets": {"command": sys.executable, "args": server}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    [story] = [block.text for block in BLOCKS if block.text.startswith("# A deploy waits")]
    (tmp_path / "deploy.yaml").write_text(story)
    return tmp_path


@pytest.fixture(scope="module")
def environment(tiny_gguf):
    ours = {k: v for k, v in os.environ.items() if not re.search("(?i)_proxy$|_API_KEY$", k)}
    with contextlib.closing(MockAPI()) as api:
        yield ours | {
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/examples"), str(ROOT)]),
            "MOCK_API": api.url,
            "TINY_GGUF": str(tiny_gguf),
            "HF_HUB_OFFLINE": "1",
        }


@every("python")
def test_python_runs(block, folder, environment):
    given = [textwrap.dedent(code) for words, code in GIVEN.items() if words in block.text]
    if "@pytest.fixture" in block.text:
        name, command = "conftest.py", ["-m", "pytest", "deploy.yaml"]
    elif "def test_" in block.text:
        name, command = "test_block.py", ["-m", "pytest", "test_block.py"]
    else:
        name, command = "block.py", ["block.py"]
    (folder / name).write_text("\n".join(["import offline_models", *given, block.text]))
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, env=environment, capture_output=True, timeout=60
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def commands():
    for block in BLOCKS:
        if block.language in ("sh", "console"):
            for line in block.text.replace("\\\n", "").splitlines():
                if block.language == "sh" or line.startswith("$ "):
                    words = shlex.split(line.removeprefix("$ "), comments=True)
                    if "loopl" in words:
                        yield pytest.param(words[words.index("loopl") :], id=line)


@pytest.mark.parametrize("words", list(commands()))
def test_commands_parse(words, monkeypatch):
    end = next((i for i, word in enumerate(words) if word[0] in "<>|&;"), None)
    reached = []
    monkeypatch.setattr(TyperCommand, "invoke", lambda command, _: reached.append(command.name))
    monkeypatch.setattr(sys, "argv", words[:end])
    monkeypatch.setenv("LOOPL_STORE", "agent.db")
    with contextlib.suppress(SystemExit):
        main()
    assert reached == [words[1]]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
