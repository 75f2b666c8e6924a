"""The model families. `DIALECTS` is in the order in which templates are matched."""

from msgspec.structs import replace

from model_worker.dialects.dialect import Dialect
from model_worker.dialects.notation import GEMMA, PYTHON, TAGS

HERMES = Dialect(
    name="hermes",
    signs=("<tool_call>", '"name"', '"arguments"'),
    forms=('<tool_call>\n{"name": "$NAME", "arguments": $ARGS}\n</tool_call>',),
    between="\n",
    # Without its ">", which a vocabulary with no such marker joins to whatever comes next.
    openers=("<tool_call",),
)

GENERIC = replace(HERMES, name="generic", signs=(), own_prompt=True)

SMOLLM3 = replace(HERMES, name="smollm3", signs=("named SmolLM", "/no_think"))

SMOLLM2 = Dialect(
    name="smollm2",
    signs=("named SmolLM",),
    forms=('{"name": "$NAME", "arguments": $ARGS}',),
    before="<tool_call>[",
    between=", ",
    after="]</tool_call>",
    openers=("<tool_call",),
    first_openers=("<tool",),
    template="smollm2.jinja",
)

QWEN_XML = Dialect(
    name="qwen-xml",
    signs=("<tool_call>", "<function=", "<parameter="),
    forms=(
        "<tool_call>\n<function=$NAME>\n$ARGS</function>\n</tool_call>",
        "<function=$NAME>\n$ARGS</function>\n</tool_call>",
    ),
    notation=TAGS,
    between="\n",
    openers=("<tool_call", "<function="),
)

GEMMA4 = Dialect(
    name="gemma4",
    signs=("<|tool_call>call:",),
    forms=("<|tool_call>call:$NAME$ARGS<tool_call|>",),
    notation=GEMMA,
    openers=("<|tool_call>",),
    think=("<|channel>thought", "<channel|>"),
    after_think="",
    plain_schemas=True,
    hidden_names=("description", "type", "properties", "required", "nullable"),
    preamble_is_reasoning=True,
    bridge="",
)

LLAMA3 = Dialect(
    name="llama3",
    signs=("<|start_header_id|>ipython", '"parameters": '),
    forms=(
        '{"name": "$NAME", "parameters": $ARGS}',
        '{"name":"$NAME","parameters":$ARGS}',
        '{"name": "$NAME", "arguments": $ARGS}',
        '{"type": "function", "name": "$NAME", "parameters": $ARGS}',
    ),
    between=None,
    bare=True,
    silent=("<|python_tag|>",),
)

MINISTRAL = Dialect(
    name="ministral",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    forms=("[TOOL_CALLS]$NAME[ARGS]$ARGS",),
    openers=("[TOOL_CALLS]",),
    think=("[THINK]", "[/THINK]"),
    after_think="",
    bridge="(interrupted)",
)

MISTRAL_SMALL = replace(
    MINISTRAL,
    name="mistral-small",
    signs=("[TOOL_CALLS]", "[CALL_ID]"),
    forms=("[TOOL_CALLS]$NAME[CALL_ID]$ID[ARGS]$ARGS", *MINISTRAL.forms),
)

MISTRAL = replace(
    MINISTRAL,
    name="mistral",
    signs=("[TOOL_CALLS]",),
    forms=(
        '{"name": "$NAME", "arguments": $ARGS, "id": "$ID"}',
        '{"name": "$NAME", "arguments": $ARGS}',
    ),
    before="[TOOL_CALLS][",
    between=", ",
    after="]",
)

LFM = Dialect(
    name="lfm",
    signs=("List of tools: ", "<|im_start|>"),
    forms=("$NAME$ARGS",),
    notation=PYTHON,
    before="<|tool_call_start|>[",
    between=", ",
    after="]<|tool_call_end|>",
    openers=("<|tool_call_start|>",),
)

_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_TYPES = (" json", " <|constrain|>json", "<|constrain|>json", "")
GPT_OSS = Dialect(
    name="gpt-oss",
    signs=("<|channel|>", "<|message|>", "functions."),
    forms=tuple(
        f"{header}{kind}<|message|>$ARGS"
        for channel in _CHANNELS
        for header in (f" to=functions.$NAME{channel}", f"{channel} to=functions.$NAME")
        for kind in _TYPES
    ),
    between=None,
    openers=tuple(f"{channel} to=" for channel in _CHANNELS),
    first_openers=(" to=",),
    think=("<|channel|>analysis<|message|>", "<|end|>"),
    after_think="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
    silent=(
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|>",
    ),
    plain_schemas=True,
    preamble_is_reasoning=True,
)

DIALECTS = (
    *(GEMMA4, GPT_OSS, QWEN_XML, LFM, MISTRAL_SMALL, MINISTRAL, MISTRAL, LLAMA3),
    *(SMOLLM3, SMOLLM2, HERMES, GENERIC),
)
