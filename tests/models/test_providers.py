"""Servers that differ from the vendors' own formats, and servers that cannot be trusted."""

import itertools
import json
from dataclasses import dataclass

import msgspec
import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    ContextWindowOverflowError,
    Limits,
    MaxTokensReachedError,
    Message,
    Model,
    ModelThrottledError,
    ModelUnavailableError,
    ReasoningBlock,
    Tool,
    ToolContext,
    ToolResult,
    ToolUse,
    events,
    tool,
)
from loopl_actors.models.remote import http
from loopl_actors.testing import ScriptedModel
from loopl_actors.testing.scripted_model import play
from tests.models.test_remote_models import HI, drain, error, over, piece
from tests.support.mock_api import WIRES, Anthropic, Ollama, OpenAI, Refusal, Responses


@pytest.fixture(params=[OpenAI, Anthropic])
def wire(request):
    return request.param


def key(ctx: ToolContext):
    return ctx.tool_use_id


@over(*WIRES)
def test_each_call_has_an_id_of_ours_and_the_server_gets_its_own_back(wire, api):
    api.replies += [wire.call("key", {}), wire.say("ok")] * 2
    with Agent(wire.model(api), tools=[key]) as agent:
        runs = [list(agent.stream("go", conversation=who)) for who in ("alice", "bob")]
    keys = [run[-1].result.messages[2].tool_results[0].content for run in runs]
    assert len({*keys, "call_1"}) == 3
    for run, own in zip(runs, keys, strict=True):
        assert {e.tool_use_id for e in run if isinstance(e, events.ToolUseStream)} == {own}
        assert run[-1].result.messages[1].tool_uses[0].id == own
    assert json.dumps(api.bodies[1]).count('"call_1"') == 2


class OwnModel(Model):
    def stream(self, request):
        return play(ToolUse("key", {}, "same") if len(request.messages) < 5 else "ok")


@pytest.mark.parametrize(
    "model", [OwnModel(), ScriptedModel([*[ToolUse("key", {}, "same")] * 2, "ok"])]
)
def test_no_model_can_give_two_calls_one_id(model):
    with Agent(model, tools=[key]) as agent:
        keys = {r.content for message in agent("go").messages for r in message.tool_results}
    assert len(keys) == 2


def test_a_calls_id_outlasts_a_restart(api, tmp_path):
    api.replies += [OpenAI.call("key", {}), OpenAI.say("ok")]
    options = {"tools": [tool(key, needs_approval=True)], "store": tmp_path / "db"}
    with Agent(OpenAI.model(api), **options) as agent:
        stream = agent.stream("go", run_id="r")
        asked = next(event for event in stream if isinstance(event, events.ApprovalNeeded))
    with Agent(OpenAI.model(api), **options) as agent:
        agent.decide(asked.approval_id, True)
        agent("go", run_id="r")
    result = {"role": "tool", "tool_call_id": "call_1", "content": asked.tool_use.id}
    assert api.bodies[1]["messages"][2] == result


def test_an_id_that_a_server_repeats_goes_back_only_where_it_is_unambiguous(wire, api):
    def turn(*ids):
        calls = Message("assistant", [ToolUse("f", {}, own, "theirs") for own in ids])
        return calls, Message("user", [ToolResult(own, "") for own in ids])

    api.replies.append(wire.say("ok"))
    drain(wire.model(api), HI, *turn("a", "b"), *turn("c"))
    sent = json.dumps(api.bodies[0])
    counts = [sent.count(f'"{name}"') for name in ("theirs", "a", "b", "c")]
    assert counts == ([4, 0, 2, 0] if wire is OpenAI else [2, 0, 2, 2])


def test_a_call_that_was_stored_without_a_providers_id_goes_back_under_its_own(api):
    stored = b'{"role":"assistant","content":[{"type":"tool_use","name":"f","input":{},"id":"x"}]}'
    api.replies.append(OpenAI.say("ok"))
    call = msgspec.json.decode(stored, type=Message)
    drain(OpenAI.model(api), HI, call, Message("user", [ToolResult("x", "")]))
    assert json.dumps(api.bodies[0]).count('"x"') == 2


