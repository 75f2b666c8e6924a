import contextlib
import json
import signal
import sys
from importlib import metadata
from pathlib import Path

import pytest

from loopl_actors import Agent, events
from loopl_actors.testing import ScriptedModel
from tests.cli.harness import HOSTILE, OBEYED, Terminal, call, exported, loopl, start
from tests.support.mock_api import Anthropic, MockAPI, Ollama, OpenAI, Responses
from tests.support.mock_hub import MockHub


def test_the_real_model_answers_with_both_tools(smol_gguf, tmp_path):
    # The clock and the seed are fixed, so that the model gives the same answer at any hour.
    fixed = tmp_path / "fixed.py"
    fixed.write_text(
        "from dataclasses import replace\n"
        "from loopl_actors import calculator, current_time\n"
        "stopped = lambda timezone: 'Tuesday 2027-01-05 04:02 ' + current_time(timezone)[-3:]\n"
        "TOOLS = [calculator, replace(current_time, handler=stopped)]\n"
    )
    question = "What time is it in Tokyo, and what is 3 * 17?"
    flags = "--tools", str(fixed), "--seed", "0"
    done = loopl("run", *flags, "--", question, env={"LOOPL_MODEL": str(smol_gguf)})
    assert done.returncode == 0, done.stderr
    assert "← calculator: 51" in done.stderr
    assert "← current_time: Tuesday 2027-01-05 04:02 JST" in done.stderr
    assert "51" in done.stdout
    assert ":02" in done.stdout


def test_a_pipe_gets_the_answer_alone(server, tool_flags):
    server.replies = [
        ["Let me look.", call("echo", text="hi")],
        ["A false start", server.DROP],
        ["It says ", "hi."],
    ]
    done = loopl("run", "Go", *server.flags, *tool_flags)
    assert (done.returncode, done.stdout) == (0, "It says hi.\n")
    # The tool does not wait for its call to be shown, so what it prints may come first.
    shown = [line for line in done.stderr.splitlines() if not line.startswith("printed by")]
    assert shown[:2] == ["Let me look.", '→ echo(text="hi")']
    for aside in ("by a tool", "by a child", "← echo: hi", "A false start", "again in 4 s"):
        assert aside in done.stderr
    assert server.offered() == ["echo", "linger", "send", "clerk"]
    assert Path("hooked").exists()


def test_a_terminal_gets_the_answer_as_it_is_written(server):
    server.replies = [[call("calculator", expression="3*17")], ["It is", server.gate, " 51."]]
    with Terminal("run", "Go", *server.flags) as terminal:
        terminal.expect("It is")
        server.gate.set()
        assert terminal.status() == 0
    assert terminal.text == '→ calculator(expression="3*17")\n← calculator: 51\nIt is 51.'
    assert not terminal.screen.cursor.hidden


def test_settings_reach_the_model_and_json_is_exact(server):
    server.replies = [[HOSTILE]]
    settings = ("--system", "Be brief.", "--temperature", 0.5, "--max-tokens", 9, "--verbose")
    keys = {"LOOPL_API_KEY": "ours", "OPENAI_API_KEY": "theirs"}
    done = loopl("run", "-", "--json", *settings, *server.flags, stdin="\ufeffa\r\nb\r\n", env=keys)
    (request,) = server.requests
    assert [message["content"] for message in request["messages"]] == ["Be brief.", "a\nb"]
    assert (request["temperature"], request["max_tokens"]) == (0.5, 9)
    assert server.keys == ["Bearer ours"]
    assert server.offered() == ["calculator", "current_time"]
    first, *_, last = map(events.decode, done.stdout.splitlines())
    assert isinstance(first, events.Accepted)
    assert last.result.text == HOSTILE
    assert not any(code in done.stdout for code in OBEYED)
    assert "info: event=run_ended" in done.stderr


def test_the_key_also_goes_to_a_server_that_the_environment_names(server):
    server.replies = [["Hello."]]
    env = {"OPENAI_BASE_URL": server.url, "LOOPL_API_KEY": "ours", "OPENAI_API_KEY": "theirs"}
    done = loopl("run", "Hi", "--model", "openai:mock", env=env)
    assert (done.stdout, server.keys) == ("Hello.\n", ["Bearer ours"])


@pytest.mark.parametrize(
    ("prefix", "wire"),
    [("ollama", Ollama), ("openai-responses", Responses), ("openai-chat", OpenAI)],
)
def test_a_prefix_chooses_the_api(api, prefix, wire):
    api.replies.append(wire.say("Hello."))
    env = {"OLLAMA_HOST": api.url, "OPENAI_BASE_URL": f"{api.url}/v1"}
    done = loopl("run", "Hi", "--model", f"{prefix}:qwen3:8b", env=env)
    assert (done.stdout, api.bodies[0]["model"]) == ("Hello.\n", "qwen3:8b")


