"""A connected agent does what the daemon's own does, on both kinds of store."""

import asyncio
import contextlib
import contextvars
import dataclasses
import threading

import pytest

from loopl_actors import (
    Agent,
    BusyError,
    Deferred,
    Done,
    EventLoopError,
    Forget,
    Message,
    ModelUnavailableError,
    NoDaemonError,
    Prompt,
    RefusedError,
    Shutdown,
    StoredMessage,
    ToolContext,
    events,
    hook,
    hooks,
    tool,
)
from loopl_actors.actors.remoting import encoding
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Inbox, descriptors, first_result, until
from tests.support.pictures import picture
from tests.support.postgres import execute


@tool(needs_approval=True)
def gated(note: str = "") -> str:
    """Wait for approval."""
    return f"did {note}"


def later(ctx: ToolContext) -> Deferred:
    """Answer later."""
    ctx.state["asked"] = 2**70
    return Deferred()


@dataclasses.dataclass
class Point:
    x: int

    def __post_init__(self):
        if self.x < 0:
            raise ValueError("x is negative")


def test_a_client_needs_no_model_code_and_leaves_the_daemon_running(shared, daemon, program):
    daemon(shared)
    modules = program("loaded_modules", shared).stdout.read().split()
    assert "loopl_actors.agent" in modules and not {"llama_cpp", "numpy"} & set(modules)
    with Agent.connect(shared) as agent:
        assert [message.text for message in agent.messages()] == ["hello", "hello"]
        assert agent.status().accepting


def test_a_stream_has_the_local_events_but_for_deltas(shared, start, connect):
    own = start(store=shared, tools=[tool(name="echo")(lambda: "echoed")])
    local = list(own.stream("call echo", conversation="a"))
    remote = list(connect(shared).stream("call echo", conversation="b"))
    assert [type(e) for e in remote] == [type(e) for e in local if not isinstance(e, events.Delta)]
    assert remote[-1].result.messages == tuple(own.messages("b"))


def test_reads_give_what_the_daemon_itself_gets(shared, start, connect, inbox):
    own, agent = start(store=shared, tools=[gated, later]), connect(shared)
    agent("NUL \0 and é", conversation="done", context={"big": 2**70})
    agent.schedule("tick", conversation="done", cron="0 7 * * *", timezone="Europe/Oslo")
    for name, sign in ("gated", events.ApprovalNeeded), ("later", events.ResultNeeded):
        agent.supervisor.tell(Prompt(f"call {name}", name, inbox))
        inbox.take(sign)
    for read in "runs", "conversations", "approvals", "pending", "schedules":
        assert getattr(agent, read)() == getattr(own, read)() != []
    assert agent.state("later") == own.state("later") == {"asked": 2**70}
    assert {type(each) for each in agent.messages("done")} == {Message}
    assert {type(each) for each in agent.history("done")} == {StoredMessage}
    assert [m.time for m in agent.history("done")] == [m.time for m in own.history("done")]
    assert agent.runs(since=0, limit=1) == own.runs(limit=1)


def test_changes_are_carried_out(shared, start, connect, inbox):
    own, agent = start(store=shared, tools=[gated, later]), connect(shared)
    own.supervisor.tell(Prompt("call gated", reply_to=inbox))
    asked = inbox.take(events.ApprovalNeeded).approval_id
    with pytest.raises(RefusedError, match="still waits"):
        agent.decide(asked, True, arguments={"note": []})
    assert agent.decide(asked, True, by="ana", arguments={"note": "this"}) == "applied"
    assert inbox.result().text.endswith("did this") and agent.decisions()[0].by == "ana"
    assert agent.decide(asked, True) == "expired"

    own.supervisor.tell(Prompt("call later", reply_to=inbox))
    assert agent.deliver(inbox.take(events.ResultNeeded).tool_use_id, {"a": 1}) == "applied"
    assert inbox.result().text == '{"a":1}'

    agent.replace_messages("default", [Message("user", "short")])
    assert own.messages() == [Message("user", "short")]
    assert agent.unschedule(agent.schedule("tick", every=1000, output=Point).schedule_id)
    agent.forget_notes(7)
    answer = agent.supervisor.ask(Forget("default"))
    assert isinstance(answer, Done) and answer.command.conversation == "default"
    assert own.conversations() == []


