"""Reads a streamed reply of the Chat Completions API, in the shapes that servers give it."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from loopl_actors.models.remote.history import signature_of
from loopl_actors.protocol import stream

STOP_REASONS: dict[str, stream.StopReason] = {
    "length": "max_tokens",
    "model_length": "max_tokens",
    "content_filter": "content_filtered",
}
BROKEN_OFF = ("", "abort", "error", "insufficient_system_resource")
# Servers differ in the field for reasoning, and take it back only in their own. Its name is
# therefore kept as the block's signature. Mistral's is a part of the content instead.
REASONING_FIELDS, THINKING_PART = ("reasoning_content", "reasoning"), "thinking_part"
# Starts a signature that holds, as JSON, fields that must go back as they came.
OPAQUE = "fields:"
# Such fields of a message: Gemini's, and OpenRouter's. Others are not kept, since some servers
# refuse fields that they wrote themselves.
MESSAGE_FIELDS = ("extra_content", "reasoning_details")
TEXT = "text"


class _Call(msgspec.Struct, eq=False):
    id: str
    name: str = ""
    unsent: list[str] = []
    opaque: dict[str, Any] = {}


class ChunkReader:
    """The pieces of several calls may interleave, so only the first is passed on as it comes.

    The other calls, and any prose that follows a call, are held back until the reply ends.
    """

    def __init__(self) -> None:
        self.chars, self.from_ollama = 0, False
        self._blocks = stream.BlockWriter(_block_signature)
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._late: dict[str, list[str]] = {}
        self._opaque: dict[str, Any] = {}
        self._finish, self._refused = "", False
        self._usage: stream.Usage | None = None

    def feed(self, chunk: Any) -> Iterator[stream.StreamEvent]:
        self.from_ollama |= chunk.get("system_fingerprint") == "fp_ollama"
        if usage := chunk.get("usage"):
            self._usage = usage_of(usage, "prompt_tokens", "completion_tokens")
        for choice in chunk.get("choices") or ():
            if not choice.get("index"):
                # A whole message may stand in for the deltas, or repeat them.
                whole = None if self.chars else choice.get("message")
                yield from self._delta(choice.get("delta") or whole or {})
                self._finish = choice.get("finish_reason") or self._finish

    def _delta(self, delta: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        self._refused = self._refused or bool(delta.get("refusal"))
        self._keep(self._opaque, {key: delta.get(key) for key in MESSAGE_FIELDS})
        for source, text in _prose(delta):
            self.chars += len(text)
            if self._calls:
                self._late.setdefault(source, []).append(text)
            else:
                yield from self._write(source, text)
        for piece in delta.get("tool_calls") or ():
            self._collect(piece)
        if self._calls and self._calls[0].name:
            yield from self._send(self._calls[0])

    def _collect(self, piece: dict[str, Any]) -> None:
        index, function = piece.get("index"), piece.get("function") or {}
        call, given = self._by_index.get(index), str(piece.get("id") or "")
        # Some servers give every call the same index, and only its id sets it apart.
        if call is None or (function.get("name") and (given or call.id) != call.id):
            self._by_index[index] = call = _Call(given)
            self._calls.append(call)
            self.chars += 1 + len(given)
        if not call.name:
            call.name = function.get("name") or ""
            self.chars += len(call.name)
        if arguments := function.get("arguments"):
            is_text = isinstance(arguments, str)
            call.unsent.append(arguments if is_text else msgspec.json.encode(arguments).decode())
            self.chars += len(call.unsent[-1])
        others = _without(piece, "index", "id", "type", "function")
        self._keep(call.opaque, others | {"function": _without(function, "name", "arguments")})

    def _keep(self, kept: dict[str, Any], fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if isinstance(value, list) and value:
                for item in value:
                    self.chars += _append(kept.setdefault(name, []), item)
            elif value and kept.get(name) != value:
                merge = isinstance(value, dict)
                kept[name] = kept.get(name, {}) | value if merge else value
                self.chars += len(json.dumps({name: value}))

    def _write(self, source: str, text: str) -> Iterator[stream.StreamEvent]:
        start = stream.ContentBlockStart("text" if source == TEXT else "reasoning")
        yield from self._blocks.enter(source, start)
        yield stream.ContentBlockDelta(text)

    def _send(self, call: _Call) -> Iterator[stream.StreamEvent]:
        yield from self._blocks.enter(
            call, stream.ContentBlockStart("tool_use", call.name, call.id)
        )
        if call.unsent:
            yield stream.ContentBlockDelta("".join(call.unsent))
            call.unsent.clear()

    def end(self, cut: bool) -> Iterator[stream.StreamEvent]:
        finish = "length" if cut else self._finish
        if finish in BROKEN_OFF:
            raise ConnectionError("the reply broke off")
        for call in self._calls:
            yield from self._send(call)
        for source, pieces in self._late.items():
            if (text := "".join(pieces)).strip():
                yield from self._write(source, text)
        if self._opaque:
            start = stream.ContentBlockStart("reasoning")
            yield from self._blocks.enter(signature_of(OPAQUE, self._opaque), start)
        yield from self._blocks.close()
        reason = STOP_REASONS.get(finish, "tool_use" if self._calls else "end_turn")
        yield stream.MessageStop("content_filtered" if self._refused else reason)
        yield stream.Metadata(self._usage)


def usage_of(usage: dict[str, Any], read: str, written: str) -> stream.Usage:
    """OpenAI's two APIs differ only in their names for the tokens read and written."""
    cached = (usage.get(f"{read}_details") or {}).get("cached_tokens")
    return stream.Usage(int(usage.get(read) or 0), int(usage.get(written) or 0), int(cached or 0))


def _prose(delta: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The text and reasoning of a delta, each with its source."""
    if field := next((field for field in REASONING_FIELDS if delta.get(field)), None):
        yield from _pieces(field, delta[field])
    yield from _pieces(TEXT, delta.get("content") or delta.get("refusal"))


def _pieces(source: str, content: Any) -> Iterator[tuple[str, str]]:
    match content:
        case str() if content:
            yield source, content
        case list():
            for part in content:
                yield from _pieces(source, part)
        case {"type": "thinking", "thinking": thought}:
            yield from _pieces(THINKING_PART, thought)
        case {"type": "reasoning", "summary": thought} | {"type": "reasoning", "text": thought}:
            yield from _pieces("", thought)
        case {"text": text} | {"refusal": text}:
            yield from _pieces(source, text)


def _append(items: list[Any], item: Any) -> int:
    """Add a streamed item to a list, joining the pieces of one text. Returns the size added."""
    last = items[-1] if items else None
    match item, last:
        case {"type": "reasoning.text" | "reasoning.summary" as kind}, dict() if (
            last.get("type"),
            last.get("index"),
        ) == (kind, item.get("index")):
            key = kind.removeprefix("reasoning.")
            text = item.get(key) or ""
            news = {k: v for k, v in _without(item, key).items() if v and last.get(k) != v}
            last |= news | {key: (last.get(key) or "") + text}
            return len(text) + (len(json.dumps(news)) if news else 0)
    items.append(item)
    return len(json.dumps(item))


def _without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in names and value is not None}


def _block_signature(block: _Call | str) -> str:
    """A block is a call, or prose that goes by the name of its source."""
    if isinstance(block, _Call):
        return signature_of(OPAQUE, block.opaque)
    return "" if block == TEXT else block
