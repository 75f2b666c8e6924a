"""MCP tools against real server processes."""

import asyncio
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from loopl_actors import Agent, Prompt, Tool, ToolUse, events
from loopl_actors.testing import ScriptedModel, VirtualClock
from loopl_actors.tools.mcp import server as mcp_server
from loopl_actors.tools.mcp.tools import MCPServerError, MCPTools

FAULTY_SERVER = str(Path(__file__).with_name("faulty_mcp_server.py"))
SDK_SERVER = str(Path(__file__).with_name("sdk_mcp_server.py"))


class Journal:
    """What the servers of a test were sent."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def server(self, *modes, **settings):
        return {
            "command": sys.executable,
            "args": [FAULTY_SERVER, str(self.path), *modes],
            **settings,
        }

    def config(self, *modes, **settings):
        return {"mcpServers": {"mock": self.server(*modes, **settings)}}

    def entries(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    def count(self, method):
        return sum(entry.get("method") == method for entry in self.entries())

    def pids(self):
        return {entry["pid"] for entry in self.entries()}

    def survivors(self):
        return [pid for pid in self.pids() if alive(pid)]


def alive(pid):
    """An orphan that nothing reaps stays as a zombie, which is dead enough."""
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except ProcessLookupError:
        return False
    except FileNotFoundError:
        return not Path("/proc").exists()


def until(condition):
    """Other processes can only be polled."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "journal")
    yield journal
    until(lambda: not journal.survivors())


def use(tools, name, /, **arguments):
    with Agent(ScriptedModel([ToolUse(name, arguments), "done"]), tools=tools) as agent:
        (result,) = agent("go").messages[2].tool_results
    return result.status, result.content


def time_out(tools, calls, journal, inbox):
    """The results of calls in a row. Time passes only once the server has the first of them."""
    clock = VirtualClock()
    with Agent(ScriptedModel([*map(ToolUse, calls), "done"]), tools=tools, clock=clock) as agent:
        agent.supervisor.tell(Prompt("go", reply_to=inbox))
        until(lambda: journal.count("tools/call"))
        until(lambda: clock.advance(tools[0].timeout) or inbox.all(events.Terminal))
    return [r.content for message in inbox.result().messages for r in message.tool_results]


def stop_during(tools, name, journal):
    with Agent(ScriptedModel([ToolUse(name)]), tools=tools) as agent:
        for event in agent.stream("go"):
            if isinstance(event, events.ToolStarted):
                until(lambda: journal.count("tools/call"))
                agent.stop()
    assert event.result.reason == "cancelled"
    until(lambda: journal.count("notifications/cancelled"))


def names(*configs, **options):
    with MCPTools(*configs, **options) as tools:
        return [tool.name for tool in tools]


def test_every_page_is_listed_and_every_kind_of_result_becomes_text(journal):
    with MCPTools(journal.config()) as tools:
        assert len(tools) == 9
        assert use(tools, "echo", text="é\n€") == ("success", "é\n€")
        assert use(tools, "fail") == ("error", "disk full")
        assert use(tools, "refuse")[1].endswith("answered with an error: no such thing")
        assert use(tools, "data") == ("success", '{"n":1}')
        assert use(tools, "media")[1].splitlines() == [
            "[audio/wav, 3 bytes: only text can be shown]",
            "[notes: file:///notes.txt]",
            "[file:///a.txt]",
            "inside",
            "[file:///a.bin, binary, 2 bytes: only text can be shown]",
            "[image/png cannot be shown: this is not an image in one of the formats PNG, JPEG, "
            "WEBP, GIF, BMP, TIFF, AVIF; convert it first]",
        ]
        assert len(journal.pids()) == 1
    assert not journal.survivors()
    assert use(tools, "echo", text="") == ("error", "Not run: the MCP servers have been closed.")


def test_a_list_that_never_ends_is_read_once(journal):
    assert names(journal.config("circular")) == ["echo", "die"]


def test_bad_arguments_are_not_sent_but_a_bad_schema_is_the_servers_affair(journal):
    with MCPTools(journal.config(env={"TOOLS": "echo,letters,lisp"})) as tools:
        assert use(tools, "echo")[1].startswith("Bad arguments: 'text' is a required property")
        assert use(tools, "letters", text="1")[1].startswith("Bad arguments: '1' does not match")
        assert journal.count("tools/call") == 0
        assert use(tools, "letters", text="Åse", name="x", self=1) == ("success", "Åse")
        assert use(tools, "lisp", text="abc") == ("success", "abc")


