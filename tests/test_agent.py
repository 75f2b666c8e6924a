import asyncio
import contextvars
import threading
from dataclasses import dataclass

import pydantic
import pykka
import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    Budget,
    ContentBlockDelta,
    EventLoopError,
    Forget,
    GetMessages,
    Limits,
    MaxTokensReachedError,
    Message,
    MessageStop,
    Model,
    Prompt,
    RefusedError,
    Retry,
    Shutdown,
    Stop,
    Subscribe,
    Supervisor,
    ToolContext,
    ToolUse,
    Usage,
    calculator,
    events,
    tool,
)
from loopl_actors.mailbox import Mailbox
from loopl_actors.testing import ScriptedModel
from tests.support.helpers import Heard, Listener, call_then_echo, results

SUM = ToolUse("calculator", {"expression": "3 * 17"})


class Stalling(Model):
    """Says a few words, then waits to be cancelled. Its second reply is whole."""

    def __init__(self):
        self.cancelled = threading.Event()

    async def stream(self, request):
        try:
            yield ContentBlockDelta("Once upon")
            if len(request.messages) == 1:
                await asyncio.Event().wait()
        except (asyncio.CancelledError, GeneratorExit):  # It may be closed while still at `yield`.
            self.cancelled.set()
            raise
        yield MessageStop()


def test_another_actor_prompts_and_stops():
    heard, model = Heard(), Stalling()
    me, supervisor = Listener.start(heard), Supervisor.start(model)
    try:
        supervisor.tell(Prompt("A story", conversation="ops", reply_to=me, run_id="one"))
        heard.until(events.Text)
        supervisor.tell(Stop(conversation="ops"))
        ended = heard.until()
        assert (type(ended), ended.run_id) == (events.Finished, "one")
        assert (ended.result.reason, ended.result.text) == ("cancelled", "Once upon")
        assert "Once upon" not in str(ended.result)
        assert model.cancelled.wait(30)
        assert supervisor.ask(Prompt("Again", "ops")).result.outcome == "answered"
        assert len(supervisor.ask(GetMessages("ops")).messages) == 4
    finally:
        supervisor.stop()
        me.stop()


def test_every_event_survives_json():
    with Agent(ScriptedModel([["Hm", SUM], iter(["It is ", "51"])]), tools=[calculator]) as agent:
        seen = list(agent.stream("3 * 17?"))
    assert [events.decode(events.encode(event)) for event in seen] == seen
    assert str(seen[-1].result) == "It is 51"
    assert results(seen[-1].result.messages)[0].content == "51"


def test_leaving_a_stream_cancels_and_keeps_the_text():
    with Agent(Stalling()) as agent:
        for event in agent.stream("A story"):
            if isinstance(event, events.Text):
                break
        assert agent.messages()[-1] == Message("assistant", "Once upon")
        assert agent.runs()[0].result.reason == "cancelled"


def test_cancelling_a_task_cancels_its_run():
    async def main():
        async with Agent(Stalling()) as agent:
            spoke = asyncio.Event()

            async def read():
                async for event in agent.stream_async("A story"):
                    if isinstance(event, events.Text):
                        spoke.set()

            task = asyncio.create_task(read())
            await spoke.wait()
            task.cancel()
            await asyncio.wait([task])
            assert (await agent.invoke_async("Again")).outcome == "answered"
            assert agent.runs()[0].result.reason == "cancelled"

    asyncio.run(main())


def test_async_tools_run_on_the_callers_loop_with_its_context_variables():
    who = contextvars.ContextVar("who")

    async def main():
        loop = asyncio.get_running_loop()

        async def where():
            return [asyncio.get_running_loop() is loop, who.get()]

        async with Agent(ScriptedModel(call_then_echo(ToolUse("where"))), tools=[where]) as agent:
            who.set("me")
            assert (await agent.invoke_async("Where?")).text == '[true,"me"]'
            with pytest.raises(RefusedError, match="invoke_async"):
                agent("This would block the loop")

    asyncio.run(main())