def test_stop_and_resume(shared, start, connect, inbox):
    with start(store=shared, tools=[gated]) as first:
        for name in "a", "b":
            first.supervisor.tell(Prompt("call gated", name, inbox))
            inbox.take(events.ApprovalNeeded)
    own, agent = start(store=shared, tools=[gated]), connect(shared)
    agent.stop("a")
    assert own.runs("a")[0].result.reason == "cancelled"

    class Approver:
        def tell(self, event):
            if isinstance(event, events.ApprovalNeeded):
                threading.Thread(target=agent.decide, args=(event.approval_id, True)).start()

    agent.subscribe(Approver())
    assert [(each.conversation, each.text) for each in agent.resume()] == [("b", "did ")]
    assert agent.resume() == []


def test_an_output_is_parsed_as_the_clients_own_type(shared, start, connect):
    start(store=shared)
    agent = connect(shared)
    assert agent('{"x": 1}', output=Point).output == Point(1)
    with pytest.raises(EventLoopError, match="x is negative") as raised:
        agent('{"x": -1}', output=Point)
    assert raised.value.result.reason == "invalid_output"


def test_a_subscriber_gets_the_output_of_a_local_type_as_json(shared, start, connect, inbox):
    own = start(store=shared)
    connect(shared).subscribe(inbox)
    own('{"x": 1}', output=Point)
    assert inbox.result().output == {"x": 1}


def test_errors_come_back_as_our_own_classes(shared, start, connect, inbox):
    def missing(request):
        raise ModelUnavailableError("there is no such model")

    start(ScriptedModel(missing), store=shared)
    agent = connect(shared)
    with pytest.raises(EventLoopError, match="no such model") as raised:
        agent("hello")
    assert type(raised.value.__cause__) is ModelUnavailableError and not raised.value.result.final
    with pytest.raises(BusyError) as raised:
        agent.forget("default")
    assert raised.value.conversations == ("default",)


def test_images_cross_both_ways(shared, start, connect, inbox):
    shown, delivered = picture("red"), picture("blue")
    start(store=shared, tools=[later])
    agent = connect(shared)
    agent.supervisor.tell(Prompt("call later", reply_to=inbox, images=[shown]))
    agent.deliver(inbox.take(events.ResultNeeded).tool_use_id, delivered)
    assert first_result(inbox.result()).images == (delivered,)
    assert [agent.image(each).data for each in (shown, delivered)] == [shown.data, delivered.data]


def test_asyncio(shared, start, stuck, hang):
    own = start(store=shared, tools=[stuck])

    async def main():
        async with Agent.connect(shared) as agent:
            many = (agent.invoke_async(f"{n}", conversation=f"c{n}") for n in range(20))
            assert [each.text for each in await asyncio.gather(*many)] == list(map(str, range(20)))
            task = asyncio.create_task(agent.invoke_async("call stuck"))
            await asyncio.to_thread(hang.reached)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    assert until(lambda: own.runs("default")[0].result).reason == "cancelled"


def test_leaving_cancels_only_a_run_that_nobody_else_follows(shared, start, connect, inbox):
    own, agent = start(store=shared, tools=[gated]), connect(shared)
    for name in "alone", "followed":
        with contextlib.closing(agent.stream("call gated", conversation=name, run_id="r")) as run:
            asked = next(e for e in run if isinstance(e, events.ApprovalNeeded))
            if name == "followed":
                own.supervisor.tell(Prompt(None, name, inbox, "r"))
                inbox.take(events.ApprovalNeeded)
    assert agent.runs("alone")[0].result.reason == "cancelled"
    assert agent.decide(asked.approval_id, True) == "applied" and inbox.result().text == "did "


