"""A request of the Responses API. It holds the whole window, so the server keeps nothing."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from loopl_actors.models.remote.history import fields_in, safe_name
from loopl_actors.models.remote.openai_responses_stream import ITEM
from loopl_actors.models.remote.schemas import enforced_schema, function_of
from loopl_actors.protocol.content import (
    Block,
    Message,
    ReasoningBlock,
    TextBlock,
    ToolResult,
    ToolUse,
)
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import ModelRequest

Item = dict[str, Any]
REFUSED_REASONING = re.compile(r"encrypted.content|'reasoning' (was|item)|Item with id 'rs_")


def params(given: dict[str, Any]) -> dict[str, Any]:
    """`reasoning_effort` means the same at both of OpenAI's APIs, though this one nests it."""
    moved = dict(given)
    if effort := moved.pop("reasoning_effort", None):
        moved["reasoning"] = {"effort": effort, **(moved.get("reasoning") or {})}
    return moved


def body(request: ModelRequest) -> dict[str, Any]:
    # Strict schemas would make every optional argument required.
    tools = [{"type": "function", "strict": False, **function_of(tool)} for tool in request.tools]
    schema = enforced_schema(request)
    answer = {"type": "json_schema", "name": "answer", "strict": False, "schema": schema}
    return {
        "instructions": request.system_prompt or None,
        "input": [item for message in request.messages for item in _items(message)],
        "tools": tools or None,
        "text": schema and {"format": answer},
        "store": False,
    }


def _items(message: Message) -> Iterator[Item]:
    """The API takes reasoning only with the items that followed it, and their ids only with it.

    So a reply that was cut or changed goes back with neither.
    """
    items: list[Item] = []
    for block in message.content:
        item = _item(block, message.role)
        if item and (item["type"] != "message" or "content" in item):
            items.append(item)
        elif item and items and items[-1]["type"] == "message":
            items[-1] |= item
    kinds = [item["type"] for item in items]
    whole = "reasoning" in kinds and kinds[-1] != "reasoning" and all("id" in i for i in items)
    for item in items:
        if whole and item["type"] == "message":
            parts = [{"type": "output_text", "text": item["content"], "annotations": []}]
            yield item | {"status": "completed", "content": parts}
        elif whole:
            yield item
        elif item["type"] != "reasoning":
            yield {key: value for key, value in item.items() if key != "id"}


def _item(block: Block, role: str) -> Item | None:
    match block:
        case TextBlock(text) if text:
            return {"type": "message", "role": role, "content": text}
        case ReasoningBlock(_, signature):
            return fields_in(ITEM, signature)
        case ToolUse(name, _, call, _, signature):
            arguments = msgspec.json.encode(block.arguments).decode()
            fields = {"call_id": call, "name": safe_name(name), "arguments": arguments}
            return fields_in(ITEM, signature) | {"type": "function_call", **fields}
        case Image():
            return {"type": "message", "role": role, "content": [_image(block)]}
        case ToolResult(call, _, _, images):
            words = [{"type": "input_text", "text": block.marked}] if block.marked else []
            output = [*words, *map(_image, images)] if images else block.marked
            return {"type": "function_call_output", "call_id": call, "output": output}
    return None


def _image(image: Image) -> Item:
    return {"type": "input_image", "image_url": image.data_url, "detail": "auto"}