def test_a_server_gets_its_settings_as_text_and_none_of_our_secrets(journal, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    config = journal.config("$(id); 'a b'", "-c", env={"PORT": 80}, cwd=tmp_path)
    with MCPTools(config) as tools:
        seen = json.loads(use(tools, "env")[1])
    assert seen["argv"] == ["$(id); 'a b'", "-c"]
    assert (seen["PORT"], Path(seen["cwd"])) == ("80", tmp_path.resolve())
    assert "OPENAI_API_KEY" not in seen


def test_filters(journal):
    config = journal.config(excludeTools=["die"])
    assert names(config, include=["d*", "mock/e*"], exclude=["env"]) == ["echo", "data"]
    assert names(journal.config(includeTools=["hang"])) == ["hang"]
    for key in ("includeTools", "excludeTools"):
        with pytest.raises(ValueError, match="'ecko' matches no MCP tool"):
            names(journal.config(**{key: ["ecko"]}))
    for option in ("include", "exclude", "needs_approval"):
        with pytest.raises(ValueError, match=r"'ecko' matches no MCP tool.*mock/echo"):
            names(config, **{option: ["ecko"]})
        with pytest.raises(TypeError, match="not a string"):
            MCPTools(config, **{option: "echo"})


def test_clashing_and_odd_names_reach_the_right_tool(journal):
    servers = {
        "a b": journal.server(env={"TOOLS": f"read,x.y,x/y,{'n' * 70}1,{'n' * 70}2"}),
        "c": journal.server(env={"TOOLS": "read,c_read,mine"}),
    }
    with MCPTools({"mcpServers": servers}, taken=["mine"]) as tools:
        assert {tool.name: use(tools, tool.name)[1] for tool in tools} == {
            "a_b_read": "read",
            "a_b_x_y": "x.y",
            "a_b_x_y_2": "x/y",
            "a_b_" + "n" * 60: "n" * 70 + "1",
            "a_b_" + "n" * 58 + "_2": "n" * 70 + "2",
            "c_read_2": "read",
            "c_read": "c_read",
            "c_mine": "mine",
        }


@pytest.mark.parametrize("allow", [True, False])
def test_a_gated_call_is_sent_only_once_allowed(journal, allow):
    with MCPTools(journal.config(), needs_approval=["echo"], exclusive=True) as tools:
        assert [tool.name for tool in tools if tool.needs_approval] == ["echo"]
        assert all(tool.exclusive for tool in tools)
        with Agent(ScriptedModel([ToolUse("echo", {"text": ""}), "done"]), tools=tools) as agent:
            for event in agent.stream("go"):
                if isinstance(event, events.ApprovalNeeded):
                    assert journal.count("tools/call") == 0
                    agent.decide(event.approval_id, allow)
    assert journal.count("tools/call") == allow


@pytest.mark.parametrize("modes", [(), ("parent",)], ids=["alone", "its child holds the pipes"])
def test_a_death_mid_call_is_an_error_and_the_call_is_not_resent(journal, modes):
    with MCPTools(journal.config(*modes), timeout=60) as tools:
        status, why = use(tools, "die")
        assert status == "error"
        assert why.endswith("The call may or may not have run.")
        assert asyncio.run(tools[0](text="back")).content == "back"
    assert journal.count("tools/call") == 2


def test_a_server_that_died_while_idle_costs_no_call(journal):
    with MCPTools(journal.config()) as tools:
        os.kill(journal.pids().pop(), signal.SIGKILL)
        assert use(tools, "echo", text="back") == ("success", "back")


def test_a_server_that_cannot_restart_is_tried_again_for_each_call(journal):
    broken = Path(f"{journal.path}.broken")
    with MCPTools(journal.config()) as tools:
        broken.touch()
        use(tools, "die")
        assert use(tools, "data") == ("error", "Not run: the MCP server mock cannot be reached.")
        broken.unlink()
        assert use(tools, "data")[0] == "success"


def test_a_hung_server_is_replaced(journal, inbox):
    with MCPTools(journal.config(), timeout=0.5) as tools:
        (why,) = time_out(tools, ["hang"], journal, inbox)
        assert why == "No result: it timed out after 0.5 s, and was cancelled."
        assert asyncio.run(tools[0](text="back")).content == "back"
    assert (journal.count("tools/call"), len(journal.pids())) == (2, 2)
    assert not journal.survivors()


def test_a_call_right_after_a_cancelled_one_is_not_sent_to_a_hung_server(journal):
    async def main(server):
        hung = asyncio.create_task(server.call("hang", {}, print))
        await asyncio.to_thread(until, lambda: journal.count("tools/call"))
        hung.cancel()
        async with asyncio.timeout(30):
            return await server.call("echo", {"text": "back"}, print)

    with MCPTools(journal.config()) as tools:
        # On the servers' own loop, the second call starts before the first has heard of its end.
        loop, server, _ = tools[0].handler.__self__
        assert loop.submit(main, server).result().content == "back"
    assert (journal.count("tools/call"), len(journal.pids())) == (2, 2)


def test_stop_cancels_the_request_and_keeps_a_healthy_server(journal, monkeypatch):
    monkeypatch.setattr(mcp_server, "CANCELLED_PROBE_S", 60)
    with MCPTools(journal.config()) as tools:
        stop_during(tools, "ignore", journal)
        assert use(tools, "echo", text="still") == ("success", "still")
    assert len(journal.pids()) == 1


def test_an_exclusive_call_that_timed_out_holds_its_tool_until_the_server_is_done(
    journal, inbox, monkeypatch
):
    monkeypatch.setattr(mcp_server, "CANCELLED_PROBE_S", 60)
    with MCPTools(journal.config(env={"TOOLS": "work"}), timeout=0.3) as (work,):
        tools = [dataclasses.replace(work, exclusive=True)]
        first, second = time_out(tools, ["work", "work"], journal, inbox)
        assert first == "No result: it timed out after 0.3 s, and may still be running."
        assert second == "Not run: an abandoned call of this tool is still running."
        assert use(tools, "work")[0] == "error"  # Another agent waits too.
        Path(f"{journal.path}.finish").touch()
        assert use([dataclasses.replace(tools[0], timeout=30)], "work") == ("success", "work")
    assert journal.count("tools/call") <= 2


def test_an_exclusive_call_that_hangs_its_server_ends_with_that_server(journal):
    with MCPTools(journal.config(env={"TOOLS": "hang,echo"}), exclusive=True) as (hang, echo):
        with Agent(ScriptedModel([ToolUse("hang")]), tools=[hang]) as agent:
            for event in agent.stream("go"):
                if isinstance(event, events.ToolStarted):
                    until(lambda: journal.count("tools/call"))
                    agent.stop()
        until(lambda: not journal.survivors())
        assert use([echo], "echo", text="back") == ("success", "back")


def test_arguments_with_one_plain_reading_are_sent_in_it(journal):
    with MCPTools(journal.config(env={"TOOLS": "page"})) as tools:
        assert use(tools, "page", limit="25", text="25")[1] == '{"limit": 25, "text": "25"}'
        assert use(tools, "page", limit=None)[1] == "{}"


def test_a_tool_that_is_described_badly_spoils_no_other(journal):
    offered = ["either", "anything", "sloppy", "absent", "echo"]
    with MCPTools(journal.config("odd", env={"TOOLS": ",".join(offered)})) as tools:
        assert [tool.name for tool in tools] == offered
        assert {use(tools, name, text="hi") for name in offered} == {("success", "hi")}
        assert use(tools, "either")[1].startswith("Bad arguments")


def said(*texts, **fields):
    return {"content": [{"type": "text", "text": text} for text in texts], **fields}


def test_a_result_loses_nothing_and_says_nothing_twice(journal):
    rooms = {"rooms": ["Åse", 2]}
    odd = [{"type": "video"}, {"type": "text", "text": "a", "annotations": 1}, {"text": None}, "b"]
    unread = "[a part that cannot be read]"
    cases = [
        (said("Found 2 rooms.", structuredContent=rooms), 'Found 2 rooms.\n{"rooms":["Åse",2]}'),
        (said(text := json.dumps(rooms, indent=2), structuredContent=rooms), text),
        (said('Found {"n": 1}', structuredContent={"n": 1}), 'Found {"n": 1}'),
        (said("hi", structuredContent={"result": "hi"}), "hi"),
        (said("1", "b", structuredContent={"result": [1, "b"]}), "1\nb"),
        (said("2", structuredContent={"free": 2}), '2\n{"free":2}'),
        ({"structuredContent": [1]}, "[1]"),
        (said("cut \ud83d, whole \U0001f600, \\ud83d"), "cut \ufffd, whole \U0001f600, \\ud83d"),
        ({"content": odd}, f"{unread}\na\n{unread}\nb"),
    ]
    with MCPTools(journal.config(env={"TOOLS": "reply"}), timeout=30) as tools:
        for result, expected in cases:
            assert use(tools, "reply", result=json.dumps(result)) == ("success", expected)


def test_closing_answers_a_call_under_way(journal):
    results = []
    with MCPTools(journal.config()) as tools:
        caller = threading.Thread(target=lambda: results.append(use(tools, "ignore")))
        caller.start()
        until(lambda: journal.count("tools/call"))
    caller.join()
    assert results[0][1].endswith("The call may or may not have run.")


def test_async_with_and_many_calls_at_once(journal):
    calls = [ToolUse("echo", {"text": str(number)}) for number in range(50)]

    async def main():
        async with (
            MCPTools(journal.config()) as tools,
            Agent(ScriptedModel([calls, "done"]), tools=tools) as agent,
        ):
            return await agent.invoke_async("go")

    results = asyncio.run(main()).messages[2].tool_results
    assert [result.content for result in results] == [str(number) for number in range(50)]
    assert not journal.survivors()


def test_cancelling_the_start_ends_the_server(journal):
    async def main():
        entering = asyncio.create_task(MCPTools(journal.config("mute")).__aenter__())
        await asyncio.to_thread(until, journal.pids)
        entering.cancel()
        await entering

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert not journal.survivors()


def test_a_failed_start_names_its_cause_and_leaves_nothing(journal):
    for server, cause in [
        ({"command": "no-such-program"}, "cannot run 'no-such-program': No such file"),
        (journal.server("broken"), "exited with status 1 after writing: TOKEN is not set"),
        (journal.server(cwd="/no/such/folder"), "/no/such/folder"),
    ]:
        with pytest.raises(MCPServerError, match=f"'bad' is not ready .*{cause}"):
            names({"mcpServers": {"good": journal.server(), "bad": server}})
    with pytest.raises(MCPServerError, match=r"did not answer within 0\.5 s"):
        names(journal.config("mute"), connect_timeout=0.5)
    assert not journal.survivors()
    assert "loopl-mcp" not in [thread.name for thread in threading.enumerate()]


def test_no_server_outlives_a_killed_host_or_writes_to_its_terminal(journal):
    program = (
        "import json, sys; from loopl_actors.tools.mcp.tools import MCPTools\n"
        "with MCPTools(json.loads(sys.argv[1])): print('up', flush=True); input()"
    )
    config = json.dumps(journal.config("stubborn", "parent", "noisy"))
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, config], **pipes) as host:
        assert host.stdout.readline() == b"up\n"
        assert len(journal.survivors()) == 2
        host.kill()
        until(lambda: not journal.survivors())
        assert host.communicate() == (b"", b"")


