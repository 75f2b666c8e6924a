"""A store in memory is read, and recovers from faults, as one in a file does."""

import gc
import itertools
import threading

import pytest

from loopl_actors import (
    Agent,
    EventLoopError,
    GetMessages,
    Prompt,
    Stop,
    ToolUse,
    events,
    tool,
)
from loopl_actors.actors.conversation.runner import ConversationRunner
from loopl_actors.cycle import step as core
from loopl_actors.cycle.inputs import ToolDone
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.records import EndRun
from loopl_actors.storage.sqlite.store import SQLiteStore
from loopl_actors.testing import ScriptedModel, VirtualClock
from tests.soak.kit import until
from tests.support.helpers import Heard, results


@pytest.mark.parametrize("cycles", [3, 400])
def test_a_read_in_the_middle_of_a_run_sees_every_message(cycles):
    seen = []

    def look(n: int) -> None:
        if n == cycles - 1:
            seen.append(len(agent.history()))
        elif n == cycles - 2:
            seen.append(agent.conversations()[0].messages)

    script = [*(ToolUse("look", {"n": n}) for n in range(cycles)), "Done."]
    with Agent(ScriptedModel(script, 10**6), tools=[look]) as agent:
        assert list(agent("Go").messages) == agent.history()
    assert seen == [2 * cycles - 2, 2 * cycles]


def test_a_fault_of_ours_loses_no_message_and_repeats_no_call(monkeypatch):
    ran, broken = [], threading.Event()

    @tool
    def act(n: int) -> None:
        ran.append(n)

    def step(conversation, message, now):
        if isinstance(message, ToolDone) and len(ran) == 2 and not broken.is_set():
            broken.set()
            raise KeyError("a bug")
        return core.step(conversation, message, now)

    monkeypatch.setattr("loopl_actors.actors.conversation.runner.step", step)
    script = [ToolUse("act", {"n": 1}), ToolUse("act", {"n": 2}), "Done."]
    with Agent(ScriptedModel(script), tools=[act]) as agent:
        with pytest.raises(EventLoopError):
            agent("Go")
        assert [result.text for result in agent.resume()] == ["Done."]
        assert [result.status for result in results(agent.history())] == ["success", "error"]
    assert ran == [1, 2]


def test_a_failed_commit_loses_no_message_and_repeats_no_call(monkeypatch):
    ran, commit = [], SQLiteStore.commit

    def act(n: int) -> None:
        ran.append(n)

    def fail_once(store, batches):
        if not any(isinstance(write, EndRun) for batch in batches for write in batch.writes):
            return commit(store, batches)
        monkeypatch.setattr(SQLiteStore, "commit", commit)
        raise StoreError("no memory")

    def script(request):
        done = len(results(request.messages))
        return ToolUse("act", {"n": done}) if done < 2 else "Done."

    monkeypatch.setattr(SQLiteStore, "commit", fail_once)
    with Agent(ScriptedModel(script), tools=[act]) as agent:
        with pytest.raises(EventLoopError, match="no memory"):
            agent("Go")
        assert [result.text for result in agent.resume()] == ["Done."]
        assert len(agent.history()) == 6
    assert ran == [0, 1]


def test_a_conversation_leaves_memory_without_a_collection():
    def kept():
        runners = (each for each in gc.get_objects() if type(each) is ConversationRunner)
        return sum(runner.name.startswith("gone-") for runner in runners)

    gc.collect()
    gc.disable()
    try:
        with Agent(ScriptedModel(lambda request: "Hi.")) as agent:
            for number in range(50):
                agent("Go", conversation=f"gone-{number}")
            until(lambda: kept() < 3)  # A thread holds its job for a moment after it has replied.
    finally:
        gc.enable()


def test_a_run_that_outpaces_the_store_starves_no_read_and_no_stop(monkeypatch):
    heard, numbers, commit = Heard(), itertools.count(), SQLiteStore.commit

    def slow(store, batches):
        for _ in range(50):  # Round trips, in which the run gets its next reply.
            agent.status()
        return commit(store, batches)

    def act(n: int) -> None:
        if n == 3:
            monkeypatch.setattr(SQLiteStore, "commit", slow)
            agent.supervisor.tell(GetMessages())
            agent.supervisor.tell(Stop())

    model = ScriptedModel(lambda request: ToolUse("act", {"n": next(numbers)}))
    with Agent(model, tools=[act]) as agent:
        agent.supervisor.tell(Prompt("Go", reply_to=heard))
        assert heard.until(events.Terminal, timeout=60).result.reason == "cancelled"


def test_listing_conversations_does_not_make_them_look_busy():
    clock, seen = VirtualClock(), []

    def wait() -> None:
        clock.advance(5)
        seen.extend(agent.conversations(idle_for=3))

    with Agent(ScriptedModel([ToolUse("wait"), "Done."]), tools=[wait], clock=clock) as agent:
        agent("Go")
    assert [info.conversation for info in seen] == ["default"]
