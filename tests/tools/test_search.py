"""More tools than a context can show, and tools that change while an agent runs."""

import dataclasses
import json
from unittest import mock

import pytest
from hypothesis import given, settings, strategies as st
from msgspec.json import encode

from loopl_actors import (
    AddTool,
    AgentConfig,
    ContextWindowOverflowError,
    LocalModel,
    Prompt,
    RefusedError,
    Tool,
    ToolUse,
    ask_user,
    events,
    hook,
    hooks,
    memory,
    recall,
    sub_agent,
)
from loopl_actors.cycle.agent_spec import MAX_SHOWN_SHARE, bytes_in
from loopl_actors.protocol.found_tools import inlined
from loopl_actors.storage import ToolIndex
from loopl_actors.testing import RecordingAgent, ScriptedModel, replay
from tests.soak.kit import first_result
from tests.support.mock_api import WIRES

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def named(name, description="", **options):
    return Tool(name, description, SCHEMA, lambda **given: f"ran {name}", **options)


FILLERS = [named(f"topic{n}", f"Deals with subject{n}. " + "Padding. " * 40) for n in range(200)]
WEATHER = named("getWeather", "The forecast for a place.")
REFUND = named("refund", "Pays a customer back. 退款给客户")
TOOLS = [*FILLERS, WEATHER, REFUND]


def find(query):
    return ToolUse("find_tools", {"query": query})


def names(request):
    return [tool.name for tool in request.tools]


def extends(earlier, later):
    """Whether a model that has read one request need read only the end of the next."""
    earlier, later = inlined(earlier), inlined(later)
    same = later.messages[: len(earlier.messages)] == earlier.messages
    return same and earlier.tools == later.tools


def test_tools_that_take_a_quarter_or_less_are_all_shown(start):
    for tools, config in (FILLERS[:13], AgentConfig()), (TOOLS, AgentConfig(tool_search=False)):
        start(model := ScriptedModel(["ok"]), tools=tools, config=config)("weather")
        assert len(model.requests[0].tools) == len(tools) and model.requests[0].found is None
    start(model := ScriptedModel(["ok"]), tools=FILLERS[:14])("weather")
    assert names(model.requests[0]) == ["find_tools"]


def test_matches_and_found_tools_only_extend_what_was_read(start, store):
    model = ScriptedModel([find("pay back"), ToolUse("refund"), "ok", ToolUse("refund"), "ok"])
    tools = [*TOOLS, named("help", always_shown=True)]
    with start(model, tools=tools, store=store) as agent:
        assert agent("How is the weather?").messages[-2].tool_results[0].content == "ran refund"
    assert (
        first_result(start(model, tools=tools, store=store)("Again, and subject7")).status
        == "success"
    )
    first, second, *_, last = model.requests
    assert names(first) == ["help", "find_tools", "getWeather"]
    assert "Pays a customer" in inlined(second).messages[-1].tool_results[0].content
    assert names(last) == [*names(first), "refund", "topic7"]
    assert all(map(extends, model.requests, model.requests[1:]))


def test_a_call_of_a_tool_that_was_not_shown_does_not_run_until_it_is(start):
    model = ScriptedModel([ToolUse("refund"), ToolUse("refund"), "ok"])
    results = [r for m in start(model, tools=TOOLS)("hello").messages for r in m.tool_results]
    assert [result.content for result in results] == [
        "Not run: no tool named 'refund' was shown. Use find_tools to find one.",
        "ran refund",
    ]


def test_a_found_call_that_waits_survives_a_restart(start, store, inbox):
    tools = [*FILLERS, dataclasses.replace(REFUND, needs_approval=True)]
    model = ScriptedModel([find("refund"), [ToolUse("refund"), ToolUse("topic1")], "ok"])
    with start(model, tools=tools, store=store) as agent:
        agent.supervisor.tell(Prompt("hello", reply_to=inbox))
        asked = inbox.take(events.ApprovalNeeded)
    agent = start(model, tools=tools, store=store)
    agent.decide(asked.approval_id, True)
    (result,) = agent.resume()
    assert [r.status for r in result.messages[-2].tool_results] == ["success", "error"]
    assert extends(*model.requests[1:])


