"""A model's chat format: renders requests as prompts, and starts the decoders of replies."""

import json
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from loopl_actors.protocol.content import Message, TextBlock, ToolResult, ToolSpec
from loopl_actors.protocol.errors import ModelUnavailableError
from loopl_actors.protocol.found_tools import inlined
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.schema import Schema
from model_worker import dialects
from model_worker.dialects.detect import detect_dialect, known_dialect
from model_worker.kv.prefix_cache import common_prefix_length
from model_worker.llama import Vocabulary
from model_worker.output.decoder import ConstrainedDecoder
from model_worker.output.decoder_factory import DecoderFactory
from model_worker.output.parser import ReplyStart
from model_worker.prompt import instructions
from model_worker.prompt.encoder import SPLIT, PromptEncoder
from model_worker.prompt.message_adapter import MessageAdapter, reasoning_of
from model_worker.prompt.profiles import profile_for
from model_worker.prompt.template import Template, Turn
from model_worker.prompt.template_caps import probe, tool_entry, turn
from model_worker.prompt.tool_schema import shown_schema


class Started(NamedTuple):
    """A request's prompt, and the decoder for the reply that follows it."""

    prompt: list[int]
    decoder: ConstrainedDecoder


class ChatFormat:
    """Joins a model's template, dialect and vocabulary.

    A prompt depends only on its request and the date, so a saved cache fits after a restart.
    `reasoning` is on, off, a budget of tokens, or `None` for this model's default. Raises
    `ModelUnavailableError` for an unknown dialect, or a template that is missing or broken.
    `fallback_reason` says why the dialect fell back to `generic`, if it did.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        dialect: str | None = None,
        template: str | None = None,
        reasoning: bool | int | None = None,
        stop: Sequence[str] = (),
    ) -> None:
        source = template or _own_template(vocabulary)
        entry = known_dialect(source, dialect)
        if entry and entry.template and not template:
            source = (files(dialects) / entry.template).read_text(encoding="utf-8")
        self.profile = profile = profile_for(vocabulary.metadata, reasoning)
        variables = _variables(source, vocabulary, profile.reasoning)
        self._template = compiled = Template(source, variables)
        self.dialect, self.fallback_reason = detect_dialect(compiled, vocabulary, entry, dialect)
        self._encoder = PromptEncoder(vocabulary, self.dialect.markup)
        self._escape = self._encoder.escape_special
        self._caps = probe(compiled, self.dialect.own_prompt)
        opener, closer = self.dialect.think
        ending = self._template.render([turn("user", "u")]).rstrip()
        # A prompt that ends with an empty think block keeps it in the next cycle's history.
        blank = "\n" if ending.endswith(f"{opener}\n\n{closer}") else ""
        self._messages = MessageAdapter(self.dialect, self._caps, self._escape, blank)
        self._shown = lru_cache(maxsize=16)(self._show_tools)
        self._decoders = DecoderFactory(vocabulary, self.dialect, compiled, profile, stop)

    def prompt(self, request: ModelRequest) -> list[int]:
        return self._encoder.encode(self._render(request)[0])

    def prefix(self, request: ModelRequest) -> list[int]:
        """The tokens that the prompt will start with once the request has its next message."""
        messages = request.messages
        if messages and messages[-1].role == "user":
            return self.prompt(request)
        uses = messages[-1].tool_uses if messages else ()
        prompts = []
        for text in ("a", "1"):
            after = Message("user", [ToolResult(use.id, text) for use in uses] or [TextBlock(text)])
            prompts.append(
                self.prompt(msgspec.structs.replace(request, messages=(*messages, after)))
            )
        return prompts[0][: common_prefix_length(*prompts)]

    def start(self, request: ModelRequest) -> Started:
        """Render a request once, for both its prompt and the decoder of its reply."""
        text, opening = self._render(request)
        return Started(self._encoder.encode(text), self._decoders.start(request, opening))

    def forget(self) -> None:
        """Drop what is cached of any conversation's text."""
        self._encoder.forget()

    def _render(self, request: ModelRequest) -> tuple[str, ReplyStart]:
        """The prompt's text, and the state in which it leaves the reply."""
        request = inlined(request)
        messages, unfinished = self._split(request)
        if request.output_schema is not None:
            messages = _ask_for(request.output_schema, messages)
        tools, tool_prompt = self._shown(msgspec.json.encode(request.tools))
        system = "\n\n".join(filter(None, (self._escape(request.system_prompt), tool_prompt)))
        text = self._template.render(self._messages.turns(system, messages), tools)
        if tools or system:
            text = self.profile.move_date(text)
        if tools and not self.profile.reasoning:
            text = self.profile.guide(text)
        thinking = self.dialect.ends_in_reasoning(text)
        if not unfinished:
            return text, ReplyStart(thinking)
        text += self._resume(unfinished, thinking)
        return text, ReplyStart(not unfinished.text, True, unfinished.text)

    def _split(self, request: ModelRequest) -> tuple[Sequence[Message], Message | None]:
        """The window, apart from a last reply that the model should take up where it stopped.

        A call or a structured answer has to be whole, so it is asked for again instead.
        """
        messages = request.messages
        replies = list(takewhile(lambda m: m.role == "assistant", reversed(messages)))[::-1]
        joined = Message("assistant", [block for reply in replies for block in reply.content])
        written = joined.text.strip() or reasoning_of(joined).strip()
        cut = any(isinstance(block, TextBlock) and block.cut_call for block in joined.content)
        calling = joined.tool_uses or cut
        if not written or calling or request.output_schema is not None:
            return messages, None
        return messages[: -len(replies)], joined

    def _resume(self, reply: Message, opened: bool) -> str:
        """An unfinished reply as the model wrote it, to follow the template's prompt."""
        dialect, escape = self.dialect, self._escape
        reasoning, text = reasoning_of(reply), ""
        if reasoning or opened:
            text = ("" if opened else dialect.think[0] + "\n") + escape(reasoning)
            if reply.text:
                text += "\n" + dialect.think[1] + dialect.after_think
        return text + dialect.before_answer + escape(reply.text) if reply.text else text

    def _show_tools(self, encoded: bytes) -> tuple[list[Turn], str]:
        """Tools for the template, or else our own prompt for them."""
        dialect, tools = self.dialect, []
        for spec in msgspec.json.decode(encoded, type=list[ToolSpec]):
            parameters = shown_schema(spec.input_schema, dialect.plain_schemas)
            _reveal(parameters, dialect.hidden_names)
            tools.append(self._escape(tool_entry(spec.name, spec.description, parameters)))
        shown: list[Turn] = list(map(_Tool, tools))
        # A template that rewrites schemas can fail on one that it did not expect.
        if not tools or (self._caps.tools and self._template.attempt([turn("user", "u")], shown)):
            return shown, ""
        listed = "\n".join(str(_Tool(tool)) for tool in tools)
        example = dialect.write([("tool_name", {"parameter_name": "value"}, "a1b2c3d4e")])
        return [], instructions.TOOL_PROMPT.format(tools=listed, example=example)


