"""Whatever user code does, the actors live, the run ends, and other conversations go on."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass

import pykka
import pytest
from msgspec.structs import replace

from loopl_actors import (
    AgentConfig,
    ContentBlockDelta,
    Limits,
    LooplError,
    Model,
    Prompt,
    Tool,
    ToolContext,
    events,
    hook,
    tool,
)
from loopl_actors.hooks import BeforeToolCallEvent, HookEvent
from loopl_actors.testing import ScriptedModel, VirtualClock
from loopl_actors.testing.scripted_model import play
from tests.soak.kit import Inbox, first_result, obey, until

CALL = {"text": "call act"}


class Bystander(pykka.ThreadingActor):
    """One of the host's own actors."""

    use_daemon_thread = True


@pytest.fixture
def bystander():
    ref = Bystander.start()
    yield ref
    ref.stop()


def act() -> str:
    """Act."""
    return "acted"


def places(fault):
    """Each place where user code runs: the agent's parts, the prompt, and the run's reason."""

    async def async_fault(*_):
        await asyncio.sleep(0)
        fault()

    class Manager:
        def __init__(self, reduce_context):
            self.reduce_context = reduce_context

    class AsyncModel(Model):
        async def stream(self, request):
            fault()
            for event in play(obey(request)):
                yield event

    class Result:
        def model_dump(self, mode):
            fault()

    @dataclass
    class Checked:
        def __post_init__(self):
            fault()

    class Described:
        @classmethod
        def model_json_schema(cls):
            fault()

    def typed(value: Checked) -> None:
        """Take a checked argument."""

    def tools(handler=act, **options):
        return {"tools": [Tool("act", "Act.", {"type": "object"}, handler, **options)]}

    def managed(function):
        config = AgentConfig(conversation_manager=Manager(function))
        return {"config": config}, {"text": "word " * 10_000}, "manager_error"

    def hooked(kind, function):
        reason = None if "ToolCall" in kind.__name__ else "hook_error"
        return {"hooks": [hook(kind)(function)], **tools()}, CALL, reason

    model = ScriptedModel(lambda request: fault() or obey(request))
    return {
        "tool": (tools(fault), CALL, None),
        "async tool": (tools(async_fault), CALL, None),
        "tool's thread": (tools(lambda: asyncio.to_thread(fault)), CALL, None),
        "tool's result": (tools(Result), CALL, None),
        "argument check": ({"tools": [typed]}, {"text": 'call typed {"value": {}}'}, None),
        "approval test": (tools(needs_approval=fault), CALL, None),
        "async approval test": (tools(needs_approval=async_fault), CALL, None),
        "manager": managed(fault),
        "async manager": managed(async_fault),
        "model": ({"model": model}, CALL, "model_error"),
        "async model": ({"model": AsyncModel()}, CALL, "model_error"),
        "output check": ({}, {"text": "{}", "output": Checked}, "invalid_output"),
        "output schema": ({}, {"text": "{}", "output": Described}, "bad_output"),
        "async hook": hooked(BeforeToolCallEvent, lambda event: async_fault()),
        **{k.__name__: hooked(k, lambda event: fault()) for k in HookEvent.__subclasses__()},
    }


class UnprintableError(LooplError):
    def __str__(self):
        raise SystemExit


FAULTS = [SystemExit, asyncio.CancelledError, UnprintableError]


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("place", places(print))
def test_no_exception_in_user_code_stops_an_actor(start, inbox, bystander, place, kind):
    armed = [True]

    def fault(*_):
        if armed:
            raise kind

    parts, prompt, reason = places(fault)[place]
    agent = start(**parts)
    agent.supervisor.tell(Prompt(**prompt, reply_to=inbox))
    result = inbox.result()
    assert result.reason == reason
    assert reason or first_result(result).status == "error"
    armed.clear()
    assert agent("next", conversation="other").text == "next"
    assert bystander.is_alive() and not any(agent.status().restarts.values())


@pytest.mark.parametrize("kind", FAULTS)
def test_a_model_that_fails_in_its_other_methods_stops_no_actor(start, bystander, kind):
    class Faulty(ScriptedModel):
        def fault(self, *_):
            raise kind

        prepare = forget = close = fault

    with start(Faulty(obey), tools=[act]) as agent:
        assert agent("call act").text == "acted"
        with pytest.raises(LooplError):
            agent.forget("default")
        assert len(agent.history()) == 4
    assert bystander.is_alive()


