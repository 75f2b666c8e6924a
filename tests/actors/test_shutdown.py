"""However a supervisor ends, every prompt gets its terminal event and nothing is left behind."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import subprocess
import threading
import time

import pykka
import pytest

from loopl_actors import (
    Done,
    Forget,
    GetRuns,
    LocalModel,
    Prompt,
    Shutdown,
    ToolContext,
    events,
    hook,
    tool,
)
from loopl_actors.hooks import MessageAddedEvent
from loopl_actors.runtime.actor import join
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import PATIENCE_S, descriptors, obey, running, until

WAYS = {
    "Shutdown": lambda ref: ref.ask(Shutdown(), timeout=PATIENCE_S),
    "stop": lambda ref: ref.stop(timeout=PATIENCE_S),
    "stop_all": lambda ref: pykka.ActorRegistry.stop_all(timeout=PATIENCE_S),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@contextlib.contextmanager
def leaving_nothing():
    gc.collect()
    threads, files = set(threading.enumerate()), descriptors()
    actors = set(pykka.ActorRegistry.get_all())
    yield
    assert descriptors() <= files and set(pykka.ActorRegistry.get_all()) <= actors
    # The supervisor's own thread gives the answer, and so must outlive it by an instant.
    until(lambda: set(threading.enumerate()) <= threads)


def polite(context: ToolContext) -> None:
    """Wait until cancelled."""
    context.cancelled.wait()


async def waiting() -> None:
    """Wait."""
    await asyncio.to_thread(int)
    await asyncio.Event().wait()


@tool(needs_approval=True)
def gated() -> str:
    """Act."""
    return "acted"


@hook(MessageAddedEvent)
def watch(event):
    pass


@each_way
def test_runs_are_suspended_and_can_be_resumed(start, store, inbox, way):
    parts = {"store": store, "tools": [polite, waiting, gated], "hooks": [watch]}
    with leaving_nothing():
        agent = start(**parts)
        for name, sign in [
            ("polite", events.ToolStarted),
            ("waiting", events.ToolStarted),
            ("gated", events.ApprovalNeeded),
        ]:
            agent.supervisor.tell(Prompt(f"call {name}", name, inbox))
            asked = inbox.take(sign)
        agent.supervisor.tell(Prompt("queued", "polite", inbox))
        way(agent.supervisor)
    results = [end.result for end in inbox.all(events.Terminal)]
    assert [(result.outcome, result.reason) for result in results] == [("halted", "shutdown")] * 4

    agent = start(**parts)
    assert [run.state for run in agent.runs()] == ["suspended"] * 4
    assert agent.decide(asked.approval_id, True) == "applied"
    *cut, allowed, queued = (result.text for result in agent.resume())
    assert all("may or may not" in text for text in cut) and (allowed, queued) == (
        "acted",
        "queued",
    )


@each_way
def test_the_worker_ends_too_and_its_saved_state_is_private(start, store, tiny_gguf, inbox, way):
    with leaving_nothing():
        model = LocalModel(tiny_gguf, context_length=1024)
        agent, pid = start(model, store=store), model.pid
        agent.supervisor.tell(Prompt("Tell me a very long story. " * 20, reply_to=inbox))
        inbox.take(events.Text)
        way(agent.supervisor)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert len(inbox.all(events.Terminal)) == 1
    saved = list(store.parent.glob("agent.db-kv/*"))
    assert saved and not any(path.stat().st_mode & 0o077 for path in store.parent.rglob("*"))
    agent = start(LocalModel(tiny_gguf), store=store)
    agent.stop()  # A suspended run keeps its conversation from being forgotten.
    agent.forget("default")
    assert not any(path.exists() for path in saved)


def test_a_drain_lets_runs_finish_and_refuses_new_ones(start, stuck, hang, inbox):
    agent = start(tools=[stuck])
    for text in ("call stuck", "queued"):
        agent.supervisor.tell(Prompt(text, reply_to=inbox))
    hang.reached()
    agent.supervisor.tell(Shutdown(drain=3600, reply_to=inbox))
    assert not agent.status().accepting
    assert agent.supervisor.ask(Prompt("late", "other")).result.reason == "shutdown"
    hang.release()
    assert [inbox.result().text for _ in range(2)] == ["released", "queued"]
    assert inbox.take(Done) is inbox.seen[-1]


def test_a_drain_that_runs_out_suspends_a_hung_tool(start, store, stuck, hang, inbox):
    agent = start(store=store, tools=[stuck])
    agent.supervisor.tell(Prompt("call stuck", reply_to=inbox))
    hang.reached()
    agent.shutdown(drain=0.05)
    assert inbox.result().reason == "shutdown"
    assert [run.state for run in start(store=store).runs()] == ["suspended"]


def test_a_signal_handler_can_send_shutdown(host, store):
    process = host("drain_on_sigterm", store)
    assert process.stdout.readline() == "sent\n"
    process.terminate()
    assert (process.stdout.read(), process.wait()) == ("shutdown\n", 0)


@each_way
def test_a_command_that_races_the_end_is_answered_or_raises(start, store, way):
    def send(ref, futures):
        for number in range(40):
            prompt = Prompt("hello", f"c{number % 7}")
            futures += [ref.ask(each, block=False) for each in (prompt, GetRuns())]

    chance = random.Random(5)
    for _ in range(10):
        ref, futures = start(store=store).supervisor, []
        (sender := threading.Thread(target=send, args=(ref, futures))).start()
        time.sleep(chance.uniform(0, 0.004))
        way(ref)
        sender.join()
        for future in futures:
            with contextlib.suppress(pykka.ActorDeadError):
                assert future.get(timeout=PATIENCE_S) is not None
        join(ref)


def test_a_prompt_that_is_still_in_line_may_be_sent_again(start, store, inbox, hang):
    class Slow(ScriptedModel):
        def forget(self, conversation, store):
            hang()

    agent = start(Slow(obey), store=store)
    agent.supervisor.tell(Forget("default"))
    hang.reached()
    agent.supervisor.tell(Prompt("Held up.", reply_to=inbox))
    agent.shutdown()
    result = inbox.result()
    assert (result.reason, result.final) == ("shutdown", False) and "refused" in result.summary


@pytest.mark.parametrize("shut_down", [True, False])
def test_code_that_hangs_does_not_keep_the_interpreter_from_exiting(host, shut_down):
    process = host("leave_with_code_hanging", shut_down, stderr=subprocess.STDOUT)
    assert process.communicate(timeout=PATIENCE_S)[0] == "leaving\n"
    assert process.returncode == 0


def test_the_worker_outlives_a_ctrl_c_but_not_its_host(host, tiny_gguf):
    process = host("serve", tiny_gguf, start_new_session=True)
    worker = int(process.stdout.readline())
    os.killpg(process.pid, signal.SIGINT)
    assert int(process.stdout.readline()) == worker
    process.kill()
    until(lambda: not running(worker))