def test_deltas_coalesce_while_the_reader_lags():
    mailbox = Mailbox()
    sent = [events.Text("a"), events.Text("b"), events.Reasoning("c"), events.Text("d")]
    for event in sent:
        mailbox.tell(event)
    assert [mailbox.get() for _ in range(3)] == [events.Text("ab"), *sent[2:]]


def test_a_failure_carries_its_result_and_cause():
    cause = KeyError("x")
    with Agent(ScriptedModel([cause])) as agent, pytest.raises(EventLoopError) as raised:
        agent("Hi")
    assert raised.value.__cause__ is cause
    assert (raised.value.result.outcome, raised.value.result.reason) == ("failed", "model_error")


def test_a_cut_off_call_never_runs_and_the_run_can_be_continued():
    cut = [ToolUse("calculator", '{"expression": "1+'), MessageStop("max_tokens")]
    with Agent(model := ScriptedModel([cut, "Done"]), tools=[calculator]) as agent:
        with pytest.raises(MaxTokensReachedError) as raised:
            agent("Add")
        assert raised.value.result.metrics.tool_calls == 0
        assert agent().text == "Done"
    assert "output limit" in model.requests[1].messages[-1].text


def test_a_stream_that_just_ends_is_no_answer():
    class Cut(Model):
        def stream(self, request):
            yield ContentBlockDelta("Half an ans")

    with Agent(Cut()) as agent, pytest.raises(EventLoopError, match="MessageStop"):
        agent("Hi")


def test_an_endless_reply_is_cut():
    config = AgentConfig(limits=Limits(max_reply_chars=1000))
    model = ScriptedModel([iter(lambda: "wait ", None)])
    with Agent(model, config=config) as agent, pytest.raises(MaxTokensReachedError) as raised:
        agent("Hi")
    assert len(raised.value.result.text) == 1000


def test_throughput_comes_only_from_reported_usage():
    with Agent(ScriptedModel(["a", ["b", Usage(10, 5, 4)]])) as agent:
        assert agent("Hi").metrics.tokens_per_second is None
        metrics = agent("Hi").metrics
    assert (metrics.input_tokens, metrics.output_tokens, metrics.cached_tokens) == (10, 5, 4)
    assert metrics.tokens_per_second == pytest.approx(5 / metrics.model_time_s)


def test_a_tool_may_prompt_another_conversation_but_not_one_that_waits_for_it():
    def script(request):
        target = {"a": "b", "b": "a"}[request.conversation]
        return call_then_echo(ToolUse("ask", {"conversation": target}))(request)

    @tool
    def ask(conversation: str):
        return agent("Hello", conversation=conversation).text

    config = AgentConfig(limits=Limits(threads=1))
    with Agent(ScriptedModel(script), tools=[ask], config=config) as agent:
        assert "conversation 'a' cannot wait" in agent("Hi", conversation="a").text


def test_context_reaches_tools_and_never_the_model():
    def whoami(call: ToolContext):
        return len(call.context["user"])

    model = ScriptedModel([ToolUse("whoami"), "ok"])
    with Agent(model, tools=[whoami]) as agent:
        result = agent("Who?", context={"user": "secret"})
    assert results(result.messages)[0].content == "6"
    assert "secret" not in repr(model.requests)


@dataclass
class Point:
    x: int


class Pin(pydantic.BaseModel):
    x: int


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(Point, Point(51)), (Pin, Pin(x=51)), ({"required": ["x"]}, {"x": 51})],
)
def test_output_is_checked_corrected_and_typed_again_for_a_repeat(kind, expected):
    model = ScriptedModel([SUM, '{"y": 51}', '{"x": 51}'])
    with Agent(model, tools=[calculator]) as agent:
        first = agent("Sum", output=kind, run_id="r")
        assert first.output == expected
        assert agent("Sum", output=kind, run_id="r") == first
        assert agent.runs()[0].result.output == {"x": 51}
    assert "x" in model.requests[2].messages[-1].text
    assert model.requests[0].output_schema["required"] == ["x"]


