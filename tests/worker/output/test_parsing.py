"""Replies as models really write them: loosely, cut off, or with reasoning first."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from loopl_actors.protocol.content import ReasoningBlock, TextBlock
from model_worker.output.parser import Parser
from tests.worker.dialects.families import FAMILIES, assemble, blocks_of, family, request, tool, use

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TOOLS = (
    tool("now"),
    tool("add", a=INTEGER),
    tool("say", t=STRING),
    tool("f", [], n=INTEGER, s=STRING, q=STRING, o={"type": ["string", "null"]}),
    tool("g", n={"type": ["integer", "null"]}),
)
NOW = use("now", {})
NOW_JSON = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
GPT_THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"

CASES = [
    ("hermes", '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>', [use("add", {"a": 1})]),
    ("hermes", '<tool_call>{"name": "now", "arguments": {}}', [NOW]),
    ("hermes", f"Sure.\n{NOW_JSON}\n{NOW_JSON}\n", [TextBlock("Sure."), NOW, NOW]),
    (
        "hermes",
        NOW_JSON.replace("{}", '{"t": "</tool_call>"}'),
        [use("now", {"t": "</tool_call>"})],
    ),
    ("hermes", NOW_JSON.replace("now", "gone"), [use("gone", {})]),
    ("hermes", "A `<tool_call>`, a < b, <tool", [TextBlock("A `<tool_call>`, a < b, <tool")]),
    ("hermes", "Done.</tool_call><tool_call>", [TextBlock("Done.")]),
    ("hermes", "<think>\nhm\n</think>\n\nHi ", [ReasoningBlock("hm"), TextBlock("Hi ")]),
    ("hermes", "<think>\n\n</think>\n\nHi", [TextBlock("Hi")]),
    ("hermes", "Write `<think>` first.", [TextBlock("Write `<think>` first.")]),
    ("hermes", "```\n<think>\n</think>\n```", [TextBlock("```\n<think>\n</think>\n```")]),
    ("hermes", "```\na\n```\n</think>`b`</think>", [TextBlock("```\na\n```\n`b`")]),
    ("hermes", "I <think>know.", [TextBlock("I know.")]),
    ("hermes", "</think>\n\nHi", [TextBlock("Hi")]),
    ("hermes", "<think>`a</think>So\n</think>Hi", [ReasoningBlock("`a"), TextBlock("So\nHi")]),
    ("hermes", "A\n<think>hm</think>B", [TextBlock("A"), ReasoningBlock("hm"), TextBlock("B")]),
    ("hermes", f"<think>{NOW_JSON}</think>No.", [ReasoningBlock(NOW_JSON), TextBlock("No.")]),
    ("hermes", "<think>a <tool_call> b", [ReasoningBlock("a <tool_call> b")]),
    ("qwen-xml", "Ok.<function=now></function></tool_call>", [TextBlock("Ok."), NOW]),
    (
        "qwen-xml",
        "<function=f><parameter=n>7<parameter=s>42</function>",
        [use("f", {"n": 7, "s": "42"})],
    ),
    (
        "qwen-xml",
        "<function=f>\n<parameter=s>\n  a</function>\n\n</parameter>\n"
        "<parameter=o>\nNone\n<parameter=n>\nseven\n</function>",
        [use("f", {"s": "  a</function>\n", "o": None, "n": "seven"})],
    ),
    (
        "qwen-xml",
        "<think>hm<tool_call><function=now></function></tool_call>",
        [ReasoningBlock("hm"), NOW],
    ),
    ("gemma4", '<|tool_call>call:say{t:<|"|>a,b}<|"|>}<tool_call|>', [use("say", {"t": "a,b}"})]),
    ("gemma4", "<|tool_call>call:g{n:null}<tool_call|>", [use("g", {"n": None})]),
    ("gemma4", "<|channel>thought\nhm\n<channel|>Hi", [ReasoningBlock("hm"), TextBlock("Hi")]),
    (
        "lfm",
        "<|tool_call_start|>[f(q='a)b'), g(n=2)]<|tool_call_end|>",
        [use("f", {"q": "a)b"}), use("g", {"n": 2})],
    ),
    (
        "lfm",
        r"<|tool_call_start|>[f(q='it\'s \d\x41\U0001F600', n=(1, None))]<|tool_call_end|>",
        [use("f", {"q": "it's \\dA😀", "n": [1, None]})],
    ),
    ("llama3", '{"name":"now","parameters":{}}', [NOW]),
    ("llama3", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', [NOW]),
    ("llama3", '{"name":"box"}', [TextBlock('{"name":"box"}')]),
    ("ministral", "[THINK]hm[/THINK][TOOL_CALLS]now[ARGS]{}", [ReasoningBlock("hm"), NOW]),
    ("gpt-oss", "<|channel|>analysis to=functions.now<|message|>{}", [NOW]),
    (
        "gpt-oss",
        f"{GPT_THOUGHT}<|channel|>commentary to=functions.now <|constrain|>json<|message|>{{}}",
        [ReasoningBlock("hm"), NOW],
    ),
    (
        "gpt-oss",
        f"{GPT_THOUGHT}<|channel|>final<|message|>Set x to=1",
        [ReasoningBlock("hm"), TextBlock("Set x to=1")],
    ),
    ("gpt-oss", '<|channel|>final <|constrain|>json<|message|>{"a": 1}', [TextBlock('{"a": 1}')]),
    ("gpt-oss", "<|channel|>final code<|message|>Hi", [TextBlock("Hi")]),
    ("gpt-oss", "<|channel|>commentary<|message|>Hi<|end|>", [TextBlock("Hi")]),
    ("gpt-oss", f"<|channel|>commentary to=assistant{GPT_THOUGHT}", [ReasoningBlock("hm")]),
    ("Cohere2MoE", "<|START_THINKING|>hm<|START_TEXT|>Hi", [ReasoningBlock("hm"), TextBlock("Hi")]),
    ("muse-spark", " to=commentary<|message|>Go to=5", [TextBlock("Go to=5")]),
    ("meetkai-functionary-medium-v3.2", "all\nnow\nor never", [TextBlock("now\nor never")]),
    ("meetkai-functionary-medium-v3.2", "all\n`>>>`>>>now\n{}", [TextBlock("`>>>`"), NOW]),
    (
        "openbmb-MiniCPM5-1B",
        '<function name="say"><param name="t"><![CDATA[<a></param>]]></param></function>',
        [use("say", {"t": "<a></param>"})],
    ),
    (
        "Kimi-K3",
        '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>'
        '<|open|>argument key="o" type="string"<|sep|>null<|close|>argument<|sep|>'
        "<|close|>call<|sep|>",
        [use("f", {"o": "null"})],
    ),
    (
        "unsloth-Apriel-1.5",
        "Here are my reasoning steps:\nhm\n[BEGIN FINAL RESPONSE]\nHi\n[END FINAL RESPONSE]",
        [ReasoningBlock("hm"), TextBlock("Hi")],
    ),
    ("smollm2", "<toolbar>", [TextBlock("<toolbar>")]),
]


def dialect_of(name):
    """The dialect of this name, or of the template of this name."""
    named = (key for key, (*_, dialect) in FAMILIES.items() if dialect == name)
    return family(next(named, name)).chat.dialect


@pytest.mark.parametrize(("name", "text", "expected"), CASES)
def test_any_cut_parses_alike(name, text, expected):
    schemas = {spec.name: spec.input_schema for spec in TOOLS}
    for chunks in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        parser = Parser(dialect_of(name), schemas)
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        assert blocks_of(events + parser.close(cut=False)) == expected


@pytest.mark.parametrize("name", sorted({name for name, *_ in CASES}))
@settings(max_examples=60)
@given(data=st.data(), cut=st.booleans(), structured=st.booleans())
def test_scraps_of_markup_parse_alike_however_they_arrive(name, data, cut, structured):
    dialect = dialect_of(name)
    call = dialect.write([("f", {"s": "a\\é", "n": [1, {"k": None}]}, "a1b2c3d4e")])
    sizes = st.integers(0, len(call))
    scraps = sizes.map(lambda n: call[:n]) | sizes.map(lambda n: call[n:])
    scraps |= st.sampled_from([*dialect.think, *dialect.silent, "`", " ", "\n", "END", "\\", "x"])
    text = "".join(data.draw(st.lists(scraps, max_size=5)))
    readings = []
    for chunks in ([text], text):
        parser = Parser(dialect, {"f": TOOLS[3].input_schema}, ["END"], structured=structured)
        events = [event for chunk in chunks for event in parser.feed(chunk)]
        readings.append(blocks_of(events + parser.close(cut)))
    assert readings[0] == readings[1]


def push_bytes(model, data, reason, **fields):
    """The events when the model spells `data` one byte a token, whatever the grammar says."""
    byte_tokens = {model.vocabulary.piece(token): token for token in range(256)}
    reply = model.chat.start(request(**fields)).decoder
    events = [event for byte in data for event in reply.push(byte_tokens[bytes([byte])])]
    return assemble(events + reply.close(reason))


def test_a_character_may_span_tokens():
    assert push_bytes(family("qwen3"), "€".encode(), "end_turn") == ([TextBlock("€")], "end_turn")


def test_an_unfinished_character_becomes_one_replacement():
    blocks, _ = push_bytes(family("qwen3"), b"hi\xf0\x9f", "max_tokens")
    assert blocks == [TextBlock("hi\ufffd")]


def test_a_call_with_its_markers_spelled_out_is_still_a_call():
    text = b'<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'
    result = push_bytes(family("qwen2.5"), text, "end_turn", tools=TOOLS)
    assert result == ([use("add", {"a": 1})], "tool_use")


def test_without_tools_nothing_is_a_call():
    assert family("qwen3").generate(NOW_JSON) == (
        [TextBlock('{"name": "now", "arguments": {}}')],
        "end_turn",
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_off_call_is_streamed_as_far_as_it_got(name):
    model = family(name)
    text = model.call(("say", {"t": "abXYZ"})).partition("XYZ")[0]
    result = model.generate(text, "max_tokens", tools=TOOLS)
    assert result == ([use("say", '{"t": "ab')], "max_tokens")


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3-coder", "gemma4", "lfm2.5"])
def test_a_cut_never_leaves_markup_in_the_answer(name):
    model = family(name)
    tokens = model.tokens(model.call(("say", {"t": "x"}), ("now", {})))
    for size in range(2, len(tokens)):
        blocks, reason = model.generate(model.spelled(tokens[:size]), "max_tokens", tools=TOOLS)
        assert reason == "max_tokens"
        assert blocks
        assert not any(isinstance(block, TextBlock) for block in blocks), blocks


def test_a_call_drafted_in_reasoning_that_is_cut_off_stays_reasoning():
    result = family("qwen3").generate(f"<think>{NOW_JSON}", "max_tokens", tools=TOOLS)
    assert result == ([ReasoningBlock(NOW_JSON)], "max_tokens")


def test_a_stop_sequence_ends_the_answer_but_not_reasoning_or_a_call():
    model = family("qwen3", stop=("END", "\n\n\n"))
    result = model.generate("<think>END</think>one ENtwo ENDthree")
    assert result == ([ReasoningBlock("END"), TextBlock("one ENtwo ")], "stop_sequence")
    result = model.generate(model.call(("say", {"t": "END"})), tools=TOOLS)
    assert result == ([use("say", {"t": "END"})], "tool_use")


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4", "ministral", "gpt-oss"])
@pytest.mark.parametrize("budget", [64, False])
def test_endless_reasoning_is_closed_at_its_budget(name, budget):
    model = family(name, reasoning=budget)
    dialect, reply = model.chat.dialect, model.chat.start(request()).decoder
    opened = name == "qwen3.5" and budget
    events = [e for t in model.tokens("" if opened else dialect.think[0]) for e in reply.push(t)]
    (wait,) = model.tokens(" wait")
    for _ in range(budget):
        assert reply.allows(wait)
        events += reply.push(wait)
    logits = np.zeros(model.vocabulary.size, dtype=np.float32)
    reply.mask(logits)
    assert not reply.allows(wait)
    assert list(np.flatnonzero(logits == 0)) == reply.forced()[:1]
    for token in reply.forced() + model.tokens(f"{dialect.before_answer}Hi{dialect.think[1]}!"):
        assert reply.allows(token)
        events += reply.push(token)
    thought = [ReasoningBlock(" ".join(["wait"] * budget))] if budget else []
    assert assemble(events + reply.close("end_turn"))[0] == [*thought, TextBlock("Hi!")]