@pytest.mark.parametrize("by", ["prompt", "hook", "the parent's prompt"])
def test_a_denied_tool_is_never_offered(start, by):
    @hook(hooks.BeforeModelCallEvent)
    def deny(event):
        event.tools = [tool for tool in event.tools if by != "hook" or tool.name != "refund"]

    script = [find("pay back"), ToolUse("refund"), ToolUse("refund"), "ok"]
    if by == "the parent's prompt":
        script = [ToolUse("clerk", {"task": "refund me"}), *script, "ok"]
    model, tools = ScriptedModel(script), [*TOOLS, sub_agent("clerk", "Refunds.", tools=TOOLS)]
    allowed = None if by == "hook" else [tool.name for tool in tools if tool is not REFUND]
    start(model, tools=tools, hooks=[deny])("refund me", tools=allowed)
    assert len(model.requests) == len(script)
    for request in model.requests:
        assert "find_tools" in names(request) and "refund" not in names(request)
        assert b"ran refund" not in encode(request)


def test_a_hook_that_leaves_few_tools_has_them_all_shown(start):
    @hook(hooks.BeforeModelCallEvent)
    def pick(event):
        event.tools = event.tools[:2]

    model = ScriptedModel([find("refund"), "ok"])
    result = start(model, tools=TOOLS, hooks=[pick])("refund")
    assert names(model.requests[0]) == ["topic0", "topic1"]
    assert first_result(result).content.endswith("The tools are: topic0, topic1.")


def test_a_long_conversation_keeps_its_tools_within_their_share(start):
    model = ScriptedModel(["ok " * 100] * 60)
    agent = start(model, tools=TOOLS)
    for n in range(60):
        agent(f"subject{n} and subject{n + 100}")
        request = model.requests[-1]
        assert {f"topic{n}", f"topic{n + 100}"} <= set(names(request))
        assert len(encode(request.tools)) <= bytes_in(8192, MAX_SHOWN_SHARE) + len(request.tools)
    assert len(agent.messages()) < 120
    assert sum(map(extends, model.requests, model.requests[1:])) >= 45


def test_a_context_that_turns_out_small_is_searched(start):
    def script(request):
        model.context_length = 8192
        return ContextWindowOverflowError() if len(request.tools) > 10 else " ".join(names(request))

    model = ScriptedModel(script, context_length=2**24)
    assert start(model, tools=TOOLS)("refund").text == "find_tools refund"


def test_the_tools_that_no_prompt_names_are_always_shown(start):
    own = [ask_user, recall, *memory(scope=lambda context: context)]
    start(model := ScriptedModel(["ok"]), tools=[*TOOLS, *own])("weather")
    assert names(model.requests[0]) == [*(tool.name for tool in own), "find_tools", "getWeather"]


def test_a_tool_of_the_finders_name_keeps_it(start):
    model = ScriptedModel([ToolUse("find_tools_", {"query": "own"}), find("x"), "ok"])
    result = start(model, tools=[*TOOLS, named("find_tools", "Our own.")])("hello")
    assert result.messages[-2].tool_results[0].content == "ran find_tools"


INDEX = ToolIndex([tool.spec for tool in TOOLS])


@pytest.mark.parametrize(
    "text", ["REFUNDS", "请帮我退款", "réfund", 'NOT "refund* (x:y^', "paying"]
)
def test_ways_to_ask(text):
    assert INDEX.matches(text) == ["refund"]


@settings(max_examples=200)
@given(st.text() | st.text("\"'*^:()-+ \0NEARORD"))
def test_any_text_is_a_query(text):
    assert "refund" in INDEX.matches(f"refund {text[:20]}")
    assert set(INDEX.matches(text)) <= {tool.name for tool in TOOLS}


