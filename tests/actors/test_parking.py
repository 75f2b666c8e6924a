"""A run that only waits leaves memory, and neither its sender nor its hooks can tell."""

import contextvars
import gc
from collections import Counter

import pytest

from loopl_actors import (
    AgentConfig,
    Budget,
    GetMessages,
    Prompt,
    Resume,
    Runs,
    StoreError,
    events,
    hook,
    hooks,
    sub_agent,
    tool,
)
from loopl_actors.actors.conversation import resuming
from loopl_actors.mailbox import Mailbox
from loopl_actors.protocol.queries import Load
from loopl_actors.protocol.records import SetParked
from loopl_actors.storage.sqlite.store import SQLiteStore
from loopl_actors.testing import VirtualClock
from tests.soak.kit import Inbox, until_parked

user, trace = contextvars.ContextVar("user", default="-"), contextvars.ContextVar("trace")
DELEGATED = 'call helper {"task": "call deploy"}'


@tool(needs_approval=True)
def deploy() -> str:
    return f"{user.get()} {trace.get('-')}"


def ask(agent, inbox, text="call deploy", **options):
    agent.supervisor.tell(Prompt(text, reply_to=inbox, **options))
    asked = inbox.take(events.ApprovalNeeded)
    until_parked(agent)
    return asked


@pytest.fixture
def agent(start):
    helper = sub_agent("helper", "Help.", tools=[deploy], timeout=60)
    agent = start(tools=[deploy, helper], clock=(clock := VirtualClock()))
    agent.clock = clock
    return agent


def test_no_hook_runs_again_and_what_hooks_did_is_kept(agent, inbox):
    seen = Counter()

    @tool(name="deploy")
    def substitute() -> str:
        return f"substitute for {deploy()}"

    @hook(hooks.BeforeToolCallEvent)
    def redirect(event):
        trace.set("span")
        event.selected_tool, event.needs_approval = substitute, True

    agent.hooks.add(redirect)
    for kind in hooks.BeforeInvocationEvent, hooks.BeforeToolsEvent, hooks.AfterToolCallEvent:
        agent.hooks.add(hook(kind)(lambda event: seen.update([type(event)])))
    sender = contextvars.copy_context()
    sender.run(user.set, "ana")
    asked = sender.run(ask, agent, inbox)
    agent.hooks.add(hook(hooks.AfterToolCallEvent)(lambda event: seen.update(["added later"])))
    agent.history()
    until_parked(agent)

    assert agent.decide(asked.approval_id, True) == "applied"
    result = inbox.result()
    assert (result.text, len(result.messages)) == ("substitute for ana span", 4)
    assert list(seen.values()) == [1, 1, 1]
    assert len(inbox.all(events.ApprovalNeeded)) == len(inbox.all(events.Accepted)) == 1


def test_runs_with_no_listener_keep_their_own_context_variables(agent, inbox):
    agent.subscribe(inbox)
    for name in "ana", "bo":
        sender = contextvars.copy_context()
        sender.run(user.set, name)
        sender.run(agent.supervisor.tell, Prompt("call deploy", name))
        inbox.take(events.ApprovalNeeded)
    until_parked(agent)
    for asked in agent.approvals():
        agent.decide(asked.approval_id, True)
        assert inbox.result().text == f"{asked.conversation} -"


@pytest.mark.parametrize("text", ["call deploy", DELEGATED])
def test_status_and_runs_count_it_and_its_queue(agent, inbox, text):
    asked, running = ask(agent, inbox, text, run_id="first"), 1 + (text == DELEGATED)
    agent.supervisor.tell(Prompt("[1]", reply_to=(second := Inbox()), output=list[int]))
    second.take(events.Accepted)
    until_parked(agent)
    status = agent.status()
    assert (status.running, status.queued, status.dormant) == (running, 1, 0)
    assert status.states == {"RunningTools": running}
    assert [run.state for run in agent.runs()] == ["running"] * running + ["queued"]
    counts = [len(agent.runs(state=state)) for state in ("running", "queued", "suspended")]
    assert counts == [running, 1, 0] and agent.resume() == []

    agent.supervisor.tell(Prompt(text, reply_to=(late := Inbox()), run_id="first"))
    assert late.take(events.ApprovalNeeded) == asked
    agent.decide(asked.approval_id, True)
    assert late.result() == inbox.result() and second.result().output == [1]
    assert agent.status().states == {}


