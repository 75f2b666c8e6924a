"""Calls whose results are delivered later, and decisions that correct a call."""

import asyncio
import contextlib
import sqlite3

import pytest
from msgspec.structs import replace

from loopl_actors import (
    Decide,
    Deferred,
    Deliver,
    Prompt,
    RefusedError,
    StoreError,
    ToolContext,
    ask_user,
    events,
    hook,
    hooks,
    sub_agent,
    tool,
)
from loopl_actors.storage.sqlite.store import SQLiteStore
from loopl_actors.testing import RecordingAgent, ScriptedModel, VirtualClock, replay
from tests.soak.kit import Inbox, first_result, obey, until_parked
from tests.support.lookups import on_disk

DELEGATED = 'call helper {"task": "call build"}'


@tool
def build(ctx: ToolContext) -> Deferred:
    """Start a build."""
    ctx.state["builds"] = ctx.state.get("builds", 0) + 1
    return Deferred(timeout=100)


@tool(needs_approval=True)
def refund(euros: int, note: str = "") -> str:
    """Refund the customer."""
    return f"refunded {euros}{note}"


TOOLS = [build, refund, ask_user, sub_agent("helper", "Help.", tools=[build, refund])]


def wait_for(kind, agent, inbox, text="call build", **options):
    agent.supervisor.tell(Prompt(text, reply_to=inbox, **options))
    return inbox.take(kind)


@pytest.mark.parametrize("text", ["call build", DELEGATED])
@pytest.mark.parametrize("restart", [None, "before", "after"])
def test_a_result_is_delivered_once_whenever_the_restart_comes(start, store, inbox, text, restart):
    seen = []

    @hook(hooks.BeforeToolCallEvent, hooks.AfterToolCallEvent)
    def watch(event):
        if event.tool_use.name == "build":
            seen.append(type(event).__name__[:-13])
            if restart and len(seen) == 2:
                event.cancel_tool = "It is too late to deny what has run."

    agent = start(tools=TOOLS, hooks=[watch], store=store)
    needed = wait_for(events.ResultNeeded, agent, inbox, text, context={"user": "ana"})
    assert needed.context == {"user": "ana"} and agent.state(needed.conversation) == {"builds": 1}
    if restart:
        agent.shutdown(drain=3600)
        agent = start(tools=TOOLS, hooks=[watch], store=store)
    if restart == "before":
        agent.supervisor.tell(Prompt(text, reply_to=inbox, run_id=inbox.result().run_id))
        assert inbox.take(events.ResultNeeded) == needed
    assert agent.pending() == agent.pending("default") == [needed] and agent.pending("other") == []

    until_parked(agent)
    statuses = [agent.deliver(each, {"ok": True}) for each in (needed.tool_use_id,) * 2 + ("?",)]
    assert statuses == ["applied", "expired", "unknown"] and agent.pending() == []
    result = agent.resume()[0] if restart == "after" else inbox.result()
    assert result.text == '{"ok":true}' and agent.state(needed.conversation) == {"builds": 1}
    assert seen == ["Before"] * (1 + bool(restart)) + ["After"]


@pytest.mark.parametrize(
    ("ending", "content"),
    [
        (Deferred(), "early"),
        (OSError(), "early"),
        ("own", "own\n\nAlso delivered for this call: early"),
    ],
)
def test_a_result_that_comes_before_the_tool_returns_is_kept(start, ending, content):
    def quick(ctx: ToolContext):
        """Be answered at once."""
        assert agent.deliver(ctx.tool_use_id, "early") == "applied"
        if isinstance(ending, Exception):
            raise ending
        return ending

    agent = start(tools=[quick])
    assert agent("call quick").text == content


@pytest.mark.parametrize("delivered", ["before the crash", "after it"])
def test_a_result_outlasts_a_restart_during_its_tool(start, store, inbox, hang, delivered):
    def slow() -> Deferred:
        """Never get to return."""
        hang()

    agent = start(tools=[slow], store=store)
    call = wait_for(events.ToolStarted, agent, inbox, "call slow").tool_use.id
    if delivered == "before the crash":
        assert agent.deliver(call, "red", error=True) == "applied"
    agent.shutdown()
    agent = start(tools=[slow], store=store)
    if delivered == "after it":
        assert agent.deliver(call, "red", error=True) == "applied"
    result = first_result(agent.resume()[0])
    assert (result.content, result.status) == ("red", "error")


