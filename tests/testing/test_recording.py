"""A recorded run replays as it happened."""

import threading
from dataclasses import dataclass

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    Budget,
    ContextWindowOverflowError,
    EventLoopError,
    LocalModel,
    MaxTokensReachedError,
    Message,
    MessageStop,
    ModelThrottledError,
    Prompt,
    ReasoningBlock,
    Retry,
    ToolContext,
    ToolResult,
    ToolUse,
    Usage,
    calculator,
    events,
    hook,
    sub_agent,
    tool,
)
from loopl_actors.hooks import AfterToolCallEvent, BeforeInvocationEvent, BeforeToolCallEvent
from loopl_actors.testing import RecordingAgent, ScriptedModel, replay


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.yaml"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def replayed(path, kind, key, **real):
    report = replay(path, **real)
    assert report.passed, f"{report}\n{path.read_text()}"
    return [entry.fields[key] for entry in report.trace if entry.kind == kind]


def test_calls_errors_and_odd_text_replay(path):
    def broken() -> str:
        raise KeyError("no # such: key")

    answer = 'It is "3".\n\t\x1b[1m… 🎉 # null'
    calls = [ToolUse("add", {"a": 1, "b": "2"}), ToolUse("broken"), ToolUse("add", {"a": "x"})]
    calls += [ToolUse("missing"), ToolUse("add", "{oops")]
    script = [ModelThrottledError("busy"), [ReasoningBlock("Hm."), *calls, Usage(50, 9)], answer]
    config = AgentConfig.guarded(retry=Retry(initial_delay=0.001))
    with RecordingAgent(path, ScriptedModel(script), tools=[add, broken], config=config) as agent:
        result = agent("Add: 1 and 2", context={"user": "ann"})
    results = [each.content for each in result.messages[2].tool_results]
    assert replayed(path, "Finished", "text") == [answer]
    assert replayed(path, "Finished", "messages")[0][2] == {"results": results}
    assert replayed(path, "Finished", "output_tokens") == [9]
    assert replayed(path, "Throttle", "delay") == [0.001]
    assert path.stat().st_mode & 0o077 == 0 and "\x1b" not in path.read_text()


def test_a_recording_is_a_regression_test_for_the_real_tool(path):
    model = ScriptedModel([ToolUse("add", {"a": 1, "b": 2}), "3"])
    with RecordingAgent(path, model, tools=[add]) as agent:
        agent("Add.")
    assert replayed(path, "ToolFinished", "result", tools=[add]) == ["3"]
    wrong = tool(lambda a, b: a - b, name="add")
    assert '+ ToolFinished: {name: add, status: success, result: "-1"}' in str(
        replay(path, tools=[wrong])
    )


def test_failures_and_the_output_limit_replay(path):
    class Custom(ValueError):
        pass

    script = [["Half", MessageStop("max_tokens")], Custom("bad"), "Done."]
    with RecordingAgent(path, ScriptedModel(script)) as agent:
        with pytest.raises(MaxTokensReachedError):
            agent("Go.")
        with pytest.raises(EventLoopError):
            agent()
        agent()
    assert replayed(path, "ForceStop", "reason") == ["output_limit", "model_error"]


@pytest.mark.parametrize("trigger", [events.Accepted, events.Text, events.ToolStarted])
def test_a_stop_replays_wherever_it_lands(path, trigger):
    def wait(context: ToolContext) -> None:
        context.cancelled.wait()

    for _ in range(10):
        model = ScriptedModel([["Waiting.", ToolUse("wait")]])
        with RecordingAgent(path, model, tools=[wait]) as agent:
            for event in agent.stream("Go."):
                if isinstance(event, trigger):
                    agent.stop(run_id=event.run_id)
        assert replayed(path, "Finished", "text") == [event.result.text]
        assert replayed(path, "Finished", "reason") == ["cancelled"]


def test_a_prompt_that_is_sent_again_is_recorded_once(path):
    with RecordingAgent(path, ScriptedModel(["Paid."])) as agent:
        assert [agent("Pay.", run_id="invoice-7").text for _ in range(2)] == ["Paid."] * 2
    assert replayed(path, "Finished", "run") == ["invoice-7"]


def test_a_shutdown_during_a_run_replays(path):
    started = threading.Event()

    def wait(context: ToolContext) -> None:
        started.set()
        context.cancelled.wait()

    with RecordingAgent(path, ScriptedModel([ToolUse("wait")]), tools=[wait]) as agent:
        agent.supervisor.tell(Prompt("Go.", conversation="ops"))
        started.wait()
    assert replayed(path, "Finished", "reason") == ["shutdown"]


