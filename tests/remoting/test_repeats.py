"""A command whose answer is lost takes effect once, and leaves alone what came after it."""

import threading
import time

import pytest

from loopl_actors import (
    Decide,
    Decided,
    Deferred,
    Deliver,
    Delivered,
    Done,
    Forget,
    ForgetNotes,
    Message,
    NoDaemonError,
    Prompt,
    Refused,
    ReplaceMessages,
    Schedule,
    Schedules,
    Shutdown,
    Stop,
    Unschedule,
    events,
    hook,
    hooks,
)
from loopl_actors.actors import stopping
from loopl_actors.storage.channel import Letter, Lost
from loopl_actors.storage.postgres.store import PostgresStore
from tests.remoting.test_connect import gated
from tests.soak.kit import PATIENCE_S, Inbox, until, until_parked
from tests.support.postgres import execute


def later() -> Deferred:
    """Answer later."""
    return Deferred()


class Outage:
    """An agent misses the letters that come to it, and is told of a loss when the block ends."""

    def __init__(self, agent):
        self._channel = agent.supervisor._actor_weakref()._remoting._channel
        self._post, self._senders, self._missed = self._channel._post, set(), threading.Event()

    def __enter__(self):
        self._channel._post = self._drop
        return self

    def _drop(self, notice):
        if isinstance(notice, Letter):
            self._senders.add(notice.sender)
            self._missed.set()
        else:
            self._post(notice)

    def until_missed(self):
        assert self._missed.wait(PATIENCE_S)

    def __exit__(self, *raised):
        self._channel._post = self._post
        for sender in list(self._senders):
            self._post(Lost(sender))


def send(agent, text, **options):
    agent.supervisor.tell(Prompt(text, reply_to=(inbox := Inbox()), **options))
    return inbox


@pytest.fixture(params=["sqlite client", "postgres client", "replica"])
def route(request):
    """Whether the sender is a replica, and the store, which has to outlast the agents."""
    fixture = "store" if "sqlite" in request.param else "postgres_url"
    return request.param == "replica", request.getfixturevalue(fixture)


@pytest.fixture
def pair(route, start, connect):
    """Starts a daemon, and a client or a replica whose commands go to that one."""
    is_replica, store = route

    def pair(**parts):
        parts |= {"store": store, "tools": [gated, later]}
        return start(**parts), start(**parts) if is_replica else connect(store)

    return pair


def test_a_stop_spares_the_prompts_that_came_after_it(pair):
    owner, sender = pair()
    earlier = [send(owner, "call gated") for _ in range(3)]
    earlier[0].take(events.ApprovalNeeded), earlier[-1].take(events.Accepted)
    with Outage(sender) as outage:
        sender.supervisor.tell(Stop())
        outage.until_missed()
        assert [each.result().reason for each in earlier] == ["cancelled"] * 3
        asked = (after := send(owner, "call gated")).take(events.ApprovalNeeded)
    assert sender.decide(asked.approval_id, True) == "applied"
    assert after.result().text == "did "


def test_a_stop_that_never_arrived_cancels_what_came_before_it_and_no_more(pair):
    owner, sender = pair()
    earlier = [send(owner, "call gated") for _ in range(3)]
    earlier[0].take(events.ApprovalNeeded), earlier[-1].take(events.Accepted)
    with Outage(owner) as outage:
        sender.supervisor.tell(Stop())
        outage.until_missed()
        (after := send(owner, "Later.")).take(events.Accepted)
    sender.supervisor.tell(Lost(None))
    assert [each.result().reason for each in earlier] == ["cancelled"] * 3
    assert after.result().text == "Later."
    said = [each.text for each in owner.history() if each.role == "user" and each.text]
    assert said == ["call gated", "Later."]


