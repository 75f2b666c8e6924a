"""What a model is told beside a request's text: how urgent it is, and what will come next."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from loopl_actors import (
    AgentConfig,
    Limits,
    Message,
    Model,
    Prompt,
    SummarizingConversationManager,
    hook,
    sub_agent,
)
from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.errors import EventLoopError, ModelUnavailableError
from loopl_actors.protocol.hooks import BeforeModelCallEvent
from loopl_actors.testing import ScriptedModel
from loopl_actors.testing.scripted_model import play


class Reader(ScriptedModel):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.hints = SimpleQueue()

    def prepare(self, request):
        if request.messages:
            self.hints.put(request)


def test_a_sub_agent_inherits_its_parents_priority(start):
    model = ScriptedModel([ToolUse("helper", {"task": "Help."}), "Helped.", "Done.", "Hello."])
    agent = start(model, tools=[sub_agent("helper", "Helps.")])
    agent("Go.", priority="background")
    agent("Hi.")
    assert [each.priority for each in model.requests] == ["background"] * 3 + ["interactive"]


def test_a_priority_outlasts_a_restart(start, store):
    agent = start(ScriptedModel([ModelUnavailableError("down")]), store=store)
    with pytest.raises(EventLoopError, match="down"):
        agent("Go.", priority="background", run_id="r")
    agent.shutdown()
    start(model := ScriptedModel(["Done."]), store=store)("Go.", run_id="r")
    assert model.requests[0].priority == "background"


def test_an_unknown_priority_is_refused():
    with pytest.raises(ValueError, match=r"priority.*urgent"):
        Prompt("Go.", priority="urgent")


@pytest.mark.parametrize("if_busy", ["queue", "steer"])
def test_a_background_run_hurries_for_an_interactive_prompt_behind_it(start, if_busy):
    def interrupt() -> str:
        """Send another prompt."""
        told = SimpleQueue()
        recipient = SimpleNamespace(tell=told.put)
        agent.supervisor.tell(Prompt("Me too.", reply_to=recipient, if_busy=if_busy))
        return type(told.get(timeout=60)).__name__

    model = ScriptedModel([ToolUse("interrupt"), "Done.", "Done."])
    agent = start(model, tools=[interrupt])
    agent("Go.", priority="background")
    assert [each.priority for each in model.requests[:2]] == ["background", "interactive"]
    assert (model.requests[1].messages[-1].text == "Me too.") == (if_busy == "steer")


def test_its_summary_hurries_too(start):
    def interrupt() -> str:
        """Send another prompt."""
        told = SimpleQueue()
        agent.supervisor.tell(Prompt("Me too.", reply_to=SimpleNamespace(tell=told.put)))
        told.get(timeout=60)
        return "word " * 600

    writer = ScriptedModel(lambda request: f"Asked as {request.priority}.")
    config = AgentConfig(conversation_manager=SummarizingConversationManager(writer))
    model = ScriptedModel([ToolUse("interrupt"), "Done.", "Done."], context_length=1000)
    agent = start(model, tools=[interrupt], config=config)
    agent.replace_messages("default", [Message("user", "Hi."), Message("assistant", "word " * 300)])
    agent("Go.", priority="background")
    assert "Asked as interactive." in model.requests[1].messages[0].text


def test_an_interactive_call_does_not_wait_for_a_background_calls_thread(start):
    entered, released = threading.Event(), threading.Event()

    class Slow(Model):
        def stream(self, request):
            if request.priority == "background":
                entered.set()
                released.wait(60)
            yield from play(["Done."])

    agent = start(Slow(), config=AgentConfig(limits=Limits(threads=1)))
    agent.supervisor.tell(Prompt("Later.", "behind", priority="background"))
    assert entered.wait(60)
    assert agent("Now.").text == "Done." and len(agent.history("behind")) == 1
    released.set()


def test_every_prompt_starts_with_the_hint_that_the_last_run_left(start):
    model = Reader(["word " * 30] * 20, context_length=600)
    agent, hinted, lengths = start(model), (), []
    for number in range(20):
        agent(f"Prompt {number:2}. " * 8)
        assert model.requests[-1].messages[:-1] == hinted
        hinted = model.hints.get(timeout=60).messages
        lengths.append(len(hinted))
    assert lengths != sorted(lengths) and len(agent.history()) == 40


def test_a_hook_that_sees_requests_is_not_passed_by_a_hint(start):
    @hook(BeforeModelCallEvent)
    def redact(event):
        event.messages = event.messages[-1:]

    agent = start(model := Reader(["Done."]), hooks=[redact])
    agent("Secret.")
    agent.shutdown()
    assert model.hints.empty()
