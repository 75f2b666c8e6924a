"""Each limit lets its own value through, and meets one more with a clear refusal."""

import itertools
import json
import sys

import pytest

from loopl_actors import (
    AgentConfig,
    Limits,
    Message,
    Prompt,
    Tool,
    ToolResult,
    ToolUse,
    events,
    sub_agent,
)
from loopl_actors.testing import ScriptedModel
from tests.soak.inputs import nested
from tests.soak.kit import ROOT, until

ANYTHING = Tool("take", "Take anything.", {"type": "object"}, lambda **given: "taken")


def limited(**limits):
    return AgentConfig(limits=Limits(**limits))


@pytest.mark.parametrize(
    "excess", [{"text": "x" * 101}, {"system_prompt": "x" * 100}, {"context": "x" * 98}]
)
def test_prompt_size(start, inbox, excess):
    agent = start(config=limited(max_prompt_chars=100))
    agent.supervisor.tell(Prompt(**{"text": "x", **excess}, reply_to=inbox))
    result = inbox.result()
    assert result.reason == "too_large" and "max_prompt_chars is 100" in result.summary
    assert len(inbox.seen) == 1 and agent.runs() == []
    assert agent("x" * 100).outcome == "answered"


def test_result_size(start):
    def read(size: int) -> str:
        """Read."""
        return "head".ljust(size - 4, "x") + "tail"

    agent = start(tools=[read], config=limited(max_result_chars=200))
    assert agent('call read {"size": 200}').text == read(200)
    clipped = agent('call read {"size": 201}').text
    assert clipped.startswith("head") and clipped.endswith("tail") and len(clipped) <= 200
    assert f"[{193 - clipped.count('x')} characters left out" in clipped


def test_reply_size(start):
    agent = start(ScriptedModel([itertools.repeat("word ")]), config=limited(max_reply_chars=1000))
    result = agent.supervisor.ask(Prompt("go")).result
    assert (result.reason, len(result.text)) == ("output_limit", 1000)


def test_argument_depth(start):
    agent = start(tools=[ANYTHING], config=limited(max_argument_depth=5))
    assert agent(f"call take {json.dumps({'a': nested(4)})}").text == "taken"
    assert "more than 5 levels" in agent(f"call take {json.dumps({'a': nested(5)})}").text


def test_calls_per_reply(start):
    model = ScriptedModel([[ToolUse("take", {"n": n}) for n in range(4)], "done"])
    agent = start(model, tools=[ANYTHING], config=limited(max_calls_per_reply=3))
    *taken, refused = (result.content for result in agent("go").messages[2].tool_results)
    assert taken == ["taken"] * 3 and "at most 3 calls" in refused


def test_queued_prompts(start, stuck, hang, inbox):
    agent = start(tools=[stuck], config=limited(max_queued_prompts=2))
    for text in ("call stuck", "one", "two", "three"):
        agent.supervisor.tell(Prompt(text, reply_to=inbox, run_id=text))
    refused = inbox.result()
    assert (refused.run_id, refused.reason) == ("three", "queue_full")
    assert "max_queued_prompts" in refused.summary
    status = agent.status()
    assert (status.running, status.queued) == (1, 2)
    hang.release()
    assert [inbox.result().text for _ in range(3)] == ["released", "one", "two"]


def test_agent_depth(start):
    def delegating(task):
        return f"call helper {json.dumps({'task': task})}"

    helper = sub_agent("helper", "Help.", tools=[sub_agent("helper", "Help.")])
    agent = start(tools=[helper], config=limited(max_agent_depth=1))
    assert agent(delegating("fine")).text == "fine"
    assert "may nest 1 deep" in agent(delegating(delegating("too deep"))).text


def test_threads(start, stuck, hang, inbox):
    entered = []

    def counted() -> str:
        """Block."""
        entered.append(1)
        return stuck()

    agent = start(tools=[counted], config=limited(threads=2))
    for number in range(5):
        agent.supervisor.tell(Prompt("call counted", f"c{number}", inbox))
    hang.reached(2)
    until(lambda: len(inbox.all(events.ToolStarted)) == 5)
    assert len(entered) == 2
    hang.release()
    assert [inbox.result().text for _ in range(5)] == ["released"] * 5


def test_json_near_the_recursion_limit_is_refused_or_stays_readable(start, store):
    """A value that one thread's stack can just encode may be too deep for the next thread's."""
    agent, limit = start(store=store), sys.getrecursionlimit()
    for depth in (*range(limit - 150, limit, 3), 10, 100, 10_000):
        value = nested(depth)
        call = [ToolUse("take", {"a": value}, "id")]
        turn = [Message("assistant", call), Message("user", [ToolResult("id", "taken")])]
        try:
            agent("hello", conversation=f"context {depth}", context=value)
            agent.replace_messages(f"window {depth}", turn)
            agent.history(f"window {depth}")
        except ValueError as error:
            assert depth > 10 and "deep" in str(error)
        output = Prompt("[" * depth + "]" * depth, f"output {depth}", output={"type": "array"})
        assert agent.supervisor.ask(output).result.reason in (None, "invalid_output")
    assert agent.runs() and not any(agent.status().restarts.values())


@pytest.mark.parametrize("name", Limits.__struct_fields__)
def test_each_limit_is_documented_with_its_default(name):
    row = f"| `{name}` | {getattr(Limits(), name):,} |"
    assert row in (ROOT / "docs" / "guarantees.md").read_text()
