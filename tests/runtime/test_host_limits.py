"""A host that has no threads to spare, that forks, or that sleeps."""

import subprocess
import sys
import threading
import time

import pykka
import pytest

from loopl_actors import Agent, AgentConfig, Budget, Limits, Prompt, Shutdown, events, tool
from loopl_actors.testing import ScriptedModel
from tests.soak.children import FATAL
from tests.soak.kit import ROOT, obey, until


@pytest.fixture
def allow_threads(monkeypatch):
    def allow(count):
        left = iter(range(count))

        def limited(thread):
            if next(left, None) is None:
                raise RuntimeError("can't start new thread")
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", limited)

    start = threading.Thread.start
    return allow


@pytest.mark.parametrize("spare", [0, 1, 2, 3])
def test_without_more_threads_every_prompt_still_ends_once(
    start, store, inbox, allow_threads, spare
):
    async def later() -> str:
        return "done"

    alone = tool(name="alone", exclusive=True)(lambda: "done")
    agent = start(store=store, tools=[later, alone])
    allow_threads(spare)
    for number in range(30):
        agent.supervisor.tell(Prompt(f"call {('later', 'alone')[number % 2]}", f"c{number}", inbox))
    for _ in range(30):
        said = str(inbox.result())
        assert said == "done" or "no thread could be started" in said
    assert len(agent.runs()) == 30
    allow_threads(100)
    assert [agent(f"call {name}").text for name in ("later", "alone")] == ["done"] * 2
    allow_threads(0)
    agent.supervisor.ask(Shutdown())
    assert len(inbox.all(events.Terminal)) == 30


def test_work_behind_a_thread_that_is_abandoned_is_refused(
    start, inbox, stuck, hang, allow_threads
):
    agent = start(tools=[stuck])
    agent.supervisor.tell(Prompt("call stuck", "first"))
    hang.reached()
    allow_threads(0)
    agent.supervisor.tell(Prompt("call stuck", "second", inbox))
    inbox.take(events.ToolStarted)
    agent.stop("first")
    assert "no thread could be started" in inbox.result().text


def test_a_child_that_cannot_be_restarted_ends_every_run(start, inbox, stuck, hang, allow_threads):
    agent = start(tools=[stuck])
    agent.supervisor.tell(Prompt("call stuck", reply_to=inbox))
    hang.reached()
    allow_threads(0)
    pykka.ActorRegistry.get_by_class_name("HookBus")[-1].tell(FATAL)
    assert inbox.result().reason == "internal_error"


@pytest.mark.parametrize("spare", range(6))
def test_a_start_that_fails_halfway_lets_go_of_everything(store, allow_threads, spare):
    before = set(threading.enumerate())
    allow_threads(spare)
    with pytest.raises(RuntimeError, match="new thread"):
        Agent(ScriptedModel(obey), store=store)
    until(lambda: set(threading.enumerate()) <= before)
    allow_threads(100)
    Agent(ScriptedModel(obey), store=store).shutdown()


def test_one_conversation_cannot_hang_the_tools_of_the_others(start, hang, inbox):
    stuck = tool(name="stuck", timeout=0.01)(lambda: hang())
    config = AgentConfig(limits=Limits(max_abandoned_threads=4))
    agent = start(tools=[stuck, tool(name="act")(lambda: "acted")], config=config)
    until(lambda: "earlier calls hang" in agent("call stuck").text)
    assert agent("call act", conversation="other").text == "acted"


def test_a_forked_child_is_told_what_to_do():
    program = """import os, pykka
from loopl_actors import Agent, GetStatus, RefusedError
from loopl_actors.testing import ScriptedModel
agent = Agent(ScriptedModel(lambda request: "ok"))
if os.fork() == 0:
    for use in (lambda: agent("Hi"), agent.status, lambda: agent.supervisor.ask(GetStatus())):
        try:
            use()
        except RefusedError as error:
            print("start it after the fork" in str(error))
    agent.shutdown()
    pykka.ActorRegistry.stop_all()
    print(Agent(ScriptedModel(["own"]))("Hi"), flush=True)
    os._exit(0)
os.wait()
print(agent("Hi"))"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=90)
    assert done.stdout.split() == [b"True"] * 3 + [b"own", b"ok"], done.stderr


def test_a_model_and_mcp_tools_from_before_a_fork_do_not_hang(tiny_gguf, tmp_path):
    program = """import os, sys
from loopl_actors import Agent, LocalModel, MCPTools, Prompt, ToolUse
from loopl_actors.testing import ScriptedModel
def speaks():
    with Agent(model) as agent:
        print(bool(agent.supervisor.ask(Prompt("Hello.")).result.text), flush=True)
server = {"command": sys.executable, "args": sys.argv[2:]}
model = LocalModel(sys.argv[1], context_length=256, max_tokens=2, threads=1)
with model, MCPTools({"mcpServers": {"mock": server}}) as tools:
    model.load()
    if os.fork() == 0:
        script = ScriptedModel([ToolUse("echo", {"text": "hi"}), "Done."])
        print("before fork()" in str(Agent(script, tools=tools)("Go").messages))
        speaks()
        os._exit(0)
    os.wait()
    speaks()"""
    server = ROOT / "tests" / "tools" / "faulty_mcp_server.py"
    command = [sys.executable, "-c", program, tiny_gguf, server, tmp_path / "journal"]
    done = subprocess.run(command, capture_output=True, timeout=300)
    assert done.stdout.split() == [b"True"] * 3, done.stderr


def test_deadlines_that_pass_in_sleep_are_met_on_waking(start, inbox, stuck, hang, monkeypatch):
    agent = start(tools=[stuck, tool(name="gated", needs_approval=True)(stuck)])
    agent.supervisor.tell(Prompt("call gated", "asking", inbox))
    inbox.take(events.ApprovalNeeded)
    agent.supervisor.tell(Prompt("call stuck", "hurried", inbox, budget=Budget(max_wall_time=999)))
    agent.supervisor.tell(Prompt("call stuck", "working", inbox))
    hang.reached(2)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 8 * 3600)
    ended = {result.conversation: result for result in (inbox.result(), inbox.result())}
    assert "Nobody approved it in time" in ended["asking"].text
    assert ended["hurried"].reason == "budget"
    hang.release()
    assert inbox.result().text == "released", "a tool's timeout counted the sleep"
