"""What a schedule's ticks leave in the store slows neither the next tick nor housekeeping."""

import contextlib
import math

import pytest

from loopl_actors import Deferred, ToolContext, events, sub_agent, tool
from loopl_actors.protocol import queries
from loopl_actors.storage import erase, open_store
from loopl_actors.testing import VirtualClock
from tests.soak.kit import Inbox

FEW, MANY = 10, 40


@tool(needs_approval=True)
def build(ctx: ToolContext) -> Deferred:
    """Start a build."""
    return Deferred()


@pytest.fixture
def ticked(start, tmp_path):
    """Opens a store in which each of so many ticks has left a sub-agent, waits and decisions."""

    def ticked(ticks):
        path, clock = tmp_path / f"{ticks}.db", VirtualClock()
        helper = sub_agent("helper", "Help.", tools=[build], needs_approval=True)
        with start(tools=[helper], store=path, clock=clock) as agent:
            agent.subscribe(inbox := Inbox(), "default")
            agent.schedule('call helper {"task": "call build"}', every=60)
            for _ in range(ticks):
                clock.advance(60)
                for _ in range(2):
                    agent.decide(inbox.take(events.ApprovalNeeded).approval_id, True)
                agent.deliver(inbox.take(events.ResultNeeded).tool_use_id, "green")
                assert inbox.result().text == "green"
            agent.replace_messages("default", [])
        return stack.enter_context(contextlib.closing(open_store(path)))

    with contextlib.ExitStack() as stack:
        yield ticked


def steps(store, query):
    taken = []
    store.read(query)
    store.db.set_progress_handler(lambda: taken.append(1), 1)
    store.read(query)
    return len(taken)


def everyone(store):
    return tuple(each.conversation for each in store.read(queries.FindConversations(math.inf)))


def test_reads_take_as_many_steps_after_many_ticks(ticked):
    few, many = ticked(FEW), ticked(MANY)
    for query in (
        queries.Load("default", "next"),
        queries.FindSchedules("default"),
        queries.FindSchedules(None),
        queries.FindWaits((0, ""), 50),
        queries.FindPending(0, None),
    ):
        assert steps(many, query) == steps(few, query), query
    small, large = (steps(each, queries.FindErasable(everyone(each))) for each in (few, many))
    assert large <= small * MANY / FEW


def test_waits_and_decisions_are_erased_in_steps(ticked, monkeypatch):
    monkeypatch.setattr(erase, "STEP_BYTES", 3 * erase.ROW_BYTES)
    store = ticked(FEW)
    sql = "SELECT (SELECT count(*) FROM waits) + (SELECT count(*) FROM decisions)"
    (left,) = store.db.execute(sql).fetchone()
    for _ in store.erase(store.read(queries.FindErasable(everyone(store)))):
        before, (left,) = left, store.db.execute(sql).fetchone()
        assert before - left <= 4
    assert not left and not everyone(store)