@pytest.mark.parametrize("status", ["applied", "expired"])
@pytest.mark.parametrize("kind", [Decide, Deliver])
def test_a_decision_or_a_result_gets_the_answer_that_was_lost(pair, inbox, kind, status):
    owner, sender = pair()
    run = send(owner, "call gated" if kind is Decide else "call later")
    asked = run.take(events.ApprovalNeeded | events.ResultNeeded)
    arguments = (asked.approval_id, True) if kind is Decide else (asked.tool_use_id, "did ")
    send(owner, "call gated").take(events.Accepted)  # The conversation keeps its owner.
    if status == "expired":
        owner.supervisor.ask(kind(*arguments))
    with Outage(sender) as outage:
        sender.supervisor.tell(kind(*arguments, reply_to=inbox))
        outage.until_missed()
        assert run.result().text == "did "
    answer = inbox.take()
    assert isinstance(answer, Decided | Delivered) and answer.status == status
    assert sender.supervisor.ask(kind(*arguments)).status == "expired"


def test_a_result_is_not_given_to_the_calls_next_attempt(pair, inbox):
    @hook(hooks.AfterToolCallEvent)
    def retry(event):
        event.retry = event.result.content == "red"

    owner, sender = pair(hooks=[retry])
    call = (run := send(owner, "call later")).take(events.ResultNeeded).tool_use_id
    with Outage(sender) as outage:
        sender.supervisor.tell(Deliver(call, "red", reply_to=inbox))
        outage.until_missed()
        run.take(events.ResultNeeded)
    assert inbox.take() == Delivered(call, "applied")
    until(owner.pending)
    assert sender.deliver(call, "green") == "applied" and run.result().text == "green"
    assert len(run.all(events.ToolStarted)) == 2


def test_a_window_is_replaced_once(shared, start, connect, inbox):
    own, agent = start(store=shared), connect(shared)
    with Outage(agent) as outage:
        agent.supervisor.tell(command := ReplaceMessages("default", [], inbox))
        outage.until_missed()
        own("Later.")
    assert inbox.take() == Done(command)
    assert [message.text for message in own.messages()] == ["Later."] * 2


def test_a_replica_answers_with_the_command_that_it_was_sent(postgres_url, start, inbox):
    command = ReplaceMessages("default", [Message("user", "Hello.")], inbox)
    start(store=postgres_url).supervisor.tell(command)
    assert inbox.take() == Done(command)


@pytest.mark.parametrize(
    "command",
    [
        lambda inbox: Forget("default", inbox),
        lambda inbox: ForgetNotes("ana", inbox),
        lambda inbox: Unschedule("s", inbox),
        lambda inbox: Schedule("Earlier.", reply_to=inbox, schedule_id="s", every=3600),
    ],
    ids=["Forget", "ForgetNotes", "Unschedule", "Schedule"],
)
def test_what_could_erase_later_work_is_not_sent_again(shared, start, connect, inbox, command):
    own, agent = start(store=shared), connect(shared)
    with Outage(agent) as outage:
        agent.supervisor.tell(command(inbox))
        outage.until_missed()
        own("Later.")
        own.schedule("Later.", schedule_id="s", every=3600)
    answer = inbox.take()
    assert isinstance(answer, Refused) and isinstance(answer.error, NoDaemonError)
    assert "may or may not" in str(answer.error)
    assert len(agent.history()) == 2 and [each.text for each in agent.schedules()] == ["Later."]


def test_an_accepted_prompt_does_not_run_again_once_it_is_forgotten(shared, start, connect):
    own, agent = start(store=shared, tools=[gated]), connect(shared)
    asked = (run := send(agent, "call gated")).take(events.ApprovalNeeded)
    with Outage(agent) as outage:
        own.decide(asked.approval_id, True)
        until(lambda: own.runs()[0].result)
        own.forget("default")
        outage.until_missed()
    assert isinstance(run.take(events.ApprovalNeeded | events.Terminal), events.Terminal)


def test_nor_does_a_prompt_whose_sender_follows_no_events(shared, start, connect):
    own, agent = start(store=shared, tools=[gated]), connect(shared)
    result = agent.supervisor.ask(Prompt("call gated"), block=False)
    (asked,) = until(agent.approvals)
    agent.runs("default")  # Its answer comes after the run's `Accepted`.
    with Outage(agent) as outage:
        own.decide(asked.approval_id, True)
        until(lambda: own.runs()[0].result)
        own.forget("default")
        outage.until_missed()
    assert (
        agent.runs("default") == [] and result.get(timeout=PATIENCE_S).result.outcome != "answered"
    )