@pytest.mark.parametrize("wire", WIRES)
def test_a_server_calls_found_tools_through_a_fixed_list(start, api, wire):
    dispatched = {"name": "refund", "arguments": '{"city": "Oslo"}'}
    api.replies += [
        wire.call("find_tools", {"query": "pay back"}),
        wire.call("call_tool", dispatched),
        wire.call("call_tool", {}),
        wire.say("ok"),
    ]
    result = start(wire.model(api, context_length=8192), tools=TOOLS)("weather")
    uses = [(use.name, use.input) for message in result.messages for use in message.tool_uses]
    assert uses[1:] == [("refund", {"city": "Oslo"}), ("call_tool", {})]
    assert result.messages[4].tool_results[0].content == "ran refund"
    bodies = api.bodies[-4:]
    assert all(body["tools"] == bodies[0]["tools"] for body in bodies)
    assert "Pays a customer" in json.dumps(bodies[1]) and "refund" not in json.dumps(bodies[0])


def test_a_local_model_keeps_its_prefix_when_a_prompt_brings_tools(start, tiny_gguf):
    agent = start(LocalModel(tiny_gguf, max_tokens=4, threads=1), tools=TOOLS)
    usages = []
    for text in ("How is the weather?", "Refund me."):
        agent.supervisor.ask(Prompt(text))
        usages.append(agent.runs()[-1].result.metrics)
    first, second = usages
    assert second.cached_tokens >= first.input_tokens
    assert second.input_tokens - first.input_tokens > 50


def test_tools_change_from_the_next_model_call(start):
    def swap() -> None:
        agent.tools.add(REFUND)
        agent.tools.remove("swap")

    model = ScriptedModel([ToolUse("swap"), [ToolUse("refund"), ToolUse("swap")], "ok", "ok"])
    agent = start(model, tools=[WEATHER])
    assert agent.tools.add(swap).name == "swap"
    assert [r.status for r in agent("go").messages[-2].tool_results] == ["success", "error"]
    agent("again", tools=["getWeather"])
    assert [*map(names, model.requests[::2])] == [["getWeather", "swap"], ["getWeather", "refund"]]
    assert names(model.requests[-1]) == ["getWeather"]


def test_bad_changes_are_refused(start):
    agent = start(tools=[REFUND])
    with pytest.raises(RefusedError, match="there is a tool named refund"):
        agent.tools.add(named("refund"))
    with pytest.raises(RefusedError, match="no tool named 'refnd'"):
        agent.tools.remove("refnd")
    with pytest.raises(TypeError, match="wrap it"):
        AddTool(print)
    assert agent("call refund").text == "ran refund"


def test_tools_are_indexed_once_even_if_a_hook_copies_them(start):
    @hook(hooks.BeforeModelCallEvent)
    def fewer(event):
        event.tools = event.tools[1:]

    with mock.patch("loopl_actors.actors.tool_pool.ToolIndex", wraps=ToolIndex) as build:
        agent = start(tools=TOOLS, hooks=[fewer])
    assert [agent(text).text for text in ("forecast", "refund")] == ["forecast", "refund"]
    assert build.call_count == 1
    agent.tools.remove("refund")
    agent.tools.add(dataclasses.replace(REFUND, input_schema={}))
    agent("refund")
    assert build.call_count == 2


def test_a_recording_keeps_which_tools_are_always_shown(tmp_path):
    path, model = tmp_path / "run.yaml", ScriptedModel([ToolUse("clock"), "ok"])
    tools = [*FILLERS[:20], named("clock", always_shown=True)]
    with RecordingAgent(path, model, tools=tools) as agent:
        agent("subject3")
    assert "ran clock" in path.read_text()
    replay(path).check()
    replay(path, tools=tools).check()


def test_a_recording_keeps_searches_and_changes(tmp_path):
    path, script = tmp_path / "run.yaml", ["ok", find("pay"), ToolUse("refund"), "ok", "ok"]
    with RecordingAgent(path, ScriptedModel(script), tools=FILLERS[:20]) as agent:
        agent("subject3")
        agent.tools.add(REFUND)
        agent("more")
        agent.tools.remove("refund")
        agent("last")
    assert "ran refund" in path.read_text() and "differs" not in path.read_text()
    for report in (replay(path), replay(path, tools=[*FILLERS[:20], REFUND])):
        assert report.passed, report
