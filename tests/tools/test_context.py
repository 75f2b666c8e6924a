"""What a tool gets from its `ToolContext`: state and progress, and a second start after a crash."""

import asyncio
import datetime
import io
import json
import shutil
import threading
from typing import Any

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    Limits,
    Prompt,
    ToolContext,
    ToolResult,
    ToolUse,
    events,
    hook,
    hooks,
    sub_agent,
    tool,
)
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.views import AnswerView
from loopl_actors.cycle.tool_call import INTERRUPTED, MAX_ATTEMPTS
from loopl_actors.mailbox import MAX_LAG, Mailbox
from loopl_actors.testing import RecordingAgent, ScriptedModel, VirtualClock, replay
from loopl_actors.tools.progress import INTERVAL_S, UNTHROTTLED
from tests.soak.kit import first_result, obey
from tests.storage.test_format import SAMPLES, sample
from tests.support.lookups import on_disk


def put(key: str, value: Any, ctx: ToolContext) -> Any:
    ctx.state[key] = value
    return ctx.state


def call(name, **arguments):
    return f"call {name} {json.dumps(arguments)}"


def at_once(start, *changes, before=None, **options):
    """Make each change in a call of one reply. Returns the state, and the results in order."""

    @tool(**options)
    def change(index: int, ctx: ToolContext) -> None:
        changes[index](ctx.state)

    uses = [ToolUse("change", {"index": index}) for index in range(len(changes))]
    setup = [ToolUse("put", {"key": "k", "value": before})] if before is not None else []
    agent = start(ScriptedModel([*setup, uses, "done"]), tools=[change, put])
    results = agent("go").messages[-2].tool_results
    return agent.state(), results


@pytest.mark.parametrize("number", [None, *SAMPLES])
def test_state_is_for_one_conversation_until_it_is_forgotten(start, store, number):
    if number:
        shutil.copy(sample(number), store)

    def note(ctx: ToolContext) -> None:
        ctx.state["note"] = "marmalade"

    with start(tools=[note], store=store) as agent:
        assert agent.state("finished") == {}
        agent("call note", conversation="finished")
    with start(tools=[put], store=store) as agent:
        assert agent(call("put", key="a", value=1)).text == '{"a":1}'
        assert agent.state("finished") == {"note": "marmalade"}
        agent.forget("finished")
        assert agent.state("finished") == {} and agent.state() == {"a": 1}
        assert b"marmalade" not in on_disk(store)


def test_concurrent_calls_keep_each_others_changes(start):
    state, results = at_once(
        start,
        lambda state: state.update(a=1, last="x"),
        lambda state: state.update(b=None, last="x"),
        lambda state: state.setdefault("basket", []).append("tea"),
        lambda state: state.setdefault("basket", []).append("tea"),
        lambda state: state["k"].update(new=True),
        lambda state: state["k"].pop("old"),
        lambda state: state["k"].update(flag=True),
        dict,
        before={"old": 1, "flag": 1},
    )
    assert {result.status for result in results} == {"success"}
    kept = {"new": True, "flag": True}
    assert state == {"a": 1, "b": None, "last": "x", "basket": ["tea", "tea"], "k": kept}
    assert state["k"]["flag"] is True


def count(state):
    state["n"] = state.get("n", 0) + 1


def test_no_update_is_lost_in_silence(start):
    state, results = at_once(start, count, count)
    (refused,) = (result for result in results if result.status == "error")
    assert state == {"n": 1} and "another call changed state['n']" in refused.content


def test_an_exclusive_tool_sees_its_earlier_calls(start):
    assert at_once(start, count, count, count, exclusive=True)[0] == {"n": 3}


@pytest.mark.parametrize(
    "bad", [{1}, float("nan"), datetime.date.min, b"", "\ud800", "x" * 10**5], ids=type
)
def test_what_cannot_be_stored_is_refused_with_all_of_its_call(start, bad):
    state, results = at_once(
        start,
        lambda state: state.update(fine=1, bad=bad),
        lambda state: state["k"].append(bad),
        before=[],
    )
    assert state == {"k": []}
    assert all(result.status == "error" and "state" in result.content for result in results)


def test_the_limit_is_for_the_whole_state(start):
    agent = start(tools=[put], config=AgentConfig(limits=Limits(max_state_bytes=40)))
    agent(call("put", key="a", value="x" * 20))
    refused = first_result(agent(call("put", key="b", value="y" * 20)))
    assert refused.status == "error" and "max_state_bytes is 40" in refused.content
    assert agent.state() == {"a": "x" * 20}


