"""What the grammar holds a model to, what it leaves open, and what it decides for it."""

import dataclasses
import enum
import json

import msgspec
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher

from loopl_actors.protocol.content import ReasoningBlock, TextBlock, ToolSpec
from tests.worker.dialects.families import FAMILIES, family, request, tool, use

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NOTATIONS = ["smollm2", "qwen3-coder", "gemma4", "lfm2.5"]
ECHO = (tool("echo", text=STRING),)
POINT = tool("point", x=INTEGER, y=STRING).input_schema


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Tree:
    colour: Colour
    children: list["Tree"] = dataclasses.field(default_factory=list)
    span: tuple[int, str] | None = None


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0)
    tags: dict[str, float] = {}
    parent: "Order | None" = None


def member(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def link(reference):
    return {"type": "object", "properties": {"next": {"$ref": reference}}}


WIDE = {f"k{i}": 1 for i in reversed(range(80))}
SCHEMAS = {
    "dataclass": (
        msgspec.json.schema(Tree),
        [{"children": [{"span": [1, "a"], "colour": "red"}], "colour": "red", "span": None}],
        [
            {},
            {"colour": "blue"},
            {"colour": "red", "children": [{}]},
            {"colour": "red", "span": [1]},
        ],
    ),
    "pydantic": (
        Order.model_json_schema(),
        [{"parent": {"count": 2, "parent": None}, "tags": {"a": 0.5}, "count": 1}],
        [{"count": 0}, {"count": 1, "tags": {"a": "b"}}, {"count": 1, "other": 1}],
    ),
    "root reference": (
        link("#"),
        [{}, {"next": {"next": {}}}],
        [{"next": 1}],
    ),
    "union of objects": (
        {"oneOf": [POINT, member({"const": [1, {"a": None}]})]},
        [{"y": "b", "x": 1}, {"v": [1, {"a": None}]}],
        [{"x": 1}, {"v": [1]}],
    ),
    "allOf": ({"allOf": [POINT, member(INTEGER)]}, [{"v": 1, "x": 2, "y": ""}], [{"v": 1}]),
    "extra keys": (
        member(INTEGER) | {"additionalProperties": {"type": "boolean"}},
        [{"vv": True, "v": 1, "z": False}],
        [{"v": True}, {"z": True}, {"v": 1, "z": 1}],
    ),
    "bounded or free number": (
        member({"anyOf": [{"type": "integer", "minimum": 5}, {"type": "array", "items": INTEGER}]}),
        [{"v": 50}, {"v": [1]}],
        [{"v": 4}],
    ),
    "long chain of references": (
        {"$ref": "#/$defs/0", "$defs": {str(i): link(f"#/$defs/{i + 1}") for i in range(500)}},
        [{"next": {"next": {}}}],
        [{"next": 1}],
    ),
    "recursive inheritance": (
        {"allOf": [{"$ref": "#/$defs/B"}, link("#")], "$defs": {"B": link("#/$defs/B")}},
        [{"next": {"next": {}}}],
        [{"next": 1}],
    ),
    "definitions that double": (
        member({"$ref": "#/$defs/0"})
        | {"$defs": {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}},
        [{"v": 1}],
        [{}],
    ),
    "no arguments": ({"type": "object", "properties": {}}, [{}], [{"a": 1}]),
    "free-form member": (member({"type": "object", "properties": {}}), [{"v": {"a": 1}}], [{}]),
    "anything": ({"type": "object"}, [{}, {"a": [1, {"b": "c"}], "d": None}], []),
    "more keys than bits": (tool("t", **dict.fromkeys(WIDE, INTEGER)).input_schema, [WIDE], [{}]),
    "beyond the grammar": (
        member(
            {"type": "string", "pattern": "(?=a)(a)\\1", "format": "odd", "not": {"const": "b"}}
        ),
        [{"v": "aa"}],
        [{}],
    ),
    "impossible": (member({"type": "integer", "minimum": 2, "maximum": 1}), [{"v": 2}], [{}]),
    "dangling reference": (member({"$ref": "other.json#/x"}), [{"v": [1]}], [{}]),
    "empty cycle": (member({"$ref": "#/properties/v"}), [{"v": 1}], [{}]),
    "misshapen": (member({"type": "text", "required": True, "enum": 3}), [{"v": "a"}], [{}]),
}


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("case", SCHEMAS)
def test_real_schemas(name, case):
    model, (schema, good, bad) = family(name), SCHEMAS[case]
    tools = (ToolSpec("t", "", schema),)
    for arguments in good:
        result = model.generate(model.call(("t", arguments)), tools=tools)
        assert result == ([use("t", arguments)], "tool_use")
    for arguments in bad:
        assert not model.accepts(model.call(("t", arguments)), tools=tools), arguments


@pytest.mark.parametrize("name", FAMILIES)
def test_every_template_renders_every_schema(name):
    tools = tuple(ToolSpec(f"t{i}", "", schema) for i, (schema, *_) in enumerate(SCHEMAS.values()))
    prompt = family(name).prompt(tools=tools)
    assert all(spec.name in prompt for spec in tools)
    assert "colour" in prompt


def test_string_constraints_hold_in_json():
    model = family("smollm2")
    tools = (tool("t", code={"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3}),)
    codes = ["EUR", "EURO", "eur"]
    accepted = [model.accepts(model.call(("t", {"code": c})), tools=tools) for c in codes]
    assert accepted == [True, False, False]


def test_a_key_cannot_come_twice_nor_a_tool_be_invented():
    model = family("smollm2")
    text = model.call(("echo", {"text": "a"}))
    assert model.accepts(text, tools=ECHO)
    assert not model.accepts(text.replace('"a"', '"a", "text": "b"'), tools=ECHO)
    assert not model.accepts(text.replace("echo", "echo2"), tools=ECHO)


def test_the_grammar_reaches_each_of_many_tools():
    model = family("qwen3")
    tools = tuple(tool(f"tool_{i}", **{f"key_{i}": INTEGER}) for i in range(2000))
    assert model.accepts(model.call(("tool_1999", {"key_1999": 1})), tools=tools)
    assert not model.accepts(model.call(("tool_1999", {"key_199": 1})), tools=tools)


@pytest.mark.parametrize(
    ("name", "most_steps", "ends_itself"),
    [("smollm2", 7, True), ("qwen3", 5, False), ("gemma4", 4, False), ("phi3.5", 9, False)],
)
def test_markup_is_forced_in_the_tokens_that_the_model_would_use(name, most_steps, ends_itself):
    model = family(name)
    tokens = model.tokens(model.call(("echo", {"text": "hello"})))
    reply, steps = model.chat.start(request(tools=ECHO)).decoder, 0
    while tokens:
        forced = reply.forced()
        assert forced == tokens[: len(forced)]
        steps += not forced
        for _ in range(len(forced) or 1):
            reply.push(tokens.pop(0))
    assert steps <= most_steps
    assert reply.ended == ("tool_use" if ends_itself else None)


def test_picks_that_fit_cost_no_pass_over_the_vocabulary(monkeypatch):
    monkeypatch.delattr(LLMatcher, "compute_bitmask")
    model = family("llama3.2")
    arguments = {"text": "word " * 50}
    assert model.generate(model.call(("echo", arguments)), tools=ECHO)[0] == [
        use("echo", arguments)
    ]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_structured_reply_is_the_schema_or_calls(name):
    model, fields = family(name), {"tools": ECHO, "output_schema": POINT}
    dialect = model.chat.dialect
    lead = "</think>\n\n" if name == "qwen3.5" else dialect.before_answer
    answer = json.dumps({"y": "a <tool_call", "x": 1})
    assert model.generate(lead + answer, **fields) == ([TextBlock(answer)], "end_turn")
    call = model.call(("echo", {"text": "a"}))
    assert model.generate(call, **fields) == ([use("echo", {"text": "a"})], "tool_use")
    for wrong in ("", "Sure", '{"x": 1}', '{"x": "1", "y": ""}'):
        assert not model.accepts(lead + wrong, **fields)
    assert '"required": ["x", "y"]' in model.prompt(**fields)


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "ministral", "gpt-oss"])
def test_a_structured_reply_may_reason_first_but_not_end_there(name):
    model = family(name)
    dialect = model.chat.dialect
    thought = dialect.think[0] + " hm"
    lead = thought + dialect.think[1] + dialect.after_think + dialect.before_answer
    blocks, _ = model.generate(lead + "12", output_schema=INTEGER)
    assert blocks == [ReasoningBlock("hm"), TextBlock("12")]
    assert not model.accepts(lead + "twelve", output_schema=INTEGER)
    assert not model.accepts(thought, output_schema=INTEGER)


def test_the_mask_agrees_with_allows():
    model = family("smollm2")
    reply = model.chat.start(request(tools=ECHO)).decoder
    for token in model.tokens(model.call(("echo", {"text": "aXYZ"})).partition("XYZ")[0]):
        reply.push(token)
    logits = np.zeros(model.vocabulary.size, dtype=np.float32)
    reply.mask(logits)
    assert [reply.allows(token) for token in range(len(logits))] == list(logits == 0)
    assert not reply.allows(model.vocabulary.eos)
