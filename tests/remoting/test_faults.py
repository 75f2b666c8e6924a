"""Daemons, clients and the database die, freeze and come back."""

import itertools
import os
import signal

import pytest

from loopl_actors import Agent, Decide, GetStatus, NoDaemonError, Prompt, Refused, Resume, events
from loopl_actors.storage import channel
from loopl_actors.storage.postgres import channel as postgres_channel, database
from tests.remoting.test_connect import gated
from tests.soak.kit import Inbox, until
from tests.support.hosts import GATED
from tests.support.postgres import cut_connections, execute
from tests.support.proxy import Proxy

SLOW = 'call send_slowly {"note": "once"}'


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr(postgres_channel, "GRACE_S", 0)


def count(url, table):
    return execute(url, f"SELECT count(*) FROM loopl.{table}")[0][0]


def freeze(process):
    """Some of its threads may run on for a moment after the signal is sent."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def served(agent):
    """The recipients in other processes that a daemon keeps, which no command can tell."""
    return agent.supervisor._actor_weakref()._remoting._server._relays


@pytest.mark.parametrize(
    ("how", "reason"), [(signal.SIGKILL, "no_daemon"), (signal.SIGTERM, "shutdown")]
)
def test_with_its_only_daemon_gone_a_prompt_ends_once_and_can_be_sent_again(
    shared, daemon, connect, inbox, notes, no_grace, how, reason
):
    process, agent = daemon(shared), connect(shared)
    agent.subscribe(subscriber := Inbox())
    agent.supervisor.tell(Prompt(SLOW, reply_to=inbox, run_id="r"))
    until(notes.read_text)
    process.send_signal(how)
    assert (ending := inbox.result()).reason == reason and not ending.final
    process.wait()
    assert not subscriber.take(events.EventsMissed).connected
    with pytest.raises(NoDaemonError, match="no daemon runs"):
        agent.stop()

    daemon(shared)
    assert "may or may not have run" in agent(SLOW, run_id="r").text
    assert subscriber.take(events.EventsMissed).connected and subscriber.result().final
    assert notes.read_text() == "once\n" and len(inbox.all(events.Terminal)) == 1


def test_each_run_of_a_resume_ends_when_the_daemon_dies(store, start, daemon, connect, inbox):
    with start(store=store, tools=[gated]) as first:
        for name in "a", "b":
            first.supervisor.tell(Prompt(GATED, name, earlier := Inbox()))
            earlier.take(events.ApprovalNeeded)
    process = daemon(store)
    connect(store).supervisor.tell(Resume(reply_to=inbox))
    inbox.take(events.ApprovalNeeded)
    process.kill()
    endings = {(each.conversation, each.reason) for each in (inbox.result(), inbox.result())}
    assert endings == {("a", "no_daemon"), ("b", "no_daemon")}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_another_daemon_goes_on_with_the_prompts_in_order(
    postgres_url, daemon, connect, inbox, notes, how
):
    first, agent = daemon(postgres_url), connect(postgres_url)
    texts = [GATED, *(f'call send {{"note": "{n}"}}' for n in range(3))]
    for text in texts:
        agent.supervisor.tell(Prompt(text, reply_to=inbox))
    asked = inbox.take(events.ApprovalNeeded)
    until(lambda: len(inbox.all(events.Accepted)) == 4)
    daemon(postgres_url)
    first.send_signal(how)
    first.wait()
    assert agent.decide(asked.approval_id, True) == "applied"
    assert [inbox.result().text for _ in texts] == ["sent"] * 4
    assert notes.read_text().split() == ["once", "0", "1", "2"]
    assert len(inbox.all(events.Accepted)) == 4 and inbox.all(events.ApprovalNeeded) == [asked]


def test_a_stop_outlives_the_daemon_that_never_stored_it(postgres_url, daemon, connect, inbox):
    first, agent = daemon(postgres_url), connect(postgres_url)
    agent.supervisor.tell(Prompt(GATED, reply_to=inbox))
    inbox.take(events.ApprovalNeeded)
    daemon(postgres_url)
    first.kill()
    agent.stop()
    assert inbox.result().reason == "cancelled"


def test_a_frozen_daemon_never_runs_what_was_given_up(
    shared, daemon, connect, inbox, notes, no_grace, monkeypatch
):
    process, agent = daemon(shared), connect(shared)
    agent.supervisor.tell(Prompt(GATED, reply_to=inbox))
    asked = inbox.take(events.ApprovalNeeded)
    freeze(process)
    with monkeypatch.context() as patch:
        patch.setattr(channel, "SILENCE_S", 0)
        agent.supervisor.tell(Decide(asked.approval_id, True, reply_to=inbox))
        assert inbox.result().reason == "no_daemon"
        assert isinstance(inbox.take(Refused).error, NoDaemonError)
    process.send_signal(signal.SIGCONT)
    assert until(lambda: answers(agent)) and agent.approvals() == [asked]
    assert not notes.read_text()


def answers(agent):
    try:
        return agent.status()
    except NoDaemonError:
        return None


def test_the_run_of_a_client_that_dies_goes_on_and_nothing_is_kept_of_the_client(
    shared, start, program, inbox
):
    own = start(store=shared, tools=[gated])
    client = program("follow", shared, GATED)
    assert client.stdout.readline() == "Accepted\n" and served(own)
    client.kill()
    until(lambda: not served(own))
    own.subscribe(inbox)
    own.decide(until(own.approvals)[0].approval_id, True)
    assert inbox.result().text == "did once"
    if isinstance(shared, str):
        assert (count(shared, "peers"), count(shared, "letters")) == (1, 0)


def test_a_frozen_client_is_cut_off_and_catches_up_when_it_wakes(
    shared, start, program, monkeypatch
):
    own = start(store=shared, tools=[gated])
    client = program("follow", shared, GATED)
    assert [client.stdout.readline() for _ in range(2)] == ["Accepted\n", "ApprovalNeeded\n"]
    freeze(client)
    with monkeypatch.context() as patch:
        patch.setattr(channel, "MAX_LAG_S", 0.1)
        for _ in range(200):  # More than a socket holds.
            own("secret " * 300, conversation="watched")
            own.replace_messages("watched", [])
        own.forget("watched")
        if isinstance(shared, str):
            assert count(shared, "letters") == 0
        until(lambda: not served(own))
    own.decide(own.approvals()[0].approval_id, True)
    client.send_signal(signal.SIGCONT)
    told = client.stdout.read().splitlines()
    assert told[-3:] == ["EventsMissed", "EventsMissed", "did once"]
    assert "ApprovalNeeded" not in told


@pytest.mark.parametrize("fault", ["cut", "fast", "immediate"])
def test_a_database_that_goes_away_is_waited_for(
    postgres_server, postgres_url, start, connect, inbox, monkeypatch, fault
):
    monkeypatch.setattr(postgres_channel, "GRACE_S", 90)
    start(store=postgres_url, tools=[gated])
    agent = connect(postgres_url)
    agent.supervisor.tell(Prompt(GATED, reply_to=inbox))
    asked = inbox.take(events.ApprovalNeeded)
    cut_connections(postgres_url) if fault == "cut" else postgres_server.stop(fault)
    agent.supervisor.tell(Decide(asked.approval_id, True, reply_to=Inbox()))
    postgres_server.start()
    assert inbox.result().text == "did once" and len(inbox.all(events.Accepted)) == 1


def test_a_database_that_stays_away_ends_the_wait(
    postgres_server, postgres_url, daemon, connect, monkeypatch
):
    monkeypatch.setattr(postgres_channel, "OUTAGE_S", 0)
    daemon(postgres_url)
    agent = connect(postgres_url)
    postgres_server.stop()
    with pytest.raises(NoDaemonError, match="check the server") as raised:
        agent.status()
    assert postgres_server.password not in str(raised.value)


def test_a_connection_that_stays_open_and_never_answers_is_replaced(
    postgres_server, postgres_url, start, connect, inbox, hang, monkeypatch
):
    monkeypatch.setattr(postgres_channel, "GRACE_S", 90)
    start(store=postgres_url)
    with Proxy(postgres_server, postgres_url) as proxy:
        agent, chunks = connect(proxy.url), itertools.count()
        monkeypatch.setattr(database.LimitedConnection, "patience", 1)
        proxy.to_client = lambda chunk: chunk if next(chunks) else hang()
        agent.supervisor.tell(GetStatus(inbox))
        assert inbox.take().accepting


def test_a_subscriber_hears_every_daemon(postgres_url, start, inbox):
    first = start(store=postgres_url)
    with Agent.connect(postgres_url) as agent:
        agent.subscribe(inbox)
        second = start(store=postgres_url)
        until(lambda: served(second))
        first("one", conversation="a"), second("two", conversation="b")
        assert {inbox.result().text, inbox.result().text} == {"one", "two"}