MUCH = "x" * 5000
FIRST = OpenAI.chunks(piece(0, "", "f", "1"))[:1]
OPEN = Anthropic.block(0, {"type": "text", "text": ""})[:1]


@pytest.mark.parametrize(
    ("kind", "opening", "more"),
    [
        (OpenAI, FIRST, lambda n: OpenAI.chunks(piece(1, MUCH, "f"))[0]),
        (OpenAI, FIRST, lambda n: OpenAI.chunks(piece(n, "", MUCH))[0]),
        (OpenAI, FIRST, lambda n: OpenAI.chunks({"content": MUCH})[0]),
        (OpenAI, [], lambda n: OpenAI.chunks({"reasoning_details": [{"data": MUCH}]})[0]),
        (OpenAI, [], lambda n: OpenAI.chunks({"content": MUCH * 10})[0]),
        (Anthropic, OPEN, lambda n: Anthropic.block(n, {"type": "text", "text": MUCH})[0]),
        (Anthropic, OPEN, lambda n: Anthropic.block(0, {}, {"signature": MUCH})[1]),
        (Responses, [], lambda n: Responses.function(n, MUCH, {})[0]),
        (Responses, [], lambda n: Responses.reasoning(n, MUCH)[-1]),
        (Ollama, [], lambda n: Ollama.call("f", {"a": MUCH})[1]),
    ],
    ids=[
        *("second call", "calls", "late text", "opaque", "one piece", "later blocks", "signature"),
        *("open items", "whole items", "whole calls"),
    ],
)
def test_an_endless_reply_is_cut_wherever_it_grows(api, kind, opening, more):
    api.replies.append(itertools.chain(opening, map(more, itertools.count(1))))
    config = AgentConfig(limits=Limits(max_reply_chars=20_000))
    with Agent(kind.model(api), config=config) as agent:
        with pytest.raises(MaxTokensReachedError):
            agent("go")
        assert len(msgspec.json.encode(agent.history())) < 21_000
        assert api.hung_up.wait(30)


@pytest.mark.parametrize("reply", [[MUCH * 200], Refusal(500, MUCH * 200)], ids=["event", "error"])
@over(*WIRES)
def test_no_more_is_read_of_one_event_or_error_than_could_be_used(wire, api, reply, monkeypatch):
    monkeypatch.setattr(http, "MAX_EVENT_BYTES", 100_000)
    api.replies.append(reply)
    with pytest.raises(ModelUnavailableError, match="over 100,000 bytes"):
        drain(wire.model(api))


def test_opaque_fields_return_as_they_came_over_a_restart(api, tmp_path):
    extra = {"extra_content": {"google": {"thought_signature": "c2VhbA=="}}}
    thought = {"type": "reasoning.text", "index": 0}
    secret = {"type": "reasoning.encrypted", "index": 1, "data": "xyz"}
    api.replies += [
        OpenAI.chunks(
            {"reasoning_details": [thought | {"text": "h", "signature": None}]},
            {"reasoning_details": [thought | {"text": "m", "signature": "s"}, secret]},
            piece(0, "{}", "key", "1"),
            {"tool_calls": [{"index": 0, **extra}]},
            piece(1, "{}", "key", "2"),
        ),
        OpenAI.chunks({"content": "ok", **extra}),
        OpenAI.say("ok"),
    ]
    for text in ("go", "again"):
        with Agent(OpenAI.model(api), tools=[key], store=tmp_path / "db") as agent:
            agent(text)
    calls, answer = (m for m in api.bodies[-1]["messages"] if m["role"] == "assistant")
    plain = {"type": "function", "function": {"name": "key", "arguments": "{}"}}
    assert calls["tool_calls"] == [{"id": "1", **plain, **extra}, {"id": "2", **plain}]
    assert calls["reasoning_details"] == [thought | {"text": "hm", "signature": "s"}, secret]
    assert answer == {"role": "assistant", "content": "ok", **extra}