def test_the_sdks_own_server_over_stdio(journal):
    server = {"command": sys.executable, "args": [SDK_SERVER, str(journal.path)]}
    with MCPTools({"mcpServers": {"sdk": server}}) as tools:
        assert tools[0].description == "Say it again."
        stop_during(tools, "wait", journal)
        assert use(tools, "repeat", text="ab", times=2) == ("success", "abab")
        assert progress_of(tools, "count") == [("one", 0.25), ("2", None)]
        with Agent(ScriptedModel(lambda request: request.tools[-1].name), tools=tools) as agent:
            asyncio.run(next(tool for tool in tools if tool.name == "grow")())
            until(lambda: agent("Which is the last?").text == "grown")


@pytest.mark.parametrize("given", ["all", "some", "altered"])
def test_an_agent_follows_a_list_that_changes(journal, given, monkeypatch):
    monkeypatch.setattr(mcp_server, "RELIST_S", 60)
    config = journal.config(env={"TOOLS": "change,page,echo"})
    change = ToolUse("change", {"names": ["change", "page", "data", "secret", "own"]})
    model, own = ScriptedModel([change, "done"]), Tool("own", "Ours.", {}, print)
    with MCPTools(config, include=["*[aeon]"]) as tools:
        altered = [dataclasses.replace(tool, timeout=50) for tool in tools]
        with Agent(
            model, tools=[own, *{"some": tools[:1], "altered": altered}.get(given, tools)]
        ) as agent:
            agent("go")
    after = {tool.name: tool for tool in model.requests[1].tools}
    expected = {"all": ["page", "data"], "some": [], "altered": ["page"]}[given]
    assert list(after) == ["own", "change", *expected] and after["own"] == own.spec
    assert given == "some" or after["page"].input_schema["required"] == ["text"]
    assert journal.count("tools/list") < 30


