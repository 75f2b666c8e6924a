"""Recordings of runs in which several features meet replay, with and without the real agent."""

import pytest

from loopl_actors import (
    AgentConfig,
    Deferred,
    EventLoopError,
    ModelUnavailableError,
    SummarizingConversationManager,
    Tool,
    ToolContext,
    ToolUse,
    ask_user,
    events,
    hook,
    sub_agent,
)
from loopl_actors.hooks import BeforeModelCallEvent, BeforeToolCallEvent
from loopl_actors.testing import RecordingAgent, ScriptedModel, VirtualClock, replay
from tests.soak.kit import obey
from tests.support.pictures import picture


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.yaml"


def replayed(path, kind, key, **real):
    """The same from the script alone and from the real agent."""
    found = []
    for report in replay(path), replay(path, **real):
        assert report and "differs" not in path.read_text(), f"{report}\n{path.read_text()}"
        found.append([entry.fields[key] for entry in report.trace if entry.kind == kind])
    assert found[0] == found[1]
    return found[0]


def build(ctx: ToolContext) -> Deferred:
    """Start a build."""
    ctx.state["started"] = True
    return Deferred()


@pytest.mark.parametrize("earlier_commands", [0, 30])
def test_a_schedule_whose_sub_agent_defers_a_call(path, inbox, earlier_commands):
    tools, clock = [sub_agent("helper", "Help.", tools=[build])], VirtualClock(1_900_000_000)
    with RecordingAgent(path, ScriptedModel(obey), tools=tools, clock=clock) as agent:
        agent.subscribe(inbox, "default")
        for _ in range(earlier_commands):
            agent.unschedule("old")
        agent.schedule('call helper {"task": "call build"}', every=100)
        for colour in "red", "green":
            clock.advance(100)
            agent.deliver(inbox.take(events.ResultNeeded).tool_use_id, [colour, picture(colour)])
            assert inbox.result().text == colour
    assert replayed(path, "Finished", "text", tools=tools) == ["red", "red", "green", "green"]


def test_images_in_a_window_that_is_summarised(path):
    config = AgentConfig(conversation_manager=SummarizingConversationManager())
    model = ScriptedModel(lambda request: "Photos." if request.system_prompt else "Nice.")
    with RecordingAgent(path, model, config=config) as agent:
        for _ in range(5):
            agent("See.", images=[picture(size=(1500, 1000))])
        assert "Photos." in agent.messages()[0].text
    assert replayed(path, "Finished", "text") == ["Nice."] * 5


def test_a_search_of_tools_under_hooks_that_deny_some(path):
    @hook(BeforeModelCallEvent)
    def hide(event):
        event.tools = [spec for spec in event.tools if spec.name != "pay_cash"]

    @hook(BeforeToolCallEvent)
    def deny(event):
        event.cancel_tool = event.tool_use.name == "pay_card" and "No cards."

    names = ["pay_cash", "pay_card", "pay_bank", *(f"other{n}" for n in range(30))]
    tools = [ask_user, *(Tool(name, "Long. " * 50, {}, lambda: "done") for name in names)]
    calls = [ToolUse(name) for name in names[:3]]
    script = [ToolUse("ask_user", {"question": "Now?"}), ToolUse("find_tools", {"query": "pay"})]
    model = ScriptedModel([*script, calls, "Paid."])
    with RecordingAgent(path, model, tools=tools, hooks=[hide, deny]) as agent:
        for event in agent.stream("Settle it."):
            if isinstance(event, events.ResultNeeded):
                agent.deliver(event.tool_use_id, "Yes.")
        hidden, denied, ran = (each.content for each in agent.messages()[-2].tool_results)
    assert "no tool named" in hidden and "No cards." in denied and ran == "done"
    assert "pay_cash" not in repr(model.requests[2])
    shown = replayed(path, "ModelCalled", "tools", tools=tools, hooks=[hide, deny])
    assert shown == [[spec.name for spec in request.tools] for request in model.requests]


@pytest.mark.parametrize("woken_by", ["resume", "resume of one", "the same prompt"])
def test_a_run_that_goes_on_after_an_outage(path, woken_by):
    with RecordingAgent(path, ScriptedModel([ModelUnavailableError(), "Back."])) as agent:
        with pytest.raises(EventLoopError) as outage:
            agent("Go.")
        if woken_by == "the same prompt":
            agent("Go.", run_id=outage.value.result.run_id)
        else:
            agent.resume(None if woken_by == "resume" else "default")
    assert replayed(path, "Finished", "text") == ["Back."]


def test_forgetting_several_conversations_at_once(path):
    with RecordingAgent(path, ScriptedModel(obey)) as agent:
        for text in "Old.", "New.":
            agent.forget("a", "b")
            agent(text, conversation="b")
    assert replayed(path, "ModelCalled", "messages")[-1] == [{"user": "New."}]
