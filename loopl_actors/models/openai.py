"""OpenAI's Chat Completions API, which Ollama, vLLM, Ray Serve and llama-server also speak."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from loopl_actors.models.remote import RemoteModel, safe_name
from loopl_actors.protocol import stream
from loopl_actors.protocol.content import Message, ReasoningBlock, ToolSpec, ToolUse
from loopl_actors.protocol.model import ModelRequest

STOP_REASONS: dict[str, stream.StopReason] = {
    "length": "max_tokens",
    "content_filter": "content_filtered",
}
# Servers differ in the field for reasoning, and take it back only in their own. Its name is
# therefore kept as the block's signature.
REASONING_FIELDS = ("reasoning_content", "reasoning")


class OpenAIModel(RemoteModel):
    """A model at OpenAI or, with a `base_url` that usually ends in `/v1`, at a server like it."""

    provider = "openai"
    vendor_url = "https://api.openai.com/v1"
    vendor_context_length = 128_000
    path = "/chat/completions"

    def _new_client(self, **options: Any) -> Any:
        return self._sdk.AsyncOpenAI(**options)

    def _reader(self) -> "_Reader":
        return _Reader()

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        # OpenAI has retired the older name, which is the one that all other servers know.
        limit = "max_completion_tokens" if self._at_vendor else "max_tokens"
        body: dict[str, Any] = {
            "messages": _messages(request),
            "tools": [_tool(tool) for tool in request.tools] or None,
            "stream_options": {"include_usage": True},
            limit: self.max_tokens,
        }
        # On some servers a format rules out tool calls, and OpenAI takes one only for an object.
        if (schema := request.output_schema or {}).get("type") == "object" and not request.tools:
            described = {"name": "answer", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return body


def _tool(tool: ToolSpec) -> dict[str, Any]:
    function = {
        "name": safe_name(tool.name),
        "description": tool.description,
        "parameters": {"type": "object", "properties": {}} | tool.input_schema,
    }
    return {"type": "function", "function": function}


def _messages(request: ModelRequest) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    if request.system_prompt:
        turns.append({"role": "system", "content": request.system_prompt})
    for turn in (turn for message in request.messages for turn in _turns(message)):
        # Some templates insist that the roles alternate.
        if turns and turns[-1]["role"] == turn["role"] != "tool":
            turn["content"] = f"{turns.pop()['content']}\n\n{turn['content']}"
        turns.append(turn)
    return turns


def _turns(message: Message) -> Iterator[dict[str, Any]]:
    for result in message.tool_results:
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": result.marked}
    turn: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.tool_uses:
        turn["tool_calls"] = [_call(use) for use in message.tool_uses]
    for block in message.content:
        if isinstance(block, ReasoningBlock) and block.signature in REASONING_FIELDS:
            turn[block.signature] = turn.get(block.signature, "") + block.text
    if message.text or not message.tool_results:
        yield turn


def _call(use: ToolUse) -> dict[str, Any]:
    arguments = msgspec.json.encode(use.arguments).decode()
    function = {"name": safe_name(use.name), "arguments": arguments}
    return {"id": use.id, "type": "function", "function": function}


class _Call(msgspec.Struct):
    index: int | None
    id: str
    name: str = ""
    unsent: list[str] = []


class _Reader:
    """The pieces of several calls may interleave, so only the first is passed on as it comes."""

    def __init__(self) -> None:
        self._open: str | None = None
        self._calls: list[_Call] = []
        self._late_text: list[str] = []
        self._finish, self._refused = "", False
        self._usage: stream.Usage | None = None

    def feed(self, chunk: Any) -> Iterator[stream.StreamEvent]:
        if usage := chunk.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            counts = usage.get("prompt_tokens"), usage.get("completion_tokens"), cached
            self._usage = stream.Usage(*(count or 0 for count in counts))
        for choice in chunk.get("choices") or ():
            if not choice.get("index"):
                yield from self._delta(choice.get("delta") or {})
                self._finish = choice.get("finish_reason") or self._finish

    def _delta(self, delta: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        field = next((field for field in REASONING_FIELDS if delta.get(field)), None)
        if field and not self._calls:
            yield from self._prose("reasoning", field, delta[field])
        self._refused = self._refused or bool(delta.get("refusal"))
        if text := delta.get("content") or delta.get("refusal"):
            if self._calls:
                self._late_text.append(text)
            else:
                yield from self._prose("text", "text", text)
        for piece in delta.get("tool_calls") or ():
            self._collect(piece)
        if self._calls and self._calls[0].name:
            yield from self._send(self._calls[0])

    def _collect(self, piece: dict[str, Any]) -> None:
        index, function = piece.get("index"), piece.get("function") or {}
        call = next((call for call in reversed(self._calls) if call.index == index), None)
        # Some servers give every call the same index, and only its id sets it apart.
        if call is None or (function.get("name") and (piece.get("id") or call.id) != call.id):
            self._calls.append(call := _Call(index, piece.get("id") or ""))
        call.name = call.name or function.get("name") or ""
        if arguments := function.get("arguments"):
            is_text = isinstance(arguments, str)
            call.unsent.append(arguments if is_text else msgspec.json.encode(arguments).decode())

    def _prose(
        self, kind: Literal["text", "reasoning"], key: str, text: str
    ) -> Iterator[stream.StreamEvent]:
        yield from self._enter(key, stream.ContentBlockStart(kind))
        yield stream.ContentBlockDelta(text)

    def _send(self, call: _Call) -> Iterator[stream.StreamEvent]:
        start = stream.ContentBlockStart("tool_use", call.name, call.id)
        yield from self._enter(str(id(call)), start)
        if call.unsent:
            yield stream.ContentBlockDelta("".join(call.unsent))
            call.unsent.clear()

    def _enter(self, key: str, start: stream.ContentBlockStart) -> Iterator[stream.StreamEvent]:
        if key != self._open:
            yield from self._leave()
            self._open = key
            yield start

    def _leave(self) -> Iterator[stream.StreamEvent]:
        if self._open:
            yield stream.ContentBlockStop(self._open if self._open in REASONING_FIELDS else "")

    def end(self) -> Iterator[stream.StreamEvent]:
        if self._finish in ("", "abort", "error"):
            raise ConnectionError("the reply broke off")
        for call in self._calls:
            yield from self._send(call)
        if (text := "".join(self._late_text)).strip():
            yield from self._prose("text", "text", text)
        yield from self._leave()
        reason = STOP_REASONS.get(self._finish, "tool_use" if self._calls else "end_turn")
        yield stream.MessageStop("content_filtered" if self._refused else reason)
        yield stream.Metadata(self._usage)
