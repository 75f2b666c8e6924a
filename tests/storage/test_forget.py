"""Forgetting many conversations, whole families, and the cost of work on a large store."""

import contextlib
import sqlite3

import pytest

from loopl_actors import (
    Agent,
    BusyError,
    Done,
    Forget,
    Message,
    Prompt,
    Stop,
    events,
    hook,
    sub_agent,
    tool,
)
from loopl_actors.hooks import BeforeInvocationEvent
from loopl_actors.protocol import queries, records
from loopl_actors.storage import erase, open_store
from loopl_actors.storage.sqlite import scrub
from loopl_actors.testing import ScriptedModel
from tests.soak import forgets
from tests.soak.kit import Inbox, obey, until
from tests.support.hosts import DELEGATED, GATED, office
from tests.support.lookups import on_disk


def names(agent):
    return sorted(info.conversation for info in agent.conversations())


def test_the_retention_line_erases_what_it_can_and_names_the_rest(store, inbox):
    def retain(seconds):
        agent.forget(*(c.conversation for c in agent.conversations(idle_for=seconds)))

    with office(store) as agent:
        agent.supervisor.tell(Prompt(GATED, "suspended", inbox))
        inbox.take(events.ApprovalNeeded)
    with office(store) as agent:
        agent("hello", conversation="a")
        agent.supervisor.tell(Prompt(GATED, "running", inbox))
        inbox.take(events.ApprovalNeeded)
        agent("hello", conversation="z")
        retain(30 * 86400)
        assert len(names(agent)) == 4
        with pytest.raises(BusyError, match="'running', 'suspended'") as raised:
            retain(0)
        assert names(agent) == list(raised.value.conversations) == ["running", "suspended"]


def test_many_commands_share_one_pass_over_the_file(start, store, inbox, monkeypatch):
    agent, passes, steps = start(store=store), [], scrub.steps
    monkeypatch.setattr(scrub, "steps", lambda file: passes.append(1) or steps(file))
    forgetting = [f"c{number}" for number in range(300)]
    for name in forgetting:
        agent.supervisor.tell(Prompt("hello", name, inbox))
    for _ in forgetting:
        inbox.result()

    class Sender:
        """Sends from the supervisor's thread, so that all the commands are there at once."""

        def tell(self, event):
            for name in forgetting if isinstance(event, events.Terminal) else ():
                agent.supervisor.tell(Forget(name, inbox))

    agent("hello", reply_to=Sender())
    for _ in forgetting:
        inbox.take(Done)
    assert names(agent) == ["default"] and len(passes) == 1


@pytest.mark.parametrize("in_file", [True, False])
def test_a_prompt_that_follows_a_forget_starts_anew(start, store, inbox, in_file):
    agent = start(store=store if in_file else None)
    for _ in range(10):
        agent("old")
        for command in (Forget("default", inbox), Prompt("new", reply_to=inbox)):
            agent.supervisor.tell(command)
        assert inbox.result().text == "new"
        assert [message.text for message in agent.history()] == ["new", "new"]
    until(lambda: len(inbox.all(Done)) == 10)


def test_stop_then_forget_takes_a_sub_agent_that_is_just_starting(start, store, inbox, hang):
    @hook(BeforeInvocationEvent)
    def slow(event):
        if event.conversation != "default":
            hang()

    agent = start(store=store, tools=[sub_agent("helper", "Help.")], hooks=[slow])
    agent.supervisor.tell(Prompt('call helper {"task": "SECRET"}', reply_to=inbox))
    hang.reached()
    agent.supervisor.tell(Stop())
    with pytest.raises(BusyError):
        agent.forget("default")
    hang.release()
    assert inbox.result().reason == "cancelled"
    agent.forget("default")
    assert b"SECRET" not in on_disk(store)


def test_a_sub_agents_run_names_its_parent(store, inbox):
    with office(store) as agent:
        agent.supervisor.tell(Prompt(DELEGATED, reply_to=inbox, run_id="r"))
        agent.decide(inbox.take(events.ApprovalNeeded).approval_id, True)
        inbox.result()
        parent, child = agent.runs()
        assert (parent.parent, child.parent) == (None, events.RunRef("default", "r"))
        assert (parent.result.metrics.tool_calls, child.result.metrics.tool_calls) == (2, 1)
        first, second = agent.conversations()
        assert (first.parent, second.parent, first.updated) == (None, "default", second.updated)