def progress_of(tools, name):
    with Agent(ScriptedModel([ToolUse(name), "done"]), tools=tools) as agent:
        reports = (event for event in agent.stream("go") if isinstance(event, events.ToolProgress))
        return [(report.message, report.fraction) for report in reports]


@pytest.fixture
def http(journal):
    """A URL, and a function that starts a server behind it."""
    processes = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def start():
            command = [sys.executable, SDK_SERVER, journal.path, str(listener.fileno())]
            processes.append(subprocess.Popen(command, pass_fds=[listener.fileno()]))

        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", start
    for process in processes:
        process.kill()
        process.wait()


def test_streamable_http(journal, http):
    url, start = http
    start()
    with pytest.raises(MCPServerError, match='HTTP 401; check its "headers"'):
        names({"mcpServers": {"web": {"url": url}}})
    server = {"url": url, "headers": {"Authorization": "Bearer sesame"}}
    with MCPTools({"mcpServers": {"web": server}}) as tools:
        assert len(asyncio.run(tools[0](text="a", times=3_000_000)).content) == 3_000_000
        stop_during(tools, "wait", journal)
        assert use(tools, "die")[1].endswith("The call may or may not have run.")
        start()
        assert use(tools, "repeat", text="ab", times=2) == ("success", "abab")
    assert journal.count("tools/call") == 2