def test_output_that_never_fits_is_a_failure():
    with Agent(ScriptedModel(lambda request: "no")) as agent:
        with pytest.raises(EventLoopError) as raised:
            agent("Sum", output=Point)
        assert raised.value.result.reason == "invalid_output"
        with pytest.raises(EventLoopError, match="no JSON type"):
            agent("Sum", output=threading.Thread)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Prompt(5),
        lambda: Prompt("x", conversation=""),
        lambda: Prompt("x", conversation="a\x1b"),
        lambda: Prompt("x", if_busy="wait"),
        lambda: Prompt("x", tools="calculator"),
        lambda: Prompt("x", context=object()),
        lambda: Prompt("x", reply_to=print),
        lambda: Budget(max_iterations=0),
        lambda: Budget(max_wall_time=float("nan")),
        lambda: Limits(threads=None),
        lambda: tool(lambda: 1, name="one", needs_approval="yes"),
        lambda: Retry(initial_delay=-1),
        lambda: AgentConfig(tool_executor="parallel"),
        lambda: AgentConfig(budget=5),
        lambda: Agent("model.gguf"),
        lambda: Agent(ScriptedModel([]), tools=["calculator"]),
        lambda: Agent(ScriptedModel([]), hooks=[print]),
    ],
)
def test_mistakes_raise_where_they_are_made(make):
    with pytest.raises((TypeError, ValueError)):
        make()


def test_an_agent_that_has_shut_down_says_so():
    agent = Agent(ScriptedModel([]))
    agent.shutdown()
    agent.shutdown()
    with pytest.raises(RefusedError, match="shut down"):
        agent("Hi")


def test_a_recipient_cannot_block_the_supervisor_on_itself(caplog):
    class Impatient:
        def tell(self, event):
            agent.status()

    heard = Heard()
    with Agent(ScriptedModel(["ok"])) as agent:
        agent.subscribe(Impatient())
        assert agent("Hi", reply_to=heard).text == heard.until().result.text == "ok"
    assert "supervisor.tell(GetStatus(...))" in caplog.text


def test_a_broadcast_by_the_host_harms_nothing():
    with Agent(ScriptedModel(["ok"])) as agent:
        for _ in range(30):
            pykka.ActorRegistry.broadcast("tick")
        assert agent("Hi").text == "ok" and not any(agent.status().restarts.values())


def test_a_suspended_prompt_that_is_sent_again_after_it_was_closed(tmp_path):
    heard = Heard()
    with Agent(Stalling(), store=tmp_path / "agent.db") as agent:
        agent.supervisor.tell(Prompt("Old", run_id="old", reply_to=heard))
        heard.until(events.Text)
    with Agent(ScriptedModel(["ok"]), store=tmp_path / "agent.db") as agent:
        new = agent.supervisor.ask(Prompt("New", if_busy="replace"), block=False)
        assert agent("Old", run_id="old").reason == "superseded"
        assert new.get().result.text == "ok"


def test_a_running_prompt_can_be_followed_during_a_drain():
    heard = Heard()
    with Agent(Stalling()) as agent:
        agent.supervisor.tell(prompt := Prompt("A story", reply_to=heard))
        heard.until(events.Text)
        for command in (Shutdown(drain=300), prompt, Stop()):
            agent.supervisor.tell(command)
        assert [heard.until().result.reason for _ in "ab"] == ["cancelled"] * 2


def test_guarded_keeps_its_guards_beside_other_settings():
    config = AgentConfig.guarded(budget=Budget(max_wall_time=60))
    assert config.budget == Budget(20, None, 60) and config.loop_detector.halt


def test_only_a_stored_or_hopeless_ending_is_final():
    heard = Heard()
    with Agent(Stalling()) as agent:
        agent.supervisor.tell(Prompt("A story", reply_to=heard))
        assert not agent.supervisor.ask(Prompt("Me too", if_busy="reject")).result.final
        assert agent.supervisor.ask(Prompt(" ")).result.final
        with pytest.raises(TypeError, match="Prompt"):
            agent.supervisor.ask("Hello")
        with pytest.raises(ValueError, match="conversation"):
            agent.stream_async("Hi", conversation="")
    assert not heard.until().result.final


@pytest.mark.parametrize("command", [Stop, GetMessages, Forget, Subscribe])
def test_none_is_refused_where_it_does_not_mean_all(command):
    with pytest.raises((TypeError, ValueError), match="must be"):
        command(None)
