"""Whose context variables user code sees, and what a caller's leaving does to a run."""

import asyncio
import signal
import sys
import threading

import pytest

from loopl_actors import Agent, Prompt, Resume, Stop, ToolContext, events, hook, trace
from loopl_actors.hooks import AfterInvocationEvent, BeforeInvocationEvent, MessageAddedEvent
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Hang, Inbox, obey, until
from tests.soak.senders import as_user, user
from tests.support import hosts


class Office:
    """Notes who each hook and tool takes the sender to be."""

    def __init__(self, store):
        self.store, self.hang, self.seen, self.said = store, Hang(), {}, []

    def start(self):
        model = ScriptedModel(obey)
        return Agent(model, tools=[self.wait], hooks=[self], store=self.store)

    @hook(BeforeInvocationEvent, MessageAddedEvent, AfterInvocationEvent)
    def note(self, event):
        self.seen.setdefault(event.run_id, set()).add(user.get())
        if isinstance(event, MessageAddedEvent) and event.message.role == "user":
            self.said.append((event.message.text, event.run_id, event.context))

    def wait(self, call: ToolContext) -> str:
        self.seen.setdefault(call.run_id, set()).add(user.get())
        self.hang()
        return "waited"

    def suspend(self, *prompts):
        with self.start() as agent:
            for prompt in prompts:
                as_user(prompt.run_id, agent.supervisor.tell, prompt)
            self.hang.reached()
            until(lambda: len(agent.runs()) == len(prompts))
        self.seen.clear()


@pytest.fixture
def office(tmp_path):
    with (office := Office(tmp_path / "agent.db")).hang:
        yield office


ADMIN, GUEST = Prompt("call wait", run_id="admin"), Prompt("hello", run_id="guest")


def test_a_steering_prompt_keeps_its_own_sender(office):
    inbox = Inbox()
    with office.start() as agent:
        as_user("admin", agent.supervisor.tell, ADMIN)
        office.hang.reached()
        steer = Prompt("hello", reply_to=inbox, run_id="guest", if_busy="steer")
        as_user("guest", agent.supervisor.tell, steer)
        inbox.take(events.Accepted)
        office.hang.release()
        assert inbox.result().run_id == "admin"
    assert office.seen == {"admin": {"admin"}, "guest": {"guest"}}


@pytest.mark.parametrize(
    ("command", "admin", "guest"),
    [
        (ADMIN, "sender", "start"),
        (GUEST, "start", "sender"),
        (Prompt("other words", run_id="guest"), "start", "start"),
        (Prompt("hello", run_id="guest", context="another"), "start", "start"),
        (Prompt("new", run_id="new"), "start", "start"),
        (Prompt("new", run_id="new", if_busy="replace"), "start", "start"),
        (Stop(), "start", None),
        (Resume(), "sender", "sender"),
    ],
)
def test_after_a_restart_no_run_takes_the_sender_of_another(office, command, admin, guest):
    office.suspend(ADMIN, GUEST)
    with as_user("start", office.start) as agent:
        as_user("sender", agent.supervisor.tell, command)
        until(lambda: all(run.result for run in agent.runs()))
    assert (office.seen["admin"], office.seen.get("guest", {None})) == ({admin}, {guest})


def test_the_messages_that_close_suspended_runs_are_announced_as_their_senders(office):
    office.suspend(
        Prompt("call wait", run_id="a", context="alice"),
        Prompt("hers", run_id="c", context="carol"),
    )
    with office.start() as agent:
        agent("his", run_id="b", context="bob", if_busy="replace")
    assert office.said == [
        ("call wait", "a", "alice"),
        ("", "a", "alice"),
        ("hers", "c", "carol"),
        ("his", "b", "bob"),
    ]


@pytest.mark.parametrize("if_busy", ["queue", "replace"])
def test_tracing_does_not_change_what_the_model_sees(tmp_path, if_busy):
    def window(traced):
        with (office := Office(tmp_path / f"{traced}.db")).hang:
            office.suspend(ADMIN, GUEST)
        with Agent(ScriptedModel(obey), store=office.store) as agent:
            if traced:
                trace(agent)
            agent("new", if_busy=if_busy)
            return [message.text for message in agent.messages()]

    assert window(True) == window(False) and "hello" in window("again")


def follow(agent, **options):
    stream = agent.stream("call wait", **{"run_id": "r"} | options)
    assert isinstance(next(stream), events.Accepted)
    return stream


@pytest.mark.parametrize(
    ("second", "leaving", "reason"),
    [
        ({}, [0], None),
        ({}, [1], None),
        ({}, [0, 1], None),
        ({}, [1, 0], "cancelled"),
        ({"run_id": "guest", "if_busy": "steer"}, [0], None),
        ({"run_id": "behind"}, [0], "cancelled"),
    ],
)
def test_leaving_cancels_only_a_run_of_ones_own_that_nobody_follows(
    office, second, leaving, reason
):
    with office.start() as agent:
        streams = [follow(agent), follow(agent, **second)]
        for index in leaving:
            streams[index].close()
        agent.messages()
        office.hang.release()
        assert until(lambda: agent.runs(run_id="r")[0].result).reason == reason


@pytest.mark.parametrize("text", [hosts.GATED, hosts.DELEGATED], ids=["own", "sub-agent's"])
def test_a_retry_hears_of_the_approval_that_its_run_waits_for(tmp_path, text):
    with hosts.office(tmp_path / "agent.db") as agent:
        agent.supervisor.tell(Prompt(text, reply_to=(first := Inbox()), run_id="r"))
        asked = first.take(events.ApprovalNeeded)
        agent.supervisor.tell(Prompt(text, reply_to=(retry := Inbox()), run_id="r"))
        assert retry.take(events.ApprovalNeeded) == asked


def test_leaving_a_run_that_one_only_woke_does_not_cancel_it(office):
    office.suspend(Prompt("call wait", run_id="first"), Prompt("call wait", run_id="r"))
    with office.start() as agent:
        follow(agent).close()
        office.hang.reached()
        office.hang.release()
        assert until(lambda: agent.runs(run_id="r")[0].result).text == "waited"


@pytest.mark.parametrize(
    "wait",
    [
        lambda agent: agent("call wait"),
        lambda agent: list(agent.stream("call wait")),
        lambda agent: asyncio.run(agent.invoke_async("call wait")),
    ],
    ids=["call", "stream", "asyncio"],
)
def test_a_process_that_is_told_to_exit_suspends_its_run(office, wait):
    handled, main = [], threading.main_thread().ident

    def exit_once(*_):
        if not handled:
            handled.append(True)
            sys.exit()

    def terminate():
        """Python overlooks a signal that comes just as it begins to wait, so it is repeated."""
        office.hang.reached()
        until(lambda: handled or signal.pthread_kill(main, signal.SIGUSR1))

    before = signal.signal(signal.SIGUSR1, exit_once)
    (sender := threading.Thread(target=terminate)).start()
    try:
        with pytest.raises(SystemExit), office.start() as agent:
            wait(agent)
    finally:
        handled.append(True)
        sender.join()
        signal.signal(signal.SIGUSR1, before)
    with office.start() as agent:
        assert [run.state for run in agent.runs()] == ["suspended"]
