"""OpenAI's Chat Completions API, which Ollama, vLLM, Ray Serve and llama-server also speak."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from loopl_actors.models.remote.base import Reader, RemoteModel, safe_name
from loopl_actors.models.remote.openai_stream import (
    OPAQUE,
    REASONING_FIELDS,
    THINKING_PART,
    ChunkReader,
)
from loopl_actors.models.remote.schemas import portable
from loopl_actors.models.remote.truncation import usual_tokens
from loopl_actors.protocol.content import Message, ReasoningBlock, ToolSpec, ToolUse
from loopl_actors.protocol.model import ModelRequest

OLLAMA_TIMEOUT_S = 10
# Ollama's smallest default, which is assumed if it does not say what it keeps.
OLLAMA_CONTEXT_LENGTH = 4096


class OpenAIModel(RemoteModel):
    """A model at OpenAI or, with a `base_url` that usually ends in `/v1`, at a server like it."""

    provider = "openai"
    vendor_url = "https://api.openai.com/v1"
    vendor_context_length = 128_000
    path = "/chat/completions"
    _asked_ollama = False

    def _new_client(self, **options: Any) -> Any:
        return self._sdk.AsyncOpenAI(**options)

    def _reader(self) -> ChunkReader:
        return ChunkReader()

    async def _check_whole(self, request: ModelRequest, tokens: int, reader: Reader) -> None:
        """Ollama can say how much it keeps, once a first reply has loaded the model."""
        if isinstance(reader, ChunkReader) and reader.from_ollama and not self._asked_ollama:
            kept, stated = await self._ollama_context_length(), self._stated_context_length
            self.context_length = min(filter(None, (kept, stated)), default=OLLAMA_CONTEXT_LENGTH)
            self._asked_ollama = True
            if kept and usual_tokens(request) > kept:
                raise self._dropped()
        await super()._check_whole(request, tokens, reader)

    async def _ollama_context_length(self) -> int | None:
        url = f"{self.base_url.removesuffix('/v1')}/api/ps"
        # A proxy may not pass this on, and older releases give no length.
        with contextlib.suppress(self._sdk.APIError, OSError, ValueError, KeyError, TypeError):
            async with asyncio.timeout(OLLAMA_TIMEOUT_S):
                loaded = await self._client().get(url, cast_to=object)
            for model in loaded["models"]:
                if model["name"].lower() in (self.name.lower(), f"{self.name.lower()}:latest"):
                    return int(model["context_length"])
        return None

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
            described = {"name": "answer", "schema": portable(schema)}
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
    for turn in turns:
        if thought := turn.pop(THINKING_PART, None):
            thinking = {"type": "thinking", "thinking": _parts(thought)}
            turn["content"] = [thinking, *_parts(turn["content"])]
    return turns


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []


def _turns(message: Message) -> Iterator[dict[str, Any]]:
    for result in message.tool_results:
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": result.marked}
    turn: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.tool_uses:
        turn["tool_calls"] = [_call(use) for use in message.tool_uses]
    for block in message.content:
        if isinstance(block, ReasoningBlock):
            turn |= _opaque(block.signature)
            if block.signature in (*REASONING_FIELDS, THINKING_PART):
                turn[block.signature] = turn.get(block.signature, "") + block.text
    if message.text or not message.tool_results:
        yield turn


def _call(use: ToolUse) -> dict[str, Any]:
    arguments = msgspec.json.encode(use.arguments).decode()
    fields = _opaque(use.signature)
    function = fields.get("function", {}) | {"name": safe_name(use.name), "arguments": arguments}
    return fields | {"id": use.id, "type": "function", "function": function}


def _opaque(signature: str) -> dict[str, Any]:
    if not signature.startswith(OPAQUE):
        return {}
    return msgspec.json.decode(signature.removeprefix(OPAQUE), type=dict[str, Any])
