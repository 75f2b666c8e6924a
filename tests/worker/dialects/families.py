"""Real templates and vocabularies from llama.cpp's source tree, and a scripted model."""

import json
import struct
import tempfile
from functools import cache
from pathlib import Path

from loopl_actors.protocol.content import Message, ReasoningBlock, TextBlock, ToolSpec, ToolUse
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import (
    ContentBlockDelta,
    ContentBlockStart,
    ContentBlockStop,
    MessageStop,
)
from model_worker.llama import Vocabulary
from model_worker.prompt.chat_format import ChatFormat
from tests.support.llama_source import llama_source
from tests.worker.dialects.stand_ins import stand_in

# These vocabulary files predate the markers, so spare slots are renamed. Llama 3's also stands in
# for the families that have no file.
QWEN_SLOTS = {
    "[PAD151657]": "<tool_call>",
    "[PAD151658]": "</tool_call>",
    "[PAD151665]": "<tool_response>",
    "[PAD151666]": "</tool_response>",
    "[PAD151667]": "<think>",
    "[PAD151668]": "</think>",
}
BORROWED = """<|python_tag|> <|im_start|> <|im_end|> <tool_call> </tool_call> <think> </think>
    <|start_of_role|> <|end_of_role|> <|tool_call_start|> <|tool_call_end|>
    [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]
    <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>""".split()  # noqa: SIM905
RENAMED = {
    "qwen2": QWEN_SLOTS,
    "qwen35": QWEN_SLOTS,
    "llama-bpe": {f"<|reserved_special_token_{i}|>": name for i, name in enumerate(BORROWED, 5)},
}

# family: template, vocabulary, the dialect that should be detected
FAMILIES = {
    "qwen2.5": ("Qwen-Qwen2.5-7B-Instruct", "qwen2", "hermes"),
    "qwen3": ("Qwen-Qwen3-0.6B", "qwen2", "hermes"),
    "granite4": ("ibm-granite-granite-4.0", "llama-bpe", "hermes"),
    "smollm3": ("HuggingFaceTB-SmolLM3-3B", "llama-bpe", "smollm3"),
    "qwen3.5": ("Qwen3.5-4B", "qwen35", "qwen-xml"),
    "qwen3-coder": ("Qwen3-Coder", "qwen2", "qwen-xml"),
    "gemma4": ("google-gemma-4-31B-it", "gemma-4", "gemma4"),
    "llama3.1": ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe", "llama3"),
    "llama3.2": ("meta-llama-Llama-3.2-3B-Instruct", "llama-bpe", "llama3"),
    "mistral-nemo": ("mistralai-Mistral-Nemo-Instruct-2407", "llama-bpe", "mistral"),
    "mistral-small": ("Mistral-Small-3.2-24B-Instruct-2506", "llama-bpe", "mistral-small"),
    "ministral": ("mistralai-Ministral-3-14B-Reasoning-2512", "llama-bpe", "ministral"),
    "lfm2": ("LFM2-8B-A1B", "llama-bpe", "lfm"),
    "lfm2.5": ("LFM2.5-8B-A1B", "llama-bpe", "lfm"),
    "gpt-oss": ("openai-gpt-oss-120b", "llama-bpe", "gpt-oss"),
    "phi3.5": ("microsoft-Phi-3.5-mini-instruct", "phi-3", "generic"),
    "smollm2": (None, "smollm2", "smollm2"),
}


@cache
def vocabulary(name):
    if name == "smollm2":
        from model_worker.weights import resolve

        return Vocabulary.from_file(resolve("HuggingFaceTB/SmolLM2-135M-Instruct", lambda _: None))
    data = (llama_source() / "models" / f"ggml-vocab-{name}.gguf").read_bytes()
    for names in RENAMED.get(name, {}).items():
        data = data.replace(*(struct.pack("<Q", len(text)) + text.encode() for text in names))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocabulary.gguf"
        path.write_bytes(data)
        return Vocabulary.from_file(path)


def template(name):
    return (llama_source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


class Family:
    def __init__(self, name, **options):
        """`name` is one of `FAMILIES`, or any template's, which gets a stand-in vocabulary."""
        source, tokens, _ = FAMILIES.get(name, (name, None, None))
        self.name = name
        self.vocabulary = vocabulary(tokens) if tokens else stand_in(template(source))
        self.chat = ChatFormat(
            self.vocabulary, **{"template": source and template(source), **options}
        )

    def spelled(self, tokens):
        return b"".join(map(self.vocabulary.piece, tokens)).decode()

    def prompt(self, *messages, **fields):
        return self.spelled(self.chat.prompt(request(*messages, **fields)))

    def tokens(self, text):
        """As they would follow other text, with no space put before them."""
        lead = self.vocabulary.tokenize("\n", True)
        if len(lead) == 1:
            return self.vocabulary.tokenize(text, True)
        return self.vocabulary.tokenize("\n" + text, True)[len(lead) :]

    def generate(self, text, reason="end_turn", **fields):
        """The blocks and stop reason when the model writes `text`, which the grammar must allow."""
        reply, events = self.chat.start(request(**fields)).decoder, []
        tokens = self.tokens(text)
        for index, token in enumerate(tokens):
            if reply.ended:
                break
            assert reply.allows(token), f"refused after {self.spelled(tokens[:index])!r}"
            events += reply.push(token)
        if not reply.ended and reason == "end_turn":
            assert reply.allows(self.vocabulary.eos)
        return assemble([*events, *reply.close(reply.ended or reason)])

    def accepts(self, text, **fields):
        """Whether the grammar lets the model write `text` and end its turn."""
        reply = self.chat.start(request(**fields)).decoder
        for token in [*self.tokens(text), self.vocabulary.eos]:
            if not reply.ended:
                if not reply.allows(token):
                    return False
                reply.push(token)
        return True

    def call(self, *calls):
        """The text of a reply with these calls, each a name and arguments."""
        closed = "</think>\n\n" if self.name == "qwen3.5" else ""
        return closed + self.chat.dialect.write((name, given, "a1b2c3d4e") for name, given in calls)


family = cache(Family)


def request(*history, messages=(), **fields):
    return ModelRequest("c", history or messages or (Message("user", "Go on."),), **fields)


def tool(name, required=None, /, **properties):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    return ToolSpec(name, f"Does {name}.", schema)


def assemble(events):
    """Blocks and the stop reason, from events that must be in a legal order."""
    *events, stop = events
    assert isinstance(stop, MessageStop)
    return blocks_of(events), stop.stop_reason


def blocks_of(events):
    blocks, start, text = [], None, ""
    for event in events:
        assert (start is None) == isinstance(event, ContentBlockStart)
        if isinstance(event, ContentBlockStart):
            start, text = event, ""
        elif isinstance(event, ContentBlockDelta):
            assert event.delta
            text += event.delta
        else:
            assert isinstance(event, ContentBlockStop)
            blocks.append(block(start, text))
            start = None
    assert start is None
    return blocks


def block(start, text):
    if start.kind != "tool_use":
        return TextBlock(text) if start.kind == "text" else ReasoningBlock(text)
    try:
        return use(start.name, json.loads(text))
    except ValueError:
        return use(start.name, text)


def use(name, arguments):
    return ToolUse(name, arguments, "")