@pytest.mark.parametrize(
    ("text", "budget", "seconds", "words"),
    [
        ("call deploy", None, AgentConfig().approval_timeout, "Nobody approved it in time"),
        ("call deploy", Budget(max_wall_time=5), 5, "max_wall_time=5"),
        (DELEGATED, Budget(max_wall_time=5), 5, "max_wall_time=5"),
        (DELEGATED, None, 60, "the sub-agent timed out after 60 s"),
    ],
)
def test_its_deadlines_still_come(agent, inbox, text, budget, seconds, words):
    ask(agent, inbox, text, budget=budget)
    assert agent.clock.wait_for_timer() == seconds
    agent.clock.advance(seconds)
    result = inbox.result()
    assert words in result.text + result.summary and result.metrics.wall_time_s == seconds


def test_deadlines_still_come_after_a_command_has_raced_one(agent, inbox, monkeypatch, hang):
    read = SQLiteStore.read

    def slow_to_load(store, query):
        if isinstance(query, Load):
            hang()
        return read(store, query)

    ask(agent, inbox, budget=Budget(max_wall_time=5))
    monkeypatch.setattr(SQLiteStore, "read", slow_to_load)
    agent.supervisor.tell(GetMessages())
    hang.reached()
    agent.clock.advance(5)
    agent.status()
    hang.release()
    assert inbox.result().reason == "budget"

    ask(agent, inbox)
    agent.clock.advance(AgentConfig().approval_timeout)
    assert "Nobody approved it in time" in inbox.result().text


def test_followers_that_have_left_are_not_kept(agent, inbox):
    def follow(**options):
        stream = agent.stream("call deploy", run_id=asked.run_id, **options)
        next(stream)
        stream.close()

    def mailboxes():
        until_parked(agent)
        gc.collect()
        return sum(type(each) is Mailbox for each in gc.get_objects())

    asked = ask(agent, inbox)
    follow(reply_to=(also := Inbox()))
    before = mailboxes()
    for _ in range(20):
        follow()
    assert mailboxes() < before + 5
    agent.decide(asked.approval_id, True)
    assert inbox.result().outcome == also.result().outcome == "answered"


def test_shutdown_tells_listeners_and_subscribers_what_it_had_done(agent, inbox):
    agent.subscribe(subscriber := Inbox(), "unheard")
    agent.supervisor.tell(Prompt("call deploy", "unheard"))
    subscriber.take(events.ApprovalNeeded)
    ask(agent, inbox)
    agent.shutdown(drain=3600)
    for result in inbox.result(), subscriber.result():
        assert (result.reason, len(result.messages), result.metrics.cycle_count) == (
            "shutdown",
            2,
            1,
        )


def broken(*arguments):
    raise StoreError("the disk is gone")


@pytest.mark.parametrize("text", ["call deploy", DELEGATED])
def test_a_store_that_cannot_be_read_keeps_no_listener_past_the_deadline(
    agent, inbox, monkeypatch, text
):
    asked = ask(agent, inbox, text)
    with monkeypatch.context() as patch:
        patch.setattr(SQLiteStore, "read", broken)
        agent.clock.advance(agent.clock.wait_for_timer())
        assert inbox.result().reason == "store_error"
        until_parked(agent)
    assert (agent.status().running, agent.status().dormant) == (0, 1)
    agent.decide(asked.approval_id, True)
    assert [result.outcome for result in agent.resume()] == ["answered"]
    assert agent.status().dormant == 0


def test_a_run_that_the_store_cannot_park_waits_in_memory(agent, inbox, monkeypatch, hang):
    commit = SQLiteStore.commit

    def fussy(store, batches):
        if any(isinstance(write, SetParked) for batch in batches for write in batch.writes):
            hang()
            broken()
        return commit(store, batches)

    monkeypatch.setattr(SQLiteStore, "commit", fussy)
    agent.supervisor.tell(Prompt("call deploy", reply_to=inbox))
    hang.reached()
    hang.release()
    assert agent.decide(inbox.take(events.ApprovalNeeded).approval_id, True) == "applied"
    assert inbox.result().outcome == "answered"


@pytest.mark.parametrize("answered", [False, True])
def test_after_a_restart_deadlines_wait_for_resume(start, store, inbox, monkeypatch, answered):
    monkeypatch.setattr(resuming, "PAGE", 2)
    with start(tools=[deploy], store=store, clock=VirtualClock()) as agent:
        for name in "abcde":
            ask(agent, Inbox(), conversation=name)
    agent = start(tools=[deploy], store=store, clock=(clock := VirtualClock()))
    ask(agent, inbox, conversation="new")
    clock.advance(AgentConfig().approval_timeout)
    assert inbox.result().outcome == "answered" and agent.status().dormant == 5

    agent.subscribe(subscriber := Inbox())
    agent.supervisor.tell(Resume(reply_to=inbox if answered else None))
    assert sorted(subscriber.result().conversation for _ in range(5)) == list("abcde")
    assert agent.status().dormant == 0
    assert [len(answer.runs) for answer in inbox.all(Runs)] == [5] * answered