def test_a_cut_reply_is_no_answer_and_no_prompt_continues(server, tmp_path):
    server.replies = [["One, two", server.CUT], ["three."]]
    kept = ("--store", tmp_path / "a.db", "--conversation", "count", *server.flags)
    done = loopl("run", "Count", *kept)
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr.startswith("One, two\nloopl: The reply reached the output limit")
    done = loopl("run", *kept)
    assert (done.returncode, done.stdout) == (0, "three.\n")
    assert [m["content"] for m in server.requests[1]["messages"][:2]] == ["Count", "One, two"]


@pytest.mark.parametrize(
    ("flags", "why"), [((), "3 times in a row"), (("--max-iterations", 2), "max_iterations=2")]
)
def test_a_run_is_guarded(server, flags, why):
    server.replies = [[call("calculator", expression="1")] for _ in range(9)]
    done = loopl("run", "Go", *server.flags, *flags)
    assert (done.returncode, done.stdout) == (3, "")
    assert why in done.stderr.splitlines()[-1]


def test_no_text_is_obeyed(server, tool_flags):
    server.replies = [[HOSTILE, call("echo", text=HOSTILE)], [call(HOSTILE)], HOSTILE]
    with Terminal("run", "Go", *server.flags, *tool_flags, columns=300) as terminal:
        assert terminal.status() == 1
    assert not any(code in terminal.raw for code in OBEYED)
    shown = [line for line in terminal.text.splitlines() if "[/red] [blink]x :smile:" in line]
    assert [line[0] for line in shown] == ["\\", "→", "←", "→", "✗", "l"]


def test_ctrl_c_stops_the_run_and_keeps_its_text(server, tmp_path):
    server.replies = [["Half", server.gate]]
    with Terminal("run", "Go", *server.flags, "--store", tmp_path / "a.db") as terminal:
        terminal.expect("Half")
        terminal.type("\x03")
        assert terminal.status() == 130
    assert "Traceback" not in terminal.text
    assert exported(tmp_path / "a.db")[-1]["content"] == [{"type": "text", "text": "Half"}]


def test_sigterm_leaves_the_terminal_as_it_was(server, tool_flags):
    server.replies = [[call("linger")]]
    with Terminal("run", "Go", *server.flags, *tool_flags) as terminal:
        terminal.expect("Running linger")
        terminal.process.terminate()
        assert terminal.status() == 143
    assert (terminal.text, terminal.screen.cursor.hidden) == ("→ linger()", False)


def test_a_second_ctrl_c_does_not_wait_for_a_hook(server, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import threading\nfrom loopl_actors.hooks import *\n"
        "@hook(AfterModelCallEvent)\ndef stall(event):\n"
        "    print('stalled', flush=True)\n    threading.Event().wait()\n"
    )
    server.replies = [["Half", server.gate]]
    with Terminal("run", "Go", *server.flags, "--tools", tmp_path / "slow.py") as terminal:
        terminal.expect("Half")
        terminal.type("\x03")
        terminal.expect("stalled")
        terminal.type("\x03")
        assert terminal.status() == -signal.SIGINT


def test_a_closed_pipe_ends_the_run_quietly(server, tmp_path):
    server.replies = [[server.gate, "Nobody reads this."]]
    with start("run", "Go", "--json", *server.flags, "--store", tmp_path / "a.db") as process:
        assert json.loads(process.stdout.readline())["type"] == "Accepted"
        process.stdout.close()
        server.gate.set()
        assert (process.stderr.read(), process.wait()) == ("", 141)
    listed = loopl("history", "--store", tmp_path / "a.db", "--json")
    assert json.loads(listed.stdout)["unfinished_runs"] == 0


def test_a_recorded_run_replays(tmp_path):
    with contextlib.closing(MockAPI()) as api:
        api.replies = [Anthropic.call("calculator", {"expression": "3*17"}), Anthropic.say("51.")]
        model = ("--model", "anthropic:mock", "--base-url", api.url)
        done = loopl("run", "Go", *model, "--record", tmp_path / "sum.yaml")
    assert (done.returncode, done.stdout) == (0, "51.\n")
    assert "3*17" in (tmp_path / "sum.yaml").read_text()
    done = loopl("replay", tmp_path / "sum.yaml")
    assert (done.returncode, done.stdout) == (0, "1 passed\n")


def test_mcp_tools_are_offered_and_can_be_gated(server, tmp_path):
    script = Path(__file__).parents[1] / "tools" / "faulty_mcp_server.py"
    arguments = [str(script), str(tmp_path / "journal")]
    entry = {"command": sys.executable, "args": arguments, "env": {"TOOLS": "echo,data"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"mock": entry}}))
    server.replies = [[call("echo", text="hi")], [call("data")], ["Done."]]
    done = loopl("run", "Go", *server.flags, "--mcp", tmp_path / "mcp.json", "--ask", "d*")
    assert (done.returncode, server.offered()) == (0, ["echo", "data"])
    assert server.results()[0] == "hi"
    assert "denied" in server.results()[1]


