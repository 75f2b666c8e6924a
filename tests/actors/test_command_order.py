"""A `Decide` or `Resume` keeps its place while the store says which conversation it is for."""

import pytest

from loopl_actors import (
    Approvals,
    Decide,
    Decided,
    GetApprovals,
    Prompt,
    Refused,
    ReplaceMessages,
    Resume,
    Runs,
    Stop,
    events,
    tool,
)
from loopl_actors.protocol.queries import FindUnfinished, LocateWait
from loopl_actors.storage.sqlite.store import SQLiteStore
from tests.soak.kit import Hang


@tool(needs_approval=True)
def deploy() -> str:
    return "deployed"


@pytest.fixture
def send_at_once(monkeypatch):
    """Sends commands, all of which the supervisor takes before the store answers a lookup."""

    def send(agent, *commands, meanwhile=lambda: None):
        read = SQLiteStore.read

        def slow(store, query):
            if isinstance(query, LocateWait | FindUnfinished):
                hang()
            return read(store, query)

        with Hang() as hang:
            monkeypatch.setattr(SQLiteStore, "read", slow)
            for command in commands:
                agent.supervisor.tell(command)
            agent.status()
            meanwhile()

    return send


@pytest.fixture(params=["running", "suspended"])
def asking(request, start, store, inbox):
    """An agent whose default conversation waits for an approval, and that approval's id."""
    agent = start(store=store, tools=[deploy])
    agent.supervisor.tell(Prompt("call deploy", reply_to=inbox))
    approval_id = inbox.take(events.ApprovalNeeded).approval_id
    if request.param == "suspended":
        agent.shutdown()
        agent = start(store=store, tools=[deploy])
    return agent, approval_id


def test_a_decision_comes_before_a_later_stop(asking, inbox, send_at_once):
    agent, approval_id = asking
    first, last = Decide(approval_id, False, reply_to=inbox), Decide("other", True, reply_to=inbox)
    send_at_once(agent, first, last, Stop())
    statuses = {each.approval_id: each.status for each in (inbox.take(Decided) for _ in range(2))}
    assert statuses == {approval_id: "applied", "other": "unknown"}


def test_a_decision_comes_after_an_earlier_stop(asking, inbox, send_at_once):
    agent, approval_id = asking
    send_at_once(agent, Decide("other", True), Stop(), Decide(approval_id, True, reply_to=inbox))
    assert inbox.take(Decided).status == "expired"


@pytest.mark.parametrize("asking", ["running"], indirect=True)
def test_a_query_sees_an_earlier_decision(asking, inbox, send_at_once):
    agent, approval_id = asking
    send_at_once(agent, Decide(approval_id, True), GetApprovals(inbox))
    assert inbox.take(Approvals).approvals == ()


@pytest.mark.parametrize("asking", ["suspended"], indirect=True)
def test_a_resume_comes_before_a_later_stop(asking, inbox, send_at_once):
    send_at_once(asking[0], Resume(reply_to=inbox), Stop())
    assert [run.text for run in inbox.take(Runs).runs] == ["call deploy"]
    assert inbox.result().reason == "cancelled"


@pytest.mark.parametrize("lookup", [Decide("other", True), Resume()])
def test_a_lookup_does_not_hold_up_another_conversation(
    start, store, stuck, hang, inbox, send_at_once, lookup
):
    agent = start(store=store, tools=[stuck])
    agent.supervisor.tell(Prompt("call stuck"))
    hang.reached()
    command = ReplaceMessages("default", [], inbox)

    def answered():
        assert inbox.take(Refused).command.conversation == "default"

    send_at_once(agent, lookup, command, meanwhile=answered)