@pytest.mark.parametrize("text", ["call build", DELEGATED])
@pytest.mark.parametrize("how", ["stop", "replace", "a hook fails"])
def test_an_applied_result_is_kept_though_its_suspended_run_is_ended(
    start, store, inbox, text, how
):
    seen = []

    @hook(hooks.BeforeToolCallEvent, hooks.AfterToolCallEvent)
    def redact(event):
        if event.tool_use.name == "build":
            seen.append(type(event).__name__[:-13])
            if isinstance(event, hooks.AfterToolCallEvent):
                event.result = replace(event.result, content=event.result.content[:5])

    with start(tools=TOOLS, store=store) as agent:
        needed = wait_for(events.ResultNeeded, agent, inbox, text)
    agent = start(tools=TOOLS, hooks=[redact], store=store)
    assert agent.deliver(needed.tool_use_id, "green, and a secret") == "applied"
    agent.subscribe(subscriber := Inbox(), "default")
    if how == "a hook fails":
        agent.hooks.add(hook(hooks.BeforeToolsEvent)(lambda event: 1 / 0))
        agent.resume(wait=False)
    else:
        agent.stop() if how == "stop" else agent("Something else.", if_busy="replace")
    assert subscriber.result().outcome != "answered"
    results = [
        each for message in agent.history(needed.conversation) for each in message.tool_results
    ]
    assert [each.content for each in results] == ["green"] and seen == ["Before", "After"]


def test_an_early_result_is_never_stored_without_the_state(start, store, hang):
    def quick(ctx: ToolContext):
        """Be answered at once."""
        ctx.state["builds"] = 1
        agent.deliver(ctx.tool_use_id, "early")
        return Deferred()

    agent = start(tools=[quick], hooks=[hook(hooks.AfterToolCallEvent)(hang)], store=store)
    agent.supervisor.tell(Prompt("call quick"))
    hang.reached()
    agent.shutdown()
    agent = start(tools=[quick], store=store)
    assert (agent.resume()[0].text, agent.state()) == ("early", {"builds": 1})


def test_subclasses_of_text_and_numbers_are_stored_as_plain_values(start, inbox):
    """Such as Django's SafeString and NumPy's float64, which the store's encoder does not take."""
    text, number = type("Text", (str,), {}), type("Number", (float,), {"__radd__": lambda a, b: a})

    def slow() -> Deferred:
        """Take a while."""
        return Deferred(number(4e9))

    agent = start(tools=[slow, refund])
    needed = wait_for(events.ResultNeeded, agent, inbox, "call slow")
    assert agent.deliver(text(needed.tool_use_id), text("done")) == "applied"
    assert inbox.result().text == "done"
    asked = wait_for(events.ApprovalNeeded, agent, inbox, 'call refund {"euros": 5}')
    assert agent.decide(asked.approval_id, True, by=text("ana")) == "applied"
    assert inbox.result().outcome == "answered" and agent.decisions()[0].by == "ana"
    for timing in {"every": number(60)}, {"at": number(4e9)}:
        agent.schedule("Hello.", conversation=text("ops"), schedule_id=text("hello"), **timing)
    assert [each.schedule_id for each in agent.schedules(text("ops"))] == ["hello"]


@pytest.mark.parametrize("timeout", [10**18, 1e300])
def test_a_result_may_be_awaited_for_ever(start, inbox, timeout):
    agent = start(tools=[tool(lambda: Deferred(timeout), name="build")])
    needed = wait_for(events.ResultNeeded, agent, inbox)
    until_parked(agent)
    assert agent.deliver(needed.tool_use_id, "done") == "applied" and inbox.result().text == "done"


def test_a_result_that_cannot_be_stored_is_not_applied(start, inbox, monkeypatch):
    def full(store, batches):
        raise StoreError("the disk is full")

    agent = start(tools=TOOLS)
    call = wait_for(events.ResultNeeded, agent, inbox).tool_use_id
    until_parked(agent)
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(SQLiteStore, "commit", full)
        agent.deliver(call, "lost")
    assert agent.deliver(call, "kept") == "applied" and agent.resume()[0].text == "kept"