def test_reasoning_that_was_refused_once_is_not_sent_again_but_newer_reasoning_is(api, tmp_path):
    stale = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block.")
    old, new, done = (Anthropic.call("key", {}, "old"), Anthropic.call("key", {}, "new"), "ok")
    api.replies += [old, stale, new, Anthropic.say(done), Anthropic.say(done)]
    for text in ("go", "again"):
        with Agent(Anthropic.model(api), tools=[key], store=tmp_path / "db") as agent:
            agent(text)
    thoughts = [
        [b["thinking"] for m in body["messages"] for b in m["content"] if b["type"] == "thinking"]
        for body in api.bodies
    ]
    assert thoughts == [[], ["old"], [], ["new"], ["new"]]


def test_content_in_parts_is_text_and_reasoning(api):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    parts = [thinking, {"type": "text", "text": "It "}, {"type": "reference"}, "is "]
    reply = OpenAI.chunks({"content": parts}, {"content": {"type": "text", "text": "so."}})
    whole = {"choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]}
    api.replies += [reply, [whole]]
    with Agent(OpenAI.model(api)) as agent:
        assert agent("go").text == "It is so."
        assert agent("Really?").text == "Yes."
    sent = api.bodies[1]["messages"][1]["content"]
    assert sent == [thinking, {"type": "text", "text": "It is so."}]


def test_reasoning_after_a_call_is_kept(api):
    api.replies += [OpenAI.chunks(piece(0, "{}", "f"), {"reasoning": "hm"}), OpenAI.say("ok")]
    with Agent(OpenAI.model(api)) as agent:
        assert "hm" in [
            b.text for b in agent("go").messages[1].content if type(b) is ReasoningBlock
        ]
    assert api.bodies[1]["messages"][1]["reasoning"] == "hm"


def test_a_field_that_is_null_is_as_good_as_absent(api):
    opening = {"type": "text", "text": None}
    api.replies.append(
        Anthropic.chunks(*Anthropic.block(0, opening, {"text": "a", "thinking": None}))
    )
    with Agent(Anthropic.model(api)) as agent:
        assert agent("go").text == "a"


def test_a_chunk_of_no_known_shape_is_named_as_the_servers_fault(api):
    api.replies.append([{"choices": ["text"]}])
    with pytest.raises(ModelUnavailableError, match="sent a bad reply"):
        drain(OpenAI.model(api))


SHARED_POOL = {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}
TOO_MANY = "The input token count (9) exceeds the maximum number of tokens allowed (8)."


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Refusal(500, {"error": SHARED_POOL}), ModelThrottledError),
        ([{"type": "error", "error": SHARED_POOL}], ModelThrottledError),
        (error(429, "Rate limit reached for m on tokens per min (TPM)"), ModelThrottledError),
        (error(429, "Request too large for m: Limit 8, Requested 9."), ContextWindowOverflowError),
        (Refusal(400, [{"error": {"code": 400, "message": TOO_MANY}}]), ContextWindowOverflowError),
        (error(400, "This model's maximum prompt length is 8"), ContextWindowOverflowError),
        (error(400, "Please reduce the length of the messages."), ContextWindowOverflowError),
        (error(400, "Your request exceeded model token limit: 8"), ContextWindowOverflowError),
    ],
)
def test_a_full_server_is_told_from_a_request_that_is_too_long(wire, api, reply, kind):
    api.replies.append(reply)
    with pytest.raises(kind):
        drain(wire.model(api))


