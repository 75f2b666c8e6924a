"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import msgspec

from loopl_actors.models.remote.blocks import BlockQueue, OpenBlock
from loopl_actors.models.remote.history import safe_name
from loopl_actors.models.remote.limits import ServerLimits, limits_of, listed_limits
from loopl_actors.models.remote.sdk import SDKModel
from loopl_actors.protocol import stream
from loopl_actors.protocol.content import (
    Block,
    ReasoningBlock,
    TextBlock,
    ToolResult,
    ToolUse,
)
from loopl_actors.protocol.errors import ModelThrottledError
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import ModelRequest

STOP_REASONS: dict[str, stream.StopReason] = {
    "end_turn": "end_turn",
    "stop_sequence": "stop_sequence",
    "tool_use": "tool_use",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "pause_turn": "max_tokens",
    "refusal": "content_filtered",
}
# The output limit of a server that states none.
MAX_TOKENS = 16_384
# These start a signature, so that the reasoning of other providers is never sent here.
SIGNED, REDACTED = "thinking:", "redacted_thinking:"


class AnthropicModel(SDKModel):
    """A model at Anthropic or, with a `base_url`, at a server like it."""

    provider = "anthropic"
    vendor_url = "https://api.anthropic.com"
    vendor_context_length = 200_000
    path = "/v1/messages"
    ids_span_turns = True
    refuses_reasoning = re.compile("thinking|signature")

    def _new_client(self) -> Any:
        options = self._client_options()
        # The SDK adds the version to the address, and its spans would repeat ours.
        options["base_url"] = options["base_url"].removesuffix("/v1")
        return self._sdk.AsyncAnthropic(open_telemetry=False, **options)

    def _reader(self) -> "_Reader":
        return _Reader()

    async def _fetch_limits(self) -> ServerLimits:
        if self._at_vendor:
            # Unlike the list, this also knows a model by its alias.
            return limits_of(await self._get(f"/v1/models/{quote(self.name, safe='')}"))
        return listed_limits(await self._get("/v1/models"), self.name)

    def _body(self, request: ModelRequest) -> dict[str, Any]:
        messages = [
            {"role": message.role, "content": blocks}
            for message in request.messages
            if (blocks := [sent for block in message.content if (sent := _block(block))])
        ]
        tools = [
            {
                "name": safe_name(tool.name),
                "description": tool.description,
                "input_schema": tool.input_schema,
            }
            for tool in request.tools
        ]
        # The window leaves a fifth of the context for the reply.
        most = min(self._limits.max_tokens or MAX_TOKENS, self._full_context_length() // 5)
        return {
            "system": request.system_prompt or None,
            "messages": messages,
            "tools": tools or None,
            "max_tokens": self.max_tokens or most,
            "temperature": self._temperature,
            "cache_control": {"type": "ephemeral"} if self._at_vendor else None,
        }


def _block(block: Block) -> dict[str, Any] | None:
    """`None` for what the API refuses: blank text, and reasoning that it did not sign."""
    match block:
        case TextBlock(text) if text.strip():
            return {"type": "text", "text": text}
        case ReasoningBlock(text, signature) if signature.startswith(SIGNED):
            signature = signature.removeprefix(SIGNED)
            return {"type": "thinking", "thinking": text, "signature": signature}
        case ReasoningBlock(_, signature) if signature.startswith(REDACTED):
            return {"type": "redacted_thinking", "data": signature.removeprefix(REDACTED)}
        case ToolUse(name, _, call):
            named = {"id": safe_name(call), "name": safe_name(name)}
            return {"type": "tool_use", **named, "input": block.arguments}
        case Image():
            source = {"type": "base64", "media_type": block.media_type, "data": block.base64}
            return {"type": "image", "source": source}
        case ToolResult(call, content, status, images):
            blocks: list[Block] = [TextBlock(content), *images] if images else []
            parts = [sent for each in blocks if (sent := _block(each))]
            outcome = {"content": parts or content or "(no output)", "is_error": status == "error"}
            return {"type": "tool_result", "tool_use_id": safe_name(call), **outcome}
    return None


class _Reader:
    def __init__(self) -> None:
        self.chars = 0
        self._blocks = BlockQueue()
        self._counts: dict[str, Any] = {}
        self._stop_reason: str | None = None

    def feed(self, chunk: Any) -> Iterator[stream.StreamEvent]:
        block, delta = self._blocks.get(chunk.get("index")), chunk.get("delta") or {}
        match chunk.get("type"):
            case "message_start" | "message_delta":
                usage = chunk.get("message", chunk).get("usage") or {}
                self._counts |= {key: count for key, count in usage.items() if count}
                self._stop_reason = delta.get("stop_reason") or self._stop_reason
            case "content_block_start" if opened := _opened(chunk["content_block"]):
                self._blocks[chunk["index"]] = opened
                ids = opened.start.name, opened.start.tool_use_id, opened.signature
                self.chars += 1 + sum(map(len, [*ids, *opened.unsent]))
            case "content_block_delta" if block and delta.get("signature"):
                block.signature = (block.signature or SIGNED) + delta["signature"]
                self.chars += len(delta["signature"])
            case "content_block_delta" if block and (text := _text(delta)):
                block.unsent.append(text)
                self.chars += len(text)
            case "content_block_stop" if block:
                block.stopped = True
        return self._blocks.flush()

    def end(self, cut: bool) -> Iterator[stream.StreamEvent]:
        if cut:
            self._stop_reason = "max_tokens"
        if self._stop_reason is None:
            raise ConnectionError("the reply broke off")
        if self._stop_reason not in STOP_REASONS:
            raise ModelThrottledError(f"the reply ended with {self._stop_reason!r:.60}")
        yield from self._blocks.flush(ended=True)
        yield stream.MessageStop(STOP_REASONS[self._stop_reason])
        fresh, written, cached, output = (
            self._counts.get(f"{kind}_tokens", 0)
            for kind in ("input", "cache_creation_input", "cache_read_input", "output")
        )
        usage = stream.Usage(fresh + written + cached, output, cached)
        yield stream.Metadata(usage if self._counts else None)


def _text(part: dict[str, Any]) -> str:
    return "".join(part.get(key) or "" for key in ("text", "thinking", "partial_json"))


def _opened(block: dict[str, Any]) -> OpenBlock | None:
    """`None` for a kind that only the server acts on."""
    match block.get("type"):
        case "text":
            return OpenBlock(stream.ContentBlockStart("text"), [_text(block)])
        case "thinking":
            signature = SIGNED + block["signature"] if block.get("signature") else ""
            return OpenBlock(stream.ContentBlockStart("reasoning"), [_text(block)], signature)
        case "redacted_thinking":
            return OpenBlock(stream.ContentBlockStart("reasoning"), [], REDACTED + block["data"])
        case "tool_use":
            start = stream.ContentBlockStart("tool_use", block["name"], block.get("id") or "")
            given = block.get("input")
            return OpenBlock(start, [msgspec.json.encode(given).decode()] if given else [])
    return None
