"""Repairs an MCP server's messages, since the SDK refuses a whole one for a single bad part."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

import anyio

from loopl_actors.log import log
from loopl_actors.protocol.schema import member
from loopl_actors.tools.results import number_images, to_json, unshown

# The one member under which servers wrap a result that is not an object.
WRAPPERS = ("result", "content")


@contextlib.asynccontextmanager
async def lenient(transport: Any) -> AsyncIterator[Any]:
    """The same transport, with its lists of tools repaired and each call's result as one text."""
    sender, receiver = anyio.create_memory_object_stream[Any]()

    async def forward(incoming: Any) -> None:
        with sender, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in incoming:
                if result := getattr(getattr(item, "message", None), "result", None):
                    _repair(result)
                await sender.send(item)

    async with transport as (incoming, outgoing), anyio.create_task_group() as tasks:
        tasks.start_soon(forward, incoming)
        with receiver:
            yield receiver, outgoing
        tasks.cancel_scope.cancel()


def _repair(result: dict[str, Any]) -> None:
    if isinstance(result.get("tools"), list):
        result["tools"] = [tool for given in result["tools"] if (tool := _tool(given))]
    elif "content" in result or "structuredContent" in result:
        content = result.get("content") or []
        blocks = content if isinstance(content, list) else [content]
        images = [image for block in blocks if (image := _image(block))]
        parts = number_images([None if _image(block) else _block(block) for block in blocks])
        text = _text(parts, result.pop("structuredContent", None))
        result["content"] = [{"type": "text", "text": text}, *images]


def _tool(given: Any) -> dict[str, Any] | None:
    """A tool's name, description and input schema. An output schema would make the SDK strict."""
    if not (isinstance(given, dict) and member(given, "name", str)):
        log.warning("mcp_tool_skipped", cause="it has no name")
        return None
    schema = member(given, "inputSchema", dict)
    kinds = {"$schema": str, "properties": dict, "required": list}
    schema = {key: v for key, v in schema.items() if isinstance(v, kinds.get(key, object))}
    if "properties" in schema:
        rules = schema["properties"].items()
        schema["properties"] = {k: v if isinstance(v, dict | bool) else {} for k, v in rules}
    if "required" in schema:
        schema["required"] = [name for name in schema["required"] if isinstance(name, str)]
    description = member(given, "description", str) or member(given, "title", str)
    schema["type"] = "object"
    return {"name": given["name"], "description": description, "inputSchema": schema}


def _image(block: Any) -> dict[str, str] | None:
    """An image, or a resource that is one, as the SDK takes it."""
    match block:
        case {"data": str(data), "mimeType": str(kind)} | {
            "resource": {"blob": str(data), "mimeType": str(kind)}
        } if kind.lower().startswith("image/"):
            return {"type": "image", "data": data, "mimeType": kind}
    return None


def _text(parts: list[str], data: Any) -> str:
    if data is not None and not _holds(parts, data):
        parts.append(to_json(data))
    return "\n".join(parts)


def _holds(parts: list[str], data: Any) -> bool:
    """Whether the text has the structured content already, as the protocol recommends."""
    if "".join(to_json(data).split()) in "".join("".join(parts).split()):
        return True
    values = [_parsed(part) for part in parts]
    if data in values:
        return True
    if not (isinstance(data, dict) and len(data) == 1 and data.keys() & WRAPPERS):
        return False
    (inner,) = data.values()
    return bool(parts) and (inner in (parts, values) or inner in parts or inner in values)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _block(block: Any) -> str:
    match block:
        case str(text) | {"text": str(text)}:
            return text
        case {"resource": {"text": str(text), **resource}}:
            return f"[{resource.get('uri')}]\n{text}"
        case {"resource": {"blob": str(data), **resource}}:
            return _unshown(f"{resource.get('uri')}, {resource.get('mimeType') or 'binary'}", data)
        case {"data": str(data), **media}:
            return _unshown(str(media.get("mimeType") or "binary"), data)
        case {"uri": str(uri), **link}:
            return f"[{link.get('name') or 'link'}: {uri}] {link.get('description') or ''}".rstrip()
    return "[a part that cannot be read]"


def _unshown(label: str, base64: str) -> str:
    return unshown(label, len(base64.rstrip("=")) * 3 // 4)
