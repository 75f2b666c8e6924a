"""The death of a child or of the worker is noticed, logged and repaired."""

import os
import signal

import pykka
import pytest

from loopl_actors import AgentConfig, Limits, LocalModel, Prompt, Retry, events
from loopl_actors.runtime.actor import join
from tests.soak.children import CHILDREN, FATAL, kill
from tests.soak.kit import Inbox, running, until


@pytest.mark.parametrize("child", CHILDREN)
def test_a_child_dies_while_a_tool_runs_and_the_run_goes_on(
    start, stuck, hang, inbox, caplog, child
):
    agent = start(tools=[stuck])
    agent.supervisor.tell(Prompt("call stuck", reply_to=inbox))
    hang.reached()
    kill(agent, child)
    hang.release()
    assert inbox.result().text == "released" and len(inbox.all(events.ToolStarted)) == 1
    (line,) = (record.message for record in caplog.records if "child_died" in record.message)
    assert child in line and "no_such_method" in line


@pytest.mark.parametrize("child", CHILDREN)
def test_a_crash_loop_ends_every_run_and_then_the_supervisor(
    start, store, stuck, hang, inbox, caplog, child
):
    agent = start(store=store, tools=[stuck], config=AgentConfig(limits=Limits(max_restarts=2)))
    for text in ("call stuck", "queued"):
        agent.supervisor.tell(Prompt(text, reply_to=inbox))
        inbox.take(events.Accepted)
    hang.reached()
    kill(agent, child)
    kill(agent, child)
    pykka.ActorRegistry.get_by_class_name(child)[-1].tell(FATAL)
    join(agent.supervisor)
    ends = inbox.all(events.ForceStop)
    assert len(ends) == 2 and all(f"{child} died 3 times" in end.result.summary for end in ends)
    assert "supervisor_failed" in caplog.text and not agent.supervisor.is_alive()
    assert [result.outcome for result in start(store=store).resume()] == ["answered"] * 2


def test_a_message_that_is_no_command_is_logged_and_ignored(start, caplog):
    agent = start()
    agent.supervisor.tell(ValueError("x"))
    assert agent("hello").text == "hello" and "not_a_command" in caplog.text


def test_a_bug_in_the_cycle_fails_one_conversation(start, stuck, hang, inbox, monkeypatch):
    agent = start(tools=[stuck])
    agent.supervisor.tell(Prompt("call stuck", reply_to=inbox))
    hang.reached()
    with monkeypatch.context() as patch:
        patch.setattr("loopl_actors.cycle.step.COMMANDS", None)
        assert agent.supervisor.ask(Prompt("hello", "unlucky")).result.reason == "internal_error"
    hang.release()
    assert inbox.result().text == "released"
    assert agent("again", conversation="unlucky").text == "again"


def test_a_worker_that_freezes_is_replaced_and_its_text_discarded(start, tiny_gguf, inbox, caplog):
    model = LocalModel(tiny_gguf, context_length=256, max_tokens=200, seed=0, silence_timeout=3)
    agent = start(model, config=AgentConfig(retry=Retry(initial_delay=0.01)))
    agent.supervisor.tell(Prompt("Tell me a long story.", reply_to=inbox))
    inbox.take(events.Text)
    os.kill(pid := model.pid, signal.SIGSTOP)
    inbox.take(events.Discarded)
    assert "silent" in inbox.take(events.Throttle).cause
    again = len(inbox.seen)
    text = inbox.result().text
    assert text == "".join(e.delta for e in inbox.seen[again:] if isinstance(e, events.Text)) != ""
    assert model.pid != pid and not running(pid) and "worker_failed" in caplog.text


def test_an_idle_worker_unloads_and_comes_back_on_demand(start, tiny_gguf):
    model = LocalModel(tiny_gguf, context_length=256, max_tokens=2, idle_timeout=0.3)
    agent, pid = start(model), model.pid
    until(lambda: not running(pid))
    agent.supervisor.tell(Prompt("Hello.", reply_to=(inbox := Inbox())))
    assert inbox.result().text and not inbox.all(events.Throttle)