FAULTS = [
    ((), 2, "give a prompt"),
    (("--store", "gone.db"), 2, "file that exists"),
    ((" ",), 2, "the prompt is blank"),
    (("Hi", "--model", "gone\x1b[2J.gguf"), 1, "gone"),
    (("Hi", "--model", "notes.txt"), 1, "notes.txt"),
    (("Hi", "--model", "OpenAI:x"), 1, "OPENAI_API_KEY"),
    (("Hi", "--model", "anthropic:x", "--base-url", "nowhere"), 2, "http://HOST"),
    (("Hi", "--base-url", "http://127.0.0.1:1"), 2, "--base-url needs"),
    (("Hi", "--store", "notes.txt"), 1, "not a loopl store"),
    (("Hi", "--conversation", ""), 2, "conversation must be"),
    (("Hi", "--tools", "gone.py"), 2, "gone.py: No such file"),
    (("Hi", "--tools", "raises.py"), 2, "raises.py, line 2: KeyError: 'TOKEN'"),
    (("Hi", "--tools", "notes.txt"), 2, "SyntaxError"),
    (("Hi", "--tools", "bare.py"), 2, "mark functions with @tool"),
    (("Hi", "--ask", "*"), 2, "--ask is for --mcp"),
    (("Hi", "--record", "notes.txt/a.yaml"), 2, "notes.txt"),
    (("Hi", "--mcp", "notes.txt"), 2, "notes.txt"),
]


@pytest.mark.parametrize(("arguments", "status", "cause"), FAULTS)
def test_a_fault_is_one_line(tmp_path, monkeypatch, arguments, status, cause):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("buy more milk")
    Path("raises.py").write_bytes(b"\xef\xbb\xbfsettings = {}\r\nsettings['TOKEN']\r\n")
    Path("bare.py").write_text("def plain(): ...")
    done = loopl("run", *arguments, env={"LOOPL_MODEL": "unused.gguf"})
    assert (done.returncode, done.stdout) == (status, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("loopl: ") and line.isprintable()
    assert cause in line
    assert Path("notes.txt").read_text() == "buy more milk"


def test_a_prompt_past_the_limit_is_refused_and_not_cut(server):
    done = loopl("run", "-", *server.flags, stdin="a" * 1_000_000 + "\nmore")
    assert (done.returncode, server.requests) == (2, [])
    assert "more than 1,000,000 characters" in done.stderr


def test_a_tools_file_can_choose_its_tools_and_import_a_neighbour(server, tmp_path):
    (tmp_path / "shelf.py").write_text("def count() -> int:\n    return 7\n")
    (tmp_path / "json.py").write_text(
        "from loopl_actors import calculator\nfrom shelf import count\nTOOLS = [count]\n"
    )
    server.replies = [[call("count")], ["Seven."]]
    done = loopl("run", "Go", *server.flags, *("--tools", tmp_path / "json.py") * 2)
    assert (done.returncode, server.offered(), server.results()) == (0, ["count"], ["7"])


def test_a_store_in_use_is_refused_by_name(tmp_path):
    with Agent(ScriptedModel([]), store=tmp_path / "a.db"):
        done = loopl("run", "Hi", "--model", "unused.gguf", "--store", tmp_path / "a.db")
    assert done.returncode == 1
    assert "in use by process" in done.stderr


def test_pull_prints_the_path_and_says_when_there_is_no_network(tiny_gguf, tmp_path):
    hub = MockHub()
    hub.repositories["org/tiny"] = {"tiny-Q4_K_M.gguf": tiny_gguf.read_bytes()}
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "LOOPL_CACHE": str(tmp_path)}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
    try:
        done = loopl("pull", "org/tiny", env=env)
    finally:
        hub.close()
    assert Path(done.stdout.removesuffix("\n")).stat().st_size == tiny_gguf.stat().st_size
    assert done.stderr.startswith("Downloading ")
    done = loopl("pull", env=env | {"LOOPL_MODEL": "org/other"})
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "org/other" in line


def test_the_version_is_that_of_the_package():
    done = loopl("--version")
    assert (done.returncode, done.stdout) == (0, f"loopl {metadata.version('loopl-actors')}\n")


def test_help_imports_none_of_the_work():
    done = loopl("run", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--tools" in done.stdout
    assert "typer" in imported
    assert not imported & {"rich", "prompt_toolkit", "pykka", "asyncio", "structlog", "sqlite3"}