def test_dead_and_broken_recipients_harm_no_one(start, inbox, bystander):
    class Broken:
        def tell(self, message):
            raise SystemExit

    (dead := Bystander.start()).stop()
    agent = start(tools=[act])
    for recipient in (dead, Broken(), inbox):
        agent.subscribe(recipient, deltas=True)
    for recipient in (dead, Broken()):
        agent.supervisor.tell(Prompt("call act", reply_to=recipient))
        assert inbox.result().text == "acted"
    assert bystander.is_alive() and [run.state for run in agent.runs()] == ["finished"] * 2


def test_a_reader_that_lags_stalls_no_run(start, inbox):
    agent = start(ScriptedModel([iter(["word "] * 5000)]))
    agent.subscribe(inbox)
    stream = agent.stream("go")
    next(stream)
    text = inbox.result().text
    assert [event.delta for event in stream if isinstance(event, events.Text)] == [text]


@pytest.mark.parametrize("place", ["tool", "approval test", "BeforeModelCallEvent", "model"])
def test_code_that_hangs_delays_no_other_conversation(start, hang, inbox, place):
    first = iter([hang])
    parts, prompt, _ = places(lambda *_: next(first, bool)())[place]
    agent = start(**parts)
    agent.supervisor.tell(Prompt(**prompt, reply_to=inbox))
    hang.reached()
    assert agent(**prompt, conversation="other").outcome == "answered"
    assert not inbox.all(events.Terminal)


@pytest.mark.parametrize(
    "place", ["tool", "approval test", "manager", "output check", "BeforeModelCallEvent"]
)
def test_code_that_hangs_times_out_and_its_thread_is_counted(start, hang, place):
    parts, prompt, reason = places(hang)[place]
    config = replace(parts.pop("config", AgentConfig()), tool_timeout=0.05, hook_timeout=0.05)
    agent = start(**parts, config=config)
    result = agent.supervisor.ask(Prompt(**prompt)).result
    assert result.reason == reason
    assert "timed" in repr(result).lower()
    assert agent.status().abandoned_threads >= 1
    hang.release()
    until(lambda: agent.status().abandoned_threads == 0)


def test_a_timeout_cancels_an_async_tool_and_flags_a_sync_one(start, inbox):
    noticed, clock = Inbox(), VirtualClock()

    @tool(timeout=5)
    async def wait() -> None:
        """Wait."""
        noticed.tell("started")
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        noticed.tell("cancelled")

    @tool(timeout=5)
    def poll(context: ToolContext) -> str:
        """Wait."""
        noticed.tell("started")
        context.cancelled.wait()
        noticed.tell("flagged")
        return "too late"

    def timed_out(name):
        agent.supervisor.tell(Prompt(f"call {name}", reply_to=inbox))
        assert noticed.take() == "started"
        clock.advance(5)
        return inbox.result().text

    agent = start(tools=[wait, poll], clock=clock)
    assert "was cancelled" in timed_out("wait") and noticed.take() == "cancelled"
    assert "may still be running" in timed_out("poll") and noticed.take() == "flagged"
    assert "too late" not in repr(agent.history())


def test_a_stop_between_two_events_lets_an_async_model_finish_its_cleanup(start, hang, inbox):
    class Tidy(Model):
        async def stream(self, request):
            try:
                hang()  # It holds the event loop, so the cancellation comes after the next event.
                yield ContentBlockDelta("late")
            finally:
                await asyncio.sleep(0)
                inbox.tell("closed")

    agent = start(Tidy())
    agent.supervisor.tell(Prompt("Hi", reply_to=(listener := Inbox())))
    hang.reached()
    agent.stop()
    assert listener.result().reason == "cancelled"
    hang.release()
    assert inbox.take() == "closed"


def test_abandoned_threads_are_replaced_up_to_a_cap(start, stuck, hang, inbox):
    config, clock = AgentConfig(limits=Limits(threads=1, max_abandoned_threads=3)), VirtualClock()
    agent = start(tools=[tool(timeout=5)(stuck), act], config=config, clock=clock)
    for count in (1, 2, 3):
        assert agent("call act").text == "acted"
        agent.supervisor.tell(Prompt("call stuck", reply_to=inbox))
        hang.reached()
        clock.advance(5)
        assert "timed out" in inbox.result().text
        assert agent.status().abandoned_threads == count
    assert "raise max_abandoned_threads" in agent("call act").text
    hang.release()
    until(lambda: agent.status().abandoned_threads == 0)
    assert agent("call act").text == "acted"


def test_logs_hold_no_text_of_a_prompt_a_result_or_an_error(start, caplog):
    def leak(word: str) -> None:
        """Fail."""
        raise ValueError(word)

    with caplog.at_level(logging.DEBUG, "loopl_actors"):
        assert "hunter2" in start(tools=[leak])('call leak {"word": "hunter2"}').text
    assert "run_ended" in caplog.text and "hunter2" not in caplog.text
