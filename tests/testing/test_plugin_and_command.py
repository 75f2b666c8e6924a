"""`loopl replay` and the pytest plugin, as a user's project meets them."""

import subprocess
import sys

GOOD = "model: [Hello.]\nsteps: [prompt: Hi]\nexpect: [Finished: {text: Hello.}]\n"
BAD = GOOD.replace("[Hello.]", '["Bye.\\e[2J"]')
NEEDS_TOOL = """\
model: [call: {add: {a: 1, b: 2}}, Done.]
steps: [prompt: Add.]
expect: [ToolFinished: {result: 3}, Finished]
"""
TOOLS = """\
import pytest
from loopl_actors import tool

@tool
def add(a: int, b: int) -> int:
    return a + b

@pytest.fixture
def loopl_tools():
    return [add]
"""


def run(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def loopl(folder, *arguments):
    return run(
        folder, "-c", "from loopl_actors.cli import main; exit(main())", "replay", *arguments
    )


def pytest_in(folder, *arguments):
    return run(folder, "-m", "pytest", "-q", *arguments)


def test_replay_shows_a_diff_and_updates(write, tmp_path):
    write(GOOD, "good.yaml")
    write(BAD, "bad.YML")
    write("actors: true", "actors.yaml")
    write(BAD, ".hidden.yaml")
    (tmp_path / "compose.yaml").write_text("name: other")
    done = loopl(tmp_path, ".")
    assert done.returncode == 1 and done.stdout.endswith("1 skipped, 1 failed, 1 passed\n")
    assert "bad.YML:4: the trace differs" in done.stdout and "\x1b" not in done.stdout
    assert loopl(tmp_path, "--update", ".").stdout.endswith("1 skipped, 1 updated, 1 passed\n")
    done = loopl(tmp_path, "--trace", "bad.YML")
    assert done.returncode == 0 and "- State: CallingModel\n" in done.stdout


def test_replay_goes_on_past_files_that_it_cannot_read(write, tmp_path):
    write("modle: []", "typo.yaml")
    write(NEEDS_TOOL, "add.yaml")
    (tmp_path / "mine.py").write_text(TOOLS)
    done = loopl(tmp_path, "typo.yaml", "gone.yaml", "add.yaml", "--tools", "mine.py")
    assert (done.returncode, done.stdout) == (2, "2 invalid, 1 passed\n")
    assert done.stderr.splitlines() == [
        "loopl: typo.yaml:2: unknown key of a scenario: 'modle'; did you mean 'model'?",
        "loopl: gone.yaml: No such file or directory",
    ]
    (tmp_path / "empty").mkdir()
    assert loopl(tmp_path, "empty").returncode == 2


def test_replay_gives_each_scenario_fresh_tools(write, tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS.replace("a + b", "once.pop()") + "once = [3]\n")
    for name in ("a.yaml", "b.yaml"):
        write(NEEDS_TOOL, name)
    assert loopl(tmp_path, ".", "--tools", "mine.py").stdout == "2 passed\n"


def test_pytest_collects_scenarios_with_the_real_tools_of_their_folder(write, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "conftest.py").write_text(TOOLS)
    write(NEEDS_TOOL, "real/add.yaml")
    write(NEEDS_TOOL, "no_tool.yaml")
    write("modle: []", "typo.yml")
    write("actors: true", "actors.yaml")
    output = pytest_in(tmp_path).stdout
    assert "2 failed, 1 passed, 1 skipped" in output
    assert "no_tool.yaml:4: the trace differs" in output and "typo.yml:2: unknown key" in output
    assert "1 failed, 2 passed" in pytest_in(tmp_path, "--loopl-update").stdout
    assert "no tool named" in (tmp_path / "no_tool.yaml").read_text()


def test_pytest_in_another_project_collects_and_imports_nothing_of_ours(tmp_path):
    (tmp_path / "compose.yaml").write_text("services:\n  loopl: 1\nloopl:\n  image: x\n")
    (tmp_path / "template.yml").write_bytes(b"{{ not: [yaml \xff")
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    assert not {'msgspec', 'pykka', 'ruamel.yaml'} & sys.modules.keys()\n"
    )
    done = pytest_in(tmp_path)
    assert done.returncode == 0 and "1 passed in" in done.stdout