def test_a_large_conversation_goes_in_steps_that_each_leave_it_valid(store):
    forgets.fill(store, ["large"], 12 * erase.STEP_BYTES)
    with contextlib.closing(open_store(store)) as opened:
        left = []
        for _ in opened.erase(["large"]):
            assert opened.read(queries.Load("large"))[0].window == ()
            left.append(
                len(opened.read(queries.ReadHistory("large")))
                + len(opened.read(queries.FindRuns()))
            )
        assert left == sorted(left, reverse=True) and len(left) > 5 and not left[-1]


def test_a_store_with_pointer_map_pages_is_scrubbed_without_harm(start, store):
    forgets.fill(store, ["GONE", "KEPT"], 100_000)
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM;")
        (agent := start(store=store)).forget("GONE")
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert names(agent) == ["KEPT"] and b"GONE" not in store.read_bytes()


def test_a_store_that_shrinks_as_it_is_erased_goes_on(start, store):
    forgets.fill(store, ["KEPT", "GONE"], 4 * erase.STEP_BYTES)
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.executescript("PRAGMA auto_vacuum = FULL; VACUUM;")
    (agent := start(store=store)).forget("GONE")
    assert names(agent) == ["KEPT"]


def test_a_scrub_writes_only_the_parts_that_have_something_to_zero(store, monkeypatch):
    forgets.fill(store, ["KEPT"], 2 * erase.STEP_BYTES)
    with contextlib.closing(open_store(store)) as opened:
        list(opened.scrub())
        written = []
        monkeypatch.setattr(scrub.os, "pwrite", lambda *arguments: written.append(arguments))
        assert len(list(opened.scrub())) > 1 and not written


def keep(store, revision):
    write = records.KeepMessages((Message("user", "A summary."),))
    store.commit([records.Batch("long", revision + 1, 0, (write,))])


@pytest.mark.parametrize(
    "job",
    [
        keep,
        lambda store, _: store.read(queries.FindRuns("long", limit=1)),
        lambda store, _: store.read(queries.FindRuns(run_id="run-7")),
        lambda store, _: store.read(queries.FindRuns(limit=2, before="5_0")),
        lambda store, _: store.read(queries.FindRuns(limit=2, since=0, until=9e9, before="5_0")),
        lambda store, _: store.read(queries.FindRuns("long", limit=2, since=0, before="5_0")),
        lambda store, _: store.read(queries.FindRuns("long", limit=2, since=9e9)),
        lambda store, _: store.read(queries.FindRuns(limit=2, state="suspended")),
        lambda store, _: store.read(queries.FindRuns("long", state="suspended")),
        lambda store, _: store.read(queries.FindConversations(0)),
        lambda store, _: store.read(queries.FindUnfinished("long")),
        lambda store, _: store.read(queries.FindErasable(("long",))),
        lambda store, _: store.read(queries.Load("none", "run-7")),
        lambda store, _: store.read(queries.FindApprovals(0)),
    ],
    ids=[
        "replace messages",
        "newest run",
        "run by id",
        "last page",
        "last page by time",
        "a conversation's last page by time",
        "none is new",
        "newest suspended",
        "none of a conversation is suspended",
        "none is old",
        "resume one",
        "find family",
        "load",
        "approvals",
    ],
)
def test_a_small_job_takes_as_many_steps_in_a_large_store(job):
    def steps(size):
        with contextlib.closing(open_store(None)) as store:
            store.commit([forgets.turn("long", number, 30) for number in range(size)])
            others = (records.AddRun(records.RunSpec("waiting")),)
            store.commit([records.Batch(f"c{n}", 1, 1, others) for n in range(size)])
            taken = []
            store.db.set_progress_handler(lambda: taken.append(1), 1)
            job(store, size)
            return len(taken)

    assert steps(400) == steps(20)


def test_a_prompt_to_a_sub_agent_outlasts_a_forget_of_its_parent_that_has_begun(store, inbox, hang):
    class Slow(ScriptedModel):
        def forget(self, conversation, store):
            hang()

    gated = tool(name="gated", needs_approval=True)(lambda: "ran")
    with Agent(Slow(obey), tools=[sub_agent("helper", "Help."), gated], store=store) as agent:
        agent('call helper {"task": "hello"}')
        child = agent.runs()[1].conversation
        agent.supervisor.tell(Forget("default", forgotten := Inbox()))
        hang.reached()
        agent.supervisor.tell(Prompt("call gated", child, inbox))
        asked = inbox.take(events.ApprovalNeeded)
        hang.release()
        assert "forget it again" in str(forgotten.take().error)
        assert agent.decide(asked.approval_id, True) == "applied" and inbox.result().text == "ran"
        agent.forget("default")
        assert names(agent) == []
