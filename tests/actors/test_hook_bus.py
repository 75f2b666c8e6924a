import contextvars

import pytest
from msgspec.structs import replace

from loopl_actors import Agent, EventLoopError, Message, ToolUse, calculator, hook, hooks, tool
from loopl_actors.protocol.content import ToolSpec
from loopl_actors.testing import ScriptedModel
from tests.support.helpers import call_then_echo

SUM = ToolUse("calculator", {"expression": "1 + 1"})


def agent_with(*added):
    return Agent(ScriptedModel(call_then_echo(SUM)), tools=[calculator], hooks=added)


def test_order_with_after_hooks_reversed():
    seen, every = [], hooks.HookEvent.__subclasses__()

    class Outer:
        @hook(*every)
        def note(self, event):
            seen.append(f"{type(event).__name__.removesuffix('Event')} 1")

    @hook(*every)
    async def inner(event):
        seen.append(f"{type(event).__name__.removesuffix('Event')} 2")

    with agent_with(Outer()) as agent:
        agent.hooks.add(inner)
        agent("Add")
    model = "BeforeModelCall AfterModelCall MessageAdded"
    tools = "BeforeTools BeforeToolCall AfterToolCall MessageAdded AfterTools"
    names = f"BeforeInvocation MessageAdded {model} {tools} {model} AfterInvocation".split()
    assert seen == [f"{name} {n}" for name in names for n in ("21" if "After" in name else "12")]


def test_changes_in_place_reach_the_step_but_not_the_history():
    @hook(hooks.BeforeToolCallEvent)
    def rewrite(event):
        event.tool_use.input["expression"] = "2 + 2"

    @hook(hooks.BeforeModelCallEvent)
    def redact(event):
        event.messages[0] = Message("user", "[redacted]")

    model = ScriptedModel([SUM, "ok"])
    with Agent(model, tools=[calculator], hooks=[rewrite, redact]) as agent:
        asked, called, answered, _ = agent("secret").messages
    assert (asked.text, model.requests[1].messages[0].text) == ("secret", "[redacted]")
    assert (called.tool_uses, answered.tool_results[0].content) == ((SUM,), "4")


def test_of_the_tools_that_a_hook_leaves_only_the_changed_ones_are_copied_again():
    hidden, kept, changed = (tool(lambda text: text, name=name) for name in "abc")
    added = ToolSpec("d", "New.", {"type": "object"})

    @hook(hooks.BeforeModelCallEvent)
    def edit(event):
        event.tools[2].input_schema["title"] = "Changed"
        event.tools = [added, *event.tools[1:]]

    model = ScriptedModel(["ok"])
    with Agent(model, tools=[hidden, kept, changed], hooks=[edit]) as agent:
        agent("Go")
    first, second, third = model.requests[0].tools
    assert first == added and first.input_schema is not added.input_schema
    assert second is kept.spec
    assert third.input_schema["title"] == "Changed" and "title" not in changed.spec.input_schema


@pytest.mark.parametrize(
    "left", [None, [None], [calculator], [ToolSpec([], "", {})], [ToolSpec("a", "\ud800", {})]]
)
def test_a_request_left_with_something_else_for_its_tools_fails_the_run(left):
    meddle = hook(hooks.BeforeModelCallEvent)(lambda event: setattr(event, "tools", left))
    with agent_with(meddle) as agent, pytest.raises(EventLoopError, match="tools is not valid"):
        agent("Add")


def test_a_hook_replaces_the_tool_and_the_result():
    @hook(hooks.BeforeToolCallEvent)
    def mock(event):
        event.selected_tool = tool(lambda expression: "mocked", name="mock")

    @hook(hooks.AfterToolCallEvent)
    def shout(event):
        event.result = replace(event.result, content=event.result.content.upper())

    with agent_with(mock, shout) as agent:
        assert agent("Add").text == "MOCKED"


@pytest.mark.parametrize(("field", "value"), [("result", "text"), ("tool_use", ToolUse("other"))])
def test_a_bad_change_withholds_the_result(field, value):
    meddle = hook(hooks.AfterToolCallEvent)(lambda event: setattr(event, field, value))
    with agent_with(meddle) as agent:
        assert agent("Add").text == "A hook failed (ValueError), so the result is withheld."


def test_a_request_left_with_an_orphan_fails_the_run():
    @hook(hooks.BeforeModelCallEvent)
    def orphan(event):
        del event.messages[1:2]

    with agent_with(orphan) as agent, pytest.raises(EventLoopError, match="call and its result"):
        agent("Add")


def test_a_hook_may_read_from_and_stop_its_agent():
    @hook(hooks.AfterToolsEvent)
    def enough(event):
        if len(agent.messages(event.conversation)) == 3:
            agent.stop(event.conversation)

    with agent_with(enough) as agent:
        assert agent("Add").reason == "cancelled"


def test_a_call_sees_the_context_variables_that_its_hooks_set():
    current = contextvars.ContextVar("current", default="unset")
    mark = hook(hooks.BeforeToolCallEvent)(lambda event: current.set(event.tool_use.id))
    model = ScriptedModel(call_then_echo(ToolUse("get", {}, "a"), ToolUse("get", {}, "b")))
    with Agent(model, tools=[tool(lambda: current.get(), name="get")], hooks=[mark]) as agent:
        assert agent("Go").text == "a | b"


def test_no_kind_of_hook_is_silently_skipped():
    class Guards:
        @staticmethod
        @hook(hooks.BeforeToolCallEvent)
        def deny(event):
            event.cancel_tool = "No."

        @hook(hooks.AfterToolCallEvent)
        @classmethod
        def shout(cls, event):
            event.result = replace(event.result, content=event.result.content.upper())

    with agent_with(Guards()) as agent:
        assert agent("Add").text.endswith("DENIED. NO.")
    with pytest.raises(TypeError, match="yields"):
        hook(hooks.BeforeToolCallEvent)(lambda event: (yield))


def test_renaming_a_call_changes_its_tool():
    rename = hook(hooks.BeforeToolCallEvent)(lambda e: setattr(e, "tool_use", ToolUse("safe")))
    tools = [calculator, tool(lambda: "safe", name="safe")]
    with Agent(ScriptedModel(call_then_echo(SUM)), tools=tools, hooks=[rename]) as agent:
        assert agent("Add").text == "safe"


def test_attempt_count_lets_a_retrying_hook_give_up():
    @hook(hooks.AfterModelCallEvent)
    def again(event):
        event.retry = event.attempt_count < 3

    with Agent(ScriptedModel(["a", "b", "c", "d"]), hooks=[again]) as agent:
        assert agent("Hi").text == "c"