class Truncating:
    """Keeps the newest messages that fit, as Ollama does, and calls `read` until told to stop."""

    def __init__(self, api, calls, kept=4096, fingerprint=None):
        self.calls, self.kept, self.fingerprint = calls, kept, fingerprint
        self.replies_without_task = 0
        api.answer = self.answer

    async def answer(self, body):
        messages = list(body["messages"])
        while (tokens := len(json.dumps(messages)) // 4) > self.kept and len(messages) > 1:
            del messages[0]
        if messages[0]["content"] != "The task":
            self.replies_without_task += 1
            reply = OpenAI.call("guess", {})
        else:
            self.calls -= 1
            reply = OpenAI.call("read", {"page": self.calls}) if self.calls else OpenAI.say("done")
        reply[0]["system_fingerprint"] = self.fingerprint
        reply[-2]["usage"]["prompt_tokens"] = tokens
        return reply


def read_on(model, words):
    with Agent(model, tools=[tool(lambda page: "word " * words, name="read")]) as agent:
        result = agent("The task")
    assert result.text == "done"
    assert {use.name for message in result.messages for use in message.tool_uses} == {"read"}


@pytest.mark.parametrize(("words", "given"), [(800, None), (800, 16384), (300, None), (1500, None)])
def test_a_count_that_stays_level_gives_away_a_server_that_truncates(api, words, given):
    server = Truncating(api, calls=20)
    read_on(model := OpenAI.model(api, context_length=given), words)
    assert (server.replies_without_task, model.context_length) == (1, 4096)


@pytest.mark.parametrize(("kept", "listed"), [(2048, True), (32768, True), (4096, False)])
def test_ollama_is_asked_how_much_it_keeps(api, kept, listed):
    if listed:
        api.pages["/api/ps"] = {"models": [{"name": "m:latest", "context_length": kept}]}
    server = Truncating(api, calls=12, kept=kept, fingerprint="fp_ollama")
    read_on(model := OpenAI.model(api), 400)
    assert (server.replies_without_task, model.context_length) == (0, kept)


def test_a_first_request_that_was_truncated_is_an_overflow(api):
    Truncating(api, calls=1)
    with pytest.raises(ContextWindowOverflowError, match="dropped"):
        drain(OpenAI.model(api), *[Message("user", "a " * 1500), Message("assistant", "b")] * 9, HI)


def test_a_template_that_drops_old_reasoning_is_not_taken_for_truncation(api):
    replies = [OpenAI.call("key", {}, "hm " * 2000), OpenAI.say("ok"), OpenAI.say("ok")]
    for reply, tokens in zip(replies, (1100, 3200, 1500), strict=True):
        reply[-2]["usage"]["prompt_tokens"] = tokens
    api.replies += replies
    with Agent(model := OpenAI.model(api), tools=[key]) as agent:
        assert [agent(text).text for text in ("go", "word " * 200)] == ["ok", "ok"]
    assert model.context_length == 8192


@dataclass
class Place:
    city: str


class Tree(msgspec.Struct):
    children: list["Tree"]


def sent_schema(wire, api, offered):
    api.replies.append(wire.say("ok"))
    drain(wire.model(api), tools=(offered.spec,))
    (sent,) = api.bodies[-1]["tools"]
    return sent["function"]["parameters"] if wire is OpenAI else sent["input_schema"]


def test_schemas_are_sent_in_the_form_that_every_server_takes(wire, api):
    def travel(start: Place, end: Place, stops: list, seat: tuple[int, int], plan: Tree): ...

    sent = sent_schema(wire, api, tool(travel))
    start, end, stops, seat, plan = sent["properties"].values()
    assert start == end and start["properties"] == {"city": {"type": "string"}}
    assert (stops["items"], seat["items"]) == ({}, {"type": "integer"})
    assert plan["properties"]["children"]["items"] == {"$ref": "#/$defs/Tree"}
    assert sent["$defs"]["Tree"] == plan


def test_a_choice_at_the_top_becomes_one_object_and_is_still_checked(wire, api):
    def form(kind, field):
        fields = {"by": {"const": kind}, field: {"type": "string"}, "const": True}
        return {"properties": fields, "required": ["by", field]}

    find = Tool("find", "", {"oneOf": [form("id", "id"), form("name", "name")]}, dict)
    sent = sent_schema(wire, api, find)
    assert sent.keys() == {"type", "properties", "required", "description"}
    assert sent["properties"] == {
        "by": {"anyOf": [{"enum": ["id"]}, {"enum": ["name"]}]},
        "id": {"type": "string"},
        "const": {},
        "name": {"type": "string"},
    }
    assert sent["required"] == ["by"] and "(by, id) or (by, name)" in sent["description"]
    api.replies += [wire.call("find", {"by": "id"}), wire.say("ok")]
    with Agent(wire.model(api), tools=[find]) as agent:
        assert agent("go").messages[2].tool_results[0].status == "error"


def test_definitions_that_would_multiply_stay_references(api):
    levels = {
        f"n{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/n{n + 1}"})}  # noqa: RUF024
        for n in range(40)
    }
    schema = {"$ref": "#/$defs/n0", "$defs": levels | {"n40": {"type": "string"}}}
    assert len(json.dumps(sent_schema(OpenAI, api, Tool("f", "", schema, dict)))) < 50_000
