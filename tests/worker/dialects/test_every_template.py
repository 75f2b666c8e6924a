"""Every chat template in llama.cpp's source, and some that no release of it has."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from loopl_actors.protocol.content import (
    Message,
    ReasoningBlock,
    TextBlock,
    ToolResult,
    ToolSpec,
    ToolUse,
)
from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker.dialects.families import GEMMA4
from model_worker.dialects.samples import shared_end
from model_worker.kv.prefix_cache import common_prefix_length
from model_worker.prompt.template import Template
from model_worker.prompt.template_caps import REASONING_KEYS, turn
from tests.support.llama_source import llama_source
from tests.worker.dialects.families import Family, assemble, family, request, template, tool, use
from tests.worker.output.test_grammars import POINT, SCHEMAS
from tests.worker.prompt.test_prompts import KINDS, TASK, exchange, step

ALL = sorted(path.stem for path in (llama_source() / "models" / "templates").glob("*.jinja"))
NOT_FOR_CHAT = [name for name in ALL if name.endswith("-tts") or "translategemma" in name]
TEMPLATES = [name for name in ALL if name not in NOT_FOR_CHAT]
GENERIC = {
    "CohereForAI-c4ai-command-r-plus-tool_use": "no notation that we can read",
    "GigaChat3-10B-A1.8B": "within the model's turn",
    "MiniMax-M3": "no notation that we can read",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "do not parse back",
    "Qwen3-ASR": "does not write tool calls",
    "google-gemma-2-2b-it": "does not write tool calls",
    "ibm-granite-granite-3.3-2B-Instruct": "does not write tool calls",
    "llama-cpp-rwkv-world": "does not write tool calls",
    "microsoft-Phi-3.5-mini-instruct": "does not write tool calls",
}

STRING = {"type": "string"}
TOOLS = (
    tool(
        "files.write",
        ["path"],
        path=STRING,
        size={"type": "number"},
        keep={"type": "boolean"},
        mode={"enum": ["add", "new"]},
        tags={"type": "array", "items": STRING},
        owner=tool("", id={"type": ["integer", "null"]}, name=STRING).input_schema,
    ),
    tool("files"),
)
CALLS = [
    (
        "files.write",
        {"tags": ["a, b", "é"], "size": -1.5, "path": "if a < b: {c} €", "keep": False},
    ),
    ("files", {}),
    ("files.write", {"path": "42", "mode": "new", "owner": {"name": "n", "id": None}}),
]


def replayed(model, prompt, later):
    """How we read a model that writes, after `prompt`, what `later` has in that place."""
    opener, closer = model.chat.dialect.think
    shared = common_prefix_length(prompt, later)
    rest, text = model.spelled(prompt[shared:]), model.spelled(later[shared:])
    if closer in rest:  # The prompt has no room for reasoning.
        text = text.partition(closer)[2]
    elif opener in rest and closer not in text.partition(opener)[0]:
        text = closer + text  # The template leaves out the think block that its prompt opens.
    elif rest:  # Command R+ puts instructions before the model's turn.
        text = text.removeprefix(model.spelled(prompt[-1:]))
    tokens = model.tokens(text.partition("\n\nUser:")[0])  # RWKV has no token to end a turn.
    reply, events = model.chat.start(request(TASK, tools=TOOLS)).decoder, []
    for index, token in enumerate([*tokens, model.vocabulary.eos]):
        if not reply.ended:
            assert reply.allows(token), f"refused after {model.spelled(tokens[:index])!r}"
            events += reply.push(token)
    return assemble([*events, *reply.close(reply.ended)])


def round_trip(model, calls, *before):
    uses = [ToolUse(*call) for call in calls]
    results = Message("user", [ToolResult(use.id, "done") for use in uses])
    first = model.chat.prompt(request(TASK, tools=TOOLS))
    later = request(TASK, Message("assistant", [*before, *uses]), results, tools=TOOLS)
    return replayed(model, first, model.chat.prompt(later))


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_these_get_the_generic_prompt_and_each_is_told_why(name):
    chat = family(name).chat
    assert (chat.dialect.name == "generic") == (name in GENERIC) == bool(chat.fallback_reason)
    assert GENERIC.get(name, "") in (chat.fallback_reason or "")


@pytest.mark.parametrize("name", NOT_FOR_CHAT)
def test_a_template_that_is_not_for_chat_is_refused(name):
    with pytest.raises(ModelUnavailableError, match="the chat template failed"):
        Family(name)


@pytest.mark.parametrize("name", TEMPLATES)
def test_its_calls_fit_the_grammar_end_the_turn_and_parse_back(name):
    model = family(name)
    groups = [[call] for call in CALLS] + [CALLS] * (model.chat.dialect.between is not None)
    for calls in groups:
        assert round_trip(model, calls) == ([use(*call) for call in calls], "tool_use")


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_comes_before_a_call_is_read_without_its_markup(name):
    (*before, call), _ = round_trip(
        family(name), CALLS[:1], ReasoningBlock("Um."), TextBlock("So.")
    )
    assert call == use(*CALLS[0])
    assert " ".join(block.text for block in before).split() in (
        [],
        ["Um."],
        ["So."],
        ["Um.", "So."],
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_refuses_a_wrong_argument(name):
    model = family(name)
    dialect = model.chat.dialect
    opened = model.prompt(tools=TOOLS).rstrip().endswith(dialect.think[0])
    lead = (dialect.think[1] + dialect.after_think if opened else "") + dialect.lead
    for mode in ("new", "old"):
        call = dialect.write([("files.write", {"path": "p", "mode": mode}, "a1b2c3d4e")])
        assert model.accepts(lead + call, tools=TOOLS) == (mode == "new")
        assert model.accepts(lead + call, tools=TOOLS, output_schema=POINT) == (mode == "new")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "Qwen3-ASR"])
@pytest.mark.parametrize("thought", ["", "Um."])
def test_its_answer_is_read_without_its_markup(name, thought):
    model = family(name)
    variables = {"enable_thinking": True, "reasoning_effort": "high", "eos_token": "</s>"}
    source = Template(template(name), variables)
    asked = [turn("user", "u")]
    answer = turn("assistant", "Yes.", **dict.fromkeys(REASONING_KEYS, thought))
    later = source.render([*asked, answer], add_generation_prompt=False)
    if "Nemotron-Nano-v2" in name:  # It takes a last reply for one that is to be continued.
        later = source.render([*asked, answer, *asked])
    blocks, _ = replayed(model, model.tokens(source.render(asked)), model.tokens(later))
    *reasoning, text = (type(block)(block.text.strip()) for block in blocks)
    assert text == TextBlock("Yes.")
    assert reasoning in ([], [ReasoningBlock(thought)])


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_stray_marker_reaches_the_answer(name):
    model = family(name)
    dialect = model.chat.dialect
    for marker in {dialect.think[1], *dialect.markers} - {dialect.think[0]}:
        reply = model.chat.start(request()).decoder
        tokens = model.tokens(f"{dialect.think[1]}A {marker}B")
        events = [event for token in tokens if not reply.ended for event in reply.push(token)]
        blocks, _ = assemble([*events, *reply.close("end_turn")])
        assert blocks in ([TextBlock("A B")], [TextBlock("A ")]), marker


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_control_token_that_it_may_write_reaches_the_answer(name):
    model = family(name)
    for control in model.vocabulary.controls:
        reply = model.chat.start(request()).decoder
        events = [
            e for t in model.tokens(f"{model.chat.dialect.think[1]}A ") for e in reply.push(t)
        ]
        if reply.allows(control):
            events += reply.push(control)
        blocks, _ = assemble([*events, *reply.close("end_turn")])
        assert model.spelled([control]) not in Message("assistant", blocks).text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_it_writes_as_text_is_asked_for_and_made(name):
    model = family(name)
    dialect, eos = model.chat.dialect, model.vocabulary.eos
    reply = model.chat.start(request(tools=TOOLS)).decoder
    answer = f"{dialect.think[1]}{dialect.after_think}{dialect.before_answer}Use files()."
    events = [event for token in [*model.tokens(answer), eos] for event in reply.push(token)]
    assert "make that call now" in model.spelled(reply.forced())
    while forced := reply.forced():
        events += [event for token in forced for event in reply.push(token)]
    for token in [*model.tokens(dialect.write([("files", {}, "a1b2c3d4e")])), eos]:
        if not reply.ended:
            assert reply.allows(token)
            events += reply.push(token)
    expected = [TextBlock("Use files()."), use("files", {})]
    assert assemble([*events, *reply.close(reply.ended)]) == (expected, "tool_use")


@pytest.mark.parametrize(
    ("reasoning", "effort"), [(True, "high"), (9, "high"), (False, "no_think")]
)
def test_hy3_reasons_only_when_it_is_asked_to(reasoning, effort):
    model = family("tencent-Hy3", reasoning=reasoning)
    assert f"reasoning_effort:{effort}" in model.prompt()
    assert model.generate("Hm")[0] == [(ReasoningBlock if reasoning else TextBlock)("Hm")]
    assert round_trip(model, CALLS) == ([use(*call) for call in CALLS], "tool_use")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_result_looks_like_no_message_from_the_user(name):
    model = family(name)
    call, result = exchange({"path": "p"}, "It rained.", name="files.write")
    shown = model.prompt(TASK, call, result, tools=TOOLS)
    typed = model.prompt(TASK, Message("assistant", "Zz"), TASK).split(TASK.text)
    assert shared_end(*typed[:2]) + "It rained." not in shown
    assert "It rained." in shown


@pytest.mark.parametrize("name", TEMPLATES)
def test_it_renders_every_history_and_every_schema(name):
    steps = [step(kind, n) for n, kind in enumerate([*KINDS, "stray result", "calls"])]
    tools = tuple(ToolSpec(f"t{i}", "", schema) for i, (schema, *_) in enumerate(SCHEMAS.values()))
    prompt = family(name).prompt(
        *(message for part, _ in steps for message in part), tools=tools, system_prompt="Be brief."
    )
    for word in ["Be brief.", "colour", *(word for _, words in steps for word in words)]:
        assert word in prompt


def test_nemotron_may_end_its_turn_with_or_without_a_line_break_after_a_call():
    model = family("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16")
    call = "</think>" + model.call(CALLS[1])
    assert [model.accepts(call + end, tools=TOOLS) for end in ("", "\n", "\nx")] == [
        True,
        True,
        False,
    ]


def test_after_a_result_a_think_block_is_open_only_if_the_prompt_opens_it():
    model = family("deepseek-ai-DeepSeek-V3.1")
    assert model.generate("Hm")[0] == [ReasoningBlock("Hm")]
    assert model.generate("Hi", messages=(TASK, *exchange({})))[0] == [TextBlock("Hi")]


def test_smollm3_with_its_own_template_calls_as_hermes_does():
    path = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")
    model = Family("smollm3", template=Path(path).read_text(encoding="utf-8"))
    prompt = model.prompt(TASK, *exchange({"text": "a"}), tools=TOOLS)
    call = json.dumps({"name": "echo", "arguments": {"text": "a"}})
    assert (model.chat.dialect.name, model.chat.fallback_reason) == ("smollm3", None)
    assert f"assistant\n<tool_call>\n{call}\n</tool_call><|im_end|>" in prompt
    assert "user\n<tool_response>\ndone\n</tool_response><|im_end|>" in prompt


def invented(call):
    """A template of no known family, which writes each call `c` as `call` says."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>{% endif %}"
        "{{ m.content }}{% for t in m.tool_calls %}{% set c = t.function %}"
        f"{call}{{% endfor %}}<|im_end|>\n{{% endfor %}}<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("<act>{{ c.name }} {{ c.arguments | tojson }}</act>", "JSON after <act>"),
        ("[RUN]{{ c.name }}:{{ c.arguments | tojson }}END\n", "JSON after [RUN]"),
        (
            "<do tool='{{ c.name }}'>{% for k, v in c.arguments.items() %}"
            "<with key='{{ k }}'>{{ v }}</with>{% endfor %}</do>",
            "tags after <do",
        ),
    ],
)
def test_a_new_format_needs_no_entry(call, name):
    model = Family("qwen3", template=invented(call))
    assert model.chat.dialect.name == name
    expected = [ReasoningBlock("Um."), *(use(*call) for call in CALLS)]
    assert round_trip(model, CALLS, ReasoningBlock("Um.")) == (expected, "tool_use")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (
            "<act>{{ c.name }}{% for a in c.arguments.items() %}<a>{{ a | join }}</a>{% endfor %}",
            "notation",
        ),
        ("<act>{{ c.arguments | tojson }} {{ c.name }}</act>", "name and then its arguments"),
        ("<act>{{ c.name }} {{ c.arguments | tojson | replace('-', '') }}</act>", "parse back"),
        ("<act>{{ c.name }} {{ c.arguments | tojson | replace('true', 'True') }}</act>", "grammar"),
        (
            "<act>{{ c.name }} {{ c.arguments | tojson }}{{ '.' * (c.name != 'first') }}",
            "cannot end",
        ),
    ],
)
def test_a_format_that_fails_the_check_gets_the_generic_prompt(call, reason):
    model = Family("qwen3", template=invented(call))
    assert reason in model.chat.fallback_reason
    assert model.chat.dialect.think == ("<ponder>", "</ponder>")
    assert round_trip(model, CALLS) == ([use(*call) for call in CALLS], "tool_use")


def test_a_format_like_gemmas_is_derived_when_no_entry_knows_it():
    source = template("google-gemma-4-31B-it").replace("<|tool_call>call:", "<|tool_call>run:")
    model = Family("gemma4", template=source)
    assert (model.chat.dialect.think, model.chat.dialect.plain_schemas) == (GEMMA4.think, True)
    assert round_trip(model, CALLS) == ([use(*call) for call in CALLS], "tool_use")