def test_approvals_and_sub_agents_replay(path):
    @tool(needs_approval=lambda arguments, context: arguments["to"] != "me")
    def send(to: str) -> str:
        return f"sent to {to}"

    sends = [ToolUse("send", {"to": to}) for to in ("me", "ann", "bob")]
    model = ScriptedModel([ToolUse("clerk", {"task": "Send."}), sends, "Two sent.", "Done."])
    with RecordingAgent(path, model, tools=[sub_agent("clerk", "", tools=[send])]) as agent:
        for event in agent.stream("Go."):
            if isinstance(event, events.ApprovalNeeded):
                agent.decide(event.approval_id, event.tool_use.input["to"] == "ann", "Not Bob.")
    assert sorted(replayed(path, "ToolFinished", "result")) == [
        "Not run: it was denied. Not Bob.",
        "Two sent.",
        "sent to ann",
        "sent to me",
    ]


def test_what_hooks_did_replays_with_or_without_them(path):
    @hook(BeforeInvocationEvent)
    def redact(event):
        event.messages = [Message("user", "Redacted.")]

    @hook(BeforeToolCallEvent, AfterToolCallEvent)
    def guard(event):
        if isinstance(event, BeforeToolCallEvent):
            event.cancel_tool = event.tool_use.input["a"] == 0 and "No zeros."
        elif event.result.status == "success":
            event.result = ToolResult(event.tool_use.id, f"<{event.result.content}>")

    model = ScriptedModel([*(ToolUse("add", {"a": a, "b": 2}) for a in (0, 1)), "Done."])
    with RecordingAgent(path, model, tools=[add], hooks=[redact, guard]) as agent:
        agent("A secret.")
    for real in ({}, {"hooks": [redact, guard], "tools": [add]}):
        results = replayed(path, "ToolFinished", "result", **real)
        assert results == ["Not run: it was denied. No zeros.", "<3>"]
        assert replayed(path, "ModelCalled", "messages", **real)[0] == [{"user": "Redacted."}]


def test_conversations_that_overlap_replay(path):
    def script(request):
        number = int(request.conversation)
        return ToolUse("add", {"a": number, "b": 1}) if len(request.messages) == 1 else str(number)

    with RecordingAgent(path, ScriptedModel(script), tools=[add]) as agent:
        asked = [agent.supervisor.ask(Prompt("Go.", str(n)), block=False) for n in range(20)]
        assert len([future.get() for future in asked]) == 20
    assert replayed(path, "Finished", "text") == replayed(path, "Finished", "conversation")


def test_an_output_type_and_an_earlier_history_replay(path, tmp_path):
    @dataclass
    class Name:
        name: str

    with Agent(ScriptedModel(["Hello Ann."]), store=tmp_path / "db") as agent:
        agent("I am Ann.")
    with RecordingAgent(path, ScriptedModel(['{"name": "Ann"}']), store=tmp_path / "db") as agent:
        assert agent("Who am I?", output=Name).output == Name("Ann")
    assert replayed(path, "Finished", "output") == [{"name": "Ann"}]
    assert replayed(path, "ModelCalled", "messages") == [
        [{"user": "I am Ann."}, {"assistant": "Hello Ann."}, {"user": "Who am I?"}]
    ]


def test_a_run_that_a_file_cannot_hold_keeps_its_real_trace_and_says_so(path):
    class Manager:
        def reduce_context(self, window):
            raise ValueError

    config = AgentConfig(conversation_manager=Manager())
    model = ScriptedModel([ContextWindowOverflowError()])
    with RecordingAgent(path, model, config=config) as agent, pytest.raises(EventLoopError):
        agent("Go.")
    assert "the script alone differs" in path.read_text() and not replay(path).passed
    assert replayed(path, "ForceStop", "reason", config=config) == ["manager_error"]


def test_a_path_is_checked_at_once_and_left_alone_until_there_is_a_run(path):
    for bad in (path / "no" / "folder.yaml", path.parent):
        with pytest.raises(OSError, match=bad.name):
            RecordingAgent(bad, ScriptedModel([]))
    path.write_text("earlier")
    RecordingAgent(path, ScriptedModel([])).shutdown()
    assert path.read_text() == "earlier"


def test_a_real_model_replays(path, tiny_gguf):
    model, budget = LocalModel(tiny_gguf, max_tokens=24, threads=1), Budget(max_iterations=2)
    with RecordingAgent(path, model, tools=[calculator]) as agent:
        result = agent.supervisor.ask(Prompt("Say hello.", budget=budget)).result
    report = replay(path)
    report.check()
    ending = report.trace[-1].fields
    assert (ending["text"], ending["input_tokens"]) == (result.text, result.metrics.input_tokens)
    assert result.metrics.output_tokens > 0