@pytest.mark.parametrize("fate", ["error result", "raise", "time out", "stop", "retry"])
def test_only_a_call_that_returns_changes_the_state(start, inbox, fate):
    retries = [True]

    @tool(timeout=0.01 if fate == "time out" else None)
    async def work(ctx: ToolContext) -> ToolResult:
        count(ctx.state)
        ctx.progress("counted")
        if fate == "raise":
            raise ValueError
        if fate in ("time out", "stop"):
            await asyncio.Event().wait()
        return ToolResult("", "no", "error")

    @hook(hooks.AfterToolCallEvent)
    def again(event):
        event.retry = bool(fate == "retry" and retries and retries.pop())

    agent = start(tools=[work], hooks=[again])
    agent.supervisor.tell(Prompt("call work", reply_to=inbox))
    if fate == "stop":
        inbox.take(events.ToolProgress)
        agent.stop()
    inbox.result()
    assert agent.state() == ({"n": 1} if fate in ("error result", "retry") else {})


def test_a_flood_of_progress_is_thinned_to_the_latest(start, inbox):
    clock, seen = VirtualClock(), threading.Event()

    def flood(ctx: ToolContext) -> None:
        for number in range(50_000):
            ctx.progress(str(number), number)
        clock.advance(INTERVAL_S)
        seen.wait()
        ctx.progress("lost")
        ctx.progress("last" * 1000, float("nan"))

    reports = []
    for event in start(tools=[flood], clock=clock).stream("call flood"):
        if isinstance(event, events.ToolProgress):
            reports.append(events.decode(events.encode(event)))
            if event.message == "49999":
                seen.set()
    *numbered, last = reports
    assert [int(report.message) for report in numbered] == [*range(UNTHROTTLED), 49_999]
    assert numbered[-1].fraction == 1 and last.fraction is None
    assert last.message.startswith("last") and len(last.message) <= 1000


def test_a_reader_that_lags_keeps_little_progress():
    mailbox = Mailbox()
    for _ in range(2 * MAX_LAG):
        mailbox.tell(events.ToolProgress(ToolUse("t"), "on"))
    mailbox.tell("end")
    assert sum(1 for _ in iter(mailbox.get, "end")) == MAX_LAG


def test_a_sub_agent_has_its_own_state_and_its_progress_is_shown(start):
    def work(ctx: ToolContext) -> None:
        ctx.state["a"] = 1
        ctx.progress("half \x1b[2Jway", 0.5)

    agent, shown = start(tools=[sub_agent("clerk", "", tools=[work])]), io.StringIO()
    view = AnswerView(Screen(shown), io.StringIO())
    for event in agent.stream(call("clerk", task="call work")):
        view.show(event)
    assert "work 50%: half \\u001b[2Jway" in shown.getvalue()
    assert [agent.state(c.conversation) for c in agent.conversations() if c.parent] == [{"a": 1}]
    assert agent.state() == {}


def test_a_recording_keeps_state_and_progress(tmp_path):
    @tool(exclusive=True)
    def work(ctx: ToolContext) -> None:
        ctx.progress("on", 0.5)
        ctx.state.pop("n") if "n" in ctx.state else count(ctx.state)

    path, model = tmp_path / "run.yaml", ScriptedModel([[ToolUse("work") for _ in range(3)], "ok"])
    with RecordingAgent(path, model, tools=[work]) as agent:
        agent("go")
    for report in (replay(path), replay(path, tools=[work])):
        assert report.passed, report
        ran = [entry.fields["state"] for entry in report.trace if entry.kind == "ToolRan"]
        assert ran == [{}, {"n": 1}, {}]
        assert sum(entry.kind == "ToolProgress" for entry in report.trace) == 3


@pytest.mark.parametrize("stays_idempotent", [True, False])
def test_an_idempotent_call_is_started_a_few_times_at_most(store, hang, stays_idempotent):
    starts = []

    def work(path: str, ctx: ToolContext) -> None:
        starts.append((path, ctx.tool_use_id))
        hang()

    @hook(hooks.BeforeToolCallEvent)
    def confine(event):
        event.tool_use = ToolUse("work", {"path": f"jail/{event.tool_use.input['path']}"})

    def daemon(idempotent):
        tools = [tool(work, idempotent=idempotent)]
        return Agent(ScriptedModel(obey), tools=tools, hooks=[confine], store=store)

    expected = MAX_ATTEMPTS if stays_idempotent else 1
    for _ in range(expected):
        with daemon(True) as agent:
            agent.supervisor.tell(Prompt(call("work", path="a"), run_id="r"))
            hang.reached()
    with daemon(stays_idempotent) as agent:
        (result,) = agent.resume()
    assert result.text == INTERRUPTED and result.metrics.tool_calls == 1
    assert starts == [("jail/a", starts[0][1])] * expected
