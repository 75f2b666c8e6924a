"""Each family's real template is the oracle for its parser and its grammar."""

import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jsonschema import Draft202012Validator

from loopl_actors.protocol.content import Message, ToolResult, ToolUse
from model_worker.output.parser import Parser, ReplyStart
from tests.worker.dialects.families import FAMILIES, assemble, blocks_of, family, request, tool, use

AWKWARD = st.text(" \n\t\"'\\{}[]()<>,:=/$a7é€😀", max_size=8)
TEXT = AWKWARD | st.sampled_from(["42", "true", "None", "a)b", "</tool", '{"name": "x"}'])
NAMES = st.sampled_from(["a", "ab", "path", "name", "type", "max_n", "Size2"])
SCALARS = [
    ({"type": "string"}, TEXT),
    ({"type": "integer"}, st.integers(-(10**20), 10**20)),
    ({"type": "integer", "minimum": 3, "maximum": 40}, st.integers(3, 40)),
    ({"type": "number"}, st.floats(allow_nan=False, allow_infinity=False) | st.integers(-5, 5)),
    ({"type": "boolean"}, st.booleans()),
    ({"type": ["integer", "null"]}, st.none() | st.integers(-5, 5)),
    ({"enum": ["up", "up to", "né", 3]}, st.sampled_from(["up", "up to", "né", 3])),
]


def array_of(item):
    return {"type": "array", "items": item[0]}, st.lists(item[1], max_size=3)


def map_of(item):
    schema = {"type": "object", "additionalProperties": item[0]}
    return schema, st.dictionaries(NAMES | st.just("New York"), item[1], max_size=2)


def object_of(members):
    """The first half of the members are required. Values have their keys in any order."""
    required = list(members)[: len(members) // 2]
    schema = {"type": "object", "properties": {k: s for k, (s, _) in members.items()}}
    values = st.fixed_dictionaries(
        {key: members[key][1] for key in required},
        optional={key: members[key][1] for key in members if key not in required},
    )
    shuffled = values.flatmap(lambda value: st.permutations(list(value.items()))).map(dict)
    return schema | {"required": required}, shuffled


def objects(values):
    return st.dictionaries(NAMES, values, max_size=4).map(object_of)


VALUES = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: inner.map(array_of) | inner.map(map_of) | objects(inner),
    max_leaves=4,
)
TOOLS = st.dictionaries(
    st.sampled_from(["get", "get_all", "fs.read", "a-b"]), objects(VALUES), min_size=1, max_size=3
)


def specs(kinds):
    return tuple(tool(name, s["required"], **s["properties"]) for name, (s, _) in kinds.items())


def survives(name, arguments):
    """LFM2.5's template puts quotes around a string without escaping it."""
    strings = (value for value in arguments.values() if isinstance(value, str))
    return name != "lfm2.5" or not any("'" in text or "\\" in text for text in strings)


def rendered(model, tools, calls):
    """What the template puts between the first prompt and the end of the model's turn."""
    uses = [ToolUse(name, arguments) for name, arguments in calls]
    task, results = Message("user", "Go on."), [ToolResult(u.id, "done") for u in uses]
    first = model.prompt(task, tools=tools)
    second = model.prompt(task, Message("assistant", uses), Message("user", results), tools=tools)
    assert second.startswith(first)
    reply = second.removeprefix(first)
    ends = [model.spelled([token]) for token in model.vocabulary.eog]
    ends.append(f"\n{calls[0][0]} returned: done")  # SmolLM2's turn goes on with the results
    return reply[: min(reply.find(end) for end in ends if end and end in reply)]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_dialect_is_detected_from_the_template(name):
    assert family(name).chat.dialect.name == FAMILIES[name][2]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=20)
@given(kinds=TOOLS, data=st.data())
def test_rendered_calls_fit_the_grammar_and_parse_back_wherever_cut(name, kinds, data):
    model, tools = family(name), specs(kinds)
    one_call = st.sampled_from(list(kinds)).flatmap(
        lambda key: st.tuples(st.just(key), kinds[key][1].filter(lambda a: survives(name, a)))
    )
    most = 1 if model.chat.dialect.between is None else 3
    drawn = data.draw(st.lists(one_call, min_size=1, max_size=most))
    calls = [call for n, call in enumerate(drawn) if call not in drawn[:n]]  # A repeat is dropped.
    text, expected = rendered(model, tools, calls), [use(*call) for call in calls]

    assert model.generate(text, tools=tools) == (expected, "tool_use")

    schemas = {spec.name: spec.input_schema for spec in tools}
    cut = data.draw(st.integers(0, len(text)))
    for chunks in ([text], list(text), [text[:cut], text[cut:]]):
        parser = Parser(model.chat.dialect, schemas, opening=ReplyStart(name == "qwen3.5"))
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        assert blocks_of(events + parser.close(cut=False)) == expected


STRICT = (
    tool("move", ["to"], to={"enum": ["left", "right"]}, steps=SCALARS[2][0], fast=SCALARS[4][0]),
    tool("mark", cells={"type": "array", "items": SCALARS[5][0], "minItems": 1, "maxItems": 2}),
    tool("now"),
)


@pytest.mark.parametrize(
    "name", [*FAMILIES, "deepseek-ai-DeepSeek-V4", "GLM-4.6", "Kimi-K2-Instruct"]
)
def test_a_model_that_picks_at_random_still_makes_valid_calls(name):
    model, random = family(name), np.random.default_rng(0)
    dialect = model.chat.dialect
    opening = "</think>" * ("DeepSeek" in name) + model.call(("move", {})).partition("move")[0]
    opening += 'move", "parameters":' if dialect.bare else ""
    for _ in range(4):
        reply, events = model.chat.start(request(tools=STRICT)).decoder, []
        tokens = model.tokens(opening)
        for _ in range(2000):
            events += [event for token in tokens for event in reply.push(token)]
            if reply.ended:
                break
            if not (tokens := reply.forced()):
                logits = random.random(model.vocabulary.size, dtype=np.float32)
                reply.mask(logits)
                tokens = [int(logits.argmax())]
                assert reply.allows(tokens[0])
        blocks, reason = assemble([*events, *reply.close(reply.ended)])
        assert reason == "tool_use"
        for call in blocks:
            schema = next(spec.input_schema for spec in STRICT if spec.name == call.name)
            assert Draft202012Validator(schema).is_valid(call.input), json.dumps(call.input)
