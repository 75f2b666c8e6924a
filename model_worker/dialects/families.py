"""Hand-written dialects, for models whose templates do not show all of their format."""

from msgspec.structs import replace

from model_worker.dialects.dialect import Dialect
from model_worker.dialects.notation import GEMMA, PYTHON

HERMES = Dialect(
    name="hermes",
    signs=("<tool_call>", '"name"', '"arguments"'),
    forms=('<tool_call>\n{"name": "$NAME", "arguments": $ARGS}\n</tool_call>',),
    between="\n",
    # Without its ">", which a vocabulary with no such marker joins to whatever comes next.
    openers=("<tool_call",),
)

GENERIC = replace(HERMES, name="generic", signs=(), own_prompt=True)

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

# Neither SmolLM template writes calls, and some have no place for tools either.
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
    no_call="No function is needed for that.\n",
    template="smollm2.jinja",
)

# The template drops some parameters, and leaves the model's turn open after results.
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

# These two models write calls in more ways than their templates do.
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

_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_TYPES = (" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", "")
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
    silent=("<|start|>assistant", "<|end|>"),
    header=("<|channel|>", "<|message|>"),
    plain_schemas=True,
    preamble_is_reasoning=True,
)

COMPLETE = (GEMMA4, GPT_OSS, LLAMA3, SMOLLM3, SMOLLM2)
"""Tried in this order, before a dialect is derived from the template."""

CALLS_ONLY = (LFM, HERMES)
"""For a template that describes its calls but never writes one. It still shows the rest."""

DIALECTS = (*COMPLETE, *CALLS_ONLY, GENERIC)

FAMILIAR = {
    "hermes": '<tool_call>{"name":"$NAME","arguments":$ARGS}</tool_call>',
    "lfm": "<|tool_call_start|>[$NAME$ARGS",
    "qwen-xml": "<tool_call><function=$NAME>$ARGS",
    "mistral": '[TOOL_CALLS][{"name":"$NAME"',
    "mistral-small": "[TOOL_CALLS]$NAME[CALL_ID]",
    "ministral": "[TOOL_CALLS]$NAME[ARGS]",
}
"""The name of a derived dialect whose calls begin like this, white space aside."""

UNRENDERED_REASONING = (
    ("[THINK]", "[/THINK]"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"),
)
"""Opener, closer and silent markup, for templates that mention the closer but do not write it."""