@pytest.mark.parametrize("kind", [Forget, ForgetNotes])
def test_what_a_shutdown_cuts_short_is_not_erased_again(
    postgres_url, start, connect, inbox, monkeypatch, kind
):
    scrubbing = threading.Event()

    def endless(store):
        scrubbing.set()
        while True:
            yield time.sleep(0.01)

    first, agent = start(store=postgres_url), connect(postgres_url)
    first("Earlier.")
    with monkeypatch.context() as patch:
        patch.setattr(PostgresStore, "scrub", endless)
        agent.supervisor.tell(kind("default", inbox))
        assert scrubbing.wait(PATIENCE_S)
    (second := start(store=postgres_url))("Later.", conversation="default")
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "CLOSE_TIMEOUT_S", 0)
        first.shutdown()
    assert "may have been erased" in str(inbox.take(Refused | Done).error)
    assert second.history()[-1].text == "Later."


def test_a_command_that_the_only_daemon_turns_away_has_no_daemon(
    store, start, connect, stuck, hang
):
    own, agent = start(store=store, tools=[stuck]), connect(store)
    send(own, "call stuck")
    hang.reached()
    own.supervisor.tell(Shutdown(drain=PATIENCE_S))
    assert not own.status().accepting
    with pytest.raises(NoDaemonError, match="shutting down"):
        agent.forget("other")
    hang.release()


@pytest.mark.parametrize("meanwhile", [[], ["Later."]])
@pytest.mark.parametrize("removes", [True, False])
def test_a_replica_changes_a_schedule_once(postgres_url, start, inbox, removes, meanwhile):
    owner, sender = (start(store=postgres_url, tools=[gated]) for _ in range(2))
    send(owner, "call gated").take(events.ApprovalNeeded)
    owner.schedule("First.", schedule_id="s", every=3600)
    second = Schedule("Second.", reply_to=inbox, schedule_id="s", every=3600)
    with Outage(sender) as outage:
        sender.supervisor.tell(Unschedule("s", inbox) if removes else second)
        outage.until_missed()
        for text in meanwhile:
            owner.schedule(text, schedule_id="s", every=3600)
    assert [each.text for each in inbox.take(Schedules).schedules] == [
        "First." if removes else "Second."
    ]
    assert [each.text for each in owner.schedules()] == (meanwhile or ["Second."] * (not removes))


def test_a_former_owners_stop_cancels_what_came_before_it_and_no_more(
    postgres_url, start, hang, monkeypatch
):
    a, b = (start(store=postgres_url, tools=[gated, later]) for _ in range(2))
    (first := send(a, "call gated")).take(events.ApprovalNeeded)
    until_parked(a)
    commit, first_call = PostgresStore.commit, iter([True])

    def held_up(store, batches):
        if next(first_call, False):
            hang()
        return commit(store, batches)

    monkeypatch.setattr(PostgresStore, "commit", held_up)
    unstored = send(a, "call gated")
    hang.reached()
    a.stop()
    a.status()
    execute(postgres_url, "UPDATE loopl.owners SET owner = ''")
    (after := send(b, "Later.")).take(events.Accepted)
    hang.release()
    assert (first.result().reason, unstored.result().reason) == ("cancelled", "cancelled")
    assert after.result().text == "Later."


def test_a_connected_stop_returns_once_it_is_stored(shared, start, connect):
    own, agent = start(store=shared, tools=[gated]), connect(shared)
    send(own, "call gated").take(events.ApprovalNeeded)
    send(own, "Queued.", run_id="queued").take(events.Accepted)
    agent.stop(run_id="queued")
    assert own.runs(run_id="queued")[0].result.reason == "cancelled"


def test_subscribe_returns_once_every_daemon_has_it(postgres_url, start, connect, inbox):
    daemons, agent = [start(store=postgres_url) for _ in range(3)], connect(postgres_url)
    agent.subscribe(inbox)
    for number, daemon in enumerate(daemons):
        daemon("Hello.", conversation=f"c{number}")
    assert {inbox.result().conversation for _ in daemons} == {"c0", "c1", "c2"}