@pytest.mark.parametrize("how", ["deadline", "stop"])
def test_a_result_is_expired_once_nothing_waits_for_it(start, inbox, how):
    agent = start(tools=TOOLS, clock=(clock := VirtualClock()))
    call = wait_for(events.ResultNeeded, agent, inbox).tool_use_id
    clock.advance(100) if how == "deadline" else agent.stop()
    result = first_result(inbox.result())
    assert result.status == "error" and "may still be going on" in result.content
    assert agent.deliver(call, "late") == "expired"


def test_a_question_is_answered_under_asyncio(start):
    async def main(agent):
        async for event in agent.stream_async('call ask_user {"question": "Which?"}'):
            if isinstance(event, events.ResultNeeded):
                agent.deliver(event.tool_use_id, f"{event.tool_use.input['question']} That.")
        return event.result.text

    assert asyncio.run(main(start(tools=TOOLS))) == "Which? That."


@pytest.mark.parametrize(
    "make",
    [
        lambda: Deferred(0),
        lambda: Deferred(None),
        lambda: Deliver("", "text"),
        lambda: Deliver("id", "text", error="yes"),
        lambda: Decide("id", True, by=""),
        lambda: Decide("id", True, arguments=[1]),
        lambda: Decide("id", False, arguments={}),
    ],
)
def test_a_bad_value_raises_where_it_is_made(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("euros", "outcome"),
    [(50, "refunded 50 (checked)"), (5000, "Not run: it was denied. Too much")],
)
def test_corrected_arguments_pass_the_schema_and_the_hooks(
    start, store, inbox, restart, euros, outcome
):
    open_calls = []

    @hook(hooks.BeforeToolCallEvent)
    def guard(event):
        open_calls.append(arguments := event.tool_use.input)
        event.cancel_tool = arguments["euros"] > 1000 and "Too much"
        arguments["note"] = " (checked)"

    parts = {"tools": TOOLS, "store": store}
    parts["hooks"] = [guard, hook(hooks.AfterToolCallEvent)(lambda event: open_calls.pop())]
    agent = start(**parts)
    asked = wait_for(events.ApprovalNeeded, agent, inbox, 'call refund {"euros": 500}', context=[7])
    if restart:
        agent.shutdown()
        open_calls.clear()
        agent = start(**parts)
    with pytest.raises(RefusedError, match=r"still waits.*euros"):
        agent.decide(asked.approval_id, True, arguments={"euros": "many"})
    assert agent.approvals() == [asked] and asked.context == [7] and agent.decisions() == []

    assert agent.decide(asked.approval_id, True, by="ana", arguments={"euros": euros}) == "applied"
    result = agent.resume()[0] if restart else inbox.result()
    note = f'[The approver corrected the arguments: set {{"euros":{euros}}}, and removed note.]'
    assert result.text == f"{note}\n{outcome}" and open_calls == []
    (decision,) = agent.decisions(approval_id=asked.approval_id)
    assert (decision.by, decision.arguments) == ("ana", {"euros": euros})
    assert (decision.tool_use, decision.run_id) == (asked.tool_use, asked.run_id)


def test_forgetting_erases_decisions_and_late_results(start, store, inbox):
    agent = start(tools=TOOLS, store=store)
    text = 'call helper {"task": "call refund {\\"euros\\": 1}"}'
    asked = wait_for(events.ApprovalNeeded, agent, inbox, text, context="secret context")
    agent.decide(asked.approval_id, False, by="secret name")
    inbox.result()
    agent.deliver(wait_for(events.ResultNeeded, agent, inbox).tool_use_id, "secret result")
    inbox.result()
    assert [each.by for each in agent.decisions("default")] == ["secret name"]
    agent.forget("default")
    assert b"secret" not in on_disk(store)
    agent.shutdown()
    with contextlib.closing(sqlite3.connect(store)) as db:
        for table in "waits", "parked", "decisions":
            assert db.execute(f"SELECT * FROM {table}").fetchall() == []


def test_a_recording_replays_them(tmp_path):
    path, inbox = tmp_path / "late.yaml", Inbox()
    with RecordingAgent(path, ScriptedModel(obey), tools=TOOLS) as agent:
        agent.deliver(wait_for(events.ResultNeeded, agent, inbox).tool_use_id, [1, 2])
        inbox.result()
        asked = wait_for(events.ApprovalNeeded, agent, inbox, 'call refund {"euros": 5}')
        agent.decide(asked.approval_id, True, by="ana", arguments={"euros": 4})
        inbox.result()
    assert "differs" not in path.read_text() and "ResultNeeded" in path.read_text()
    replay(path, tools=TOOLS).check()