def test_a_subscriber_hears_each_event_once_until_it_unsubscribes(shared, start, connect, inbox):
    own, agent = start(store=shared), connect(shared)
    agent.subscribe(inbox)
    agent.subscribe(inbox, "default", states=True)
    own("one")
    assert inbox.result().text == "one" and inbox.all(events.StateChanged)
    agent.unsubscribe(inbox)
    agent("two")
    assert len(inbox.all(events.Accepted)) == len(inbox.all(events.Terminal)) == 1


def test_disconnecting_ends_the_wait_and_not_the_run(shared, start, inbox, stuck, hang):
    own = start(store=shared, tools=[stuck])
    with Agent.connect(shared) as agent:
        agent.supervisor.tell(Prompt("call stuck", reply_to=inbox, run_id="r"))
        agent.supervisor.tell(Prompt("told and left"))
    assert (ending := inbox.result()).reason == "shutdown" and not ending.final
    hang.release()
    assert own(run_id="r").text == "released" and own("next").text == "next"
    assert [run.text for run in own.runs()] == ["call stuck", "told and left", "next"]
    with pytest.raises(RefusedError, match="shut down"):
        agent.status()


def test_a_drain_waits_for_the_clients_own_runs(shared, start, connect, inbox):
    own, agent = start(store=shared), connect(shared)
    agent.supervisor.tell(Prompt("hello", reply_to=inbox))
    assert isinstance(agent.supervisor.ask(Shutdown(drain=90)), Done)
    assert inbox.result().text == "hello" and own.status().accepting


def test_what_cannot_cross_is_refused_with_the_remedy(store, start, connect, monkeypatch):
    start(store=store, tools=[gated])
    agent = connect(store)
    for change in (
        lambda: agent.tools.add(later),
        lambda: agent.tools.remove("gated"),
        lambda: agent.hooks.add(hook(hooks.BeforeInvocationEvent)(lambda event: None)),
    ):
        with pytest.raises(RefusedError, match="daemon's own agent"):
            change()
    with pytest.raises(RefusedError, match="MessageAdded"):
        agent.subscribe(Inbox(), deltas=True)
    agent("x" * 3000)
    monkeypatch.setattr(encoding, "MAX_LETTER_BYTES", 5000)
    with pytest.raises(EventLoopError, match="less at once"):
        agent("x" * 6000)
    with pytest.raises(RefusedError, match="less at once"):
        agent.history()


def test_a_command_of_another_release_is_refused(store, start, connect, monkeypatch):
    start(store=store)
    agent, pack = connect(store), encoding.pack
    monkeypatch.setattr(encoding, "pack", lambda message: encoding.Packed("Novelty", {}))
    with pytest.raises(RefusedError, match="same release"):
        agent.status()
    with pytest.raises(EventLoopError, match="same release"):
        agent("hello")
    monkeypatch.setattr(encoding, "pack", pack)
    assert agent("hello").text == "hello"


def test_tools_see_the_daemons_context_variables(store, start, connect):
    where = contextvars.ContextVar("where")
    where.set("daemon")
    start(store=store, tools=[tool(name="where")(lambda: where.get())])
    where.set("client")
    assert connect(store)("call where").text == "daemon"


def test_with_no_daemon_it_says_so_and_leaves_nothing(shared, start, tmp_path):
    threads, files = set(threading.enumerate()), descriptors()
    with pytest.raises(NoDaemonError, match="no store"):
        Agent.connect(shared)
    assert not list(tmp_path.iterdir())
    if isinstance(shared, str):
        assert execute(shared, "SELECT to_regnamespace('loopl')") == [(None,)]
    start(store=shared).shutdown()
    with pytest.raises(NoDaemonError, match="no daemon runs"):
        Agent.connect(shared)
    until(lambda: set(threading.enumerate()) <= threads and descriptors() <= files)


def test_a_store_in_memory_has_no_channel(start):
    before = set(threading.enumerate())
    start()
    assert "loopl-channel" not in {each.name for each in set(threading.enumerate()) - before}
    with pytest.raises(NoDaemonError, match="in memory"):
        Agent.connect(":memory:")


def test_every_field_of_every_message_can_cross():
    kinds = [kind for kind in encoding.KINDS.values() if kind is not Prompt]
    assert len([encoding._decoder(t) for kind in kinds for t in encoding._types(kind).values()])