class _Tool(dict[str, Any]):
    """A template that prints a tool as a string gets JSON, and not Python's spelling of a dict."""

    def __str__(self) -> str:
        return json.dumps(self["function"], ensure_ascii=False)


def _own_template(vocabulary: Vocabulary) -> str:
    for key in ("tokenizer.chat_template.tool_use", "tokenizer.chat_template"):
        if source := vocabulary.metadata.get(key):
            return source
    raise ModelUnavailableError(
        "the model has no chat template; choose its instruct version, or give one as `template`"
    )


def _variables(source: str, vocabulary: Vocabulary, thinking: bool | int) -> dict[str, object]:
    # Hy3 has a level of effort for no reasoning, and takes that one unless it is given another.
    on, off = ("high", "no_think") if "'no_think'" in source else (None, "low")
    effort = on if thinking else off
    ends = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
    return {
        **{
            name: "" if token is None else vocabulary.detokenize([token])
            for name, token in ends.items()
        },
        "enable_thinking": bool(thinking),
        **({"reasoning_effort": effort} if effort else {}),
        # Llama 3 would otherwise put the tools in the first user message, which a trim replaces.
        "tools_in_user_message": False,
    }


def _ask_for(schema: Schema, messages: Sequence[Message]) -> list[Message]:
    """Add the output schema to the latest prompt, so that the system block stays as it was."""
    asked = list(messages)
    shown = json.dumps(shown_schema(schema), ensure_ascii=False)
    note = instructions.OUTPUT_PROMPT.format(schema=shown)
    for index in reversed(range(len(asked))):
        if asked[index].role == "user" and asked[index].text:
            asked[index] = Message("user", (*asked[index].content, TextBlock(note)))
            return asked
    return [*asked, Message("user", [TextBlock(note)])]


def _reveal(schema: object, names: tuple[str, ...]) -> None:
    """End each of these property names with `SPLIT`, so the template takes it for no keyword."""
    if names and isinstance(schema, dict):
        _reveal(schema.get("items"), names)
        members = schema.get("properties", {})
        for name in list(members):
            _reveal(members[name], names)
            if name in names:
                members[name + SPLIT] = members.pop(name)
