"""A request of the Chat Completions API, which vLLM, Ray Serve and llama-server also speak."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from loopl_actors.models.remote.history import fields_in, safe_name
from loopl_actors.models.remote.openai_chat_stream import OPAQUE, REASONING_FIELDS, THINKING_PART
from loopl_actors.models.remote.schemas import enforced_schema, function_of
from loopl_actors.protocol.content import Message, ReasoningBlock, ToolResult, ToolUse
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import ModelRequest

# The fields that Gemini and DeepSeek want with every call, by the words in which they say so.
MISSING_FIELDS = {
    "thought_signature": re.compile(r"missing a `?thought_signature"),
    "reasoning_content": re.compile(r"reasoning_content.*(passed back|is missing)|Missing `reas"),
}
# What Gemini takes in place of a signature, on a call that it did not make.
NOT_FROM_GEMINI = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def body(request: ModelRequest, required: frozenset[str]) -> dict[str, Any]:
    messages = _messages(request)
    for turn in (turn for turn in messages if turn["role"] == "assistant"):
        if "reasoning_content" in required:
            turn.setdefault("reasoning_content", "")
        if "thought_signature" in required and "tool_calls" in turn:
            turn["tool_calls"][0].setdefault("extra_content", NOT_FROM_GEMINI)
    schema = enforced_schema(request)
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": function_of(t)} for t in request.tools] or None,
        "stream_options": {"include_usage": True},
        "response_format": schema and answer,
    }


def _messages(request: ModelRequest) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    if request.system_prompt:
        turns.append({"role": "system", "content": request.system_prompt})
    for turn in (turn for message in request.messages for turn in _turns(message)):
        # Some templates insist that the roles alternate.
        if turns and turns[-1]["role"] == turn["role"] != "tool":
            earlier = turns.pop()
            turn["content"] = f"{earlier['content']}\n\n{turn['content']}"
            turn["images"] = earlier["images"] + turn["images"]
        turns.append(turn)
    for turn in turns:
        if images := turn.pop("images", None):
            turn["content"] = [*images, *_parts(turn["content"])]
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
    turn["images"] = list(_images(message))
    if message.tool_uses:
        turn["tool_calls"] = [_call(use) for use in message.tool_uses]
    for block in message.content:
        if isinstance(block, ReasoningBlock):
            turn |= fields_in(OPAQUE, block.signature)
            if block.signature in (*REASONING_FIELDS, THINKING_PART):
                turn[block.signature] = turn.get(block.signature, "") + block.text
    if message.text or turn["images"] or not message.tool_results:
        yield turn


def _images(message: Message) -> Iterator[dict[str, Any]]:
    """A result can hold only text here, so its images follow it in the user's turn."""
    for block in message.content:
        images = [block] if isinstance(block, Image) else []
        if isinstance(block, ToolResult) and (images := list(block.images)):
            yield from _parts(f"The result of the call {block.tool_use_id} includes this:")
        for image in images:
            yield {"type": "image_url", "image_url": {"url": image.data_url}}


def _call(use: ToolUse) -> dict[str, Any]:
    arguments = msgspec.json.encode(use.arguments).decode()
    fields = fields_in(OPAQUE, use.signature)
    function = fields.get("function", {}) | {"name": safe_name(use.name), "arguments": arguments}
    return fields | {"id": use.id, "type": "function", "function": function}
